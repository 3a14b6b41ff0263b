//! Relays between a client and its broker, as a state machine without I/O.
//!
//! Bytes, events and the time go in. Bytes and parking jobs come out. This file handles the client's side of the
//! connection, [`upstream`] the broker's side, and [`channel`] each channel's frames.

mod activity;
mod blocking;
mod channel;
mod channels;
mod client_info;
mod close;
mod context;
mod control;
mod heartbeat;
mod isolation;
mod queries;
mod tags;
#[cfg(test)]
mod tests;
mod upstream;

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use activity::Activity;
use blocking::BlockState;
use channel::Channel;
use channels::Channels;
pub use client_info::{Capabilities, ClientInfo};
use close::{BrokerState, ClientState};
use context::Context;
pub use control::{Control, Shutdown};
use fastrand::Rng;
use heartbeat::Heartbeat;
pub use queries::{ConsumerCount, PeerQuery, Purpose, QueueConsumers};
pub use tags::DeliveryId;

use super::Shared;
use super::parking::{Job, Outcome};
use super::wire::{Frame, Kind, Malformed, Method, NextRead, Output, Scanner};

pub struct Relay {
    cx: Context,
    client: ClientState,
    broker: BrokerState,
    from_client: Scanner,
    from_broker: Scanner,
    client_heartbeat: Heartbeat,
    broker_heartbeat: Heartbeat,
    channels: Channels,
    blocking: BlockState,
}

impl Relay {
    /// Takes over once both sides have logged in.
    pub fn new(info: ClientInfo, control: Control, shared: Arc<Shared>, rng: Rng, now: Instant) -> Self {
        Self {
            client_heartbeat: Heartbeat::new(info.client_heartbeat, now),
            broker_heartbeat: Heartbeat::new(info.broker_heartbeat, now),
            cx: Context::new(info, control, shared, rng, now),
            client: ClientState::Open,
            broker: BrokerState::Open,
            from_client: Scanner::default(),
            from_broker: Scanner::default(),
            channels: Channels::default(),
            blocking: BlockState::Reading,
        }
    }

    pub fn to_client(&mut self) -> &mut Output {
        &mut self.cx.to_client
    }

    pub fn info(&self) -> &ClientInfo {
        &self.cx.info
    }

    pub fn activity(&self) -> Activity<'_> {
        let mut activity = Activity::default();
        self.channels.iter().for_each(|channel| channel.describe(&mut activity));
        activity
    }

    /// Closes the connection for an operator, as the end of a shutdown does. That counts as no crash.
    pub fn kill(&mut self, now: Instant) {
        self.cx.is_killed = true;
        self.health_changed(now);
    }

    /// A copy waits for its channel's cancels. It would be sent to each window that is closing, and use up a delivery.
    pub fn next_job(&mut self) -> Option<Job<DeliveryId>> {
        let Context { jobs, upstream, .. } = &mut self.cx;
        let is_due =
            |job: &Job<DeliveryId>| job.task.reason().is_some() || !upstream.is_changing_consumers(job.id.channel);
        jobs.remove(jobs.iter().position(is_due)?)
    }

    pub fn take_peer_query(&mut self) -> Option<PeerQuery> {
        self.cx.peer_query.take()
    }

    #[inline]
    pub fn next_consumer_count(&mut self) -> Option<ConsumerCount> {
        self.cx.counts.pop()
    }

    /// Backpressure: neither side is read faster than the other accepts bytes.
    pub fn wants_client_bytes(&self) -> bool {
        self.has_client() && self.cx.upstream.has_room()
    }

    #[inline]
    pub fn next_client_read(&mut self) -> NextRead<'_> {
        self.from_client.next_read()
    }

    pub fn client_sent(&mut self, bytes: &[u8], now: Instant) {
        self.cx.now = now;
        self.client_heartbeat.received(now);
        let mut scanner = mem::take(&mut self.from_client);
        let limit = self.cx.info.frame_limit;
        match scanner.scan(bytes, limit, |frame| self.client_frame(frame)) {
            Ok(()) => self.from_client = scanner,
            Err(malformed) => self.reject_client(malformed),
        }
        self.advance();
    }

    /// Some of [`Self::to_client`] has been written.
    pub fn client_read(&mut self, now: Instant) {
        self.cx.now = now;
        self.client_heartbeat.sent(now);
        if !self.cx.client_lags() && mem::take(&mut self.cx.awaits_client) {
            self.channels.wake_all();
        }
        self.advance();
    }

    pub fn parking_reported(&mut self, id: DeliveryId, outcome: Outcome, now: Instant) {
        self.resolve(id, now, |channel, cx| channel.parker_reported(id, outcome, cx));
    }

    pub fn peers_replied(&mut self, peer_query: PeerQuery, had_trouble: bool, now: Instant) {
        for id in peer_query.ids {
            self.resolve(id, now, |channel, cx| channel.peers_replied(id, had_trouble, cx));
        }
    }

    pub fn consumers_counted(&mut self, count: &ConsumerCount, found: QueueConsumers, now: Instant) {
        self.cx.now = now;
        self.channels.update(count.channel, |channel| channel.consumers_counted(count, found, &mut self.cx));
        self.advance();
    }

    fn resolve(&mut self, id: DeliveryId, now: Instant, report: impl FnOnce(&mut Channel, &mut Context)) {
        self.cx.now = now;
        self.channels.update(id.channel, |channel| channel.issued(id).then(|| report(channel, &mut self.cx)));
        self.advance();
    }

    /// A dependency's breaker has opened or closed.
    pub fn health_changed(&mut self, now: Instant) {
        self.cx.now = now;
        self.channels.update_all(|channel| channel.follow_dependencies(&self.cx));
        self.advance();
    }

    pub fn apply(&mut self, control: Control, now: Instant) {
        self.cx.upstream.set_outage_timeout(control.outage_timeout);
        self.cx.control = control;
        self.channels.update_all(|channel| channel.refresh_policies(&self.cx));
        self.health_changed(now);
    }

    /// When [`Self::tick`] is next needed.
    pub fn deadline(&self) -> Option<Instant> {
        let client = self.client_heartbeat.deadline().filter(|_| self.has_client());
        let broker = self.broker_heartbeat.deadline().filter(|_| self.has_socket());
        let parts = [self.channels.deadline(), self.cx.upstream.deadline(), self.cx.isolation.deadline()];
        parts.into_iter().chain([client, broker, self.blocking.deadline(), self.client.deadline()]).flatten().min()
    }

    pub fn tick(&mut self, now: Instant) {
        self.cx.now = now;
        // Do not time out a peer that riprap is not reading, or has blocked.
        if !self.wants_client_bytes() || self.blocking == BlockState::Blocked {
            self.client_heartbeat.received(now);
        }
        if !self.wants_broker_bytes() {
            self.broker_heartbeat.received(now);
        }
        if self.client_heartbeat.has_timed_out(now) {
            tracing::info!(address = %self.cx.info.address, "an AMQP client missed its heartbeats");
            self.client_left(now);
        }
        if self.has_socket() && self.broker_heartbeat.has_timed_out(now) {
            self.cx.upstream.lose("it missed its heartbeats", now);
        }
        if self.has_client() {
            self.client_heartbeat.send_if_due(now, &mut self.cx.to_client);
        }
        if self.has_socket() {
            self.broker_heartbeat.send_if_due(now, self.cx.upstream.outbound());
        }
        self.channels.wake_if_due(now);
        self.advance();
    }

    fn client_frame(&mut self, frame: Frame<'_>) -> Result<(), Malformed> {
        let method = Method::of(frame)?;
        match method {
            Some(method @ (Method::Close { .. } | Method::CloseOk)) if frame.channel == 0 => self.client_closes(method),
            _ if frame.kind == Kind::Heartbeat || !self.client.may_send() => {}
            // RabbitMQ would answer 541, which looks like an outage.
            Some(method) if method.is_unknown() => return Err(Malformed::Expected("a method that a client may send")),
            Some(method @ Method::UpdateSecret { secret, .. }) => {
                self.cx.info.login = Arc::new(self.cx.info.login.with_secret(secret));
                self.cx.upstream.send(frame.channel, method);
            }
            Some(method @ Method::ChannelOpen { .. }) if frame.channel != 0 => {
                self.channels.open(frame.channel, &mut self.cx);
                self.cx.upstream.send(frame.channel, method);
            }
            _ => match (self.channels.update(frame.channel, |it| it.client_frame(frame, method, &mut self.cx)), method)
            {
                (Some(outcome), _) => outcome?,
                // The channel is not open. Let the broker report that.
                (None, Some(method)) => self.cx.upstream.send(frame.channel, method),
                (None, None) => self.cx.upstream.send_stray(frame),
            },
        }
        Ok(())
    }

    /// Does the work that is due: retries, new windows, recovery and delayed closes.
    fn advance(&mut self) {
        loop {
            self.channels.advance(&mut self.cx);
            self.advance_close();
            if !self.advance_upstream() && !self.channels.has_work() {
                break;
            }
        }
        if let Some(notice) = self.blocking.advance(&self.cx.upstream, self.cx.now) {
            self.client_heartbeat.received(self.cx.now);
            if self.cx.info.capabilities.blocked && self.client.may_receive() {
                notice.write(0, &mut self.cx.to_client);
            }
        }
    }
}
