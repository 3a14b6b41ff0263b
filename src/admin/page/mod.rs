//! The status page: one document, which may run only its own script and talk only to this replica.

mod trends;

use std::sync::{Arc, LazyLock};

use axum::Json;
use axum::extract::{Query, State};
use axum::http::header::CONTENT_SECURITY_POLICY;
use axum::response::{Html, IntoResponse};
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::Value;
pub use trends::{Trends, trends};

use super::events::describe;
use super::state::Admin;

/// Marks a request from the page's script.
pub const FROM_PAGE: &str = "riprap-page";

#[derive(Deserialize)]
pub struct After {
    after: u64,
}

const STYLE: &str = include_str!("page.css");
const MODULES: [&str; 7] = [
    include_str!("text.js"),
    include_str!("api.js"),
    include_str!("clients.js"),
    include_str!("troubles.js"),
    include_str!("charts.js"),
    include_str!("details.js"),
    include_str!("page.js"),
];

/// The modules as one, in which they need not import each other.
static SCRIPT: LazyLock<String> = LazyLock::new(|| {
    let lines = MODULES.into_iter().flat_map(str::lines);
    lines.filter(|line| !line.starts_with("import ")).flat_map(|line| [line, "\n"]).collect()
});

static PAGE: LazyLock<String> = LazyLock::new(|| {
    let assets = format!("<style>{STYLE}</style>\n<script type=\"module\">{}</script>\n</head>", *SCRIPT);
    include_str!("page.html").replacen("</head>", &assets, 1)
});

/// Trusted Types make the browser refuse to parse any string as markup.
static POLICY: LazyLock<String> = LazyLock::new(|| {
    let [script, style] = [SCRIPT.as_str(), STYLE].map(|text| BASE64_STANDARD.encode(digest(&SHA256, text.as_bytes())));
    format!(
        "default-src 'none'; script-src 'sha256-{script}'; style-src 'sha256-{style}'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'"
    )
});

/// The stored events after an id, oldest first. A stream could not carry a token that was typed into the page.
pub async fn events(State(admin): State<Arc<Admin>>, Query(query): Query<After>) -> Json<Vec<Value>> {
    Json(admin.replica.health.events.subscribe(query.after).0.iter().map(describe).collect())
}

pub async fn page() -> impl IntoResponse {
    ([(CONTENT_SECURITY_POLICY, POLICY.as_str())], Html(PAGE.as_str()))
}
