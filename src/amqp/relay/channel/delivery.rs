//! A message that is not settled at the broker.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::settlement::Settlement;
use super::windows::WindowId;
use super::{BrokerTag, Context};
use crate::amqp::message::Message;
use crate::amqp::parking::format;
use crate::amqp::repeats::{CrashCount, Digest, LostDelivery, Suspect};
use crate::amqp::retry::{Attempts, Cause, History, Policy, expiry};

/// Plain data.
pub(super) struct Delivery {
    pub tag: BrokerTag,
    /// `None` for a `basic.get`.
    pub window: Option<WindowId>,
    /// `None` if failures go straight to the broker.
    pub policy: Option<Arc<Policy>>,
    /// `None` without a policy, past `max_memory`, or while the parker has it.
    pub message: Option<Message>,
    pub state: DeliveryState,
    pub attempts: Attempts,
    /// `None` until it fails.
    pub history: Option<Box<History>>,
    pub mark: Option<Box<Mark>>,
    pub redelivered: bool,
    /// It has waited in riprap, so later deliveries may have overtaken it.
    pub is_late: bool,
    /// The client has failed it, so it no longer counts as a message that flows through its window.
    pub has_failed: bool,
    pub received: Instant,
    /// When it was last sent to the client.
    pub sent_at: Instant,
}

/// Something that riprap remembers beyond this delivery, and must update when it is acked.
pub(super) enum Mark {
    /// A client has died holding the message.
    Suspect(Digest, Suspect),
    /// The broker has requeued it.
    Stale(LostDelivery),
}

pub(super) enum DeliveryState {
    /// The client has it.
    Held,
    /// It arrived when the client had no room, or failed while its consumer was paused.
    Deferred,
    /// A client still holds an earlier delivery of it, from a lost broker connection.
    Duplicate(Digest),
    /// It may kill its consumer, so it is delivered alone.
    Suspected {
        is_due: bool,
    },
    Backoff(Failure),
    /// Its pause is over, but the client has no room.
    Due(Failure),
    /// Its consumer may be broken, and is spared it if the queue has other consumers.
    AwaitingCount {
        failure: Failure,
        /// It has no retry left.
        is_last: bool,
    },
    /// It has no retry left, but its consumer may be broken, and another may be restarting.
    AwaitingOtherConsumer(Failure),
    /// It will be parked, unless another replica saw an outage.
    AskingPeers(Failure),
    /// The parker has a weak reference, so dropping the message cancels the job.
    Parking(Failure, Arc<Message>),
    /// Parking has failed. It is tried again for as long as there is memory for the message.
    Unparked(Failure, Option<Arc<Message>>),
    /// The parker is finding a way back to the queue that costs the message no delivery.
    Returning(#[expect(dead_code, reason = "it keeps the parker's job alive")] Arc<Message>),
    /// Settling it now would make the broker send another message to a consumer that is being cancelled.
    Withheld(Settlement),
}

#[derive(Clone, Copy)]
pub(super) struct Failure {
    pub cause: Cause,
    /// The flag in the client's nack or reject.
    pub requeue: bool,
}

impl Delivery {
    pub fn new(tag: BrokerTag, now: Instant) -> Self {
        Self {
            tag,
            window: None,
            policy: None,
            message: None,
            state: DeliveryState::Held,
            attempts: Attempts::default(),
            history: None,
            mark: None,
            redelivered: false,
            is_late: false,
            has_failed: false,
            received: now,
            sent_at: now,
        }
    }

    /// Whether the client has never had it.
    pub fn is_unseen(&self) -> bool {
        self.attempts.deliveries() == 0
    }

    pub fn digest(&self, cx: &Context) -> Option<Digest> {
        Digest::of(&cx.info.login.vhost, &self.policy.as_ref()?.queue, self.message.as_ref()?)
    }

    pub fn suspect(&self) -> Option<&Suspect> {
        if let Mark::Suspect(_, suspect) = self.mark.as_deref()? { Some(suspect) } else { None }
    }

    /// The message, if riprap can copy it and watches its queue for crashes.
    fn watched(&self) -> Option<&Message> {
        let is_watched = self.policy.as_ref().is_some_and(|policy| policy.retries.max_crashes > 0);
        self.message.as_ref().filter(|message| is_watched && message.is_complete())
    }

    /// Whether a quorum queue has counted this many `deliveries` against a message that riprap can copy.
    pub fn has_used(&self, deliveries: u64) -> bool {
        self.watched().is_some_and(|message| format::delivery_count(message) >= deliveries)
    }

    /// Whether a requeue could take it over a delivery limit. Only a declare shows a limit of 0.
    pub fn is_near_limit(&self) -> bool {
        let forbids_requeue = self.policy.as_ref().is_some_and(|policy| policy.kind.forbids_requeue);
        self.has_used(if forbids_requeue { 0 } else { 1 })
    }

    /// What it carries, if it is a copy that was made after a crash.
    pub fn crash_count(&self, cx: &Context) -> Option<CrashCount> {
        let crash_count = format::crash_count(self.watched().filter(|_| self.redelivered)?.header())?;
        (crash_count.check == self.digest(cx)?.check()).then_some(crash_count)
    }

    pub fn keeps_order(&self) -> bool {
        self.policy.as_ref().is_some_and(|policy| policy.ordered || policy.kind.is_single_active)
    }

    pub fn hold_until(&self) -> Option<Instant> {
        self.policy.as_ref()?.hold_until(self.received)
    }

    pub fn expires_at(&self) -> Option<Instant> {
        // If the queue has been declared anew without its limit, a requeue would only bring the message back.
        let millis = self.policy.as_ref().filter(|_| !self.redelivered).and_then(|policy| policy.kind.message_ttl);
        expiry(self.message.as_ref(), millis.map(|millis| Duration::from_millis(millis.into())), self.received)
    }
}

impl DeliveryState {
    /// Whether it goes to the client as soon as that has room.
    pub fn is_ready(&self) -> bool {
        matches!(self, Self::Deferred | Self::Due(_))
    }

    /// Whether it is ready, or held back before it is.
    pub fn awaits_client(&self) -> bool {
        self.is_ready() || self.is_held_back()
    }

    pub fn is_parking_for_crashes(&self) -> bool {
        matches!(self, Self::Parking(Failure { cause: Cause::Crashed, .. }, _))
    }

    pub fn is_held_back(&self) -> bool {
        matches!(self, Self::Duplicate(_) | Self::Suspected { .. })
    }

    /// Whether it waits for the parker or an answer. A cancel does not interrupt that, and a close waits for it.
    pub fn is_leaving(&self) -> bool {
        matches!(self, Self::AwaitingCount { .. } | Self::AskingPeers(_))
            || matches!(self, Self::Parking(..) | Self::Unparked(_, Some(_)) | Self::Returning(_))
    }

    /// Whether it counts as waiting in the status and the metrics.
    pub fn is_failure(&self) -> bool {
        !matches!(self, Self::Held | Self::Deferred | Self::Duplicate(_) | Self::Returning(_) | Self::Withheld(_))
    }
}
