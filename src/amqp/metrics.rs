//! The gateway's totals, looked up once. What concerns a queue is counted for that queue too.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use metrics::{Counter, Gauge, counter, gauge};

use super::queue_metrics::{QueueGuard, QueueMetrics};
use super::retry::Cause;

pub struct Metrics {
    pub clients: Gauge,
    deliveries: Counter,
    waiting: Gauge,
    pub kept_bytes: Gauge,
    parking_failures: Counter,
    pub replayed: Counter,
    pub resumed: Counter,
    pub resent: Counter,
    retries: [Counter; 2],
    parked: [Counter; 4],
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            clients: gauge!("riprap_amqp_clients"),
            deliveries: counter!("riprap_amqp_deliveries_total"),
            waiting: gauge!("riprap_amqp_waiting_messages"),
            kept_bytes: gauge!("riprap_amqp_kept_bytes"),
            parking_failures: counter!("riprap_amqp_parking_failures_total"),
            replayed: counter!("riprap_amqp_replayed_total"),
            resumed: counter!("riprap_amqp_resumed_total"),
            resent: counter!("riprap_amqp_resent_total"),
            retries: [Cause::Patient, Cause::Quick]
                .map(|tier| counter!("riprap_amqp_retries_total", "tier" => tier.name())),
            parked: [Cause::Patient, Cause::Quick, Cause::Rejected, Cause::Crashed]
                .map(|cause| counter!("riprap_amqp_parked_total", "reason" => cause.name())),
        }
    }
}

impl Metrics {
    /// The queue is not known for a consumer that has ended.
    #[inline]
    pub fn delivered(&self, queue: Option<&QueueMetrics>) {
        self.deliveries.increment(1);
        queue.inspect(|queue| _ = queue.deliveries.fetch_add(1, Relaxed));
    }

    pub fn retried(&self, queue: Option<&QueueMetrics>, tier: Cause) {
        if let Some(counter) = self.retries.get(tier as usize) {
            counter.increment(1);
        }
        queue.inspect(|queue| queue.retried(tier));
    }

    pub fn parked(&self, queue: &QueueMetrics, cause: Cause) {
        self.parked[cause as usize].increment(1);
        queue.parked[cause as usize].fetch_add(1, Relaxed);
    }

    pub fn parking_failed(&self, queue: &QueueMetrics) {
        self.parking_failures.increment(1);
        queue.parking_failures.fetch_add(1, Relaxed);
    }

    /// Counts a message as waiting until the guards are dropped.
    pub fn waiting(&self, queue: Arc<QueueMetrics>) -> (GaugeGuard, QueueGuard) {
        (GaugeGuard::new(&self.waiting), queue.count(|queue| &queue.waiting))
    }

    /// For a caller that keeps its own count of waiting messages.
    pub fn waiting_changed(&self, queue: &QueueMetrics, before: usize, now: usize) {
        self.waiting.increment(now as f64 - before as f64);
        queue.waiting.fetch_add((now as u64).wrapping_sub(before as u64), Relaxed);
    }
}

/// Adds one to a gauge until dropped.
pub struct GaugeGuard(Gauge);

impl GaugeGuard {
    pub fn new(gauge: &Gauge) -> Self {
        gauge.increment(1);
        Self(gauge.clone())
    }
}

impl Drop for GaugeGuard {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}
