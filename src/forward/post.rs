//! Posts one message, and classifies the response.

use std::time::{Duration, Instant};

use reqwest::header::CONTENT_LENGTH;
use reqwest::{Method, StatusCode};

use super::in_flight::{Failure, PostOutcome};
use super::{Shared, headers};
use crate::amqp::Message;
use crate::amqp::parking::Symptom;
use crate::amqp::retry::{ATTEMPT_HEADER, Cause};
use crate::config::Secret;
use crate::health::{Answer, EventKind};

/// How long a token that got a 401 is left unused, unless it changes.
const TOKEN_RETRY: Duration = Duration::from_secs(60);

/// The endpoint has read the message and found fault with it. Any other refusal could come from a bad deploy.
const INVALID: [StatusCode; 4] =
    [StatusCode::BAD_REQUEST, StatusCode::CONFLICT, StatusCode::PAYLOAD_TOO_LARGE, StatusCode::UNPROCESSABLE_ENTITY];

/// A token that got a 401.
pub(super) struct RefusedToken {
    token: Option<Secret>,
    until: Instant,
}

impl Shared {
    pub(super) async fn post(&self, id: u64, message: &Message, attempt: u32) -> PostOutcome {
        let token = self.endpoint.token();
        let request = self.endpoint.request(Method::POST).headers(headers::describe(message));
        // reqwest omits a length of 0, which some servers require.
        let request = request.header(ATTEMPT_HEADER, attempt).header(CONTENT_LENGTH, message.body().len());
        let (answer, response) = self.endpoint.call(request.body(message.body().to_vec()), token.as_ref()).await;
        tracing::debug!(queue = self.settings.queue, attempt, ?answer, "posted a message");

        let was_outage = self.has_outage();
        if let Some(name) = &self.settings.dependency {
            self.services.health.answered(name, id, &answer).await;
        }
        let is_invalid = matches!(answer, Answer::Refused(status) if INVALID.contains(&status));
        let (cause, retry_after, why) = match answer {
            Answer::Done => {
                let status = &mut *self.status.lock();
                (status.delivered, status.failures) = (status.delivered + 1, 0);
                return PostOutcome::Done;
            }
            Answer::Unauthorized => {
                self.refuse(token);
                return PostOutcome::Unauthorized;
            }
            Answer::Transient { why, retry_after } => (Cause::Patient, retry_after, why),
            Answer::Failed(status) => (Cause::Quick, None, status.to_string()),
            Answer::Refused(status) => (Cause::Rejected, None, status.to_string()),
        };
        let symptom = Some(response.map_or_else(|| Symptom::NoResponse(why.clone()), Symptom::Response));
        self.status.lock().post_failed(why);
        if was_outage {
            PostOutcome::DependencyDown
        } else {
            PostOutcome::Failed(Failure { cause, is_invalid, retry_after, symptom })
        }
    }

    /// Whether the breaker of one of the queue's dependencies is open.
    pub(super) fn has_outage(&self) -> bool {
        self.policy.depends_on.iter().any(|name| self.services.health.is_open(name))
    }

    /// Whether forwarding has stopped for a 401, and the token is still the one that got it.
    pub(super) fn awaits_token(&self) -> bool {
        let mut refused = self.refused.lock();
        refused.take_if(|refused| refused.until <= Instant::now() || !self.is_current(refused.token.as_ref()));
        refused.is_some()
    }

    fn is_current(&self, token: Option<&Secret>) -> bool {
        self.endpoint.token().as_ref().map(Secret::expose) == token.map(Secret::expose)
    }

    fn refuse(&self, token: Option<Secret>) {
        let refused = RefusedToken { token, until: Instant::now() + TOKEN_RETRY };
        if self.is_current(refused.token.as_ref()) && self.refused.lock().replace(refused).is_none() {
            let message =
                "the endpoint answered 401, so forwarding stops until the bearer token changes or a minute has passed";
            self.status.lock().last_error = Some(message.into());
            self.raise(EventKind::Error, message.into());
        }
    }
}
