//! The AMQP gateway: a relay that retries failed deliveries, and parks those that keep failing.

pub mod broker;
mod client;
mod gateway;
mod message;
mod metrics;
pub mod parking;
mod queue_metrics;
pub mod relay;
mod repeats;
mod resume;
pub mod retry;
mod shared;
mod stats;
mod status;
pub mod wire;

pub use gateway::{Gateway, Prepared};
pub use message::{Message, Origin};
pub use queue_metrics::{QueueGuard, QueueMetrics};
pub use resume::RESENT_HEADER;
pub use shared::Shared;
pub use status::Status;
