//! Decides how many messages a replay may publish without making their queue drop any.
//!
//! A full queue drops its head and still confirms the publish, and a policy's length limit cannot be read. So only an
//! empty queue is known to have room. A queue that nothing drains is filled further by *probing*: the replay keeps
//! copies of the oldest messages, and checks that the length rose by as many as it published.

use std::time::{Duration, Instant};

use crate::amqp::broker::{BATCH, Depth};

/// Consumers that take no message for this long are taken to be stalled.
const STALL: Duration = Duration::from_secs(2);
/// How long a queue without consumers is watched for a reader that polls with `basic.get`.
const WATCH: Duration = Duration::from_millis(500);
/// The replay stops if the queue gets no shorter for this long.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Publish this many.
    Publish(u32),
    /// Publish at most this many, and check the length.
    Probe(u32),
    /// Wait, in the middle of probing.
    Watch,
    Wait,
    Full,
    NotDraining,
}

pub(super) struct Room {
    /// The queue's `x-max-length`. A policy's may be lower.
    limit: Option<u32>,
    /// The queue's `x-max-length-bytes`.
    byte_limit: Option<usize>,
    /// The queue refuses what it has no room for.
    is_safe: bool,
    /// The length that the queue has if nobody else has used it, and since when nobody has.
    expected: u32,
    unused_since: Instant,
    /// The lowest length since the last publish, and when the queue reached it.
    lowest: u32,
    lowest_since: Instant,
    /// When the queue was first seen to have a message.
    filled: Option<Instant>,
    /// It has got shorter without a consumer.
    is_polled: bool,
}

impl Room {
    pub fn new(limit: Option<u32>, is_safe: bool, now: Instant) -> Self {
        Self {
            limit,
            byte_limit: None,
            is_safe,
            expected: 0,
            unused_since: now,
            lowest: u32::MAX,
            lowest_since: now,
            filled: None,
            is_polled: false,
        }
    }

    pub fn with_byte_limit(self, byte_limit: Option<usize>) -> Self {
        Self { byte_limit, ..self }
    }

    /// The limit under which even the empty queue would drop a message of this `size`.
    pub fn limit_below(&self, size: usize) -> Option<usize> {
        self.byte_limit.filter(|limit| size > *limit && !self.is_safe)
    }

    pub fn next(&mut self, Depth { ready, consumers }: Depth, now: Instant) -> Step {
        self.is_polled |= consumers == 0 && self.filled.is_some() && ready < self.expected;
        self.filled = self.filled.or((ready > 0).then_some(now));
        let consumers = consumers + u32::from(self.is_polled);
        if consumers == 0 && !self.is_safe && self.filled.is_some_and(|at| now < at + WATCH) {
            (self.expected, self.unused_since) = (ready, now);
            return Step::Watch;
        }
        if ready != self.expected || ready == 0 {
            (self.expected, self.unused_since) = (ready, now);
        }
        if ready < self.lowest {
            (self.lowest, self.lowest_since) = (ready, now);
        }
        match self.limit.map_or(BATCH as u32, |limit| limit.saturating_sub(ready)) {
            0 if consumers == 0 || ready == 0 => Step::Full,
            room @ 1.. if self.is_safe => Step::Publish(room),
            room @ 1.. if consumers == 0 => Step::Probe(room),
            1.. if ready == 0 => Step::Publish(1),
            // A consumer that wakes looks like a drop, so probe with one message at a time.
            1.. if now >= self.unused_since + STALL => Step::Probe(1),
            _ if now >= self.lowest_since + DRAIN_TIMEOUT => Step::NotDraining,
            _ => Step::Wait,
        }
    }

    pub fn published(&mut self, count: u32) {
        self.expected = self.expected.saturating_add(count);
        self.lowest = u32::MAX;
    }

    /// Probing goes on from this length, even if a consumer took a message during the probe.
    pub fn probed(&mut self, length: u32, now: Instant) {
        self.expected = length;
        self.filled = self.filled.or((length > 0).then_some(now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn depth(ready: u32, consumers: u32) -> Depth {
        Depth { ready, consumers }
    }

    #[test]
    fn a_queue_with_consumers_gets_a_message_only_when_it_is_empty_or_they_have_stalled() {
        let start = Instant::now();
        let mut room = Room::new(None, false, start);
        assert_eq!(room.next(depth(0, 1), start), Step::Publish(1));
        room.published(1);
        assert_eq!(room.next(depth(1, 1), start + STALL / 2), Step::Wait);
        assert_eq!(room.next(depth(1, 1), start + STALL), Step::Probe(1));
        room.published(1);
        assert_eq!(room.next(depth(2, 1), start + STALL), Step::Probe(1));
        room.published(1);
        assert_eq!(room.next(depth(2, 1), start + STALL), Step::Wait);
    }

    #[test]
    fn a_backlog_is_waited_for_only_while_it_shrinks() {
        let start = Instant::now();
        let mut room = Room::new(None, false, start);
        let steps =
            [9, 8, 7, 8].into_iter().zip(0..).map(|(ready, n)| room.next(depth(ready, 1), start + DRAIN_TIMEOUT * n));
        assert_eq!(Vec::from_iter(steps), [Step::Wait, Step::Wait, Step::Wait, Step::NotDraining]);
    }

    #[test]
    fn a_queue_that_shrinks_by_itself_has_a_reader() {
        let now = Instant::now();
        let mut room = Room::new(None, false, now);
        let steps = [2, 1, 0].map(|ready| room.next(depth(ready, 0), now));
        assert_eq!(steps, [Step::Watch, Step::Wait, Step::Publish(1)]);
    }

    #[test]
    fn a_known_limit_is_never_passed() {
        let now = Instant::now();
        let mut room = Room::new(Some(10), false, now);
        assert_eq!(room.next(depth(7, 0), now), Step::Watch);
        assert_eq!(room.next(depth(7, 0), now + WATCH), Step::Probe(3));
        assert_eq!(room.next(depth(10, 0), now + WATCH), Step::Full);
        assert_eq!(Room::new(Some(0), false, now).next(depth(0, 1), now), Step::Full);
    }
}
