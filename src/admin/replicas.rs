//! Runs a command on this replica and its peers at once, and gathers their reports.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::calls::{
    clients_call, kill_call, pause_call, reconnect_call, reload_call, replay_call, resume_call, status_call,
    unblock_call,
};
use super::{items, troubles};
use crate::health::clients::{Act, ActError, ClientInfo, Filter, Listing};
use crate::health::peers::{Call, NoAnswer, PEER_TIMEOUT, Peer, PeerSet, Report};
use crate::replica::Replica;

/// Takes the place of a peer's address.
const THIS_REPLICA: &str = "this replica";

pub struct Replicas {
    replica: Arc<Replica>,
    /// As they were before the command, so that a reload reaches them with the token that they know.
    peers: Option<Arc<PeerSet>>,
}

#[derive(Serialize, Deserialize)]
pub struct ClientList {
    /// The longest holder first.
    pub clients: Vec<ClientInfo>,
    #[serde(rename = "peers")]
    pub unanswered: Vec<Unanswered>,
}

/// A replica of which some or all clients are missing from a list.
#[derive(Serialize, Deserialize)]
pub struct Unanswered {
    pub address: String,
    pub error: String,
}

impl Replicas {
    pub fn new(replica: Arc<Replica>) -> Self {
        Self { peers: replica.health.peers().current(), replica }
    }

    /// For a command that a peer has passed on.
    pub fn without_peers(replica: Arc<Replica>) -> Self {
        Self { peers: None, replica }
    }

    pub fn has_peers(&self) -> bool {
        self.peers.is_some()
    }

    /// Runs `own` while the peers answer `call`, and adds their reports to its own.
    async fn run(&self, call: Call, own: impl Future<Output = Report>) -> Report {
        let (mut own, peers) = tokio::join!(own, self.ask_peers(call));
        own.insert("peers".into(), peers.into_iter().map(entry).collect());
        own
    }

    pub async fn status(&self) -> Report {
        let mut report = self.run(status_call(), self.own_status()).await;
        troubles::add_peers(&mut report);
        report
    }

    pub async fn own_status(&self) -> Report {
        report(troubles::status(&self.replica).await)
    }

    pub async fn clients(&self, filter: &Filter) -> ClientList {
        let peers = (filter.peers != Some(false)).then(|| self.ask_peers(clients_call(filter)));
        let (own, peers) = tokio::join!(self.replica.clients(filter), OptionFuture::from(peers));
        let limit = filter.limit.filter(|limit| *limit > 0).unwrap_or(usize::MAX);
        let merge = move || ClientList::merge(own, peers.unwrap_or_default(), limit);
        spawn_blocking(merge).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }

    /// The report has `found`. If that is true, it has the `client` as it was, or else an `error`.
    pub async fn kill(&self, id: u64, act: Act) -> Report {
        match self.replica.act(id, act).await {
            Ok(client) => return report(json!({ "found": true, "client": client })),
            Err(ActError::NothingToCancel(client)) => {
                return report(json!({ "found": true, "error": format!("{client} is running no statement") }));
            }
            Err(ActError::TimedOut) => {
                let error = format!("client {id} did not respond in time, so nothing was done to it; try again");
                return report(json!({ "found": true, "error": error }));
            }
            Err(ActError::NoSuchClient) => {}
        }
        let mut message = format!("no client has the id {id}; it may have left");
        for (label, answer) in self.ask_peers(kill_call(id, act)).await {
            match answer {
                Ok(mut found) if found.get("found").is_some_and(|found| found == true) => {
                    if let Some(Value::Object(client)) = found.get_mut("client") {
                        client.insert("replica".into(), label.into());
                    }
                    return found;
                }
                Ok(_) => {}
                Err(why) => message += &format!(", or be on {label} ({why})"),
            }
        }
        report(json!({ "found": false, "error": message }))
    }

    pub async fn pause(&self, span: Duration, database: Option<&str>) -> Report {
        let own = async {
            let is_used = self.is_in_use(database);
            let mut report = self.replica.pause(span, database).await.map_or_else(failure, |()| self.state());
            report.extend(is_used.map(|is_used| ("database_in_use".into(), is_used.into())));
            report
        };
        self.run(pause_call(span, database), own).await
    }

    pub async fn resume(&self, database: Option<&str>) -> Report {
        self.replica.resume(database);
        self.run(resume_call(database), async { self.state() }).await
    }

    pub async fn reconnect(&self, database: Option<&str>) -> Report {
        let is_used = self.is_in_use(database);
        self.replica.reconnect(database);
        self.run(reconnect_call(database), async { report(json!({ "database_in_use": is_used })) }).await
    }

    /// Each report has `crashes`, which is null if no message blocks the queue on that replica.
    pub async fn unblock(&self, vhost: &str, queue: &str) -> Report {
        let crashes = self.replica.unblock(vhost, queue);
        self.run(unblock_call(vhost, queue), async { report(json!({ "crashes": crashes })) }).await
    }

    /// The report has `replayed` if a replica watches the dead-letter queue of `queue`. The peers are asked in turn, or
    /// the second would replay the messages that had been parked again after the first one's replay.
    pub async fn replay(&self, vhost: &str, queue: &str) -> Report {
        if let Some(replayed) = self.replica.replay(vhost, queue).await {
            return report(json!(replayed));
        }
        let peers = OptionFuture::from(self.peers.as_ref().map(|peers| peers.members(PEER_TIMEOUT))).await;
        let (call, mut silent) = (replay_call(vhost, queue), Vec::new());
        for Peer { label, remote } in peers.unwrap_or_default() {
            match async { remote?.call(&call).await }.await {
                Ok(report) if report.contains_key("replayed") => return report,
                Ok(_) | Err(NoAnswer::Itself) => {}
                Err(why) => silent.push(format!("{label} ({why})")),
            }
        }
        let mut error =
            "riprap watches no dead-letter queue for that queue and virtual host; start its consumer, or use --url"
                .to_owned();
        if !silent.is_empty() {
            error = format!(
                "no answer from {}, which may have replayed some messages; elsewhere {error}",
                silent.join(", ")
            );
        }
        failure(error)
    }

    pub async fn reload(&self) -> Report {
        // It reads files.
        let replica = self.replica.clone();
        let reload = move || replica.reload().map_or_else(failure, |done| report(json!(done)));
        self.run(reload_call(), async { spawn_blocking(reload).await.unwrap_or_else(failure) }).await
    }

    async fn ask_peers(&self, call: Call) -> Vec<(String, Result<Report, NoAnswer>)> {
        OptionFuture::from(self.peers.as_ref().map(|peers| peers.call(&call))).await.unwrap_or_default()
    }

    fn state(&self) -> Report {
        report(json!(self.replica.state()))
    }

    /// Whether a client has lately used `database`, if a command names one.
    fn is_in_use(&self, database: Option<&str>) -> Option<bool> {
        database.map(|name| self.replica.postgres().is_some_and(|gateway| gateway.has_database(name)))
    }
}

impl ClientList {
    fn merge(own: Listing, peers: Vec<(String, Result<Report, NoAnswer>)>, limit: usize) -> Self {
        let (Listing { mut clients, timed_out }, mut unanswered) = (own, Vec::new());
        if timed_out > 0 {
            let error = format!("{timed_out} of its clients did not respond in time");
            unanswered.push(Unanswered { address: THIS_REPLICA.into(), error });
        }
        for (label, answer) in peers {
            let parse = |report: Report| serde_json::from_value(report.into()).map_err(|why| why.to_string());
            match answer.map_err(|why| why.to_string()).and_then(parse) {
                Ok(Self { clients: rows, unanswered: gaps }) => {
                    clients.extend(rows.into_iter().map(|it| ClientInfo { replica: Some(label.clone()), ..it }));
                    unanswered.extend(gaps.into_iter().map(|it| Unanswered { address: label.clone(), ..it }));
                }
                Err(error) => unanswered.push(Unanswered { address: label, error }),
            }
        }
        clients.sort_unstable_by(ClientInfo::order);
        clients.truncate(limit);
        Self { clients, unanswered }
    }
}

fn entry((label, answer): (String, Result<Report, NoAnswer>)) -> Value {
    let mut entry = answer.unwrap_or_else(|why| Report::from_iter([("error".into(), why.to_string().into())]));
    entry.remove("peers");
    entry.insert("address".into(), label.into());
    entry.into()
}

/// The version tells the caller that a riprap answered.
pub fn report(fields: Value) -> Report {
    let mut report = if let Value::Object(fields) = fields { fields } else { Report::new() };
    report.insert("version".into(), env!("CARGO_PKG_VERSION").into());
    report
}

/// The peers' reports within a replica's own.
pub fn peer_reports(report: &Report) -> impl Iterator<Item = &Value> {
    report.get("peers").into_iter().flat_map(items)
}

fn failure(error: impl Display) -> Report {
    report(json!({ "error": error.to_string() }))
}
