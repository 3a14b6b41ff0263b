//! One client's connection and its broker's, as a state machine without I/O.
//!
//! Bytes, events and the time go in. Bytes for either side and parking jobs come out. This file
//! deals with the connection as a whole; each [`channel`] deals with its own frames.

mod channel;
mod context;
mod ending;
mod pulse;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use channel::Channel;
pub use channel::Ticket;
use context::Context;
pub use context::{Capabilities, Commons, Terms};
use ending::{BrokerSide, ClientSide};
use fastrand::Rng;
use pulse::Pulse;

use super::parking::{Job, Outcome};
use super::wire::{Frame, Kind, Malformed, Method, Scanner, frame};
use crate::net::Buffer;

pub struct Relay {
    cx: Context,
    client: ClientSide,
    broker: BrokerSide,
    from_client: Scanner,
    from_broker: Scanner,
    client_pulse: Pulse,
    broker_pulse: Pulse,
    channels: BTreeMap<u16, Channel>,
    channels_opened: u64,
    /// Channels that may have work of their own to do, once the frames at hand are dealt with.
    stirred: Vec<u16>,
    /// No channel has anything to do before this.
    wake: Option<Instant>,
    /// The broker has said that it does not read publishers.
    is_blocked: bool,
}

impl Relay {
    /// Takes over once both sides have logged in.
    pub fn new(terms: Terms, commons: Arc<Commons>, rng: Rng, now: Instant) -> Self {
        Self {
            client_pulse: Pulse::new(terms.client_heartbeat, now),
            broker_pulse: Pulse::new(terms.broker_heartbeat, now),
            cx: Context::new(terms, commons, rng, now),
            client: ClientSide::Open,
            broker: BrokerSide::Open,
            from_client: Scanner::default(),
            from_broker: Scanner::default(),
            channels: BTreeMap::new(),
            channels_opened: 0,
            stirred: Vec::new(),
            wake: None,
            is_blocked: false,
        }
    }

    pub fn to_client(&mut self) -> &mut Buffer {
        &mut self.cx.to_client
    }

    pub fn to_broker(&mut self) -> &mut Buffer {
        &mut self.cx.to_broker
    }

    pub fn next_job(&mut self) -> Option<Job<Ticket>> {
        self.cx.jobs.pop_front()
    }

    /// Neither side is read faster than the other takes its bytes.
    pub fn wants_client_bytes(&self) -> bool {
        self.has_client() && !self.cx.broker_lags()
    }

    pub fn wants_broker_bytes(&self) -> bool {
        self.has_broker() && !self.cx.client_lags()
    }

    pub fn client_sent(&mut self, bytes: &[u8], now: Instant) {
        self.cx.now = now;
        self.client_pulse.heard(now);
        let mut scanner = mem::take(&mut self.from_client);
        let limit = self.cx.terms.frame_limit;
        match scanner.scan(bytes, limit, |frame| self.client_frame(frame)) {
            Ok(()) => self.from_client = scanner,
            Err(malformed) => self.expel(malformed),
        }
        self.advance();
    }

    pub fn broker_sent(&mut self, bytes: &[u8], now: Instant) {
        self.cx.now = now;
        self.broker_pulse.heard(now);
        let mut scanner = mem::take(&mut self.from_broker);
        // A broker cannot split a header frame, so it sends one whole whatever was agreed.
        match scanner.scan(bytes, frame::LARGEST, |frame| self.broker_frame(frame)) {
            Ok(()) => self.from_broker = scanner,
            Err(malformed) => self.lose_broker(&format!("it broke the protocol: {malformed}")),
        }
        self.advance();
    }

    /// The client's socket took some bytes.
    pub fn client_read(&mut self, now: Instant) {
        self.cx.now = now;
        self.client_pulse.spoke(now);
        if !self.cx.client_lags() && mem::take(&mut self.cx.awaits_client) {
            self.stirred.extend(self.channels.keys());
            self.advance();
        }
    }

    /// The broker's socket took some bytes.
    pub fn broker_read(&mut self, now: Instant) {
        self.broker_pulse.spoke(now);
    }

    pub fn parking_reported(&mut self, ticket: Ticket, outcome: Outcome, now: Instant) {
        self.cx.now = now;
        if let Some(channel) = self.channels.get_mut(&ticket.channel) {
            channel.parking_reported(ticket, outcome, &mut self.cx);
            self.stirred.push(ticket.channel);
            self.advance();
        }
    }

    /// A dependency's breaker has opened or closed.
    pub fn health_changed(&mut self, now: Instant) {
        self.cx.now = now;
        self.stirred.extend(self.channels.keys());
        self.advance();
    }

    /// When [`Self::tick`] is next needed.
    pub fn deadline(&self) -> Option<Instant> {
        let client = self.client_pulse.deadline().filter(|_| self.has_client());
        let broker = self.broker_pulse.deadline().filter(|_| self.has_broker());
        let deadlines = [self.wake, client, broker, self.ending_deadline()];
        deadlines.into_iter().flatten().min()
    }

    pub fn tick(&mut self, now: Instant) {
        self.cx.now = now;
        // Silence says nothing about a peer that is not being read, or that was told to wait.
        if !self.wants_client_bytes() || self.is_blocked {
            self.client_pulse.heard(now);
        }
        if !self.wants_broker_bytes() {
            self.broker_pulse.heard(now);
        }
        if self.client_pulse.has_stopped(now) {
            tracing::info!(address = %self.cx.terms.address, "an AMQP client missed its heartbeats");
            self.client_left(now);
        }
        if self.broker_pulse.has_stopped(now) {
            self.lose_broker("it missed its heartbeats");
        }
        if self.has_client() {
            self.client_pulse.beat(now, &mut self.cx.to_client);
        }
        if self.has_broker() {
            self.broker_pulse.beat(now, &mut self.cx.to_broker);
        }
        if self.wake.take_if(|wake| *wake <= now).is_some() {
            self.stirred.extend(self.channels.keys());
        }
        self.advance();
    }

    fn client_frame(&mut self, frame: Frame<'_>) -> Result<(), Malformed> {
        let method = match frame.kind {
            Kind::Heartbeat => return Ok(()),
            Kind::Method => Some(Method::parse(frame.payload)?),
            Kind::Header | Kind::Body => None,
        };
        match method {
            _ if self.client != ClientSide::Open => self.closing_client_said(method),
            Some(Method::Close { .. }) if frame.channel == 0 => self.client_closes(frame),
            Some(Method::UpdateSecret { secret, .. }) => {
                self.cx.terms.login = Arc::new(self.cx.terms.login.with_secret(secret));
                self.cx.to_broker.push(frame.bytes);
            }
            Some(Method::ChannelOpen { .. }) if frame.channel != 0 => {
                self.channels_opened += 1;
                let mut channel = Channel::new(frame.channel, self.channels_opened);
                if let Some(previous) = self.channels.remove(&frame.channel) {
                    channel.succeed(previous, &mut self.cx);
                }
                self.channels.insert(frame.channel, channel);
                self.cx.to_broker.push(frame.bytes);
            }
            _ => match self.channels.get_mut(&frame.channel) {
                Some(channel) => {
                    channel.client_frame(frame, method, &mut self.cx)?;
                    stir(&mut self.stirred, channel);
                }
                // The broker knows best what to say to that.
                None => self.cx.to_broker.push(frame.bytes),
            },
        }
        Ok(())
    }

    fn broker_frame(&mut self, frame: Frame<'_>) -> Result<(), Malformed> {
        let method = match frame.kind {
            _ if !self.has_broker() => return Ok(()),
            Kind::Heartbeat => return Ok(()),
            Kind::Method => Some(Method::parse(frame.payload)?),
            Kind::Header | Kind::Body => None,
        };
        match method {
            Some(Method::Close { .. }) => self.broker_closes(frame),
            Some(Method::CloseOk) => self.broker_closed(),
            Some(method @ (Method::Blocked { .. } | Method::Unblocked)) => {
                self.is_blocked = method != Method::Unblocked;
                self.client_pulse.heard(self.cx.now);
                if self.cx.terms.capabilities.blocked && self.has_client() {
                    self.cx.to_client.push(frame.bytes);
                }
            }
            _ if !self.has_client() => {}
            _ => match self.channels.get_mut(&frame.channel) {
                Some(channel) => {
                    channel.broker_frame(frame, method, &mut self.cx)?;
                    stir(&mut self.stirred, channel);
                }
                None => self.cx.to_client.push(frame.bytes),
            },
        }
        Ok(())
    }

    /// Does what no frame asks for directly: retries, fresh windows and closes that were put off.
    fn advance(&mut self) {
        while let Some(number) = self.stirred.pop() {
            let Some(channel) = self.channels.get_mut(&number) else {
                continue;
            };
            let wake = channel.advance(&mut self.cx);
            self.wake = self.wake.into_iter().chain(wake).min();
            if channel.is_over() {
                self.channels.remove(&number);
            }
        }
        self.advance_ending();
    }
}

#[inline]
fn stir(stirred: &mut Vec<u16>, channel: &Channel) {
    if !channel.is_at_rest() && stirred.last() != Some(&channel.number()) {
        stirred.push(channel.number());
    }
}
