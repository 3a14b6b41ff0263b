//! The bookkeeping of one cluster's pools, without I/O: who waits, what is idle, what may be dialled.
//!
//! A connection is counted from the order to dial it until [`Ledger::closed`].

mod book;
mod changes;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use book::Book;
use smallvec::SmallVec;

use crate::postgres::cluster::Outlook;
use crate::postgres::session::Want;
use crate::postgres::wire::Notice;

/// So that a returning server is not stampeded.
const DIALS_PER_CLUSTER: usize = 12;

/// How much longer than its own a pool lets another's waiter wait, under `max_total_connections`.
const UNFAIR: Duration = Duration::from_millis(250);

pub type PoolId = u64;

/// What the ledger needs to know of a connection.
pub trait Pooled {
    fn opened(&self) -> Instant;
    /// When it is too old to use again.
    fn expires(&self) -> Option<Instant>;
    fn idle_timeout(&self) -> Option<Duration>;
    fn fit(&self, want: &Want) -> u8;
}

pub enum Order<C, W> {
    Grant(W, C),
    Refuse(W, Refusal),
    Dial(PoolId),
    Close(C),
}

pub type Orders<C, W> = SmallVec<[Order<C, W>; 1]>;

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    PoolTimeout,
    Unavailable,
    /// The server had no room for another connection.
    ServerFull(Notice),
    /// The server refuses this login for good.
    Denied(Notice),
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub connections: usize,
    pub connect_timeout: Option<Duration>,
    pub outage_timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Census {
    pub idle: usize,
    pub active: usize,
    pub waiters: usize,
}

pub struct Ledger<C, W> {
    books: BTreeMap<PoolId, Book<C, W>>,
    /// Pools that would dial but for the limits of the cluster.
    hungry: BTreeSet<PoolId>,
    max_total: usize,
    total: usize,
    dialling: usize,
    closing: usize,
    outlook: Outlook,
    doubted_before: Option<Instant>,
}

impl<C: Pooled, W> Ledger<C, W> {
    pub fn new(max_total: usize, outlook: Outlook) -> Self {
        let (books, hungry) = Default::default();
        Self { books, hungry, max_total, total: 0, dialling: 0, closing: 0, outlook, doubted_before: None }
    }

    /// Forgets a pool if it has no connection and no waiter, and says whether it did.
    pub fn remove(&mut self, pool: PoolId) -> bool {
        let is_unused = self.books.get(&pool).is_some_and(|book| book.counted == 0 && book.waiters.is_empty());
        is_unused && self.books.remove(&pool).is_some()
    }

    /// Takes in what is known of the cluster.
    pub fn observe(&mut self, outlook: Outlook, doubted_before: Option<Instant>) {
        (self.outlook, self.doubted_before) = (outlook, doubted_before);
    }

    /// An idle connection for `want`, if there is one. If not, `waiter` joins the queue.
    pub fn acquire(
        &mut self,
        pool: PoolId,
        want: Want,
        waiter: impl FnOnce() -> W,
        now: Instant,
        orders: &mut Orders<C, W>,
    ) -> Option<C> {
        let book = self.books.get_mut(&pool)?;
        while !self.outlook.is_paused()
            && let Some(connection) = book.take_idle(&want)
        {
            if book.may_serve(&connection, Some(&want), self.doubted_before, now) {
                return Some(connection);
            }
            book.close(connection, &mut self.closing, orders);
            // One that is too old for this client alone has made room, and the rest will serve others.
            if want.opened_after.is_some() && book.idle.iter().all(|(idle, _)| Some(idle.opened()) < want.opened_after)
            {
                break;
            }
        }
        // A client whose connection was lost before it was served keeps its place.
        let place =
            book.waiters.iter().rposition(|(_, other)| other.since <= want.since).map_or(0, |before| before + 1);
        book.waiters.insert(place, (waiter(), want));
        if self.outlook.breaker.is_down() {
            book.expire(&self.outlook, now, orders);
        }
        self.balance(pool, now, orders);
        None
    }

    /// Says whether the waiter was still waiting.
    pub fn withdraw(&mut self, pool: PoolId, is_it: impl Fn(&W) -> bool) -> bool {
        let Some(book) = self.books.get_mut(&pool) else {
            return false;
        };
        let place = book.waiters.iter().position(|(waiter, _)| is_it(waiter));
        place.and_then(|place| book.waiters.remove(place)).is_some()
    }

    pub fn release(&mut self, pool: PoolId, connection: C, now: Instant, orders: &mut Orders<C, W>) {
        let is_owed_elsewhere = !self.hungry.is_empty() && self.is_owed_elsewhere(pool, now);
        let Some(book) = self.books.get_mut(&pool) else {
            return;
        };
        book.last_release = Some(now);
        let next = book.waiters.front().map(|(_, want)| want);
        let is_paused = self.outlook.is_paused();
        // The caps may have been lowered since it was opened.
        let is_excess = book.is_over_cap() || self.total - self.closing > self.max_total;
        let is_unwanted = is_owed_elsewhere || is_excess || (is_paused && !book.is_denied());
        if is_unwanted || !book.may_serve(&connection, next, self.doubted_before, now) {
            book.close(connection, &mut self.closing, orders);
        } else if !is_paused && let Some((waiter, _)) = book.waiters.pop_front() {
            orders.push(Order::Grant(waiter, connection));
        } else {
            book.idle.push_back((connection, now));
            self.feed(now, orders);
        }
    }

    /// The end of an [`Order::Dial`]. A refusal of `None` is an outage, which the cluster paces.
    pub fn dialled(
        &mut self,
        pool: PoolId,
        outcome: Result<C, Option<Refusal>>,
        now: Instant,
        orders: &mut Orders<C, W>,
    ) {
        let Some(book) = self.books.get_mut(&pool) else {
            return;
        };
        book.dialling -= 1;
        self.dialling -= 1;
        match outcome {
            Ok(connection) => {
                book.refused = None;
                // It serves one client whatever its age, or a short lifetime could starve the pool.
                let opened = Some(connection.opened());
                let is_usable = opened >= self.doubted_before.max(book.vacated) && !book.is_over_cap();
                match book.waiters.iter().position(|(_, want)| opened >= want.opened_after) {
                    Some(place) if is_usable && !self.outlook.is_paused() => {
                        if let Some((waiter, _)) = book.waiters.remove(place) {
                            orders.push(Order::Grant(waiter, connection));
                        }
                    }
                    _ => self.release(pool, connection, now, orders),
                }
            }
            Err(refusal) => {
                book.refused = refusal.map(|refusal| (refusal, now));
                book.counted -= 1;
                self.total -= 1;
                book.deny_if_bereft(orders);
            }
        }
        self.balance(pool, now, orders);
    }

    /// A connection that was in use is being closed.
    pub fn closing(&mut self, pool: PoolId) {
        if let Some(book) = self.books.get_mut(&pool) {
            book.closing += 1;
            self.closing += 1;
        }
    }

    /// A connection that was being closed is gone.
    pub fn closed(&mut self, pool: PoolId, now: Instant, orders: &mut Orders<C, W>) {
        let Some(book) = self.books.get_mut(&pool) else {
            return;
        };
        (book.counted, book.closing) = (book.counted - 1, book.closing - 1);
        (self.total, self.closing) = (self.total - 1, self.closing - 1);
        book.deny_if_bereft(orders);
        self.balance(pool, now, orders);
    }

    /// Sets or lifts the server's lasting refusal of a pool's login.
    pub fn deny(&mut self, pool: PoolId, denial: Option<Notice>, now: Instant, orders: &mut Orders<C, W>) {
        if let Some(book) = self.books.get_mut(&pool) {
            book.refused = denial.map(|denial| (Refusal::Denied(denial), now));
            book.deny_if_bereft(orders);
        }
        self.balance(pool, now, orders);
    }

    /// Closes a pool's idle connections now, and those in use as they are released.
    pub fn vacate(&mut self, pool: PoolId, now: Instant, orders: &mut Orders<C, W>) {
        if let Some(book) = self.books.get_mut(&pool) {
            book.vacated = Some(now);
            book.retire(|_, _, _| true, &mut self.closing, orders);
        }
    }

    /// Ends waits that are over, and closes idle connections that are old or no longer `is_quiet`.
    pub fn tick(&mut self, is_quiet: impl Fn(&C) -> bool, now: Instant, orders: &mut Orders<C, W>) {
        for (pool, book) in &mut self.books {
            book.expire(&self.outlook, now, orders);
            let is_done = |book: &Book<C, W>, connection: &C, since: Instant| {
                let is_stale =
                    !book.is_denied() && connection.idle_timeout().is_some_and(|timeout| since + timeout <= now);
                is_stale || !is_quiet(connection) || !book.may_serve(connection, None, self.doubted_before, now)
            };
            book.retire(is_done, &mut self.closing, orders);
            if book.wanted_dials(now) > 0 {
                self.hungry.insert(*pool);
            }
        }
        self.feed(now, orders);
    }

    pub fn census(&self) -> Census {
        self.books.values().map(Book::census).fold(Census::default(), |sum, census| Census {
            idle: sum.idle + census.idle,
            active: sum.active + census.active,
            waiters: sum.waiters + census.waiters,
        })
    }

    /// One pool's census, and since when its first waiter has waited.
    pub fn survey(&self, pool: PoolId) -> (Census, Option<Instant>) {
        let survey = |book: &Book<C, W>| (book.census(), book.waiters.front().map(|(_, want)| want.since));
        self.books.get(&pool).map(survey).unwrap_or_default()
    }

    /// How many connections are in use, or may be finishing something while they close.
    pub fn busy(&self) -> usize {
        self.census().active + self.closing
    }

    fn balance(&mut self, pool: PoolId, now: Instant, orders: &mut Orders<C, W>) {
        if self.books.get(&pool).is_some_and(|book| book.wanted_dials(now) > 0) {
            self.hungry.insert(pool);
        }
        self.feed(now, orders);
    }

    /// Dials for the pools that have waited longest, closing other pools' idle connections for room.
    #[inline]
    fn feed(&mut self, now: Instant, orders: &mut Orders<C, W>) {
        while !self.hungry.is_empty() && self.dialling < DIALS_PER_CLUSTER && !self.outlook.is_paused() {
            let wanted = |pool: &PoolId| self.books.get(pool).map_or(0, |book| book.wanted_dials(now));
            self.hungry.retain(|pool| wanted(pool) > 0);
            let wanted: usize = self.hungry.iter().map(wanted).sum();
            let Some((_, pool)) = self.hungriest(now) else {
                return;
            };
            if self.total < self.max_total {
                let Some(book) = self.books.get_mut(&pool) else {
                    return;
                };
                (book.counted, book.dialling) = (book.counted + 1, book.dialling + 1);
                (self.total, self.dialling) = (self.total + 1, self.dialling + 1);
                orders.push(Order::Dial(pool));
                continue;
            }
            let spare = self.books.values_mut().filter(|book| self.closing < wanted && !book.idle.is_empty());
            let Some(book) = spare.min_by_key(|book| (book.is_denied(), book.idle.front().map(|idle| idle.1))) else {
                return;
            };
            if let Some((connection, _)) = book.idle.pop_front() {
                book.close(connection, &mut self.closing, orders);
            }
        }
    }

    /// The hungry pool with the oldest waiter that no dial is under way for, and since when that waits.
    fn hungriest(&self, now: Instant) -> Option<(Instant, PoolId)> {
        let books = self.hungry.iter().filter_map(|pool| Some((self.books.get(pool)?, *pool)));
        let hungry = books.filter(|(book, _)| book.wanted_dials(now) > 0);
        hungry.filter_map(|(book, pool)| Some((book.waiters.get(book.dialling)?.1.since, pool))).min()
    }

    /// Whether a connection that `pool` could use again should make way for another pool's. Moving
    /// one costs a login, so it goes only to an older waiter of a pool that has none or far fewer,
    /// or to one that is much older.
    fn is_owed_elsewhere(&self, pool: PoolId, now: Instant) -> bool {
        let (Some(own), true) = (self.books.get(&pool), self.total >= self.max_total && self.closing == 0) else {
            return false;
        };
        let Some((_, next)) = own.waiters.front() else {
            return false;
        };
        let others = self.hungry.iter().filter(|other| **other != pool).filter_map(|other| self.books.get(other));
        others.filter(|other| other.wanted_dials(now) > 0).any(|other| {
            let lead = other.waiters.front().and_then(|(_, want)| next.since.checked_duration_since(want.since));
            let has_too_few = other.counted == 0 || other.counted + 1 < own.counted;
            lead.is_some_and(|lead| has_too_few || lead >= UNFAIR)
        })
    }
}
