//! `[postgres]`: the listener, the servers, the timeouts and the pools.

mod auth;
mod route;
mod signals;

use std::collections::BTreeMap;

pub use auth::{Auth, AuthMethod, HbaSource};
pub use route::{Bound, MAX_NAME, Mode, Route, RouteRule, Target};

use super::read::Section;
use super::{ByteSize, FileMode, Glob, Listen, ListenerTls, Ranges, ServerTls, Timeout};

/// A cap of 0 is no cap.
#[derive(Clone, Debug)]
pub struct Postgres {
    pub listen: Listen,
    pub socket_mode: FileMode,
    pub socket_group: Option<String>,
    /// The load balancers, whose connections begin with a PROXY header.
    pub proxy_protocol_from: Ranges,
    pub application_name_add_host: bool,
    /// For clients that no route matches.
    pub base: Route,
    pub max_total_connections: usize,
    pub max_clients: usize,
    pub max_memory: ByteSize,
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
        let postgres = Self {
            listen: section.or("listen", Listen::default()),
            socket_mode: section.or("socket_mode", FileMode(0o777)),
            socket_group: section.optional("socket_group"),
            proxy_protocol_from: section.or("proxy_protocol_from", Ranges::default()),
            application_name_add_host: section.or("application_name_add_host", false),
            base: Route::read(section, &Route::default(), false),
            max_total_connections: section.or("max_total_connections", 0),
            max_clients: section.or("max_clients", 10_000),
            max_memory: section.or("max_memory", ByteSize(256 << 20)),
            max_prepared_statements: section.positive("max_prepared_statements", 500),
            server_idle_timeout: section.or("server_idle_timeout", Timeout::from_secs(10 * 60)),
            server_lifetime: section.or("server_lifetime", Timeout::from_secs(60 * 60)),
            replay_reads: section.or("replay_reads", true),
            pin_on: section.or("pin_on", Vec::new()),
            auth: section.section("auth", Auth::read),
            tls: section.section("tls", ListenerTls::read_negotiated),
            server_tls: section.section("server_tls", ServerTls::read_postgres),
            signals: section.section("signals", signals::read),
            routes: Vec::new(),
        };
        // Such a name would match no call, and the state would reach other clients unnoticed.
        section.ensure(
            !postgres.pin_on.iter().any(|name| name.contains(['(', ',', '*'])),
            "pin_on",
            r#"list each function's bare name, with no parentheses or pattern: ["set_tenant"]"#,
        );
        postgres.base.validate(section, &postgres.listen, &postgres.auth);
        let has_outage_timeout = section.has("outage_timeout");
        let routes = section.repeated("routes", |section| {
            let [user, database] = ["user", "database"].map(|key| section.or(key, Glob::default()));
            let route = Route::read_rule(section, &postgres.base, has_outage_timeout);
            route.validate(section, &postgres.listen, &postgres.auth);
            RouteRule { user, database, route }
        });
        let mut base = postgres.base;
        if section.or("require_route", false) {
            // Servers that only the base names would be watched, although no client can reach them.
            base = Route {
                is_refused: true,
                ..routes.first().map_or(base.clone(), |rule| base.on_servers_of(&rule.route))
            };
        }
        Self { base, routes, ..postgres }
    }

    /// The first route that matches a client, or else the base.
    pub fn route(&self, user: &[u8], database: &[u8]) -> &Route {
        let rule = self.routes.iter().find(|rule| rule.user.matches(user) && rule.database.matches(database));
        rule.map_or(&self.base, |rule| &rule.route)
    }

    pub fn all_routes(&self) -> impl Iterator<Item = &Route> {
        std::iter::once(&self.base).chain(self.routes.iter().map(|rule| &rule.route))
    }
}

impl Default for Postgres {
    fn default() -> Self {
        Section::defaults(Self::read)
    }
}
