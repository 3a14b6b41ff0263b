//! Heartbeats with one peer. Any traffic counts as a heartbeat.

use std::time::{Duration, Instant};

use crate::amqp::wire::{Kind, Output, frame};

/// A period is half the heartbeat interval. RabbitMQ itself allows two to three intervals.
const TIMEOUT_PERIODS: u32 = 5;

pub(super) struct Heartbeat {
    period: Option<Duration>,
    received: Instant,
    sent: Instant,
}

impl Heartbeat {
    pub fn new(seconds: u16, now: Instant) -> Self {
        Self { period: (seconds != 0).then(|| Duration::from_secs(seconds.into()) / 2), received: now, sent: now }
    }

    pub fn received(&mut self, now: Instant) {
        self.received = now;
    }

    pub fn sent(&mut self, now: Instant) {
        self.sent = now;
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.period.map(|period| (self.sent + period).min(self.received + period * TIMEOUT_PERIODS))
    }

    pub fn has_timed_out(&self, now: Instant) -> bool {
        self.period.is_some_and(|period| now >= self.received + period * TIMEOUT_PERIODS)
    }

    /// Sends nothing if other bytes are waiting to be sent.
    pub fn send_if_due(&mut self, now: Instant, out: &mut Output) {
        if self.period.is_some_and(|period| now >= self.sent + period) {
            self.sent = now;
            if out.is_empty() {
                frame::write(out, Kind::Heartbeat, 0, &[]);
            }
        }
    }
}
