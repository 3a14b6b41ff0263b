//! What riprap knows about the health of its dependencies. The Postgres and AMQP sides share it.

pub mod clients;
mod dependency;
mod endpoint;
mod events;
mod failures;
pub mod histogram;
mod paused;
pub mod peers;
mod problems;
mod reachability;
mod sql_errors;
mod status;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use dependency::Dependency;
pub use dependency::{Dependencies, DependencyStatus};
pub use endpoint::{Answer, Endpoint, EndpointError, Excerpt};
use events::Events;
pub use events::{Event, EventKind};
use failures::LastFailures;
use futures_util::future::join_all;
use parking_lot::Mutex;
pub use paused::Paused;
pub use peers::Peers;
pub use problems::{Occurrences, Problem, ProblemGuard, Problems};
pub use reachability::{CHECK_TIMEOUT, Condition, FRESH, Proof, Reachability, ServerStatus, Unreachable};
use sql_errors::SqlErrors;
pub use sql_errors::{Code, Codes};
pub use status::{BreakerState, Timestamp};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::resilience::{Breaker, jitter};

/// The dependency that is riprap's own Postgres.
const POSTGRES: &str = "postgres";
const PROBE_JITTER: f64 = 0.1;
/// Long enough for a check to time out, and shorter than a peer waits for the status.
const CHECK_WAIT: Duration = CHECK_TIMEOUT.saturating_add(Duration::from_millis(250));

#[derive(Default)]
pub struct Health {
    pub events: Events,
    pub sql_errors: SqlErrors,
    pub problems: Problems,
    servers: Mutex<Vec<Weak<Reachability>>>,
    peers: Peers,
    failures: Mutex<LastFailures>,
    breakers: Mutex<BTreeMap<String, Breaker>>,
    dependencies: watch::Sender<Dependencies>,
    paused: Mutex<Paused>,
    changes: watch::Sender<()>,
}

impl Health {
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    /// Whether a dependency's breaker is open. For `postgres`, whether a cluster is unreachable.
    pub fn is_open(&self, name: &str) -> bool {
        self.dependency(name).map_or_else(|| name == POSTGRES && self.has_outage(), |dependency| dependency.is_open())
    }

    /// Whether an HTTP dependency's latest result was a failure, though its breaker may not be open yet.
    pub fn is_failing(&self, name: &str) -> bool {
        self.dependency(name).is_some_and(|dependency| dependency.is_failing())
    }

    /// Whether an HTTP dependency failed, or was open, at any moment from `since` on.
    /// [`Self::postgres_failed_since`] answers for Postgres.
    pub fn failed_since(&self, name: &str, since: Instant) -> bool {
        self.dependency(name).is_some_and(|dependency| dependency.failed_since(since))
    }

    pub fn set_dependencies(&self, fresh: Dependencies) {
        self.dependencies.send_modify(|known| known.replace(fresh));
        self.changes.send_replace(());
    }

    pub fn dependencies(&self) -> Vec<DependencyStatus> {
        self.dependencies.borrow().all().map(|dependency| dependency.status()).collect()
    }

    fn dependency(&self, name: &str) -> Option<Arc<Dependency>> {
        self.dependencies.borrow().get(name)
    }

    /// Records the answer to a forwarded message. A 5xx that is not transient is ignored: it may be the message's fault.
    pub async fn answered(&self, name: &str, message: u64, answer: &Answer) {
        let Some(dependency) = self.dependency(name) else { return };
        match answer {
            Answer::Done => self.record(name, None, false),
            Answer::Transient { why, .. } if dependency.is_new_failure(message) => self.record(name, Some(why), false),
            // A message that fails again may be at fault itself, so that counts only if a probe fails too.
            Answer::Transient { .. } if !dependency.is_open() => {
                if let Some(Err(why)) = dependency.probe(&self.events).await {
                    self.record(name, Some(&why), true);
                }
            }
            _ => {}
        }
    }

    fn record(&self, name: &str, failure: Option<&String>, is_probe: bool) {
        if self.dependency(name).is_some_and(|dependency| dependency.record(failure, is_probe, &self.events)) {
            self.changes.send_replace(());
        }
    }

    /// Whether one of these dependencies is down. It probes them, since a breaker may not show that yet.
    pub async fn finds_outage(&self, names: &[String]) -> bool {
        for name in names {
            if self.is_open(name) || self.probe(name).await {
                return true;
            }
        }
        false
    }

    /// Probes a dependency now, and says whether that failed.
    async fn probe(&self, name: &str) -> bool {
        let Some(dependency) = self.dependency(name) else { return false };
        let Some(result) = dependency.probe(&self.events).await else { return false };
        self.record(name, result.as_ref().err(), true);
        result.is_err()
    }

    /// Probes each dependency while it has no other traffic, and while its breaker is open.
    pub async fn keep_probing(self: Arc<Self>) -> Infallible {
        let mut dependencies = self.dependencies.subscribe();
        loop {
            let probe = |dependency: &Arc<Dependency>| self.clone().keep_probing_one(dependency.clone());
            let _probes: JoinSet<_> =
                dependencies.borrow_and_update().all().inspect(|it| it.publish()).map(probe).collect();
            let _ = dependencies.changed().await;
        }
    }

    async fn keep_probing_one(self: Arc<Self>, dependency: Arc<Dependency>) {
        let (mut rng, mut previous) = (fastrand::Rng::new(), None);
        loop {
            let newer = dependency.latest_while_closed().filter(|at| Some(*at) > previous);
            if newer.is_none() {
                self.probe(&dependency.name).await;
            }
            let latest = *previous.insert(newer.unwrap_or_else(Instant::now));
            tokio::time::sleep_until((latest + jitter(dependency.interval, PROBE_JITTER, &mut rng)).into()).await;
        }
    }

    pub fn paused(&self) -> Paused {
        self.paused.lock().clone()
    }

    /// Whether an operator has paused riprap or one of its databases.
    pub fn has_pause(&self) -> bool {
        self.paused.lock().covers_any()
    }

    pub fn set_paused(&self, paused: Paused, now: Instant) {
        // A driver may time out during a pause, and that is not the fault of the message being handled.
        self.failures.lock().for_everyone(now);
        *self.paused.lock() = paused;
        self.changes.send_replace(());
    }

    /// Changes whenever a breaker opens or closes, or a pause begins or ends.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Logs an event, counts it and hands it to subscribers. An error is also a problem for a while, so one that has a
    /// problem of its own goes straight to `events`.
    pub fn raise(&self, kind: EventKind, subject: &str, message: String) {
        let error = || Problem::Error { subject: subject.into() };
        match kind {
            EventKind::Error => self.problems.note(error(), &message, Instant::now()),
            EventKind::ConnectionRestored => self.problems.forget(&error()),
            _ => {}
        }
        self.events.raise(kind, subject, message);
    }

    fn add_server(&self, server: &Arc<Reachability>) {
        let mut servers = self.servers.lock();
        servers.retain(|other| other.strong_count() > 0);
        servers.push(Arc::downgrade(server));
    }

    /// Starts a check of each server that has not answered lately. The future waits while nothing is known of one.
    pub fn check_servers(&self) -> impl Future<Output = ()> + use<> {
        let servers = Vec::from_iter(self.servers.lock().iter().filter_map(Weak::upgrade));
        servers.iter().for_each(|server| server.want_check(Instant::now()));
        async move { drop(timeout(CHECK_WAIT, join_all(servers.iter().map(|it| it.until_checked()))).await) }
    }

    pub fn peers(&self) -> &Peers {
        &self.peers
    }

    /// Publishes a change in the state of the Postgres cluster called `name`.
    pub fn cluster_changed(&self, name: &str, breaker: Breaker, now: Instant) {
        let before = self.breakers.lock().insert(name.to_owned(), breaker);
        self.publish_cluster(before, now);
    }

    /// Forgets a cluster that the settings no longer name.
    pub fn cluster_removed(&self, name: &str, now: Instant) {
        let before = self.breakers.lock().remove(name);
        // A series cannot be withdrawn, and NaN sets off no alert.
        metrics::gauge!("riprap_postgres_up", "cluster" => name.to_owned()).set(f64::NAN);
        self.publish_cluster(before, now);
    }

    fn publish_cluster(&self, before: Option<Breaker>, now: Instant) {
        if before.is_some_and(Breaker::is_down) {
            self.failures.lock().for_everyone(now);
        }
        self.changes.send_replace(());
    }

    /// Notes that a Postgres client at `address` was sent a transient signal, for a request that it `began` then.
    pub fn signalled(&self, address: IpAddr, began: Instant) {
        self.failures.lock().for_address(address, began);
    }

    /// Whether a Postgres cluster is unreachable now.
    pub fn has_outage(&self) -> bool {
        self.breakers.lock().values().any(|breaker| breaker.is_down())
    }

    /// Whether Postgres was unreachable or paused, at any moment from `since` on, or failed a request that `address`
    /// has begun since.
    pub fn postgres_failed_since(&self, address: IpAddr, since: Instant) -> bool {
        self.has_outage() || self.has_pause() || self.failures.lock().latest(address) >= Some(since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_affects_everyone_and_a_signal_only_its_address() {
        let health = Health::new();
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let (one, other) = (IpAddr::from([127, 0, 0, 1]), IpAddr::from([127, 0, 0, 2]));

        health.cluster_changed("db", Breaker::Up { since: at(0) }, at(0));
        health.signalled(one, at(1));
        assert!(health.postgres_failed_since(one, at(0)));
        assert!(!health.postgres_failed_since(one, at(2)));
        assert!(!health.postgres_failed_since(other, at(0)));

        health.cluster_changed("db", Breaker::Down { since: at(3) }, at(3));
        assert!(health.postgres_failed_since(other, at(4)));
        health.cluster_changed("db", Breaker::Up { since: at(5) }, at(5));
        assert!(health.postgres_failed_since(other, at(4)));
        assert!(!health.postgres_failed_since(other, at(6)));
    }
}
