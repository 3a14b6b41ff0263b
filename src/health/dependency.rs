//! An HTTP dependency: its breaker, and the probes that keep that true when no request does.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::gauge;
use parking_lot::Mutex;
use reqwest::Method;
use serde::Serialize;
use tokio::time::sleep_until;

use super::{Answer, BreakerState, Endpoint, EndpointError, EventKind, Health, Moment};
use crate::config;
use crate::resilience::{Ring, Thresholds, jitter};

const PROBE_JITTER: f64 = 0.1;

/// All that one set of settings names.
#[derive(Default)]
pub struct Dependencies(BTreeMap<String, Arc<Dependency>>);

#[derive(Serialize)]
pub struct DependencyStatus {
    name: String,
    breaker: BreakerState,
    since: Moment,
    /// None while its breaker is closed and its latest result is a success.
    last_error: Option<String>,
}

pub(super) struct Dependency {
    probe: Endpoint,
    interval: Duration,
    thresholds: Thresholds,
    /// It outlasts a reload.
    state: Arc<Mutex<State>>,
}

struct State {
    ring: Ring,
    /// When the breaker last opened or closed.
    since: Instant,
    last_error: Option<String>,
    /// When the latest result came, and whether it was a failure.
    latest: Option<(Instant, bool)>,
    /// When it last failed, or was last open.
    troubled: Option<Instant>,
    /// The latest probe's answer said nothing, and that has been reported.
    is_mute: bool,
}

impl Dependencies {
    /// Reads the files that they name, and opens no socket.
    pub fn new(settings: &BTreeMap<String, config::Dependency>) -> Result<Self, EndpointError> {
        let named = |(name, settings): (&String, _)| Ok((name.clone(), Arc::new(Dependency::new(settings)?)));
        settings.iter().map(named).collect::<Result<_, _>>().map(Self)
    }
}

impl Dependency {
    fn new(settings: &config::Dependency) -> Result<Self, EndpointError> {
        let &config::Dependency { window, min_results, failure_ratio, successes_to_close, interval, .. } = settings;
        let thresholds = Thresholds { window, min_results, failure_ratio, successes_to_close };
        let (ring, since) = (Ring::new(thresholds), Instant::now());
        let state = State { ring, since, last_error: None, latest: None, troubled: None, is_mute: false };
        let state = Arc::new(Mutex::new(state));
        Ok(Self { probe: Endpoint::new(&settings.probe, Some(settings))?, interval, thresholds, state })
    }

    pub fn is_open(&self) -> bool {
        self.state.lock().ring.is_open()
    }

    pub fn is_doubtful(&self) -> bool {
        let state = self.state.lock();
        !state.is_mute && state.latest.is_some_and(|(_, failed)| failed)
    }

    pub fn failed_since(&self, since: Instant) -> bool {
        let state = self.state.lock();
        state.ring.is_open() || state.troubled >= Some(since)
    }
}

impl Health {
    /// Takes these in place of the dependencies before. One that keeps its name keeps its breaker.
    pub fn watch(&self, Dependencies(mut fresh): Dependencies) {
        self.dependencies.send_modify(|Dependencies(known)| {
            for (name, old) in std::mem::take(known) {
                match fresh.get_mut(&name).and_then(Arc::get_mut) {
                    Some(new) => {
                        old.state.lock().ring.retune(new.thresholds);
                        new.state = old.state.clone();
                    }
                    None => gauge!("riprap_dependency_up", "dependency" => name).set(f64::NAN),
                }
            }
            *known = fresh;
        });
        self.changes.send_replace(());
    }

    pub fn dependencies(&self) -> Vec<DependencyStatus> {
        let status = |(name, dependency): (&String, &Arc<Dependency>)| {
            let State { ring, since, last_error, .. } = &*dependency.state.lock();
            let breaker = if ring.is_open() { BreakerState::Open } else { BreakerState::Closed };
            DependencyStatus { name: name.clone(), breaker, since: Moment(*since), last_error: last_error.clone() }
        };
        self.dependencies.borrow().0.iter().map(status).collect()
    }

    pub(super) fn dependency(&self, name: &str) -> Option<Arc<Dependency>> {
        self.dependencies.borrow().0.get(name).cloned()
    }

    /// Takes in the answer to a real request. Any 5xx but a transient one may be that request's own fault.
    pub fn answered(&self, name: &str, answer: &Answer) {
        match answer {
            Answer::Done => self.record(name, None, false),
            Answer::Transient { why, .. } => self.record(name, Some(why), false),
            _ => {}
        }
    }

    /// Whether one of these is down. It probes them, since a breaker may not show that yet.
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
        let Some(dependency) = self.dependency(name) else {
            return false;
        };
        let Dependency { probe, state, .. } = &*dependency;
        let result = match probe.call(probe.request(Method::GET, probe.token().as_ref())).await {
            Answer::Done => Ok(None),
            Answer::Transient { why, .. } => Ok(Some(why)),
            Answer::Failed(status) => Ok(Some(status.to_string())),
            Answer::Unauthorized => Err(reqwest::StatusCode::UNAUTHORIZED),
            Answer::Refused(status) => Err(status),
        };
        let was_mute = std::mem::replace(&mut state.lock().is_mute, result.is_err());
        match &result {
            Ok(failure) => self.record(name, failure.as_deref(), true),
            Err(_) if was_mute => {}
            Err(status) => {
                let message = format!(
                    "its probe gets {status}, which can neither open nor close its breaker; check probe and bearer_token"
                );
                self.raise(EventKind::Error, name, message);
            }
        }
        matches!(result, Ok(Some(_)))
    }

    /// Probes each dependency while it has no other traffic, and while it is open.
    pub async fn keep_probing(self: Arc<Self>) -> Infallible {
        let mut dependencies = self.dependencies.subscribe();
        loop {
            let mut probes = tokio::task::JoinSet::new();
            for (name, dependency) in &dependencies.borrow_and_update().0 {
                let state = dependency.state.lock();
                gauge!("riprap_dependency_up", "dependency" => name.clone()).set(u8::from(!state.ring.is_open()));
                probes.spawn(self.clone().keep_probing_one(name.clone(), dependency.clone()));
            }
            let _ = dependencies.changed().await;
        }
    }

    async fn keep_probing_one(self: Arc<Self>, name: String, dependency: Arc<Dependency>) {
        let (mut rng, mut last_heard) = (fastrand::Rng::new(), None);
        loop {
            let news = {
                let state = dependency.state.lock();
                state.latest.map(|(at, _)| at).filter(|at| Some(*at) > last_heard && !state.ring.is_open())
            };
            if news.is_none() {
                self.probe(&name).await;
            }
            let heard = *last_heard.insert(news.unwrap_or_else(Instant::now));
            sleep_until((heard + jitter(dependency.interval, PROBE_JITTER, &mut rng)).into()).await;
        }
    }

    fn record(&self, name: &str, failure: Option<&str>, is_probe: bool) {
        let Some(dependency) = self.dependency(name) else {
            return;
        };
        let (mut state, now) = (dependency.state.lock(), Instant::now());
        if failure.is_some() || state.ring.is_open() {
            state.troubled = Some(now);
        }
        state.latest = Some((now, failure.is_some()));
        let has_flipped = state.ring.record(failure.is_some(), is_probe);
        if failure.is_some() || !state.ring.is_open() {
            state.last_error = failure.map(String::from);
        }
        if !has_flipped {
            return;
        }
        state.since = now;
        gauge!("riprap_dependency_up", "dependency" => name.to_owned()).set(u8::from(failure.is_none()));
        match failure {
            Some(why) => self.raise(EventKind::ConnectionFailed, name, format!("its breaker has opened: {why}")),
            None => self.raise(EventKind::ConnectionRestored, name, "its breaker has closed".into()),
        }
        drop(state);
        self.changes.send_replace(());
    }
}
