//! What operators are told about a server: in `/status`, in its gauge and in events.
//!
//! Clients' own connections are the best evidence. Without them, checks that need no login stand in. A check changes
//! nothing for clients, whose waits follow only the breaker. It runs at the start, during an outage, and otherwise only
//! when somebody asks, so that an idle riprap leaves its servers alone.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use metrics::Gauge;
use serde::Serialize;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::{BreakerState, EventKind, Health, Timestamp};
use crate::resilience::Breaker;

/// A server that takes longer over a check is silent.
pub const CHECK_TIMEOUT: Duration = Duration::from_secs(2);
/// Evidence that is younger needs no check.
pub const FRESH: Duration = Duration::from_secs(2);
/// Evidence that is older no longer shows that a server is up.
const STALE: Duration = Duration::from_secs(6);
const OUTAGE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    Unchecked,
    /// It answers checks, but only a login can show whether it is of use.
    Unverified,
    Up,
    /// An HTTP dependency has failed, but not often enough to open its breaker.
    Failing,
    /// It neither answers nor refuses.
    Silent,
    Down,
}

/// What it takes to know that a server is up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    Check,
    /// The server answers checks even while it is starting, or is a standby.
    Login,
}

/// Why a check found no server.
#[derive(Clone, Debug)]
pub struct Unreachable {
    why: String,
    is_silent: bool,
}

/// A server as `/status` shows it.
#[derive(Serialize)]
pub struct ServerStatus {
    condition: Condition,
    breaker: BreakerState,
    since: Timestamp,
    opens_at: Option<Timestamp>,
    last_error: Option<String>,
}

pub struct Reachability {
    subject: String,
    gauge: Gauge,
    health: Arc<Health>,
    state: watch::Sender<State>,
}

struct State {
    /// When the latest outage ended, or else the start.
    up_since: Instant,
    answered: Option<Instant>,
    proof: Proof,
    /// A login has succeeded since the start, and since the latest outage.
    has_login: bool,
    outage: Option<Outage>,
    is_wanted: bool,
    is_paused: bool,
    is_retired: bool,
}

struct Outage {
    since: Instant,
    cause: Unreachable,
    /// A client's connection failed. A check cannot end such an outage: a server that is starting, or a standby,
    /// answers checks and is still of no use.
    is_confirmed: bool,
}

/// Nobody must wait for a check that will never run.
struct RetireOnDrop<'a>(&'a Reachability);

impl Drop for RetireOnDrop<'_> {
    fn drop(&mut self) {
        self.0.retire();
    }
}

impl Unreachable {
    pub fn new(why: impl ToString) -> Self {
        let why = why.to_string();
        Self { is_silent: why.split("; ").all(|part| part.ends_with("it did not answer")), why }
    }

    /// Runs the checks of several places at once, and succeeds as soon as one does.
    pub async fn unless_any<F>(checks: impl IntoIterator<Item = (String, F)>) -> Result<(), Self>
    where
        F: Future<Output = Result<(), String>>,
    {
        let limit = |(place, check)| async move {
            let outcome = timeout(CHECK_TIMEOUT, check).await.unwrap_or_else(|_| Err("it did not answer".into()));
            outcome.map_err(|why: String| format!("{place}: {why}"))
        };
        let (mut checks, mut reasons) = (FuturesUnordered::from_iter(checks.into_iter().map(limit)), Vec::new());
        while let Some(outcome) = checks.next().await {
            let Err(why) = outcome else { return Ok(()) };
            reasons.push(why);
        }
        reasons.sort();
        Err(Self::new(reasons.join("; ")))
    }
}

impl Reachability {
    pub fn new(subject: &str, proof: Proof, gauge: Gauge, health: Arc<Health>) -> Arc<Self> {
        gauge.set(1);
        let state = watch::Sender::new(State::new(proof, Instant::now()));
        let this = Arc::new(Self { subject: subject.into(), gauge, health: health.clone(), state });
        health.add_server(&this);
        this
    }

    /// A client's connection has reached the server.
    pub fn connected(&self, now: Instant) {
        self.update(|state| state.connected(now));
    }

    /// The breaker has found the server down, in an attempt that `began` then.
    pub fn failed(&self, why: &str, began: Instant) {
        self.update(|state| state.fail(Unreachable::new(why), began, true));
    }

    /// No check runs during a pause, in which the server may be stopped on purpose.
    pub fn set_paused(&self, is_paused: bool) {
        self.state.send_modify(|state| state.is_paused = is_paused);
    }

    /// It raises no more events, and leaves its gauge alone.
    pub fn retire(&self) {
        self.state.send_modify(|state| state.is_retired = true);
    }

    /// `breaker` and `opens_at` say how clients are treated.
    pub fn status(&self, breaker: Breaker, opens_at: Option<Instant>, now: Instant) -> ServerStatus {
        let state = self.state.borrow();
        ServerStatus {
            condition: state.condition(now),
            breaker: match state.outage.is_some() || breaker.is_down() {
                true if opens_at.is_some_and(|at| at <= now) => BreakerState::Open,
                true => BreakerState::Holding,
                false => BreakerState::Closed,
            },
            since: Timestamp(state.outage.as_ref().map_or(state.up_since, |outage| outage.since)),
            opens_at: opens_at.map(Timestamp),
            last_error: state.outage.as_ref().map(|outage| outage.cause.why.clone()),
        }
    }

    /// Asks for a check, unless the server has just answered.
    pub(super) fn want_check(&self, now: Instant) {
        self.state.send_if_modified(|state| {
            let is_wanted = state.answered.is_none_or(|at| at + FRESH <= now);
            is_wanted && !std::mem::replace(&mut state.is_wanted, true)
        });
    }

    pub(super) async fn until_checked(&self) {
        let is_known = |state: &State| !state.may_check() || state.condition(Instant::now()) != Condition::Unchecked;
        let _ = self.state.subscribe().wait_for(is_known).await;
    }

    /// Runs `check` whenever one is due. It is told whether the server's latest sign was an answer.
    pub async fn keep_checking<F>(&self, check: impl Fn(bool) -> F) -> Infallible
    where
        F: Future<Output = Result<(), Unreachable>>,
    {
        let (mut states, _retire) = (self.state.subscribe(), RetireOnDrop(self));
        loop {
            let is_due = |state: &State| state.may_check() && (state.is_wanted || state.outage.is_some());
            let was_up = states.wait_for(is_due).await.is_ok_and(|it| it.answered.is_some() && it.outage.is_none());
            let began = Instant::now();
            let outcome = check(was_up).await;
            let has_failed = outcome.is_err();
            self.update(|state| state.checked(outcome, began, Instant::now()));
            if has_failed {
                sleep(OUTAGE_INTERVAL).await;
            }
        }
    }

    /// Publishes under the lock, so that events and the gauge follow the state in its order.
    fn update(&self, change: impl FnOnce(&mut State) -> Option<(EventKind, String)>) {
        self.state.send_modify(|state| {
            if let Some((kind, message)) = change(state).filter(|_| !state.is_retired) {
                self.gauge.set(u8::from(state.outage.is_none()));
                self.health.raise(kind, &self.subject, message);
            }
        });
    }
}

/// A change returns the event that it causes.
impl State {
    fn new(proof: Proof, now: Instant) -> Self {
        Self {
            up_since: now,
            answered: None,
            proof,
            has_login: false,
            outage: None,
            is_wanted: true,
            is_paused: false,
            is_retired: false,
        }
    }

    fn may_check(&self) -> bool {
        !self.is_paused && !self.is_retired && !self.outage.as_ref().is_some_and(|outage| outage.is_confirmed)
    }

    fn condition(&self, now: Instant) -> Condition {
        match &self.outage {
            Some(outage) if outage.cause.is_silent => Condition::Silent,
            Some(_) => Condition::Down,
            None if self.is_paused || self.answered.is_none_or(|at| at + STALE <= now) => Condition::Unchecked,
            None if self.proof == Proof::Login && !self.has_login => Condition::Unverified,
            None => Condition::Up,
        }
    }

    fn connected(&mut self, now: Instant) -> Option<(EventKind, String)> {
        (self.answered, self.has_login) = (Some(now), true);
        self.end_outage(now)
    }

    fn checked(&mut self, found: Result<(), Unreachable>, began: Instant, now: Instant) -> Option<(EventKind, String)> {
        self.is_wanted = false;
        match found {
            _ if !self.may_check() => None,
            Ok(()) => {
                self.answered = Some(now);
                self.end_outage(now)
            }
            Err(_) if self.answered.is_some_and(|at| at > began) => None,
            Err(cause) => self.fail(cause, began, false),
        }
    }

    fn fail(&mut self, cause: Unreachable, began: Instant, is_confirmed: bool) -> Option<(EventKind, String)> {
        let event = self.outage.is_none().then(|| (EventKind::ConnectionFailed, cause.why.clone()));
        let since = self.outage.as_ref().map_or(began, |outage| outage.since);
        (self.outage, self.has_login) = (Some(Outage { since, cause, is_confirmed }), false);
        event
    }

    fn end_outage(&mut self, now: Instant) -> Option<(EventKind, String)> {
        let length = now.saturating_duration_since(self.outage.take()?.since);
        self.up_since = now;
        Some((EventKind::ConnectionRestored, format!("reachable again after {:.1} s", length.as_secs_f64())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start() -> (State, impl Fn(u64) -> Instant) {
        let start = Instant::now();
        (State::new(Proof::Check, start), move |seconds| start + Duration::from_secs(seconds))
    }

    #[test]
    fn a_server_is_up_only_while_its_last_answer_is_recent() {
        let (mut state, at) = start();
        assert_eq!(state.condition(at(0)), Condition::Unchecked);
        assert_eq!(state.checked(Ok(()), at(0), at(1)), None);
        assert_eq!([2, 60].map(|second| state.condition(at(second))), [Condition::Up, Condition::Unchecked]);
    }

    #[test]
    fn an_outage_is_one_event_and_a_check_cannot_end_one_that_clients_have_met() {
        let (mut state, at) = start();
        assert!(state.checked(Err(Unreachable::new("db: it did not answer")), at(0), at(2)).is_some());
        assert_eq!(state.condition(at(2)), Condition::Silent);
        assert_eq!(state.fail(Unreachable::new("db: starting up"), at(3), true), None);
        assert_eq!(state.checked(Ok(()), at(3), at(4)), None);
        assert_eq!(state.condition(at(4)), Condition::Down);
        assert_eq!(state.end_outage(at(5)).unwrap().1, "reachable again after 5.0 s");
    }

    #[test]
    fn a_server_that_needs_a_login_is_not_up_before_the_first_nor_after_an_outage() {
        let at = start().1;
        let mut state = State::new(Proof::Login, at(0));
        for second in [0, 10] {
            state.checked(Ok(()), at(second), at(second));
            assert_eq!(state.condition(at(second)), Condition::Unverified);
            state.connected(at(second + 1));
            assert_eq!(state.condition(at(second + 1)), Condition::Up);
            state.checked(Err(Unreachable::new("refused")), at(second + 2), at(second + 2));
        }
    }

    #[test]
    fn a_failed_check_counts_for_nothing_if_a_client_got_in_meanwhile() {
        let (mut state, at) = start();
        state.answered = Some(at(1));
        assert_eq!(state.checked(Err(Unreachable::new("refused")), at(0), at(2)), None);
        assert_eq!(state.condition(at(2)), Condition::Up);
    }
}
