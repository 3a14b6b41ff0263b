//! Counts parked messages by why they were parked.

use std::cmp::Reverse;

use serde::Serialize;

use crate::amqp::message::Message;
use crate::amqp::parking::{ParkReason, Record};
use crate::amqp::wire::{MAX_NAME, text};

/// Messages with further causes are read, but not counted under any.
const MAX_CAUSES: usize = 10;

#[derive(Clone, Debug, Default)]
pub struct Causes {
    counts: Vec<CauseCount>,
    messages: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct CauseCount {
    reason: Option<String>,
    cause: Option<String>,
    count: u32,
}

impl Causes {
    pub fn of<'a>(messages: impl Iterator<Item = &'a Message>) -> Self {
        let mut causes = Self::default();
        messages.map(Record::of).for_each(|record| causes.add(record.reason(), record.cause()));
        causes
    }

    pub fn add_parked(&mut self, reason: &ParkReason) {
        self.add(Some(reason.cause.name().as_bytes()), Some(reason.to_string().as_bytes()));
    }

    pub fn merge(&mut self, other: &Self) {
        self.messages = self.messages.saturating_add(other.messages);
        other.counts.iter().for_each(|count| self.count(count.clone()));
    }

    /// How many messages have been looked at.
    pub fn messages(&self) -> u32 {
        self.messages
    }

    /// The most frequent first.
    pub fn list(&self) -> Vec<CauseCount> {
        let mut counts = self.counts.clone();
        counts.sort_by_key(|it| Reverse(it.count));
        counts
    }

    fn add(&mut self, reason: Option<&[u8]>, cause: Option<&[u8]>) {
        let [reason, cause] = [reason, cause].map(|it| it.map(|it| text(it.get(..MAX_NAME).unwrap_or(it)).into()));
        self.messages = self.messages.saturating_add(1);
        self.count(CauseCount { reason, cause, count: 1 });
    }

    fn count(&mut self, new: CauseCount) {
        let has_room = self.counts.len() < MAX_CAUSES;
        match self.counts.iter_mut().find(|it| (&it.reason, &it.cause) == (&new.reason, &new.cause)) {
            Some(same) => same.count = same.count.saturating_add(new.count),
            None if has_room => self.counts.push(new),
            None => {}
        }
    }
}
