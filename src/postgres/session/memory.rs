//! What a session holds of `postgres.max_memory`, and how it ends when it holds most.

use std::time::{Duration, Instant};

use super::link::ServerLink;
use super::loss::Cause;
use super::{Action, CloseReason, Event, ServerConnection, Session};
use crate::postgres::memory::{Held, Verdict};
use crate::postgres::signal::Signal;

/// How long a client that must end may wait for the server's answers, so that no outcome is left unknown.
const ANSWER_GRACE: Duration = Duration::from_secs(1);

impl Session {
    /// Reports what the session holds, along with the `socket_bytes` of its driver, and does what the budget asks.
    /// Says whether that may have left something to do.
    #[inline]
    pub fn check_memory(&mut self, socket_bytes: usize, now: Instant) -> bool {
        self.client.reader.trim();
        let held = Held { required: self.required_bytes() + socket_bytes, optional: self.optional_bytes() };
        let login = &mut self.client.state.login;
        match login.memory.report(held, &login.waker) {
            Verdict::Keep => false,
            Verdict::DropOptional => {
                self.drop_optional();
                true
            }
            verdict => self.end_for_memory(verdict == Verdict::End, now),
        }
    }

    #[inline]
    fn required_bytes(&self) -> usize {
        self.client.size() + self.link.connection().map_or(0, ServerConnection::size)
    }

    /// What the session can give up without its client noticing.
    #[inline]
    fn optional_bytes(&self) -> usize {
        self.link.connection().map_or(0, ServerConnection::optional_size)
    }

    fn drop_optional(&mut self) {
        self.link.connection_mut().into_iter().for_each(ServerConnection::drop_optional);
    }

    /// Gives the server connection back to the pool, or closes it if there is no room for what the client left on it.
    #[inline]
    pub(super) fn release(&mut self) {
        let Some(mut connection) = self.link.take_connection() else { return };
        if connection.reserve_for_pool(&self.client.state.login.memory) {
            self.actions.push_back(Action::Release(connection));
        } else {
            self.close_connection(CloseReason::Unusable);
        }
    }

    /// Whether the session must end, and only waits for the answers to what it has sent.
    #[inline]
    pub(super) fn is_out_of_memory(&self) -> bool {
        self.ends_at.is_some() && self.client.state.login.memory.must_end()
    }

    #[cold]
    pub(super) fn end_for_memory(&mut self, may_wait: bool, now: Instant) -> bool {
        let is_answer_due = self.link.connection().is_some_and(ServerConnection::is_answer_due);
        if may_wait && is_answer_due && !self.client.writer.is_closed() {
            self.ends_at.get_or_insert(now + ANSWER_GRACE);
            return false;
        }
        let (size, was_over) = (self.client.state.login.memory.size(), self.is_over());
        self.ends_at = None;
        self.lose(Cause::OutOfMemory, now);
        // Only a client that needs nothing of riprap until its next request can get the error then.
        if matches!(self.link, ServerLink::Broken(..)) && !self.client.is_quiet() {
            self.end(Some(Signal::out_of_memory().into()), now);
        }
        self.client.state.free();
        if !was_over {
            self.client.events.push_back(Event::OutOfMemory(size));
        }
        !was_over
    }
}
