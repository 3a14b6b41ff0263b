//! The routes for status, pause, resume, reconnect, replay, unblock and reload, and the answers to a peer's questions.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::{FromRequestParts, Query, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use futures_util::future::OptionFuture;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Semaphore;

use super::calls::{
    DEFAULT_PAUSE, DatabaseQuery, PauseQuery, QueueQuery, database_name, pause_call, pause_span, reconnect_call,
    reload_call, replay_call, resume_call, status_call, unblock_call,
};
use super::connection::{Connection, Refusal};
use super::replicas::{Replicas, peer_reports, report};
use super::state::Admin;
use crate::health::peers::{Call, PEER_TIMEOUT, Question, Report, SENDER};
use crate::postgres::session::Address;
use crate::postgres::sql::Interrupt;

pub type Outcome<T = Response> = Result<T, Refusal>;

pub struct Context {
    pub admin: Arc<Admin>,
    pub connection: Arc<Connection>,
    pub replicas: Replicas,
}

impl FromRequestParts<Arc<Admin>> for Context {
    type Rejection = StatusCode;

    async fn from_request_parts(request: &mut Parts, admin: &Arc<Admin>) -> Result<Self, StatusCode> {
        let connection = request.extensions.get().cloned().ok_or(StatusCode::INTERNAL_SERVER_ERROR)?;
        let replicas = if request.headers.contains_key(SENDER) { Replicas::without_peers } else { Replicas::new };
        Ok(Self { admin: admin.clone(), connection, replicas: replicas(admin.replica.clone()) })
    }
}

impl Context {
    /// Takes one of `permits`, and gives the connection the time that the peers may take over `call`.
    pub fn allow(&self, permits: &Arc<Semaphore>, call: Call) -> Outcome<()> {
        self.connection.extend(permits, call.limit + PEER_TIMEOUT)
    }
}

#[derive(Deserialize)]
pub struct StatusQuery {
    #[serde(default)]
    peers: bool,
}

pub async fn status(cx: Context, Query(query): Query<StatusQuery>) -> Outcome<Json<Report>> {
    if query.peers {
        cx.allow(&cx.admin.commands, status_call())?;
    }
    let mut status = if query.peers { cx.replicas.status().await } else { cx.replicas.own_status().await };
    status.insert("has_token".into(), cx.admin.token().is_some().into());
    Ok(Json(status))
}

pub(super) async fn pause(cx: Context, Query(query): Query<PauseQuery>) -> Outcome {
    let span = match query.r#for.as_deref().map_or(Ok(DEFAULT_PAUSE), pause_span) {
        Ok(span) => span,
        Err(fix) => return Ok((StatusCode::BAD_REQUEST, format!("for: {fix}\n")).into_response()),
    };
    let database = check_name(query.database.as_deref())?;
    cx.allow(&cx.admin.pauses, pause_call(span, database))?;
    Ok(respond(cx.replicas.pause(span, database).await, StatusCode::CONFLICT))
}

pub(super) async fn resume(cx: Context, Query(query): Query<DatabaseQuery>) -> Outcome {
    let database = check_name(query.database.as_deref())?;
    cx.allow(&cx.admin.commands, resume_call(database))?;
    Ok(respond(cx.replicas.resume(database).await, StatusCode::CONFLICT))
}

pub(super) async fn reconnect(cx: Context, Query(query): Query<DatabaseQuery>) -> Outcome {
    let database = check_name(query.database.as_deref())?;
    cx.allow(&cx.admin.commands, reconnect_call(database))?;
    Ok(respond(cx.replicas.reconnect(database).await, StatusCode::CONFLICT))
}

pub(super) async fn unblock(cx: Context, Query(QueueQuery { vhost, queue }): Query<QueueQuery>) -> Outcome {
    cx.allow(&cx.admin.commands, unblock_call(&vhost, &queue))?;
    Ok(respond(cx.replicas.unblock(&vhost, &queue).await, StatusCode::CONFLICT))
}

pub(super) async fn replay(cx: Context, Query(QueueQuery { vhost, queue }): Query<QueueQuery>) -> Outcome {
    cx.allow(&cx.admin.commands, replay_call(&vhost, &queue))?;
    let report = cx.replicas.replay(&vhost, &queue).await;
    let if_failed = if report.contains_key("replayed") { StatusCode::CONFLICT } else { StatusCode::NOT_FOUND };
    Ok(respond(report, if_failed))
}

pub async fn reload(cx: Context) -> Outcome {
    cx.allow(&cx.admin.commands, reload_call())?;
    Ok(respond(cx.replicas.reload().await, StatusCode::UNPROCESSABLE_ENTITY))
}

fn check_name(database: Option<&str>) -> Outcome<Option<&str>> {
    database.map(database_name).transpose().map(|_| database).map_err(|fix| (StatusCode::BAD_REQUEST, fix))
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

/// Any failure shows in the HTTP status, so that a script does not go ahead when one replica has failed.
fn respond(report: Report, if_failed_here: StatusCode) -> Response {
    let status = if report.contains_key("error") {
        if_failed_here
    } else if peer_reports(&report).any(|peer| peer.get("error").is_some()) {
        StatusCode::BAD_GATEWAY
    } else {
        StatusCode::OK
    };
    (status, Json(report)).into_response()
}
