//! What the gateway tells every relay.

use std::sync::Arc;
use std::time::Duration;

use crate::amqp::retry::Rules;
use crate::config;

/// What a reload or a shutdown changes for every connection.
#[derive(Clone)]
pub struct Control {
    pub rules: Arc<Rules>,
    pub outage_timeout: Option<Duration>,
    pub shutdown: Shutdown,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shutdown {
    None,
    /// Stop delivering, and close once the client is idle.
    Graceful,
    Immediate,
}

impl Control {
    pub fn new(settings: &config::Amqp, shutdown: Shutdown) -> Self {
        Self { rules: Arc::new(Rules::new(settings)), outage_timeout: settings.outage_timeout.get(), shutdown }
    }
}
