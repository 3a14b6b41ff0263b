//! The AMQP gateway: a relay that retries what consumers fail, and parks what keeps failing.

pub mod broker;
mod client;
mod gateway;
mod message;
mod meters;
pub mod parking;
pub mod relay;
pub mod retry;
pub mod wire;

pub use gateway::Gateway;
pub use message::{Message, Origin};
