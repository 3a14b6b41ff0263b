//! Posts a queue's messages to an HTTP endpoint, with the gateway's retries, breakers and parking.
//!
//! [`in_flight`] decides which message is posted when. A consumer [`run`] does its I/O for one broker connection, and
//! [`reconnect`] starts the next run. When the forward stops, [`hand_back`] returns what is left to the queue.

mod copy_headers;
mod hand_back;
mod headers;
mod in_flight;
mod post;
mod queue;
mod reconnect;
mod run;
mod shutdown;
mod status;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use post::RefusedToken;
pub use status::{State, Status};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::amqp::Message;
use crate::amqp::broker::{Dialler, Login, Url};
use crate::amqp::parking::{DeadLetterStatus, Job, KeepAlive, Replayed, Services, Task};
use crate::amqp::retry::{Policy, QueueKind, Rules};
use crate::config::{self, ServerTls, Settings};
use crate::health::{CHECK_TIMEOUT, Endpoint, EventKind, Health, Timestamp};

const NO_RETRIES: &str = "riprap could neither retry nor park for it; \
                          choose a durable queue that is not a dead-letter queue and has no `retry = false`";

#[derive(Debug, thiserror::Error)]
#[error("the forward of queue {queue:?}: {problem}")]
pub struct SetupError {
    queue: String,
    problem: Problem,
}

type Problem = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone)]
pub struct Forwarder(Arc<Shared>);

/// The state that outlives a broker connection.
struct Shared {
    settings: config::Forward,
    policy: Arc<Policy>,
    login: Arc<Login>,
    services: Services,
    keep_alive: KeepAlive,
    endpoint: Endpoint,
    shutdown_timeout: Option<Duration>,
    refused: Mutex<Option<RefusedToken>>,
    status: Mutex<Status>,
    /// Of the latest broker connection.
    silence: Mutex<Option<watch::Receiver<Option<Instant>>>>,
}

impl Forwarder {
    /// Reads the files that the settings name, and opens no socket.
    pub fn new(forward: &config::Forward, settings: &Settings, health: Arc<Health>) -> Result<Self, SetupError> {
        let shared = Shared::new(forward, settings, health);
        Ok(Self(Arc::new(shared.map_err(|problem| SetupError { queue: forward.queue.clone(), problem })?)))
    }

    /// After `stop`, it finishes and acks the running posts, and returns the other messages to the queue.
    pub async fn serve(self, stop: CancellationToken) {
        let keep_alive = &self.0.keep_alive;
        let _guard = keep_alive.dead_letter_queue(&self.0.login, &self.0.policy, Ipv4Addr::UNSPECIFIED.into());
        tokio::select! {
            () = reconnect::run(&self.0, &stop) => {}
            never = keep_alive.run(&self.0.services) => match never {},
        }
        keep_alive.stop().await;
    }

    /// Replays the dead-letter queue of `queue`, if it watches that.
    pub async fn replay(&self, vhost: &str, queue: &str) -> Option<Replayed> {
        self.0.keep_alive.replay(&self.0.services, vhost, queue).await
    }

    pub fn dead_letter_queues(&self) -> Vec<DeadLetterStatus> {
        self.0.keep_alive.dead_letter_queues()
    }

    pub fn status(&self) -> Status {
        let status = self.0.status.lock().clone();
        let silence = self.0.silence.lock().as_ref().and_then(|since| *since.borrow());
        let silence = silence.filter(|since| status.state != State::Disconnected && since.elapsed() >= CHECK_TIMEOUT);
        Status { silent_since: silence.map(Timestamp), ..status }
    }
}

impl Shared {
    fn new(forward: &config::Forward, settings: &Settings, health: Arc<Health>) -> Result<Self, Problem> {
        let rules = Rules::new(&settings.amqp.clone().unwrap_or_default());
        let mut policy = rules.policy(forward.queue.as_bytes(), QueueKind::default()).ok_or(NO_RETRIES)?;
        policy.depends_on.extend(forward.dependency.clone().filter(|name| !policy.depends_on.contains(name)));

        let url: Url = forward.url.expose().parse().map_err(|why| format!("url: {why}"))?;
        let dialler = Dialler::new(vec![url.address], &ServerTls::new(url.tls_mode, forward.ca.clone()))?;
        let dependency = forward.dependency.as_ref().and_then(|name| settings.dependencies.get(name));
        let vhost = String::from_utf8_lossy(&url.login.vhost).into();
        let status = Status { vhost, queue: forward.queue.clone(), to: forward.to.to_string(), ..Status::default() };
        Ok(Self {
            settings: forward.clone(),
            policy: Arc::new(policy),
            login: Arc::new(url.login),
            services: Services::new(dialler, health, Arc::default()),
            keep_alive: KeepAlive::default(),
            endpoint: Endpoint::new(&forward.to, dependency)?,
            shutdown_timeout: settings.runtime.shutdown_timeout.get(),
            refused: Mutex::default(),
            status: Mutex::new(status),
            silence: Mutex::default(),
        })
    }

    /// It leaves out the URL's path and query, which may hold a secret.
    fn name(&self) -> String {
        let origin = url::Url::parse(&self.settings.to.0).map(|url| url.origin().ascii_serialization());
        format!("forward to {}", origin.unwrap_or_default())
    }

    /// The state while connected.
    fn state(&self) -> State {
        if self.awaits_token() {
            State::Unauthorized
        } else if self.has_outage() {
            State::Paused
        } else {
            State::Forwarding
        }
    }

    fn job<T>(&self, id: T, message: &Arc<Message>, received: Instant, task: Task) -> Job<T> {
        let (policy, login) = (self.policy.clone(), self.login.clone());
        Job { id, message: Arc::downgrade(message), policy, login, received, task }
    }

    fn raise(&self, kind: EventKind, message: String) {
        self.services.health.raise(kind, &self.settings.queue, message);
    }
}
