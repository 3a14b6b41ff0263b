//! What the request handlers share.

use std::sync::Arc;

use tokio::sync::{Mutex, Semaphore};

use super::metrics::Metrics;
use super::page::Trends;
use crate::config::Secret;
use crate::replica::Replica;

pub struct Admin {
    pub replica: Arc<Replica>,
    pub metrics: Metrics,
    pub scraping: Arc<Mutex<()>>,
    pub trends: Trends,
    // Each kind of long request has its own limit, so that no kind can shut out another.
    pub streams: Arc<Semaphore>,
    pub pauses: Arc<Semaphore>,
    pub commands: Arc<Semaphore>,
    pub listings: Arc<Semaphore>,
}

impl Admin {
    pub fn new(replica: Arc<Replica>, metrics: Metrics) -> Self {
        let permits = |count| Arc::new(Semaphore::new(count));
        Self {
            replica,
            metrics,
            scraping: Arc::default(),
            trends: Trends::default(),
            streams: permits(128),
            pauses: permits(32),
            commands: permits(32),
            listings: permits(16),
        }
    }

    pub fn token(&self) -> Option<Secret> {
        self.replica.settings().admin_token()
    }
}
