//! A lost transaction, from its loss until the client can go on with it or is told.
//!
//! The dead server connection is kept, with its unanswered requests. If the look-up finds the commit, riprap supplies
//! their answer. Otherwise the journal goes through the usual path on a new connection, while the writer compares the
//! replies. If either fails, the loss is reported as if neither had been tried.

mod kept_values;
mod order;
mod review;

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use kept_values::KeptValues;
use order::Precedence;
pub use order::ReplayOrder;
use review::Review;

use super::client::{Client, ClientReader, Comparison, Digest, Transaction, Transcript};
use super::loss::{self, Cause};
use super::server::{Commit, LostState, Record, ServerConnection};
use super::state::{Reported, SessionState, Statements};
use crate::postgres::continuity::generated::{Seen, Step};
use crate::postgres::continuity::{Backend, Finding, Hindrance, Inquiry, NotCommitted};
use crate::postgres::sql::Dialect;
use crate::postgres::wire::backend::Row;
use crate::postgres::wire::{Notice, SqlState};

pub struct LostTransaction {
    /// The connection that the client knew, and why it was lost.
    connection: Box<ServerConnection>,
    cause: Cause,
    /// The same for the latest attempt.
    attempt: Attempt,
    lost_at: Instant,
    losses: u8,
    commit: Commit,
    is_external: bool,
    record: Option<Record>,
    /// Why it may not be replayed.
    hindrance: Option<Hindrance>,
    /// New connections lead to another database or role than the lost one did.
    is_redirected: bool,
    /// How much of the journal the client has had replies to, and their digest.
    answered: usize,
    seen: Digest,
    /// With the replies that were held.
    transcript: Option<Box<Transcript>>,
    finding: Option<NotCommitted>,
    _precedence: Option<Precedence>,
    /// While it is being replayed.
    saved: Option<Saved>,
    kept_values: KeptValues,
    decision: Option<Next>,
}

struct Attempt {
    backend: Backend,
    /// An administrator ended the backend, unless the whole server stopped.
    was_stopped: bool,
    /// The backend vanished while it ran a statement.
    died_working: bool,
}

/// The client as it was at the loss.
struct Saved {
    reader: ClientReader,
    transaction: Transaction,
    statements: Statements,
    reported: Reported,
}

/// What the session does next.
pub enum Next {
    LookUp(Box<Inquiry>),
    /// It gets a connection that was opened after this.
    Acquire(Instant),
    Committed,
    /// Every reply has matched.
    Replayed,
    GiveUp(Hindrance),
}

impl Attempt {
    fn new(backend: Backend, cause: &Cause, was_working: bool) -> Self {
        let was_stopped = cause.code() == Some(SqlState::ADMIN_SHUTDOWN);
        Self { backend, was_stopped, died_working: was_working && matches!(cause, Cause::Disconnected) }
    }
}

impl LostTransaction {
    pub fn new(
        connection: Box<ServerConnection>,
        state: LostState,
        cause: Cause,
        client: &mut Client,
        now: Instant,
    ) -> Box<Self> {
        let LostState { backend, commit, is_external, record, hindrance, answered, seen, losses, was_working } = state;
        // Without an outage, others already have its row locks. Making them wait for it would stall both.
        let is_outage = !matches!(cause, Cause::StaleCaches);
        let goes_first = is_outage
            && hindrance.is_none()
            && answered > 0
            && matches!(commit, Commit::NotSent | Commit::Marked { .. });
        Box::new(Self {
            attempt: Attempt::new(backend, &cause, was_working),
            connection,
            cause,
            lost_at: now,
            losses,
            commit,
            is_external,
            record,
            hindrance,
            is_redirected: false,
            answered,
            seen,
            transcript: client.writer.replace_transcript(None),
            finding: None,
            _precedence: goes_first.then(|| client.state.config.replays.claim(now)),
            saved: None,
            kept_values: KeptValues::default(),
            decision: None,
        })
    }

    pub fn size(&self) -> usize {
        let record = self.record.as_ref().map_or(0, |record| record.messages.len() + record.rows.size());
        let saved = self.saved.as_ref().map_or(0, |saved| saved.reader.size());
        record + saved + self.connection.size() + self.transcript.as_ref().map_or(0, |it| it.size())
    }

    pub fn lost_at(&self) -> Instant {
        self.lost_at
    }

    /// The connection that the client knew.
    pub fn connection(&self) -> &ServerConnection {
        &self.connection
    }

    /// Whether the client waits for an answer.
    pub fn has_requests(&self) -> bool {
        !self.connection.has_answered()
    }

    /// Its commit can still be looked up, but it cannot run again.
    pub fn note_redirect(&mut self) {
        self.is_redirected = true;
    }

    pub fn is_replaying(&self) -> bool {
        self.saved.is_some()
    }

    /// The reader of the client's own bytes, while a replay has taken its place.
    pub fn own_reader(&mut self) -> Option<&mut ClientReader> {
        self.saved.as_mut().map(|saved| &mut saved.reader)
    }

    /// How many bytes the client has sent during the replay.
    pub fn backlog(&self) -> Option<usize> {
        self.saved.as_ref().map(|saved| saved.reader.inbox().len())
    }

    pub fn begin(&mut self, state: &SessionState) -> Next {
        match self.commit {
            Commit::Confirmed => Next::Committed,
            Commit::Unwritten { .. } if self.is_external => Next::GiveUp(Hindrance::ExternalEffects),
            Commit::Unwritten { until } => match self.review(state) {
                Ok(review) if !review.uses_data_from(self.offset(until)) => Next::Committed,
                Ok(_) => {
                    // A function may have begun to write since the catalog was read.
                    state.config.surveyor.invalidate();
                    Next::Acquire(self.lost_at)
                }
                Err(hindrance) => Next::GiveUp(hindrance),
            },
            Commit::Irrelevant => {
                state.config.surveyor.invalidate();
                self.look_up(state)
            }
            Commit::NotSent | Commit::Marked { .. } => {
                self.hindrance = self.hindrance.or_else(|| self.objection(state));
                match self.hindrance.filter(|_| self.commit == Commit::NotSent) {
                    Some(hindrance) => Next::GiveUp(hindrance),
                    None => self.look_up(state),
                }
            }
        }
    }

    /// The question that is still open, if any.
    pub fn inquiry(&self, state: &SessionState) -> Inquiry {
        Inquiry {
            backend: self.attempt.backend.clone(),
            commit: if let Commit::Marked { mark, .. } = self.commit { Some(mark) } else { None },
            synchronous_commit: state.settings.get(b"synchronous_commit").map(Box::from),
            since: self.lost_at,
        }
    }

    fn look_up(&self, state: &SessionState) -> Next {
        match self.commit {
            _ if !self.attempt.backend.is_standby => Next::LookUp(Box::new(self.inquiry(state))),
            // The standby has been promoted, and the mark lacks what a look-up needs.
            Commit::Marked { .. } => Next::GiveUp(Hindrance::Unsupported),
            // A standby does not tell whether this transaction crashed it, so it gets one more server at most.
            _ if self.attempt.died_working && self.losses > 0 => Next::GiveUp(Hindrance::Crashes),
            _ => self.hindrance.map_or(Next::Acquire(self.lost_at), Next::GiveUp),
        }
    }

    pub fn looked_up(&mut self, finding: Finding) -> Next {
        let mut found = match finding {
            Finding::Committed => return Next::Committed,
            Finding::Unknown(hindrance) => return Next::GiveUp(hindrance),
            Finding::NotCommitted(found) => found,
        };
        match self.commit {
            // A foreign server commits first.
            Commit::Marked { .. } if self.is_external => return Next::GiveUp(Hindrance::ExternalEffects),
            Commit::Marked { only_notified: true, .. } if found.may_have_lost_wal => {
                return Next::GiveUp(Hindrance::Notified);
            }
            Commit::Marked { .. } => self.commit = Commit::NotSent,
            _ => {}
        }
        let objections = [
            (self.attempt.was_stopped && Arc::ptr_eq(&self.attempt.backend.run, &found.run), Hindrance::Terminated),
            (self.attempt.died_working && found.is_after_backend_crash, Hindrance::Crashes),
            (!found.keeps_commits && self.commit == Commit::NotSent, Hindrance::CommitsGone),
        ];
        self.finding.iter().for_each(|earlier| found.add(earlier));
        self.finding = Some(found);
        let objection = objections.into_iter().find_map(|(applies, hindrance)| applies.then_some(hindrance));
        self.hindrance.or(objection).map_or(Next::Acquire(self.lost_at), Next::GiveUp)
    }

    /// A connection to `backend` is set up, and the catalog is current. Says whether the replay begins on it.
    /// If not, [`Self::poll`] says what is to happen.
    pub fn start(&mut self, backend: Option<&Backend>, client: &mut Client) -> bool {
        let is_asked = |found: &NotCommitted| backend.is_some_and(|backend| Arc::ptr_eq(&backend.run, &found.run));
        let has_crashed = self.finding.as_ref().is_some_and(|found| found.may_have_lost_wal);
        let before = &self.attempt.backend;
        let was_terminated =
            before.is_standby && self.attempt.was_stopped && backend.is_some_and(|it| it.run.is(&before.run));
        // Nothing that runs on a standby can commit, and nothing that ran only on standbys has.
        let needs_no_finding = backend.is_some_and(|it| it.is_standby) || (before.is_standby && self.finding.is_none());
        self.decision = match (self.commit, self.review(&client.state)) {
            _ if self.is_redirected => Some(Next::GiveUp(Hindrance::Redirected)),
            (_, Err(hindrance)) => Some(Next::GiveUp(hindrance)),
            (Commit::Unwritten { .. }, Ok(review)) if review.is_external() => {
                Some(Next::GiveUp(Hindrance::ExternalEffects))
            }
            (Commit::Unwritten { until }, Ok(review)) if review.may_write_from(self.offset(until)) => {
                Some(Next::GiveUp(Hindrance::NoTransactionId))
            }
            (Commit::Irrelevant, Ok(review)) if review.may_write_from(0) => {
                Some(Next::GiveUp(Hindrance::NoTransactionId))
            }
            (Commit::Unwritten { .. }, _) => Some(Next::Committed),
            (Commit::NotSent, Ok(review)) if has_crashed && review.uses_unlogged() => {
                Some(Next::GiveUp(Hindrance::CommitsGone))
            }
            _ if backend.is_none() => Some(Next::GiveUp(Hindrance::Unsupported)),
            _ if was_terminated => Some(Next::GiveUp(Hindrance::Terminated)),
            _ if !needs_no_finding && !self.finding.as_ref().is_some_and(is_asked) => {
                Some(self.retry(&Cause::Disconnected, &client.state))
            }
            _ => self.objection(&client.state).map(Next::GiveUp),
        };
        let Some(record) = self.record.as_ref().filter(|_| self.decision.is_none()) else { return false };
        let (mut reader, state) = (ClientReader::default(), &mut client.state);
        reader.push(record.messages.get(..self.answered).unwrap_or_default());
        let statements = state.statements.rewound(record.start.unnamed.clone());
        self.saved = Some(Saved {
            reader: mem::replace(&mut client.reader, reader),
            transaction: mem::replace(&mut client.transaction, record.start.transaction.clone()),
            statements: mem::replace(&mut state.statements, statements),
            reported: mem::replace(&mut state.reported, record.start.reported.clone()),
        });
        state.rescan();
        self.kept_values = KeptValues::default();
        client.writer.replace_transcript(Some(Box::new(Transcript::expecting(self.seen))));
        true
    }

    /// The position in the journal of the replayed message from which `remaining` bytes are left.
    fn position(&self, remaining: usize) -> Option<u64> {
        Some(self.record.as_ref()?.start.position + self.answered.checked_sub(remaining)? as u64)
    }

    /// Whether that message may have generated values to keep.
    pub fn has_rows(&self, remaining: usize) -> bool {
        self.record.as_ref().zip(self.position(remaining)).is_some_and(|(record, at)| record.rows.get(at).is_some())
    }

    /// The next step toward keeping them. The `parameters` of a Bind come with the types of its statement.
    pub fn keep_values(
        &mut self,
        remaining: usize,
        (sql, dialect): (&[u8], Dialect),
        (types, parameters): (&[u8], Option<&[u8]>),
    ) -> Step {
        let (Some(position), Some(record), Some(found)) = (self.position(remaining), &self.record, &self.finding)
        else {
            return Step::Send(None);
        };
        let Some(rows) = record.rows.get(position) else { return Step::Send(None) };
        let (replies, has_its_wal) = (rows.replies(), rows.mark().is_some_and(|mark| found.has_wal_up_to(mark)));
        let (may_have_lost_wal, run) = (found.may_have_lost_wal, found.run.clone());
        let seen = Seen { sql, dialect, types, parameters, replies, may_have_lost_wal, has_its_wal, run };
        let step = self.kept_values.step(position, seen);
        if let Step::GiveUp(hindrance) = step {
            self.decision = Some(Next::GiveUp(hindrance));
        }
        step
    }

    /// Whether the next replayed statement may call `currval` or `lastval`. If not, the replay ends.
    pub fn allows_reading_sequences(&mut self) -> bool {
        if self.kept_values.has_kept_id() {
            self.decision = Some(Next::GiveUp(Hindrance::GeneratedValue));
        }
        !self.kept_values.has_kept_id()
    }

    pub fn keeper_answered(&mut self, answer: Result<Vec<Row>, Notice>) {
        self.kept_values.answered(answer);
    }

    pub fn has_matched(&self, client: &Client) -> bool {
        self.is_replaying() && self.decision.is_none() && client.writer.comparison() == Comparison::Matched
    }

    /// Whether there is something new to do. A replay `is_stuck` if it has sent everything, and no reply is due.
    pub fn poll(&mut self, client: &Client, is_stuck: bool) -> Option<Next> {
        if self.decision.is_some() || !self.is_replaying() {
            return self.decision.take();
        }
        match client.writer.comparison() {
            Comparison::Matched => Some(Next::Replayed),
            Comparison::Pending(_) if !is_stuck && !client.transaction.is_failed() => None,
            _ => Some(Next::GiveUp(Hindrance::Diverged)),
        }
    }

    /// The new connection, to `backend`, is lost too.
    pub fn lost_again(&mut self, backend: Option<Backend>, cause: &Cause, client: &mut Client, now: Instant) -> Next {
        if let Some(backend) = backend.filter(|_| self.is_replaying()) {
            self.attempt = Attempt::new(backend, cause, true);
        }
        self.restore(client);
        self.lost_at = now;
        self.retry(cause, &client.state)
    }

    fn retry(&mut self, cause: &Cause, state: &SessionState) -> Next {
        self.losses += 1;
        match (loss::hindrance(cause, self.losses, false), self.commit) {
            (Some(hindrance), _) => Next::GiveUp(hindrance),
            (None, Commit::Unwritten { .. }) => Next::Acquire(self.lost_at),
            (None, _) => self.look_up(state),
        }
    }

    /// The replay has matched, so the client goes on from it: first with its unanswered requests.
    pub fn finish(mut self: Box<Self>, connection: Option<&mut ServerConnection>, client: &mut Client) {
        let (Some(saved), Some(record)) = (self.saved.take(), &self.record) else { return };
        client.reader.push(record.messages.get(self.answered..).unwrap_or_default());
        client.reader.push(saved.reader.inbox());
        // The writer has dropped the replay's ParameterStatus messages.
        if !self.seen.is_empty() {
            client.state.reported = saved.reported;
        }
        connection
            .into_iter()
            .for_each(|connection| connection.replayed(self.losses + 1, self.kept_values.has_kept_id()));
    }

    /// Puts the client back as it was at the loss, and gives the connection that it had then.
    pub fn abandon(mut self: Box<Self>, client: &mut Client) -> (Box<ServerConnection>, Cause) {
        self.restore(client);
        client.writer.replace_transcript(self.transcript.take());
        if self.commit == Commit::NotSent {
            self.connection.note_uncommitted();
        }
        (self.connection, self.cause)
    }

    fn restore(&mut self, client: &mut Client) {
        if let Some(saved) = self.saved.take() {
            let state = &mut client.state;
            (client.reader, client.transaction) = (saved.reader, saved.transaction);
            (state.statements, state.reported) = (saved.statements, saved.reported);
            state.rescan();
            client.writer.replace_transcript(None);
        }
    }

    fn review(&self, state: &SessionState) -> Result<Review, Hindrance> {
        Review::new(self.record.as_ref().ok_or(self.hindrance.unwrap_or(Hindrance::TooLarge))?, state)
    }

    fn objection(&self, state: &SessionState) -> Option<Hindrance> {
        let isolation = self.record.as_ref().and_then(|record| record.start.transaction.modes().isolation);
        let is_default_high = match state.settings.get(b"default_transaction_isolation") {
            Some(level) => !level.to_ascii_lowercase().starts_with(b"read"),
            None => self.attempt.backend.default_isolation_holds_snapshot,
        };
        self.review(state).map_or_else(Some, |review| review.hindrance(self.answered, isolation, is_default_high))
    }

    /// Where a position in the journal is in the record. `None` is its start.
    fn offset(&self, position: Option<u64>) -> usize {
        position.zip(self.record.as_ref()).map_or(0, |(at, record)| at.saturating_sub(record.start.position) as usize)
    }
}
