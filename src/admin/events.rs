//! `GET /events`: this replica's events, and its peers' if they are asked for, as server-sent events.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use axum::body::Body;
use axum::extract::Query;
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;

use super::commands::Context;
use super::connection::Refusal;
use super::state::Admin;
use crate::health::peers::{KEEP_ALIVE, NoAnswer, PEER_TIMEOUT, Peer};
use crate::health::{Event, EventKind, Health};

/// Tells a subscriber that a peer's events are not reaching it.
pub const PEER_SILENT: &str = "peer_silent";
/// Frames waiting for the socket.
const QUEUE: usize = 16;
/// Between attempts to reach a peer, and between looks for new ones.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct EventsQuery {
    history: bool,
    peers: bool,
}

pub async fn subscribe(
    cx: Context,
    Query(query): Query<EventsQuery>,
    headers: HeaderMap,
) -> Result<impl IntoResponse, Refusal> {
    let Context { admin, connection, replicas } = cx;
    connection.extend(&admin.streams, Duration::MAX)?;
    let last_id = headers.get("last-event-id").and_then(|id| id.to_str().ok()?.parse().ok());
    let last_id = last_id.or(query.history.then_some(0));
    // Subscribe before the response begins, so that a client that has seen its headers misses nothing.
    let own = admin.replica.health.events.subscribe(last_id.unwrap_or(u64::MAX));
    let (frames, body) = mpsc::channel(QUEUE);
    let subscriber = Subscriber { frames, last_id: last_id.unwrap_or_else(|| Event::id_at(SystemTime::now())) };
    tokio::spawn(async move {
        let health = &admin.replica.health;
        tokio::select! {
            () = subscriber.frames.closed() => {}
            () = subscriber.keep_alive(&admin) => {}
            () = subscriber.follow_own(health, own) => {}
            () = subscriber.follow_peers(health), if query.peers && replicas.has_peers() => {}
        }
    });
    // The second keeps nginx from holding events back.
    let headers = [(CONTENT_TYPE.as_str(), "text/event-stream"), ("x-accel-buffering", "no")];
    Ok((headers, Body::from_stream(ReceiverStream::new(body).map(Ok::<_, Infallible>))))
}

#[derive(Clone)]
struct Subscriber {
    frames: mpsc::Sender<String>,
    /// It wants the events after this one.
    last_id: u64,
}

impl Subscriber {
    /// Ends when the token changes, since that is how access is revoked.
    async fn keep_alive(&self, admin: &Admin) {
        let token = admin.token();
        while admin.token() == token {
            self.write(": alive\n\n".into()).await;
            sleep(KEEP_ALIVE).await;
        }
    }

    async fn follow_own(&self, health: &Health, (mut past, mut live): (Vec<Event>, Receiver<Event>)) {
        let mut last_id = self.last_id;
        loop {
            for event in past.drain(..) {
                last_id = self.send_own(&event).await;
            }
            match live.recv().await {
                Ok(event) => last_id = self.send_own(&event).await,
                Err(RecvError::Lagged(_)) => {
                    let detail = "this subscriber fell behind, and missed the events that are no longer remembered";
                    self.notify(EventKind::Error.name(), "events", detail).await;
                    (past, live) = health.events.subscribe(last_id);
                }
                Err(RecvError::Closed) => return,
            }
        }
    }

    async fn follow_peers(&self, health: &Health) {
        let mut followed = HashMap::new();
        while let Some(peers) = health.peers().current() {
            let (members, mut gone) = (peers.members(PEER_TIMEOUT).await, std::mem::take(&mut followed));
            for peer in members {
                let label = peer.label.clone();
                let follow = || AbortOnDropHandle::new(tokio::spawn(self.clone().follow_peer(peer)));
                followed.insert(label.clone(), gone.remove(&label).unwrap_or_else(follow));
            }
            drop(gone);
            sleep(RETRY).await;
        }
        drop(followed);
        std::future::pending().await
    }

    async fn follow_peer(mut self, peer: Peer) {
        let mut is_reported = false;
        loop {
            let Err(why): Result<Infallible, NoAnswer> = async {
                let mut stream = peer.remote.clone()?.follow("/events", Some(self.last_id)).await?;
                is_reported = false;
                loop {
                    let mut event = stream.next().await?;
                    self.last_id = event.get("id").and_then(Value::as_u64).unwrap_or(self.last_id);
                    event.insert("peer".into(), peer.label.as_str().into());
                    self.write(frame(&event.into())).await;
                }
            }
            .await;
            if why == NoAnswer::Itself {
                return;
            }
            if !std::mem::replace(&mut is_reported, true) {
                self.notify(PEER_SILENT, &peer.label, &why.to_string()).await;
            }
            sleep(RETRY).await;
        }
    }

    /// Only these carry an `id` line, since only this replica's ids are in order.
    async fn send_own(&self, event: &Event) -> u64 {
        self.write(format!("id: {}\n{}", event.id, frame(&describe(event)))).await;
        event.id
    }

    async fn notify(&self, event: &str, subject: &str, detail: &str) {
        self.write(frame(&data(event, SystemTime::now(), subject, detail))).await;
    }

    async fn write(&self, frame: String) {
        // It fails only once the subscriber has gone, which ends the task.
        let _ = self.frames.send(frame).await;
    }
}

pub fn describe(event: &Event) -> Value {
    let mut data = data(event.kind.name(), event.at, &event.subject, &event.message);
    (data["id"], data["count"]) = (event.id.into(), event.count.into());
    data
}

fn data(event: &str, at: SystemTime, subject: &str, detail: &str) -> Value {
    let at = humantime::format_rfc3339_millis(at).to_string();
    json!({ "event": event, "at": at, "subject": subject, "detail": detail })
}

/// JSON has no line breaks, so no text can forge a field or an event.
fn frame(data: &Value) -> String {
    let name = data["event"].as_str().unwrap_or_default().replace(['\r', '\n'], "");
    format!("event: {name}\ndata: {data}\n\n")
}
