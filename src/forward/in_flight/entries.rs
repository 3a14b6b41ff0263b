//! A forward's messages, found by id, by due time and by whose turn it is.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use super::entry::{BrokerState, Entry, PostState};
use crate::amqp::retry::Schedule;

/// How many messages there are, in all and by state.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub held: usize,
    pub posting: usize,
    /// For a retry, or for parking.
    pub waiting: usize,
    /// To be parked or copied.
    pub with_parker: usize,
    /// With a delivery that is not acked.
    pub unacked: usize,
}

/// Ids rise in the order of delivery.
#[derive(Default)]
pub(super) struct Entries {
    all: Schedule<u64, Entry>,
    by_key: HashMap<Box<[u8]>, BTreeSet<u64>>,
    /// Those that may be posted now. Of the messages that share a key, only the oldest is ever here.
    ready: BTreeSet<u64>,
    counts: Counts,
}

impl Entries {
    pub fn add(&mut self, id: u64, entry: Entry) {
        if let Some(key) = &entry.key {
            self.by_key.entry(key.clone()).or_default().insert(id);
        }
        self.index(id, entry);
    }

    pub fn get(&self, id: u64) -> Option<&Entry> {
        self.all.get(id)
    }

    /// `change` must leave the key as it is.
    pub fn update<T>(&mut self, id: u64, change: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        let mut entry = self.unindex(id)?;
        let result = change(&mut entry);
        self.index(id, entry);
        Some(result)
    }

    /// The next message with its key gets its turn.
    pub fn remove(&mut self, id: u64) -> Option<Entry> {
        let entry = self.unindex(id)?;
        if let Some((key, ids)) = entry.key.as_ref().and_then(|key| Some((key, self.by_key.get_mut(key)?))) {
            ids.remove(&id);
            match ids.first() {
                Some(&next) => drop(self.update(next, |_| ())),
                None => drop(self.by_key.remove(key)),
            }
        }
        Some(entry)
    }

    /// Oldest first.
    pub fn ids_where(&self, condition: impl Fn(&Entry) -> bool) -> Vec<u64> {
        self.all.iter().filter(|(_, entry)| condition(entry)).map(|(id, _)| id).collect()
    }

    /// Oldest first.
    pub fn ready(&self) -> impl DoubleEndedIterator<Item = (u64, &Entry)> {
        self.ready.iter().filter_map(|&id| Some((id, self.get(id)?)))
    }

    pub fn first_due(&self, now: Instant) -> Option<u64> {
        self.all.first_due(now)
    }

    pub fn next_time(&self) -> Option<Instant> {
        self.all.next_time()
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    fn index(&mut self, id: u64, entry: Entry) {
        let oldest = entry.key.as_ref().and_then(|key| self.by_key.get(key)?.first());
        if matches!(entry.state, PostState::New | PostState::Due) && oldest.is_none_or(|&oldest| oldest == id) {
            self.ready.insert(id);
        }
        self.count(&entry, usize::saturating_add);
        let due = entry.due();
        self.all.insert(id, entry, due);
    }

    fn unindex(&mut self, id: u64) -> Option<Entry> {
        self.ready.remove(&id);
        self.all.remove(id).inspect(|entry| self.count(entry, usize::saturating_sub))
    }

    fn count(&mut self, Entry { state, at_broker, .. }: &Entry, change: fn(usize, usize) -> usize) {
        let is_parking = matches!(state, PostState::GivenUp { .. } | PostState::Parking { .. });
        let Counts { held, posting, waiting, with_parker, unacked } = &mut self.counts;
        for (count, applies) in [
            (held, true),
            (posting, matches!(state, PostState::Posting)),
            (waiting, !matches!(state, PostState::New | PostState::Posting)),
            (with_parker, is_parking || matches!(at_broker, BrokerState::Copying { .. })),
            (unacked, !matches!(at_broker, BrokerState::Copied)),
        ] {
            *count = change(*count, applies.into());
        }
    }
}
