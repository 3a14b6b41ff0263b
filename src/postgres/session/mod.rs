//! One client's session, as a state machine without I/O.
//!
//! Bytes, events and the time go in. Bytes for either side and [`Action`]s come out. Each message
//! is either answered in [`local`] or forwarded on a [`server`] connection. If that connection is
//! lost, [`loss`] decides what the client is told.

mod activity;
mod checkout;
mod client;
mod config;
mod hang_up;
mod link;
mod local;
mod loss;
mod memory;
mod pin_slots;
mod process_ids;
mod query;
mod replay;
mod request;
mod sequences;
mod server;
mod state;
mod surveyor;
#[cfg(test)]
pub(super) mod tests;

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use activity::Activity;
pub use checkout::{CheckoutRequest, CloseReason, InFlight};
use client::{Client, Input, Obstacle, Step};
pub use client::{Event, RunState};
pub use config::SessionConfig;
use hang_up::Waiter;
pub use link::Action;
use link::{Link, ServerLink};
use loss::{Cause, Goal, LossHandler, Recovery};
pub use pin_slots::{PinLimit, PinSlot, PinSlots};
pub use process_ids::{Address, LOGIN_IDS, Location, Target};
use server::Exit;
pub use server::ServerConnection;
use state::SessionState;
pub use state::{LoginInfo, Reported, Settings, application_name, literal};
pub use surveyor::Surveyor;

use super::continuity::{Finding, Hindrance, Inquiry};
use super::signal::Fault;
use super::sql::Interrupt;
use super::usage::Usage;
use super::wire::frontend::{Message, SYNC};
use super::wire::{Frame, Malformed, Notice, SqlState};
use crate::net::Buffer;

/// How much a client may send ahead while its next message waits.
const READ_AHEAD: usize = 64 * 1024;
/// How long requests may run on for a client that sent them, sent a Terminate and hung up.
const HANG_UP_GRACE: Duration = Duration::from_secs(1);
/// How long a Parse that could be deferred waits for a server.
const PARSE_WAIT: Duration = Duration::from_millis(25);
/// A client is closed unasked only this long after its last answer. asyncpg fails a commit that a FATAL follows at once.
const CLOSE_DELAY: Duration = Duration::from_millis(250);

pub struct Session {
    client: Client,
    link: Link,
}

impl Session {
    pub fn new(config: Arc<SessionConfig>, login: LoginInfo, now: Instant) -> Self {
        let client = Client::new(SessionState::new(config, login), now);
        Self { client, link: Link::default() }
    }

    pub fn client_sent(&mut self, bytes: &[u8], now: Instant) {
        self.client.reader.set_late(self.waiter().is_late(now));
        self.client.last_activity = now;
        if let Some(reader) = self.client.lost.as_mut().and_then(|lost| lost.own_reader()) {
            return reader.push(bytes);
        }
        let taken = if self.client.reader.inbox().is_empty() { self.handle_messages(bytes, now) } else { 0 };
        self.client.reader.push(bytes.get(taken..).unwrap_or_default());
        if !self.client.reader.is_held() {
            self.advance(now);
        }
    }

    /// The client's connection has ended, in either direction.
    pub fn client_left(&mut self, now: Instant) {
        if !self.client.is_connected() {
            return;
        } else if self.client.lost.is_some() {
            return self.end(None, now);
        }
        if self.waiter().left_work_to_finish() {
            self.client.ends_at = Some(now + HANG_UP_GRACE);
        } else {
            let error = || Notice::violation("the client hung up inside a message").into();
            self.end(self.client.reader.is_inside_message().then(error), now);
        }
    }

    pub fn server_sent(&mut self, bytes: &[u8], now: Instant) {
        if let Some(connection) = self.link.connection_mut()
            && let Err(cause) = connection.receive(bytes, &mut self.client, now)
        {
            // A COPY that began in these bytes has swallowed the Sync that waited for it.
            if connection.is_copying() {
                self.advance(now);
            }
            self.lose_connection(cause, now);
        }
        self.advance(now);
    }

    pub fn server_left(&mut self, now: Instant) {
        self.lose_connection(Cause::Disconnected, now);
        self.advance(now);
    }

    /// What the client waits for in the pool, if it does.
    pub fn checkout_request(&self) -> Option<CheckoutRequest> {
        match self.link.state() {
            ServerLink::Waiting(checkout) => Some(checkout.request),
            _ => None,
        }
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.link.state(), ServerLink::Waiting(_))
    }

    /// The pool's yes to [`Action::Acquire`], for a session that [`Self::is_waiting`].
    pub fn granted(&mut self, mut connection: Box<ServerConnection>, now: Instant) {
        if let Some(checkout) = self.link.take_checkout() {
            let is_new_work = checkout.recovery.is_none() && self.client.lost.is_none();
            if is_new_work && self.client.yield_to_replays(connection.opened(), now) {
                return self.link.push(Action::Release(connection));
            }
            connection.attach(checkout, &mut self.client, now);
            self.link.set(ServerLink::Attached(connection));
            self.advance(now);
        }
    }

    /// The pool's no to [`Action::Acquire`]. The requests behind the refused one fail too: they
    /// could lack its settings, or write after the client had given up on both.
    pub fn refused(&mut self, error: Fault, now: Instant) {
        if let Some(checkout) = self.link.take_checkout() {
            match self.client.lost {
                Some(_) => self.losses(now).recover(replay::Next::GiveUp(Hindrance::NoServer)),
                None => self.reject(checkout.recovery, error.clone(), Some(error), now),
            }
            self.advance(now);
        }
    }

    /// The question of [`Action::LookUp`], for as long as the session waits for its answer.
    pub fn inquiry(&self) -> Option<Inquiry> {
        Some(self.client.lost.as_ref().filter(|_| self.is_looking_up())?.inquiry(&self.client.state))
    }

    pub fn is_looking_up(&self) -> bool {
        matches!(self.link.state(), ServerLink::LookingUp)
    }

    pub fn looked_up(&mut self, finding: Finding, now: Instant) {
        if let (ServerLink::LookingUp, Some(lost)) = (self.link.state(), &mut self.client.lost) {
            let next = lost.looked_up(finding);
            self.losses(now).recover(next);
            self.advance(now);
        }
    }

    /// A cancel request has come for this client. It is meant for a statement that uses data, so
    /// if none is running it goes to the first that is held.
    pub fn cancel(&mut self, now: Instant) {
        if let Some(lost) = &self.client.lost {
            if lost.has_requests() || lost.backlog().unwrap_or(self.client.reader.inbox().len()) > 0 {
                self.losses(now).recover(replay::Next::GiveUp(Hindrance::Cancelled));
                self.advance(now);
            }
            return;
        }
        let is_running = self.link.connection().is_some_and(ServerConnection::is_using_data);
        let is_for_held = self.client.reader.is_held() && !is_running;
        if self.link.connection_mut().is_some_and(|connection| connection.start_cancel(is_for_held)) {
            self.link.push(Action::Cancel);
        }
        if is_for_held {
            let error = Notice::error(SqlState::QUERY_CANCELED, "canceling statement due to user request");
            let recovery = self.link.stop_waiting();
            self.reject(recovery, error.into(), None, now);
            self.advance(now);
        }
    }

    /// Another client is about to signal this one. Gives the backend to signal and its server's start time, if there is one.
    pub fn locate(&mut self, interrupt: Interrupt, now: Instant) -> Option<(i32, Box<[u8]>)> {
        self.link.connection_mut()?.expose(interrupt, &mut self.client, now)
    }

    /// The answer to [`Event::Locate`].
    pub fn located(&mut self, targets: Vec<Target>, now: Instant) {
        self.client.process_ids.located(targets);
        self.advance(now);
    }

    /// Another client has called `pg_terminate_backend` on this one, and has the right to.
    pub fn terminate(&mut self, now: Instant) {
        self.end(Some(process_ids::termination().into()), now);
    }

    /// Ends a session whose state is in a database, or belongs to a role, that its route no longer leads to.
    pub fn end_for_new_route(&mut self, now: Instant) {
        let detail =
            "A reload has changed the database or the role on the server, and the session's state cannot follow.";
        self.end(Some(process_ids::termination().with(Notice::DETAIL, detail).into()), now);
    }

    /// Whether the message that waits for a connection cancels or terminates a backend.
    #[inline]
    pub fn waits_to_signal(&self) -> bool {
        self.client.reader.effects().is_some_and(|effects| effects.signals_backend)
    }

    /// The end of [`Action::Cancel`].
    pub fn cancel_ended(&mut self, was_delivered: bool, now: Instant) {
        if let Some(connection) = self.link.connection_mut() {
            connection.cancel_ended(was_delivered);
        }
        self.advance(now);
    }

    /// When [`Self::tick`] is next due. A wait in the pool has the pool's deadline instead.
    pub fn deadline(&self) -> Option<Instant> {
        let wake_time = self.link.connection().and_then(ServerConnection::wake_time);
        self.timeout()
            .into_iter()
            .chain(wake_time)
            .chain(self.client.wait_deadline())
            .chain(self.waiter().probe_time())
            .min()
    }

    /// When the session gives up waiting for its client or its server.
    #[inline]
    fn timeout(&self) -> Option<Instant> {
        let client = &self.client;
        self.client.ends_at.or_else(|| self.drain_deadline()).or_else(|| match self.link.state() {
            ServerLink::Attached(connection) => connection.deadline(client).map(|(deadline, _)| deadline),
            ServerLink::Broken(.., Some(time)) => Some(*time),
            ServerLink::Waiting(_) if client.lost.is_some() => None,
            ServerLink::Waiting(checkout) if checkout.recovery.as_ref().is_some_and(|it| it.goal() == Goal::Close) => {
                None
            }
            ServerLink::Waiting(checkout) => local::deferrable_parse(&client.state, client.reader.inbox())
                .map(|_| checkout.request.since + PARSE_WAIT),
            _ if client.reader.is_inside_message() => Some(client.last_activity + client.state.idle_timeout()?),
            _ => None,
        })
    }

    pub fn tick(&mut self, now: Instant) {
        self.probe_client(|| false, now);
        self.client.expire_pin_claim(now);
        self.link.connection_mut().into_iter().for_each(|connection| connection.wake(&mut self.client, now));
        if self.close_if_drained(now) {
            return;
        }
        match self.link.state() {
            _ if self.timeout().is_none_or(|timeout| now < timeout) => {}
            _ if self.client.is_out_of_memory() => _ = memory::end(&mut self.client, &mut self.link, false, now),
            _ if self.client.ends_at.is_some() => self.end(None, now),
            ServerLink::Attached(connection) => {
                if let Some((_, cause)) = connection.deadline(&self.client) {
                    self.lose_connection(cause, now);
                }
            }
            ServerLink::Broken(_, signal, Some(_)) => self.end(Some((**signal).clone().into()), now),
            ServerLink::Waiting(_) => {
                self.link.stop_waiting();
                local::defer_parse(&mut self.client);
            }
            _ => {
                let message = "the client stopped inside a message for longer than idle_in_transaction_timeout";
                self.end(Some(Notice::violation(message).into()), now);
            }
        }
        self.advance(now);
    }

    /// The client's task has been woken, perhaps for a survey, a pin slot or a notification. Says whether it may have been.
    #[inline]
    pub fn resume(&mut self, now: Instant) -> bool {
        let may_be_woken =
            self.client.may_be_woken() || self.link.connection().is_some_and(ServerConnection::may_be_woken);
        if may_be_woken {
            self.advance(now);
        }
        may_be_woken
    }

    /// Sends a probe to a client that waits and is not being read. If it is one, its socket must be checked.
    #[inline]
    pub fn probe_client(&mut self, is_pool_full: impl FnOnce() -> bool, now: Instant) -> bool {
        let is_unread = self.waiter().is_unread();
        let is_due = |time| time <= now || self.client.reader.is_probed() || (self.is_waiting() && is_pool_full());
        if is_unread && self.waiter().probe_time().is_some_and(is_due) {
            hang_up::probe(&mut self.client, now);
        }
        is_unread
    }

    /// Reports what the session holds, along with the `socket_bytes` of its driver, and does what the budget asks.
    /// Says whether that may have left something to do.
    #[inline]
    pub fn check_memory(&mut self, socket_bytes: usize, now: Instant) -> bool {
        memory::check(&mut self.client, &mut self.link, socket_bytes, now)
    }

    /// The usage of a server connection that the client keeps, once a transaction has ended on it.
    #[inline]
    pub fn take_usage(&mut self) -> Option<Usage> {
        self.link.connection_mut().filter(|it| it.has_finished_transaction()).map(ServerConnection::take_usage)
    }

    /// Whether there is a [`Self::next_event`] or a [`Self::next_action`].
    #[inline]
    pub fn has_output(&self) -> bool {
        !self.client.events.is_empty() || self.link.has_actions()
    }

    /// Events are taken before actions.
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        self.client.events.pop()
    }

    #[inline]
    pub fn next_action(&mut self) -> Option<Action> {
        self.link.next_action()
    }

    pub fn to_client(&mut self) -> &mut Buffer {
        self.client.writer.output()
    }

    pub fn to_server(&mut self) -> Option<&mut Buffer> {
        self.link.connection_mut().map(ServerConnection::output)
    }

    /// The client has taken some of [`Self::to_client`].
    pub fn client_read(&mut self, now: Instant) {
        self.client.last_activity = now;
        self.link.connection_mut().into_iter().for_each(|connection| connection.client_read(now));
        if self.client.listening.is_some() {
            self.advance(now);
        }
    }

    /// The server has taken some of [`Self::to_server`].
    pub fn server_read(&mut self, now: Instant) {
        self.link.connection_mut().into_iter().for_each(|connection| connection.server_read(now));
    }

    /// Reading goes on a little past a held message, so that a client that vanishes is noticed.
    #[inline]
    pub fn wants_client_bytes(&self) -> bool {
        if let Some(backlog) = self.client.lost.as_ref().and_then(|lost| lost.backlog()) {
            return backlog < READ_AHEAD;
        }
        let backlog = self.link.connection().map_or(self.client.writer.backlog(), ServerConnection::backlog);
        self.client.is_connected() && backlog < READ_AHEAD && !self.waiter().has_read_ahead()
    }

    /// A slow reader slows its own server, and so costs no memory.
    pub fn wants_server_bytes(&self) -> bool {
        !self.link.connection().is_some_and(|connection| connection.waits_for_client(&self.client))
    }

    /// Nothing is left to do but to send [`Self::to_client`] and hang up.
    pub fn is_over(&self) -> bool {
        self.client.writer.is_closed() && self.link.connection().is_none()
    }

    /// The client has left, or is being sent its last bytes.
    pub fn is_closed(&self) -> bool {
        self.client.writer.is_closed()
    }

    pub fn run_state(&self) -> RunState {
        self.client.run_state
    }

    pub fn set_run_state(&mut self, run_state: RunState, now: Instant) {
        if mem::replace(&mut self.client.run_state, run_state) != run_state {
            self.advance(now);
        }
    }

    /// Whether it keeps a server connection, on which nothing is going on.
    pub fn holds_idle_connection(&self) -> bool {
        self.link.connection().is_some_and(|connection| connection.is_idle(&self.client))
    }

    /// Ends the session if riprap is draining and the time has come, and says whether it did.
    pub fn close_if_drained(&mut self, now: Instant) -> bool {
        let is_due = self.drain_deadline().is_some_and(|deadline| deadline <= now);
        if is_due {
            self.shut_down(now);
        }
        is_due
    }

    /// Ends the session, whatever it is doing.
    pub fn shut_down(&mut self, now: Instant) {
        self.client.run_state = RunState::Draining;
        self.losses(now).lose(Cause::Shutdown);
    }

    /// Ends the session for an operator. Its transaction is neither looked up nor replayed.
    pub fn kill(&mut self, now: Instant) {
        self.losses(now).lose(Cause::Killed);
    }

    pub fn activity(&self) -> Activity {
        Activity::of(&self.client, &self.link)
    }

    /// Takes a reloaded config, which only a session without a server connection may. It keeps its mode.
    pub fn set_config(&mut self, config: Arc<SessionConfig>) {
        debug_assert!(self.link.connection().is_none());
        if self.client.state.set_config(config) {
            self.client.reader.forget_facts();
        }
    }

    /// Its next connection will lead to another database or role on the server.
    pub fn note_redirect(&mut self) {
        self.client.lost.iter_mut().for_each(|lost| lost.note_redirect());
    }

    /// Whether riprap is draining, and the client is between transactions.
    #[inline]
    fn is_drained(&self) -> bool {
        self.client.run_state == RunState::Draining
            && self.client.is_connected()
            && self.client.lost.is_none()
            && match self.link.state() {
                ServerLink::Idle => self.client.transaction.is_none() && self.client.reader.rejection().is_none(),
                ServerLink::Broken(..) => true,
                _ => self.holds_idle_connection(),
            }
    }

    /// A drained client is closed after its last answer: at its next request, or when it has been idle for a moment.
    #[inline]
    fn drain_deadline(&self) -> Option<Instant> {
        let delay = if self.client.reader.is_held() { Duration::ZERO } else { CLOSE_DELAY };
        (self.is_drained() && self.client.writer.backlog() == 0).then(|| self.client.last_activity + delay)
    }

    /// Does everything that the latest event has made possible.
    fn advance(&mut self, now: Instant) {
        if self.client.lost.is_some() {
            self.advance_recovery(now);
        }
        if self.client.lost.is_none() {
            self.advance_connection(now);
            if self.client.listening.is_some() {
                self.deliver(now);
            }
        }
        self.handle_inbox(now);
        if let Some(connection) = self.link.connection_mut().filter(|_| self.client.reader.inbox().is_empty()) {
            connection.close_idle_request(&mut self.client, now);
        }
    }

    #[inline]
    fn handle_inbox(&mut self, now: Instant) {
        if !self.client.reader.inbox().is_empty() {
            let mut inbox = self.client.reader.take_inbox();
            inbox.consume(self.handle_messages(&inbox, now));
            self.client.reader.unread(inbox);
        }
    }

    /// Takes the lost transaction as far as it can go without a further event.
    #[cold]
    fn advance_recovery(&mut self, now: Instant) {
        while self.client.lost.is_some() {
            if self.losses(now).poll() {
                continue;
            }
            self.advance_connection(now);
            if self.client.lost.as_ref().is_some_and(|lost| lost.is_replaying()) {
                self.handle_inbox(now);
            }
            if !self.losses(now).poll() {
                return;
            }
        }
    }

    /// Gives a client between transactions its notifications, or ends it if it may have missed one.
    fn deliver(&mut self, now: Instant) {
        if self.client.transaction.is_none()
            && self.client.reader.rejection().is_none()
            && self.link.connection().is_none_or(ServerConnection::has_answered)
            && let Err(signal) = self.client.deliver(false)
        {
            let recovery = self.link.stop_waiting();
            self.reject(recovery, signal.into(), None, now);
        }
    }

    #[inline]
    fn advance_connection(&mut self, now: Instant) {
        if let Some(connection) = self.link.connection_mut().filter(|connection| connection.can_advance())
            && let Some(exit) = connection.advance(&mut self.client, now)
        {
            self.exit(exit, now);
        }
    }

    fn exit(&mut self, exit: Exit, now: Instant) {
        match exit {
            Exit::Release => self.link.release(&mut self.client),
            Exit::Close(reason) => self.link.close(reason, &mut self.client),
            Exit::Replace(checkout) => {
                self.link.close(CloseReason::Unusable, &mut self.client);
                self.link.wait(*checkout);
            }
            Exit::Lost(cause) => self.losses(now).lose(cause),
            Exit::Reject(signal) => {
                let recovery = self.link.stop_waiting();
                self.reject(recovery, signal.into(), None, now);
                self.advance_connection(now);
            }
        }
    }

    /// Handles messages until one must wait, and says how many bytes that took.
    fn handle_messages(&mut self, bytes: &[u8], now: Instant) -> usize {
        let mut rest = bytes;
        while !rest.is_empty() && !self.client.writer.is_closed() {
            match self.step(rest, now) {
                Ok(Step::Took(count)) => rest = rest.get(count..).unwrap_or_default(),
                Ok(Step::Terminate) => self.end(None, now),
                Ok(step @ (Step::Hold | Step::NeedsMore)) => {
                    self.client.reader.stopped(step == Step::Hold);
                    return bytes.len() - rest.len();
                }
                Err(Malformed(how)) => self.end(Some(Notice::violation(how).into()), now),
            }
        }
        self.client.reader.stopped(false);
        if self.client.may_be_woken() {
            self.client.stop_waits();
            if self.link.connection().is_none() {
                self.client.roll_back_channels();
            }
        }
        bytes.len()
    }

    #[inline]
    fn step(&mut self, bytes: &[u8], now: Instant) -> Result<Step, Malformed> {
        match self.client.reader.next(bytes)? {
            Input::Message(message, frame) => self.dispatch(message, frame, bytes, now),
            // A Sync in its place brings the ReadyForQuery.
            Input::Failed(frame) => {
                match self.dispatch(Message::Sync, Frame { tag: b'S', raw: SYNC, rest: 0 }, SYNC, now)? {
                    Step::Took(_) => Ok(self.client.reader.discard(frame)),
                    step => Ok(step),
                }
            }
            Input::Part(part, sql) => {
                if let Some(connection) = self.link.connection_mut() {
                    connection.forward_part(part, sql, &mut self.client, now);
                }
                // The server may have ended the request, and have waited only for this message.
                self.advance_connection(now);
                Ok(Step::Took(part.len()))
            }
            Input::Handled(step) => Ok(step),
        }
    }

    /// Gives the message at the start of `bytes` to whoever can answer it. A session that is about to
    /// end still answers a cleanup, because asyncpg sends one and waits for it before it reports a commit.
    #[inline]
    fn dispatch(
        &mut self,
        message: Message<'_>,
        frame: Frame<'_>,
        bytes: &[u8],
        now: Instant,
    ) -> Result<Step, Malformed> {
        if self.client.is_out_of_memory() {
            return Ok(Step::Hold);
        }
        if self.client.lost.as_ref().is_some_and(|lost| !lost.is_replaying()) {
            return Ok(if self.losses(now).yields_to(message) { Step::Took(0) } else { Step::Hold });
        } else if self.client.may_be_woken() && self.client.is_yielding(now) {
            return Ok(Step::Hold);
        }
        if self.is_drained() && message.asks_for_work() && self.client.cleanup_in(message, frame).is_none() {
            return Ok(Step::Hold);
        }
        match self.link.state_mut() {
            ServerLink::Attached(connection) => {
                if !connection.yields_before(message, &mut self.client, now) {
                    let following = bytes.get(frame.raw.len()..).unwrap_or_default();
                    return connection.forward(message, frame, following, &mut self.client, now);
                }
                self.advance_connection(now);
                Ok(Step::Took(0))
            }
            ServerLink::Waiting(_) | ServerLink::LookingUp => Ok(Step::Hold),
            ServerLink::Broken(state, signal, _) => {
                if let Some(ended) =
                    self.client.cleanup_in(message, frame).filter(|_| self.client.transaction.is_none())
                    && let Some(step) = local::answer(&mut self.client, message, frame, bytes)?
                {
                    if state.without(ended).is_empty() {
                        self.link.set(ServerLink::Idle);
                    }
                    return Ok(step);
                }
                let error = (message != Message::Terminate).then(|| (**signal).clone().into());
                self.end(error, now);
                Ok(Step::Terminate)
            }
            ServerLink::Idle | ServerLink::Recovering(_) => {
                let step = local::answer(&mut self.client, message, frame, bytes)?;
                if step.is_some() && message.ends_request() {
                    self.link.set(ServerLink::Idle);
                }
                Ok(step
                    .unwrap_or_else(|| self.check_out(message, bytes.get(frame.raw.len()..).unwrap_or_default(), now)))
            }
        }
    }

    /// Asks for a connection for `message`, once it has whatever else it needs.
    #[inline]
    fn check_out(&mut self, message: Message<'_>, following: &[u8], now: Instant) -> Step {
        let recovery = self.link.stop_waiting();
        match if recovery.is_none() { self.client.prepare_to_check_out(message, following, now) } else { Ok(()) } {
            Ok(()) => self.link.acquire(&self.client.state, recovery, None, now),
            Err(Obstacle::Wait) => {}
            Err(Obstacle::Refuse(error)) => {
                self.reject(None, error, None, now);
                return Step::Took(0);
            }
        }
        Step::Hold
    }

    /// Has the held request fail with `error`, and those behind it with `later`.
    fn reject(&mut self, recovery: Option<Box<Recovery>>, error: Fault, later: Option<Fault>, now: Instant) {
        self.losses(now).reject(recovery, error, later);
        if self.client.writer.is_closed() {
            self.advance_connection(now);
        }
    }

    fn lose_connection(&mut self, cause: Cause, now: Instant) {
        if self.link.connection().is_some() {
            self.losses(now).lose(cause);
        }
    }

    /// Ends the session. Its server connection is still cleaned up, or closed.
    fn end(&mut self, error: Option<Fault>, now: Instant) {
        self.losses(now).end(error);
        self.advance_connection(now);
    }

    fn losses(&mut self, now: Instant) -> LossHandler<'_> {
        LossHandler::new(&mut self.client, &mut self.link, now)
    }

    #[inline]
    fn waiter(&self) -> Waiter<'_> {
        Waiter::new(&self.client, self.link.connection())
    }
}
