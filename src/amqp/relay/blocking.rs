//! Sends a client `connection.blocked` while its publishes cannot reach the broker.

use std::time::{Duration, Instant};

use crate::amqp::resume::RecoveringConnection;
use crate::amqp::wire::Method;

/// A shorter stall is normal backpressure.
const STALL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BlockState {
    Reading,
    Stalled { until: Instant },
    Blocked,
}

impl BlockState {
    pub fn deadline(self) -> Option<Instant> {
        if let Self::Stalled { until } = self { Some(until) } else { None }
    }

    /// Returns the notice for the client, if it has just become blocked or unblocked.
    #[inline]
    pub fn advance<'a>(&mut self, upstream: &'a RecoveringConnection, now: Instant) -> Option<Method<'a>> {
        let (was_blocked, reason) = (*self == Self::Blocked, upstream.blocked_reason());
        *self = match *self {
            _ if reason.is_some() => Self::Blocked,
            _ if upstream.has_room() => Self::Reading,
            Self::Reading => Self::Stalled { until: now + STALL },
            stalled @ Self::Stalled { until } if now < until => stalled,
            _ => Self::Blocked,
        };
        match (was_blocked, *self == Self::Blocked) {
            (false, true) => Some(Method::Blocked { reason: reason.unwrap_or(b"riprap is waiting for the broker") }),
            (true, false) => Some(Method::Unblocked),
            _ => None,
        }
    }
}
