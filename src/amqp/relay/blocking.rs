//! Telling a client that its messages are not going anywhere, with `connection.blocked`.

use std::time::{Duration, Instant};

use super::Relay;
use crate::amqp::wire::Method;

/// A shorter stall is the ordinary pacing of a fast publisher.
const STALL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Blocking {
    Reading,
    Stalled { until: Instant },
    Blocked,
}

impl Blocking {
    pub fn is_blocked(self) -> bool {
        self == Self::Blocked
    }

    pub fn deadline(self) -> Option<Instant> {
        if let Self::Stalled { until } = self { Some(until) } else { None }
    }
}

impl Relay {
    #[inline]
    pub(super) fn advance_blocking(&mut self) {
        let (cx, before) = (&mut self.cx, self.blocking);
        let hindrance = cx.link.hindrance();
        self.blocking = match before {
            _ if hindrance.is_some() => Blocking::Blocked,
            _ if cx.link.has_room() => Blocking::Reading,
            Blocking::Reading => Blocking::Stalled { until: cx.now + STALL },
            Blocking::Stalled { until } if cx.now < until => before,
            _ => Blocking::Blocked,
        };
        let notice = match (before.is_blocked(), self.blocking.is_blocked()) {
            (false, true) => Method::Blocked { reason: hindrance.unwrap_or(b"riprap is waiting for the broker") },
            (true, false) => Method::Unblocked,
            _ => return,
        };
        self.client_pulse.heard(cx.now);
        if cx.terms.capabilities.blocked && self.client.is_listening() {
            notice.write(0, &mut cx.to_client);
        }
    }
}
