//! A client of one replica's admin routes, for its peers and for the command line.

use std::time::Duration;

use bytes::BytesMut;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderValue, Method, StatusCode};
use reqwest::{Client, RequestBuilder, Response};
use serde_json::{Map, Value};
use tokio::time::{sleep, timeout};

use crate::config::Secret;
use crate::net::http::cause;

/// Marks a request from a peer, which is never passed on. It holds the sender's id.
pub const SENDER: &str = "riprap-peer";
/// A replica that says nothing for this long is taken to be gone.
pub const PEER_TIMEOUT: Duration = Duration::from_secs(3);
/// How often a quiet stream says that it is alive. Writing is also how a subscriber is found to have left.
pub const KEEP_ALIVE: Duration = Duration::from_secs(2);
const MISSED_KEEP_ALIVES: u32 = 4;
const MAX_LINE_BYTES: usize = 1 << 20;
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Enough for a list of 100,000 clients.
const MAX_ANSWER_BYTES: usize = 256 << 20;
/// A longer answer is parsed on another thread, so that no traffic waits.
const SHORT_ANSWER_BYTES: usize = 64 << 10;

/// What a replica says, in JSON. It has `error` if the replica could not do as it was asked.
pub type Report = Map<String, Value>;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum NoAnswer {
    #[error("it did not answer in time")]
    Silent,
    #[error("{0}")]
    Unreachable(String),
    #[error("its admin token is not the one that was sent")]
    WrongToken,
    #[error("it has no admin token, so it serves only loopback")]
    NeedsLoopback,
    #[error("it is serving as many such requests as it may")]
    Busy,
    /// The peer is the caller itself, under another address.
    #[error("it is this replica")]
    Itself,
    #[error("it answered {0}, but not as riprap's admin listener does")]
    NotRiprap(StatusCode),
}

impl From<reqwest::Error> for NoAnswer {
    fn from(error: reqwest::Error) -> Self {
        Self::Unreachable(cause(error))
    }
}

/// A request that may take a while, such as a pause.
#[derive(Clone)]
pub struct Call {
    pub method: Method,
    pub path: String,
    /// How long a replica that is alive may take.
    pub limit: Duration,
}

#[derive(Clone)]
pub struct Remote {
    pub client: Client,
    /// With no slash at its end.
    pub url: String,
    pub token: Option<Secret>,
    /// The caller's id, if it is a replica.
    pub sender: Option<u128>,
}

impl Remote {
    /// Waits for the answer only while the replica shows that it is alive.
    pub async fn call(&self, call: &Call) -> Result<Report, NoAnswer> {
        tokio::select! {
            answer = report(self.request(call.method.clone(), &call.path)) => answer,
            () = self.until_silent() => Err(NoAnswer::Silent),
            () = sleep(call.limit) => Err(NoAnswer::Silent),
        }
    }

    /// Subscribes to the events at `path`.
    pub async fn follow(&self, path: &str, last_id: Option<u64>) -> Result<EventStream, NoAnswer> {
        let request = self.request(Method::GET, path);
        let request = last_id.into_iter().fold(request, |request, id| request.header("last-event-id", id));
        let response = timeout(PEER_TIMEOUT, request.send()).await.map_err(|_| NoAnswer::Silent)??;
        if response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == "text/event-stream") {
            Ok(EventStream { response, unread: BytesMut::new() })
        } else {
            Err(refusal(response.status()))
        }
    }

    pub(super) async fn ask(&self, question: Value) -> Result<Report, NoAnswer> {
        let request = self.request(Method::POST, "/peer").header(CONTENT_TYPE, "application/json");
        report(request.body(question.to_string())).await
    }

    async fn until_silent(&self) {
        // A replica that refuses this may be stopping and still answer the call, so only a timeout counts.
        while timeout(PEER_TIMEOUT, self.client.get(format!("{}/healthz", self.url)).send()).await.is_ok() {
            sleep(CHECK_INTERVAL).await;
        }
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let mut request = self.client.request(method, format!("{}{path}", self.url));
        // From bytes, since a token need not be ASCII.
        let bearer = |token: &Secret| HeaderValue::from_bytes(format!("Bearer {}", token.expose().trim()).as_bytes());
        if let Some(Ok(mut bearer)) = self.token.as_ref().map(bearer) {
            bearer.set_sensitive(true);
            request = request.header(AUTHORIZATION, bearer);
        }
        self.sender.into_iter().fold(request, |request, id| request.header(SENDER, id.to_string()))
    }
}

/// Reads server-sent events.
pub struct EventStream {
    response: Response,
    unread: BytesMut,
}

impl EventStream {
    /// The next event's data, which riprap writes as one line of JSON.
    pub async fn next(&mut self) -> Result<Report, NoAnswer> {
        loop {
            while let Some(end) = memchr::memchr(b'\n', &self.unread) {
                let line = self.unread.split_to(end + 1);
                if let Some(data) = line.strip_prefix(b"data:") {
                    return serde_json::from_slice(data).map_err(|_| NoAnswer::NotRiprap(self.response.status()));
                }
            }
            if self.unread.len() > MAX_LINE_BYTES {
                return Err(NoAnswer::NotRiprap(self.response.status()));
            }
            match timeout(KEEP_ALIVE * MISSED_KEEP_ALIVES, self.response.chunk()).await {
                Ok(Ok(Some(chunk))) => self.unread.extend(chunk),
                Ok(_) => return Err(NoAnswer::Unreachable("its stream of events ended".into())),
                Err(_) => return Err(NoAnswer::Silent),
            }
        }
    }
}

async fn report(request: RequestBuilder) -> Result<Report, NoAnswer> {
    let (mut response, mut body) = (request.send().await?, Vec::new());
    while let Some(chunk) = response.chunk().await? {
        body.extend(chunk);
        if body.len() > MAX_ANSWER_BYTES {
            return Err(NoAnswer::NotRiprap(response.status()));
        }
    }
    // Some other service's JSON must not pass for a replica that has paused.
    let is_short = body.len() <= SHORT_ANSWER_BYTES;
    let parse = move || serde_json::from_slice::<Report>(&body).ok().filter(|report| report.contains_key("version"));
    let report = if is_short { parse() } else { tokio::task::spawn_blocking(parse).await.ok().flatten() };
    report.ok_or_else(|| refusal(response.status()))
}

/// The body is not quoted: whatever answered might echo the token.
fn refusal(status: StatusCode) -> NoAnswer {
    match status {
        StatusCode::UNAUTHORIZED => NoAnswer::WrongToken,
        StatusCode::FORBIDDEN => NoAnswer::NeedsLoopback,
        StatusCode::TOO_MANY_REQUESTS => NoAnswer::Busy,
        StatusCode::LOOP_DETECTED => NoAnswer::Itself,
        other => NoAnswer::NotRiprap(other),
    }
}
