//! A service that fails as often as it is told to.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// Each from 0 to 1.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
struct Chances {
    /// Of a 503, from `/work` and `/health` alike.
    transient: f64,
    /// Of a 422, from a call to `/work` that had no transient failure.
    permanent: f64,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Status {
    chances: Chances,
    done: u64,
    transient: u64,
    permanent: u64,
}

type Shared = State<Arc<Mutex<Status>>>;

pub fn router() -> Router {
    Router::new()
        .route("/work", post(work))
        .route("/health", get(health))
        .route("/chances", get(status).put(set_chances))
        .with_state(Arc::default())
}

async fn work(State(status): Shared) -> StatusCode {
    let status = &mut *status.lock();
    let (count, code) = if happens(status.chances.transient) {
        (&mut status.transient, StatusCode::SERVICE_UNAVAILABLE)
    } else if happens(status.chances.permanent) {
        (&mut status.permanent, StatusCode::UNPROCESSABLE_ENTITY)
    } else {
        (&mut status.done, StatusCode::OK)
    };
    *count += 1;
    code
}

async fn health(State(status): Shared) -> StatusCode {
    if happens(status.lock().chances.transient) { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }
}

async fn status(State(status): Shared) -> Json<Status> {
    Json(*status.lock())
}

async fn set_chances(State(status): Shared, Json(chances): Json<Chances>) -> (StatusCode, &'static str) {
    if ![chances.transient, chances.permanent].iter().all(|chance| (0.0..=1.0).contains(chance)) {
        return (StatusCode::UNPROCESSABLE_ENTITY, "a chance is a number from 0 to 1\n");
    }
    status.lock().chances = chances;
    (StatusCode::OK, "ok\n")
}

fn happens(chance: f64) -> bool {
    fastrand::f64() < chance
}
