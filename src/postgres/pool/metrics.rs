//! The metrics of a cluster as a whole, and the totals that its pools share.

use std::sync::Arc;
use std::time::Instant;

use metrics::{Gauge, gauge};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::by_database::ByDatabase;
use super::scheduler::Counts;
use super::statistics::DatabaseTotals;
use crate::postgres::usage::Totals;

/// How many of a cluster's pools have series of their own.
const MAX_SERIES: usize = 500;

pub struct PoolMetrics {
    pins: Gauge,
    idle: Gauge,
    active: Gauge,
    waiters: Gauge,
    abandoned: Gauge,
    series: Arc<Semaphore>,
    /// Of all its pools.
    totals: Mutex<Totals>,
    /// Of the pools that found no room for series of their own.
    others: Mutex<Option<Totals>>,
    databases: ByDatabase<DatabaseTotals>,
}

impl PoolMetrics {
    pub(super) fn new(cluster: &str) -> Self {
        let name = || cluster.to_owned();
        Self {
            pins: gauge!("riprap_postgres_pinned_clients", "cluster" => name()),
            idle: gauge!("riprap_postgres_server_connections", "cluster" => name(), "state" => "idle"),
            active: gauge!("riprap_postgres_server_connections", "cluster" => name(), "state" => "active"),
            waiters: gauge!("riprap_postgres_waiters", "cluster" => name()),
            abandoned: gauge!("riprap_postgres_abandoned_backends", "cluster" => name()),
            series: Arc::new(Semaphore::new(MAX_SERIES)),
            totals: Mutex::default(),
            others: Mutex::default(),
            databases: ByDatabase::default(),
        }
    }

    pub(super) fn publish_counts(&self, counts: Counts) {
        self.idle.set(counts.idle as f64);
        self.active.set(counts.active as f64);
        self.waiters.set(counts.waiters as f64);
        self.abandoned.set(counts.abandoned as f64);
    }

    pub(super) fn pinned(&self) {
        self.pins.increment(1);
    }

    pub(super) fn unpinned(&self) {
        self.pins.decrement(1);
    }

    pub(super) fn add_to_totals(&self, batch: &Totals) {
        self.totals.lock().add(batch);
    }

    pub(super) fn totals(&self) -> Totals {
        *self.totals.lock()
    }

    pub(super) fn add_to_others(&self, batch: &Totals) {
        self.others.lock().get_or_insert_default().add(batch);
    }

    pub(super) fn others(&self) -> Option<Totals> {
        *self.others.lock()
    }

    /// Room for one more pool's series, until it is dropped.
    pub(super) fn reserve_series(&self) -> Option<OwnedSemaphorePermit> {
        let permit = self.series.clone().try_acquire_owned().ok();
        if permit.is_none() {
            self.others.lock().get_or_insert_default();
        }
        permit
    }

    /// They last as long as the database has a pool, so that they do not fall when one of several pools is removed.
    pub(super) fn totals_of(&self, database: &[u8], now: Instant) -> Arc<DatabaseTotals> {
        self.databases.get_or_insert_with(database, || DatabaseTotals::new(now))
    }

    pub(super) fn databases(&self) -> Vec<(Box<[u8]>, Arc<DatabaseTotals>)> {
        self.databases.all()
    }
}
