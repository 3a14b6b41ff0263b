//! `POST /replay`: has the replica that watches a queue's dead-letter queue replay it.

use std::time::Duration;

use axum::Json;
use axum::extract::Query;
use axum::http::{Method, StatusCode};
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::json;
use url::form_urlencoded::Serializer;

use super::commands::{Context, Outcome};
use super::replicas::report;
use crate::health::peers::{Call, PEER_TIMEOUT, Report};

/// A replay waits for its queue to drain. The caller gives up sooner if the replica goes silent.
const LONGEST_REPLAY: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReplayQuery {
    vhost: String,
    queue: String,
}

pub fn replay_call(vhost: &str, queue: &str) -> Call {
    let query = Serializer::new(String::new()).extend_pairs([("vhost", vhost), ("queue", queue)]).finish();
    Call { method: Method::POST, path: format!("/replay?{query}"), limit: LONGEST_REPLAY }
}

pub async fn replay(cx: Context, Query(ReplayQuery { vhost, queue }): Query<ReplayQuery>) -> Outcome {
    let call = replay_call(&vhost, &queue);
    cx.allow(&cx.admin.commands, call.clone())?;
    let own = cx.admin.replica.replay(&vhost, &queue).await.map(|replayed| report(json!(replayed)));
    let found = match own {
        None if cx.replicas.has_peers() => on_a_peer(&cx, &call).await,
        own => own,
    };
    let unknown =
        "riprap watches no dead-letter queue for that queue and virtual host; start its consumer, or use --url";
    let (status, report) = match found {
        Some(report) if report.contains_key("error") => (StatusCode::CONFLICT, report),
        Some(report) => (StatusCode::OK, report),
        None => (StatusCode::NOT_FOUND, report(json!({ "error": unknown }))),
    };
    Ok((status, Json(report)).into_response())
}

/// The peers are asked in turn, or a second would replay what the first has had parked again.
async fn on_a_peer(cx: &Context, call: &Call) -> Option<Report> {
    for peer in cx.admin.replica.health.peers().current()?.members(PEER_TIMEOUT).await {
        if let Ok(report) = async { peer.remote?.call(call).await }.await
            && report.contains_key("replayed")
        {
            return Some(report);
        }
    }
    None
}
