//! The metrics of a cluster's pools. Their only label is the cluster, so that clients cannot add series.

use std::time::Duration;

use metrics::{Gauge, Histogram, gauge, histogram};
use parking_lot::Mutex;

use super::scheduler::Counts;

pub struct PoolMetrics {
    pub wait: Timings,
    pub transaction: Timings,
    pub(super) pins: Gauge,
    idle: Gauge,
    active: Gauge,
    waiters: Gauge,
    abandoned: Gauge,
}

/// A histogram that is updated in batches, which is cheaper: each system call leaves its code out of the CPU's cache.
pub struct Timings {
    histogram: Histogram,
    batch: Mutex<Vec<Duration>>,
}

impl PoolMetrics {
    pub(super) fn new(cluster: &str) -> Self {
        let name = || cluster.to_owned();
        let timings = |histogram| Timings { histogram, batch: Mutex::default() };
        Self {
            wait: timings(histogram!("riprap_postgres_wait_seconds", "cluster" => name())),
            transaction: timings(histogram!("riprap_postgres_transaction_seconds", "cluster" => name())),
            pins: gauge!("riprap_postgres_pinned_clients", "cluster" => name()),
            idle: gauge!("riprap_postgres_server_connections", "cluster" => name(), "state" => "idle"),
            active: gauge!("riprap_postgres_server_connections", "cluster" => name(), "state" => "active"),
            waiters: gauge!("riprap_postgres_waiters", "cluster" => name()),
            abandoned: gauge!("riprap_postgres_abandoned_backends", "cluster" => name()),
        }
    }

    pub(super) fn publish_counts(&self, counts: Counts) {
        self.idle.set(counts.idle as f64);
        self.active.set(counts.active as f64);
        self.waiters.set(counts.waiters as f64);
        self.abandoned.set(counts.abandoned as f64);
    }

    pub(super) fn publish_timings(&self) {
        for Timings { histogram, batch } in [&self.wait, &self.transaction] {
            batch.lock().drain(..).for_each(|duration| histogram.record(duration));
        }
    }
}

impl Timings {
    #[inline]
    pub fn record(&self, duration: Duration) {
        self.batch.lock().push(duration);
    }
}
