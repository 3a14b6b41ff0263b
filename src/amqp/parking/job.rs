//! What a parker is asked to do with a message, and what it answers.

use std::sync::{Arc, Weak};
use std::time::Instant;

use super::{ParkReason, format};
use crate::amqp::broker::{DeliveryLimits, Login};
use crate::amqp::message::Message;
use crate::amqp::retry::Policy;

pub struct Job<T> {
    /// Returned with each outcome.
    pub id: T,
    /// Dropping the message cancels the job.
    pub message: Weak<Message>,
    pub policy: Arc<Policy>,
    pub login: Arc<Login>,
    /// When the broker delivered the message. What was read about its queue before then may be out of date.
    pub received: Instant,
    pub task: Task,
}

#[derive(Clone, Debug)]
pub enum Task {
    /// The message has failed for good.
    Park {
        reason: ParkReason,
        /// The flag in the client's last nack or reject.
        requeue: bool,
        /// A dependency may have caused the failure, so probe the queue's dependencies first.
        may_be_outage: bool,
    },
    /// Give the message back to its queue, without using up one of its deliveries.
    Return {
        /// A copy goes to the tail, so make one only if a requeue would exceed the delivery limit.
        keeps_order: bool,
    },
    /// The same for a client that has crashed or been cut off, which can happen many times in a minute.
    ReturnAfterCrash {
        /// Make a copy only if a requeue could exceed the delivery limit, which a policy may set as low as 1.
        keeps_order: bool,
    },
}

impl Task {
    /// Whether a message that is to go back to a queue with these `limits` must go as a copy.
    pub fn needs_copy(&self, message: &Message, limits: DeliveryLimits) -> bool {
        let has_reached = |limit| limits.may_apply && format::delivery_count(message) >= limit;
        match self {
            Self::Return { keeps_order: true } => limits.own.or(limits.default).is_some_and(has_reached),
            Self::ReturnAfterCrash { keeps_order: true } => has_reached(limits.own.unwrap_or(1)),
            Self::ReturnAfterCrash { .. } => limits.may_apply || format::crash_count(message.header()).is_some(),
            Self::Return { .. } | Self::Park { .. } => limits.may_apply,
        }
    }

    /// Why the message is to be parked, if it is.
    pub fn reason(&self) -> Option<&ParkReason> {
        match self {
            Self::Park { reason, .. } => Some(reason),
            Self::Return { .. } | Self::ReturnAfterCrash { .. } => None,
        }
    }
}

/// Every outcome but `Delayed` ends its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The broker has confirmed the parked copy.
    Parked {
        /// Reject the original instead of acking it, in case a policy gives its queue a dead-letter exchange.
        rejects: bool,
    },
    /// Not parked: the queue has a dead-letter exchange of its own. Reject the message, without requeue.
    DeadLetter,
    /// The broker has confirmed a copy at the tail of the queue. Ack the original.
    Republished,
    /// No copy was needed, or none could be made. Nack the message, with requeue.
    Requeue,
    /// Parking failed, and is retried until the job is cancelled.
    Delayed,
    /// A probe failed, so the message was not parked.
    DependencyDown,
}
