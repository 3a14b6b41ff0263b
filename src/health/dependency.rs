//! An HTTP dependency: its breaker, and the probes that keep that true when no request does.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::gauge;
use parking_lot::Mutex;
use reqwest::Method;
use tokio::time::sleep_until;

use super::{Answer, Endpoint, EndpointError, EventKind, Health};
use crate::config;
use crate::resilience::{Ring, Thresholds, jitter};

const PROBE_JITTER: f64 = 0.1;

pub(super) struct Dependency {
    probe: Endpoint,
    interval: Duration,
    state: Mutex<State>,
}

struct State {
    ring: Ring,
    /// When the latest result came, and whether it was a failure.
    latest: Option<(Instant, bool)>,
    /// When it last failed, or was last open.
    troubled: Option<Instant>,
    /// The latest probe's answer said nothing, and that has been reported.
    is_mute: bool,
}

impl Dependency {
    pub fn new(settings: &config::Dependency) -> Result<Self, EndpointError> {
        let &config::Dependency { window, min_results, failure_ratio, successes_to_close, interval, .. } = settings;
        let ring = Ring::new(Thresholds { window, min_results, failure_ratio, successes_to_close });
        let state = Mutex::new(State { ring, latest: None, troubled: None, is_mute: false });
        Ok(Self { probe: Endpoint::new(&settings.probe, Some(settings))?, interval, state })
    }

    pub fn is_open(&self) -> bool {
        self.state.lock().ring.is_open()
    }

    pub fn is_doubtful(&self) -> bool {
        self.state.lock().latest.is_some_and(|(_, failed)| failed)
    }

    pub fn failed_since(&self, since: Instant) -> bool {
        let state = self.state.lock();
        state.ring.is_open() || state.troubled >= Some(since)
    }
}

impl Health {
    /// Takes in the answer to a real request. Any 5xx but a transient one may be that request's own fault.
    pub fn answered(&self, name: &str, answer: &Answer) {
        match answer {
            Answer::Done => self.record(name, None, false),
            Answer::Transient { why, .. } => self.record(name, Some(why), false),
            _ => {}
        }
    }

    /// Probes a dependency now, and says whether that failed.
    pub async fn probe(&self, name: &str) -> bool {
        let Some(Dependency { probe, state, .. }) = self.dependencies.get(name) else {
            return false;
        };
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
        let mut probes = tokio::task::JoinSet::new();
        for name in self.dependencies.keys() {
            gauge!("riprap_dependency_up", "dependency" => name.clone()).set(1);
            probes.spawn(self.clone().keep_probing_one(name.clone()));
        }
        std::future::pending().await
    }

    async fn keep_probing_one(self: Arc<Self>, name: String) {
        let Some(dependency) = self.dependencies.get(&name) else {
            return;
        };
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
        let Some(dependency) = self.dependencies.get(name) else {
            return;
        };
        let (mut state, now) = (dependency.state.lock(), Instant::now());
        if failure.is_some() || state.ring.is_open() {
            state.troubled = Some(now);
        }
        state.latest = Some((now, failure.is_some()));
        if !state.ring.record(failure.is_some(), is_probe) {
            return;
        }
        gauge!("riprap_dependency_up", "dependency" => name.to_owned()).set(u8::from(failure.is_none()));
        match failure {
            Some(why) => self.raise(EventKind::ConnectionFailed, name, format!("its breaker has opened: {why}")),
            None => self.raise(EventKind::ConnectionRestored, name, "its breaker has closed".into()),
        }
        drop(state);
        self.changes.send_replace(());
    }
}
