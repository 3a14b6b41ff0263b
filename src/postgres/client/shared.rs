//! What all clients of one listener share.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio_rustls::TlsAcceptor;

use super::roster::Roster;
use crate::config::{self, Address, Route, Target};
use crate::health::Health;
use crate::postgres::auth::random;
use crate::postgres::auth::users_file::UsersFile;
use crate::postgres::cluster::{Cluster, Dialler};
use crate::postgres::pool::Pools;
use crate::postgres::signal::{Codes, Reason};

pub struct Shared {
    pub settings: Arc<config::Postgres>,
    pub(super) acceptor: TlsAcceptor,
    pub(super) users: Option<UsersFile>,
    /// Makes the salts of users that do not exist.
    pub(super) mock_secret: [u8; 32],
    pub(super) codes: Arc<Codes>,
    pub roster: Arc<Roster>,
    dialler: Arc<Dialler>,
    health: Arc<Health>,
    clusters: Mutex<HashMap<ClusterKey, Arc<Pools>>>,
}

type ClusterKey = (Vec<Address>, Target);

impl Shared {
    pub fn new(
        settings: config::Postgres,
        acceptor: TlsAcceptor,
        dialler: Dialler,
        users: Option<UsersFile>,
        health: Arc<Health>,
    ) -> Self {
        Self {
            acceptor,
            users,
            mock_secret: random(),
            codes: Arc::new(Codes(settings.signals.clone())),
            roster: Arc::new(Roster::new(settings.max_clients)),
            dialler: Arc::new(dialler),
            health,
            clusters: Mutex::default(),
            settings: Arc::new(settings),
        }
    }

    /// The pools of the cluster that `route` leads to.
    pub fn pools(&self, route: &Route) -> Arc<Pools> {
        let start = || {
            let cluster = Cluster::new(route.servers.clone(), route.target, self.dialler.clone(), self.health.clone());
            Pools::start(cluster, self.settings.clone(), self.codes.clone())
        };
        self.clusters.lock().entry((route.servers.clone(), route.target)).or_insert_with(start).clone()
    }

    /// Routes may list different servers and still reach the same one, so this asks all clusters.
    pub(super) fn vacate(&self, database: &[u8]) {
        let clusters: Vec<_> = self.clusters.lock().values().cloned().collect();
        clusters.iter().for_each(|pools| pools.vacate(database));
    }

    pub(super) fn signalled(&self, address: IpAddr, reason: Reason) {
        metrics::counter!("riprap_postgres_signals_total", "reason" => reason.name()).increment(1);
        tracing::debug!(%address, reason = reason.name(), "sent a signal");
        self.health.signalled(address, Instant::now());
    }
}
