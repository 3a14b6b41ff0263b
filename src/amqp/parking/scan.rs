//! One pass over the messages that a dead-letter queue has at the start, each of which is kept or removed. The kept
//! messages end up in their old order, and have used no delivery.
//!
//! A classic queue's kept messages stay unsettled until the end. A quorum queue is [rotated](super::rotation).

use std::time::{Duration, Instant};

use super::rotation::{Reader, RotationError, Taken};
use super::spool::Spool;
use crate::amqp::broker::{BATCH, BATCH_BYTES, Connection, Depth, Error, Login};
use crate::amqp::message::Message;
use crate::amqp::wire::{Header, Property};
use crate::config::Retries;

/// How many unsettled messages are left on one channel.
const PER_CHANNEL: u32 = 1024;
/// A consumer is worth starting for this many messages.
const LEAST_TO_CONSUME: u32 = 8;
/// Well within the broker's default `consumer_timeout`.
const MAX_HOLD: Duration = Duration::from_secs(10 * 60);
/// How long a quorum queue may take to apply the last acks.
const ACK_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Scan<'a> {
    reader: Reader<'a>,
    start: Depth,
    /// How many messages have yet to be handed out.
    left: u32,
    may_consume: bool,
    /// The size of the largest message in the last batch.
    largest: Option<usize>,
    /// Messages that a consumer has taken, and that have yet to be handed out.
    ahead: Spool,
    /// Kept messages whose copies would overtake those that have yet to be read.
    high_priority: Spool,
    has_priorities: bool,
    /// How many kept messages are unsettled: in all, and on the current channel.
    held: u32,
    held_on_channel: u32,
    held_since: Instant,
    /// Whether any message went to the tail.
    has_moved: bool,
}

impl<'a> Scan<'a> {
    /// The caller should have the queue's [read lock](super::Lock::try_read).
    pub async fn open(connection: &mut Connection, queue: &'a [u8], login: &'a Login) -> Result<Self, RotationError> {
        let arguments = connection.arguments(queue, None).await?;
        let reader = Reader::with(connection, queue, login, &arguments).await?.without_waiting_for_acks();
        // If the connection goes through riprap, a consumer of any other queue is subject to that queue's rule.
        let may_consume =
            arguments.allows_brief_consumer() && queue.ends_with(Retries::default().dead_letter_suffix.as_bytes());
        let start = connection.depth(queue).await?;
        Ok(Self {
            reader,
            start,
            left: start.ready,
            may_consume,
            largest: None,
            ahead: Spool::default(),
            high_priority: Spool::default(),
            has_priorities: connection.version() != 3,
            held: 0,
            held_on_channel: 0,
            held_since: Instant::now(),
            has_moved: false,
        })
    }

    /// How many messages have been read, and how many there are in all.
    pub fn progress(&self) -> (u32, u32) {
        (self.start.ready - self.left, self.start.ready)
    }

    pub fn is_done(&self) -> bool {
        self.left == 0
    }

    /// Whether [`Self::finish`] must read the rest of the queue.
    pub fn is_out_of_order(&self) -> bool {
        self.has_moved && !self.is_done()
    }

    /// Up to `most` messages, and no more than a batch. Each must be kept or removed.
    pub async fn next(&mut self, connection: &mut Connection, most: u32) -> Result<Vec<Taken>, RotationError> {
        let most = most.min(self.left).min(BATCH as u32);
        if most == 0 {
            return Ok(Vec::new());
        }
        if self.held_on_channel >= PER_CHANNEL {
            connection.next_delivery_channel().await?;
            self.held_on_channel = 0;
        }
        // The first message shows how many fit in a batch.
        let mut taken = if self.largest.is_none() { self.read(connection, 1).await? } else { Vec::new() };
        if taken.len() < most as usize && !self.is_done() {
            taken.extend(self.read(connection, most - taken.len() as u32).await?);
        }
        Ok(taken)
    }

    async fn read(&mut self, connection: &mut Connection, most: u32) -> Result<Vec<Taken>, RotationError> {
        let largest = self.largest.filter(|_| self.may_consume);
        let fitting = largest.map_or(0, |largest| most.min((BATCH_BYTES / largest.max(1)) as u32));
        let taken = if self.ahead.is_empty() && fitting < LEAST_TO_CONSUME {
            self.reader.take(connection, most).await?
        } else {
            self.consume(connection, fitting).await?;
            self.ahead.take(most as usize)?
        };
        self.largest = taken.iter().map(|(_, message)| message.header().len() + message.body().len()).max();
        self.left = if taken.is_empty() { 0 } else { self.left - taken.len() as u32 };
        Ok(taken)
    }

    /// Through a spool, since the next messages may be far larger than the last.
    async fn consume(&mut self, connection: &mut Connection, count: u32) -> Result<(), RotationError> {
        let mut failure = None;
        if self.ahead.is_empty() {
            let store = |tag, message| failure = failure.take().or_else(|| self.ahead.push(tag, &message).err());
            connection.get_many(self.reader.queue(), count as u16, store).await?;
        }
        failure.map_or(Ok(()), |error| Err(error.into()))
    }

    pub async fn keep(&mut self, connection: &mut Connection, taken: &[Taken]) -> Result<(), RotationError> {
        let mut moving = Vec::new();
        for each @ (tag, message) in taken {
            if !self.reader.rotates() {
                self.held += 1;
                self.held_on_channel += 1;
            } else if self.has_priorities && has_high_priority(message) {
                self.high_priority.push(*tag, message)?;
                (self.held_on_channel, self.has_moved) = (self.held_on_channel + 1, true);
            } else {
                moving.push(each);
            }
        }
        if !moving.is_empty() {
            self.has_moved = true;
            self.reader.replace(connection, moving, None).await?;
        }
        Ok(())
    }

    pub async fn remove(&self, connection: &mut Connection, tags: &[u64]) -> Result<(), Error> {
        if tags.is_empty() { Ok(()) } else { self.reader.ack(connection, tags).await }
    }

    /// Publishes copies to the tail, and says of each whether the broker stored it.
    pub(super) async fn append(&mut self, connection: &mut Connection, copies: &[Message]) -> Result<Vec<bool>, Error> {
        self.has_moved |= self.reader.rotates();
        self.reader.append(connection, &Vec::from_iter(copies)).await
    }

    /// Whether the broker's `consumer_timeout` could end the scan, unless it is rewound.
    pub(super) fn is_overdue(&self) -> bool {
        self.ahead.is_empty() && self.held_since.elapsed() >= MAX_HOLD
    }

    /// Starts again at the first kept message that is unsettled, and says whether there is one. Every message that has
    /// been handed out must have been kept or removed.
    pub(super) async fn rewind(&mut self, connection: &mut Connection) -> Result<bool, Error> {
        let holds_any = self.held > 0;
        if holds_any {
            connection.requeue_all(self.reader.queue(), self.held).await?;
            self.left += self.held;
            (self.held, self.held_on_channel) = (0, 0);
        }
        self.held_since = Instant::now();
        Ok(holds_any)
    }

    /// Leaves the queue in order, with no message unsettled. `report` is given the progress of a rotation.
    pub async fn finish(
        &mut self,
        connection: &mut Connection,
        mut report: impl FnMut((u32, u32)),
    ) -> Result<(), RotationError> {
        if !self.reader.rotates() {
            return Ok(connection.requeue_all(self.reader.queue(), self.held + self.ahead.len() as u32).await?);
        }
        self.has_moved |= !self.ahead.is_empty();
        while self.is_out_of_order() {
            let taken = self.next(connection, u32::MAX).await?;
            self.keep(connection, &taken).await?;
            report(self.progress());
        }
        while !self.high_priority.is_empty() {
            self.reader.put_back(connection, &self.high_priority.take(BATCH)?).await?;
        }
        Ok(self.reader.await_consumers(connection, self.start.consumers as usize, ACK_TIMEOUT).await?)
    }
}

/// Whether a quorum queue puts it ahead of messages with no priority.
fn has_high_priority(message: &Message) -> bool {
    Header::parse(message.header()).is_ok_and(|header| header.get(Property::Priority) > Some(&[4]))
}
