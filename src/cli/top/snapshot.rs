//! What `riprap top` last heard from the replica, and the tasks that ask it.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::admin::{PEER_SILENT, clients_call, items, status_call};
use crate::cli::admin::unanswered;
use crate::cli::failure::Failure;
use crate::health::clients::{Filter, State};
use crate::health::peers::{Call, NoAnswer, PEER_TIMEOUT, Remote};

const INTERVAL: Duration = Duration::from_secs(1);
const MAX_CLIENTS: usize = 200;
const MAX_EVENTS: usize = 100;
const EVENTS: &str = "/events?peers=true&history=true";
/// A stream does not say where its stored events end, so they are read for this long.
const HISTORY_WAIT: Duration = Duration::from_millis(500);

pub struct Snapshot {
    status: Value,
    /// The longest holder first.
    clients: Value,
    waiters: Value,
    answered: Instant,
    /// Why the replica has not answered since.
    failure: Option<NoAnswer>,
    /// The latest of each kind, subject and replica, newest first.
    events: Vec<Value>,
}

impl Snapshot {
    pub async fn first(remote: &Remote) -> Result<Self, Failure> {
        let [status, clients, waiters] = fetch(remote).await.map_err(|why| unanswered(remote, why))?;
        Ok(Self { status, clients, waiters, answered: Instant::now(), failure: None, events: Vec::new() })
    }

    pub async fn with_stored_events(mut self, remote: &Remote) -> Self {
        let _ = timeout(HISTORY_WAIT, follow(remote, |event| self.add_event(event))).await;
        self
    }

    pub fn status(&self) -> &Value {
        &self.status
    }

    /// The status of each replica that has answered, with its address if it is a peer.
    pub fn replicas(&self) -> impl Iterator<Item = &Value> {
        [&self.status].into_iter().chain(items(&self.status["peers"]).filter(|peer| peer["error"].is_null()))
    }

    pub fn holders(&self) -> impl Iterator<Item = &Value> {
        items(&self.clients).filter(|client| !client["held_seconds"].is_null())
    }

    pub fn waiters(&self) -> impl Iterator<Item = &Value> {
        items(&self.waiters)
    }

    pub fn events(&self) -> &[Value] {
        &self.events
    }

    /// Why all of this is out of date, and how old it is.
    pub fn failure(&self) -> Option<(&NoAnswer, Duration)> {
        self.failure.as_ref().map(|why| (why, self.answered.elapsed()))
    }

    fn add_event(&mut self, event: Value) {
        if event["event"] == PEER_SILENT {
            return;
        }
        self.events.push(event);
        self.events.sort_by(|a, b| (b["at"].as_str(), b["id"].as_u64()).cmp(&(a["at"].as_str(), a["id"].as_u64())));
        let mut seen = std::collections::HashSet::new();
        self.events.retain(|it| seen.insert(["event", "subject", "peer"].map(|field| it[field].clone())));
        self.events.truncate(MAX_EVENTS);
    }
}

pub async fn keep_current(remote: &Remote, snapshots: &watch::Sender<Snapshot>) -> Infallible {
    let poll = async {
        loop {
            sleep(INTERVAL).await;
            let outcome = fetch(remote).await;
            snapshots.send_modify(|it| match outcome {
                Ok(answers) => {
                    [it.status, it.clients, it.waiters] = answers;
                    (it.answered, it.failure) = (Instant::now(), None);
                }
                Err(why) => it.failure = Some(why),
            });
        }
    };
    let events = async {
        loop {
            // A flood of events must not cause a flood of redraws, so they wait for the next.
            let add = |event| {
                snapshots.send_if_modified(|it| {
                    it.add_event(event);
                    false
                });
            };
            let _ = follow(remote, add).await;
            sleep(INTERVAL).await;
        }
    };
    tokio::select! {
        never = poll => never,
        never = events => never,
    }
}

/// The status, the first clients and the first waiters.
async fn fetch(remote: &Remote) -> Result<[Value; 3], NoAnswer> {
    // The replica needs time to give up on its silent peers.
    let ask = async |call: Call| remote.call(&Call { limit: call.limit + PEER_TIMEOUT * 2, ..call }).await;
    let list = async |state| {
        let filter = Filter { state, limit: Some(MAX_CLIENTS), ..Filter::default() };
        Ok(ask(clients_call(&filter)).await?.remove("clients").unwrap_or_default())
    };
    let (status, clients) = tokio::try_join!(ask(status_call()), list(None))?;
    // Listing takes time for each client, so the waiters get a listing of their own only if they may have been cut off.
    let is_cut_off = clients.get(MAX_CLIENTS - 1).is_some_and(|last| last["state"] != "idle");
    let waiters = match is_cut_off {
        true => list(Some(State::Waiting)).await?,
        false => items(&clients).filter(|client| client["state"] == "waiting").cloned().collect(),
    };
    Ok([status.into(), clients, waiters])
}

async fn follow(remote: &Remote, mut add: impl FnMut(Value)) -> Result<Infallible, NoAnswer> {
    let mut stream = remote.follow(EVENTS, None).await?;
    loop {
        add(stream.next().await?.into());
    }
}
