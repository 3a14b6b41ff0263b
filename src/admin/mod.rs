//! The HTTP side: health checks, metrics, status, events, the status page, and the operator's commands.

mod calls;
mod clients;
mod commands;
mod connection;
mod events;
mod exposition;
mod guard;
pub mod json;
mod metrics;
mod page;
mod replicas;
mod routes;
mod server;
mod state;
mod troubles;

pub use calls::{
    DEFAULT_PAUSE, clients_call, database_name, kill_call, pause_call, pause_span, reload_call, replay_call,
    resume_call, status_call, unblock_call,
};
pub use events::PEER_SILENT;
pub use json::items;
pub use metrics::Metrics;
pub use replicas::{Replicas, Unanswered, peer_reports};
pub use server::serve;
pub use troubles::{duration, quote, with_flags};
