//! What a pool's clients have done, as the metrics and the console's `SHOW STATS` count it.

use std::ops::{AddAssign, Sub};
use std::time::Duration;

use parking_lot::Mutex;

use crate::health::histogram::Histogram;

/// Times are in microseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub checkouts: u64,
    pub transactions: u64,
    pub queries: u64,
    pub received_bytes: u64,
    pub sent_bytes: u64,
    pub transaction_time: u64,
    pub query_time: u64,
    pub wait_time: u64,
    /// These three count only statements that have a name.
    pub client_parses: u64,
    pub server_parses: u64,
    pub binds: u64,
    /// Clients that were refused because the pool was full.
    pub timeouts: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub usage: Usage,
    /// How long each client waited for a server connection, and held one.
    pub waits: Histogram,
    pub holds: Histogram,
}

/// Collects a pool's totals until its background task takes them.
#[derive(Default)]
pub struct UsageLog(Mutex<Option<Totals>>);

pub fn micros(duration: Duration) -> u64 {
    duration.as_micros() as u64
}

impl Usage {
    pub fn scaled(self, factor: f64) -> Self {
        self.combine(self, |count, _| (count as f64 * factor) as u64)
    }

    #[inline]
    fn combine(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            checkouts: combine(self.checkouts, other.checkouts),
            transactions: combine(self.transactions, other.transactions),
            queries: combine(self.queries, other.queries),
            received_bytes: combine(self.received_bytes, other.received_bytes),
            sent_bytes: combine(self.sent_bytes, other.sent_bytes),
            transaction_time: combine(self.transaction_time, other.transaction_time),
            query_time: combine(self.query_time, other.query_time),
            wait_time: combine(self.wait_time, other.wait_time),
            client_parses: combine(self.client_parses, other.client_parses),
            server_parses: combine(self.server_parses, other.server_parses),
            binds: combine(self.binds, other.binds),
            timeouts: combine(self.timeouts, other.timeouts),
        }
    }
}

impl AddAssign for Usage {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = self.combine(other, u64::wrapping_add);
    }
}

impl Sub for Usage {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, u64::wrapping_sub)
    }
}

impl Totals {
    pub fn add(&mut self, other: &Self) {
        self.usage += other.usage;
        self.waits.merge(&other.waits);
        self.holds.merge(&other.holds);
    }
}

impl UsageLog {
    #[inline]
    pub fn add(&self, usage: Usage) {
        self.update(|totals| totals.usage += usage);
    }

    #[inline]
    pub fn granted(&self, wait: Duration) {
        self.update(|totals| {
            totals.usage.checkouts += 1;
            totals.usage.wait_time += micros(wait);
            totals.waits.record(wait);
        });
    }

    pub fn refused(&self, wait: Duration) {
        self.update(|totals| totals.waits.record(wait));
    }

    pub fn timed_out(&self) {
        self.update(|totals| totals.usage.timeouts += 1);
    }

    #[inline]
    pub fn released(&self, hold: Duration, usage: Usage) {
        self.update(|totals| {
            totals.usage += usage;
            totals.holds.record(hold);
        });
    }

    /// What has come since the last call, if anything.
    pub fn take(&self) -> Option<Totals> {
        self.0.lock().take()
    }

    #[inline]
    fn update(&self, change: impl FnOnce(&mut Totals)) {
        change(self.0.lock().get_or_insert_default());
    }
}
