//! When each queue last lost a consumer that had acked. It may only be restarting.

use std::time::{Duration, Instant};

use hashlink::LruCache;
use parking_lot::Mutex;

use crate::amqp::retry::Key;

const MAX_QUEUES: usize = 16_384;
/// How long a restart may take.
const RESTART: Duration = Duration::from_secs(30);

pub struct Departures(Mutex<LruCache<Key, (u64, Instant)>>);

impl Default for Departures {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_QUEUES)))
    }
}

impl Departures {
    pub fn record(&self, queue: Key, consumer: u64, now: Instant) {
        self.0.lock().insert(queue, (consumer, now));
    }

    /// Whether another than this `consumer` left after `since`, and may yet return.
    pub fn expects_return(&self, queue: &Key, consumer: u64, since: Instant, now: Instant) -> bool {
        self.0
            .lock()
            .peek(queue)
            .is_some_and(|&(other, left)| other != consumer && since < left && now < left + RESTART)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_consumer_that_is_closing_does_not_wait_for_itself() {
        let (departures, queue, start) = (Departures::default(), Key::default(), Instant::now());
        let now = start + Duration::from_secs(1);
        departures.record(queue.clone(), 1, now);
        assert_eq!([1, 2].map(|consumer| departures.expects_return(&queue, consumer, start, now)), [false, true]);
    }
}
