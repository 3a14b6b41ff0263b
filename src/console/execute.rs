//! Carries out a command. An admin command runs on this replica and on its peers, as it does over HTTP.

use std::sync::Arc;

use pgwire::error::{ErrorInfo, PgWireResult};
use serde_json::Value;

use super::command::{AdminCommand, Command};
use super::error::{error, notice, warning};
use super::show::Show;
use super::table::{Row, row};
use crate::admin::{Replicas, items, peer_reports};
use crate::health::EventKind;
use crate::health::clients::Act;
use crate::health::peers::Report;
use crate::net::ClientAddress;
use crate::postgres::Gateway;
use crate::postgres::wire::SqlState;
use crate::replica::Replica;

pub struct Executor {
    replica: Arc<Replica>,
    gateway: Gateway,
}

pub struct Outcome {
    pub tag: &'static str,
    pub rows: Vec<Row>,
    pub notices: Vec<ErrorInfo>,
}

impl Executor {
    pub fn new(replica: Arc<Replica>, gateway: Gateway) -> Self {
        Self { replica, gateway }
    }

    /// `address` is the client's, for the log.
    pub async fn execute(&self, command: &Command, address: ClientAddress) -> PgWireResult<Outcome> {
        let mut notices = Vec::new();
        let (tag, rows) = match command {
            Command::Show(show) => ("SHOW", Show::rows(*show, &self.replica, &self.gateway, &mut notices).await),
            Command::Constant { tag, value, .. } => {
                (*tag, vec![value.parse::<u64>().map_or_else(|_| row![*value], |number| row![number])])
            }
            Command::Admin(command) => {
                tracing::info!(%address, command = command.name(), "a client of the console gave a command");
                self.administer(command, &mut notices).await?;
                (command.name(), Vec::new())
            }
            Command::Begin => ("BEGIN", Vec::new()),
            Command::End(tag) | Command::Ignored(tag) => (*tag, Vec::new()),
        };
        Ok(Outcome { tag, rows, notices })
    }

    async fn administer(&self, command: &AdminCommand, notices: &mut Vec<ErrorInfo>) -> PgWireResult<()> {
        let replicas = Replicas::new(self.replica.clone());
        let report = match command {
            AdminCommand::Pause(database, span) => {
                let report = replicas.pause(*span, database.as_deref()).await;
                let span = humantime::format_duration(*span);
                notices.push(notice(format!("the pause ends by itself after {span}; PAUSE FOR '10m' lasts longer")));
                report
            }
            AdminCommand::Resume(database) => replicas.resume(database.as_deref()).await,
            AdminCommand::Reconnect(database) => replicas.reconnect(database.as_deref()).await,
            AdminCommand::Reload => {
                let report = replicas.reload().await;
                self.announce_reload(&report, notices);
                report
            }
            AdminCommand::KillClient(id) => replicas.kill(*id, Act::Kill).await,
        };
        if let AdminCommand::Pause(Some(name), _) | AdminCommand::Reconnect(Some(name)) = command
            && report.get("database_in_use").is_some_and(|is_used| is_used == false)
            && peer_reports(&report).all(|peer| peer["database_in_use"] == false)
        {
            notices
                .push(warning(format!("no pool is for a database called {name:?}; check its spelling and its case")));
        }
        check(&report)
    }

    /// A reload that fails is an event already.
    fn announce_reload(&self, report: &Report, notices: &mut Vec<ErrorInfo>) {
        let keys = |field| {
            let keys = report.get(field).into_iter().flat_map(items).filter_map(Value::as_str);
            Some(Vec::from_iter(keys).join(", ")).filter(|keys| !keys.is_empty())
        };
        if !report.contains_key("error") {
            let changed = format!("changed: {}", keys("changed").as_deref().unwrap_or("nothing"));
            self.replica.health.raise(
                EventKind::Maintenance,
                "riprap",
                format!("reloaded from the console; {changed}"),
            );
            notices.push(notice(changed));
            notices.extend(keys("needs_restart").map(|keys| warning(format!("these need a restart: {keys}"))));
        }
    }
}

/// Fails if any replica did, so that a script does not go ahead.
fn check(report: &Report) -> PgWireResult<()> {
    let own = report.get("error").and_then(Value::as_str).map(String::from);
    let of_peer = |it: &Value| Some(format!("the peer {} failed: {}", it["address"].as_str()?, it["error"].as_str()?));
    let failures = Vec::from_iter(own.into_iter().chain(peer_reports(report).filter_map(of_peer)));
    let is_unknown = report.get("found").is_some_and(|found| found == false);
    let code = if is_unknown { SqlState::UNDEFINED_OBJECT } else { SqlState::NOT_IN_PREREQUISITE_STATE };
    if failures.is_empty() { Ok(()) } else { Err(error(code, failures.join("; "))) }
}
