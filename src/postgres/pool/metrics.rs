//! The metrics of a cluster as a whole, and the totals that its pools share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use metrics::{Gauge, gauge};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::scheduler::Counts;
use super::statistics::DatabaseTotals;
use crate::postgres::usage::Totals;

/// How many of a cluster's pools have series of their own.
const MAX_SERIES: usize = 500;

pub struct PoolMetrics {
    pub(super) pins: Gauge,
    idle: Gauge,
    active: Gauge,
    waiters: Gauge,
    abandoned: Gauge,
    series: Arc<Semaphore>,
    /// Of all its pools.
    pub(super) totals: Mutex<Totals>,
    /// Of the pools that found no room for series of their own.
    pub(super) others: Mutex<Option<Totals>>,
    databases: Mutex<HashMap<Box<[u8]>, Weak<DatabaseTotals>>>,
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
            databases: Mutex::default(),
        }
    }

    pub(super) fn publish_counts(&self, counts: Counts) {
        self.idle.set(counts.idle as f64);
        self.active.set(counts.active as f64);
        self.waiters.set(counts.waiters as f64);
        self.abandoned.set(counts.abandoned as f64);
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
        let mut databases = self.databases.lock();
        databases.get(database).and_then(Weak::upgrade).unwrap_or_else(|| {
            databases.retain(|_, totals| totals.strong_count() > 0);
            let totals = Arc::new(DatabaseTotals::new(now));
            databases.insert(database.into(), Arc::downgrade(&totals));
            totals
        })
    }

    pub(super) fn databases(&self) -> Vec<(Box<[u8]>, Arc<DatabaseTotals>)> {
        self.databases.lock().iter().filter_map(|(name, totals)| Some((name.clone(), totals.upgrade()?))).collect()
    }
}
