//! The HTTP side: health checks and metrics.

mod metrics;
mod routes;
mod server;

pub use metrics::Metrics;
pub use server::serve;
