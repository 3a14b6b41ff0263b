//! When a message that waits in riprap has outlived its time to live.

use std::time::{Duration, Instant};

use crate::amqp::message::Message;
use crate::amqp::wire::Header;

/// An `expiration` of 0 means "only if a consumer is ready", so such a message needs time to be tried once.
const MIN_LIFETIME: Duration = Duration::from_millis(100);

/// When the broker is sure to consider a message expired. Its time in the queue before it was `received` is not known.
pub fn expiry(message: Option<&Message>, queue_ttl: Option<Duration>, received: Instant) -> Option<Instant> {
    let own = message.and_then(|message| Header::parse(message.header()).ok()?.expiration());
    received.checked_add(own.into_iter().chain(queue_ttl).min()?.max(MIN_LIFETIME))
}
