//! The settings that `[[postgres.routes]]` can override for some users and databases.

use std::net::SocketAddr;
use std::time::Duration;

use crate::config::read::{Section, choice};
use crate::config::values::ensure_servers;
use crate::config::{Address, ByteSize, Glob, Listen, Timeout};

/// Postgres keeps its timeouts as milliseconds in an `int`.
const MAX_SERVER_TIMEOUT: Duration = Duration::from_millis(i32::MAX as u64);
/// The keys of [`Route::bounds`], in its order.
const BOUND_KEYS: [&str; 3] = ["lock_timeout", "query_timeout", "idle_in_transaction_timeout"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Primary,
    Any,
}

choice!(Target { Primary = "primary", Any = "any" });

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Mode {
    #[default]
    Auto,
    Session,
}

choice!(Mode { Auto = "auto", Session = "session" });

/// The values for one user and database.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// Never empty.
    pub servers: Vec<Address>,
    pub target: Target,
    pub mode: Mode,
    pub lock_timeout: Timeout,
    pub idle_in_transaction_timeout: Timeout,
    pub query_timeout: Timeout,
    pub connect_timeout: Timeout,
    pub outage_timeout: Timeout,
    pub keepalive: Timeout,
    /// 0 is no cap.
    pub max_connections: usize,
    pub resolve_commits: bool,
    pub replay_transactions: bool,
    pub max_journal: ByteSize,
    /// For each of [`Self::bounds`], whether one of `[[postgres.routes]]` itself sets it.
    pub own_bounds: [bool; 3],
}

/// A timeout that the server enforces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bound {
    /// As Postgres names it.
    pub name: &'static str,
    pub timeout: Timeout,
    /// A route's own value beats `ALTER ROLE` and `ALTER DATABASE`, and a value from `[postgres]` does not.
    pub is_set_by_route: bool,
}

/// One of `[[postgres.routes]]`, with the values that it inherits filled in.
#[derive(Clone, Debug)]
pub struct RouteRule {
    pub user: Glob,
    pub database: Glob,
    pub route: Route,
}

impl Route {
    /// Missing keys come from `base`, except that `outage_timeout` follows `connect_timeout` unless it is inherited.
    pub(super) fn read(section: &mut Section, base: &Self, inherits_outage_timeout: bool) -> Self {
        let mut route = Self {
            servers: section.or("servers", base.servers.clone()),
            target: section.or("target", base.target),
            mode: section.or("mode", base.mode),
            lock_timeout: section.or("lock_timeout", base.lock_timeout),
            idle_in_transaction_timeout: section.or("idle_in_transaction_timeout", base.idle_in_transaction_timeout),
            query_timeout: section.or("query_timeout", base.query_timeout),
            connect_timeout: section.or("connect_timeout", base.connect_timeout),
            outage_timeout: section.optional("outage_timeout").unwrap_or(base.outage_timeout),
            keepalive: section.or("keepalive", base.keepalive),
            max_connections: section.or("max_connections", base.max_connections),
            resolve_commits: section.or("resolve_commits", base.resolve_commits),
            replay_transactions: section.or("replay_transactions", base.replay_transactions),
            max_journal: section.or("max_journal", base.max_journal),
            own_bounds: [false; 3],
        };
        if !inherits_outage_timeout && !section.has("outage_timeout") {
            route.outage_timeout = route.connect_timeout;
        }
        route
    }

    /// Reads one of `[[postgres.routes]]`.
    pub(super) fn read_rule(section: &mut Section, base: &Self, inherits_outage_timeout: bool) -> Self {
        let route = section.overrides(|section| Self::read(section, base, inherits_outage_timeout));
        Self { own_bounds: BOUND_KEYS.map(|key| section.has(key)), ..route }
    }

    /// Checks only keys that `section` sets, since an inherited value was checked where it is written.
    pub(super) fn validate(&self, section: &mut Section, listen: &Listen) {
        if section.has("servers") || section.has("listen") {
            ensure_servers(section, &self.servers, listen);
        }
        for (key, bound) in BOUND_KEYS.into_iter().zip(self.bounds()) {
            if section.has(key) && bound.timeout.get() > Some(MAX_SERVER_TIMEOUT) {
                section.reject(key, r#"Postgres takes at most 2147483647 ms; write up to "24d", or 0 for off"#);
            }
        }
    }

    pub fn bounds(&self) -> [Bound; 3] {
        let [lock, query, idle] = self.own_bounds;
        [
            ("lock_timeout", self.lock_timeout, lock),
            ("statement_timeout", self.query_timeout, query),
            ("idle_in_transaction_session_timeout", self.idle_in_transaction_timeout, idle),
        ]
        .map(|(name, timeout, is_set_by_route)| Bound { name, timeout, is_set_by_route })
    }
}

impl Default for Route {
    fn default() -> Self {
        Self {
            servers: vec![SocketAddr::from(([127, 0, 0, 1], 5432)).into()],
            target: Target::Primary,
            mode: Mode::Auto,
            lock_timeout: Timeout::from_secs(10),
            idle_in_transaction_timeout: Timeout::from_secs(60),
            query_timeout: Timeout::from_secs(30),
            connect_timeout: Timeout::from_secs(15),
            outage_timeout: Timeout::from_secs(15),
            keepalive: Timeout::from_secs(30),
            max_connections: 20,
            resolve_commits: true,
            replay_transactions: true,
            max_journal: ByteSize(1 << 20),
            own_bounds: [false; 3],
        }
    }
}
