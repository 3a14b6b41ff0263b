//! The HTTP side: health checks, metrics, status, events, the status page, and pause, resume and reload.

mod commands;
mod connection;
mod events;
mod exposition;
mod guard;
mod metrics;
mod page;
mod routes;
mod server;
mod state;

pub use commands::{pause_call, pause_span, reload_call, resume_call, status_call};
pub use events::PEER_SILENT;
pub use metrics::Metrics;
pub use page::items;
pub use server::serve;
