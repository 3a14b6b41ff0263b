//! Working through the client's bytes, a message at a time, until one must wait.

use std::mem;
use std::time::Instant;

use super::client::{Inflow, Presence, Skipping, Step};
use super::relay::Relay;
use super::{Server, Session, alone};
use crate::postgres::wire::frontend::{Message, SYNC};
use crate::postgres::wire::{Frame, Malformed, Notice, SqlState};

impl Session {
    /// Does everything that the latest event has made possible.
    pub(super) fn advance(&mut self, now: Instant) {
        self.conclude(now);
        if !self.inbox.is_empty() {
            let mut inbox = mem::take(&mut self.inbox);
            inbox.consume(self.pump(&inbox, now));
            self.inbox = inbox;
        }
        if self.inbox.is_empty()
            && let Some(mut relay) = self.relay(now)
        {
            relay.close_idle_request();
        }
    }

    #[inline]
    fn conclude(&mut self, now: Instant) {
        if let Some(exit) = self.relay(now).and_then(|mut relay| relay.conclude()) {
            self.exit(exit, now);
        }
    }

    /// Handles messages until one must wait, and says how many bytes that took.
    pub(super) fn pump(&mut self, bytes: &[u8], now: Instant) -> usize {
        let mut rest = bytes;
        self.held = false;
        while !rest.is_empty() && self.client.presence != Presence::Gone {
            match self.step(rest, now) {
                Ok(Step::Took(count)) => rest = rest.get(count..).unwrap_or_default(),
                Ok(Step::Goodbye) => self.end(None, now),
                Ok(step @ (Step::Hold | Step::NeedsMore)) => {
                    self.held = step == Step::Hold;
                    return bytes.len() - rest.len();
                }
                Err(Malformed(how)) => self.end(Some(Notice::fatal(SqlState::PROTOCOL_VIOLATION, how).into()), now),
            }
        }
        bytes.len()
    }

    fn step(&mut self, bytes: &[u8], now: Instant) -> Result<Step, Malformed> {
        match (&mut self.client.inflow, &mut self.server) {
            (Inflow::Between, _) => {}
            (Inflow::Streaming { .. }, Server::Attached(backend)) => {
                let step = Relay::new(&mut self.client, backend, now).stream(bytes);
                // The server may have ended the request, and have waited only for this message.
                self.conclude(now);
                return Ok(step);
            }
            _ => return Ok(self.client.drop_rest(bytes)),
        }
        let Some((message, frame)) = Message::first(bytes)? else {
            return Ok(Step::NeedsMore);
        };
        match (self.client.skipping, message) {
            (Skipping::No, _) | (_, Message::Sync | Message::Terminate) => self.dispatch(message, frame, bytes, now),
            // It is still owed its ReadyForQuery, which a Sync in its place will bring.
            (Skipping::Request, _) if message.stands_alone() => match self.sync(now)? {
                Step::Took(_) => Ok(self.client.drop_frame(frame)),
                step => Ok(step),
            },
            _ => {
                self.client.skipping = Skipping::UntilSync;
                Ok(self.client.drop_frame(frame))
            }
        }
    }

    fn sync(&mut self, now: Instant) -> Result<Step, Malformed> {
        let frame = Frame { tag: b'S', raw: SYNC, rest: 0 };
        self.dispatch(Message::Sync, frame, SYNC, now)
    }

    /// Gives the message at the start of `bytes` to whoever can answer it.
    #[inline]
    fn dispatch(
        &mut self,
        message: Message<'_>,
        frame: Frame<'_>,
        bytes: &[u8],
        now: Instant,
    ) -> Result<Step, Malformed> {
        if self.is_to_be_dismissed() && message.asks_for_work() && !alone::is_reset(message) {
            return Ok(Step::Hold);
        }
        let step = match &mut self.server {
            Server::Attached(backend) => Relay::new(&mut self.client, backend, now).forward(message, frame)?,
            Server::Awaited(_) => Step::Hold,
            Server::None => match (alone::answer(&mut self.client, message, frame, bytes)?, &self.refusal) {
                (Some(step), _) => step,
                (None, Some(fault)) => {
                    self.client.turn_down((**fault).clone());
                    Step::Took(0)
                }
                (None, None) => {
                    self.acquire(self.client.want(now));
                    Step::Hold
                }
            },
        };
        if matches!(step, Step::Took(_)) {
            self.client.forget_scan();
        }
        Ok(step)
    }
}
