//! Copies of the messages that a full queue would drop first, from which a publisher works out what it has dropped.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use super::rotation::Taken;
use crate::amqp::broker::{BATCH_BYTES, Depth};
use crate::amqp::message::Message;
use crate::amqp::wire::{Header, Property};

pub(super) const MAX_HEADS: usize = 64;
const MAX_BYTES: usize = 4 * BATCH_BYTES;
const MAX_OVERTAKING: usize = 4096;

pub(super) struct Head {
    pub message: Message,
    /// The publisher's number for it, if it is one that the publisher sent. The copy is then as the publisher got it.
    pub number: Option<u64>,
    priority: u8,
}

pub(super) struct Heads {
    has_priorities: bool,
    copies: VecDeque<Head>,
    /// How many of those were read from the queue. That many are kept, whatever their size.
    read: usize,
    /// Messages that were published since, and whose priority may have put them ahead of those.
    overtaking: Vec<Head>,
    /// The copies are of the oldest messages for as long as the queue is no shorter than this.
    length: u32,
    /// These left the queue during a publish, but a consumer may have taken them.
    doubtful: Vec<Head>,
    /// What the queue has gained since.
    gained_messages: usize,
    gained_bytes: usize,
}

impl Heads {
    /// They start as those of an empty queue.
    pub fn new(has_priorities: bool) -> Self {
        let (copies, overtaking, doubtful) = Default::default();
        Self { has_priorities, copies, read: 0, overtaking, length: 0, doubtful, gained_messages: 0, gained_bytes: 0 }
    }

    /// Starts again from the `oldest` messages of a queue of this `length`.
    pub fn replace(&mut self, oldest: Vec<Message>, length: u32) {
        let copies: VecDeque<_> = oldest.into_iter().map(|message| self.head(message, None)).collect();
        *self = Self { read: copies.len(), copies, length, ..Self::new(self.has_priorities) };
    }

    /// If not, they must be read again before the next publish.
    pub fn are_current(&self, length: u32) -> bool {
        length >= self.length
            && (length == 0 || !self.copies.is_empty())
            && self.overtaking.len() < MAX_OVERTAKING
            && size(&self.overtaking) < MAX_BYTES
    }

    /// Whether they include all that a publish of this many `bytes` could push out of a queue of this `length`.
    pub fn cover(&self, bytes: usize, length: u32) -> bool {
        self.copies.len() + self.overtaking.len() >= length as usize || size(&self.copies) >= bytes
    }

    /// How many messages to publish at once.
    pub fn batch_size(&self) -> u32 {
        ((self.copies.len() + self.overtaking.len()).min(MAX_HEADS) as u32 / 2).max(1)
    }

    /// Records a publish of `sent`, and returns the messages that it may have pushed out of the queue.
    pub fn published(&mut self, sent: Vec<Taken>, before: Depth, after: Depth) -> Vec<Head> {
        let missing = (before.ready as usize + sent.len()).saturating_sub(after.ready as usize);
        self.gained_messages += sent.len();
        self.gained_bytes += sent.iter().map(|(_, message)| message.body().len()).sum::<usize>();
        let has_whole_queue = self.copies.len() + self.overtaking.len() == before.ready as usize;
        for (number, message) in sent {
            let head = self.head(message, Some(number));
            if self.has_other_priority_than(&head) {
                self.overtaking.push(head);
            } else if has_whole_queue {
                self.copies.push_back(head);
            }
        }
        let is_order_known = self.copies.front().is_none_or(|first| !self.has_other_priority_than(first));
        let left = self.take_oldest(missing);
        self.length = after.ready;
        self.trim();
        if after.consumers > before.consumers {
            // A new consumer takes its whole prefetch at once.
            self.copies.clear();
            self.overtaking.clear();
        } else if left.is_empty() {
            // The queue now holds more than it would have with these in it, so it had room for them.
            if self.gained_messages >= self.doubtful.len() && self.gained_bytes >= size(&self.doubtful) {
                self.doubtful.clear();
            }
        } else if (after.consumers > 0 || before.ready == 0) && self.doubtful.is_empty() && is_order_known {
            (self.doubtful, self.gained_messages, self.gained_bytes) = (left, 0, 0);
        } else {
            return self.take_doubtful().into_iter().chain(left).collect();
        }
        Vec::new()
    }

    /// The numbers of the published messages that a later call may return as dropped.
    pub fn at_risk(&self) -> impl Iterator<Item = u64> {
        self.copies.iter().chain(&self.overtaking).chain(&self.doubtful).filter_map(|head| head.number)
    }

    /// The messages that may have been dropped. A duplicate is better than a loss.
    pub fn take_doubtful(&mut self) -> Vec<Head> {
        mem::take(&mut self.doubtful)
    }

    fn head(&self, message: Message, number: Option<u64>) -> Head {
        let priority = || Header::parse(message.header()).ok()?.get(Property::Priority)?.first().copied();
        Head { priority: self.has_priorities.then(priority).flatten().unwrap_or(0), message, number }
    }

    fn has_other_priority_than(&self, head: &Head) -> bool {
        self.has_priorities && self.copies.iter().chain(&self.overtaking).any(|other| other.priority != head.priority)
    }

    /// The first `count` of each priority. Which priority goes first depends on the queue's type and version.
    fn take_oldest(&mut self, count: usize) -> Vec<Head> {
        let mut taken = BTreeMap::new();
        let mut is_among_first = |head: &Head| {
            let taken = taken.entry(head.priority).or_insert(0);
            *taken += 1;
            *taken <= count
        };
        let (mut oldest, rest): (Vec<_>, Vec<_>) = self.copies.drain(..).partition(&mut is_among_first);
        self.copies = rest.into();
        oldest.extend(self.overtaking.extract_if(.., |head| is_among_first(head)));
        oldest
    }

    fn trim(&mut self) {
        let mut bytes = 0;
        let fits = |head: &&Head| {
            let fits = bytes < MAX_BYTES;
            bytes += head.message.body().len();
            fits
        };
        self.copies.truncate(self.copies.iter().take(MAX_HEADS).take_while(fits).count().max(self.read));
    }
}

fn size<'a>(heads: impl IntoIterator<Item = &'a Head>) -> usize {
    heads.into_iter().map(|head| head.message.body().len()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::amqp::message::Origin;

    fn message(body: &str) -> Message {
        let mut message = Message::new(Origin { exchange: b"", routing_key: b"" }, b"", body.len() as u64, None);
        message.extend(body.as_bytes());
        message
    }

    /// Publishes each body to a queue of three messages, which then has the length given. Returns what is to be parked.
    fn dropped(consumers: u32, publishes: &[(&str, u32)]) -> Vec<String> {
        let (mut heads, mut ready) = (Heads::new(false), 3);
        heads.replace(["aa", "bb", "cc"].map(message).into(), ready);
        let mut dropped = Vec::new();
        for &(body, after) in publishes {
            let before = Depth { ready: mem::replace(&mut ready, after), consumers };
            dropped.extend(heads.published(vec![(0, message(body))], before, Depth { ready, consumers }));
        }
        dropped.extend(heads.take_doubtful());
        dropped.iter().map(|head| String::from_utf8_lossy(head.message.body()).into()).collect()
    }

    #[test]
    fn what_leaves_a_queue_without_consumers_was_dropped() {
        assert_eq!(dropped(0, &[("dd", 4), ("eeee", 3)]), ["aa", "bb"]);
    }

    #[test]
    fn a_consumer_took_a_message_only_if_the_queue_then_shows_room_for_it() {
        assert_eq!(dropped(1, &[("dd", 3), ("ee", 4)]), [""; 0]);
        assert_eq!(dropped(1, &[("dd", 3), ("e", 4)]), ["aa"]);
        assert_eq!(dropped(1, &[("dd", 3), ("ee", 3)]), ["aa", "bb"]);
    }
}
