//! Tracks whether a broker is reachable, and raises events when that changes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::{Gauge, gauge};
use parking_lot::Mutex;
use tokio_util::task::task_tracker::{TaskTracker, TaskTrackerToken};

use super::{Dialler, Error, FrameStream};
use crate::amqp::metrics::GaugeGuard;
use crate::config::Address;
use crate::health::{EventKind, Health, Proof, Reachability};
use crate::resilience::Breaker;

const SUBJECT: &str = "amqp";
/// Every connection gets a shutdown notice. Those within this time raise one event.
const SHUTDOWN_WINDOW: Duration = Duration::from_secs(10);

pub struct Monitor {
    state: Mutex<Availability>,
    health: Arc<Health>,
    reachability: Arc<Reachability>,
    /// The clients that are being reconnected.
    resuming: TaskTracker,
    resuming_gauge: Gauge,
}

#[derive(Clone)]
pub struct Availability {
    pub breaker: Breaker,
    /// The server that answered last.
    pub current: Option<Address>,
    announced: Option<Instant>,
}

/// Counts a client as resuming until dropped.
pub type ResumeGuard = (TaskTrackerToken, GaugeGuard);

impl Monitor {
    pub fn new(health: Arc<Health>) -> Self {
        let breaker = Breaker::Up { since: Instant::now() };
        let state = Availability { breaker, current: None, announced: None };
        let reachability = Reachability::new(SUBJECT, Proof::Check, gauge!("riprap_amqp_up"), health.clone());
        let resuming_gauge = gauge!("riprap_amqp_resuming_clients");
        Self { state: state.into(), health, reachability, resuming: TaskTracker::new(), resuming_gauge }
    }

    pub fn state(&self) -> Availability {
        self.state.lock().clone()
    }

    pub fn reachability(&self) -> &Reachability {
        &self.reachability
    }

    /// Dials, and records the result.
    pub async fn dial(&self, dialler: &Dialler) -> Result<FrameStream, Error> {
        let began = Instant::now();
        let (server, stream) = dialler.dial().await.inspect_err(|error| self.failed(error.to_string(), began))?;
        self.connected(server);
        Ok(stream)
    }

    fn failed(&self, why: String, began: Instant) {
        let mut state = self.state.lock();
        if state.breaker.failed(began) || state.breaker.is_down() {
            self.reachability.failed(&why, began);
        }
    }

    fn connected(&self, server: Address) {
        let mut state = self.state.lock();
        if state.breaker.succeeded(Instant::now()).is_some() {
            state.announced = None;
        }
        self.reachability.connected(Instant::now());
        if let Some(before) = state.current.replace(server.clone()).filter(|before| *before != server) {
            self.health.raise(EventKind::Failover, SUBJECT, format!("now using {server} in place of {before}"));
        }
    }

    pub fn announced_shutdown(&self, now: Instant) {
        let before = self.state.lock().announced.replace(now);
        if before.is_none_or(|before| now.saturating_duration_since(before) > SHUTDOWN_WINDOW) {
            self.health.raise(EventKind::Maintenance, SUBJECT, "the broker announced a shutdown".into());
        }
    }

    /// Reports that a client was closed because an outage could not be hidden.
    pub fn gave_up(&self, why: &str) {
        self.health.raise(EventKind::Error, SUBJECT, format!("closed a client's connection: {why}"));
    }

    pub fn count_resuming(&self) -> ResumeGuard {
        (self.resuming.token(), GaugeGuard::new(&self.resuming_gauge))
    }

    pub fn resuming(&self) -> usize {
        self.resuming.len()
    }
}
