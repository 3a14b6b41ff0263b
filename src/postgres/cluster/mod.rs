//! Connects to the right server among those of a cluster, and probes the cluster during an outage.

mod availability;
mod choice;
mod connection;
mod dial;
mod handshake;
mod monitor;
mod profile;
mod queries;
mod sockets;

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use availability::Availability;
use choice::{Change, Choice};
pub use connection::{Connection, DialError, Exchange, Peer, terminate};
pub use dial::Dialler;
use futures_util::TryFutureExt;
pub use handshake::Login;
use handshake::Needs;
use monitor::Monitor;
use parking_lot::Mutex;
pub use profile::{Depth, Fingerprint, Profile};
pub use queries::Queries;
use serde::Serialize;
pub use sockets::SocketHandle;
use sockets::Sockets;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::config::{Address, Route, Target};
use crate::health::{BreakerState, EventKind, Health, Timestamp};
use crate::net::until;
use crate::resilience::{Backoff, Breaker};

/// With jitter, probes are at most 250 ms apart.
const PROBING: Backoff =
    Backoff { first: Duration::from_millis(25), max: Duration::from_millis(200), multiplier: 2.0, jitter: 0.25 };
/// How long no client must have tried before a failed login is used as a probe.
const QUIET_BEFORE_PROBE: Duration = Duration::from_secs(1);
/// Once a usable server has answered, how long to wait for a better one.
const WAIT_FOR_BETTER: Duration = Duration::from_secs(1);
/// How often the other servers are asked whether one of them has been promoted.
const PROMOTION_CHECK: Duration = Duration::from_secs(2);

pub struct Cluster {
    pub monitor: Monitor,
    servers: Vec<Address>,
    target: Target,
    dialler: Mutex<Arc<Dialler>>,
    choice: Mutex<Choice>,
    sockets: Mutex<Sockets>,
    /// When the servers were last compared.
    compared: Mutex<Option<Instant>>,
    /// The latest login, if it found no server.
    failed_login: Mutex<Option<Arc<Login>>>,
    /// Allows one dial at a time during an outage, and counts those that failed.
    probing: tokio::sync::Mutex<u32>,
}

/// A cluster as `/status` shows it.
#[derive(Serialize)]
pub struct ClusterState {
    name: String,
    servers: Vec<String>,
    target: &'static str,
    /// The server that was last chosen. None until a client has logged in.
    current: Option<SocketAddr>,
    breaker: BreakerState,
    since: Timestamp,
    opens_at: Option<Timestamp>,
    last_error: Option<String>,
}

impl Cluster {
    pub fn new(route: &Route, dialler: Arc<Dialler>, health: Arc<Health>) -> Self {
        let (servers, target) = (route.servers.clone(), route.target);
        let names = servers.iter().map(Address::to_string).collect::<Vec<_>>().join(",");
        let name = if target == Target::Any { format!("any of {names}") } else { names };
        let (monitor, dialler) = (Monitor::new(name, health, Instant::now()), Mutex::new(dialler));
        let (choice, sockets, compared, failed_login, probing) = Default::default();
        Self { monitor, servers, target, dialler, choice, sockets, compared, failed_login, probing }
    }

    pub fn serves(&self, route: &Route) -> bool {
        self.servers == route.servers && self.target == route.target
    }

    /// When the server in use started.
    pub fn server_start(&self) -> Option<Box<[u8]>> {
        self.choice.lock().identity()?.started.clone()
    }

    pub fn dialler(&self) -> Arc<Dialler> {
        self.dialler.lock().clone()
    }

    pub fn set_dialler(&self, dialler: Arc<Dialler>) {
        *self.dialler.lock() = dialler;
    }

    pub fn state(&self, outage_timeout: Option<Duration>, now: Instant) -> ClusterState {
        let availability = self.monitor.availability();
        let opens_at = availability.opens_at(outage_timeout);
        let (breaker, since) = match availability.breaker {
            Breaker::Up { since } => (BreakerState::Closed, since),
            Breaker::Down { since } if opens_at.is_some_and(|at| at <= now) => (BreakerState::Open, since),
            Breaker::Down { since } => (BreakerState::Holding, since),
        };
        ClusterState {
            name: self.monitor.name.clone(),
            servers: self.servers.iter().map(Address::to_string).collect(),
            target: if self.target == Target::Any { "any" } else { "primary" },
            current: self.choice.lock().address(),
            breaker,
            since: Timestamp(since),
            opens_at: opens_at.map(Timestamp),
            last_error: self.monitor.last_error(),
        }
    }

    /// Runs `work` until the deadline of a client that began to wait at `began`.
    pub async fn within<T>(&self, began: Instant, route: &Route, work: impl Future<Output = T>) -> Option<T> {
        let (mut work, mut watch) = (pin!(work), self.monitor.watch());
        loop {
            let deadline =
                watch.borrow_and_update().deadline(began, route.connect_timeout.get(), route.outage_timeout.get());
            tokio::select! {
                outcome = until(deadline, &mut work) => return outcome,
                _ = watch.changed() => {}
            }
        }
    }

    /// Opens a connection to the right server. During an outage, attempts take turns and back off.
    pub async fn connect(&self, login: &Arc<Login>) -> Result<Connection, DialError> {
        if self.monitor.is_down() {
            let mut failures = self.probing.lock().await;
            if self.monitor.is_down() {
                // The first probe after an operator's pause does not wait.
                if self.monitor.availability().effective_breaker().is_some_and(Breaker::is_down) {
                    sleep(PROBING.pause(*failures, &mut fastrand::Rng::new())).await;
                }
                let outcome = self.attempt(login).await;
                *failures = if self.monitor.is_down() { failures.saturating_add(1) } else { 0 };
                return outcome;
            }
        }
        self.attempt(login).await
    }

    /// Dials during a pause, for something that an open transaction waits for. The pause is still waiting for that
    /// transaction.
    pub async fn connect_despite_pause(&self, login: &Arc<Login>) -> Result<Connection, DialError> {
        self.find(login, Instant::now()).await
    }

    /// Dials at once, unless another probe is under way.
    pub async fn probe(&self, login: &Arc<Login>) -> Option<Result<Connection, DialError>> {
        let _probing = self.probing.try_lock().ok()?;
        Some(self.attempt(login).await)
    }

    /// Probes a cluster that has never accepted a login, unless clients are still trying. They may stop trying,
    /// because consumers that depend on the cluster are paused.
    pub async fn probe_with_failed_login(&self) {
        let latest = || self.failed_login.lock().clone();
        let before = latest();
        sleep(QUIET_BEFORE_PROBE).await;
        let Some((login, _)) = latest().zip(before).filter(|(latest, before)| Arc::ptr_eq(latest, before)) else {
            return;
        };
        match self.probe(&login).await {
            Some(Ok(connection)) => connection.close().await,
            // A server asks for a password only once it is taking logins.
            Some(Err(DialError::NeedsPassword)) => self.monitor.succeeded(),
            _ => {}
        }
    }

    pub fn may_have_missed_promotion(&self, now: Instant) -> bool {
        self.target == Target::Primary
            && self.servers.len() > 1
            && !(self.monitor.availability().is_unavailable() || self.monitor.is_retired())
            && self.compared.lock().is_none_or(|at| at + PROMOTION_CHECK <= now)
    }

    /// Moves to another server if that has been promoted, although the one in use may still answer.
    pub async fn look_for_promotion(&self, login: &Arc<Login>) {
        let (began, current) = (Instant::now(), self.choice.lock().current());
        let (found, _) = self.dial_all(login, current).await;
        let (mut promoted, others): (Vec<_>, Vec<_>) =
            found.into_iter().partition(|connection| self.choice.lock().is_promoted(&connection.identity));
        self.take_best(&mut promoted, began)
            .into_iter()
            .chain(promoted)
            .chain(others)
            .for_each(Connection::spawn_close);
    }

    async fn attempt(&self, login: &Arc<Login>) -> Result<Connection, DialError> {
        let _dialling = self.monitor.begin_dial().await;
        let began = Instant::now();
        let outcome = self.find(login, began).await;
        self.monitor.end_dial(began, outcome.is_ok());
        *self.failed_login.lock() = matches!(outcome, Err(DialError::Unreachable { .. })).then(|| login.clone());
        outcome
    }

    async fn find(&self, login: &Arc<Login>, began: Instant) -> Result<Connection, DialError> {
        let connection = self.choose(login, began).await?;
        let (choice, mut sockets) = (self.choice.lock(), self.sockets.lock());
        sockets.add(&connection.handle);
        // Another dial may have found a new primary meanwhile.
        choice.identity().filter(|_| self.target == Target::Primary).inspect(|primary| sockets.end_all_but(primary));
        Ok(connection)
    }

    async fn choose(&self, login: &Arc<Login>, began: Instant) -> Result<Connection, DialError> {
        // Stay with the current server, unless it has restarted, or nothing has watched the others.
        let is_watched = self.compared.lock().is_some_and(|at| began < at + PROMOTION_CHECK * 4);
        let current = self.choice.lock().current().filter(|_| is_watched || self.target == Target::Any);
        if let Some(index) = current.filter(|_| self.servers.len() > 1 && !self.monitor.is_down()) {
            match self.dial(index, login).await {
                Ok(it) if self.target == Target::Any || self.choice.lock().is_current(&it.identity) => return Ok(it),
                Ok(connection) => connection.spawn_close(),
                Err(DialError::Unreachable { .. }) => {}
                Err(refusal) => return Err(refusal),
            }
        }
        let (mut found, errors) = self.dial_all(login, None).await;
        let outcome = match self.take_best(&mut found, began) {
            Some(connection) => {
                self.monitor.succeeded();
                Ok(connection)
            }
            None => Err(self.failed(errors, found.first().map(|demoted| demoted.peer.address), began)),
        };
        found.into_iter().for_each(Connection::spawn_close);
        outcome
    }

    fn dial(&self, index: usize, login: &Arc<Login>) -> impl Future<Output = Result<Connection, DialError>> + use<> {
        let (dialler, server, login) = (self.dialler(), self.servers[index].clone(), login.clone());
        let needs = Needs { index, primary: self.target == Target::Primary, timeline: self.servers.len() > 1 };
        async move { dialler.dial(&server, &login, needs).await }
    }

    /// Each error comes with its server's index.
    async fn dial_all(&self, login: &Arc<Login>, except: Option<usize>) -> (Vec<Connection>, Vec<(usize, DialError)>) {
        *self.compared.lock() = Some(Instant::now());
        let dial = |index| self.dial(index, login).map_err(move |error| (index, error));
        let mut dials: JoinSet<_> = (0..self.servers.len()).filter(|&index| Some(index) != except).map(dial).collect();
        let (mut found, mut errors, mut deadline) = (Vec::new(), Vec::new(), None);
        while let Some(Some(Ok(outcome))) = until(deadline, dials.join_next()).await {
            match outcome {
                Ok(connection) => {
                    let is_promoted = self.choice.lock().is_promoted(&connection.identity);
                    let wait = if is_promoted { Duration::ZERO } else { WAIT_FOR_BETTER };
                    deadline = deadline.into_iter().chain([Instant::now() + wait]).min();
                    found.push(connection);
                }
                Err(error) => errors.push(error),
            }
        }
        (found, errors)
    }

    fn take_best(&self, found: &mut Vec<Connection>, began: Instant) -> Option<Connection> {
        let mut choice = self.choice.lock();
        let best = found.swap_remove(choice.best(found.iter().map(|connection| &connection.identity))?);
        let change = choice.adopt(&best.identity);
        if self.target == Target::Primary && change != Change::None {
            self.monitor.primary_changed(began);
            self.sockets.lock().end_all_but(&best.identity);
        }
        if let Change::Moved { from } = change
            && (self.target == Target::Primary || self.monitor.is_down() || self.servers.len() > 1)
        {
            self.monitor.raise(EventKind::Failover, format!("now using {} in place of {from}", best.peer.address));
        }
        Some(best)
    }

    /// Decides whether finding no usable server is an outage, or a refusal of this login.
    fn failed(&self, mut errors: Vec<(usize, DialError)>, demoted: Option<SocketAddr>, began: Instant) -> DialError {
        let current = self.choice.lock().current();
        errors.sort_by_key(|(index, _)| (current != Some(*index), *index));
        // A server refuses a login before it says whether it is a standby. So while the current server is down,
        // another server's refusal is not final.
        let current_is_down =
            matches!(errors.first(), Some((index, DialError::Unreachable { .. })) if current == Some(*index));
        let demoted = demoted.map(|at| format!("{at}: it is writable, but another server was promoted in its place"));
        let (mut reasons, mut refusal, mut is_shutting_down) = (Vec::from_iter(demoted), None, false);
        for (index, error) in errors {
            match error {
                DialError::NeedsPassword => return error,
                DialError::Refused(error) if current_is_down => {
                    reasons.push(format!("{}: {error}", self.servers[index]))
                }
                DialError::Refused(_) => refusal = refusal.or(Some(error)),
                DialError::Unreachable { why, shutting_down } => {
                    reasons.push(why);
                    is_shutting_down |= shutting_down;
                }
            }
        }
        if let Some(refusal) = refusal {
            // A refusal ends an outage only if every server answered, so that the right one is among them.
            if reasons.is_empty() {
                self.monitor.succeeded();
            }
            return refusal;
        }
        let why = reasons.join("; ");
        self.monitor.failed(&why, is_shutting_down, began);
        DialError::Unreachable { why, shutting_down: is_shutting_down }
    }
}
