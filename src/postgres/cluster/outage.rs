//! What lost connections and failed dials say about a cluster, and the events that tell of it.

use std::time::{Duration, Instant};

use super::{Cluster, DialError, View};
use crate::health::EventKind;
use crate::postgres::signal::Signal;
use crate::postgres::wire::{Notice, SqlState};
use crate::resilience::Breaker;

/// How long after a server ends a session its going away counts as the shutdown that it announced.
const ANNOUNCEMENT: Duration = Duration::from_secs(10);

impl Cluster {
    /// Whether a dial would tell something that is not known.
    pub fn needs_probe(&self) -> bool {
        let outlook = self.outlook();
        (self.view.lock().needs_probe || outlook.breaker.is_down()) && !outlook.is_paused() && !self.is_retired()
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
        let is_shutdown = |notice: &Notice| notice.code() == SqlState::ADMIN_SHUTDOWN && !notice.says("unexpected");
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

    pub(super) fn succeeded(&self) {
        let now = Instant::now();
        let mut outage = None;
        self.change_breaker(now, |breaker| {
            outage = breaker.succeeded(now);
            outage.is_some()
        });
        self.view.lock().shutdown_reported = false;
        if let Some(outage) = outage {
            self.raise(EventKind::ConnectionRestored, format!("reachable again after {:.1} s", outage.as_secs_f64()));
        }
    }

    /// Decides what it means that no server would do. `errors` are by place in `servers`.
    pub(super) fn failed(
        &self,
        mut errors: Vec<(usize, DialError)>,
        outdated: Option<String>,
        began: Instant,
    ) -> DialError {
        let current = self.view.lock().choice.current();
        errors.sort_by_key(|(index, _)| (current != Some(*index), *index));
        // A server refuses before it says whether it is a standby. While the one in use is away,
        // another's refusal must not condemn a login.
        let is_away = |(index, error): &(usize, DialError)| {
            current == Some(*index) && matches!(error, DialError::Unreachable { .. })
        };
        let current_is_away = errors.first().is_some_and(is_away);
        let (mut reasons, mut refusal, mut is_shutting_down) = (Vec::from_iter(outdated), None, false);
        for (index, error) in errors {
            match error {
                DialError::NeedsPassword => return error,
                DialError::Refused(error) if current_is_away => {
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
            // A refusal is no outage. It ends one only if the right server is sure to be among those that answered.
            if reasons.is_empty() {
                self.succeeded();
            }
            return refusal;
        }
        let why = reasons.join("; ");
        let mut view = self.view.lock();
        view.last_failure.clone_from(&why);
        self.report_shutdown(&mut view, is_shutting_down);
        if self.change_breaker(began, |breaker| breaker.failed(began)) {
            self.raise(EventKind::ConnectionFailed, why.clone());
        }
        DialError::Unreachable { why, shutting_down: is_shutting_down }
    }

    /// Publishes the breaker if `change` says that it has changed it.
    fn change_breaker(&self, at: Instant, change: impl FnOnce(&mut Breaker) -> bool) -> bool {
        self.outlook.send_if_modified(|outlook| {
            let has_changed = change(&mut outlook.breaker);
            if has_changed && !self.is_retired() {
                self.health.cluster_changed(&self.name, outlook.breaker, at);
            }
            has_changed
        })
    }

    /// An administrator who ends one session uses the same words as a shutdown, so those count
    /// only once the server has gone or restarted.
    pub(super) fn report_shutdown(&self, view: &mut View, is_shutting_down: bool) {
        let was_announced = view.announced.take().is_some_and(|at| at.elapsed() < ANNOUNCEMENT);
        if (is_shutting_down || was_announced) && !std::mem::replace(&mut view.shutdown_reported, true) {
            // A smart shutdown waits for riprap's connections to close.
            view.doubted_before = view.doubted_before.max(is_shutting_down.then(Instant::now));
            self.raise(EventKind::Maintenance, "the server announced a shutdown".into());
        }
    }
}
