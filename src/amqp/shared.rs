//! What all of the gateway's connections share.

use std::sync::Arc;

use super::broker::Monitor;
use super::message::Memory;
use super::metrics::Metrics;
use super::parking::KeepAlive;
use super::repeats::Repeats;
use super::retry::Catalog;
use super::stats::Stats;
use crate::config;
use crate::health::Health;

pub struct Shared {
    pub catalog: Catalog,
    pub keep_alive: KeepAlive,
    pub memory: Arc<Memory>,
    pub metrics: Arc<Metrics>,
    pub repeats: Repeats,
    pub stats: Arc<Stats>,
    pub monitor: Monitor,
    pub health: Arc<Health>,
}

impl Shared {
    pub fn new(settings: &config::Amqp, health: Arc<Health>) -> Self {
        Self {
            catalog: Catalog::default(),
            keep_alive: KeepAlive::default(),
            memory: Memory::new(settings.max_memory.0),
            metrics: Arc::default(),
            repeats: Repeats::default(),
            stats: Arc::default(),
            monitor: Monitor::new(health.clone()),
            health,
        }
    }
}
