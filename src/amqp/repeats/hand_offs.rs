//! Which consumers each message has been taken from, so that one that fails everywhere does not circle for ever.

use hashlink::LruCache;
use parking_lot::Mutex;

use super::Digest;

const MAX_MESSAGES: usize = 16_384;
/// For each message.
const MAX_HAND_OFFS: usize = 32;

/// The consumer of each hand-off.
pub struct HandOffs(Mutex<LruCache<Digest, Vec<u64>>>);

impl Default for HandOffs {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_MESSAGES)))
    }
}

impl HandOffs {
    pub fn is_exhausted(&self, digest: Digest) -> bool {
        self.0.lock().peek(&digest).is_some_and(|consumers| consumers.len() >= MAX_HAND_OFFS)
    }

    pub fn was_taken_from(&self, digest: Digest, consumer: u64) -> bool {
        self.0.lock().peek(&digest).is_some_and(|consumers| consumers.contains(&consumer))
    }

    /// If this is the message's first delivery, earlier hand-offs were of another message that is identical.
    pub fn record(&self, digest: Digest, consumer: u64, is_redelivery: bool) {
        let mut messages = self.0.lock();
        let mut consumers = messages.remove(&digest).filter(|_| is_redelivery).unwrap_or_default();
        consumers.truncate(MAX_HAND_OFFS - 1);
        consumers.push(consumer);
        messages.insert(digest, consumers);
    }
}
