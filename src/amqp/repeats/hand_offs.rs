//! Which consumers each message has been taken from, so that one that fails everywhere does not circle for ever.

use hashlink::LruCache;
use parking_lot::Mutex;

use super::Digest;

const MAX_MESSAGES: usize = 16_384;
/// For each message.
const MAX_HAND_OFFS: usize = 32;

pub struct HandOffs(Mutex<LruCache<Digest, Record>>);

#[derive(Default)]
struct Record {
    count: usize,
    /// The most messages with this digest that were handed off together. Each has its own share of hand-offs.
    identical: usize,
    /// The latest consumers that it was taken from.
    consumers: Vec<u64>,
}

impl Default for HandOffs {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_MESSAGES)))
    }
}

impl HandOffs {
    pub fn is_exhausted(&self, digest: Digest) -> bool {
        self.0.lock().peek(&digest).is_some_and(|record| record.count >= MAX_HAND_OFFS.saturating_mul(record.identical))
    }

    pub fn was_taken_from(&self, digest: Digest, consumer: u64) -> bool {
        self.0.lock().peek(&digest).is_some_and(|record| record.consumers.contains(&consumer))
    }

    /// This many `identical` messages were taken from a consumer. If one is on its first delivery, earlier
    /// hand-offs were of others.
    pub fn record(&self, digest: Digest, consumer: u64, identical: usize, are_redelivered: bool) {
        let mut messages = self.0.lock();
        let mut record = messages.remove(&digest).unwrap_or_default();
        if !are_redelivered {
            record = Record { identical: record.identical, ..Record::default() };
        }
        (record.count, record.identical) = (record.count.saturating_add(1), record.identical.max(identical));
        record.consumers.truncate(MAX_HAND_OFFS - 1);
        record.consumers.insert(0, consumer);
        messages.insert(digest, record);
    }
}
