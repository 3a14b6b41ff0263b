//! `SHOW POOLS`, `DATABASES`, `USERS` and `LISTS`. Each name has one row, since exporters make labels of the names.

use std::collections::BTreeMap;

use crate::config::{Mode, Route};
use crate::console::table::Kind::{Int, Text};
use crate::console::table::{Column, Row, Value, row};
use crate::postgres::{ClusterReport, PoolReport};
use crate::replica::Replica;

pub const POOLS: [Column; 20] = [
    ("database", Text),
    ("user", Text),
    ("cl_active", Int),
    ("cl_waiting", Int),
    ("cl_active_cancel_req", Int),
    ("cl_waiting_cancel_req", Int),
    ("sv_active", Int),
    ("sv_active_cancel", Int),
    ("sv_being_canceled", Int),
    ("sv_idle", Int),
    ("sv_used", Int),
    ("sv_tested", Int),
    ("sv_login", Int),
    ("maxwait", Int),
    ("maxwait_us", Int),
    ("pool_mode", Text),
    ("load_balance_hosts", Text),
    ("pool_size", Int),
    ("cl_pinned", Int),
    ("sv_abandoned", Int),
];

pub const DATABASES: [Column; 17] = [
    ("name", Text),
    ("host", Text),
    ("port", Int),
    ("database", Text),
    ("force_user", Text),
    ("pool_size", Int),
    ("min_pool_size", Int),
    // PgBouncer 1.24 renamed it `reserve_pool_size`. Some exporters need the old name, and others fail if both are there.
    ("reserve_pool", Int),
    ("server_lifetime", Int),
    ("pool_mode", Text),
    ("load_balance_hosts", Text),
    ("max_connections", Int),
    ("current_connections", Int),
    ("max_client_connections", Int),
    ("current_client_connections", Int),
    ("paused", Int),
    ("disabled", Int),
];

pub const USERS: [Column; 8] = [
    ("name", Text),
    ("pool_size", Text),
    ("reserve_pool_size", Text),
    ("pool_mode", Text),
    ("max_user_connections", Int),
    ("current_connections", Int),
    ("max_user_client_connections", Int),
    ("current_client_connections", Int),
];

pub const LISTS: [Column; 2] = [("list", Text), ("items", Int)];

/// The pools that share a name. A reload can leave a user and database with pools in two clusters.
#[derive(Default)]
struct Group<'a>(Vec<&'a PoolReport>);

impl<'a> Group<'a> {
    fn by<Key: Ord>(clusters: &'a [ClusterReport], key: impl Fn(&'a PoolReport) -> Key) -> BTreeMap<Key, Self> {
        let mut groups = BTreeMap::<_, Self>::new();
        for pool in clusters.iter().flat_map(|cluster| &cluster.pools) {
            groups.entry(key(pool)).or_default().0.push(pool);
        }
        groups
    }

    fn sum(&self, count: impl Fn(&PoolReport) -> usize) -> usize {
        self.0.iter().copied().map(count).sum()
    }

    fn clients(&self) -> usize {
        self.sum(|pool| pool.clients)
    }

    fn servers(&self) -> usize {
        self.sum(|pool| pool.counts.idle + pool.counts.active + pool.dialling)
    }

    /// That of the pool with the most clients.
    fn route(&self) -> Option<&'a Route> {
        self.0.iter().max_by_key(|pool| pool.clients).map(|pool| &pool.route)
    }
}

pub fn pool_mode(route: &Route) -> &'static str {
    if route.mode == Mode::Session { "session" } else { "transaction" }
}

pub fn pools(clusters: &[ClusterReport]) -> Vec<Row> {
    let row = |((database, user), group): ((&str, &str), Group<'_>)| {
        let waiters = group.sum(|pool| pool.counts.waiters);
        let wait = group.0.iter().map(|pool| pool.longest_wait).max().unwrap_or_default();
        row![
            database,
            user,
            group.clients().saturating_sub(waiters),
            waiters,
            0,
            0,
            group.sum(|pool| pool.counts.active),
            0,
            0,
            group.sum(|pool| pool.counts.idle),
            0,
            0,
            group.sum(|pool| pool.dialling),
            wait.as_secs(),
            wait.subsec_micros(),
            group.route().map(pool_mode),
            Value::Null,
            group.route().map(|route| route.max_connections),
            group.sum(|pool| pool.pinned),
            group.sum(|pool| pool.counts.abandoned),
        ]
    };
    Group::by(clusters, |pool| (&*pool.database, &*pool.user)).into_iter().map(row).collect()
}

/// Those that have a pool, that a route names, or that are paused by name.
pub fn databases(clusters: &[ClusterReport], replica: &Replica) -> Vec<Row> {
    let (settings, paused) = (replica.settings(), replica.health.paused());
    let Some(settings) = &settings.postgres else { return Vec::new() };
    let mut groups = Group::by(clusters, |pool| &*pool.database);
    let routed = settings.routes.iter().filter_map(|rule| rule.database.exact());
    for name in routed.chain(paused.databases.iter().filter_map(|name| str::from_utf8(name).ok())) {
        groups.entry(name).or_default();
    }
    let row = |(name, group): (&str, Group<'_>)| {
        let rule = settings.routes.iter().find(|rule| rule.database.matches(name.as_bytes()));
        let route = group.route().or(rule.map(|rule| &rule.route)).unwrap_or(&settings.base);
        row![
            name,
            Vec::from_iter(route.servers.iter().map(|server| &*server.host)).join(","),
            route.servers.first().map(|server| server.port),
            route.server_database.as_deref().unwrap_or(name),
            route.server_user.as_deref(),
            route.max_connections,
            route.min_connections,
            0,
            settings.server_lifetime.get().unwrap_or_default().as_secs(),
            pool_mode(route),
            Value::Null,
            0,
            group.servers(),
            0,
            group.clients(),
            paused.covers(name.as_bytes()),
            0,
        ]
    };
    groups.into_iter().map(row).collect()
}

pub fn users(clusters: &[ClusterReport]) -> Vec<Row> {
    let row =
        |(name, group): (&str, Group<'_>)| row![name, "", "", Value::Null, 0, group.servers(), 0, group.clients()];
    Group::by(clusters, |pool| &*pool.user).into_iter().map(row).collect()
}

pub fn lists(clusters: &[ClusterReport], replica: &Replica, logging_in: usize) -> Vec<Row> {
    let all = Group::by(clusters, |_| ()).remove(&()).unwrap_or_default();
    vec![
        row!["databases", databases(clusters, replica).len()],
        row!["users", Group::by(clusters, |pool| &pool.user).len()],
        row!["peers", replica.settings().admin.as_ref().map_or(0, |admin| admin.peers.len())],
        row!["pools", Group::by(clusters, |pool| (&pool.database, &pool.user)).len()],
        row!["peer_pools", 0],
        row!["free_clients", 0],
        row!["used_clients", all.clients()],
        row!["login_clients", logging_in],
        row!["free_servers", 0],
        row!["used_servers", all.servers()],
        row!["dns_names", 0],
        row!["dns_zones", 0],
        row!["dns_queries", 0],
        row!["dns_pending", 0],
    ]
}
