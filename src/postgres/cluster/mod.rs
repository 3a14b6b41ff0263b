//! A cluster: the servers that may be dialled, which of them is right, and whether any is there.

mod choice;
mod condition;
mod connection;
mod dial;
mod handshake;
mod outage;
mod outlook;
mod pause;
mod search;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use choice::Choice;
pub use condition::Condition;
pub use connection::{Connection, Conversation, say_goodbye};
pub use dial::{DialError, Dialler, Login, Peer};
pub use outlook::Outlook;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::config::{Address, Route, Target};
use crate::health::{EventKind, Health};
use crate::net::until;
use crate::resilience::{Backoff, Breaker};

/// With its jitter, a pause between probes is at most 250 ms.
const PROBING: Backoff =
    Backoff { first: Duration::from_millis(25), max: Duration::from_millis(200), multiplier: 2.0, jitter: 0.25 };

const KNOCKING: Duration = Duration::from_secs(1);

pub struct Cluster {
    pub name: String,
    servers: Vec<Address>,
    target: Target,
    dialler: Mutex<Arc<Dialler>>,
    health: Arc<Health>,
    outlook: watch::Sender<Outlook>,
    /// How many dials are under way.
    attempts: AtomicUsize,
    /// The settings no longer name it, so what becomes of it is no news.
    is_retired: AtomicBool,
    view: Mutex<View>,
    /// During an outage, whoever holds this is the one probe. It counts the probes that failed.
    turn: tokio::sync::Mutex<u32>,
}

#[derive(Default)]
struct View {
    choice: Choice,
    /// Connections opened before this are not to be trusted.
    doubted_before: Option<Instant>,
    /// A connection has been lost since the last dial.
    needs_probe: bool,
    /// When a server last ended a session as it does when it shuts down.
    announced: Option<Instant>,
    shutdown_reported: bool,
    last_failure: String,
    /// The latest login that found no server.
    stranded: Option<Arc<Login>>,
}

impl Cluster {
    pub fn new(servers: Vec<Address>, target: Target, dialler: Arc<Dialler>, health: Arc<Health>) -> Self {
        let names = servers.iter().map(Address::to_string).collect::<Vec<_>>().join(",");
        let name = if target == Target::Any { format!("any of {names}") } else { names };
        let now = Instant::now();
        let breaker = Breaker::Up { since: now };
        health.cluster_changed(&name, breaker, now);
        Self {
            name,
            servers,
            target,
            dialler: Mutex::new(dialler),
            health,
            outlook: watch::Sender::new(breaker.into()),
            attempts: AtomicUsize::new(0),
            is_retired: AtomicBool::new(false),
            view: Mutex::default(),
            turn: 0.into(),
        }
    }

    pub fn serves(&self, route: &Route) -> bool {
        self.servers == route.servers && self.target == route.target
    }

    pub fn dialler(&self) -> Arc<Dialler> {
        self.dialler.lock().clone()
    }

    pub fn dial_with(&self, dialler: Arc<Dialler>) {
        *self.dialler.lock() = dialler;
    }

    pub fn breaker(&self) -> Breaker {
        self.outlook.borrow().breaker
    }

    pub fn outlook(&self) -> Outlook {
        self.outlook.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Outlook> {
        self.outlook.subscribe()
    }

    pub fn retire(&self) {
        // Under the lock that `change_breaker` holds, so that no outage is published afterwards.
        self.outlook.send_modify(|_| {
            self.is_retired.store(true, Ordering::Relaxed);
            self.health.cluster_removed(&self.name, Instant::now());
        });
    }

    pub fn is_retired(&self) -> bool {
        self.is_retired.load(Ordering::Relaxed)
    }

    pub fn raise(&self, kind: EventKind, message: String) {
        if !self.is_retired() {
            self.health.raise(kind, &self.name, message);
        }
    }

    pub fn doubted_before(&self) -> Option<Instant> {
        self.view.lock().doubted_before
    }

    /// Runs `work` for a client that began to wait at `began`, until its deadline.
    pub async fn within<T>(&self, began: Instant, login: &Login, work: impl Future<Output = T>) -> Option<T> {
        let (mut work, mut outlook) = (pin!(work), self.watch());
        let (budget, patience) = (login.route.connect_timeout.get(), login.route.outage_timeout.get());
        loop {
            let deadline = outlook.borrow_and_update().deadline(began, budget, patience);
            tokio::select! {
                outcome = until(deadline, &mut work) => return outcome,
                _ = outlook.changed() => {}
            }
        }
    }

    /// Opens a connection to the right server. During an outage, each attempt waits its turn as the probe.
    pub async fn connect(&self, login: &Arc<Login>) -> Result<Connection, DialError> {
        if self.breaker().is_down() {
            let mut failures = self.turn.lock().await;
            if self.breaker().is_down() {
                // The first probe after an operator's pause does not wait.
                if self.outlook().for_waits().is_some_and(Breaker::is_down) {
                    tokio::time::sleep(PROBING.pause(*failures, &mut fastrand::Rng::new())).await;
                }
                let outcome = self.attempt(login).await;
                *failures = if self.breaker().is_down() { failures.saturating_add(1) } else { 0 };
                return outcome;
            }
        }
        self.attempt(login).await
    }

    /// Probes where no login has ever been accepted. Consumers that depend on the cluster are paused,
    /// so no client may come to try. While some do, it leaves the probing to them.
    pub async fn knock(&self) {
        let stranded = || self.view.lock().stranded.clone();
        let before = stranded();
        tokio::time::sleep(KNOCKING).await;
        let Some((login, _)) = stranded().zip(before).filter(|(latest, before)| Arc::ptr_eq(latest, before)) else {
            return;
        };
        match self.probe(&login).await {
            Some(Ok(connection)) => connection.close().await,
            // A server asks for a password only once it is taking logins.
            Some(Err(DialError::NeedsPassword)) => self.succeeded(),
            _ => {}
        }
    }

    /// Is the probe at once, unless there is one already.
    pub async fn probe(&self, login: &Arc<Login>) -> Option<Result<Connection, DialError>> {
        let _turn = self.turn.try_lock().ok()?;
        Some(self.attempt(login).await)
    }
}
