//! The parts of a session that belong to the client, whether or not it has a server connection.

mod events;
mod listening;
mod reader;
mod transaction;
mod transcript;
mod writer;

use std::time::Instant;

pub use events::Event;
use events::Events;
use listening::Listening;
pub use reader::{ClientReader, Input, LargeSql, Step};
pub use transaction::Transaction;
pub use transcript::{Comparison, Digest, Transcript};
pub use writer::ClientWriter;

use super::pin_slots::PinSlot;
use super::process_ids::ProcessIds;
use super::replay::LostTransaction;
use super::state::{Reported, SessionState};
use crate::config::Mode;
use crate::postgres::signal::{Fault, Signal};
use crate::postgres::sql::{ChannelCommand, Dialect, Facts, Pin, Pins, channel_commands, mentions};
use crate::postgres::wire::Frame;
use crate::postgres::wire::backend::Status;
use crate::postgres::wire::frontend::Message;

/// Notifications wait in the subscription, where they are bounded, while the client has this much to read.
const WRITE_AHEAD: usize = 64 * 1024;

pub struct Client {
    pub state: SessionState,
    pub reader: ClientReader,
    pub writer: ClientWriter,
    pub transaction: Transaction,
    pub run_state: RunState,
    /// When the client last sent or read any bytes.
    pub last_activity: Instant,
    /// It has hung up after a Terminate that is still in the inbox, or holds too much memory. Its requests may run until then.
    pub ends_at: Option<Instant>,
    pub events: Events,
    pub listening: Option<Box<Listening>>,
    pub process_ids: ProcessIds,
    /// The transaction that is being looked up or replayed.
    pub lost: Option<Box<LostTransaction>>,
    /// The fewest statements that may write in any block that it has committed, or 0 before the first.
    pub fewest_writes: u8,
    /// It changes its settings too late to choose a connection by them, so it gets none with another client's caches.
    pub has_met_stale_caches: bool,
    pin_claim: Option<Box<PinClaim>>,
    /// Until then at most, its messages wait for other clients' replays.
    yields_until: Option<Box<Instant>>,
}

/// The pin slot that a held message waits for, and when that wait ends.
struct PinClaim {
    slot: PinSlot,
    deadline: Option<Instant>,
    has_expired: bool,
}

/// Why a message is not sent as it is.
pub enum Obstacle {
    /// It waits for replies, or for something that wakes the client's task.
    Wait,
    Refuse(Fault),
}

impl<F: Into<Fault>> From<F> for Obstacle {
    fn from(error: F) -> Self {
        Self::Refuse(error.into())
    }
}

/// Whether a client may begin a transaction. A transaction that is under way may always finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunState {
    Running,
    /// It may not begin one on a connection that it holds. The pool, which is paused too, gives it no other.
    Paused,
    /// The connection that it holds leads to a database or a role that its route no longer has. It may not begin one there.
    Redirected,
    /// It may not begin one, and is closed as soon as it is between transactions.
    Draining,
}

/// Whether `sql`, which may take these `pins`, must wait for a pin slot. Listing the channels leaves nothing behind.
pub fn needs_slot(pins: Pins, sql: &[u8]) -> bool {
    !(pins.is_empty() || (pins == Pins::of(&[Pin::Listen]) && mentions(sql, "pg_listening_channels")))
}

impl Client {
    pub fn new(state: SessionState, now: Instant) -> Self {
        Self {
            state,
            reader: ClientReader::default(),
            writer: ClientWriter::default(),
            transaction: Transaction::default(),
            run_state: RunState::Running,
            last_activity: now,
            ends_at: None,
            events: Events::default(),
            listening: None,
            process_ids: ProcessIds::default(),
            lost: None,
            fewest_writes: 0,
            has_met_stale_caches: false,
            pin_claim: None,
            yields_until: None,
        }
    }

    /// The memory that it holds, apart from the notifications that it shares with other listeners.
    #[inline]
    pub fn size(&self) -> usize {
        self.state.size()
            + self.reader.size()
            + self.writer.size()
            + self.listening.as_ref().map_or(0, |it| it.size())
            + self.lost.as_ref().map_or(0, |it| it.size())
    }

    #[inline]
    pub fn is_connected(&self) -> bool {
        !self.writer.is_closed() && self.ends_at.is_none()
    }

    /// Whether it must end, and only waits for the answers to what it has sent.
    #[inline]
    pub fn is_out_of_memory(&self) -> bool {
        self.ends_at.is_some() && self.state.login.memory.must_end()
    }

    /// Takes nothing more from it, and gives it nothing beyond what has been written.
    pub fn close(&mut self) {
        self.writer.close();
        self.reader.take_inbox();
        self.stop_waits();
        (self.ends_at, self.listening) = (None, None);
    }

    /// Whether it has sent no more, has read everything, and awaits no notification.
    pub fn is_quiet(&self) -> bool {
        let is_sending = self.reader.is_held() || self.reader.is_inside_message();
        !is_sending && self.writer.backlog() == 0 && self.listening.is_none()
    }

    /// The facts of the SQL in the next message, and the dialect in which it was read.
    #[inline]
    pub fn scan(&mut self, sql: &[u8]) -> (Facts, Dialect) {
        (self.reader.facts(|| self.state.scan(sql)), self.state.reported.dialect())
    }

    /// The facts of the SQL that `message` runs or parses.
    #[inline]
    pub fn facts_of(&mut self, message: Message<'_>) -> Option<Facts> {
        match message {
            Message::Query { sql } | Message::Parse { sql, .. } => Some(self.scan(sql).0),
            Message::Bind { statement, .. } => Some(self.state.statements.get(statement)?.facts.clone()),
            _ => None,
        }
    }

    /// The same for the message that waits for a connection.
    pub fn held_facts(&mut self) -> Option<Facts> {
        let inbox = self.reader.take_inbox();
        let facts = Message::first(&inbox).ok().flatten().and_then(|(message, _)| self.facts_of(message));
        self.reader.unread(inbox);
        facts
    }

    /// Gets the pin slot and the channels that `message` will need, so that the client holds no connection while it waits.
    #[inline]
    pub fn prepare_to_check_out(
        &mut self,
        message: Message<'_>,
        following: &[u8],
        now: Instant,
    ) -> Result<(), Obstacle> {
        let Some(effects) = self.reader.effects().cloned() else { return Ok(()) };
        let statement;
        let sql = match message {
            Message::Query { sql } => sql,
            Message::Parse { sql, .. } if following.starts_with(b"B") => sql,
            Message::Bind { statement: name, .. } => {
                statement = self.state.statements.get(name).cloned();
                statement.as_ref().and_then(|statement| statement.sql.as_deref()).unwrap_or_default()
            }
            _ => return Ok(()),
        };
        let pins = needs_slot(effects.pins, sql) || (effects.changes_channels && !self.share_channels(sql, false)?);
        if pins && self.state.mode == Mode::Auto { self.claim_pin(now) } else { Ok(()) }
    }

    /// Has SQL scanned with the latest catalog from now on.
    #[inline]
    pub fn follow_catalog(&mut self) {
        if self.state.follow_catalog() {
            self.reader.forget_facts();
        }
    }

    /// Queues for a pin slot, for as long as a client queues for a connection.
    pub fn claim_pin(&mut self, now: Instant) -> Result<(), Obstacle> {
        let SessionState { config, login, .. } = &self.state;
        let deadline = config.connect_timeout.map(|timeout| now + timeout);
        let new_claim = || Box::new(PinClaim { slot: config.pins.claim(&login.waker), deadline, has_expired: false });
        let claim = self.pin_claim.get_or_insert_with(new_claim);
        if claim.slot.is_granted() {
            claim.deadline = None;
            Ok(())
        } else if self.pin_claim.take_if(|claim| claim.has_expired).is_some() {
            Err(Signal::pin_limit().into())
        } else {
            Err(Obstacle::Wait)
        }
    }

    /// Ends the wait for a pin slot if its time has come. A pause between transactions does not count.
    pub fn expire_pin_claim(&mut self, now: Instant) {
        if let Some(claim) = self.pin_claim.as_mut().filter(|claim| claim.deadline.is_some_and(|at| at <= now)) {
            claim.has_expired = !matches!(self.run_state, RunState::Paused | RunState::Redirected)
                || self.transaction.status() != Status::Idle;
            claim.deadline =
                self.state.config.connect_timeout.filter(|_| !claim.has_expired).map(|timeout| now + timeout);
        }
    }

    /// The slot, once [`Self::claim_pin`] has succeeded.
    pub fn take_pin(&mut self) -> Option<PinSlot> {
        self.pin_claim.take().map(|claim| claim.slot)
    }

    /// When a wait for a pin slot or for replays ends.
    #[inline]
    pub fn wait_deadline(&self) -> Option<Instant> {
        self.yields_until.as_deref().copied().or_else(|| self.pin_claim.as_ref()?.deadline)
    }

    /// Lets any replays go first that would compete with work on a connection that was `opened` then. Says whether it does.
    #[inline]
    pub fn yield_to_replays(&mut self, opened: Instant, now: Instant) -> bool {
        let replays = &self.state.config.replays;
        if replays.has_replays() {
            self.yields_until = replays.wait(opened, &self.state.login.waker, now).map(Box::new);
        }
        self.yields_until.is_some()
    }

    #[inline]
    pub fn is_yielding(&mut self, now: Instant) -> bool {
        let (replays, is_refused) = (&self.state.config.replays, self.reader.rejection().is_some());
        self.yields_until.take_if(|until| **until <= now || is_refused || !replays.has_replays());
        self.yields_until.is_some()
    }

    /// Has the shared connection listen to the channels that `sql` names. Says whether it could take them all.
    /// A client that `listens_itself` hears new channels on its own connection, and so in order with the others.
    pub fn share_channels(&mut self, sql: &[u8], listens_itself: bool) -> Result<bool, Obstacle> {
        let mut shares_all = true;
        for command in channel_commands(sql, self.state.reported.dialect()) {
            let ChannelCommand::Listen(channel) = command else { continue };
            if listens_itself || !self.state.can_share(&channel) {
                shares_all &= self.listening.as_ref().is_some_and(|listening| listening.has(&channel));
            } else if self.listening.get_or_insert_with(|| Listening::new(&mut self.state)).add(&channel) {
                self.events.push(Event::Listening);
            }
        }
        self.listening.as_mut().map_or(Ok(()), |listening| listening.poll_added()).map(|()| shares_all)
    }

    /// Whether the task can be woken for something that this client waits for.
    #[inline]
    pub fn may_be_woken(&self) -> bool {
        self.pin_claim.is_some()
            || self.listening.is_some()
            || self.process_ids.has_lookup()
            || self.yields_until.is_some()
    }

    /// No message is held any more.
    #[inline]
    pub fn stop_waits(&mut self) {
        (self.pin_claim, self.yields_until) = (None, None);
        self.process_ids.forget_lookup();
    }

    /// Undoes the `LISTEN` statements that were never sent, or whose connection is gone.
    pub fn roll_back_channels(&mut self) {
        self.listening.iter_mut().for_each(|listening| listening.roll_back());
    }

    /// Writes the notifications that are due, or with `all` as many as the memory budget allows.
    /// Fails if the client may have missed one.
    pub fn deliver(&mut self, all: bool) -> Result<(), Signal> {
        let most = if all { self.state.login.memory.burst().max(WRITE_AHEAD) } else { WRITE_AHEAD };
        let outcome = self.listening.as_mut().map(|listening| listening.deliver(&mut self.writer, &self.state, most));
        self.listening.take_if(|listening| listening.is_empty());
        outcome.unwrap_or(Ok(())).map_err(|gap| Signal::session_lost().because(gap))
    }

    /// The pins that the next message ends, if it is a Query of nothing but cleanups.
    pub fn cleanup_in(&mut self, message: Message<'_>, frame: Frame<'_>) -> Option<Pins> {
        match message {
            Message::Query { sql } if frame.rest == 0 => Some(self.scan(sql).0.cleanup()?.ended_pins()),
            _ => None,
        }
    }

    pub fn send_error(&mut self, error: Fault) {
        let notice = match error {
            _ if self.writer.is_closed() => return,
            Fault::Plain(notice) => notice,
            Fault::Transient(signal) => {
                let Signal { reason, is_expected, .. } = signal;
                self.events.push(Event::Signalled { reason, began: self.last_activity, is_expected });
                signal.render(&self.state.config.codes)
            }
        };
        self.events.push(Event::Failed(notice.code()));
        self.writer.error(&notice);
    }

    /// Sends a ParameterStatus for each value in `actual` that the client has not been told.
    #[inline]
    pub fn report(&mut self, actual: &Reported) {
        if !self.state.reported.is_same(actual) {
            actual.changes_since(&self.state.reported).for_each(|(name, value)| self.writer.parameter(name, value));
            self.state.reported = actual.clone();
        }
    }
}
