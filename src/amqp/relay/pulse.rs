//! The heartbeats of one side. Any bytes are a sign of life, in either direction.

use std::time::{Duration, Instant};

use crate::amqp::wire::{Kind, frame};
use crate::net::Buffer;

/// In beats, of which there are two to an interval. RabbitMQ itself allows two to three intervals.
const LONGEST_SILENCE: u32 = 5;

pub(super) struct Pulse {
    beat: Option<Duration>,
    heard: Instant,
    spoke: Instant,
}

impl Pulse {
    pub fn new(seconds: u16, now: Instant) -> Self {
        Self { beat: (seconds != 0).then(|| Duration::from_secs(seconds.into()) / 2), heard: now, spoke: now }
    }

    pub fn heard(&mut self, now: Instant) {
        self.heard = now;
    }

    pub fn spoke(&mut self, now: Instant) {
        self.spoke = now;
    }

    pub fn deadline(&self) -> Option<Instant> {
        (self.beat).map(|beat| (self.spoke + beat).min(self.heard + beat * LONGEST_SILENCE))
    }

    pub fn has_stopped(&self, now: Instant) -> bool {
        (self.beat).is_some_and(|beat| now >= self.heard + beat * LONGEST_SILENCE)
    }

    /// Sends a heartbeat if one is due, unless other bytes are waiting to serve as one.
    pub fn beat(&mut self, now: Instant, out: &mut Buffer) {
        if self.beat.is_some_and(|beat| now >= self.spoke + beat) {
            self.spoke = now;
            if out.is_empty() {
                frame::write(out, Kind::Heartbeat, 0, &[]);
            }
        }
    }
}
