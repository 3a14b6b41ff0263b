//! What each path answers.

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;

use super::Metrics;

pub fn router(metrics: Metrics) -> Router {
    Router::new()
        // Neither asks a server: during an outage riprap is needed most, and must not be restarted.
        .route("/healthz", get("ok\n"))
        .route("/readyz", get("ready\n"))
        .route("/metrics", get(scrape))
        .fallback((StatusCode::NOT_FOUND, "not found; try /healthz, /readyz or /metrics\n"))
        .with_state(metrics)
}

async fn scrape(State(metrics): State<Metrics>) -> impl IntoResponse {
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], metrics.render())
}
