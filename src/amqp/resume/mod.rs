//! Connection recovery, as a state machine without I/O.
//!
//! To the relay, a [`RecoveringConnection`] is a broker that never restarts. It records the [`topology`], each
//! [`channel`]'s setup and the commands in flight. After an [`outage`] it restores the first two, and resends the
//! commands.

mod channel;
mod channels;
mod command;
mod numbers;
mod outage;
mod publish;
mod refusal;
mod state;
mod steps;
#[cfg(test)]
mod tests;
mod topology;

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use channel::RecoveringChannel;
use channels::{Channels, Condition};
pub use command::GENERATED_PREFIX;
use fastrand::Rng;
use numbers::Borrower;
use outage::{Outage, PastOutage};
pub use publish::{MAX_UNFINISHED, PartialPublish, Publish, RESENT_HEADER};
use refusal::Cause;
use state::ConnectionState;
pub use state::{BACKOFF, Handshake};
pub use topology::Temporaries;
use topology::{LateBindings, Redeclare};

use super::Shared;
use super::wire::{self, Frame, Kind, Malformed, Method, Output, OwnedMethod, code};
use crate::health::{Problem, ProblemGuard};
use crate::net::Buffer;

/// The pseudo-queue from which an RPC caller gets its replies.
const DIRECT_REPLY_TO: &[u8] = b"amq.rabbitmq.reply-to";
/// How long a close waits for a connected, unblocked broker that makes no progress.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a binding waits for its other end, if `outage_timeout` is off.
const LATE_BINDING_TIMEOUT: Duration = Duration::from_secs(60);

pub struct RecoveringConnection {
    state: SocketState,
    conn: ConnectionState,
    channels: Channels,
    late_bindings: Option<Box<LateBindings>>,
    outage: Option<Outage>,
    last_outage: Option<PastOutage>,
    outage_timeout: Option<Duration>,
    /// The relay's `connection.close`, delayed until nothing is in flight.
    close: Option<OwnedMethod>,
    /// Since when a close or a `tx.select` has waited for a silent broker.
    waiting_since: Option<Instant>,
    /// The reason in the broker's `connection.blocked`.
    blocked: Option<Box<(Box<[u8]>, ProblemGuard)>>,
}

enum SocketState {
    Up,
    Backoff {
        until: Instant,
    },
    Dialling,
    /// The topology is being redeclared. Channels wait, since they may depend on it.
    Redeclaring(Box<Redeclare>),
    /// The broker has been sent a close.
    Closing,
    Closed,
}

impl RecoveringConnection {
    /// Takes over a connection that has logged in.
    pub fn new(shared: Arc<Shared>, outage_timeout: Option<Duration>, rng: Rng) -> Self {
        Self {
            state: SocketState::Up,
            conn: ConnectionState::new(shared, rng),
            channels: Channels::default(),
            late_bindings: None,
            outage: None,
            last_outage: None,
            outage_timeout,
            close: None,
            waiting_since: None,
            blocked: None,
        }
    }

    pub fn set_handshake(&mut self, handshake: Handshake) {
        self.conn.handshake = handshake;
    }

    pub fn set_outage_timeout(&mut self, timeout: Option<Duration>) {
        self.outage_timeout = timeout;
    }

    pub fn outbound(&mut self) -> &mut Output {
        &mut self.conn.to_broker
    }

    /// Frames for the relay, to be handled before any that [`Self::receive`] passes.
    #[inline]
    pub fn take_frames(&mut self) -> Option<Buffer> {
        (!self.conn.to_relay.is_empty()).then(|| mem::take(&mut self.conn.to_relay))
    }

    /// A channel whose deliveries the broker has requeued. Their acks are ignored.
    #[inline]
    pub fn next_requeued(&mut self) -> Option<u16> {
        self.conn.requeued.pop()
    }

    pub fn has_socket(&self) -> bool {
        matches!(self.state, SocketState::Up | SocketState::Redeclaring(_) | SocketState::Closing)
    }

    pub fn is_over(&self) -> bool {
        matches!(self.state, SocketState::Closed)
    }

    /// Whether the broker has stopped reading because of an alarm.
    pub fn is_blocked_by_broker(&self) -> bool {
        self.blocked.is_some()
    }

    /// The reason to send the client in `connection.blocked`.
    pub fn blocked_reason(&self) -> Option<&[u8]> {
        let is_waiting = self.outage.is_some() && self.channels.any(Condition::HasUnconfirmed);
        self.blocked
            .as_ref()
            .map(|blocked| &*blocked.0)
            .or(is_waiting.then_some(b"riprap is reconnecting to the broker"))
    }

    /// Past `max_memory`, a client waits only for its own commands in flight.
    #[inline]
    pub fn has_room(&self) -> bool {
        !self.conn.broker_lags() && (!self.conn.shared.memory.is_over_limit() || self.is_idle())
    }

    /// Whether no command awaits a reply or a confirm.
    pub fn is_idle(&self) -> bool {
        !self.channels.any(Condition::Busy)
    }

    /// Whether some channel has uncommitted work.
    pub fn is_in_transaction(&self) -> bool {
        self.channels.any(Condition::InTransaction)
    }

    /// Frees the memory reserved for a large message, once the client has read it.
    pub fn client_caught_up(&mut self) {
        self.conn.unread = None;
    }

    #[inline]
    pub fn send(&mut self, number: u16, method: Method<'_>) {
        self.channels.with(number, &mut self.conn, |channel, conn| channel.send(method, conn));
    }

    #[inline]
    pub fn publish(&mut self, number: u16, publish: Publish) {
        self.channels.with(number, &mut self.conn, |channel, conn| channel.publish(publish, conn));
    }

    pub fn is_changing_consumers(&mut self, number: u16) -> bool {
        self.channels.with(number, &mut self.conn, |channel, _| channel.is_changing_consumers())
    }

    /// Reopens a channel, which requeues its deliveries in order. Returns false if it cannot.
    pub fn reopen(&mut self, number: u16) -> bool {
        self.channels.with(number, &mut self.conn, RecoveringChannel::reopen)
    }

    /// Forwards content for a channel that is not open, so that the broker reports it.
    pub fn send_stray(&mut self, frame: Frame<'_>) {
        let is_open = self.channels.contains(frame.channel) || self.conn.numbers.borrower(frame.channel).is_some();
        if matches!(self.state, SocketState::Up) && !is_open {
            self.conn.to_broker.push_frame(frame);
        }
    }

    /// Handles a frame from the broker. Returns whether to pass it to the relay unchanged.
    #[inline]
    pub fn receive(&mut self, frame: Frame<'_>, now: Instant) -> Result<bool, Malformed> {
        if !self.has_socket() {
            return Ok(false);
        }
        self.conn.heard_at = Some(now);
        if frame.kind == Kind::Heartbeat {
            return Ok(false);
        }
        let method = Method::of(frame)?;
        match (method, &mut self.state) {
            (Some(Method::Close { code, text, class, id }), _) => {
                Method::CloseOk.write(0, &mut self.conn.to_broker);
                self.refused(code, text, (class, id), now);
            }
            (Some(Method::CloseOk), SocketState::Closing) => self.end(Method::CloseOk),
            (Some(Method::Blocked { reason }), _) => {
                let guard = self.conn.shared.health.problems.begin(Problem::PublisherBlocked, &wire::text(reason), now);
                self.blocked = Some(Box::new((reason.into(), guard)));
            }
            (Some(Method::Unblocked), _) => self.unblock(now),
            (Some(method), SocketState::Redeclaring(redeclare)) => redeclare.receive(method, &mut self.conn, now),
            _ => match self.conn.numbers.borrower(frame.channel) {
                Some(borrower) => self.receive_borrowed(borrower, frame, method, now)?,
                None => {
                    let receive =
                        |channel: &mut RecoveringChannel, conn: &mut _| channel.receive(frame, method, conn, now);
                    return self.channels.with(frame.channel, &mut self.conn, receive);
                }
            },
        }
        Ok(false)
    }

    fn receive_borrowed(
        &mut self,
        borrower: Borrower,
        frame: Frame<'_>,
        method: Option<Method<'_>>,
        now: Instant,
    ) -> Result<(), Malformed> {
        let conn = &mut self.conn;
        match (borrower, method, &mut self.late_bindings) {
            _ if !conn.is_ready => {}
            (Borrower::Topology, Some(reply), Some(late_bindings)) => late_bindings.receive(reply, conn, now),
            (Borrower::Topology, ..) => {}
            (Borrower::Commit(owner), ..) => {
                match method {
                    Some(reply) if reply.is_reply_to(Method::TxCommit) => {
                        Method::CHANNEL_CLOSE.write(frame.channel, &mut conn.to_broker)
                    }
                    Some(Method::ChannelClose { .. }) => {
                        Method::ChannelCloseOk.write(frame.channel, &mut conn.to_broker)
                    }
                    _ => {}
                }
                if let Some(Method::ChannelClose { .. } | Method::ChannelCloseOk) = method {
                    conn.numbers.give_back(frame.channel);
                }
                self.channels.with(owner, conn, |channel, conn| channel.receive_for_commit(frame, method, conn))?;
            }
        }
        Ok(())
    }

    /// Time spent blocked does not count towards timeouts.
    fn unblock(&mut self, now: Instant) {
        self.blocked = None;
        self.waiting_since = None;
        if let Some(outage) = &mut self.outage {
            outage.unblocked(now);
        }
    }

    /// When [`Self::advance`] is next needed.
    pub fn deadline(&self) -> Option<Instant> {
        let next_step = match &self.state {
            SocketState::Up => {
                let late_bindings = self.late_bindings.as_ref().and_then(|it| it.deadline());
                self.channels.deadline().into_iter().chain(late_bindings).min()
            }
            SocketState::Backoff { until } => Some(*until),
            SocketState::Redeclaring(redeclare) => redeclare.deadline(),
            SocketState::Dialling | SocketState::Closing | SocketState::Closed => None,
        };
        next_step.into_iter().chain(self.outage_deadline()).chain(self.stall_deadline()).min()
    }

    /// Does the work that is due: backlogs, recovery and timeouts.
    #[inline]
    pub fn advance(&mut self, now: Instant) {
        let is_recovering = self.outage.is_some() || self.late_bindings.is_some() || self.conn.refusal.is_some();
        let is_waiting = self.conn.is_closing || self.waiting_since.is_some();
        if self.channels.has_work() || is_recovering || is_waiting {
            self.work(now);
        }
    }

    fn work(&mut self, now: Instant) {
        if self.conn.is_ready {
            self.late_bindings.take_if(|late_bindings| late_bindings.advance(&mut self.conn, now));
        }
        self.advance_outage(now);
        self.channels.advance(&mut self.conn, now);
        self.end_outage(now);
        self.advance_close(now);
    }

    /// Waits until all publishes are confirmed, so that a clean close means that none was lost.
    /// The relay gets a `close-ok`, or a close with the error.
    pub fn close(&mut self, close: OwnedMethod) {
        self.close = Some(close);
        self.conn.is_closing = true;
    }

    fn stall_deadline(&self) -> Option<Instant> {
        self.waiting_since.filter(|_| self.blocked.is_none()).map(|since| since + STALL_TIMEOUT)
    }

    fn advance_close(&mut self, now: Instant) {
        if !self.is_over()
            && self.is_idle()
            && let Some(close) = self.close.take()
        {
            if !self.has_socket() {
                return self.end(Method::CloseOk);
            }
            close.get().write(0, &mut self.conn.to_broker);
            (self.state, self.outage, self.conn.is_ready) = (SocketState::Closing, None, false);
        }
        let is_waiting = self.has_socket()
            && self.outage.is_none()
            && (self.conn.is_closing || self.channels.any(Condition::AwaitsConfirms));
        let has_progressed = mem::take(&mut self.conn.has_progressed);
        self.waiting_since = is_waiting.then(|| self.waiting_since.filter(|_| !has_progressed).unwrap_or(now));
        if self.stall_deadline().is_some_and(|ends| ends <= now) {
            self.give_up(&format!("waited {} s for the broker to confirm or answer", STALL_TIMEOUT.as_secs()));
        }
    }

    /// Sends the relay its last frame.
    fn end(&mut self, last: Method<'_>) {
        last.write(0, &mut self.conn.to_relay);
        (self.state, self.conn.is_ready) = (SocketState::Closed, false);
        (self.outage, self.waiting_since, self.blocked) = (None, None, None);
        (self.channels, self.late_bindings, self.conn.refusal) = Default::default();
    }
}

// Losing the broker, and reconnecting.
impl RecoveringConnection {
    /// Whether the caller should reconnect. It reports the result to [`Self::connected`], [`Self::refused`],
    /// [`Self::lose`] or [`Self::give_up`].
    pub fn is_dialling(&self) -> bool {
        matches!(self.state, SocketState::Dialling)
    }

    pub fn connected(&mut self, now: Instant) {
        self.conn.to_broker.clear();
        self.conn.heard_at = Some(now);
        self.state = SocketState::Redeclaring(Redeclare::new(&mut self.conn).into());
    }

    /// The broker has closed the connection, or refused a new one. `class` and `id` name the method at fault.
    pub fn refused(&mut self, code: u16, text: &[u8], (class, id): (u16, u16), now: Instant) {
        let why = wire::text(text);
        let is_announced = code == code::CONNECTION_FORCED && (why.contains("shutdown") || why.contains("maintenance"));
        if !is_announced && code != code::INTERNAL_ERROR {
            // Any other close is about the client, and not about the broker.
            return self.end(Method::Close { code, text, class, id });
        }
        if is_announced {
            self.conn.shared.monitor.announced_shutdown(now);
        }
        self.lose(&why, now);
        self.outage.iter_mut().filter(|_| is_announced).for_each(Outage::announced);
    }

    /// The socket was lost, or connecting failed.
    pub fn lose(&mut self, why: &str, now: Instant) {
        let was_ready = match self.state {
            SocketState::Closed | SocketState::Backoff { .. } => return,
            // Everything sent before the close was confirmed.
            SocketState::Closing => return self.end(Method::CloseOk),
            SocketState::Up => true,
            SocketState::Dialling | SocketState::Redeclaring(_) => false,
        };
        let mut outage = self.outage.take().unwrap_or_else(|| {
            tracing::info!(why, "an AMQP client lost its broker");
            // A command that crashes the broker each time must not be resent for ever.
            let is_repeat = self.channels.iter().any(RecoveringChannel::is_repeating);
            Outage::new(self.last_outage.filter(|_| is_repeat), &self.conn, now)
        });
        self.state = SocketState::Backoff { until: outage.failed(why, &mut self.conn, now) };
        (self.conn.is_ready, self.conn.is_resuming) = (false, true);
        (self.blocked, self.waiting_since, self.late_bindings) = (None, None, None);
        self.conn.numbers.give_all_back();
        if self.channels.iter().any(RecoveringChannel::is_streaming) {
            return self
                .give_up(&format!("lost the broker in the middle of a message too large for max_memory: {why}"));
        }
        if self.conn.topology.has_overflowed() {
            return self.give_up(&format!("lost the broker, and this connection declared too much to restore: {why}"));
        }
        if was_ready {
            self.channels.lose(&mut self.conn);
            if self.channels.any(Condition::HasLostLock) || self.conn.topology.has_lock() {
                outage.lost_locks(&self.conn, now);
            }
        }
        self.outage = Some(outage);
    }

    /// Closes the connection with 320.
    pub fn give_up(&mut self, why: &str) {
        let why = match self.channels.iter().map(RecoveringChannel::unconfirmed).sum::<usize>() {
            0 => format!("riprap {why}"),
            count => format!("{count} published messages may be lost: riprap {why}"),
        };
        self.conn.shared.monitor.gave_up(&why);
        if self.has_socket() {
            Method::close(code::SUCCESS, "riprap gave up").write(0, &mut self.conn.to_broker);
        }
        self.end(Method::close(code::CONNECTION_FORCED, &format!("CONNECTION_FORCED - {why}")));
    }

    fn outage_deadline(&self) -> Option<Instant> {
        self.outage.as_ref().filter(|_| self.blocked.is_none())?.deadline(self.outage_timeout)
    }

    fn advance_outage(&mut self, now: Instant) {
        match (self.conn.refusal.take(), &mut self.outage) {
            (Some(refusal), _) if refusal.cause == Cause::Final => {
                return self.give_up(&format!("cannot restore this connection: {}", refusal.why));
            }
            (Some(refusal), Some(outage)) => outage.refused(refusal),
            _ => {}
        }
        if let Some(outage) = self.outage.as_ref().filter(|_| self.outage_deadline().is_some_and(|ends| ends <= now)) {
            return self.give_up(&outage.expired(now));
        }
        if matches!(self.state, SocketState::Backoff { until } if until <= now) {
            self.state = SocketState::Dialling;
        } else if let SocketState::Redeclaring(redeclare) = &mut self.state
            && redeclare.advance(&mut self.conn, now)
        {
            (self.state, self.conn.is_ready) = (SocketState::Up, true);
            self.channels.wake_all();
            self.bind_late(now);
        }
    }

    fn bind_late(&mut self, now: Instant) {
        if self.late_bindings.is_none() {
            let until = now + self.outage_timeout.unwrap_or(LATE_BINDING_TIMEOUT);
            self.late_bindings = LateBindings::new(until, &self.conn, now).map(Box::new);
        }
    }

    fn end_outage(&mut self, now: Instant) {
        if !matches!(self.state, SocketState::Up) || self.channels.any(Condition::HasLostLock) {
            return;
        }
        self.outage.iter_mut().for_each(Outage::regained_locks);
        if let Some(outage) = self.outage.take_if(|_| !self.channels.any(Condition::Unattached)) {
            self.last_outage = Some(outage.end(&mut self.conn, now));
            self.bind_late(now);
        }
    }
}
