//! Posting one message, and deciding whose fault a failure is.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use reqwest::Method;

use super::docket::{Post, Verdict};
use crate::amqp::retry::{ATTEMPT_HEADER, Cause};
use crate::amqp::wire::{Header, Property};
use crate::config::{self, Secret};
use crate::health::{Answer, Endpoint, EventKind, Health};

/// How long a token that got a 401 is left unused, unless it changes.
const TOKEN_REST: Duration = Duration::from_secs(60);

/// A property may hold any bytes, and a header may not.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
const HEADERS: [(Property, &str); 3] = [
    (Property::ContentType, "content-type"),
    (Property::ContentEncoding, "content-encoding"),
    (Property::MessageId, "x-riprap-message-id"),
];

pub(super) struct Poster {
    endpoint: Endpoint,
    queue: String,
    dependency: Option<String>,
    health: Arc<Health>,
    /// The token that got a 401, and when it may be tried again.
    refused_token: Mutex<Option<(Option<Secret>, Instant)>>,
}

impl Poster {
    pub fn new(endpoint: Endpoint, forward: &config::Forward, health: Arc<Health>) -> Self {
        let (queue, dependency) = (forward.queue.clone(), forward.dependency.clone());
        Self { endpoint, queue, dependency, health, refused_token: Mutex::default() }
    }

    pub async fn post(&self, post: Post) -> Verdict {
        let token = self.endpoint.token();
        let mut request =
            self.endpoint.request(Method::POST, token.as_ref()).header(ATTEMPT_HEADER, post.attempts.deliveries());
        let properties = Header::parse(post.message.header()).unwrap_or_default();
        for (value, name) in HEADERS.iter().filter_map(|(property, name)| Some((properties.get(*property)?, *name))) {
            request = request.header(name, percent_encode(value, ESCAPED).to_string());
        }
        let answer = self.endpoint.call(request.body(post.message.body().to_vec())).await;
        tracing::debug!(queue = self.queue, attempt = post.attempts.deliveries(), ?answer, "posted a message");

        let was_open = self.dependency.as_ref().is_some_and(|name| self.health.is_open(name));
        self.dependency.iter().for_each(|name| self.health.answered(name, &answer));
        let (cause, retry_after) = match answer {
            Answer::Done => return Verdict::Done,
            Answer::Unauthorized => {
                self.refuse_token(token);
                return Verdict::Excused;
            }
            _ if was_open => return Verdict::Excused,
            Answer::Transient { retry_after, .. } => (Cause::Patient, retry_after),
            Answer::Failed(_) => (Cause::Quick, None),
            Answer::Refused(_) => (Cause::Rejected, None),
        };
        // An outage can use up a message's retries before it has outweighed the good results in the ring.
        if let Some(name) = self
            .dependency
            .as_ref()
            .filter(|_| post.attempts.is_spent(cause, &post.policy.retries) && cause != Cause::Rejected)
            && (self.health.is_open(name) || self.health.probe(name).await)
        {
            return Verdict::Excused;
        }
        Verdict::Failed { cause, retry_after }
    }

    /// Whether forwarding has stopped for a 401, and the token is still the one that got it.
    pub fn awaits_token(&self) -> bool {
        let mut refused = self.refused_token.lock();
        refused.take_if(|(token, until)| {
            *until <= Instant::now()
                || self.endpoint.token().as_ref().map(Secret::expose) != token.as_ref().map(Secret::expose)
        });
        refused.is_some()
    }

    fn refuse_token(&self, token: Option<Secret>) {
        if self.refused_token.lock().replace((token, Instant::now() + TOKEN_REST)).is_none() {
            let message =
                "the endpoint answered 401, so forwarding stops until the bearer token changes or a minute has passed";
            self.raise(EventKind::Error, message.into());
        }
    }

    pub fn raise(&self, kind: EventKind, message: String) {
        self.health.raise(kind, &self.queue, message);
    }
}
