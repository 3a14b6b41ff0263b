//! What a pause and a reload do to the ledger.

use std::time::Instant;

use super::book::Book;
use super::{Ledger, Limits, Orders, PoolId, Pooled};

impl<C: Pooled, W> Ledger<C, W> {
    /// Adds a pool, or gives one new limits. Connections beyond them are closed once they are idle.
    pub fn limit(&mut self, pool: PoolId, limits: Limits, orders: &mut Orders<C, W>) {
        let book = self.books.entry(pool).or_insert_with(|| Book::new(limits));
        book.limits = limits;
        book.retire(|book, _, _| book.is_over_cap(), &mut self.closing, orders);
    }

    pub fn limit_total(&mut self, max_total: usize, orders: &mut Orders<C, W>) {
        self.max_total = max_total;
        for book in self.books.values_mut() {
            while self.total - self.closing > max_total
                && let Some((connection, _)) = book.idle.pop_front()
            {
                book.close(connection, &mut self.closing, orders);
            }
        }
    }

    /// Has a pool's connections replaced, unless the server would refuse new ones.
    pub fn renew(&mut self, pool: PoolId, now: Instant, orders: &mut Orders<C, W>) {
        if self.books.get(&pool).is_some_and(|book| !book.is_denied()) {
            self.vacate(pool, now, orders);
        }
    }

    /// Follows the observation of a pause. Connections are given up, since a smart shutdown would
    /// wait for them, and after a switchover they would lead to the wrong server.
    pub fn pause(&mut self, now: Instant, orders: &mut Orders<C, W>) {
        for pool in self.pools() {
            self.renew(pool, now, orders);
        }
    }

    /// Follows the observation of a pause's end.
    pub fn resume(&mut self, now: Instant, orders: &mut Orders<C, W>) {
        for pool in self.pools() {
            let waits = |book: &&mut Book<C, W>| !book.waiters.is_empty();
            while !self.outlook.is_paused()
                && let Some((connection, _)) = self.books.get_mut(&pool).filter(waits).and_then(|it| it.idle.pop_back())
            {
                self.release(pool, connection, now, orders);
            }
            self.balance(pool, now, orders);
        }
    }

    fn pools(&self) -> Vec<PoolId> {
        self.books.keys().copied().collect()
    }
}
