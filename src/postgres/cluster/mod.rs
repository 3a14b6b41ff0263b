//! Connects to the right server among those of a cluster, and probes the cluster during an outage.

mod activity;
mod authentication;
mod availability;
mod balancer;
mod checks;
mod choice;
mod connection;
mod dial;
mod finder;
mod handshake;
mod history;
mod local_trust;
mod logins;
mod monitor;
mod pauses;
mod ping;
mod position;
mod profile;
mod queries;
mod search;
mod sockets;
mod spread;
#[cfg(test)]
mod tests;
mod timeline;
mod topology;
mod wal_history;

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use activity::{Activity, BackendSignal, Process};
pub use availability::Availability;
use balancer::Balancer;
pub use balancer::Wanted;
pub use checks::CheckEnd;
use choice::Choice;
pub use choice::Identity;
pub use connection::{Connection, DialError, Exchange};
use dial::step_timeout;
pub use dial::{Dialler, Peer};
use finder::Finder;
pub use handshake::Login;
pub use history::Histories;
pub use local_trust::LocalTrust;
use monitor::Monitor;
use parking_lot::Mutex;
pub use profile::{Depth, Fingerprint, Profile};
pub use queries::Queries;
use serde::Serialize;
pub use sockets::SocketHandle;
use tokio::time::sleep;
use topology::StandbyStatus;

use crate::config::{Address, Route, Target, Timeout};
use crate::health::{Health, ServerStatus, Unreachable};
use crate::net::{ServerAddress, holding, until, within};
use crate::resilience::{Backoff, Breaker};

/// With jitter, probes are at most 250 ms apart.
const PROBING: Backoff =
    Backoff { first: Duration::from_millis(25), max: Duration::from_millis(200), multiplier: 2.0, jitter: 0.25 };
/// How long no client must have tried before a failed login is used as a probe.
const QUIET_BEFORE_PROBE: Duration = Duration::from_secs(1);

pub struct Cluster {
    pub monitor: Arc<Monitor>,
    finder: Finder,
    /// For a route to standbys. It chooses the servers instead of the finder.
    balancer: Option<Balancer>,
    servers: Vec<Address>,
    target: Target,
    max_lag: Option<Duration>,
    /// The latest login, if it found no server.
    failed_login: Mutex<Option<Arc<Login>>>,
    /// Allows one dial at a time during an outage. It holds when the outage began, and how many dials it has had.
    probing: tokio::sync::Mutex<Option<(Instant, u32)>>,
}

/// A cluster as `/status` shows it.
#[derive(Serialize)]
pub struct ClusterState {
    name: String,
    servers: Vec<String>,
    target: &'static str,
    /// The server that was last chosen, or the first of several. None until a client has logged in.
    current: Option<ServerAddress>,
    standbys: Vec<StandbyStatus>,
    #[serde(flatten)]
    status: ServerStatus,
}

impl Cluster {
    pub fn new(route: &Route, dialler: Arc<Dialler>, health: Arc<Health>, histories: &Histories) -> Self {
        let (servers, target) = (route.servers.clone(), route.target);
        let names = servers.iter().map(Address::to_string).collect::<Vec<_>>().join(",");
        let max_lag = route.lag_limit();
        let within = max_lag.map(|limit| format!(" within {}", Timeout::from(limit))).unwrap_or_default();
        let name = match target {
            Target::Primary => names,
            Target::Any => format!("any of {names}"),
            Target::Standby => format!("standbys of {names}{within}"),
            Target::PreferStandby => format!("preferably standbys of {names}{within}"),
        };
        let monitor = Arc::new(Monitor::new(name, health, Instant::now()));
        let of_primary = || Choice::of_primary(&servers, histories.clone());
        let choice = if target == Target::Primary { of_primary() } else { Choice::default() };
        let (finder, (failed_login, probing)) =
            (Finder::new(route, choice, dialler, monitor.clone()), Default::default());
        let balancer = Balancer::new(route, of_primary(), monitor.clone(), Instant::now());
        Self { monitor, finder, balancer, servers, target, max_lag, failed_login, probing }
    }

    pub fn serves(&self, route: &Route) -> bool {
        self.servers == route.servers && self.target == route.target && self.max_lag == route.lag_limit()
    }

    /// Whether this is a server in use, with no restart since.
    pub fn is_in_use(&self, server: &Identity) -> bool {
        self.balancer.as_ref().map_or_else(|| self.finder.is_in_use(server), |balancer| balancer.is_present(server))
    }

    /// Begins the checks that are due. For each it gives the server's index, and whether that is the server in use.
    /// The server in use is checked only if the clients' `last_use` came after its check became due.
    pub fn begin_checks(&self, last_use: Option<Instant>, now: Instant) -> Vec<(usize, bool)> {
        match &self.balancer {
            Some(balancer) => Vec::from_iter(balancer.begin_check(now).then_some((0, false))),
            None => self.finder.begin_checks(last_use, now),
        }
    }

    /// Runs a check that has begun.
    pub async fn check(&self, index: usize, login: Option<&Arc<Login>>) -> CheckEnd {
        match &self.balancer {
            Some(balancer) => balancer.check(&self.finder, login).await,
            None => self.finder.check(index, login).await,
        }
    }

    pub fn awaits_check(&self, now: Instant) -> bool {
        self.finder.awaits_check(now)
    }

    /// Retires the connections that no longer suit the route, and gives the number of servers to spread over.
    pub fn review(&self, now: Instant) -> usize {
        self.balancer.as_ref().map_or(1, |balancer| balancer.review(now))
    }

    /// Notes that `server` has ended a backend, for an administrator or because it is shutting down.
    pub fn note_termination(&self, server: &Identity) {
        self.balancer.iter().for_each(|balancer| balancer.note_termination(server, Instant::now()));
    }

    /// When the server in use started.
    pub fn server_start(&self) -> Option<Box<[u8]>> {
        self.finder.server_start()
    }

    pub fn dialler(&self) -> Arc<Dialler> {
        self.finder.dialler()
    }

    pub fn set_dialler(&self, dialler: Arc<Dialler>) {
        self.finder.set_dialler(dialler);
    }

    pub fn state(&self, outage_timeout: Option<Duration>, now: Instant) -> ClusterState {
        let availability = self.monitor.availability();
        let opens_at = availability.opens_at(outage_timeout);
        let (current, standbys) =
            self.balancer.as_ref().map_or((self.finder.address(), Vec::new()), |it| it.status(now));
        ClusterState {
            name: self.monitor.name.clone(),
            servers: self.servers.iter().map(Address::to_string).collect(),
            target: match self.target {
                Target::Primary => "primary",
                Target::Any => "any",
                Target::Standby => "standby",
                Target::PreferStandby => "prefer-standby",
            },
            current,
            standbys,
            status: self.monitor.reachability.status(availability.breaker, opens_at, now),
        }
    }

    /// Checks the cluster without a login. While it `is_in_use`, the server in use must answer, and otherwise any.
    pub async fn ping(&self, is_in_use: bool) -> Result<(), Unreachable> {
        if let Some(current) = self.finder.address() {
            let outcome = Unreachable::unless_any([(current.to_string(), ping::ping(current))]).await;
            if outcome.is_ok() || is_in_use {
                return outcome;
            }
        }
        Unreachable::unless_any(self.servers.iter().map(|it| (it.to_string(), ping::ping_server(it.clone())))).await?;
        // Only a login shows whether the server that answered has taken over.
        if self.finder.address().is_some() {
            self.monitor.want_probe();
        }
        Ok(())
    }

    /// Runs `work` until the deadline of a client of `database` that began to wait at `began`.
    pub async fn within<T>(
        &self,
        began: Instant,
        database: &[u8],
        route: &Route,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let (mut work, mut watch) = (pin!(work), self.monitor.watch());
        loop {
            let availability = watch.borrow_and_update().of(database);
            let deadline = availability.deadline(began, route.connect_timeout.get(), route.outage_timeout.get());
            tokio::select! {
                outcome = until(deadline, &mut work) => return outcome,
                _ = watch.changed() => {}
            }
        }
    }

    /// Opens a connection to the right server. During an outage, attempts take turns and back off.
    pub async fn connect(&self, login: &Arc<Login>) -> Result<Connection, DialError> {
        self.connect_within(login, Wanted::Any, attempt_timeout(login)).await
    }

    /// As [`Self::connect`], but a route to standbys gets their primary.
    pub async fn connect_to_primary(&self, login: &Arc<Login>) -> Result<Connection, DialError> {
        self.connect_within(login, Wanted::Primary, attempt_timeout(login)).await
    }

    /// As [`Self::connect`], for the pool with this id. A login that hangs on a server that is well is waited for without end.
    pub async fn connect_patiently(&self, login: &Arc<Login>, pool: u64) -> Result<Connection, DialError> {
        self.connect_within(login, Wanted::ForPool(pool), None).await
    }

    async fn connect_within(
        &self,
        login: &Arc<Login>,
        wanted: Wanted<'_>,
        limit: Option<Duration>,
    ) -> Result<Connection, DialError> {
        let (mut watch, database) = (self.monitor.watch(), &*login.startup.database);
        loop {
            // A paused database must not take the turn from the others.
            let _ = watch.wait_for(|availability| !availability.is_paused_for(database)).await;
            let turn = tokio::select! {
                biased;
                _ = watch.wait_for(|availability| !availability.breaker.is_down()) => None,
                turn = self.probing.lock() => Some(turn),
            };
            let Some(mut turn) = turn else { return self.attempt(login, wanted, limit).await };
            // The first probe after an operator's pause does not wait.
            if let Some(Breaker::Down { since }) = self.monitor.availability().of(database).effective_breaker() {
                let failures = turn.filter(|(outage, _)| *outage == since).map_or(0, |(_, failures)| failures);
                *turn = Some((since, failures.saturating_add(1)));
                sleep(PROBING.pause(failures, &mut fastrand::Rng::new())).await;
            }
            if !self.monitor.availability().is_paused_for(database) {
                return holding(turn, step_timeout(login) * 2, self.attempt(login, wanted, limit)).await;
            }
        }
    }

    /// Dials during a pause, for something that the pause is still waiting for.
    pub async fn connect_despite_pause(&self, login: &Arc<Login>, wanted: Wanted<'_>) -> Result<Connection, DialError> {
        self.find(login, wanted, Instant::now(), attempt_timeout(login)).await
    }

    /// Dials at once, unless another probe is under way or the database is paused.
    pub async fn probe(&self, login: &Arc<Login>) -> Option<Result<Connection, DialError>> {
        let is_paused = self.monitor.availability().is_paused_for(&login.startup.database);
        let turn = self.probing.try_lock().ok().filter(|_| !is_paused)?;
        Some(holding(turn, step_timeout(login) * 2, self.attempt(login, Wanted::Any, attempt_timeout(login))).await)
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

    /// The logins that hang although the server answers. If one began during an outage, that is over: a server that is
    /// starting or stopping would have refused it.
    pub fn hung_logins(&self) -> Vec<Arc<Login>> {
        let (logins, began): (Vec<_>, Vec<_>) = self.finder.hung_logins().into_iter().unzip();
        if let Some(latest) = began.into_iter().max()
            && matches!(self.monitor.availability().breaker, Breaker::Down { since } if since < latest)
        {
            self.monitor.succeeded();
        }
        logins
    }

    async fn attempt(
        &self,
        login: &Arc<Login>,
        wanted: Wanted<'_>,
        limit: Option<Duration>,
    ) -> Result<Connection, DialError> {
        let dialling = self.monitor.begin_dial(&login.startup.database).await;
        let began = Instant::now();
        // A pause does not wait for a login that hangs.
        let outcome = holding(dialling, step_timeout(login) * 3, self.find(login, wanted, began, limit)).await;
        self.monitor.end_dial(began, outcome.is_ok());
        *self.failed_login.lock() = matches!(outcome, Err(DialError::Unreachable { .. })).then(|| login.clone());
        outcome
    }

    async fn find(
        &self,
        login: &Arc<Login>,
        wanted: Wanted<'_>,
        began: Instant,
        limit: Option<Duration>,
    ) -> Result<Connection, DialError> {
        let find = async {
            match &self.balancer {
                Some(balancer) => balancer.find(&self.finder, login, wanted).await,
                None => self.finder.find(login, began).await,
            }
        };
        within(limit, Box::pin(find)).await.unwrap_or_else(|| {
            let why = format!("{}: logging in timed out", self.monitor.name);
            if !self.finder.hung_logins().iter().any(|(hung, _)| hung.is_like(login)) {
                self.monitor.failed(&why, false, began);
            }
            Err(DialError::unreachable(why))
        })
    }
}

/// `connect_timeout`, but long enough to tell a silent server from a login that hangs.
fn attempt_timeout(login: &Login) -> Option<Duration> {
    login.route.connect_timeout.get().map(|limit| limit.max(step_timeout(login) * 2))
}
