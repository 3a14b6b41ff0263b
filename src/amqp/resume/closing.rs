//! A close waits until the broker has confirmed what was published, so that a clean one means nothing was lost.

use std::mem;
use std::time::{Duration, Instant};

use super::{Line, Link, State};
use crate::amqp::wire::{Method, OwnedMethod};

/// How long a broker that is there, and not blocked, may leave a close waiting without any progress.
const PATIENCE: Duration = Duration::from_secs(30);

impl Link {
    /// The relay gets a `close-ok`, or else a close that says what went wrong.
    pub fn close(&mut self, close: OwnedMethod) {
        self.close = Some(close);
        self.trunk.is_closing = true;
    }

    pub(super) fn patience_ends(&self) -> Option<Instant> {
        self.waiting_since.filter(|_| self.blocked.is_none()).map(|since| since + PATIENCE)
    }

    pub(super) fn advance_close(&mut self, now: Instant) {
        if !self.is_over()
            && self.is_quiet()
            && let Some(close) = self.close.take()
        {
            if !self.has_socket() {
                return self.end(Method::CloseOk);
            }
            close.get().write(0, &mut self.trunk.to_broker);
            (self.state, self.outage, self.trunk.is_ready) = (State::Closing, None, false);
        }
        let is_waiting = self.has_socket()
            && self.outage.is_none()
            && (self.trunk.is_closing || self.lines.values().any(Line::awaits_confirms));
        let has_progressed = mem::take(&mut self.trunk.has_progressed);
        self.waiting_since = is_waiting.then(|| self.waiting_since.filter(|_| !has_progressed).unwrap_or(now));
        if self.patience_ends().is_some_and(|ends| ends <= now) {
            self.give_up(&format!("waited {} s for the broker to confirm or answer", PATIENCE.as_secs()));
        }
    }
}
