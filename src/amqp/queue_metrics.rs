//! The counts behind each queue's series, shared by the gateway and the forwards.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::retry::{Cause, Key, is_server_named};

/// How many queues have series of their own.
const MAX_QUEUES: usize = 500;
/// How long a queue keeps its series without a consumer, so that its last counts are scraped.
const KEEP_UNUSED: Duration = Duration::from_secs(5 * 60);
/// At the cap, how often new queues make riprap look for unused ones.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// One for the process, like the recorder of the other metrics.
static QUEUES: Mutex<Queues> = Mutex::new(Queues::new());

#[derive(Default)]
pub struct QueueMetrics {
    pub consumers: AtomicU64,
    pub waiting: AtomicU64,
    pub deliveries: AtomicU64,
    pub parking_failures: AtomicU64,
    /// By [`Cause`].
    pub retries: [AtomicU64; 2],
    pub parked: [AtomicU64; 4],
}

struct Queues {
    /// Each with the time at which it was first found unused. The key of all other queues is empty.
    by_key: BTreeMap<Key, (Arc<QueueMetrics>, Option<Instant>)>,
    swept: Option<Instant>,
}

/// Adds one to a gauge of a queue until dropped.
pub struct QueueGuard {
    pub metrics: Arc<QueueMetrics>,
    gauge: fn(&QueueMetrics) -> &AtomicU64,
}

impl QueueMetrics {
    /// For a queue that a logged-in client or a forward consumes.
    pub fn of(vhost: &[u8], queue: &[u8]) -> Arc<Self> {
        QUEUES.lock().get(vhost, queue, Instant::now())
    }

    /// Every queue that has series. Those without their own share one entry, whose names are empty.
    pub fn all() -> Vec<(Key, Arc<Self>)> {
        let mut queues = QUEUES.lock();
        queues.sweep(Instant::now());
        queues.by_key.iter().map(|(key, (metrics, _))| (key.clone(), metrics.clone())).collect()
    }

    pub fn count(self: Arc<Self>, gauge: fn(&Self) -> &AtomicU64) -> QueueGuard {
        gauge(&self).fetch_add(1, Relaxed);
        QueueGuard { metrics: self, gauge }
    }

    pub fn retried(&self, tier: Cause) {
        if let Some(counter) = self.retries.get(tier as usize) {
            counter.fetch_add(1, Relaxed);
        }
    }

    fn has_counted(&self) -> bool {
        let mut counters =
            [&self.deliveries, &self.parking_failures].into_iter().chain(&self.retries).chain(&self.parked);
        counters.any(|counter| counter.load(Relaxed) > 0)
    }
}

impl Drop for QueueGuard {
    fn drop(&mut self) {
        (self.gauge)(&self.metrics).fetch_sub(1, Relaxed);
    }
}

impl Queues {
    const fn new() -> Self {
        Self { by_key: BTreeMap::new(), swept: None }
    }

    fn get(&mut self, vhost: &[u8], queue: &[u8], now: Instant) -> Arc<QueueMetrics> {
        let key = (vhost.into(), queue.into());
        let is_named = !is_server_named(queue) && (self.by_key.contains_key(&key) || self.has_room(now));
        let (metrics, unused_since) = self.by_key.entry(if is_named { key } else { Key::default() }).or_default();
        *unused_since = None;
        metrics.clone()
    }

    fn has_room(&mut self, now: Instant) -> bool {
        if self.named() >= MAX_QUEUES && self.swept.is_none_or(|at| at + SWEEP_INTERVAL <= now) {
            self.sweep(now);
        }
        self.named() < MAX_QUEUES
    }

    fn named(&self) -> usize {
        self.by_key.len() - usize::from(self.by_key.contains_key(&Key::default()))
    }

    /// A queue that has counted nothing goes at once, so that a consumer that the broker refused leaves no series.
    fn sweep(&mut self, now: Instant) {
        self.swept = Some(now);
        self.by_key.retain(|_, (metrics, unused_since)| {
            Arc::strong_count(metrics) > 1
                || (metrics.has_counted() && now < *unused_since.get_or_insert(now) + KEEP_UNUSED)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn queues_past_the_cap_share_one_entry_until_unused_ones_have_expired() {
        let (mut queues, start) = (Queues::new(), Instant::now());
        let kept = queues.get(b"/", b"kept", start);
        let mut deliver = |name: &str, now| queues.get(b"/", name.as_bytes(), now).deliveries.fetch_add(1, Relaxed) + 1;
        assert!((1..MAX_QUEUES).all(|number| deliver(&number.to_string(), start) == 1));
        assert_eq!([deliver("late", start), deliver("later", start), deliver("amq.gen-1", start)], [1, 2, 3]);
        assert_eq!(deliver("1", start + KEEP_UNUSED / 2), 2);
        deliver("late", start + KEEP_UNUSED);
        let names = Vec::from_iter(queues.by_key.keys().map(|(_, queue)| str::from_utf8(queue).unwrap()));
        assert_eq!(names, ["", "1", "kept", "late"]);
        drop(kept);
        queues.sweep(start + KEEP_UNUSED);
        assert_eq!(queues.named(), 2, "a queue that has counted nothing goes at once");
    }
}
