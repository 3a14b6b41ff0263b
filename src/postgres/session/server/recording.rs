//! What a replay needs besides the journal: how the oldest unfinished transaction began, and the rows of its writes.

use std::sync::Arc;

use super::journal::Journal;
use super::seen_rows::SeenRows;
use crate::postgres::continuity::Mark;
use crate::postgres::session::client::{Client, Transaction};
use crate::postgres::session::request::Request;
use crate::postgres::session::state::{Reported, Statement};

#[derive(Default)]
pub struct Recording {
    start: Option<Start>,
    /// The journal does not begin where the transaction does.
    is_partial: bool,
    rows: SeenRows,
    /// How often the transaction has been lost before.
    losses: u8,
    /// Its replay supplied a value from a sequence, of which `currval` and `lastval` know nothing.
    has_kept_id: bool,
}

/// The session at the start of a transaction. Its settings change only afterwards.
#[derive(Clone)]
pub struct Start {
    pub position: u64,
    pub transaction: Transaction,
    pub unnamed: Option<Arc<Statement>>,
    pub reported: Reported,
}

/// All that a lost transaction has left.
pub struct Record {
    pub start: Start,
    pub messages: Vec<u8>,
    pub rows: SeenRows,
}

/// How far a lost transaction's commit had got.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Commit {
    /// It was never sent, or is known to have failed.
    NotSent,
    /// It is a query outside a block that changes only the session, so the commit makes no difference.
    Irrelevant,
    /// Only its ReadyForQuery is missing.
    Confirmed,
    /// The server had written nothing `until` this position in the journal, and no statement after that looks like a write.
    Unwritten {
        until: Option<u64>,
    },
    Marked {
        mark: Mark,
        only_notified: bool,
    },
}

impl Recording {
    pub fn size(&self) -> usize {
        self.rows.size()
    }

    /// Begins at `request`, before its first reply, unless the transaction is being recorded already.
    #[inline]
    pub fn begin(&mut self, request: &Request, client: &mut Client) {
        if self.start.is_some() {
            return;
        }
        let mut transaction = Transaction::default();
        if let Some(modes) = request.begins {
            transaction.set_modes(modes);
            transaction.defer();
        }
        self.is_partial = request.has_replies || transaction.is_none() != client.transaction.is_none();
        let (unnamed, reported) = (client.state.statements.get(b"").cloned(), client.state.reported.clone());
        self.start = Some(Start { position: request.start, transaction, unnamed, reported });
        client.state.statements.record();
        client.writer.record();
    }

    /// `None` unless a transaction is being recorded.
    #[inline]
    pub fn rows(&mut self) -> Option<&mut SeenRows> {
        self.start.is_some().then_some(&mut self.rows)
    }

    /// The client is getting the ReadyForQuery of `request`, inside a block. `next` is where the next request starts.
    #[inline]
    pub fn request_ended(&mut self, request: &Request, next: u64, journal: &mut Journal, client: &mut Client) {
        self.is_partial |= request.flow.ends;
        if self.is_partial || self.start.as_ref().is_none_or(|start| journal.since(start.position).is_none()) {
            journal.drop_before(next);
            client.state.statements.stop_recording();
            self.drop_rows();
        }
    }

    #[inline]
    pub fn end(&mut self, client: &mut Client) {
        if self.start.is_some() || self.losses > 0 {
            *self = Self::default();
            client.state.statements.stop_recording();
            client.writer.stop_recording();
        }
    }

    pub fn drop_rows(&mut self) {
        self.rows = if self.start.is_some() { SeenRows::full() } else { SeenRows::default() };
    }

    pub fn reported_at_start(&self) -> Option<&Reported> {
        self.start.as_ref().map(|start| &start.reported)
    }

    pub fn is_partial(&self) -> bool {
        self.is_partial
    }

    pub fn losses(&self) -> u8 {
        self.losses
    }

    /// The transaction goes on here after so many `losses`.
    pub fn replayed(&mut self, losses: u8, has_kept_id: bool) {
        (self.losses, self.has_kept_id) = (losses, has_kept_id);
    }

    pub fn has_kept_id(&self) -> bool {
        self.has_kept_id
    }

    pub fn take_record(&mut self, journal: &Journal) -> Option<Record> {
        let start = self.start.clone().filter(|_| !self.is_partial)?;
        let messages = journal.since(start.position)?.to_vec();
        Some(Record { start, messages, rows: std::mem::take(&mut self.rows) })
    }
}
