//! A queue, and the limits that a policy can give it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::amqp::broker::DeliveryLimits;
use crate::amqp::repeats::CrashCount;

#[derive(Clone, Copy, Default)]
pub struct Limits {
    /// How often a message may come back.
    pub deliveries: Option<u32>,
    /// No argument shows that limit.
    pub is_by_policy: bool,
    /// How many messages may be ready. The head is dropped to make room.
    pub length: Option<usize>,
    /// How long the queue lives with nothing using it.
    pub expires: Option<Duration>,
}

pub struct Stored {
    pub body: String,
    pub returns: u32,
    /// It is riprap's copy of a message that a client has had.
    pub was_delivered: bool,
    pub crash_count: Option<CrashCount>,
}

#[derive(Default)]
pub struct Queue {
    limits: Limits,
    ready: VecDeque<Stored>,
    unused_since: Option<Instant>,
    dropped: Vec<String>,
}

impl Queue {
    pub fn with(limits: Limits) -> Self {
        Self { limits, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.ready.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.limits.length.is_some_and(|length| self.ready.len() >= length)
    }

    pub fn counts_deliveries(&self) -> bool {
        self.limits.deliveries.is_some()
    }

    /// What the parker can read of its limit.
    pub fn delivery_limits(&self) -> DeliveryLimits {
        let own = self.limits.deliveries.filter(|_| !self.limits.is_by_policy).map(u64::from);
        DeliveryLimits { may_apply: self.counts_deliveries(), own, default: None }
    }

    /// The bodies that its limits have cost.
    pub fn dropped(&self) -> &[String] {
        &self.dropped
    }

    pub fn publish(&mut self, body: String) {
        self.publish_copy(body, false, None);
    }

    pub fn publish_copy(&mut self, body: String, was_delivered: bool, crash_count: Option<CrashCount>) {
        if self.is_full() {
            self.dropped.extend(self.ready.pop_front().map(|it| it.body));
        }
        self.ready.push_back(Stored { body, returns: 0, was_delivered, crash_count });
    }

    pub fn take(&mut self) -> Option<Stored> {
        self.ready.pop_front()
    }

    pub fn requeue(&mut self, mut message: Stored) {
        message.returns += 1;
        match self.limits.deliveries {
            Some(limit) if message.returns > limit => self.dropped.push(message.body),
            _ => self.ready.push_front(message),
        }
    }

    /// Time has passed, during which something may have used the queue.
    pub fn age(&mut self, is_used: bool, now: Instant) {
        self.unused_since = self.unused_since.or(Some(now)).filter(|_| !is_used);
        if self.unused_since.zip(self.limits.expires).is_some_and(|(since, expires)| now - since > expires) {
            self.dropped.extend(self.ready.drain(..).map(|it| it.body));
        }
    }
}
