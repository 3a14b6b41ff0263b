//! Status, pause, resume and reload, each run here and on the peers at once; and answers to a peer's questions.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::{FromRequestParts, Query, State};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::future::OptionFuture;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::connection::{Connection, Refusal};
use super::state::Admin;
use crate::health::peers::{Call, NoAnswer, PEER_TIMEOUT, PeerSet, Question, Report, SENDER};
use crate::postgres::session::Address;
use crate::postgres::sql::Interrupt;

const DEFAULT_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(24 * 60 * 60);
/// How long a live replica may take over a command that involves no waiting.
const WORK_TIMEOUT: Duration = Duration::from_secs(10);

type Outcome<T = Response> = Result<T, Refusal>;

pub fn status_call() -> Call {
    Call { method: Method::GET, path: "/status?peers=true".into(), limit: PEER_TIMEOUT }
}

pub fn pause_call(span: Duration) -> Call {
    Call { method: Method::POST, path: format!("/pause?for={}ms", span.as_millis()), limit: span + WORK_TIMEOUT }
}

pub fn resume_call() -> Call {
    Call { method: Method::POST, path: "/resume".into(), limit: PEER_TIMEOUT }
}

pub fn reload_call() -> Call {
    Call { method: Method::POST, path: "/reload".into(), limit: WORK_TIMEOUT }
}

pub fn pause_span(text: &str) -> Result<Duration, &'static str> {
    let span = humantime::parse_duration(text).ok();
    span.filter(|span| (Duration::from_millis(1)..=LONGEST_PAUSE).contains(span))
        .ok_or("write a duration such as 30s or 5m, from 1ms to 24h")
}

pub struct Context {
    pub admin: Arc<Admin>,
    pub connection: Arc<Connection>,
    /// The peers to pass the command on to. `None` if one of them sent it.
    pub peers: Option<Arc<PeerSet>>,
}

impl FromRequestParts<Arc<Admin>> for Context {
    type Rejection = StatusCode;

    async fn from_request_parts(request: &mut Parts, admin: &Arc<Admin>) -> Result<Self, StatusCode> {
        let connection = request.extensions.get().cloned().ok_or(StatusCode::INTERNAL_SERVER_ERROR)?;
        let peers = admin.replica.health.peers().current().filter(|_| !request.headers.contains_key(SENDER));
        Ok(Self { admin: admin.clone(), connection, peers })
    }
}

impl Context {
    /// Runs `own` while the peers answer `call`, and adds their reports to its own.
    async fn run(&self, permits: &Arc<Semaphore>, call: Call, own: impl Future<Output = Report>) -> Outcome<Report> {
        self.connection.extend(permits, call.limit + PEER_TIMEOUT)?;
        let (mut own, peers) = tokio::join!(own, OptionFuture::from(self.peers.as_ref().map(|it| it.call(&call))));
        own.insert("peers".into(), peers.into_iter().flatten().map(entry).collect());
        Ok(own)
    }
}

#[derive(Deserialize)]
pub struct StatusQuery {
    #[serde(default)]
    peers: bool,
}

pub async fn status(cx: Context, Query(query): Query<StatusQuery>) -> Outcome<Json<Report>> {
    let own = async {
        cx.admin.replica.health.check_servers().await;
        report(json!(cx.admin.replica.status()))
    };
    Ok(Json(if query.peers { cx.run(&cx.admin.commands, status_call(), own).await? } else { own.await }))
}

/// A misspelt `for` must not pass for the default.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PauseQuery {
    r#for: Option<String>,
}

pub async fn pause(cx: Context, Query(query): Query<PauseQuery>) -> Outcome {
    let span = match query.r#for.as_deref().map_or(Ok(DEFAULT_PAUSE), pause_span) {
        Ok(span) => span,
        Err(fix) => return Ok((StatusCode::BAD_REQUEST, format!("for: {fix}\n")).into_response()),
    };
    let own = async { cx.admin.replica.pause(span).await.map_or_else(failure, |()| state(&cx.admin)) };
    Ok(respond(cx.run(&cx.admin.pauses, pause_call(span), own).await?, StatusCode::CONFLICT))
}

pub async fn resume(cx: Context) -> Outcome {
    let own = async {
        cx.admin.replica.resume();
        state(&cx.admin)
    };
    Ok(respond(cx.run(&cx.admin.commands, resume_call(), own).await?, StatusCode::CONFLICT))
}

/// It goes to the peers from before the reload, with the old token, which is the one that they know.
pub async fn reload(cx: Context) -> Outcome {
    let own = async {
        // It reads files.
        let replica = cx.admin.replica.clone();
        let reload = move || replica.reload().map_or_else(failure, |done| report(json!(done)));
        tokio::task::spawn_blocking(reload).await.unwrap_or_else(failure)
    };
    Ok(respond(cx.run(&cx.admin.commands, reload_call(), own).await?, StatusCode::UNPROCESSABLE_ENTITY))
}

/// `POST /peer`: answers another replica's question, without passing it on.
pub async fn peer(State(admin): State<Arc<Admin>>, Json(question): Json<Question>) -> Json<Report> {
    let postgres = admin.replica.postgres();
    let address =
        |id, terminates| Address { id, interrupt: if terminates { Interrupt::Terminate } else { Interrupt::Cancel } };
    let found = match question {
        Question::Locate { pid, terminates } => {
            let location = OptionFuture::from(postgres.map(|it| it.locate(address(pid, terminates)))).await.flatten();
            return Json(report(json!({ "found": location.is_some(), "location": location })));
        }
        Question::Interrupt { pid, terminates } => {
            OptionFuture::from(postgres.map(|it| it.interrupt(address(pid, terminates)))).await == Some(true)
        }
        Question::Cancel { pid, secret } => admin.replica.cancel(pid, secret).await,
        Question::Troubled { address, within_ms } => {
            let since = Instant::now().checked_sub(Duration::from_millis(within_ms));
            since.is_none_or(|since| admin.replica.health.postgres_failed_since(address, since))
        }
    };
    Json(report(json!({ "found": found })))
}

fn entry((label, answer): (String, Result<Report, NoAnswer>)) -> Value {
    let mut entry = answer.unwrap_or_else(|why| Report::from_iter([("error".into(), why.to_string().into())]));
    entry.remove("peers");
    entry.insert("address".into(), label.into());
    entry.into()
}

/// Any failure shows in the HTTP status, so that a script does not go ahead when one replica has failed.
fn respond(report: Report, if_failed_here: StatusCode) -> Response {
    let mut peers = report.get("peers").and_then(Value::as_array).into_iter().flatten();
    let status = if report.contains_key("error") {
        if_failed_here
    } else if peers.any(|peer| peer.get("error").is_some()) {
        StatusCode::BAD_GATEWAY
    } else {
        StatusCode::OK
    };
    (status, Json(report)).into_response()
}

/// The version tells the caller that a riprap answered.
fn report(fields: Value) -> Report {
    let mut report = if let Value::Object(fields) = fields { fields } else { Report::new() };
    report.insert("version".into(), env!("CARGO_PKG_VERSION").into());
    report
}

fn state(admin: &Admin) -> Report {
    let status = json!(admin.replica.status());
    report(json!({ "state": status["state"], "paused_until": status["paused_until"] }))
}

fn failure(error: impl Display) -> Report {
    report(json!({ "error": error.to_string() }))
}
