//! Queue to HTTP: riprap as the consumer, with the same retries, breakers and parking.
//!
//! The [`docket`] decides, without I/O, which message is posted when. A [`shift`] drives it for the
//! life of one broker connection. Ending a shift hands every unsettled message back in order.

mod docket;
mod post;
mod shift;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use post::Poster;
use shift::Shift;

use crate::amqp::broker::{self, Dialler, Login, Options, Subscription, Url};
use crate::amqp::parking::Site;
use crate::amqp::retry::{Policy, QueueKind, Rules};
use crate::config::{self, ServerTls, Settings, TlsMode};
use crate::health::{Endpoint, EndpointError, EventKind, Health};
use crate::net::tls::TlsError;
use crate::resilience::Backoff;

/// With its jitter, a pause before the broker is dialled again is at most 1 s.
const REDIAL: Backoff =
    Backoff { first: Duration::from_millis(100), max: Duration::from_millis(800), multiplier: 2.0, jitter: 0.25 };

#[derive(Debug, thiserror::Error)]
#[error("the forward of queue {queue:?}: {fault}")]
pub struct SetupError {
    queue: String,
    fault: Fault,
}

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("url: {0}")]
    Url(&'static str),
    #[error(
        "riprap could neither retry nor park for it; choose a durable queue that is not a dead-letter queue and has no `retry = false`"
    )]
    Untouched,
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Endpoint(#[from] EndpointError),
}

pub struct Forwarder {
    poster: Arc<Poster>,
    policy: Arc<Policy>,
    concurrency: usize,
    order_by: Option<String>,

    login: Arc<Login>,
    site: Site,
}

impl Forwarder {
    /// Reads the files that the settings name, and opens no socket.
    pub fn new(forward: &config::Forward, settings: &Settings, health: Arc<Health>) -> Result<Self, SetupError> {
        Self::set_up(forward, settings, health).map_err(|fault| SetupError { queue: forward.queue.clone(), fault })
    }

    fn set_up(forward: &config::Forward, settings: &Settings, health: Arc<Health>) -> Result<Self, Fault> {
        let amqp = settings.amqp.clone().unwrap_or_default();
        let queue = forward.queue.as_bytes();
        let mut policy = Rules::new(&amqp).policy(queue, QueueKind::default()).ok_or(Fault::Untouched)?;

        policy.depends_on.extend(forward.dependency.clone());
        let url: Url = forward.url.expose().parse().map_err(Fault::Url)?;
        let mode = if url.is_tls { TlsMode::VerifyFull } else { TlsMode::Disable };
        let dialler = Dialler::new(vec![url.address], &ServerTls { mode, ca: forward.ca.clone() })?;
        let endpoint =
            Endpoint::new(&forward.to, forward.dependency.as_ref().and_then(|name| settings.dependencies.get(name)))?;
        Ok(Self {
            poster: Arc::new(Poster::new(endpoint, forward, health.clone())),
            policy: Arc::new(policy),
            concurrency: forward.concurrency,
            order_by: forward.order_by.clone(),

            login: Arc::new(url.login),
            site: Site { dialler: Arc::new(dialler), health, meters: Arc::default() },
        })
    }

    pub async fn serve(self) -> Infallible {
        let (mut rng, mut failures, mut trouble) = (Rng::new(), 0, None);
        loop {
            let outcome = match self.subscribe().await {
                Ok(subscription) => {
                    if trouble.take().is_some() {
                        self.poster.raise(EventKind::ConnectionRestored, "forwarding again".into());
                    }
                    failures = 0;
                    Shift::new(&self, subscription).work().await
                }
                Err(error) => Err(error),
            };
            let Err(error) = outcome else { continue };
            let kind = if matches!(error, broker::Error::Refused { code: 403.., .. }) {
                EventKind::Error
            } else {
                EventKind::ConnectionFailed
            };
            if trouble.replace(kind) != Some(kind) {
                self.poster.raise(kind, format!("cannot consume, and will keep trying: {error}"));
            }
            tokio::time::sleep(REDIAL.pause(failures, &mut rng)).await;
            failures = failures.saturating_add(1);
        }
    }

    async fn subscribe(&self) -> Result<Subscription, broker::Error> {
        let options = Options { name: "riprap forward", patience: Duration::ZERO, on_blocked: Box::new(drop) };
        let connection = broker::Connection::open(&self.site.dialler, &self.login, options).await?;
        // Messages that wait must not take the places of those that could be posted.
        let prefetch =
            if self.policy.ordered { 1 } else { self.concurrency.saturating_add(self.policy.retries.max_waiting) };
        Subscription::new(connection, &self.policy.queue, prefetch.try_into().unwrap_or(u16::MAX)).await
    }

    fn is_paused(&self) -> bool {
        self.policy.depends_on.iter().any(|name| self.site.health.is_open(name)) || self.poster.awaits_token()
    }
}
