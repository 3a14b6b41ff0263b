//! What a relay has its driver ask the broker and the other replicas. All of it is plain data.

use std::time::{Duration, Instant};

use super::DeliveryId;
use super::channel::ConsumerId;

/// Asks the other replicas, before parking, whether they sent errors to the client's address.
pub struct PeerQuery {
    pub ids: Vec<DeliveryId>,
    pub since: Instant,
}

/// Asks the broker whether a queue has consumers besides one of the client's, or messages for that one.
pub struct ConsumerCount {
    pub purpose: Purpose,
    pub(super) channel: u16,
    pub(super) consumer: ConsumerId,
    pub queue: Box<[u8]>,
    /// How many windows that consumer has that are open or have unsettled deliveries.
    pub windows: usize,
    /// The broker may count a closed window too.
    pub has_cancelled: bool,
    /// The last answer came too early.
    pub is_repeat: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// To leave a broken consumer's messages to others.
    HandOff,
    /// To cancel a window while no message is on its way.
    Cancel,
}

impl ConsumerCount {
    /// Without an answer good messages may be parked, so even an overloaded broker is waited for.
    pub const TIMEOUT: Duration = Duration::from_secs(30);
}

/// The answer to a [`ConsumerCount`]. The broker counts each window as a consumer.
#[derive(Clone, Copy, Default)]
pub struct QueueConsumers {
    pub count: usize,
    /// A quorum queue goes on counting a cancelled consumer while that has messages.
    pub includes_cancelled: bool,
    /// How many messages are ready.
    pub ready: u32,
}
