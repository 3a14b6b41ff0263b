//! `[postgres]`: the listener, the servers, the bounds and the pools.

mod auth;
mod route;
mod signals;

use std::collections::BTreeMap;
use std::net::SocketAddr;

pub use auth::{Auth, AuthMethod};
pub use route::{Mode, Route, RouteRule, Target};

use super::read::Section;
use super::{Address, ListenerTls, ServerTls, Timeout, TlsMode};

/// A cap of 0 is no cap. What a route can override is best read through [`Postgres::route`].
#[derive(Clone, Debug)]
pub struct Postgres {
    pub listen: SocketAddr,
    pub servers: Vec<Address>,
    pub target: Target,
    pub mode: Mode,
    pub lock_timeout: Timeout,
    pub idle_in_transaction_timeout: Timeout,
    pub query_timeout: Timeout,
    pub connect_timeout: Timeout,
    /// `None` follows `connect_timeout`.
    pub outage_timeout: Option<Timeout>,
    pub keepalive: Timeout,
    pub max_connections: usize,
    pub max_total_connections: usize,
    pub max_clients: usize,
    /// On each server connection; at least 1.
    pub max_prepared_statements: usize,
    pub server_idle_timeout: Timeout,
    pub server_lifetime: Timeout,
    pub replay_reads: bool,
    pub pin_on: Vec<String>,
    pub auth: Auth,
    pub tls: ListenerTls,
    pub server_tls: ServerTls,
    /// The SQLSTATE to send, by reason, where it is not the usual one.
    pub signals: BTreeMap<String, String>,
    pub routes: Vec<RouteRule>,
}

impl Postgres {
    pub(super) fn read(section: &mut Section) -> Self {
        let listen = section.or("listen", ([127, 0, 0, 1], 6432).into());
        let postgres = Self {
            listen,
            servers: section.or("servers", vec![SocketAddr::from(([127, 0, 0, 1], 5432)).into()]),
            target: section.or("target", Target::Primary),
            mode: section.or("mode", Mode::Auto),
            lock_timeout: section.or("lock_timeout", Timeout::from_secs(10)),
            idle_in_transaction_timeout: section.or("idle_in_transaction_timeout", Timeout::from_secs(60)),
            query_timeout: section.or("query_timeout", Timeout::from_secs(30)),
            connect_timeout: section.or("connect_timeout", Timeout::from_secs(15)),
            outage_timeout: section.optional("outage_timeout"),
            keepalive: section.or("keepalive", Timeout::from_secs(30)),
            max_connections: section.or("max_connections", 20),
            max_total_connections: section.or("max_total_connections", 0),
            max_clients: section.or("max_clients", 10_000),
            max_prepared_statements: section.positive("max_prepared_statements", 500),
            server_idle_timeout: section.or("server_idle_timeout", Timeout::from_secs(10 * 60)),
            server_lifetime: section.or("server_lifetime", Timeout::from_secs(60 * 60)),
            replay_reads: section.or("replay_reads", true),
            pin_on: section.or("pin_on", Vec::new()),
            auth: section.section("auth", Auth::read),
            tls: section.section("tls", ListenerTls::read_negotiated),
            server_tls: section.section("server_tls", |tls| ServerTls::read(tls, TlsMode::Prefer)),
            signals: section.section("signals", signals::read),
            routes: Vec::new(),
        };
        // Such a name would match no call, and the state would reach other clients unnoticed.
        section.ensure(
            !postgres.pin_on.iter().any(|name| name.contains(['(', ',', '*'])),
            "pin_on",
            r#"list each function's bare name, with no parentheses or pattern: ["set_tenant"]"#,
        );
        postgres.unrouted().validate(section, listen);
        let routes = section.repeated("routes", |section| {
            let rule = RouteRule::read(section);
            rule.over(&postgres).validate(section, listen);
            rule
        });
        Self { routes, ..postgres }
    }

    /// What holds for a client, after the first route that matches it.
    pub fn route(&self, user: &[u8], database: &[u8]) -> Route {
        (self.routes.iter())
            .find(|rule| rule.user.matches(user) && rule.database.matches(database))
            .map_or_else(|| self.unrouted(), |rule| rule.over(self))
    }

    /// What holds for a client that no route matches.
    pub fn unrouted(&self) -> Route {
        RouteRule::default().over(self)
    }
}

impl Default for Postgres {
    fn default() -> Self {
        Section::defaults(Self::read)
    }
}
