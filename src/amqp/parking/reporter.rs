//! Reports what parking has done: to the owner of the message, and in events and metrics.

use std::time::Instant;

use tokio::sync::mpsc::UnboundedSender;

use super::{Job, Outcome, Services};
use crate::amqp::QueueMetrics;
use crate::amqp::broker::{Error, Login};
use crate::amqp::retry::Policy;
use crate::amqp::wire::{MAX_NAME, text};
use crate::health::{EventKind, Problem, ProblemGuard};

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error(transparent)]
    Broker(#[from] Error),
    #[error("the broker would not store the copy; the queue may be full")]
    NotStored,
    #[error(
        "the queue is full, and its policy would drop the oldest message; replay or purge it, or change the policy"
    )]
    WouldDisplace,
    #[error("that name is over {MAX_NAME} bytes; shorten dead_letter_suffix")]
    NameTooLong,
}

pub(super) struct Reporter<T> {
    services: Services,
    outcomes: UnboundedSender<(T, Outcome)>,
}

impl<T: Copy> Reporter<T> {
    pub fn new(services: Services, outcomes: UnboundedSender<(T, Outcome)>) -> Self {
        Self { services, outcomes }
    }

    pub fn send(&self, job: &Job<T>, outcome: Outcome) {
        // Sending fails only when the owner has gone, and the broker then requeues the message.
        let _ = self.outcomes.send((job.id, outcome));
    }

    pub fn parked(&self, job: &Job<T>, name: &str, rejects: bool) {
        let Some(reason) = job.task.reason() else { return };
        self.services.metrics.parked(&QueueMetrics::of(&job.login.vhost, &job.policy.queue), reason.cause);
        let (cause, deliveries) = (reason.cause.name(), reason.deliveries);
        let message = format!("parked a message in {name} at attempt {deliveries} ({cause})");
        self.services.health.raise(EventKind::MessageParked, &text(&job.policy.queue), message);
        self.send(job, Outcome::Parked { rejects });
    }

    pub fn displaced(&self, name: &str, length: u32, is_saved: bool) {
        let fate = if is_saved { ", which riprap has sent back to its queue" } else { "" };
        let message = format!(
            "{name} stayed at {length} messages when one was parked; unless somebody removed one just then, a \
             policy's max-length dropped the oldest{fate}"
        );
        self.services.health.raise(EventKind::ParkedMessagesGone, name, message);
    }

    pub fn failed(&self, failure: &Failure, name: &str, policy: &Policy, login: &Login) -> ProblemGuard {
        let remedy = match failure {
            Failure::Broker(error) if error.is_forbidden() => {
                let user = login.user().map_or("the client's user".into(), text);
                format!(
                    "; in virtual host {}, grant {user} write permission on amq.default, and \
                     either grant it configure permission on {name} or declare that queue yourself",
                    text(&login.vhost),
                )
            }
            _ => String::new(),
        };
        self.services.metrics.parking_failed(&QueueMetrics::of(&login.vhost, &policy.queue));
        let message = format!(
            "cannot park a message in {name}, so it stays unacknowledged while riprap tries again: {failure}{remedy}"
        );
        let (health, queue) = (&self.services.health, text(&policy.queue));
        health.events.raise(EventKind::Error, &queue, message.clone());
        health.problems.begin(Problem::ParkingFails { queue: queue.into() }, &message, Instant::now())
    }
}
