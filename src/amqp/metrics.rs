//! The gateway's metrics, looked up once. No label comes from a client.

use metrics::{Counter, Gauge, counter, gauge};

use super::retry::Cause;

pub struct Metrics {
    pub clients: Gauge,
    pub deliveries: Counter,
    pub waiting: Gauge,
    pub kept_bytes: Gauge,
    pub parking_failures: Counter,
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
    pub fn retried(&self, tier: Cause) {
        if let Some(counter) = self.retries.get(tier as usize) {
            counter.increment(1);
        }
    }

    pub fn parked(&self, cause: Cause) {
        self.parked[cause as usize].increment(1);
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
