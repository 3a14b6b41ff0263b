//! When each queue last lost a consumer that had acked. It may only be restarting.

use std::time::{Duration, Instant};

use hashlink::LruCache;
use parking_lot::Mutex;

use crate::amqp::retry::Key;

const MAX_QUEUES: usize = 16_384;
/// How long a restart may take.
const RESTART: Duration = Duration::from_secs(30);

pub struct Departures(Mutex<LruCache<Key, Instant>>);

impl Default for Departures {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_QUEUES)))
    }
}

impl Departures {
    pub fn record(&self, queue: Key, now: Instant) {
        self.0.lock().insert(queue, now);
    }

    /// Whether a consumer that left after `since` may yet return.
    pub fn expects_return(&self, queue: &Key, since: Instant, now: Instant) -> bool {
        self.0.lock().peek(queue).is_some_and(|&left| since < left && now < left + RESTART)
    }
}
