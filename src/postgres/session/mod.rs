//! One client's session, as a state machine without I/O.
//!
//! Bytes, events and the time go in. Bytes for either side and [`Action`]s come out. Each message
//! is either answered in [`local`] or forwarded on a [`server`] connection. If that connection is
//! lost, [`loss`] decides what the client is told.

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

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use checkout::{CheckoutRequest, CloseReason};
use client::{Client, Input, Obstacle, Step};
pub use client::{Event, RunState};
pub use config::SessionConfig;
pub use link::Action;
use link::ServerLink;
use loss::{Cause, Checkout, Goal, Next, Recovery, Snapshot};
pub use pin_slots::{PinLimit, PinSlot, PinSlots};
pub use process_ids::{Address, LOGIN_IDS, Location, Target};
use query::ReadCheck;
use replay::LostTransaction;
use server::Exit;
pub use server::ServerConnection;
use state::SessionState;
pub use state::{LoginInfo, Reported, Settings, literal};
pub use surveyor::Surveyor;

use super::continuity::{Finding, Hindrance, Inquiry, Outcome};
use super::signal::{Fault, Signal};
use super::sql::{Interrupt, Kind};
use super::wire::frontend::{Message, SYNC};
use super::wire::{Frame, Malformed, Notice, SqlState};
use crate::net::Buffer;

/// How much a client may send ahead while its next message waits.
const READ_AHEAD: usize = 64 * 1024;
/// How long requests may run on for a client that sent them, sent a Terminate and hung up.
const HANG_UP_GRACE: Duration = Duration::from_secs(1);
/// How long a Parse that could be deferred waits for a server.
const PARSE_WAIT: Duration = Duration::from_millis(25);
/// A shutdown closes a client only when it has been idle this long. asyncpg fails a commit that a FATAL follows at once.
const DRAIN_DELAY: Duration = Duration::from_millis(250);

pub struct Session {
    client: Client,
    link: ServerLink,
    actions: VecDeque<Action>,
    /// The client has hung up after a Terminate that is still in the inbox, or holds too much memory.
    /// Its requests may run until then.
    ends_at: Option<Instant>,
}

impl Session {
    pub fn new(config: Arc<SessionConfig>, login: LoginInfo, now: Instant) -> Self {
        let client = Client::new(SessionState::new(config, login), now);
        Self { client, link: ServerLink::Idle, actions: VecDeque::with_capacity(2), ends_at: None }
    }

    pub fn client_sent(&mut self, bytes: &[u8], now: Instant) {
        self.note_silence(now);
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
        if !self.is_connected() {
            return;
        } else if self.client.lost.is_some() {
            return self.end(None, now);
        }
        if self.left_work_to_finish() {
            self.ends_at = Some(now + HANG_UP_GRACE);
        } else {
            let error = || Notice::violation("the client hung up inside a message").into();
            self.end(self.client.reader.is_inside_message().then(error), now);
        }
    }

    pub fn server_sent(&mut self, bytes: &[u8], now: Instant) {
        if let ServerLink::Attached(connection) = &mut self.link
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
        match &self.link {
            ServerLink::Waiting(checkout) => Some(checkout.request),
            _ => None,
        }
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.link, ServerLink::Waiting(_))
    }

    /// The pool's yes to [`Action::Acquire`], for a session that [`Self::is_waiting`].
    pub fn granted(&mut self, mut connection: Box<ServerConnection>, now: Instant) {
        if let Some(checkout) = self.link.take_checkout() {
            let is_new_work = checkout.recovery.is_none() && self.client.lost.is_none();
            if is_new_work && self.client.yield_to_replays(connection.opened(), now) {
                return self.actions.push_back(Action::Release(connection));
            }
            connection.attach(checkout, &mut self.client, now);
            self.link = ServerLink::Attached(connection);
            self.advance(now);
        }
    }

    /// The pool's no to [`Action::Acquire`]. The requests behind the refused one fail too: they
    /// could lack its settings, or write after the client had given up on both.
    pub fn refused(&mut self, error: Fault, now: Instant) {
        if let Some(checkout) = self.link.take_checkout() {
            match self.client.lost {
                Some(_) => self.recover(replay::Next::GiveUp(Hindrance::NoServer), now),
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
        matches!(self.link, ServerLink::LookingUp)
    }

    pub fn looked_up(&mut self, finding: Finding, now: Instant) {
        if let (ServerLink::LookingUp, Some(lost)) = (&self.link, &mut self.client.lost) {
            let next = lost.looked_up(finding);
            self.recover(next, now);
            self.advance(now);
        }
    }

    /// A cancel request has come for this client. It is meant for a statement that uses data, so
    /// if none is running it goes to the first that is held.
    pub fn cancel(&mut self, now: Instant) {
        if let Some(lost) = &self.client.lost {
            if lost.has_requests() || lost.backlog().unwrap_or(self.client.reader.inbox().len()) > 0 {
                self.recover(replay::Next::GiveUp(Hindrance::Cancelled), now);
                self.advance(now);
            }
            return;
        }
        let is_running = self.link.connection().is_some_and(ServerConnection::is_using_data);
        let is_for_held = self.client.reader.is_held() && !is_running;
        if self.link.connection_mut().is_some_and(|connection| connection.start_cancel(is_for_held)) {
            self.actions.push_back(Action::Cancel);
        }
        if is_for_held {
            let error = Notice::error(SqlState::QUERY_CANCELED, "canceling statement due to user request");
            let recovery = self.stop_waiting();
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
        self.timeout().into_iter().chain(wake_time).chain(self.client.wait_deadline()).chain(self.probe_time()).min()
    }

    /// When the session gives up waiting for its client or its server.
    #[inline]
    fn timeout(&self) -> Option<Instant> {
        let client = &self.client;
        self.ends_at.or_else(|| self.drain_deadline()).or_else(|| match &self.link {
            ServerLink::Attached(connection) => connection.deadline(client).map(|(deadline, _)| deadline),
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
        self.probe_client(now);
        self.client.expire_pin_claim(now);
        self.link.connection_mut().into_iter().for_each(|connection| connection.wake(&mut self.client, now));
        if self.close_if_drained(now) {
            return;
        }
        match &self.link {
            _ if self.timeout().is_none_or(|timeout| now < timeout) => {}
            _ if self.is_out_of_memory() => _ = self.end_for_memory(false, now),
            _ if self.ends_at.is_some() => self.end(None, now),
            ServerLink::Attached(connection) => {
                if let Some((_, cause)) = connection.deadline(&self.client) {
                    self.lose_connection(cause, now);
                }
            }
            ServerLink::Waiting(_) => {
                self.stop_waiting();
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

    pub fn has_actions(&self) -> bool {
        !self.client.events.is_empty() || !self.actions.is_empty()
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.client.events.pop_front().map(Action::Notify).or_else(|| self.actions.pop_front())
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
    pub fn wants_client_bytes(&self) -> bool {
        if let Some(backlog) = self.client.lost.as_ref().and_then(|lost| lost.backlog()) {
            return backlog < READ_AHEAD;
        }
        let backlog = self.link.connection().map_or(self.client.writer.backlog(), ServerConnection::backlog);
        self.is_connected() && backlog < READ_AHEAD && !self.has_read_ahead()
    }

    /// A slow reader slows its own server, and so costs no memory.
    pub fn wants_server_bytes(&self) -> bool {
        !self.link.connection().is_some_and(|connection| connection.waits_for_client(&self.client))
    }

    /// Nothing is left to do but to send [`Self::to_client`] and hang up.
    pub fn is_over(&self) -> bool {
        self.client.writer.is_closed() && self.link.connection().is_none()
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
        self.lose(Cause::Shutdown, now);
    }

    /// Takes a reloaded config, which only a session without a server connection may. It keeps its mode.
    pub fn set_config(&mut self, config: Arc<SessionConfig>) {
        debug_assert!(self.link.connection().is_none());
        if self.client.state.set_config(config) {
            self.client.reader.forget_facts();
        }
    }

    fn is_connected(&self) -> bool {
        !self.client.writer.is_closed() && self.ends_at.is_none()
    }

    /// Whether riprap is draining, and the client is between transactions.
    #[inline]
    fn is_drained(&self) -> bool {
        self.client.run_state == RunState::Draining
            && self.is_connected()
            && self.client.lost.is_none()
            && match self.link {
                ServerLink::Idle => self.client.transaction.is_none() && self.client.reader.rejection().is_none(),
                ServerLink::Broken(..) => true,
                _ => self.holds_idle_connection(),
            }
    }

    /// A drained client is closed after its last answer: at its next request, or when it has been idle for a moment.
    #[inline]
    fn drain_deadline(&self) -> Option<Instant> {
        let delay = if self.client.reader.is_held() { Duration::ZERO } else { DRAIN_DELAY };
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
        while let Some(next) = self.poll_recovery(false).or_else(|| {
            self.advance_connection(now);
            self.poll_recovery(false).or_else(|| {
                self.client.lost.as_ref().filter(|lost| lost.is_replaying())?;
                self.handle_inbox(now);
                let has_sent_all = self.client.reader.inbox().is_empty();
                let is_stuck = has_sent_all && self.link.connection_mut().is_some_and(|it| !it.is_working());
                self.poll_recovery(is_stuck)
            })
        }) {
            self.recover(next, now);
        }
    }

    fn poll_recovery(&mut self, is_stuck: bool) -> Option<replay::Next> {
        let mut lost = self.client.lost.take()?;
        let next = lost.poll(&self.client, is_stuck);
        self.client.lost = Some(lost);
        next.or(matches!(self.link, ServerLink::Idle).then_some(replay::Next::GiveUp(Hindrance::Interrupted)))
    }

    /// Takes the `next` step for the lost transaction.
    fn recover(&mut self, next: replay::Next, now: Instant) {
        if self.is_looking_up() {
            self.link = ServerLink::Idle;
        }
        match next {
            replay::Next::LookUp(inquiry) => {
                self.link = ServerLink::LookingUp;
                self.actions.push_back(Action::LookUp(inquiry));
            }
            replay::Next::Acquire(lost_at) => self.acquire(None, Some(lost_at), now),
            replay::Next::Replayed => {
                let Some(lost) = self.client.lost.take() else { return };
                lost.finish(self.link.connection_mut(), &mut self.client);
                self.client.events.push_back(Event::Recovered(Outcome::Replayed));
                if !self.client.reader.inbox().is_empty() {
                    self.client.yield_to_replays(now, now);
                }
                self.client.last_activity = now;
            }
            replay::Next::Committed => {
                let Some((mut connection, cause)) = self.abandon_recovery() else { return };
                connection.supply_commit(&mut self.client, now);
                self.client.events.push_back(Event::Recovered(Outcome::Committed));
                self.report_loss(Some(connection), cause, None, now);
            }
            replay::Next::GiveUp(hindrance) => {
                let Some((connection, cause)) = self.abandon_recovery() else { return };
                self.report_loss(Some(connection), cause, Some(hindrance), now);
            }
        }
    }

    /// Ends any look-up or replay, and gives the connection that was lost before it.
    fn abandon_recovery(&mut self) -> Option<(Box<ServerConnection>, Cause)> {
        self.client.lost.as_ref()?;
        self.stop_waiting();
        if let Some(connection) = self.link.take_connection() {
            self.close(&connection, None);
        }
        self.link = ServerLink::Idle;
        Some(self.client.lost.take()?.abandon(&mut self.client))
    }

    /// Gives a client between transactions its notifications, or ends it if it may have missed one.
    fn deliver(&mut self, now: Instant) {
        if self.client.transaction.is_none()
            && self.client.reader.rejection().is_none()
            && self.link.connection().is_none_or(ServerConnection::has_answered)
            && let Err(signal) = self.client.deliver(false)
        {
            let recovery = self.stop_waiting();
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
            Exit::Release => self.release(),
            Exit::Close(reason) => self.close_connection(reason),
            Exit::Replace(checkout) => {
                self.close_connection(CloseReason::Unusable);
                self.wait(*checkout);
            }
            Exit::Lost(cause) => self.lose(cause, now),
            Exit::Reject(signal) => {
                let recovery = self.stop_waiting();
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
        if self.is_out_of_memory() {
            return Ok(Step::Hold);
        }
        if let Some(lost) = self.client.lost.as_ref().filter(|lost| !lost.is_replaying()) {
            // A client that gives its transaction up need not wait for a server.
            let (is_idle, facts) = (!lost.has_requests(), self.client.facts_of(message));
            let rolls_back = facts.is_some_and(|facts| matches!(facts.first, Kind::Rollback { .. }));
            if !(is_idle && (rolls_back || message == Message::Terminate)) {
                return Ok(Step::Hold);
            }
            let lost = self.abandon_recovery();
            lost.into_iter().for_each(|(connection, cause)| self.report_loss(Some(connection), cause, None, now));
            return Ok(Step::Took(0));
        } else if self.client.may_be_woken() && self.client.is_yielding(now) {
            return Ok(Step::Hold);
        }
        if self.is_drained() && message.asks_for_work() && self.client.cleanup_in(message, frame).is_none() {
            return Ok(Step::Hold);
        }
        match &mut self.link {
            ServerLink::Attached(connection) => {
                if !connection.yields_before(message, &mut self.client, now) {
                    let following = bytes.get(frame.raw.len()..).unwrap_or_default();
                    return connection.forward(message, frame, following, &mut self.client, now);
                }
                self.advance_connection(now);
                Ok(Step::Took(0))
            }
            ServerLink::Waiting(_) | ServerLink::LookingUp => Ok(Step::Hold),
            ServerLink::Broken(state, signal) => {
                if let Some(ended) =
                    self.client.cleanup_in(message, frame).filter(|_| self.client.transaction.is_none())
                    && let Some(step) = local::answer(&mut self.client, message, frame, bytes)?
                {
                    if state.without(ended).is_empty() {
                        self.link = ServerLink::Idle;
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
                    self.link = ServerLink::Idle;
                }
                Ok(step
                    .unwrap_or_else(|| self.check_out(message, bytes.get(frame.raw.len()..).unwrap_or_default(), now)))
            }
        }
    }

    /// Asks for a connection for `message`, once it has whatever else it needs.
    #[inline]
    fn check_out(&mut self, message: Message<'_>, following: &[u8], now: Instant) -> Step {
        let recovery = self.stop_waiting();
        match if recovery.is_none() { self.client.prepare_to_check_out(message, following, now) } else { Ok(()) } {
            Ok(()) => self.acquire(recovery, None, now),
            Err(Obstacle::Wait) => {}
            Err(Obstacle::Refuse(error)) => {
                self.reject(None, error, None, now);
                return Step::Took(0);
            }
        }
        Step::Hold
    }

    #[inline]
    fn acquire(&mut self, recovery: Option<Box<Recovery>>, lost_at: Option<Instant>, now: Instant) {
        let (state, opened_after) = (&self.client.state, recovery.as_ref().map(|it| it.lost_at()).or(lost_at));
        let request = CheckoutRequest {
            since: now,
            opened_after,
            client: state.login.id,
            settings: state.settings.fingerprint(),
        };
        self.wait(Checkout { request, recovery });
    }

    #[inline]
    fn wait(&mut self, checkout: Checkout) {
        self.actions.push_back(Action::Acquire(checkout.request));
        self.link = ServerLink::Waiting(checkout);
    }

    /// Ends any wait for a server connection, and gives the recovery that it was for.
    #[inline]
    fn stop_waiting(&mut self) -> Option<Box<Recovery>> {
        if self.is_waiting() {
            self.actions.push_back(Action::Withdraw);
        }
        self.link.take_recovery()
    }

    /// Has the held request fail with `error`, and those behind it with `later`.
    fn reject(&mut self, recovery: Option<Box<Recovery>>, error: Fault, later: Option<Fault>, now: Instant) {
        let error = match recovery {
            Some(recovery) => recovery.give_up(error),
            None => error,
        };
        if error.is_fatal() { self.end(Some(error), now) } else { self.client.reader.reject(error, later) }
    }

    fn close_connection(&mut self, reason: CloseReason) {
        self.link = ServerLink::Idle;
        self.client.roll_back_channels();
        self.actions.push_back(Action::Close(reason));
    }

    fn lose_connection(&mut self, cause: Cause, now: Instant) {
        if self.link.connection().is_some() {
            self.lose(cause, now);
        }
    }

    /// Closes a `connection` that the link no longer has.
    fn close(&mut self, connection: &ServerConnection, cause: Option<&Cause>) {
        let reason = cause.and_then(Cause::close_reason);
        self.close_connection(reason.unwrap_or_else(|| connection.close_reason(&self.client)));
    }

    /// Closes the server connection, if there is one. Its transaction is looked up or replayed, or else the loss is reported.
    fn lose(&mut self, cause: Cause, now: Instant) {
        let may_recover = !matches!(cause, Cause::Shutdown | Cause::OutOfMemory)
            && !self.client.writer.is_closed()
            && !self.client.process_ids.is_terminated_by(&cause, now);
        if !may_recover && let Some((connection, _)) = self.abandon_recovery() {
            return self.report_loss(Some(connection), cause, None, now);
        }
        let Some(mut connection) = self.link.take_connection() else { return self.report_loss(None, cause, None, now) };
        self.close(&connection, Some(&cause));
        let client = &mut self.client;
        let (lost, next) = if let Some(mut lost) = client.lost.take() {
            let next = lost.lost_again(connection.backend().cloned(), &cause, client, now);
            (lost, next)
        } else {
            match if may_recover { connection.remains(&cause, client) } else { Err(None) } {
                Ok(remains) => {
                    let mut lost = LostTransaction::new(connection, remains, cause, client, now);
                    let next = lost.begin(&client.state);
                    (lost, next)
                }
                Err(hindrance) => return self.report_loss(Some(connection), cause, hindrance, now),
            }
        };
        client.lost = Some(lost);
        client.reader.forget_facts();
        self.recover(next, now);
    }

    /// Carries out what [`loss::classify`] decides for a `connection` that has been closed.
    fn report_loss(
        &mut self,
        connection: Option<Box<ServerConnection>>,
        cause: Cause,
        hindrance: Option<Hindrance>,
        now: Instant,
    ) {
        let (mut lost, journal, server_start, reported) = match connection {
            Some(connection) => connection.into_lost(&mut self.client),
            None => {
                let recovery = self.stop_waiting();
                (Snapshot { recovery, ..Snapshot::default() }, Default::default(), Box::default(), Reported::default())
            }
        };
        let client = &mut self.client;
        if client.writer.is_closed() {
            return;
        }
        if client.process_ids.is_terminated_by(&cause, now) {
            return self.end((!lost.is_inside_reply).then(|| process_ids::termination().into()), now);
        }
        lost.hindrance = hindrance;
        let plan = loss::classify(&cause, &client.transaction, &lost, now);
        let outcome = hindrance.map(if plan.is_in_doubt { Outcome::Unknown } else { Outcome::Lost });
        client.events.extend(outcome.map(Event::Recovered));
        let (answered, unanswered) = lost.requests.split_at(plan.answers.len());
        (client.transaction, client.last_activity) = (plan.transaction, now);
        client.reader.stop_streaming();
        for (request, answer) in answered.iter().zip(plan.answers) {
            // Even a Parse that fails destroys the unnamed statement. An open request may have failed at one.
            if answer.error.is_some() && (request.replaces_unnamed || !(request.is_closed || request.is_extended)) {
                client.state.statements.set(b"", None);
            }
            match answer.error {
                Some(error) => client.send_error(error),
                // Lost settings are not reported, so that a reset can put the session right.
                None if request.final_status.is_some() && lost.unsynced.is_empty() => client.report(&reported),
                None => {}
            }
            if request.is_closed { client.writer.ready(answer.status) } else { client.reader.skip_rest_of(request) }
        }
        let start_of = |index: usize| unanswered.get(index).map_or(journal.end(), |request| request.start);
        let messages = |count: usize| journal.get(start_of(0)..start_of(count)).unwrap_or_default();
        let recover = |goal, count, state| {
            let check = (goal != Goal::Repeat).then(|| ReadCheck::new(messages(count), state)).flatten();
            Recovery::new(goal, cause, check, server_start, now)
        };
        match plan.next {
            Next::Continue => {}
            Next::Repeat { goal, drops_replies } => {
                let mut repeated = Buffer::default();
                repeated.push(messages(unanswered.len()));
                client.reader.unread(repeated);
                if drops_replies {
                    client.writer.start_repeating();
                }
                self.link =
                    goal.map_or(ServerLink::Idle, |goal| ServerLink::Recovering(recover(goal, 1, &client.state)));
            }
            Next::Checkout(_) if client.reader.rejection().is_some() => {}
            Next::Checkout(request) => self.wait(Checkout { request, recovery: lost.recovery }),
            Next::CheckAndClose => {
                let recovery = recover(Goal::Close, unanswered.len(), &client.state);
                // A client that has cancelled does not wait for the catalog.
                match recovery.pending_check().filter(|_| client.reader.rejection().is_none()) {
                    Some(_) => self.acquire(Some(recovery), None, now),
                    None => self.reject(Some(recovery), Signal::session_lost().into(), None, now),
                }
            }
            Next::CloseAtNextRequest(state, signal) => self.link = ServerLink::Broken(state, Box::new(signal)),
            Next::Close(signal) => self.end(signal.map(Fault::from), now),
        }
    }

    /// Ends the session. Its server connection is still cleaned up, or closed.
    fn end(&mut self, error: Option<Fault>, now: Instant) {
        self.abandon_recovery();
        let connection = self.link.connection();
        let busy = connection.filter(|it| it.is_busy(&self.client)).map(|it| it.close_reason(&self.client));
        if let Some(error) = error.filter(|_| !connection.is_some_and(ServerConnection::is_streaming_to_client)) {
            self.client.send_error(error);
        }
        self.client.writer.close();
        self.client.reader.take_inbox();
        self.client.stop_waits();
        (self.ends_at, self.client.listening) = (None, None);
        self.stop_waiting();
        // What the client left running is not waited for.
        match busy {
            Some(reason) => self.close_connection(reason),
            None => self.advance_connection(now),
        }
    }
}
