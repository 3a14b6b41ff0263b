//! The relay's broker side. A `RecoveringConnection` turns successive sockets into one stream of frames.

use std::mem;
use std::time::Instant;

use super::Relay;
use crate::amqp::broker::Error;
use crate::amqp::resume::RecoveringConnection;
use crate::amqp::wire::{Frame, Malformed, Method, NextRead, Output, Scanner, frame};

impl Relay {
    /// After a change to it, call [`Self::tick`].
    pub fn upstream(&mut self) -> &mut RecoveringConnection {
        &mut self.cx.upstream
    }

    pub fn to_broker(&mut self) -> &mut Output {
        self.cx.upstream.outbound()
    }

    /// If false, the broker's socket can be flushed and closed.
    pub fn has_socket(&self) -> bool {
        self.cx.upstream.has_socket()
    }

    pub fn wants_broker_bytes(&self) -> bool {
        self.has_socket() && !self.cx.client_lags()
    }

    /// Whether the driver should reconnect, and report to [`Self::dialled`].
    pub fn is_dialling(&self) -> bool {
        self.cx.upstream.is_dialling()
    }

    pub fn dialled(&mut self, outcome: Result<(), Error>, now: Instant) {
        self.cx.now = now;
        let upstream = &mut self.cx.upstream;
        match outcome {
            Ok(()) => {
                upstream.connected(now);
                self.from_broker = Scanner::default();
                self.broker_heartbeat.received(now);
            }
            Err(Error::Refused { code, text }) => upstream.refused(code, text.as_bytes(), (0, 0), now),
            Err(why @ Error::LimitLowered(_)) => upstream.give_up(&format!("cannot restore this connection: {why}")),
            Err(error) => upstream.lose(&error.to_string(), now),
        }
        self.advance();
    }

    #[inline]
    pub fn next_broker_read(&mut self) -> NextRead<'_> {
        self.from_broker.next_read()
    }

    pub fn broker_sent(&mut self, bytes: &[u8], now: Instant) {
        self.cx.now = now;
        self.broker_heartbeat.received(now);
        let mut scanner = mem::take(&mut self.from_broker);
        // A broker cannot split a header frame, so one may exceed `frame_max`.
        let outcome = scanner.scan(bytes, frame::LARGEST, |frame| {
            let passes = self.cx.upstream.receive(frame, now)?;
            self.read_upstream()?;
            if passes { self.broker_frame(frame) } else { Ok(()) }
        });
        match outcome {
            Ok(()) => self.from_broker = scanner,
            Err(malformed) => self.reject_broker(malformed),
        }
        self.advance();
    }

    /// Some of [`Self::to_broker`] has been written.
    pub fn broker_read(&mut self, now: Instant) {
        self.cx.now = now;
        self.broker_heartbeat.sent(now);
        self.advance();
    }

    pub fn broker_left(&mut self, why: &str, now: Instant) {
        self.cx.now = now;
        self.cx.upstream.lose(why, now);
        self.advance();
    }

    /// The client may have part of a message, so reconnecting cannot hide this.
    fn reject_broker(&mut self, malformed: Malformed) {
        if self.cx.upstream.has_socket() {
            self.cx.upstream.give_up(&format!("hung up on a broker that broke the protocol: {malformed}"));
        }
    }

    /// Returns whether the upstream connection produced any frames.
    pub(super) fn advance_upstream(&mut self) -> bool {
        self.cx.upstream.advance(self.cx.now);
        if self.cx.to_client.is_empty() {
            self.cx.upstream.client_caught_up();
        }
        self.read_upstream().unwrap_or_else(|malformed| {
            self.reject_broker(malformed);
            true
        })
    }

    #[inline]
    fn read_upstream(&mut self) -> Result<bool, Malformed> {
        let mut had_frames = false;
        while let Some(frames) = self.cx.upstream.take_frames() {
            frame::each(&frames).try_for_each(|frame| self.broker_frame(frame))?;
            had_frames = true;
        }
        while let Some(number) = self.cx.upstream.next_requeued() {
            self.channels.update(number, |channel| channel.mark_deliveries_stale(&self.cx));
        }
        Ok(had_frames)
    }

    fn broker_frame(&mut self, frame: Frame<'_>) -> Result<(), Malformed> {
        let method = Method::of(frame)?;
        match method {
            Some(Method::Close { .. }) => self.broker_closes(frame),
            Some(Method::CloseOk) => self.broker_closed(),
            _ if self.client.may_receive() => self.channel_frame(frame, method)?,
            _ => {
                // A closing channel still takes deliveries, but nothing may follow the close that the client was sent.
                let for_client = mem::take(&mut self.cx.to_client);
                let outcome = self.channel_frame(frame, method);
                self.cx.to_client = for_client;
                outcome?;
            }
        }
        Ok(())
    }

    #[inline]
    fn channel_frame(&mut self, frame: Frame<'_>, method: Option<Method<'_>>) -> Result<(), Malformed> {
        let outcome = self.channels.update(frame.channel, |channel| channel.broker_frame(frame, method, &mut self.cx));
        outcome.unwrap_or_else(|| {
            self.cx.to_client.push_frame(frame);
            Ok(())
        })
    }
}
