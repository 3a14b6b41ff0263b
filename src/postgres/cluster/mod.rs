//! A cluster: the servers that may be dialled, which of them is right, and whether any is there.

mod choice;
mod connection;
mod dial;
mod handshake;

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use choice::{Change, Choice};
pub use connection::{Connection, Conversation, say_goodbye};
pub use dial::{DialError, Dialler, Login, Peer};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::signal::Signal;
use super::wire::{Notice, SqlState};
use crate::config::{Address, Target};
use crate::health::{EventKind, Health};
use crate::net::until;
use crate::resilience::{Backoff, Breaker};

/// With its jitter, a pause between probes is at most 250 ms.
const PROBING: Backoff = Backoff {
    first: Duration::from_millis(25),
    max: Duration::from_millis(200),
    multiplier: 2.0,
    jitter: 0.25,
};
/// Once one server of several will do, how long the others may take to prove better.
const STRAGGLERS: Duration = Duration::from_secs(1);
/// How long after a server ends a session its going away counts as the shutdown that it announced.
const ANNOUNCEMENT: Duration = Duration::from_secs(10);

pub struct Cluster {
    pub name: String,
    servers: Vec<Address>,
    target: Target,
    pub dialler: Arc<Dialler>,
    health: Arc<Health>,
    breaker: watch::Sender<Breaker>,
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
}

impl Cluster {
    pub fn new(
        servers: Vec<Address>,
        target: Target,
        dialler: Arc<Dialler>,
        health: Arc<Health>,
    ) -> Self {
        let names = servers
            .iter()
            .map(Address::to_string)
            .collect::<Vec<_>>()
            .join(",");
        let name = if target == Target::Any {
            format!("any of {names}")
        } else {
            names
        };
        let now = Instant::now();
        let breaker = Breaker::Up { since: now };
        health.cluster_changed(&name, breaker, now);
        Self {
            name,
            servers,
            target,
            dialler,
            health,
            breaker: watch::Sender::new(breaker),
            view: Mutex::default(),
            turn: 0.into(),
        }
    }

    pub fn breaker(&self) -> Breaker {
        *self.breaker.borrow()
    }

    pub fn watch(&self) -> watch::Receiver<Breaker> {
        self.breaker.subscribe()
    }

    pub fn raise(&self, kind: EventKind, message: String) {
        self.health.raise(kind, &self.name, message);
    }

    pub fn doubted_before(&self) -> Option<Instant> {
        self.view.lock().doubted_before
    }

    /// Whether a dial would tell something that is not known.
    pub fn needs_probe(&self) -> bool {
        self.view.lock().needs_probe || self.breaker().is_down()
    }

    /// The signal for a client that found no server, with the latest reason.
    pub fn unavailable(&self) -> Signal {
        match &self.view.lock().last_failure {
            why if self.breaker().is_down() => Signal::unavailable().because(why),
            _ => Signal::unavailable(),
        }
    }

    /// Notes that a server hung up on an open connection.
    pub fn hung_up(&self, last_words: Option<&Notice>) {
        let is_shutdown = |notice: &Notice| {
            notice.code() == SqlState::ADMIN_SHUTDOWN && !notice.says("unexpected")
        };
        let mut view = self.view.lock();
        view.needs_probe |= last_words.is_none_or(|notice| notice.code().is_class(b"57"));
        if last_words.is_some_and(is_shutdown) {
            view.announced = Some(Instant::now());
        }
    }

    /// Notes that an open connection went silent. Others over the same path would too, one client at a time.
    pub fn went_silent(&self) {
        let mut view = self.view.lock();
        (view.needs_probe, view.doubted_before) = (true, Some(Instant::now()));
    }

    /// Runs `work` for a client that began to wait at `began`, until its deadline.
    pub async fn within<T>(
        &self,
        began: Instant,
        login: &Login,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let (mut work, mut breaker) = (pin!(work), self.watch());
        let (budget, patience) = (
            login.route.connect_timeout.get(),
            login.route.outage_timeout.get(),
        );
        loop {
            let deadline = breaker
                .borrow_and_update()
                .deadline(began, budget, patience);
            tokio::select! {
                outcome = until(deadline, &mut work) => return outcome,
                _ = breaker.changed() => {}
            }
        }
    }

    /// Opens a connection to the right server. During an outage, each attempt waits its turn as the probe.
    pub async fn connect(&self, login: &Arc<Login>) -> Result<Connection, DialError> {
        if self.breaker().is_down() {
            let mut failures = self.turn.lock().await;
            if self.breaker().is_down() {
                let pause = PROBING.pause(*failures, &mut fastrand::Rng::new());
                tokio::time::sleep(pause).await;
                let outcome = self.attempt(login).await;
                *failures = if self.breaker().is_down() {
                    failures.saturating_add(1)
                } else {
                    0
                };
                return outcome;
            }
        }
        self.attempt(login).await
    }

    /// Is the probe at once, unless there is one already.
    pub async fn probe(&self, login: &Arc<Login>) -> Option<Result<Connection, DialError>> {
        let _turn = self.turn.try_lock().ok()?;
        Some(self.attempt(login).await)
    }

    async fn attempt(&self, login: &Arc<Login>) -> Result<Connection, DialError> {
        let began = Instant::now();
        let outcome = self.find(login, began).await;
        if outcome.is_ok() {
            // A server that is shutting down takes no connection, so only a session was ended.
            self.view.lock().announced.take_if(|at| *at <= began);
        }
        outcome
    }

    async fn find(&self, login: &Arc<Login>, began: Instant) -> Result<Connection, DialError> {
        let current = {
            let mut view = self.view.lock();
            view.needs_probe = false;
            view.choice
                .current()
                .filter(|_| self.servers.len() > 1 && !self.breaker().is_down())
        };
        // riprap stays with the server that it has, unless that has restarted.
        if let Some(index) = current {
            match self.dial(index, login).await {
                Ok(connection)
                    if self.target == Target::Any
                        || self.view.lock().choice.is_current(&connection.identity) =>
                {
                    return Ok(connection);
                }
                Ok(connection) => connection.dismiss(),
                Err(DialError::Unreachable { .. }) => {}
                Err(refusal) => return Err(refusal),
            }
        }
        let (mut found, errors) = self.search(login).await;
        let chosen = self.choose(&mut found, began);
        found.into_iter().for_each(Connection::dismiss);
        match chosen {
            Ok(connection) => {
                self.succeeded();
                Ok(connection)
            }
            Err(outdated) => Err(self.failed(errors, outdated, began)),
        }
    }

    fn dial(
        &self,
        index: usize,
        login: &Arc<Login>,
    ) -> impl Future<Output = Result<Connection, DialError>> + use<> {
        let (dialler, server, login) = (
            self.dialler.clone(),
            self.servers[index].clone(),
            login.clone(),
        );
        let needs = dial::Needs {
            index,
            primary: self.target == Target::Primary,
            timeline: self.servers.len() > 1,
        };
        async move { dialler.dial(&server, &login, needs).await }
    }

    /// Dials all servers at once.
    async fn search(&self, login: &Arc<Login>) -> (Vec<Connection>, Vec<DialError>) {
        let mut dials: JoinSet<_> = (0..self.servers.len())
            .map(|index| self.dial(index, login))
            .collect();
        let (mut found, mut errors, mut deadline) = (Vec::new(), Vec::new(), None);
        while let Some(Some(Ok(outcome))) = until(deadline, dials.join_next()).await {
            match outcome {
                Ok(connection) => {
                    let patience = if self.view.lock().choice.is_promoted(&connection.identity) {
                        Duration::ZERO
                    } else {
                        STRAGGLERS
                    };
                    deadline = deadline
                        .into_iter()
                        .chain([Instant::now() + patience])
                        .min();
                    found.push(connection);
                }
                Err(error) => errors.push(error),
            }
        }
        (found, errors)
    }

    /// Takes the best of `found`, or says what is wrong with those that there are.
    fn choose(
        &self,
        found: &mut Vec<Connection>,
        began: Instant,
    ) -> Result<Connection, Option<String>> {
        let mut view = self.view.lock();
        let Some(best) = view
            .choice
            .best(found.iter().map(|connection| &connection.identity))
        else {
            let outdated = found.first().map(|connection| connection.peer.address);
            return Err(outdated.map(|address| {
                format!("{address}: it is writable, but another server was promoted in its place")
            }));
        };
        let connection = found.swap_remove(best);
        let change = view.choice.adopt(&connection.identity);
        if self.target == Target::Primary && change != Change::None {
            view.doubted_before = Some(began);
            self.report_shutdown(&mut view, false);
        }
        if let Change::Moved { from } = change
            && (self.target == Target::Primary
                || self.breaker().is_down()
                || self.servers.len() > 1)
        {
            self.raise(
                EventKind::Failover,
                format!("now using {} in place of {from}", connection.peer.address),
            );
        }
        Ok(connection)
    }

    fn succeeded(&self) {
        let now = Instant::now();
        let mut outage = None;
        self.breaker.send_if_modified(|breaker| {
            outage = breaker.succeeded(now);
            outage.is_some()
        });
        self.view.lock().shutdown_reported = false;
        if let Some(outage) = outage {
            self.health.cluster_changed(&self.name, self.breaker(), now);
            self.raise(
                EventKind::ConnectionRestored,
                format!("reachable again after {:.1} s", outage.as_secs_f64()),
            );
        }
    }

    /// Decides what it means that no server would do.
    fn failed(
        &self,
        errors: Vec<DialError>,
        outdated: Option<String>,
        began: Instant,
    ) -> DialError {
        let (mut reasons, mut refusal, mut is_shutting_down) =
            (Vec::from_iter(outdated), None, false);
        for error in errors {
            match error {
                DialError::Unreachable { why, shutting_down } => {
                    reasons.push(why);
                    is_shutting_down |= shutting_down;
                }
                other => refusal = Some(other),
            }
        }
        if let Some(refusal) = refusal {
            // A refusal is no outage. It ends one only if the right server is sure to be among those that answered.
            if reasons.is_empty() && matches!(refusal, DialError::Refused(_)) {
                self.succeeded();
            }
            return refusal;
        }
        let why = reasons.join("; ");
        let mut view = self.view.lock();
        view.last_failure.clone_from(&why);
        self.report_shutdown(&mut view, is_shutting_down);
        if self
            .breaker
            .send_if_modified(|breaker| breaker.failed(began))
        {
            self.health
                .cluster_changed(&self.name, self.breaker(), began);
            self.raise(EventKind::ConnectionFailed, why.clone());
        }
        DialError::Unreachable {
            why,
            shutting_down: is_shutting_down,
        }
    }

    /// An administrator who ends one session uses the same words as a shutdown, so those count
    /// only once the server has gone or restarted.
    fn report_shutdown(&self, view: &mut View, is_shutting_down: bool) {
        let was_announced = view
            .announced
            .take()
            .is_some_and(|at| at.elapsed() < ANNOUNCEMENT);
        if (is_shutting_down || was_announced)
            && !std::mem::replace(&mut view.shutdown_reported, true)
        {
            // A smart shutdown waits for riprap's connections to close.
            view.doubted_before = view.doubted_before.max(is_shutting_down.then(Instant::now));
            self.raise(
                EventKind::Maintenance,
                "the server announced a shutdown".into(),
            );
        }
    }
}
