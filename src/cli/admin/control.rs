//! `riprap pause`, `resume`, `unblock` and `reload`: a line for each replica that did it, and an error for each that did not.

use std::time::Duration;

use serde_json::Value;

use super::target::unanswered;
use crate::admin::{items, pause_call, reload_call, resume_call, unblock_call};
use crate::cli::failure::Failure;
use crate::cli::terminal::{escape, note, print, text};
use crate::health::peers::{Call, PEER_TIMEOUT, Remote};

pub async fn pause(remote: &Remote, span: Duration, database: Option<&str>) -> Result<(), Failure> {
    let reports = Reports::fetch(remote, pause_call(span, database)).await?;
    if reports.each().all(|(_, report)| report["database_in_use"] == false) {
        note("warning: no client has used this database lately, so check its name\n");
    }
    reports.print("pause", |report| {
        let paused = items(&report["paused_databases"]).find(|paused| paused["database"].as_str() == database);
        format!("paused{} until {}\n", named(database), text(&paused.unwrap_or(report)["paused_until"]))
    })
}

pub async fn resume(remote: &Remote, database: Option<&str>) -> Result<(), Failure> {
    Reports::fetch(remote, resume_call(database)).await?.print("resume", |report| {
        let left = items(&report["paused_databases"]).map(|paused| text(&paused["database"])).collect::<Vec<_>>();
        let left = match report["state"].as_str() {
            Some("paused") => "; the pause of all databases goes on".into(),
            _ if left.is_empty() => String::new(),
            _ => format!("; still paused: {}", left.join(", ")),
        };
        format!("resumed{}{left}\n", named(database))
    })
}

fn named(database: Option<&str>) -> String {
    database.map(|name| format!(" database {name:?}")).unwrap_or_default()
}

pub async fn unblock(remote: &Remote, vhost: &str, queue: &str) -> Result<(), Failure> {
    let reports = Reports::fetch(remote, unblock_call(vhost, queue)).await?;
    if reports.each().all(|(_, report)| report["crashes"].is_null()) {
        reports.check_all("unblock")?;
        let why = format!("riprap knows of no message that blocks it in virtual host {vhost:?}; see `riprap status`");
        return Err(Failure::runtime(format!("unblock {queue:?}"), why));
    }
    reports.print("unblock", |report| match report["crashes"].as_u64() {
        Some(crashes) => format!("will park the message that has had {crashes} crashes, when it next comes\n"),
        None => "knows of no message that blocks the queue\n".into(),
    })
}

pub async fn reload(remote: &Remote) -> Result<(), Failure> {
    Reports::fetch(remote, reload_call()).await?.print("reload", |report| {
        let keys = |field| Some(text(&report[field])).filter(|keys: &String| !keys.is_empty());
        let changed = keys("changed").map_or("no setting changed".into(), |keys| format!("changed {keys}"));
        let left = keys("needs_restart").map(|keys| format!("; needs a restart to apply {keys}"));
        format!("reloaded; {changed}{}\n", left.unwrap_or_default())
    })
}

/// One replica's report, with those of its peers in it.
pub struct Reports {
    url: String,
    pub report: Value,
}

impl Reports {
    pub async fn fetch(remote: &Remote, mut call: Call) -> Result<Self, Failure> {
        // The replica needs time to find its peers, and to give up on the silent ones.
        call.limit += PEER_TIMEOUT * 2;
        let report = remote.call(&call).await.map_err(|why| unanswered(remote, why))?;
        Ok(Self { url: remote.url.clone(), report: report.into() })
    }

    pub fn print(&self, action: &str, describe: impl Fn(&Value) -> String) -> Result<(), Failure> {
        let done = self.each().filter(|(_, report)| report["error"].is_null());
        print(&done.map(|(name, report)| format!("{name}: {}", describe(report))).collect::<String>())?;
        self.check_all(action)
    }

    pub fn check_all(&self, action: &str) -> Result<(), Failure> {
        Failure::check_none(self.each().flat_map(|(name, report)| {
            let lines = report["error"].as_str().unwrap_or_default().lines();
            lines.map(move |line| Failure::runtime(format!("{action} {name}"), escape(line)))
        }))
    }

    pub fn each(&self) -> impl Iterator<Item = (String, &Value)> {
        let peers = items(&self.report["peers"]);
        let own = self.url.trim_start_matches("http://").to_owned();
        std::iter::once((own, &self.report)).chain(peers.map(|peer| (text(&peer["address"]), peer)))
    }
}
