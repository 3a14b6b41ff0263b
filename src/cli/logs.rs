//! Sends logs to standard error, as text or JSON, at the level that `RUST_LOG` sets.

use std::io::{self, IsTerminal};

use tracing::Level;
use tracing_subscriber::EnvFilter;

use crate::config::LogFormat;

pub fn install(format: LogFormat) {
    let filter = EnvFilter::builder().with_default_directive(Level::INFO.into()).from_env_lossy();
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        // Reporting a failed write to standard error would panic, and losing a log reader must not.
        .log_internal_errors(false);
    match format {
        LogFormat::Json => logs.json().flatten_event(true).init(),
        LogFormat::Text => logs.with_target(false).with_ansi(io::stderr().is_terminal()).init(),
    }
}
