//! The consumers that the broker has accepted on one channel.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::incoming;
use super::prefetch::Prefetch;
use super::stream::{Resume, StreamPosition};
use crate::amqp::resume::steps::Steps;
use crate::amqp::resume::topology::{Name, Topology};
use crate::amqp::wire::{Method, STREAM_OFFSET, Table, flag};

#[derive(Default)]
pub struct Consumers {
    by_tag: BTreeMap<Name, Consumer>,
    /// By tag, for those that read a stream or may do so. If there are none, deliveries need not be parsed.
    streams: BTreeMap<Name, StreamPosition>,
    started: u64,
    exclusive: usize,
}

struct Consumer {
    queue: Name,
    flags: u8,
    arguments: Box<[u8]>,
    /// The channel's prefetch when the consumer started.
    prefetch: Prefetch,
    /// Consumers are restored in this order.
    rank: u64,
}

impl Consumer {
    fn is_exclusive(&self) -> bool {
        self.flags & flag::consume::EXCLUSIVE != 0
    }
}

impl Consumers {
    pub fn is_empty(&self) -> bool {
        self.by_tag.is_empty()
    }

    #[inline]
    pub fn has_exclusive(&self) -> bool {
        self.exclusive > 0
    }

    pub fn insert(&mut self, consume: Method<'_>, prefetch: Prefetch, topology: &mut Topology, now: Instant) {
        let Method::Consume { queue, consumer: tag, flags, arguments, .. } = consume else { return };
        topology.consumed(queue);
        if arguments.get(STREAM_OFFSET).is_some() {
            topology.set_stream(queue, true);
        }
        // A stream refuses a consumer that has no acks or no prefetch.
        let may_be_stream = flags & flag::consume::NO_ACK == 0 && !prefetch.is_unlimited();
        if arguments.get(STREAM_OFFSET).is_some() || topology.is_stream(queue).unwrap_or(may_be_stream) {
            self.streams.insert(tag.into(), StreamPosition::new(arguments, now));
        }
        self.started += 1;
        let consumer =
            Consumer { queue: queue.into(), flags, arguments: arguments.0.into(), prefetch, rank: self.started };
        self.exclusive += usize::from(consumer.is_exclusive());
        self.by_tag.insert(tag.into(), consumer);
    }

    /// Returns the consumer's queue.
    pub fn remove(&mut self, tag: &[u8]) -> Option<Name> {
        let consumer = self.by_tag.remove(tag)?;
        self.streams.remove(tag);
        self.exclusive -= usize::from(consumer.is_exclusive());
        Some(consumer.queue)
    }

    /// The channel has closed.
    pub fn end(self, topology: &mut Topology) {
        self.by_tag.values().for_each(|consumer| topology.unconsumed(&consumer.queue));
    }

    /// `frames` are a message's first frames.
    #[inline]
    pub fn delivered(&mut self, frames: &[u8], topology: &mut Topology) {
        if !self.streams.is_empty()
            && let Some(tag) = incoming::consumer(frames)
            && let Some(position) = self.streams.get_mut(tag)
            && let Some(header) = incoming::header(frames)
            && !position.delivered(header.headers())
        {
            self.streams.remove(tag);
            self.by_tag.get(tag).inspect(|consumer| topology.set_stream(&consumer.queue, false));
        }
    }

    /// The broker's channel is lost. It was last known to work at `heard_at`.
    pub fn interrupted(&mut self, heard_at: Instant) {
        self.streams.values_mut().for_each(|position| position.interrupted(heard_at));
    }

    /// The queues that may be streams.
    pub fn queues_to_probe(&self, topology: &Topology) -> BTreeSet<Name> {
        let queues = self.streams.keys().filter_map(|tag| Some(&self.by_tag.get(tag)?.queue));
        queues.filter(|queue| topology.is_stream(queue).is_none()).cloned().collect()
    }

    /// Each queue once, starting with that of the consumer that is restored first.
    pub fn queues(&self) -> Vec<&Name> {
        let mut seen = BTreeSet::new();
        self.in_order().map(|(_, consumer)| &consumer.queue).filter(|queue| seen.insert(*queue)).collect()
    }

    pub fn tags_of(&self, queues: &BTreeSet<Name>) -> Vec<Name> {
        self.by_tag.iter().filter(|(_, it)| queues.contains(&it.queue)).map(|(tag, _)| tag.clone()).collect()
    }

    /// The stream consumers that cannot go on without risking a gap.
    pub fn tags_with_gaps(&mut self, topology: &Topology, now: Instant) -> Vec<Name> {
        let is_stream =
            |tag: &Name| self.by_tag.get(tag).is_some_and(|it| topology.is_stream(&it.queue) != Some(false));
        self.streams.retain(|tag, _| is_stream(tag));
        let gaps = self.streams.iter().filter(|(_, it)| matches!(it.resume(Table::default(), now), Resume::Gap));
        gaps.map(|(tag, _)| tag.clone()).collect()
    }

    /// A refused consumer is restored first next time, so that the others do not get messages and lose them again.
    pub fn refused(&mut self, tag: &[u8]) {
        if let Some(consumer) = self.by_tag.get_mut(tag) {
            consumer.rank = 0;
        }
    }

    /// Adds the requests that restore them. `current` follows the broker's limits, and `latest` is the client's.
    pub fn restore(&self, current: &mut Prefetch, latest: Prefetch, steps: &mut Steps, now: Instant) {
        for (tag, consumer) in self.in_order() {
            current.change(consumer.prefetch.for_restoring(latest), steps);
            let arguments = Table(&consumer.arguments);
            let resume = self.streams.get(tag).map(|position| position.resume(arguments, now));
            let arguments = if let Some(Resume::From(moved)) = &resume { moved.as_table() } else { arguments };
            steps.push(Method::Consume {
                ticket: 0,
                queue: &consumer.queue,
                consumer: tag,
                flags: consumer.flags,
                arguments,
            });
        }
    }

    /// Those likeliest to be refused come first: the old connection may still hold an exclusive consumer's place.
    fn in_order(&self) -> impl Iterator<Item = (&Name, &Consumer)> {
        let mut consumers = Vec::from_iter(&self.by_tag);
        consumers.sort_by_key(|(_, it)| (it.rank != 0, !it.is_exclusive(), it.rank));
        consumers.into_iter()
    }
}
