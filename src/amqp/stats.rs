//! Per-queue counts for `/status`. Only failures and new consumers change them.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;

use super::retry::Key;

/// Beyond this many queues, an unused queue's `parked` count is dropped.
const MAX_QUEUES: usize = 10_000;

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct QueueStats {
    pub consumers: u64,
    pub paused_consumers: u64,
    pub waiting: u64,
    pub parked: u64,
}

pub type Field = fn(&mut QueueStats) -> &mut u64;

#[derive(Default)]
pub struct Stats(Mutex<Snapshot>);

#[derive(Clone, Default)]
pub struct Snapshot {
    pub queues: BTreeMap<Key, QueueStats>,
    /// The total, including dropped queues.
    pub parked: u64,
}

/// Adds one to a count until dropped.
pub struct CountGuard {
    stats: Arc<Stats>,
    key: Key,
    field: Field,
}

impl Stats {
    pub fn count(self: &Arc<Self>, key: Key, field: Field) -> CountGuard {
        *field(self.0.lock().queues.entry(key.clone()).or_default()) += 1;
        CountGuard { stats: self.clone(), key, field }
    }

    /// The message still counts as waiting, so its queue has an entry.
    pub fn parked(&self, key: &Key) {
        let mut snapshot = self.0.lock();
        snapshot.parked += 1;
        if let Some(counts) = snapshot.queues.get_mut(key) {
            counts.parked += 1;
        }
    }

    pub fn consumers(&self, key: &Key) -> u64 {
        self.0.lock().queues.get(key).map_or(0, |counts| counts.consumers)
    }

    pub fn snapshot(&self) -> Snapshot {
        self.0.lock().clone()
    }
}

impl Drop for CountGuard {
    fn drop(&mut self) {
        let queues = &mut self.stats.0.lock().queues;
        let is_full = queues.len() > MAX_QUEUES;
        if let Some(counts) = queues.get_mut(&self.key) {
            *(self.field)(counts) -= 1;
            let parked = if is_full { counts.parked } else { 0 };
            if *counts == (QueueStats { parked, ..QueueStats::default() }) {
                queues.remove(&self.key);
            }
        }
    }
}
