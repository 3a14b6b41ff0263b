//! `SHOW CONFIG`: the PgBouncer settings that tools ask for, and then riprap's own.

use url::Url;

use super::pools::pool_mode;
use crate::config::{Effective, Postgres, Settings, Timeout};
use crate::console::table::Kind::Text;
use crate::console::table::{Column, Row, row};

pub const CONFIG: [Column; 4] = [("key", Text), ("value", Text), ("default", Text), ("changeable", Text)];

pub fn config(settings: &Settings) -> Vec<Row> {
    let defaults = as_pgbouncer(&Postgres::default());
    let theirs = settings.postgres.iter().flat_map(as_pgbouncer).zip(defaults);
    let theirs = theirs.map(|((key, value), (_, default))| row![key, value, default, "yes"]);
    let own = settings.effective.iter().map(|Effective { key, value, default, .. }| {
        row![
            &**key,
            plain(value),
            default.as_deref().map(plain),
            if Settings::needs_restart(key) { "no" } else { "yes" }
        ]
    });
    theirs.chain(own).collect()
}

fn as_pgbouncer(settings: &Postgres) -> Vec<(&'static str, String)> {
    let seconds = |timeout: Timeout| timeout.get().unwrap_or_default().as_secs_f64().to_string();
    vec![
        ("default_pool_size", settings.base.max_connections.to_string()),
        ("max_client_conn", settings.max_clients.to_string()),
        ("max_db_connections", "0".into()),
        ("max_prepared_statements", settings.max_prepared_statements.to_string()),
        ("max_user_connections", "0".into()),
        ("min_pool_size", settings.base.min_connections.to_string()),
        ("pool_mode", pool_mode(&settings.base).into()),
        ("query_timeout", seconds(settings.base.query_timeout)),
        ("query_wait_timeout", seconds(settings.base.connect_timeout)),
        ("server_idle_timeout", seconds(settings.server_idle_timeout)),
        ("server_lifetime", seconds(settings.server_lifetime)),
    ]
}

/// A value as `riprap check` prints it, which hides secrets, but without quotes. A webhook's path may be a secret too.
fn plain(value: &str) -> String {
    let text: String = serde_json::from_str(value).unwrap_or_else(|_| value.into());
    match Url::parse(&text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") && url.path() != "/" => {
            format!("{}/<hidden>", url.origin().ascii_serialization())
        }
        _ => text,
    }
}
