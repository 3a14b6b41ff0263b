//! The `SHOW` commands. Their columns are those of PgBouncer 1.25, in its order, and riprap's own come after them.

mod config;
mod connections;
mod pools;
mod stats;

use std::sync::Arc;

use pgwire::error::ErrorInfo;

use super::error::{notice, warning};
use super::table::Kind::Text;
use super::table::{Column, Row, row};
use crate::admin::{Replicas, Unanswered};
use crate::health::clients::{Filter, Protocol};
use crate::postgres::Gateway;
use crate::replica::Replica;

/// Tools take the first version number to tell which columns there are.
const VERSION: &str = concat!("PgBouncer 1.25.0 (compatible; riprap ", env!("CARGO_PKG_VERSION"), ")");

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Show {
    Holders,
    Clients,
    Servers,
    Pools,
    Databases,
    Users,
    Stats,
    StatsTotals,
    StatsAverages,
    Totals,
    Lists,
    State,
    Config,
    Version,
    Help,
}

const SHOWS: [(&str, Show, &str); 15] = [
    ("HOLDERS", Show::Holders, "Who holds the server connections, on all replicas, longest first"),
    ("CLIENTS", Show::Clients, "This replica's clients, longest holder first"),
    ("SERVERS", Show::Servers, "Server connections"),
    ("POOLS", Show::Pools, "Clients, waiters and connections for each database and user"),
    ("DATABASES", Show::Databases, "Each database's servers, limits and connections"),
    ("USERS", Show::Users, "Each user's connections"),
    ("STATS", Show::Stats, "Queries, transactions, bytes and times for each database"),
    ("STATS_TOTALS", Show::StatsTotals, "Only the totals of SHOW STATS"),
    ("STATS_AVERAGES", Show::StatsAverages, "Only the averages of SHOW STATS"),
    ("TOTALS", Show::Totals, "SHOW STATS for all databases together"),
    ("LISTS", Show::Lists, "How many databases, users, pools, clients and servers there are"),
    ("STATE", Show::State, "Whether riprap is paused"),
    ("CONFIG", Show::Config, "The settings, without secrets"),
    ("VERSION", Show::Version, "riprap's version"),
    ("HELP", Show::Help, "This list"),
];

const ADMIN_COMMANDS: [(&str, &str); 5] = [
    ("KILL_CLIENT id", "Ends a client and rolls its transaction back"),
    ("PAUSE [db] [FOR '60s']", "Holds new transactions, and returns once the open ones have ended"),
    ("RESUME [db]", "Ends a pause"),
    ("RECONNECT [db]", "Replaces each server connection as soon as no client has it"),
    ("RELOAD", "Reads the settings again"),
];

impl Show {
    pub fn named(name: &str) -> Option<Self> {
        SHOWS.into_iter().find(|(known, ..)| known.eq_ignore_ascii_case(name)).map(|(_, show, _)| show)
    }

    pub fn columns(self) -> Vec<Column> {
        match self {
            Self::Holders => connections::HOLDERS.into(),
            Self::Clients => [&connections::SOCKETS[..], &connections::CLIENTS].concat(),
            Self::Servers => connections::SOCKETS.into(),
            Self::Pools => pools::POOLS.into(),
            Self::Databases => pools::DATABASES.into(),
            Self::Users => pools::USERS.into(),
            Self::Stats => stats::stats_columns(),
            Self::StatsTotals => stats::totals_columns(),
            Self::StatsAverages => stats::averages_columns(),
            Self::Totals => stats::SUMS.into(),
            Self::Lists => pools::LISTS.into(),
            Self::State => vec![("key", Text), ("value", Text)],
            Self::Config => config::CONFIG.into(),
            Self::Version => vec![("version", Text)],
            Self::Help => vec![("command", Text), ("description", Text)],
        }
    }

    pub async fn rows(self, replica: &Arc<Replica>, gateway: &Gateway, notices: &mut Vec<ErrorInfo>) -> Vec<Row> {
        let needs_clients = matches!(self, Self::Holders | Self::Clients | Self::Servers);
        let mut clients = Vec::new();
        if needs_clients {
            // An exporter reads each replica, and would count the peers' clients twice.
            let peers = Some(self == Self::Holders);
            let filter = Filter { protocol: Some(Protocol::Postgres), peers, ..Filter::default() };
            let list = Replicas::new(replica.clone()).clients(&filter).await;
            let missing = |Unanswered { address, error }| warning(format!("clients of {address} are missing: {error}"));
            notices.extend(list.unanswered.into_iter().map(missing));
            clients = list.clients;
        } else if self == Self::Help {
            notices.push(usage());
        }
        let (replica, gateway) = (replica.clone(), gateway.clone());
        // Thousands of rows would hold a worker, and the clients that it serves, for too long.
        let rows = tokio::task::spawn_blocking(move || match self {
            Self::Holders => connections::holders(&clients),
            Self::Clients => connections::clients(&clients),
            Self::Servers => connections::servers(&gateway.pools(), &clients),
            Self::Pools => pools::pools(&gateway.pools()),
            Self::Databases => pools::databases(&gateway.pools(), &replica),
            Self::Users => pools::users(&gateway.pools()),
            Self::Stats => stats::stats(&gateway.pools()),
            Self::StatsTotals => stats::totals(&gateway.pools()),
            Self::StatsAverages => stats::averages(&gateway.pools()),
            Self::Totals => stats::sums(&gateway.pools()),
            Self::Lists => pools::lists(&gateway.pools(), &replica, gateway.logging_in()),
            Self::State => state(replica.health.paused().all),
            Self::Config => config::config(&replica.settings()),
            Self::Version => vec![row![VERSION]],
            Self::Help => help().map(|(command, description)| row![command, description]).collect(),
        });
        rows.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }
}

fn state(is_paused: bool) -> Vec<Row> {
    let states = [("active", !is_paused), ("paused", is_paused), ("suspended", false)];
    states.into_iter().map(|(state, holds)| row![state, if holds { "yes" } else { "no" }]).collect()
}

fn help() -> impl Iterator<Item = (String, &'static str)> {
    let shows = SHOWS.into_iter().map(|(name, _, description)| (format!("SHOW {name}"), description));
    shows.chain(ADMIN_COMMANDS.map(|(command, description)| (command.into(), description)))
}

/// PgBouncer's help is such a notice.
fn usage() -> ErrorInfo {
    let mut usage = notice("Console usage");
    let (shows, commands) =
        (SHOWS.map(|(name, ..)| name).join("|"), ADMIN_COMMANDS.map(|(command, _)| command).join("; "));
    usage.detail = Some(format!("\n\tSHOW {shows}\n\t{commands}"));
    usage
}
