//! The settings that `[[postgres.routes]]` can override for some users and databases.

use std::net::SocketAddr;
use std::time::Duration;

use super::{Auth, AuthMethod};
use crate::config::read::{Section, choice};
use crate::config::values::ensure_servers;
use crate::config::{Address, ByteSize, Glob, Listen, Secret, Timeout};

/// Postgres keeps its timeouts as milliseconds in an `int`.
const MAX_SERVER_TIMEOUT: Duration = Duration::from_millis(i32::MAX as u64);
/// Postgres cuts every name to this many bytes.
pub const MAX_NAME: usize = 63;
/// The keys of [`Route::bounds`], in its order.
const BOUND_KEYS: [&str; 3] = ["lock_timeout", "query_timeout", "idle_in_transaction_timeout"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Primary,
    Any,
    Standby,
    PreferStandby,
}

choice!(Target { Primary = "primary", Any = "any", Standby = "standby", PreferStandby = "prefer-standby" });

impl Target {
    pub fn uses_standbys(self) -> bool {
        matches!(self, Self::Standby | Self::PreferStandby)
    }
}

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
    pub max_lag: Timeout,
    /// In place of the name that the client asks for.
    pub server_database: Option<String>,
    /// In place of the client's own user.
    pub server_user: Option<String>,
    pub server_password: Option<Secret>,
    /// Startup parameters for clients that do not give them, with names in lower case.
    pub parameters: Vec<(String, String)>,
    /// These three take the place of those in `[postgres.auth]`.
    pub auth_user: Option<String>,
    pub auth_query: Option<String>,
    pub auth_database: Option<String>,
    /// It stands for having no route, under `require_route`.
    pub is_refused: bool,
    pub mode: Mode,
    pub lock_timeout: Timeout,
    pub idle_in_transaction_timeout: Timeout,
    pub query_timeout: Timeout,
    pub connect_timeout: Timeout,
    pub outage_timeout: Timeout,
    pub keepalive: Timeout,
    /// 0 is no cap.
    pub max_connections: usize,
    pub min_connections: usize,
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
        let inherited_password = base.server_password.clone().filter(|_| !section.has("server_user"));
        let mut route = Self {
            servers: section.or("servers", base.servers.clone()),
            target: section.or("target", base.target),
            max_lag: section.or("max_lag", base.max_lag),
            server_database: section.optional("server_database").or_else(|| base.server_database.clone()),
            server_user: section.optional("server_user").or_else(|| base.server_user.clone()),
            server_password: section.secret("server_password").or(inherited_password),
            mode: section.or("mode", base.mode),
            lock_timeout: section.or("lock_timeout", base.lock_timeout),
            idle_in_transaction_timeout: section.or("idle_in_transaction_timeout", base.idle_in_transaction_timeout),
            query_timeout: section.or("query_timeout", base.query_timeout),
            connect_timeout: section.or("connect_timeout", base.connect_timeout),
            outage_timeout: section.optional("outage_timeout").unwrap_or(base.outage_timeout),
            keepalive: section.or("keepalive", base.keepalive),
            max_connections: section.or("max_connections", base.max_connections),
            min_connections: section.or("min_connections", base.min_connections),
            resolve_commits: section.or("resolve_commits", base.resolve_commits),
            replay_transactions: section.or("replay_transactions", base.replay_transactions),
            max_journal: section.or("max_journal", base.max_journal),
            ..Self::default()
        };
        if !inherits_outage_timeout && !section.has("outage_timeout") {
            route.outage_timeout = route.connect_timeout;
        }
        route
    }

    /// Reads one of `[[postgres.routes]]`.
    pub(super) fn read_rule(section: &mut Section, base: &Self, inherits_outage_timeout: bool) -> Self {
        let route = section.overrides(|section| Self::read(section, base, inherits_outage_timeout));
        let [auth_user, auth_query, auth_database] =
            ["auth_user", "auth_query", "auth_database"].map(|key| section.optional::<String>(key));
        let takes_user = auth_query.as_ref().is_none_or(|query| query.contains("$1"));
        section.ensure(takes_user, "auth_query", "write $1 where the user's name goes");
        let (parameters, own_bounds) =
            (section.section("parameters", read_parameters), BOUND_KEYS.map(|key| section.has(key)));
        Self { parameters, auth_user, auth_query, auth_database, own_bounds, ..route }
    }

    /// Checks only keys that `section` sets, since an inherited value was checked where it is written.
    pub(super) fn validate(&self, section: &mut Section, listen: &Listen, auth: &Auth) {
        if section.has("servers") || section.has("listen") {
            ensure_servers(section, &self.servers, listen);
        }
        section.ensure(
            !section.has("min_connections")
                || self.max_connections == 0
                || self.min_connections <= self.max_connections,
            "min_connections",
            format!("it is above max_connections ({}); lower it, or raise that", self.max_connections),
        );
        for (key, name) in [("server_database", &self.server_database), ("server_user", &self.server_user)] {
            let fits = name.as_ref().is_none_or(|name| name.len() <= MAX_NAME);
            section.ensure(fits || !section.has(key), key, format!("a name in Postgres has at most {MAX_NAME} bytes"));
        }
        let has_user = self.server_user.is_some() || self.server_password.is_none();
        section.ensure(has_user, "server_user", "server_password needs its user; add it");
        section.ensure(
            auth.method == AuthMethod::Scram || auth.hba.is_some() || !section.has("server_user"),
            "server_user",
            r#"the server would never check the client's own password; set postgres.auth.method = "scram""#,
        );
        for (key, bound) in BOUND_KEYS.into_iter().zip(self.bounds()) {
            if section.has(key) && bound.timeout.get() > Some(MAX_SERVER_TIMEOUT) {
                section.reject(key, r#"Postgres takes at most 2147483647 ms; write up to "24d", or 0 for off"#);
            }
        }
    }

    pub(super) fn on_servers_of(&self, other: &Self) -> Self {
        Self { servers: other.servers.clone(), target: other.target, max_lag: other.max_lag, ..self.clone() }
    }

    /// The server's name for the database that a client calls `database`.
    pub fn database_on_server<'a>(&'a self, database: &'a [u8]) -> &'a [u8] {
        self.server_database.as_ref().map_or(database, String::as_bytes)
    }

    /// The role that riprap logs in as, for a client that logs in as `user`.
    pub fn user_on_server<'a>(&'a self, user: &'a [u8]) -> &'a [u8] {
        self.server_user.as_ref().map_or(user, String::as_bytes)
    }

    /// The `max_lag` that decides which servers it uses.
    pub fn lag_limit(&self) -> Option<Duration> {
        self.max_lag.get().filter(|_| self.target.uses_standbys())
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

fn read_parameters(section: &mut Section) -> Vec<(String, String)> {
    let names = section.names();
    let read = |key: &str| {
        let name = key.to_ascii_lowercase();
        let is_reserved =
            matches!(&*name, "user" | "database" | "options" | "replication") || name.starts_with("_pq_.");
        let is_name =
            !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.".contains(&byte));
        let value = section.required(key);
        section.ensure(is_name && !is_reserved, key, "name a setting of Postgres, such as timezone");
        (name, value)
    };
    names.map(read).collect()
}

impl Default for Route {
    fn default() -> Self {
        Self {
            servers: vec![SocketAddr::from(([127, 0, 0, 1], 5432)).into()],
            target: Target::Primary,
            max_lag: Timeout::from_secs(30),
            server_database: None,
            server_user: None,
            server_password: None,
            parameters: Vec::new(),
            auth_user: None,
            auth_query: None,
            auth_database: None,
            is_refused: false,
            mode: Mode::Auto,
            lock_timeout: Timeout::from_secs(10),
            idle_in_transaction_timeout: Timeout::from_secs(60),
            query_timeout: Timeout::from_secs(30),
            connect_timeout: Timeout::from_secs(15),
            outage_timeout: Timeout::from_secs(15),
            keepalive: Timeout::from_secs(30),
            max_connections: 20,
            min_connections: 0,
            resolve_commits: true,
            replay_transactions: true,
            max_journal: ByteSize(1 << 20),
            own_bounds: [false; 3],
        }
    }
}
