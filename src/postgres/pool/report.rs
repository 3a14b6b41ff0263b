//! A cluster's pools at one moment, for the metrics and the console.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::scheduler::{Counts, PoolDetail};
use super::statistics::DatabaseUsage;
use super::{Pool, Pools};
use crate::config::Route;
use crate::net::{ServerAddress, Stream};
use crate::postgres::cluster::Peer;
use crate::postgres::usage::Totals;
use crate::postgres::wire::text;

pub struct ClusterReport {
    pub name: String,
    /// Only those to which a login has succeeded.
    pub pools: Vec<PoolReport>,
    pub totals: Totals,
    /// Of the pools that have no series of their own, if there have been any.
    pub others: Option<Totals>,
    pub databases: Vec<(String, DatabaseUsage)>,
}

pub struct PoolReport {
    pub user: String,
    pub database: String,
    pub route: Route,
    /// `None` is no cap.
    pub max_connections: Option<usize>,
    pub clients: usize,
    pub pinned: usize,
    pub counts: Counts,
    pub dialling: usize,
    pub longest_wait: Duration,
    /// `None` if it has no series of its own.
    pub totals: Option<Totals>,
    pub servers: Vec<ServerReport>,
}

pub struct ServerReport {
    pub info: ServerInfo,
    /// `None` while a client has it.
    pub idle_since: Option<Instant>,
    /// It will be closed when it is released.
    pub is_outdated: bool,
}

/// What stays the same while a server connection is open.
#[derive(Clone, Copy)]
pub struct ServerInfo {
    pub pid: i32,
    pub address: ServerAddress,
    /// `None` on a Unix socket.
    pub local_address: Option<SocketAddr>,
    pub is_tls: bool,
    pub opened: Instant,
}

impl ServerInfo {
    pub(super) fn new(stream: &Stream, peer: &Peer, pid: i32, opened: Instant) -> Self {
        let local_address = stream.socket().tcp().and_then(|socket| socket.local_addr().ok());
        Self { pid, address: peer.address, local_address, is_tls: stream.is_tls(), opened }
    }
}

impl ClusterReport {
    pub(super) fn of(cluster: &Pools, pools: &[Arc<Pool>], now: Instant) -> Self {
        let metrics = &cluster.metrics;
        let pools = pools.iter().filter_map(|pool| PoolReport::of(pool, now)).collect();
        let databases = metrics.databases().into_iter().map(|(name, totals)| (text(&name).into(), totals.usage(now)));
        Self {
            name: cluster.cluster.monitor.name.clone(),
            pools,
            totals: metrics.totals(),
            others: metrics.others(),
            databases: databases.collect(),
        }
    }
}

impl PoolReport {
    fn of(pool: &Pool, now: Instant) -> Option<Self> {
        pool.stats.flush(&pool.pools.metrics, now);
        let (totals, servers) = (pool.stats.totals()?, pool.stats.servers());
        let ((counts, first_waiter), PoolDetail { dialling, idle, outdated_before }) =
            pool.pools.update(|scheduler, _| {
                (scheduler.pool_counts(pool.id), scheduler.pool_detail(pool.id, |lease| lease.socket.pid()))
            });
        let server = |info: ServerInfo| ServerReport {
            info,
            idle_since: idle.get(&info.pid).copied(),
            is_outdated: Some(info.opened) < outdated_before,
        };
        Some(Self {
            user: text(&pool.key.user).into(),
            database: text(&pool.key.database).into(),
            route: pool.route.clone(),
            max_connections: Some(pool.limits().connections).filter(|cap| *cap < usize::MAX),
            clients: pool.stats.clients(),
            pinned: pool.pinned.lock().len(),
            counts,
            dialling,
            longest_wait: first_waiter.map_or(Duration::ZERO, |since| now.saturating_duration_since(since)),
            totals,
            servers: servers.into_iter().map(server).collect(),
        })
    }
}
