//! `POST /peer`: what another replica asks of this one. Nothing here is passed on.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use serde_json::json;

use super::commands::report;
use super::routes::Admin;
use crate::health::peers::{Question, Report};

pub async fn answer(State(admin): State<Arc<Admin>>, Json(question): Json<Question>) -> Json<Report> {
    let found = match question {
        Question::Cancel { pid, secret } => admin.replica.cancel(pid, secret).await,
        Question::Troubled { address, within_ms } => {
            let since = Instant::now().checked_sub(Duration::from_millis(within_ms));
            since.is_none_or(|since| admin.replica.health().troubled(address, since))
        }
    };
    Json(report(json!({ "found": found })))
}
