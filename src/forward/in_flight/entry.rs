//! One message of a forward: how far its posting has come, and how the broker keeps it safe meanwhile.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Key;
use super::streak::Evidence;
use crate::amqp::Message;
use crate::amqp::parking::{PARKING_GRACE, Symptom};
use crate::amqp::retry::{Attempts, Cause};

/// A copy expires later than its original by the time that publishing it took.
const COPY_EXPIRY_MARGIN: Duration = Duration::from_secs(1);

pub(super) struct Entry {
    pub message: Arc<Message>,
    pub key: Key,
    pub received: Instant,
    pub expiry: Option<Instant>,
    pub attempts: Attempts,
    /// It has counted toward a streak of failures, which a message does only once.
    pub is_suspect: bool,
    /// It has been parked before, so its failures say nothing about the endpoint.
    pub was_replayed: bool,
    pub first_failure: Option<Instant>,
    pub last_symptom: Option<Symptom>,
    pub state: PostState,
    pub at_broker: BrokerState,
}

pub(super) enum PostState {
    /// Not posted yet.
    New,
    Posting,
    /// The cause is `None` if the failure used no retry.
    Backoff {
        cause: Option<Cause>,
        until: Instant,
    },
    /// Its pause is over.
    Due,
    GivenUp {
        cause: Cause,
        at: Instant,
    },
    /// Dropping the copy cancels the parker's job.
    Parking {
        since: Instant,
        _copy: Arc<Message>,
    },
}

/// An unacked delivery.
#[derive(Clone, Copy)]
pub(super) struct Hold {
    pub tag: u64,
    /// `max_hold`.
    pub until: Option<Instant>,
    /// It is a copy that names its entry, so it is recognised if the broker redelivers it.
    pub is_copy: bool,
}

pub(super) enum BrokerState {
    Held(Hold),
    /// A copy is on its way to the tail of the queue. The broker may deliver it before it confirms it.
    Copying {
        original: Hold,
        arrived: Option<Hold>,
        copy: Arc<Message>,
    },
    /// The original is acked, and its copy is in the queue.
    Copied,
}

impl Entry {
    /// When something next happens to it without an answer from anyone.
    pub fn due(&self) -> Option<Instant> {
        let own = match self.state {
            PostState::Backoff { until: at, .. } | PostState::GivenUp { at, .. } => Some(at),
            _ => None,
        };
        [own, self.end_of_hold(), self.end_of_life()].into_iter().flatten().min()
    }

    pub fn is_past_hold(&self, now: Instant) -> bool {
        self.end_of_hold().is_some_and(|end| end <= now)
    }

    pub fn is_expired(&self, now: Instant) -> bool {
        self.end_of_life().is_some_and(|end| end <= now)
    }

    /// Whether neither the endpoint nor the parker is working on it.
    pub fn is_idle(&self) -> bool {
        matches!(self.state, PostState::New | PostState::Backoff { .. } | PostState::Due)
    }

    /// Whether the broker will deliver it with its entry's id, once the present connection has ended.
    pub fn has_copy(&self) -> bool {
        matches!(
            self.at_broker,
            BrokerState::Copied
                | BrokerState::Held(Hold { is_copy: true, .. })
                | BrokerState::Copying { original: Hold { is_copy: true, .. }, .. }
        )
    }

    /// What its failure adds to a streak.
    pub fn count_as(&mut self, evidence: Evidence) -> Evidence {
        if std::mem::replace(&mut self.is_suspect, true) { Evidence::None } else { evidence }
    }

    /// The tags of its unacked deliveries.
    pub fn tags(&self) -> impl Iterator<Item = u64> + use<> {
        let holds = match self.at_broker {
            BrokerState::Held(hold) => [Some(hold), None],
            BrokerState::Copying { original, arrived, .. } => [Some(original), arrived],
            BrokerState::Copied => [None, None],
        };
        holds.into_iter().flatten().map(|hold| hold.tag)
    }

    fn end_of_hold(&self) -> Option<Instant> {
        let BrokerState::Held(Hold { until: Some(end), .. }) = self.at_broker else { return None };
        match self.state {
            PostState::Posting => None,
            PostState::Parking { since, .. } => Some(end.max(since + PARKING_GRACE)),
            _ => Some(end),
        }
    }

    fn end_of_life(&self) -> Option<Instant> {
        let holds_copy = self.has_copy() && self.tags().next().is_some();
        let margin = if holds_copy { COPY_EXPIRY_MARGIN } else { Duration::ZERO };
        self.expiry.filter(|_| self.is_idle())?.checked_add(margin)
    }
}
