//! `[[postgres.routes]]`: other servers, modes or bounds for some users and databases.

use std::net::SocketAddr;
use std::time::Duration;

use super::Postgres;
use crate::config::read::{Section, choice};
use crate::config::values::ensure_servers;
use crate::config::{Address, Glob, Timeout};

/// Postgres keeps its timeouts as milliseconds in an `int`.
const LONGEST_INJECTED: Duration = Duration::from_millis(i32::MAX as u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Target {
    #[default]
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

/// The values in force for one user and database.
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
}

impl Route {
    /// Blames only keys that `section` sets, since an inherited value was checked where it is written.
    pub(super) fn validate(&self, section: &mut Section, listen: SocketAddr) {
        if section.has("servers") || section.has("listen") {
            ensure_servers(section, &self.servers, listen);
        }
        for (key, timeout) in [
            ("lock_timeout", self.lock_timeout),
            ("idle_in_transaction_timeout", self.idle_in_transaction_timeout),
            ("query_timeout", self.query_timeout),
        ] {
            if section.has(key) && timeout.get() > Some(LONGEST_INJECTED) {
                section.reject(key, r#"Postgres takes at most 2147483647 ms; write up to "24d", or 0 for off"#);
            }
        }
    }
}

impl Default for Route {
    fn default() -> Self {
        Postgres::default().unrouted()
    }
}

/// A route as written: whom it matches, and what it overrides.
#[derive(Clone, Debug, Default)]
pub struct RouteRule {
    pub user: Glob,
    pub database: Glob,
    pub servers: Option<Vec<Address>>,
    pub target: Option<Target>,
    pub mode: Option<Mode>,
    pub lock_timeout: Option<Timeout>,
    pub idle_in_transaction_timeout: Option<Timeout>,
    pub query_timeout: Option<Timeout>,
    pub connect_timeout: Option<Timeout>,
    pub outage_timeout: Option<Timeout>,
    pub keepalive: Option<Timeout>,
    pub max_connections: Option<usize>,
}

impl RouteRule {
    pub(super) fn read(section: &mut Section) -> Self {
        Self {
            user: section.or("user", Glob::default()),
            database: section.or("database", Glob::default()),
            servers: section.optional("servers"),
            target: section.optional("target"),
            mode: section.optional("mode"),
            lock_timeout: section.optional("lock_timeout"),
            idle_in_transaction_timeout: section.optional("idle_in_transaction_timeout"),
            query_timeout: section.optional("query_timeout"),
            connect_timeout: section.optional("connect_timeout"),
            outage_timeout: section.optional("outage_timeout"),
            keepalive: section.optional("keepalive"),
            max_connections: section.optional("max_connections"),
        }
    }

    pub fn over(&self, base: &Postgres) -> Route {
        let connect_timeout = self.connect_timeout.unwrap_or(base.connect_timeout);
        Route {
            servers: self.servers.as_ref().unwrap_or(&base.servers).clone(),
            target: self.target.unwrap_or(base.target),
            mode: self.mode.unwrap_or(base.mode),
            lock_timeout: self.lock_timeout.unwrap_or(base.lock_timeout),
            idle_in_transaction_timeout: self.idle_in_transaction_timeout.unwrap_or(base.idle_in_transaction_timeout),
            query_timeout: self.query_timeout.unwrap_or(base.query_timeout),
            connect_timeout,
            outage_timeout: self.outage_timeout.or(base.outage_timeout).unwrap_or(connect_timeout),
            keepalive: self.keepalive.unwrap_or(base.keepalive),
            max_connections: self.max_connections.unwrap_or(base.max_connections),
        }
    }
}
