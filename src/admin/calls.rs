//! The request for each command, as the command line sends it to a replica and that replica to its peers.

use std::time::Duration;

use axum::http::Method;
use serde::{Deserialize, Serialize};

use crate::config::MAX_NAME;
use crate::health::clients::{Act, Filter};
use crate::health::peers::{Call, PEER_TIMEOUT};

pub const DEFAULT_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(24 * 60 * 60);
/// A replay waits for its queue to drain. The caller gives up sooner if the replica goes silent.
const LONGEST_REPLAY: Duration = Duration::from_secs(24 * 60 * 60);
/// How long a live replica may take over a command that involves no waiting.
const WORK_TIMEOUT: Duration = Duration::from_secs(10);

/// In each query, a misspelt field must not pass for the default.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PauseQuery {
    pub r#for: Option<String>,
    pub database: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct DatabaseQuery {
    pub database: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct KillQuery {
    pub id: u64,
    #[serde(default)]
    pub cancel: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct QueueQuery {
    pub vhost: String,
    pub queue: String,
}

pub fn status_call() -> Call {
    Call { method: Method::GET, path: "/status?peers=true".into(), limit: PEER_TIMEOUT }
}

pub fn clients_call(filter: &Filter) -> Call {
    Call { method: Method::GET, path: path("/peer/clients", filter), limit: WORK_TIMEOUT }
}

pub fn kill_call(id: u64, act: Act) -> Call {
    let query = KillQuery { id, cancel: act == Act::Cancel };
    Call { method: Method::POST, path: path("/kill", &query), limit: WORK_TIMEOUT }
}

pub fn pause_call(span: Duration, database: Option<&str>) -> Call {
    let query = PauseQuery { r#for: Some(format!("{}ms", span.as_millis())), database: database.map(Into::into) };
    Call { method: Method::POST, path: path("/pause", &query), limit: span + WORK_TIMEOUT }
}

pub fn resume_call(database: Option<&str>) -> Call {
    let query = DatabaseQuery { database: database.map(Into::into) };
    Call { method: Method::POST, path: path("/resume", &query), limit: PEER_TIMEOUT }
}

pub(super) fn reconnect_call(database: Option<&str>) -> Call {
    let query = DatabaseQuery { database: database.map(Into::into) };
    Call { method: Method::POST, path: path("/reconnect", &query), limit: PEER_TIMEOUT }
}

pub fn unblock_call(vhost: &str, queue: &str) -> Call {
    let query = QueueQuery { vhost: vhost.into(), queue: queue.into() };
    Call { method: Method::POST, path: path("/unblock", &query), limit: PEER_TIMEOUT }
}

pub fn replay_call(vhost: &str, queue: &str) -> Call {
    let query = QueueQuery { vhost: vhost.into(), queue: queue.into() };
    Call { method: Method::POST, path: path("/replay", &query), limit: LONGEST_REPLAY }
}

pub fn reload_call() -> Call {
    Call { method: Method::POST, path: "/reload".into(), limit: WORK_TIMEOUT }
}

pub fn pause_span(text: &str) -> Result<Duration, &'static str> {
    let span = humantime::parse_duration(text).ok();
    span.filter(|span| (Duration::from_millis(1)..=LONGEST_PAUSE).contains(span))
        .ok_or("write a duration such as 30s or 5m, from 1ms to 24h")
}

/// An empty name, as an unset variable gives, must not pass for all databases or for none.
pub fn database_name(text: &str) -> Result<String, &'static str> {
    (1..=MAX_NAME).contains(&text.len()).then(|| text.into()).ok_or("write a database's name, of 1 to 63 bytes")
}

fn path(route: &str, query: &impl Serialize) -> String {
    format!("{route}?{}", serde_urlencoded::to_string(query).expect("a query is a flat struct"))
}
