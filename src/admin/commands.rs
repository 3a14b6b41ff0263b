//! Status, pause, resume and reload: each done here and by the peers at once, and answered in one report.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequestParts, Query, State};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::routes::Admin;
use super::visit::{Refusal, Visit};
use crate::health::peers::{Call, Circle, NoAnswer, Report, SENDER, SILENCE};

const DEFAULT_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(24 * 60 * 60);
/// For a replica that is alive to do what involves no waiting.
const WORK: Duration = Duration::from_secs(10);

pub fn status_call() -> Call {
    Call { method: Method::GET, path: "/status?peers=true".into(), limit: SILENCE }
}

pub fn pause_call(span: Duration) -> Call {
    Call { method: Method::POST, path: format!("/pause?for={}ms", span.as_millis()), limit: span + WORK }
}

pub fn resume_call() -> Call {
    Call { method: Method::POST, path: "/resume".into(), limit: SILENCE }
}

pub fn reload_call() -> Call {
    Call { method: Method::POST, path: "/reload".into(), limit: WORK }
}

pub fn pause_span(text: &str) -> Result<Duration, &'static str> {
    let span = humantime::parse_duration(text).ok();
    span.filter(|span| (Duration::from_millis(1)..=LONGEST_PAUSE).contains(span))
        .ok_or("write a duration such as 30s or 5m, from 1ms to 24h")
}

/// Whom a request reaches besides this replica: its peers, unless one of them sent it.
pub struct Reach(pub Option<Arc<Circle>>);

impl FromRequestParts<Arc<Admin>> for Reach {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, admin: &Arc<Admin>) -> Result<Self, Refusal> {
        Ok(Self(admin.replica.health().peers().circle().filter(|_| !request.headers.contains_key(SENDER))))
    }
}

#[derive(Deserialize)]
pub struct StatusQuery {
    #[serde(default)]
    peers: bool,
}

pub async fn status(
    State(admin): State<Arc<Admin>>,
    Extension(visit): Extension<Arc<Visit>>,
    Query(query): Query<StatusQuery>,
    reach: Reach,
) -> Result<Json<Report>, Refusal> {
    let own = async { report(json!(admin.replica.status())) };
    Ok(Json(if query.peers { reach.run(&visit, &admin.seats.commands, status_call(), own).await? } else { own.await }))
}

/// A misspelt `for` must not pass for the default.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PauseQuery {
    r#for: Option<String>,
}

pub async fn pause(
    State(admin): State<Arc<Admin>>,
    Extension(visit): Extension<Arc<Visit>>,
    Query(query): Query<PauseQuery>,
    reach: Reach,
) -> Result<Response, Refusal> {
    let span = match query.r#for.as_deref().map_or(Ok(DEFAULT_PAUSE), pause_span) {
        Ok(span) => span,
        Err(fix) => return Ok((StatusCode::BAD_REQUEST, format!("for: {fix}\n")).into_response()),
    };
    let own = async { admin.replica.pause(span).await.map_or_else(failure, |()| state(&admin)) };
    Ok(respond(reach.run(&visit, &admin.seats.pauses, pause_call(span), own).await?, StatusCode::CONFLICT))
}

pub async fn resume(
    State(admin): State<Arc<Admin>>,
    Extension(visit): Extension<Arc<Visit>>,
    reach: Reach,
) -> Result<Response, Refusal> {
    let own = async {
        admin.replica.resume();
        state(&admin)
    };
    Ok(respond(reach.run(&visit, &admin.seats.commands, resume_call(), own).await?, StatusCode::CONFLICT))
}

/// The peers are those from before the reload, and get the token from before it, which is the one they know.
pub async fn reload(
    State(admin): State<Arc<Admin>>,
    Extension(visit): Extension<Arc<Visit>>,
    reach: Reach,
) -> Result<Response, Refusal> {
    let own = async {
        // It reads files.
        let replica = admin.replica.clone();
        match tokio::task::spawn_blocking(move || replica.reload().map_err(failure)).await.map_err(failure) {
            Ok(Ok(done)) => report(json!({ "changed": done.changed, "needs_restart": done.needs_restart })),
            Ok(Err(failure)) | Err(failure) => failure,
        }
    };
    Ok(respond(reach.run(&visit, &admin.seats.commands, reload_call(), own).await?, StatusCode::UNPROCESSABLE_ENTITY))
}

impl Reach {
    async fn run(
        self,
        visit: &Visit,
        seats: &Arc<Semaphore>,
        call: Call,
        own: impl Future<Output = Report>,
    ) -> Result<Report, Refusal> {
        visit.stay(seats, call.limit + SILENCE)?;
        let peers = async {
            match &self.0 {
                Some(circle) => circle.call(&call).await,
                None => Vec::new(),
            }
        };
        let (mut own, peers) = tokio::join!(own, peers);
        own.insert("peers".into(), peers.into_iter().map(entry).collect());
        Ok(own)
    }
}

fn entry((label, answer): (String, Result<Report, NoAnswer>)) -> Value {
    let mut entry = answer.unwrap_or_else(|why| Report::from_iter([("error".into(), why.to_string().into())]));
    entry.remove("peers");
    entry.insert("address".into(), label.into());
    entry.into()
}

/// A script that looks only at the status must not go ahead while one replica has not done as it was asked.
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

/// The version is how the asker knows that a riprap answered.
pub fn report(fields: Value) -> Report {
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
