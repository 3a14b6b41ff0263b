//! Every cluster that the settings name, and which of them has the pool for a user and database.

use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use super::{ClusterReport, ClusterStatus, Pool, PoolKey, Pools};
use crate::config::{self, Route};
use crate::health::{Health, Paused};
use crate::postgres::cluster::{Cluster, Dialler, Histories};

pub struct Clusters(Mutex<Inner>);

struct Inner {
    settings: Arc<config::Postgres>,
    dialler: Arc<Dialler>,
    health: Arc<Health>,
    histories: Histories,
    paused: Paused,
    configured: Vec<Arc<Pools>>,
    /// Clusters that no route leads to any more. Each lasts until its last connection is released.
    retired: Vec<Weak<Pools>>,
}

impl Clusters {
    pub fn new(settings: Arc<config::Postgres>, dialler: Arc<Dialler>, health: Arc<Health>) -> Self {
        let (histories, paused, configured, retired) = Default::default();
        Self(Mutex::new(Inner { settings, dialler, health, histories, paused, configured, retired }))
    }

    /// Starts every cluster, so that it has metrics and a status before its first client.
    pub fn start(&self) {
        self.0.lock().start();
    }

    /// The pool for `key` under the current settings.
    pub fn pool(&self, key: &PoolKey) -> Arc<Pool> {
        self.0.lock().pool(key, None)
    }

    /// Gives each pool a successor under `settings`, in whichever cluster its route now leads to.
    pub fn apply(&self, settings: Arc<config::Postgres>, dialler: Arc<Dialler>) {
        let inner = &mut *self.0.lock();
        (inner.settings, inner.dialler) = (settings, dialler);
        for pools in &inner.configured {
            pools.cluster.set_dialler(inner.dialler.clone());
            pools.set_max_total(inner.settings.max_total_connections);
        }
        let before: Vec<_> = inner.configured.iter().flat_map(|pools| pools.current()).collect();
        // A pool for `auth_query` is replaced at its next use, since it takes the route of the client that logs in.
        for old in before.iter().filter(|pool| !pool.key.is_for_auth) {
            if !inner.pool(&old.key, Some(old)).shares_connections_with(old) {
                old.pools.evict(old);
            }
        }
        inner.retired.retain(|pools| pools.strong_count() > 0);
        for pools in inner
            .configured
            .extract_if(.., |pools| !inner.settings.all_routes().any(|route| pools.cluster.serves(route)))
        {
            pools.retire();
            inner.retired.push(Arc::downgrade(&pools));
        }
        inner.start();
    }

    /// The pools that new clients would be given.
    pub fn pools(&self) -> Vec<Arc<Pool>> {
        self.0.lock().configured.iter().flat_map(|pools| pools.current()).collect()
    }

    pub fn set_paused(&self, paused: &Paused) {
        let inner = &mut *self.0.lock();
        inner.paused = paused.clone();
        inner.all().iter().for_each(|pools| pools.set_paused(paused, Instant::now()));
    }

    /// Whether no server is doing anything for riprap in `database`, or else in any.
    pub fn are_quiet(&self, database: Option<&[u8]>) -> bool {
        self.0.lock().all().iter().all(|pools| pools.are_quiet(database))
    }

    /// Whether a client has lately used `database`.
    pub fn has_database(&self, database: &[u8]) -> bool {
        self.0.lock().all().iter().flat_map(|pools| pools.current()).any(|pool| *pool.key.database == *database)
    }

    /// Closes idle connections to `database` in every cluster, since different routes may reach the same server.
    pub fn close_connections(&self, database: &[u8]) {
        let all = self.0.lock().all();
        all.iter().for_each(|pools| pools.close_connections(database));
    }

    pub fn reconnect(&self, database: Option<&[u8]>) {
        let all = self.0.lock().all();
        all.iter().for_each(|pools| pools.reconnect(database));
    }

    pub fn reports(&self) -> Vec<ClusterReport> {
        let all = self.0.lock().all();
        all.iter().map(|pools| pools.report(Instant::now())).collect()
    }

    pub fn status(&self) -> Vec<ClusterStatus> {
        let (all, settings) = {
            let inner = self.0.lock();
            (inner.all(), inner.settings.clone())
        };
        let status = |pools: &Arc<Pools>| {
            let route = settings.all_routes().find(|route| pools.cluster.serves(route));
            pools.status(route.and_then(|route| route.outage_timeout.get()), Instant::now())
        };
        all.iter().filter_map(status).collect()
    }
}

impl Inner {
    fn start(&mut self) {
        for route in self.settings.clone().all_routes() {
            self.pools(route);
        }
    }

    fn all(&self) -> Vec<Arc<Pools>> {
        self.configured.iter().cloned().chain(self.retired.iter().filter_map(Weak::upgrade)).collect()
    }

    fn pool(&mut self, key: &PoolKey, predecessor: Option<&Pool>) -> Arc<Pool> {
        let route = self.settings.route(&key.user, &key.database).clone();
        self.pools(&route).pool(key, route, &self.settings, predecessor)
    }

    fn pools(&mut self, route: &Route) -> Arc<Pools> {
        if let Some(pools) = self.configured.iter().find(|pools| pools.cluster.serves(route)) {
            return pools.clone();
        }
        let cluster = Cluster::new(route, self.dialler.clone(), self.health.clone(), &self.histories);
        cluster.monitor.set_paused(&self.paused, Instant::now());
        let pools = Pools::start(cluster, route.servers.len(), self.settings.max_total_connections);
        self.configured.push(pools.clone());
        pools
    }
}
