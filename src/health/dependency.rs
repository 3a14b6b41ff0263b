//! An HTTP dependency: its breaker, and the probe that keeps the breaker current when there are no requests.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use reqwest::{Method, StatusCode};
use serde::Serialize;

use super::events::Events;
use super::{Answer, BreakerState, Condition, Endpoint, EndpointError, EventKind, Timestamp};
use crate::config;
use crate::resilience::{Thresholds, WindowBreaker};

/// The dependencies that one set of settings names.
#[derive(Default)]
pub struct Dependencies(BTreeMap<String, Arc<Dependency>>);

#[derive(Serialize)]
pub struct DependencyStatus {
    name: String,
    condition: Condition,
    breaker: BreakerState,
    since: Timestamp,
    /// None while its breaker is closed and its latest result is a success.
    last_error: Option<String>,
}

pub(super) struct Dependency {
    pub name: String,
    probe: Endpoint,
    pub interval: Duration,
    thresholds: Thresholds,
    /// Kept across a reload.
    state: Arc<Mutex<State>>,
}

struct State {
    breaker: WindowBreaker,
    /// When the breaker last opened or closed.
    since: Instant,
    last_error: Option<String>,
    /// When the latest result came, and whether it was a failure.
    latest: Option<(Instant, bool)>,
    /// When it last failed, or was last open.
    last_failed: Option<Instant>,
    /// The latest probe's answer was neither a success nor a failure, and that has been reported.
    is_unclear: bool,
    /// The latest messages whose failures the breaker has counted since it last closed.
    counted: VecDeque<u64>,
}

impl Dependencies {
    /// Reads the files that they name, and opens no socket.
    pub fn new(settings: &BTreeMap<String, config::Dependency>) -> Result<Self, EndpointError> {
        let named = |(name, settings): (&String, _)| Ok((name.clone(), Arc::new(Dependency::new(name, settings)?)));
        settings.iter().map(named).collect::<Result<_, _>>().map(Self)
    }

    /// Takes `fresh` in place of these. A dependency that keeps its name keeps its breaker.
    pub(super) fn replace(&mut self, mut fresh: Self) {
        for old in self.all() {
            match fresh.0.get_mut(&old.name).and_then(Arc::get_mut) {
                Some(new) => new.state = old.state.clone(),
                None => old.set_gauge(f64::NAN),
            }
        }
        *self = fresh;
    }

    pub(super) fn get(&self, name: &str) -> Option<Arc<Dependency>> {
        self.0.get(name).cloned()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Arc<Dependency>> {
        self.0.values()
    }
}

impl Dependency {
    fn new(name: &str, settings: &config::Dependency) -> Result<Self, EndpointError> {
        let &config::Dependency { thresholds, interval, .. } = settings;
        let (breaker, since) = (WindowBreaker::default(), Instant::now());
        let state = State {
            breaker,
            since,
            last_error: None,
            latest: None,
            last_failed: None,
            is_unclear: false,
            counted: VecDeque::new(),
        };
        let probe = Endpoint::new(&settings.probe, Some(settings))?;
        Ok(Self { name: name.into(), probe, interval, thresholds, state: Arc::new(Mutex::new(state)) })
    }

    pub fn is_open(&self) -> bool {
        self.state.lock().breaker.is_open()
    }

    pub fn is_failing(&self) -> bool {
        let state = self.state.lock();
        !state.is_unclear && state.latest.is_some_and(|(_, failed)| failed)
    }

    pub fn failed_since(&self, since: Instant) -> bool {
        let state = self.state.lock();
        state.breaker.is_open() || state.last_failed >= Some(since)
    }

    /// When the latest result came, unless the breaker is open and so needs probes whatever the traffic.
    pub fn latest_while_closed(&self) -> Option<Instant> {
        let state = self.state.lock();
        state.latest.map(|(at, _)| at).filter(|_| !state.breaker.is_open())
    }

    pub fn status(&self) -> DependencyStatus {
        let State { breaker, since, last_error, latest, is_unclear, .. } = &*self.state.lock();
        let condition = match latest {
            _ if breaker.is_open() => Condition::Down,
            None => Condition::Unchecked,
            Some((at, _)) if *is_unclear && at.elapsed() > self.interval * 2 => Condition::Unchecked,
            Some((_, true)) => Condition::Failing,
            Some((_, false)) => Condition::Up,
        };
        let breaker = if breaker.is_open() { BreakerState::Open } else { BreakerState::Closed };
        DependencyStatus {
            name: self.name.clone(),
            condition,
            breaker,
            since: Timestamp(*since),
            last_error: last_error.clone(),
        }
    }

    pub fn publish(&self) {
        self.set_gauge(u8::from(!self.is_open()).into());
    }

    fn set_gauge(&self, up: f64) {
        metrics::gauge!("riprap_dependency_up", "dependency" => self.name.clone()).set(up);
    }

    /// `None` if the answer says nothing about the dependency's health.
    pub async fn probe(&self, events: &Events) -> Option<Result<(), String>> {
        let result = match self.probe.call(self.probe.request(Method::GET), self.probe.token().as_ref()).await.0 {
            Answer::Done => Ok(Ok(())),
            Answer::Transient { why, .. } => Ok(Err(why)),
            Answer::Failed(status) => Ok(Err(status.to_string())),
            Answer::Unauthorized => Err(StatusCode::UNAUTHORIZED),
            Answer::Refused(status) => Err(status),
        };
        let was_unclear = std::mem::replace(&mut self.state.lock().is_unclear, result.is_err());
        if let Err(status) = &result
            && !was_unclear
        {
            let message = format!(
                "its probe gets {status}, which can neither open nor close its breaker; check probe and bearer_token"
            );
            events.raise(EventKind::Error, &self.name, message);
        }
        result.ok()
    }

    /// Whether a failure of this message is its first that the breaker would count.
    pub fn is_new_failure(&self, message: u64) -> bool {
        let counted = &mut self.state.lock().counted;
        let is_new = !counted.contains(&message);
        if is_new {
            counted.push_front(message);
            counted.truncate(self.thresholds.window);
        }
        is_new
    }

    /// Says whether the result opened or closed the breaker.
    pub fn record(&self, failure: Option<&String>, is_probe: bool, events: &Events) -> bool {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if failure.is_some() || state.breaker.is_open() {
            state.last_failed = Some(now);
        }
        state.latest = Some((now, failure.is_some()));
        let has_changed = state.breaker.record(failure.is_some(), is_probe, self.thresholds);
        if failure.is_some() || !state.breaker.is_open() {
            state.last_error = failure.cloned();
        }
        if has_changed {
            state.since = now;
            state.counted.clear();
            self.set_gauge(u8::from(failure.is_none()).into());
            match failure {
                Some(why) => {
                    events.raise(EventKind::ConnectionFailed, &self.name, format!("its breaker has opened: {why}"))
                }
                None => events.raise(EventKind::ConnectionRestored, &self.name, "its breaker has closed".into()),
            }
        }
        has_changed
    }
}
