//! Carries out a command. An operator's act runs on this replica and on its peers, as it does over HTTP.

use std::sync::Arc;

use pgwire::error::{ErrorInfo, PgWireResult};
use serde_json::Value;

use super::command::{Act, Command};
use super::error::{error, notice, warning};
use super::show::Show;
use super::table::{Row, row};
use crate::admin::Replicas;
use crate::health::peers::Report;
use crate::health::{EventKind, clients};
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
            Command::Act(act) => {
                tracing::info!(%address, command = act.name(), "a client of the console gave a command");
                self.act(act, &mut notices).await?;
                (act.name(), Vec::new())
            }
            Command::Begin => ("BEGIN", Vec::new()),
            Command::End(tag) | Command::Ignored(tag) => (*tag, Vec::new()),
        };
        Ok(Outcome { tag, rows, notices })
    }

    async fn act(&self, act: &Act, notices: &mut Vec<ErrorInfo>) -> PgWireResult<()> {
        let replicas = Replicas::new(self.replica.clone());
        let report = match act {
            Act::Pause(database, span) => {
                let report = replicas.pause(*span, database.as_deref()).await;
                let span = humantime::format_duration(*span);
                notices.push(notice(format!("the pause ends by itself after {span}; PAUSE FOR '10m' lasts longer")));
                report
            }
            Act::Resume(database) => replicas.resume(database.as_deref()).await,
            Act::Reconnect(database) => replicas.reconnect(database.as_deref()).await,
            Act::Reload => {
                let report = replicas.reload().await;
                self.announce_reload(&report, notices);
                report
            }
            Act::KillClient(id) => replicas.kill(*id, clients::Act::Kill).await,
        };
        let is_unused = |report: &Report| report.get("database_in_use").is_some_and(|is_used| is_used == false);
        if let Act::Pause(Some(name), _) | Act::Reconnect(Some(name)) = act
            && is_unused(&report)
            && peers(&report).all(is_unused)
        {
            notices
                .push(warning(format!("no pool is for a database called {name:?}; check its spelling and its case")));
        }
        check(&report)
    }

    /// A reload that fails is an event already.
    fn announce_reload(&self, report: &Report, notices: &mut Vec<ErrorInfo>) {
        let keys = |field| {
            let keys = report.get(field).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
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

fn peers(report: &Report) -> impl Iterator<Item = &Report> {
    report.get("peers").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_object)
}

/// Fails if any replica did, so that a script does not go ahead.
fn check(report: &Report) -> PgWireResult<()> {
    let text = |report: &Report, field| report.get(field).and_then(Value::as_str).map(str::to_owned);
    let of_peer = |peer| Some(format!("the peer {} failed: {}", text(peer, "address")?, text(peer, "error")?));
    let failures = Vec::from_iter(text(report, "error").into_iter().chain(peers(report).filter_map(of_peer)));
    let is_unknown = report.get("found").is_some_and(|found| found == false);
    let code = if is_unknown { SqlState::UNDEFINED_OBJECT } else { SqlState::NOT_IN_PREREQUISITE_STATE };
    if failures.is_empty() { Ok(()) } else { Err(error(code, failures.join("; "))) }
}
