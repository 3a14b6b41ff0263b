//! A channel that is reopened at the broker after an outage.
//!
//! Commands are sent in order, and none follows a request until its reply arrives. So the broker has accepted a prefix
//! of them, which [`Setup`] summarises, and the rest can be resent unchanged.

mod backlog;
mod confirms;
mod consumers;
mod incoming;
mod prefetch;
mod restore;
mod setup;
mod stream;
mod tags;
mod transaction;

use std::mem;
use std::time::Instant;

use backlog::Backlog;
use confirms::Confirms;
use incoming::IncomingMessage;
use restore::{Progress, Restore};
use setup::{Mode, Setup};
use tags::{TagState, Tags};
use transaction::HeldTransaction;

use super::Publish;
use super::command::{Command, Request};
use super::refusal::{Cause, Refusal};
use super::state::ConnectionState;
use super::topology::Object;
use crate::amqp::wire::{Frame, MAX_NAME, Malformed, Method, code, flag, frame};
use crate::net::Buffer;

#[derive(Default)]
pub(super) struct RecoveringChannel {
    number: u16,
    state: ChannelState,
    /// `None` if the channel is closed at the broker, and is not to be restored.
    setup: Option<Setup>,
    /// The relay was sent a `channel.close`.
    awaits_close_ok: bool,
    backlog: Backlog,
    pending: Option<Request>,
    confirms: Confirms,
    /// Something was published or settled since the last commit or rollback.
    is_uncommitted: bool,
    held: Option<Box<HeldTransaction>>,
    tags: Tags,
    incoming: IncomingMessage,
}

#[derive(Default)]
enum ChannelState {
    #[default]
    Attached,
    /// Both sides sent `channel.close`. RabbitMQ may not reply if riprap replies first.
    CloseCrossed,
    Detached {
        until: Option<Instant>,
        failures: u32,
    },
    Restoring(Box<Restore>),
}

impl RecoveringChannel {
    pub fn new(number: u16) -> Self {
        Self { number, ..Self::default() }
    }

    #[inline]
    pub fn is_attached(&self) -> bool {
        matches!(self.state, ChannelState::Attached | ChannelState::CloseCrossed)
    }

    /// Whether [`Self::advance`] may have something to do.
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.backlog.is_empty() && self.pending.is_none() || matches!(self.state, ChannelState::Detached { .. })
    }

    /// Whether its next command waits only for the broker to read, or for riprap to give the channel's number back.
    pub fn is_held_up(&self) -> bool {
        self.has_work() && self.is_attached() && !self.awaits_confirms()
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.backlog.is_empty() && self.pending.is_none() && self.confirms.is_empty()
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.setup.is_none() && !self.awaits_close_ok && self.is_idle() && self.incoming.is_none()
    }

    /// Whether the broker has yet to answer a request that starts or ends a consumer.
    pub fn is_changing_consumers(&self) -> bool {
        let pending = self.pending.as_ref().map(|request| request.method.get());
        matches!(pending, Some(Method::Qos { .. } | Method::Consume { .. } | Method::Cancel { .. }))
    }

    pub fn is_streaming(&self) -> bool {
        self.incoming.is_streaming()
    }

    #[inline]
    pub fn is_in_transaction(&self) -> bool {
        self.mode() == Mode::Transactions && (self.is_uncommitted || !self.is_idle())
    }

    /// Whether another client could take the place of one of its exclusive consumers.
    #[inline]
    pub fn has_lost_lock(&self) -> bool {
        !self.is_attached() && self.setup.as_ref().is_some_and(|setup| setup.consumers().has_exclusive())
    }

    /// Whether the oldest command in flight was already sent before an outage.
    pub fn is_repeating(&self) -> bool {
        match self.confirms.unconfirmed().next() {
            Some(publish) => publish.is_repeat(),
            None => self.pending.as_ref().is_some_and(|request| request.is_repeat),
        }
    }

    /// How many published messages the broker may not have.
    pub fn unconfirmed(&self) -> usize {
        self.confirms.unconfirmed().count() + self.backlog.publishes()
    }

    #[inline]
    pub fn has_unconfirmed(&self) -> bool {
        !self.confirms.is_empty() || self.backlog.publishes() > 0
    }

    /// Whether the next command ends the broker's channel or its confirms, and so must wait for them.
    #[inline]
    pub fn awaits_confirms(&self) -> bool {
        let next = || self.backlog.next_method();
        !self.confirms.is_empty()
            && next().is_some_and(|it| matches!(it, Method::ChannelClose { .. }) || self.leaves_confirms(it))
    }

    /// Whether `method` makes a channel transactional on which riprap has turned confirms on. RabbitMQ refuses that.
    fn leaves_confirms(&self, method: Method<'_>) -> bool {
        method == Method::TxSelect && self.confirms.is_selected() && self.mode() == Mode::Plain
    }

    #[inline]
    fn mode(&self) -> Mode {
        self.setup.as_ref().map_or(Mode::Plain, Setup::mode)
    }

    #[inline]
    fn may_send(&self, conn: &ConnectionState) -> bool {
        matches!(self.state, ChannelState::Attached)
            && self.pending.is_none()
            && conn.is_ready
            && conn.numbers.borrower(self.number).is_none()
    }
}

// Commands to the broker.
impl RecoveringChannel {
    #[inline]
    pub fn send(&mut self, mut method: Method<'_>, conn: &mut ConnectionState) {
        // The fast path for acks: write directly if nothing is queued.
        let is_clear = self.backlog.is_empty() && self.may_send(conn) && !self.awaits_close_ok && self.held.is_none();
        if is_clear && self.translate_tag(&mut method) {
            return method.write(self.number, &mut conn.to_broker);
        }
        self.backlog.push_method(method, conn);
        self.flush(conn);
    }

    #[inline]
    pub fn publish(&mut self, publish: Publish, conn: &mut ConnectionState) {
        self.backlog.push_publish(publish);
        self.flush(conn);
    }

    /// Does the work that is due, and returns the next deadline.
    pub fn advance(&mut self, conn: &mut ConnectionState, now: Instant) -> Option<Instant> {
        self.flush(conn);
        let wake = self.attach(conn, now);
        self.flush(conn);
        wake
    }

    /// Sends as much of the backlog as may be sent now.
    #[inline]
    fn flush(&mut self, conn: &mut ConnectionState) {
        while self.pending.is_none()
            && !matches!(self.state, ChannelState::Restoring(_))
            && !self.awaits_confirms()
            && let Some(command) = self.backlog.pop()
        {
            let may_send = self.may_send(conn) && !conn.broker_lags();
            match command {
                Command::Publish(_) if self.awaits_close_ok => {}
                Command::Publish(publish) if may_send => self.send_publish(publish, conn),
                Command::Other(request) if self.handle_locally(&request, conn) => {}
                Command::Other(request) if may_send => self.send_request(request, conn),
                command => return self.backlog.put_back(command),
            }
        }
    }

    #[inline]
    fn send_publish(&mut self, publish: Publish, conn: &mut ConnectionState) {
        if let Some(queue) = conn.topology.lost_queues().destination(&publish) {
            let check = Request::silent(Object::queue(queue).check(), conn);
            self.backlog.put_back(Command::Publish(publish));
            return self.send_request(check, conn);
        }
        if self.mode() != Mode::Transactions {
            if publish.is_repeat() {
                conn.shared.metrics.resent.increment(1);
            }
            return self.confirms.send(publish, self.number, &mut conn.to_broker);
        }
        self.is_uncommitted = true;
        let Some(held) = &mut self.held else { return publish.write(&mut conn.to_broker) };
        held.hold_publish(publish);
        self.limit_held(conn);
    }

    fn send_request(&mut self, request: Request, conn: &mut ConnectionState) {
        let mut method = request.method.get();
        if self.leaves_confirms(method) {
            if self.tags.has_live() || self.setup.as_ref().is_some_and(|setup| !setup.consumers().is_empty()) {
                self.held = Some(Box::default());
                return self.answer(&request, conn);
            }
            self.backlog.put_back(Command::Other(request));
            return self.close_silently(conn);
        }
        let settles_known_tag = method.settled_tag().map(|tag| self.tags.was_issued(*tag));
        self.translate_tag(&mut method);
        match (&mut self.held, method) {
            // The broker will close the channel and ignore the rest, which must therefore not go on another channel.
            (Some(_), _) if settles_known_tag == Some(false) => self.held = None,
            (Some(held), _) if settles_known_tag == Some(true) => {
                held.hold_settlement(Request::new(method, conn));
                return self.limit_held(conn);
            }
            (Some(_), Method::TxSelect) => return self.answer(&request, conn),
            (Some(held), Method::TxRollback) => {
                held.roll_back();
                return self.answer(&request, conn);
            }
            (Some(held), Method::TxCommit) => {
                return match held.commit(self.number, &mut self.confirms, conn) {
                    Ok(true) => self.answer(&request, conn),
                    Ok(false) => self.pending = Some(request),
                    Err(cause) => self.fail(&format!("riprap rolled the transaction back: {cause}"), conn),
                };
            }
            (Some(_), Method::ConfirmSelect { .. }) => return self.fail("cannot switch from tx to confirm mode", conn),
            (Some(held), Method::Recover { .. } | Method::RecoverAsync { .. }) => held.forget_settlements(),
            _ => {}
        }
        method.write(self.number, &mut conn.to_broker);
        self.pending = method.is_request().then_some(request);
    }

    fn limit_held(&mut self, conn: &mut ConnectionState) {
        if self.held.as_ref().is_some_and(|held| held.is_too_large(conn)) {
            self.fail("the transaction does not fit in riprap's max_memory, and was rolled back", conn);
        }
    }

    /// If `method` settles a live delivery, gives it the broker's tag and returns true. It must then be sent.
    #[inline]
    fn translate_tag(&mut self, method: &mut Method<'_>) -> bool {
        let Some(tag) = method.settled_tag() else { return false };
        let TagState::Live(broker_tag) = self.tags.lookup(*tag) else { return false };
        (*tag, self.is_uncommitted) = (broker_tag, true);
        true
    }

    /// Handles a command that needs no broker, and returns whether it did.
    fn handle_locally(&mut self, request: &Request, conn: &mut ConnectionState) -> bool {
        let mut method = request.method.get();
        let is_detached = matches!(self.state, ChannelState::Detached { .. });
        match (method.settled_tag().map(|tag| self.tags.lookup(*tag)), method) {
            (_, Method::ChannelOpen { .. } | Method::ChannelCloseOk) => {
                self.awaits_close_ok = false;
                // riprap has already replied to the broker's close.
                return method == Method::ChannelCloseOk;
            }
            (_, Method::ChannelClose { .. }) if self.awaits_close_ok || is_detached => self.answer(request, conn),
            _ if self.awaits_close_ok => {}
            (_, Method::Cancel { .. }) if is_detached => self.answer(request, conn),
            (Some(TagState::Stale), _) => {}
            (Some(TagState::StaleInTransaction), _) => {
                self.abort("a delivery from before that cannot be settled in a transaction", conn);
            }
            _ => return false,
        }
        true
    }

    /// Grants a request in the broker's place.
    fn answer(&mut self, request: &Request, conn: &mut ConnectionState) {
        let method = request.method.get();
        self.record(method, conn);
        if request.wants_reply {
            let reply = if let Method::Cancel { consumer, .. } = method {
                Method::CancelOk { consumer }
            } else {
                method.bare_reply()
            };
            reply.write(self.number, &mut conn.to_relay);
        }
    }
}

// Frames from the broker.
impl RecoveringChannel {
    /// Returns whether to pass the frame to the relay unchanged. `method` is `None` for content.
    #[inline]
    pub fn receive(
        &mut self,
        frame: Frame<'_>,
        method: Option<Method<'_>>,
        conn: &mut ConnectionState,
        now: Instant,
    ) -> Result<bool, Malformed> {
        let is_probing = matches!(&self.state, ChannelState::Restoring(restore) if restore.is_probing());
        if (is_probing || self.awaits_close_ok)
            && matches!(method, None | Some(Method::Deliver { .. } | Method::Return { .. }))
        {
            return Ok(false);
        }
        let Some(mut method) = method else {
            return self.receive_content(frame, conn);
        };
        if !self.incoming.is_none() {
            return Err(Malformed::Expected("the rest of a message"));
        }
        match method {
            Method::Deliver { ref mut tag, .. } | Method::GetOk { ref mut tag, .. } => {
                *tag = self.tags.issue(*tag);
                self.incoming.begin(self.number, method);
            }
            Method::Return { .. } => self.incoming.begin(self.number, method),
            Method::Ack { tag, multiple } => self.confirm(method, tag, multiple, conn),
            Method::Nack { tag, flags } => self.confirm(method, tag, flags & flag::nack::MULTIPLE != 0, conn),
            Method::Cancel { consumer, .. } => {
                let queue = self.setup.as_mut().and_then(|setup| setup.consumers_mut().remove(consumer));
                queue.inspect(|queue| conn.topology.cancelled(queue));
                return Ok(true);
            }
            Method::ChannelClose { code, text, .. } => self.closed(method, Refusal::new(code, text), conn, now),
            _ => return Ok(self.on_reply(method, conn, now)),
        }
        Ok(false)
    }

    /// Handles a frame from the channel that was borrowed for a commit.
    pub fn receive_for_commit(
        &mut self,
        frame: Frame<'_>,
        method: Option<Method<'_>>,
        conn: &mut ConnectionState,
    ) -> Result<(), Malformed> {
        let Some(held) = self.held.as_mut().filter(|held| held.is_committing_on(frame.channel)) else { return Ok(()) };
        match method {
            Some(reply) if reply.is_reply_to(Method::TxCommit) => {
                if held.settle(self.number, conn) {
                    self.committed(conn);
                }
            }
            Some(close @ Method::ChannelClose { .. }) => {
                self.close_silently(conn);
                self.close_for_relay(close, conn);
            }
            Some(method @ Method::Return { .. }) if self.incoming.is_none() => self.incoming.begin(self.number, method),
            Some(Method::Return { .. }) => return Err(Malformed::Expected("the rest of a message")),
            Some(_) => {}
            None => {
                let mut bytes = Buffer::default();
                frame::write(&mut bytes, frame.kind, self.number, frame.payload);
                if self.receive_content(Frame { channel: self.number, bytes: &bytes, shared: None, ..frame }, conn)? {
                    conn.to_relay.push(&bytes);
                }
            }
        }
        Ok(())
    }

    fn committed(&mut self, conn: &mut ConnectionState) {
        conn.has_progressed = true;
        self.pending.take().inspect(|commit| self.answer(commit, conn));
    }

    #[inline]
    fn receive_content(&mut self, frame: Frame<'_>, conn: &mut ConnectionState) -> Result<bool, Malformed> {
        let passes = self.incoming.extend(frame, conn, |frames, topology| {
            self.setup.iter_mut().for_each(|setup| setup.consumers_mut().delivered(frames, topology));
        })?;
        if self.incoming.completed_get() {
            self.pending = None;
            conn.has_progressed = true;
        }
        Ok(passes)
    }

    #[inline]
    fn confirm(&mut self, mut confirm: Method<'_>, number: u64, multiple: bool, conn: &mut ConnectionState) {
        conn.has_progressed |= conn.is_closing || self.awaits_confirms();
        if let (Some(for_client), Some(tag)) = (self.confirms.confirmed(number, multiple), confirm.settled_tag()) {
            *tag = for_client;
            confirm.write(self.number, &mut conn.to_relay);
        }
        if let Some(held) = self.held.as_mut().filter(|held| held.is_confirming()) {
            if matches!(confirm, Method::Nack { .. }) {
                // RabbitMQ's own words for a commit that a queue refuses.
                self.fail("partial tx completion", conn);
            } else if self.confirms.is_empty() && held.settle(self.number, conn) {
                self.committed(conn);
            }
        }
    }

    /// Returns whether to pass the reply to the relay.
    fn on_reply(&mut self, reply: Method<'_>, conn: &mut ConnectionState, now: Instant) -> bool {
        if let (ChannelState::Restoring(restore), Some(setup)) = (&mut self.state, &mut self.setup) {
            match restore.succeeded(reply, setup, conn, now) {
                Progress::Restored => self.attached(),
                Progress::CannotCancel(why) => {
                    self.close_silently(conn);
                    self.cannot_cancel(&why, conn);
                }
                Progress::Waiting | Progress::Failed(_) => {}
            }
            return false;
        }
        if self.held.as_mut().is_some_and(|held| held.on_reply(reply)) {
            self.committed(conn);
            return false;
        }
        let Some(request) = self.pending.take_if(|request| reply.is_reply_to(request.method.get())) else {
            // After riprap's close or a loss, a reply is for a request that riprap has abandoned or will repeat.
            let is_late = matches!(reply, Method::ConsumeOk { .. } | Method::CancelOk { .. } | Method::QosOk);
            return !(is_late || self.pending.as_ref().is_some_and(is_silent_close));
        };
        conn.has_progressed |= conn.is_closing;
        if let ChannelState::CloseCrossed = self.state {
            self.state = ChannelState::Attached;
            Method::ChannelCloseOk.write(self.number, &mut conn.to_broker);
        }
        match request.method.get() {
            Method::ChannelClose { .. } if !request.wants_reply && !self.awaits_close_ok => self.detach(0, None, conn),
            method => self.record(method, conn),
        }
        request.wants_reply
    }

    /// Records a request that succeeded.
    fn record(&mut self, request: Method<'_>, conn: &mut ConnectionState) {
        match request {
            Method::ChannelOpen { .. } => self.setup = Some(Setup::default()),
            Method::ChannelClose { .. } => self.forget_channel(conn),
            Method::ConfirmSelect { .. } => self.confirms.selected(),
            Method::TxSelect if self.mode() == Mode::Transactions => {}
            Method::TxSelect | Method::TxCommit | Method::TxRollback => self.is_uncommitted = false,
            _ => conn.topology.record(request, &conn.handshake.temporaries),
        }
        self.setup.iter_mut().for_each(|setup| setup.record(request, conn));
    }

    /// The broker has closed the channel.
    fn closed(&mut self, close: Method<'_>, refusal: Refusal, conn: &mut ConnectionState, now: Instant) {
        let pending = self.pending.as_ref().map(|request| (request.method.get(), request.wants_reply));
        if let Some((Method::ChannelClose { .. }, _)) = pending {
            self.state = ChannelState::CloseCrossed;
            return self.close_for_relay(close, conn);
        }
        Method::ChannelCloseOk.write(self.number, &mut conn.to_broker);
        if let (Some((Method::Declare { queue, .. }, false)), Cause::NoQueue) = (pending, refusal.cause)
            && conn.topology.lost_queues().contains(queue)
        {
            // Clients declare their queues again on a new connection, and not on a new channel.
            let why = format!("the broker came back without its durable {}", Object::queue(queue));
            return conn.report(Refusal { cause: Cause::Final, why });
        }
        if let (ChannelState::Restoring(restore), Some(setup)) = (&mut self.state, &mut self.setup) {
            let mut failures = restore.failures();
            match restore.refused(refusal, setup, conn) {
                Progress::Waiting | Progress::Restored => return,
                Progress::CannotCancel(why) => return self.cannot_cancel(&why, conn),
                Progress::Failed(None) => return self.detach(failures, None, conn),
                Progress::Failed(Some(refusal)) if conn.is_resuming => {
                    conn.report(refusal);
                    let until = conn.retry_at(&mut failures, now);
                    return self.detach(failures, Some(until), conn);
                }
                Progress::Failed(Some(_)) => {}
            }
        }
        (self.state, self.pending) = (ChannelState::Attached, None);
        self.close_for_relay(close, conn);
    }
}

// Losing, closing and restoring the broker's channel.
impl RecoveringChannel {
    /// The connection is lost. Commands in flight return to the backlog.
    pub fn lose(&mut self, conn: &mut ConnectionState) {
        let pending = self.pending.take();
        let has_work = self.mode() == Mode::Transactions && self.is_uncommitted;
        let outcome = match pending.as_ref().map(|request| request.method.get()) {
            _ if !has_work => None,
            Some(Method::TxRollback | Method::ChannelClose { .. }) => None,
            Some(Method::TxCommit) => Some("the transaction may or may not have been committed"),
            _ => Some("the open transaction was rolled back"),
        };
        // The loss has done what riprap's own close was for.
        if let Some(mut request) = pending.filter(|request| !is_silent_close(request)) {
            request.is_repeat = true;
            self.backlog.put_back(Command::Other(request));
        }
        self.detach(0, None, conn);
        if let Some(outcome) = outcome {
            self.abort(outcome, conn);
        }
    }

    /// Only an idle channel can be reopened without the client noticing.
    pub fn reopen(&mut self, conn: &mut ConnectionState) -> bool {
        let is_idle = self.is_idle() && self.may_send(conn) && self.setup.is_some() && !self.is_in_transaction();
        if is_idle {
            self.close_silently(conn);
        }
        is_idle || self.pending.as_ref().is_some_and(is_silent_close)
    }

    /// The broker's channel is gone, and its deliveries are requeued.
    fn detach(&mut self, failures: u32, until: Option<Instant>, conn: &mut ConnectionState) {
        for mut publish in self.confirms.restart().rev() {
            publish.mark_repeat(conn.handshake.frame_limit);
            self.backlog.put_back(Command::Publish(publish));
        }
        self.tags.mark_all_stale(self.mode() == Mode::Transactions);
        if let Some(setup) = &mut self.setup {
            conn.requeued.push(self.number);
            conn.heard_at.inspect(|&heard_at| setup.consumers_mut().interrupted(heard_at));
        }
        (self.incoming, self.is_uncommitted, self.held) = (IncomingMessage::default(), false, None);
        self.state = ChannelState::Detached { until, failures };
    }

    /// Starts restoring the channel if that is due, or returns when it will be.
    fn attach(&mut self, conn: &mut ConnectionState, now: Instant) -> Option<Instant> {
        let (&ChannelState::Detached { until, failures }, true) = (&self.state, conn.is_ready) else {
            return None;
        };
        self.state = match &self.setup {
            None => ChannelState::Attached,
            Some(_) if until.is_some_and(|until| now < until) => return until,
            Some(setup) => ChannelState::Restoring(Restore::start(self.number, failures, setup, conn).into()),
        };
        None
    }

    fn attached(&mut self) {
        self.state = ChannelState::Attached;
        if self.mode() == Mode::Confirms {
            self.confirms.selected();
        }
    }

    fn cannot_cancel(&mut self, why: &str, conn: &mut ConnectionState) {
        self.state = ChannelState::Attached;
        self.close_with(code::NOT_FOUND, &format!("NOT_FOUND - riprap cannot restore a consumer: {why}"), conn);
    }

    /// Closes a channel whose transaction an outage interrupted.
    fn abort(&mut self, outcome: &str, conn: &mut ConnectionState) {
        self.fail(&format!("riprap lost the broker, and {outcome}; open another channel"), conn);
    }

    /// Closes the channel on both sides, with 406.
    fn fail(&mut self, why: &str, conn: &mut ConnectionState) {
        if let ChannelState::Attached = self.state {
            self.close_silently(conn);
        }
        self.close_with(code::PRECONDITION_FAILED, &format!("PRECONDITION_FAILED - {why}"), conn);
    }

    fn close_with(&mut self, code: u16, text: &str, conn: &mut ConnectionState) {
        let text = text.get(..text.floor_char_boundary(MAX_NAME)).unwrap_or_default().as_bytes();
        self.close_for_relay(Method::ChannelClose { code, text, class: 0, id: 0 }, conn);
    }

    /// Closes the broker's channel without telling the relay.
    fn close_silently(&mut self, conn: &mut ConnectionState) {
        Method::CHANNEL_CLOSE.write(self.number, &mut conn.to_broker);
        self.pending = Some(Request::silent(Method::CHANNEL_CLOSE, conn));
    }

    /// Sends the relay a `channel.close`. Unconfirmed publishes are never resent.
    fn close_for_relay(&mut self, close: Method<'_>, conn: &mut ConnectionState) {
        if !mem::replace(&mut self.awaits_close_ok, true) {
            close.write(self.number, &mut conn.to_relay);
        }
        self.forget_channel(conn);
    }

    fn forget_channel(&mut self, conn: &mut ConnectionState) {
        if let Some(setup) = self.setup.take() {
            setup.end(&mut conn.topology);
        }
        (self.confirms, self.tags, self.incoming, self.held) = Default::default();
    }
}

fn is_silent_close(request: &Request) -> bool {
    !request.wants_reply && request.method.get() == Method::CHANNEL_CLOSE
}
