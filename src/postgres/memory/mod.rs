//! `postgres.max_memory`: one budget for all that clients make riprap hold.
//!
//! Each session reports what it holds to its [`Account`]. Past the limit, the budget asks for all optional bytes back,
//! and ends the clients that hold most. Memory that no session holds is a [`Reservation`], or [`SharedBytes`].

mod account;
mod ledger;
mod reservation;
mod shared_bytes;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

pub use account::{Account, Held, Share};
pub use ledger::Verdict;
use ledger::{Entry, Ledger};
use parking_lot::Mutex;
use reservation::Allowances;
pub use reservation::{Reservation, Use};
pub use shared_bytes::SharedBytes;

/// Less than this is not counted, and neither is a smaller change. Ordinary clients therefore write nothing shared.
pub const STEP: usize = 4 * 1024;

pub struct Budget {
    limit: AtomicUsize,
    required: AtomicUsize,
    optional: AtomicUsize,
    /// Memory is far past the limit, and clients that must end at once have yet to run.
    is_overdrawn: AtomicBool,
    allowances: Allowances,
    ledger: Mutex<Ledger>,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        let (required, optional, is_overdrawn, allowances, ledger) = Default::default();
        Arc::new(Self { limit: limit.into(), required, optional, is_overdrawn, allowances, ledger })
    }

    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    /// A lower limit applies at once.
    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
        self.enforce(&mut self.ledger.lock());
    }

    pub fn used(&self) -> usize {
        self.required.load(Relaxed) + self.optional.load(Relaxed)
    }

    /// Whether other clients should let those that must end run first. Those free their memory in their next turn.
    #[inline]
    pub fn is_overdrawn(&self) -> bool {
        self.is_overdrawn.load(Relaxed)
    }

    /// Optional bytes stop at three quarters of the limit, so that they seldom have to be given back.
    #[inline]
    fn has_room_for(&self, optional: usize) -> bool {
        self.used().saturating_add(optional) <= self.limit() / 4 * 3
    }

    /// Notes that something which held `before` now holds `after`.
    fn change(&self, before: Held, after: Held) {
        // An atomic addition wraps, so it subtracts too.
        self.required.fetch_add(after.required.wrapping_sub(before.required), Relaxed);
        self.optional.fetch_add(after.optional.wrapping_sub(before.optional), Relaxed);
        if self.used() > self.limit() {
            self.enforce(&mut self.ledger.lock());
        }
    }

    /// The entry and its bytes go in one step, so that no other client is ended for them.
    fn close(&self, entry: &Arc<Entry>) {
        let mut ledger = self.ledger.lock();
        self.required.fetch_sub(entry.held().required, Relaxed);
        self.optional.fetch_sub(entry.held().optional, Relaxed);
        ledger.close(entry);
        self.enforce(&mut ledger);
    }

    #[cold]
    fn enforce(&self, ledger: &mut Ledger) {
        let used = Held { required: self.required.load(Relaxed), optional: self.optional.load(Relaxed) };
        self.is_overdrawn.store(ledger.enforce(used, self.limit()), Relaxed);
    }
}
