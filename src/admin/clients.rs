//! The routes that list clients and end them.

use axum::Json;
use axum::extract::Query;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::Value;
use tokio::task::spawn_blocking;

use super::calls::{KillQuery, clients_call, kill_call};
use super::commands::{Context, Outcome};
use super::replicas::ClientList;
use crate::health::clients::{Act, Filter};

/// An array has no room to say that it is incomplete, so this header names each replica whose clients are missing.
const UNANSWERED: &str = "riprap-unanswered";

/// For peers and the command line, in the shape of the other commands' reports.
#[derive(Serialize)]
struct ClientReport {
    version: &'static str,
    #[serde(flatten)]
    list: ClientList,
}

pub async fn list(cx: Context, Query(filter): Query<Filter>) -> Outcome {
    cx.allow(&cx.admin.listings, clients_call(&filter))?;
    let list = cx.replicas.clients(&filter).await;
    let mut response = large_json(list.clients).await;
    for peer in list.unanswered.into_iter().filter_map(|it| HeaderValue::try_from(it.address).ok()) {
        response.headers_mut().append(UNANSWERED, peer);
    }
    Ok(response)
}

pub async fn report(cx: Context, Query(filter): Query<Filter>) -> Outcome {
    cx.allow(&cx.admin.listings, clients_call(&filter))?;
    let list = cx.replicas.clients(&filter).await;
    Ok(large_json(ClientReport { version: env!("CARGO_PKG_VERSION"), list }).await)
}

pub(super) async fn kill(cx: Context, Query(KillQuery { id, cancel }): Query<KillQuery>) -> Outcome {
    let act = if cancel { Act::Cancel } else { Act::Kill };
    cx.allow(&cx.admin.commands, kill_call(id, act))?;
    let report = cx.replicas.kill(id, act).await;
    let status = match (report.get("error"), report.get("found").and_then(Value::as_bool)) {
        (None, _) => StatusCode::OK,
        (_, Some(true)) => StatusCode::CONFLICT,
        _ => StatusCode::NOT_FOUND,
    };
    Ok((status, Json(report)).into_response())
}

/// Writes it on another thread, so that no traffic waits.
async fn large_json(value: impl Serialize + Send + 'static) -> Response {
    let response = spawn_blocking(move || Json(value).into_response()).await;
    response.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}
