//! What riprap knows about the health of the things it depends on. The protocols meet here.

mod dependency;
mod endpoint;
mod events;
pub mod peers;
mod status;
mod trouble;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

pub use dependency::{Dependencies, DependencyStatus};
pub use endpoint::{Answer, Endpoint, EndpointError};
use events::Events;
pub use events::{Event, EventKind};
use parking_lot::Mutex;
pub use peers::Peers;
pub use status::{BreakerState, Moment};
use tokio::sync::{broadcast, watch};
use trouble::Trouble;

use crate::resilience::Breaker;

/// The dependency that is riprap's own Postgres.
const POSTGRES: &str = "postgres";

#[derive(Default)]
pub struct Health {
    events: Events,
    peers: Peers,
    trouble: Mutex<Trouble>,
    breakers: Mutex<BTreeMap<String, Breaker>>,
    dependencies: watch::Sender<Dependencies>,
    is_paused: AtomicBool,
    changes: watch::Sender<()>,
}

impl Health {
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    /// Whether a dependency's breaker is open. That of `postgres` is while a cluster is unreachable.
    pub fn is_open(&self, name: &str) -> bool {
        self.dependency(name).map_or_else(|| name == POSTGRES && self.has_outage(), |dependency| dependency.is_open())
    }

    /// Whether an HTTP dependency's latest result was a failure, though its breaker may not be open yet.
    pub fn is_doubtful(&self, name: &str) -> bool {
        self.dependency(name).is_some_and(|dependency| dependency.is_doubtful())
    }

    /// Whether an HTTP dependency failed, or was open, at any moment from `since` on.
    /// [`Self::troubled`] answers for Postgres.
    pub fn failed_since(&self, name: &str, since: Instant) -> bool {
        self.dependency(name).is_some_and(|dependency| dependency.failed_since(since))
    }

    /// Whether an operator has paused riprap, so that no new work may reach a server.
    pub fn is_paused(&self) -> bool {
        self.is_paused.load(Ordering::Acquire)
    }

    pub fn set_paused(&self, is_paused: bool, now: Instant) {
        // A driver's own timeout runs on through a pause, and that is no fault of a message.
        self.trouble.lock().for_everyone(now);
        self.is_paused.store(is_paused, Ordering::Release);
        self.changes.send_replace(());
    }

    /// Changes whenever a breaker opens or closes, or a pause begins or ends.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Logs an event, counts it and hands it to subscribers.
    pub fn raise(&self, kind: EventKind, subject: &str, message: String) {
        self.events.raise(kind, subject, message);
    }

    /// The remembered events that followed `last_id`, and then each new one.
    pub fn subscribe(&self, last_id: u64) -> (Vec<Event>, broadcast::Receiver<Event>) {
        self.events.subscribe(last_id)
    }

    pub fn peers(&self) -> &Peers {
        &self.peers
    }

    /// Publishes a change in the state of the Postgres cluster called `name`.
    pub fn cluster_changed(&self, name: &str, breaker: Breaker, now: Instant) {
        let before = self.breakers.lock().insert(name.to_owned(), breaker);
        if before.is_some_and(Breaker::is_down) {
            self.trouble.lock().for_everyone(now);
        }
        metrics::gauge!("riprap_postgres_up", "cluster" => name.to_owned()).set(u8::from(!breaker.is_down()));
        self.changes.send_replace(());
    }

    /// Forgets a cluster that the settings no longer name.
    pub fn cluster_removed(&self, name: &str, now: Instant) {
        if self.breakers.lock().remove(name).is_some_and(Breaker::is_down) {
            self.trouble.lock().for_everyone(now);
        }
        // A series cannot be withdrawn, and this one must set off no alert.
        metrics::gauge!("riprap_postgres_up", "cluster" => name.to_owned()).set(f64::NAN);
        self.changes.send_replace(());
    }

    /// Notes that a Postgres client at `address` was sent a transient signal.
    pub fn signalled(&self, address: IpAddr, now: Instant) {
        self.trouble.lock().for_address(address, now);
    }

    /// Whether a Postgres cluster is unreachable now.
    pub fn has_outage(&self) -> bool {
        self.breakers.lock().values().any(|breaker| breaker.is_down())
    }

    /// Whether Postgres was unreachable or paused, or sent `address` a signal, at any moment from `since` on.
    pub fn troubled(&self, address: IpAddr, since: Instant) -> bool {
        self.has_outage()
            || self.is_paused()
            || self.trouble.lock().latest(address).is_some_and(|latest| latest >= since)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn an_outage_troubles_everyone_and_a_signal_only_its_address() {
        let health = Health::new();
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let (one, other) = (IpAddr::from([127, 0, 0, 1]), IpAddr::from([127, 0, 0, 2]));

        health.cluster_changed("db", Breaker::Up { since: at(0) }, at(0));
        health.signalled(one, at(1));
        assert!(health.troubled(one, at(0)));
        assert!(!health.troubled(one, at(2)));
        assert!(!health.troubled(other, at(0)));

        health.cluster_changed("db", Breaker::Down { since: at(3) }, at(3));
        assert!(health.troubled(other, at(4)));
        health.cluster_changed("db", Breaker::Up { since: at(5) }, at(5));
        assert!(health.troubled(other, at(4)));
        assert!(!health.troubled(other, at(6)));
    }
}
