//! What each path answers, and which are guarded.

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderName, HeaderValue, StatusCode};
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};

use super::connection::{Connection, Refusal};
use super::state::Admin;
use super::{clients, commands, events, guard, page};
use crate::health::peers::SENDER;

const MAX_BODY_BYTES: usize = 1024;

pub fn router(admin: Arc<Admin>) -> Router {
    Router::new()
        .route("/", get(page::page))
        .route("/page/trends", get(page::trends).with_state(admin.trends.clone()))
        .route("/page/events", get(page::events))
        .route("/status", get(commands::status))
        .route("/events", get(events::subscribe))
        .route("/clients", get(clients::list))
        .route("/kill", post(clients::kill))
        .route("/pause", post(commands::pause))
        .route("/resume", post(commands::resume))
        .route("/reconnect", post(commands::reconnect))
        .route("/replay", post(commands::replay))
        .route("/unblock", post(commands::unblock))
        .route("/reload", post(commands::reload))
        .route("/peer", post(commands::peer).layer(DefaultBodyLimit::max(MAX_BODY_BYTES)))
        .route("/peer/clients", get(clients::report))
        // This guards the routes above it.
        .route_layer(from_fn_with_state(admin.clone(), admit))
        // Neither asks a server: during an outage riprap is needed most, and must not be restarted.
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(scrape))
        .fallback((
            StatusCode::NOT_FOUND,
            "not found; try /, /status, /clients, /events, /healthz, /readyz or /metrics\n",
        ))
        .layer(map_response(harden))
        .with_state(admin)
}

async fn admit(
    State(admin): State<Arc<Admin>>,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Response {
    // Checked before the guard, because a reload may have changed the token since the request was sent.
    let peers = admin.replica.health.peers();
    if request.headers().get(SENDER).is_some_and(|sender| peers.is_own(sender.as_bytes())) {
        return (StatusCode::LOOP_DETECTED, "this request came from this replica\n").into_response();
    }
    match guard::check(admin.token().as_ref(), connection.ends(), request.method(), request.headers()) {
        Ok(()) => next.run(request).await,
        Err(denial) if request.headers().contains_key(page::FROM_PAGE) => denial.without_prompt(),
        Err(denial) => denial.into_response(),
    }
}

async fn readiness(State(admin): State<Arc<Admin>>) -> Result<&'static str, Refusal> {
    if admin.replica.is_stopping() { Err((StatusCode::SERVICE_UNAVAILABLE, "not ready\n")) } else { Ok("ready\n") }
}

async fn scrape(State(admin): State<Arc<Admin>>) -> Result<impl IntoResponse, StatusCode> {
    // For the next scrape, since this one must not wait for a silent server.
    drop(admin.replica.health.check_servers());
    // One at a time, since anybody may ask.
    let turn = admin.scraping.clone().lock_owned().await;
    let text = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        admin.metrics.render(&admin.replica)
    });
    let text = text.await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}

/// No browser may keep an answer, guess its type, run it, or hand it to another site.
async fn harden(mut response: Response) -> Response {
    for (name, value) in [
        (CACHE_CONTROL, "no-store"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CONTENT_SECURITY_POLICY, "default-src 'none'; frame-ancestors 'none'"),
        (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
    ] {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
