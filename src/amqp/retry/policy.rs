//! Which queues get retries, and with what settings.

use std::iter;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::{Cause, Lifetime, QueueKind};
use crate::amqp::resume::GENERATED_PREFIX;
use crate::config::{self, AutomaticReplay, OnReject, QueueRule, Retries};
use crate::health::Health;

/// Reserved by the broker for server-named queues and direct reply-to.
const RESERVED_PREFIX: &[u8] = b"amq.";

pub struct Rules {
    base: Retries,
    queues: Vec<QueueRule>,
    max_hold: Option<Duration>,
}

pub struct Policy {
    pub queue: Box<[u8]>,
    pub kind: QueueKind,
    pub ordered: bool,
    pub depends_on: Vec<String>,
    pub replay_when_healthy: Option<AutomaticReplay>,
    pub retries: Retries,
    max_hold: Option<Duration>,
}

/// An empty name stands for a server-named queue.
pub fn is_server_named(queue: &[u8]) -> bool {
    queue.is_empty() || queue.starts_with(RESERVED_PREFIX) || queue.starts_with(GENERATED_PREFIX)
}

pub fn is_temporary(queue: &[u8], kind: QueueKind) -> bool {
    is_server_named(queue) || kind.lifetime != Lifetime::Permanent
}

/// Leaves the same margin under a `consumer_timeout` as the default `max_hold` does under the broker's default.
pub fn max_hold_within(consumer_timeout: Duration) -> Duration {
    consumer_timeout * 2 / 3
}

impl Rules {
    pub fn new(settings: &config::Amqp) -> Self {
        Self { base: settings.retries.clone(), queues: settings.queues.clone(), max_hold: settings.max_hold.get() }
    }

    /// `None` for a queue that riprap leaves alone.
    pub fn policy(&self, queue: &[u8], kind: QueueKind) -> Option<Policy> {
        let rule = self.rule(queue);
        let is_passthrough = is_temporary(queue, kind)
            || kind.is_stream
            || rule.is_some_and(|rule| !rule.retry)
            || self.holds_dead_letters(queue);
        (!is_passthrough).then(|| Policy {
            queue: queue.into(),
            kind,
            ordered: rule.is_some_and(|rule| rule.ordered),
            depends_on: rule.map(|rule| rule.depends_on.clone()).unwrap_or_default(),
            replay_when_healthy: rule.and_then(|rule| rule.replay_when_healthy),
            retries: self.retries(queue).clone(),
            max_hold: self.max_hold.into_iter().chain(kind.consumer_timeout.map(max_hold_within)).min(),
        })
    }

    fn rule(&self, queue: &[u8]) -> Option<&QueueRule> {
        self.queues.iter().find(|rule| rule.pattern.matches(queue))
    }

    fn retries(&self, queue: &[u8]) -> &Retries {
        self.rule(queue).map_or(&self.base, |rule| &rule.retries)
    }

    fn holds_dead_letters(&self, queue: &[u8]) -> bool {
        iter::once(&self.base)
            .chain(self.queues.iter().map(|rule| &rule.retries))
            .filter_map(|retries| queue.strip_suffix(retries.dead_letter_suffix.as_bytes()))
            .any(|source| queue.strip_prefix(source) == Some(self.retries(source).dead_letter_suffix.as_bytes()))
    }
}

impl Policy {
    /// Whether, from `since` on, a dependency or Postgres failed, or `address` got an outage error.
    pub fn had_trouble(&self, health: &Health, address: IpAddr, since: Instant) -> bool {
        let has_failed = |name: &String| health.failed_since(name, since) || health.is_failing(name);
        health.postgres_failed_since(address, since) || self.depends_on.iter().any(has_failed)
    }

    /// Whether Postgres or a dependency is failing now.
    pub fn has_outage(&self, health: &Health) -> bool {
        health.has_outage() || health.has_pause() || self.depends_on.iter().any(|name| health.is_failing(name))
    }

    pub fn classify(&self, requeue: bool, had_trouble: bool) -> Cause {
        if had_trouble {
            Cause::Patient
        } else if requeue || self.retries.on_reject == OnReject::Retry {
            Cause::Quick
        } else {
            Cause::Rejected
        }
    }

    /// When `max_hold` ends for a message that the broker delivered at `received`.
    pub fn hold_until(&self, received: Instant) -> Option<Instant> {
        self.max_hold.map(|max_hold| received + max_hold)
    }

    pub fn dead_letter_queue(&self) -> Vec<u8> {
        [&self.queue, self.retries.dead_letter_suffix.as_bytes()].concat()
    }
}
