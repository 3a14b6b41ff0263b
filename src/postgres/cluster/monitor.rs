//! Tracks whether a cluster is reachable or paused, from its dials and lost connections, and raises the events.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::Availability;
use crate::health::{EventKind, Health, Paused, Problem, Proof, Reachability};
use crate::postgres::signal::Signal;
use crate::postgres::wire::{Notice, SqlState};
use crate::resilience::Breaker;

/// If a server goes away this soon after it sent `admin_shutdown`, it was a planned shutdown.
const SHUTDOWN_WINDOW: Duration = Duration::from_secs(10);

pub struct Monitor {
    pub name: String,
    pub reachability: Arc<Reachability>,
    health: Arc<Health>,
    availability: watch::Sender<Availability>,
    /// The database of each dial that is under way.
    dials: Mutex<Vec<Weak<[u8]>>>,
    /// The settings no longer name the cluster, so it raises no events.
    is_retired: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Connections opened before this may lead to a server that is gone.
    stale_before: Option<Instant>,
    /// A connection has been lost since the last dial.
    needs_probe: bool,
    /// When a server last sent `admin_shutdown`.
    announced: Option<Instant>,
    /// When the latest dial that connected began.
    connected: Option<Instant>,
    shutdown_reported: bool,
    last_failure: String,
}

impl Monitor {
    pub(super) fn new(name: String, health: Arc<Health>, now: Instant) -> Self {
        let breaker = Breaker::Up { since: now };
        health.cluster_changed(&name, breaker, now);
        let (dials, is_retired, state) = Default::default();
        let up = metrics::gauge!("riprap_postgres_up", "cluster" => name.clone());
        let reachability = Reachability::new(&name, Proof::Login, up, health.clone());
        Self { name, reachability, health, availability: watch::Sender::new(breaker.into()), dials, is_retired, state }
    }

    pub fn is_down(&self) -> bool {
        self.availability.borrow().breaker.is_down()
    }

    pub fn availability(&self) -> Availability {
        self.availability.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Availability> {
        self.availability.subscribe()
    }

    pub fn stale_before(&self) -> Option<Instant> {
        self.state.lock().stale_before
    }

    /// Why the cluster is unreachable, while it is.
    fn last_error(&self) -> Option<String> {
        let state = self.state.lock();
        self.is_down().then(|| state.last_failure.clone())
    }

    /// The signal for a client that found no server.
    pub fn unavailable(&self) -> Signal {
        self.last_error().map_or_else(Signal::unavailable, |why| Signal::unavailable().because(&why))
    }

    pub fn retire(&self) {
        self.reachability.retire();
        // Under the lock that `change_breaker` holds, so that no outage is published afterwards.
        self.availability.send_modify(|_| {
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

    /// Raises an `error` event that is not listed as a trouble: no client suffers yet, or the status shows it already.
    pub fn advise(&self, message: String) {
        if !self.is_retired() {
            self.health.events.raise(EventKind::Error, &self.name, message);
        }
    }

    pub fn set_paused(&self, paused: &Paused, now: Instant) {
        self.reachability.set_paused(paused.all);
        let mut has_ended = false;
        self.availability.send_modify(|availability| has_ended = availability.set_paused(paused, now));
        self.state.lock().needs_probe |= has_ended;
    }

    /// Whether a login to `database`, or else to any, is under way on a server that may be up.
    pub fn is_dialling(&self, database: Option<&[u8]>) -> bool {
        let is_wanted = |dialled: Arc<[u8]>| database.is_none_or(|database| *dialled == *database);
        !self.is_down() && self.dials.lock().iter().filter_map(Weak::upgrade).any(is_wanted)
    }

    /// Whether a dial is needed to find out if a server is there.
    pub fn needs_probe(&self) -> bool {
        (self.state.lock().needs_probe || self.is_down()) && !self.availability().is_paused() && !self.is_retired()
    }

    /// Has a login find out which server to use.
    pub fn want_probe(&self) {
        self.state.lock().needs_probe = true;
    }

    /// Notes that the server refused a client that had done nothing wrong.
    pub fn note_denial(&self, error: &Notice) {
        let problem = Problem::LoginRefused { cluster: self.name.clone() };
        self.health.problems.note(problem, &error.to_string(), Instant::now());
    }

    /// Notes that a server had hung up on an open connection by `at`. Its last error may have been read later.
    pub fn note_hang_up(&self, last_error: Option<&Notice>, at: Instant) {
        let is_shutdown = |notice: &Notice| notice.code() == SqlState::ADMIN_SHUTDOWN && !notice.says("unexpected");
        let mut state = self.state.lock();
        state.needs_probe |= last_error.is_none_or(|notice| notice.code().is_class(b"57"));
        if last_error.is_some_and(is_shutdown) {
            state.announced = state.announced.max(Some(at));
        }
    }

    /// Notes that a connection stopped answering. The others become stale, or each would time out on a client.
    pub fn note_unresponsive(&self) {
        let mut state = self.state.lock();
        (state.needs_probe, state.stale_before) = (true, Some(Instant::now()));
    }

    /// Waits until `database` is not paused. A later pause waits until the token is dropped.
    pub(super) async fn begin_dial(&self, database: &[u8]) -> Arc<[u8]> {
        let token = Arc::from(database);
        // No pause can begin while the value is borrowed, so a pause sees every dial that began before it.
        if let Ok(_borrowed) = self.watch().wait_for(|it| !it.is_paused_for(database)).await {
            let mut dials = self.dials.lock();
            dials.retain(|dial| dial.strong_count() > 0);
            dials.push(Arc::downgrade(&token));
        }
        self.state.lock().needs_probe = false;
        token
    }

    pub(super) fn end_dial(&self, began: Instant, has_connected: bool) {
        self.availability.send_if_modified(|availability| availability.note_attempt(began));
        let mut state = self.state.lock();
        state.connected = state.connected.max(has_connected.then_some(began));
    }

    /// Notes that the dial which `began` then found a restarted or different primary.
    pub(super) fn primary_changed(&self, began: Instant) {
        let mut state = self.state.lock();
        state.stale_before = Some(began);
        self.report_shutdown(&mut state, false);
    }

    pub(super) fn succeeded(&self) {
        let now = Instant::now();
        let mut state = self.state.lock();
        self.change_breaker(now, |breaker| breaker.succeeded(now).is_some());
        state.shutdown_reported = false;
        self.reachability.connected(now);
    }

    pub(super) fn failed(&self, why: &str, is_shutting_down: bool, began: Instant) {
        let mut state = self.state.lock();
        state.last_failure = why.into();
        self.report_shutdown(&mut state, is_shutting_down);
        if self.change_breaker(began, |breaker| breaker.failed(began)) || self.is_down() {
            self.reachability.failed(why, began);
        }
    }

    /// Publishes the breaker if `change` returns true.
    fn change_breaker(&self, at: Instant, change: impl FnOnce(&mut Breaker) -> bool) -> bool {
        self.availability.send_if_modified(|availability| {
            let has_changed = change(&mut availability.breaker);
            if has_changed && !self.is_retired() {
                self.health.cluster_changed(&self.name, availability.breaker, at);
            }
            has_changed
        })
    }

    /// `pg_terminate_backend` sends `admin_shutdown` too, so that counts only once the server has gone or restarted.
    fn report_shutdown(&self, state: &mut State, is_shutting_down: bool) {
        // A server that is shutting down takes no connection, so if one followed, only a session was ended.
        let announced = state.announced.take().filter(|&at| state.connected < Some(at));
        let was_announced = announced.is_some_and(|at| at.elapsed() < SHUTDOWN_WINDOW);
        if (is_shutting_down || was_announced) && !std::mem::replace(&mut state.shutdown_reported, true) {
            // A smart shutdown waits for riprap's connections to close.
            state.stale_before = state.stale_before.max(is_shutting_down.then(Instant::now));
            self.raise(EventKind::Maintenance, "the server announced a shutdown".into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a failed dial is reported as a shutdown, after an `admin_shutdown` and a dial that connected.
    fn reports_shutdown(hung_up: Instant, dialled: Instant, is_read_late: bool) -> bool {
        let health = Health::new();
        let monitor = Monitor::new("db".into(), health.clone(), hung_up.min(dialled));
        if is_read_late {
            monitor.end_dial(dialled, true);
        }
        monitor.note_hang_up(Some(&Notice::fatal(SqlState::ADMIN_SHUTDOWN, "terminating connection")), hung_up);
        if !is_read_late {
            monitor.end_dial(dialled, true);
        }
        monitor.failed("connection refused", false, hung_up.max(dialled));
        health.events.subscribe(0).0.iter().any(|event| event.kind == EventKind::Maintenance)
    }

    #[test]
    fn a_termination_is_a_shutdown_unless_a_later_dial_connected_whichever_is_learnt_first() {
        let first = Instant::now() + SHUTDOWN_WINDOW;
        let second = first + Duration::from_millis(1);
        for is_read_late in [false, true] {
            assert!(!reports_shutdown(first, second, is_read_late));
            assert!(reports_shutdown(second, first, is_read_late));
        }
    }
}
