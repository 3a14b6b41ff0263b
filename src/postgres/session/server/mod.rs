//! A server connection, from the moment that a client gets it until it goes back to the pool.
//!
//! It lends its [`ServerState`] to [`forward`] for a client's message, to [`replies`] for a
//! server's bytes, and to [`lifecycle`] for the internal queries in between.

mod additions;
mod after_request;
mod bounds;
mod cache;
mod commits;
mod deadline;
mod dirty;
mod expected;
mod forward;
mod journal;
mod lasting;
mod latest_sql;
mod leftovers;
mod lifecycle;
mod lost_state;
mod marks;
mod meter;
mod own_timeout;
mod owner;
mod pending;
mod pipeline;
mod plans;
mod portals;
mod prerequisites;
mod reader;
mod recording;
mod replies;
mod seen_rows;
mod set_up;
mod signals;
mod splice;
mod state;
mod statements;
mod survey;
mod task;

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use deadline::Activity;
use forward::Forwarder;
pub use journal::Journal;
use lifecycle::Lifecycle;
pub use lost_state::LostState;
use owner::Owner;
use pipeline::Cancel;
use reader::ServerReader;
pub use recording::{Commit, Record};
use replies::ReplyRouter;
use state::ServerState;
pub use task::Exit;

use super::activity;
use super::checkout::{CheckoutRequest, CloseReason, InFlight};
use super::client::{Client, Event, LargeSql, Step};
use super::loss::{Cause, Checkout, Recovery, Snapshot};
use super::request::Request;
use super::state::Reported;
use crate::net::Buffer;
use crate::postgres::continuity::{Backend, Hindrance};
use crate::postgres::defaults::Defaults;
use crate::postgres::memory::{Account, Reservation, Use};
use crate::postgres::signal::Fault;
use crate::postgres::sql::{Interrupt, Path, Pin, Pins};
use crate::postgres::usage::{Usage, UsageLog};
use crate::postgres::wire::backend::{ERROR, NOTICE, READY};
use crate::postgres::wire::frontend::Message;
use crate::postgres::wire::{Frame, Malformed, Notice, frames};

/// A client whose pipeline never runs dry goes to the back of the queue after this long.
const MAX_TURN: Duration = Duration::from_secs(1);

/// What any connection in a pool may hold without counting. The pools' caps bound the sum.
const FREE_WHILE_IDLE: usize = 64 * 1024;

/// It travels with its socket, so the memory for a transaction is reused, and an idle client has none of it.
pub struct ServerConnection {
    state: ServerState,
    reader: ServerReader,
    attached_at: Instant,
    /// While it is in its pool with much that a client left.
    reservation: Option<Reservation>,
}

impl ServerConnection {
    pub const PERFECT_FIT: u8 = 4;

    pub fn new(pid: i32, server_start: &[u8], reported: Reported, defaults: Arc<Defaults>, now: Instant) -> Box<Self> {
        let state = ServerState::new(pid, server_start, reported, defaults, now);
        Box::new(Self { state, reader: ServerReader::default(), attached_at: now, reservation: None })
    }

    /// Says which process it is, on a server that can tell what became of a transaction.
    pub fn set_backend(&mut self, backend: Backend) {
        self.state.backend = Some(backend);
    }

    /// Where its usage goes if it is closed.
    pub fn set_usage_log(&mut self, log: Arc<UsageLog>) {
        self.state.meter.set_log(log);
    }

    /// What has been done on it since the last call.
    #[inline]
    pub fn take_usage(&mut self) -> Usage {
        self.state.meter.parsed(self.state.statements.take_parses());
        self.state.meter.take()
    }

    #[inline]
    pub(super) fn has_finished_transaction(&self) -> bool {
        self.state.meter.has_finished_transaction()
    }

    /// How little work it takes to serve `request`, from 0 to [`Self::PERFECT_FIT`].
    pub fn fit(&self, request: &CheckoutRequest) -> u8 {
        if let Some(client) = self.state.owner.client() {
            return if client == request.client { Self::PERFECT_FIT } else { 0 };
        }
        let is_own = self.state.leftovers.last_client() == Some(request.client);
        1 + 2 * u8::from(self.state.settings.fingerprint() == request.settings) + u8::from(is_own)
    }

    /// Whether it should be left to its latest client, if the pool can open another for `request`.
    pub fn is_reserved(&self, request: &CheckoutRequest) -> bool {
        self.state.leftovers.is_reserved_against(request.client) || self.excludes(request.client)
    }

    /// Whether its process id stands for another client, so that `client` must never use it.
    #[inline]
    pub fn excludes(&self, client: u64) -> bool {
        self.state.owner.excludes(client)
    }

    /// Whether its process id stands for a client that has left.
    #[inline]
    pub fn is_abandoned(&self) -> bool {
        self.state.owner.is_abandoned()
    }

    /// Readies the backend for another client's signal, if the signal is meant for what runs on it.
    pub(super) fn expose(
        &mut self,
        interrupt: Interrupt,
        client: &mut Client,
        now: Instant,
    ) -> Option<(i32, Box<[u8]>)> {
        if self.state.checkout.is_some() || (interrupt == Interrupt::Cancel && !self.is_using_data()) {
            return None;
        }
        self.state.owner = Owner::of(client);
        if self.state.pipeline.cancel() == Cancel::None {
            self.state.pipeline.set_cancel(Cancel::Ended);
        }
        if interrupt == Interrupt::Terminate {
            client.process_ids.expect_termination(now);
        }
        Some((self.state.pid, self.state.server_start.clone()))
    }

    pub(super) fn attach(&mut self, checkout: Checkout, client: &mut Client, now: Instant) {
        if !Arc::ptr_eq(&client.state.login.defaults, &self.state.defaults) {
            client.state.rebase(&self.state.defaults);
        }
        self.state.leftovers.attach(client.state.login.id, client.state.checkouts, self.state.last_activity);
        client.state.checkouts += 1;
        self.reservation = None;
        self.state.meter.stop();
        self.state.latest_sql.clear();
        (self.state.checkout, self.attached_at, self.state.last_activity) = (Some(checkout), now, now);
    }

    #[inline]
    pub(super) fn forward(
        &mut self,
        message: Message<'_>,
        frame: Frame<'_>,
        following: &[u8],
        client: &mut Client,
        now: Instant,
    ) -> Result<Step, Malformed> {
        if self.state.pipeline.is_copying() {
            let step = self.forwarder(client, now).forward_copy(message, frame)?;
            return Ok(self.meter(message, step, now));
        }
        if self.state.pipeline.is_blocked() || self.state.checkout.is_some() {
            return Ok(Step::Hold);
        }
        if self.state.pipeline.is_full() || self.state.statements.is_full() {
            self.state.pipeline.flush();
            return Ok(Step::Hold);
        }
        let last = self.state.pipeline.requests().back();
        let was_idle = last.is_none();
        let is_between_transactions = last.is_some_and(|last| last.is_closed) && client.transaction.is_none();
        let yields =
            is_between_transactions && now > self.attached_at + MAX_TURN && !self.state.dirty.is_pinned(&client.state);
        if yields && self.state.pipeline.drain() {
            return Ok(Step::Hold);
        }
        let step = self.forwarder(client, now).forward(message, frame, following);
        // A held message is tried again after every event, which must not put off the server's deadline.
        if was_idle && !self.state.pipeline.is_idle() {
            self.state.last_activity = now;
        }
        Ok(self.meter(message, step, now))
    }

    #[inline]
    fn meter(&mut self, message: Message<'_>, step: Step, now: Instant) -> Step {
        if let Step::Took(bytes @ 1..) = step {
            self.state.meter.forwarded(message, bytes, now);
        }
        step
    }

    pub(super) fn forward_part(&mut self, part: &[u8], sql: Option<Box<LargeSql>>, client: &mut Client, now: Instant) {
        self.state.meter.received(part.len());
        self.forwarder(client, now).forward_part(part, sql);
    }

    #[inline]
    fn forwarder<'a>(&'a mut self, client: &'a mut Client, now: Instant) -> Forwarder<'a> {
        Forwarder::new(client, &mut self.state, now)
    }

    /// Ends the client's turn on a connection that it keeps for `lastval()`, if `message` should queue again.
    #[inline]
    pub(super) fn yields_before(&mut self, message: Message<'_>, client: &mut Client, now: Instant) -> bool {
        if self.state.drawn.deadline().is_none() || !self.is_idle(client) {
            return false;
        }
        let facts = client.facts_of(message);
        let (drawn, pool) = (&mut self.state.drawn, &client.state.config.sequences);
        let yields = facts.is_some_and(|facts| drawn.yields_before(&facts, now));
        if yields {
            drawn.let_go(&mut client.state.sequences, pool);
        }
        yields
    }

    pub(super) fn receive(&mut self, bytes: &[u8], client: &mut Client, now: Instant) -> Result<(), Cause> {
        self.state.last_activity = now;
        // A dying server flushes the start of its answer along with its fatal error. None of that
        // may reach the client, or its read could not be run again.
        if !matches!(bytes, [.., READY, 0, 0, 0, 5, _])
            && self
                .state
                .pipeline
                .requests()
                .front()
                .is_some_and(|request| !request.has_replies && request.is_repeatable)
            && !self.reader.is_inside_reply()
        {
            let notices = frames(bytes).take_while(|it| it.tag != READY).filter(|it| matches!(it.tag, ERROR | NOTICE));
            if let Some(error) = notices.map(|frame| Notice::parse(frame.body())).find(Notice::ends_session) {
                return Err(Cause::Fatal(error));
            }
        }
        let mut router = ReplyRouter::new(client, &mut self.state);
        router.prepare_for_replies();
        self.reader.read(bytes, &mut router)
    }

    /// A quick test, for the usual case that a request is still running.
    #[inline]
    pub(super) fn can_advance(&self) -> bool {
        self.state.pipeline.requests().is_empty() || self.state.pipeline.is_running_query()
    }

    pub(super) fn advance(&mut self, client: &mut Client, now: Instant) -> Option<Exit> {
        let is_inside_reply = self.reader.is_inside_reply();
        self.lifecycle(client, now).advance(is_inside_reply)
    }

    pub(super) fn close_idle_request(&mut self, client: &mut Client, now: Instant) {
        self.lifecycle(client, now).close_idle_request();
    }

    #[inline]
    fn lifecycle<'a>(&'a mut self, client: &'a mut Client, now: Instant) -> Lifecycle<'a> {
        Lifecycle::new(client, &mut self.state, now)
    }

    /// Whether a statement that reads or writes data is in flight.
    pub(super) fn is_using_data(&self) -> bool {
        !self.state.pipeline.expected().is_empty()
            && self.state.pipeline.requests().iter().any(|request| request.flow.uses_data())
    }

    /// Says whether a cancel is to be sent. It must hit neither an internal query, nor a reset
    /// or a `BEGIN` that is in flight when the cancel `is_for_held` message behind it.
    pub(super) fn start_cancel(&mut self, is_for_held: bool) -> bool {
        let is_quick = self.state.pipeline.requests().iter().all(|request| request.is_closed && !request.is_extended);
        let starts = !self.state.pipeline.expected().is_empty() && self.state.pipeline.cancel() != Cancel::InFlight;
        let starts = starts && !(is_for_held && is_quick);
        if starts {
            self.state.pipeline.set_cancel(Cancel::InFlight);
        }
        starts
    }

    /// A cancel that was not delivered may still arrive, and hit any later statement.
    pub(super) fn cancel_ended(&mut self, was_delivered: bool) {
        self.state.pipeline.set_cancel(Cancel::Ended);
        if !was_delivered {
            self.state.pipeline.taint();
        }
    }

    /// Takes away the recovery that the connection is being set up for.
    pub(super) fn take_recovery(&mut self) -> Option<Box<Recovery>> {
        self.state.checkout.as_mut()?.recovery.take()
    }

    pub(super) fn opened(&self) -> Instant {
        self.state.opened
    }

    pub(super) fn backend(&self) -> Option<&Backend> {
        self.state.backend.as_ref()
    }

    /// Whether its transaction is being sent messages or awaits replies. It asks the server for any that are due.
    pub(super) fn is_working(&mut self) -> bool {
        self.state.pipeline.flush();
        !self.state.pipeline.expected().is_empty()
            || self.state.pipeline.is_running_query()
            || self.reader.is_inside_reply()
    }

    /// A transaction that has been lost so many times has been replayed on it.
    pub(super) fn replayed(&mut self, losses: u8, has_kept_id: bool) {
        self.state.recording.replayed(losses, has_kept_id);
    }

    /// The memory that it holds. Its settings are left out, since they are its client's.
    #[inline]
    pub(super) fn size(&self) -> usize {
        self.state.pipeline.size() + self.reader.size() + self.state.statements.size() + self.state.dirty.size()
    }

    /// Counts what the client leaves on it, which may outlive that client. Says whether there is room to keep it.
    #[inline]
    pub(super) fn reserve_for_pool(&mut self, account: &Account) -> bool {
        let size = self.state.settings.size() + self.state.reported.frames().len() + self.state.statements.idle_size();
        size <= FREE_WHILE_IDLE
            || self.reservation.insert(Reservation::new(account.budget(), Use::IdleConnection)).grow(size)
    }

    /// Whether the server will finish something for the client without hearing from it again.
    pub(super) fn is_answer_due(&self) -> bool {
        let has_request = self.state.pipeline.requests().front().is_some_and(|request| request.is_closed);
        (has_request && !self.is_copying()) || self.state.pipeline.withheld().is_some() || self.is_streaming_to_client()
    }

    /// What the journal and the kept rows take up.
    #[inline]
    pub(super) fn optional_size(&self) -> usize {
        self.state.pipeline.journal().size() + self.state.recording.size()
    }

    pub(super) fn drop_optional(&mut self) {
        self.state.pipeline.journal_mut().drop_all();
        self.state.recording.drop_rows();
    }

    /// What can be made of its transaction, now that it is lost to `cause`. See [`super::loss::assess`].
    pub(super) fn lost_state(&mut self, cause: &Cause, client: &mut Client) -> Result<LostState, Option<Hindrance>> {
        if self.state.pipeline.withheld().is_some_and(|request| request.only_sets()) && client.transaction.is_none() {
            self.state.pipeline.reopen_withheld();
        }
        let is_finished = self.state.pipeline.withheld().is_some();
        if self.state.checkout.is_some() || is_finished || self.is_streaming_to_client() {
            return Err(None);
        } else if self.state.pipeline.is_block_uncertain() {
            return Err(Some(Hindrance::Pipelined));
        }
        ReplyRouter::new(client, &mut self.state).prepare_for_replies();
        LostState::new(cause, client, &mut self.state)
    }

    /// The oldest request is known not to have committed.
    pub(super) fn note_uncommitted(&mut self) {
        if let Some(request) =
            self.state.pipeline.oldest_request().filter(|it| it.wrap.is_some() || it.commit_at.is_some())
        {
            (request.is_uncommitted, request.is_repeatable) = (true, false);
        }
    }

    /// Answers the oldest request as its server would have, since its commit has succeeded.
    pub(super) fn supply_commit(&mut self, client: &mut Client, now: Instant) {
        let answer = lost_state::answer_to_commit(&self.state.pipeline);
        self.reader = ServerReader::default();
        // The server would have reported the end of the local values.
        if let Some(reported) = self.state.recording.reported_at_start().filter(|_| self.state.marks.sets_locally()) {
            self.state.reported = reported.clone();
        }
        let is_understood = self.receive(&answer, client, now).is_ok();
        debug_assert!(is_understood);
    }

    /// What was on the connection, which is lost, and what was known of its server.
    pub(super) fn into_lost(mut self, client: &mut Client) -> (Snapshot, Journal, Box<[u8]>, Reported) {
        if self.state.pipeline.withheld().is_some() && !self.state.committed_settings.is_empty() {
            client.state.adopt(mem::take(&mut self.state.committed_settings));
            self.state.dirty.synced(Pins::default(), client);
        }
        self.state.recording.end(client);
        self.state.survey.ran(false, true, &client.state.config.surveyor);
        let unseen = if self.state.survey.is_in_doubt() { &[Pin::UnknownSetting][..] } else { &[] };
        let (mut requests, journal) =
            (self.state.pipeline.take_requests(), mem::take(self.state.pipeline.journal_mut()));
        for request in &mut requests {
            request.is_repeatable &= journal.since(request.start).is_some();
            request.is_uncommitted |= request.wrap.is_some() && request.commit_at.is_none();
        }
        let snapshot = Snapshot {
            requests,
            checkout: self.state.checkout.as_ref().map(|checkout| checkout.request),
            recovery: self.take_recovery(),
            has_unreported_doubt: client.reader.rejection().is_some_and(Fault::is_unknown),
            state: self.state.dirty.irreplaceable(&client.state),
            unsynced: self.state.dirty.unsynced().with(Pins::of(unseen)),
            is_pinned: self.state.dirty.is_pinned(&client.state),
            is_copying: self.state.pipeline.is_copying(),
            is_block_uncertain: self.state.pipeline.is_block_uncertain(),
            is_inside_reply: self.reader.is_streaming_to_client(),
            may_repeat_reads: client.state.config.replay_reads && self.state.pipeline.cancel() == Cancel::None,
            hindrance: None,
        };
        (snapshot, journal, self.state.server_start, self.state.reported)
    }

    #[inline]
    pub(super) fn deadline(&self, client: &Client) -> Option<(Instant, Cause)> {
        if self.state.leftovers.needs_move() {
            return Some((self.state.last_activity, Cause::StaleCaches));
        }
        let (is_inside_reply, waits_for_client) = (self.reader.is_inside_reply(), self.waits_for_client(client));
        let is_unbounded = self.state.lifted_bounds.as_ref().is_some_and(|bounds| bounds.lifts_query_timeout());
        let activity = Activity { last: self.state.last_activity, is_inside_reply, waits_for_client, is_unbounded };
        deadline::deadline(client, &self.state.pipeline, &self.state.dirty, activity)
    }

    /// When [`Self::wake`] is due.
    #[inline]
    pub(super) fn wake_time(&self) -> Option<Instant> {
        self.state.lifted_bounds.as_ref().map_or(self.state.wake_at, |bounds| bounds.warn_at())
    }

    pub(super) fn wake(&mut self, client: &mut Client, now: Instant) {
        self.state.wake_at.take_if(|time| *time <= now);
        if self.state.lifted_bounds.as_mut().is_some_and(|bounds| bounds.take_warning(now)) {
            client.events.push(Event::Warning(format!(
                "backend {} is still waiting or working in a CONCURRENTLY statement, which riprap's timeouts never end",
                self.state.pid
            )));
        }
    }

    /// Whether it may be waiting for something that wakes the client's task.
    #[inline]
    pub(super) fn may_be_woken(&self) -> bool {
        self.state.wake_at.is_some() || self.state.sender.is_some()
    }

    /// How to close it while the client has no more use for it. As on a direct connection, a `CONCURRENTLY` statement runs on.
    pub(super) fn close_reason(&self, client: &Client) -> CloseReason {
        if self.is_busy(client) && self.state.lifted_bounds.is_none() {
            CloseReason::Abandoned
        } else {
            CloseReason::Unusable
        }
    }

    pub(super) fn in_flight(&self, client: &Client) -> InFlight {
        let requests = self.state.pipeline.requests();
        // Once a request that begins or ends a block may have failed, the server may be in either state.
        let is_in_block = !client.transaction.is_none() && requests.iter().rev().skip(1).all(|it| !it.flow.delimits);
        let may_commit = |request: &Request| {
            let lacks_sync = !request.is_closed && request.flow.is_plain;
            let commits = |path: Path| path.commits || (path.commits_at_end && !lacks_sync);
            match request.wrap {
                Some(_) => request.commit_at.is_some(),
                None => commits(request.flow.path(true)) || (!is_in_block && commits(request.flow.path(false))),
            }
        };
        if !self.is_busy(client) && !self.state.pipeline.is_running_query() {
            InFlight::Nothing
        } else if self.state.lifted_bounds.is_some() {
            InFlight::Unbreakable
        } else if !requests.iter().any(may_commit) {
            InFlight::Uncommitted
        } else if requests.iter().any(|it| it.flow.writes || it.may_write) {
            InFlight::Commit
        } else {
            InFlight::Read
        }
    }

    /// Whether the client has been told all that there is to tell of its requests.
    pub(super) fn has_answered(&self) -> bool {
        self.state.pipeline.requests().is_empty()
            && self.state.pipeline.withheld().is_none()
            && !self.is_streaming_to_client()
    }

    /// Whether the server is left unread until the client has read what it was sent.
    #[inline]
    pub(super) fn waits_for_client(&self, client: &Client) -> bool {
        client.writer.backlog() > 0
            && !client.writer.is_closed()
            && !self.state.pipeline.is_running_query()
            && self.state.checkout.is_none()
    }

    /// The server is being read again after the client was slow, which was not the server's silence.
    pub(super) fn client_read(&mut self, now: Instant) {
        self.state.last_activity = now;
    }

    /// Taking bytes is a sign of life, but the kernel takes a pipeline's whatever the server does.
    #[inline]
    pub(super) fn server_read(&mut self, now: Instant) {
        if self.state.pipeline.requests().len() <= 1 {
            self.state.last_activity = now;
        }
    }

    pub(super) fn output(&mut self) -> &mut Buffer {
        self.state.pipeline.output()
    }

    pub(super) fn backlog(&self) -> usize {
        self.state.pipeline.backlog()
    }

    pub(super) fn is_copying(&self) -> bool {
        self.state.pipeline.is_copying()
    }

    pub(super) fn is_streaming_to_client(&self) -> bool {
        self.reader.is_streaming_to_client()
    }

    /// Whether the server is at work for the client, or a cancel is on its way.
    pub(super) fn is_busy(&self, client: &Client) -> bool {
        !self.state.pipeline.requests().is_empty()
            || client.reader.is_streaming()
            || self.state.pipeline.cancel() == Cancel::InFlight
    }

    pub fn pid(&self) -> i32 {
        self.state.pid
    }

    /// Whether the client waits for the server, even if only for an internal query.
    pub(super) fn is_active(&self, client: &Client) -> bool {
        self.is_busy(client) || self.state.pipeline.is_blocked() || self.state.checkout.is_some()
    }

    pub(super) fn busy_since(&self) -> Instant {
        self.state.latest_sql.sent_at().unwrap_or(self.attached_at)
    }

    /// The statement that the server is working on, or else the client's latest, without its literals.
    pub(super) fn statement(&self, client: &Client) -> Option<String> {
        let is_pipelined = self.state.pipeline.requests().len() > 1;
        let unanswered =
            self.state.pipeline.journal().since(self.state.pipeline.unanswered_from()).filter(|_| is_pipelined);
        unanswered.and_then(|it| activity::first_request(it, &client.state)).or_else(|| self.state.latest_sql.show())
    }

    /// Why the client keeps it between transactions, if it does.
    pub(super) fn pin_reason(&self, client: &Client) -> Option<String> {
        let pins = self.state.dirty.pins();
        self.state
            .dirty
            .is_pinned(&client.state)
            .then(|| if pins.is_empty() { "session_mode".into() } else { pins.names() })
    }

    /// Whether it is set up, outside a transaction, and has nothing in flight.
    pub(super) fn is_idle(&self, client: &Client) -> bool {
        client.transaction.is_none() && !self.is_active(client) && !self.reader.is_inside_reply()
    }
}
