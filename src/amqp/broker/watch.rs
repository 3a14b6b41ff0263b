//! Whether the gateway's brokers can be reached, and the events that tell of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::{Gauge, gauge};
use parking_lot::Mutex;

use super::{Conversation, Dialler, Error};
use crate::config::Address;
use crate::health::{EventKind, Health};
use crate::resilience::Breaker;

const SUBJECT: &str = "amqp";
/// Every connection is told of a shutdown. Within this long, they all mean the same one.
const ANNOUNCEMENT: Duration = Duration::from_secs(10);

pub struct Watch {
    view: Mutex<View>,
    health: Arc<Health>,
    up: Gauge,
    resuming: Gauge,
}

#[derive(Clone)]
pub struct View {
    pub breaker: Breaker,
    /// The server that answered last.
    pub current: Option<Address>,
    pub last_error: Option<String>,
    /// How many clients have lost their broker, and are not yet restored.
    pub resuming: usize,
    announced: Option<Instant>,
}

/// Counts a client as resuming for as long as it lives.
pub struct Absence(Arc<Watch>);

impl Watch {
    pub fn new(health: Arc<Health>) -> Arc<Self> {
        let breaker = Breaker::Up { since: Instant::now() };
        let view = View { breaker, current: None, last_error: None, resuming: 0, announced: None };
        let (up, resuming) = (gauge!("riprap_amqp_up"), gauge!("riprap_amqp_resuming_clients"));
        up.set(1);
        Arc::new(Self { view: view.into(), health, up, resuming })
    }

    pub fn view(&self) -> View {
        self.view.lock().clone()
    }

    /// Dials, and takes note of how that went.
    pub async fn dial(&self, dialler: &Dialler) -> Result<Conversation, Error> {
        let began = Instant::now();
        let (server, talk) = dialler.dial().await.inspect_err(|error| self.failed(error.to_string(), began))?;
        self.reached(server);
        Ok(talk)
    }

    fn failed(&self, why: String, began: Instant) {
        let mut view = self.view.lock();
        view.last_error = Some(why.clone());
        if view.breaker.failed(began) {
            self.up.set(0);
            self.health.raise(EventKind::ConnectionFailed, SUBJECT, why);
        }
    }

    fn reached(&self, server: Address) {
        let mut view = self.view.lock();
        if let Some(outage) = view.breaker.succeeded(Instant::now()) {
            view.announced = None;
            self.up.set(1);
            let message = format!("reachable again after {:.1} s", outage.as_secs_f64());
            self.health.raise(EventKind::ConnectionRestored, SUBJECT, message);
        }
        if let Some(before) = view.current.replace(server.clone()).filter(|before| *before != server) {
            self.health.raise(EventKind::Failover, SUBJECT, format!("now using {server} in place of {before}"));
        }
    }

    pub fn announced_shutdown(&self, now: Instant) {
        let before = self.view.lock().announced.replace(now);
        if before.is_none_or(|before| now.saturating_duration_since(before) > ANNOUNCEMENT) {
            self.health.raise(EventKind::Maintenance, SUBJECT, "the broker announced a shutdown".into());
        }
    }

    /// riprap has closed a client's connection, since it could not hide an outage.
    pub fn abandoned(&self, why: &str) {
        self.health.raise(EventKind::Error, SUBJECT, format!("closed a client's connection: {why}"));
    }

    pub fn absence(self: &Arc<Self>) -> Absence {
        self.view.lock().resuming += 1;
        self.resuming.increment(1);
        Absence(self.clone())
    }
}

impl Drop for Absence {
    fn drop(&mut self) {
        self.0.view.lock().resuming -= 1;
        self.0.resuming.decrement(1);
    }
}
