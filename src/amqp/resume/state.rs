//! The state that all channels of a recovering connection share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::numbers::ChannelNumbers;
use super::refusal::{Cause, Refusal};
use super::topology::{Temporaries, Topology};
use crate::amqp::Shared;
use crate::amqp::message::Reservation;
use crate::amqp::wire::Output;
use crate::health::EventKind;
use crate::net::Buffer;
use crate::resilience::Backoff;

/// The broker lags once this much waits to be written to it.
const HIGH_WATER: usize = 128 * 1024;
/// No pause is over a second, jitter included.
pub const BACKOFF: Backoff =
    Backoff { first: Duration::from_millis(50), max: Duration::from_millis(750), multiplier: 2.0, jitter: 0.33 };

/// What recovery needs to know of a client's login.
#[derive(Default)]
pub struct Handshake {
    /// 0 is no limit.
    pub channel_max: u16,
    /// The largest frame that the broker accepts.
    pub frame_limit: usize,
    /// With the broker, in seconds. 0 is off.
    pub heartbeat: u16,
    /// The client cannot be sent `basic.cancel`.
    pub lacks_cancel_notify: bool,
    /// Those of the client's virtual host.
    pub temporaries: Temporaries,
}

pub(super) struct ConnectionState {
    pub to_broker: Output,
    pub to_relay: Buffer,
    pub requeued: Vec<u16>,
    pub topology: Topology,
    pub numbers: ChannelNumbers,
    pub handshake: Handshake,
    /// Channels may send.
    pub is_ready: bool,
    /// An outage is in progress, so a refused request may be retried.
    pub is_resuming: bool,
    /// The relay has closed the connection.
    pub is_closing: bool,
    /// A reply or confirm has arrived, which restarts the stall timeout.
    pub has_progressed: bool,
    /// When the broker's latest frame came.
    pub heard_at: Option<Instant>,
    /// The latest obstacle to recovery, until the connection takes it.
    pub refusal: Option<Refusal>,
    /// Covers a large message that the client is still reading.
    pub unread: Option<Reservation>,
    pub shared: Arc<Shared>,
    pub rng: Rng,
}

impl ConnectionState {
    pub fn new(shared: Arc<Shared>, rng: Rng) -> Self {
        Self {
            to_broker: Output::default(),
            to_relay: Buffer::default(),
            requeued: Vec::new(),
            topology: Topology::default(),
            numbers: ChannelNumbers::default(),
            handshake: Handshake::default(),
            is_ready: true,
            is_resuming: false,
            is_closing: false,
            has_progressed: false,
            heard_at: None,
            refusal: None,
            unread: None,
            shared,
            rng,
        }
    }

    #[inline]
    pub fn broker_lags(&self) -> bool {
        self.to_broker.len() >= HIGH_WATER
    }

    /// Counts a failure, and returns when to retry.
    pub fn retry_at(&mut self, failures: &mut u32, now: Instant) -> Instant {
        let pause = BACKOFF.pause(*failures, &mut self.rng);
        *failures = failures.saturating_add(1);
        now + pause
    }

    /// Another channel's refusal never overwrites a final one.
    pub fn report(&mut self, refusal: Refusal) {
        self.refusal = self.refusal.take().filter(|it| it.cause == Cause::Final).or(Some(refusal));
    }

    /// Raises an event about something that recovery leaves out.
    pub fn not_restored(&self, what: &str) {
        self.shared.health.raise(EventKind::Error, "amqp", format!("did not restore {what}"));
    }
}
