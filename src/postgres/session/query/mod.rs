//! The queries that riprap runs itself, before a client's first message or after its last.
//!
//! Each has a ReadyForQuery to itself, and must succeed before anything else is sent. In a
//! transaction shared with the client, a rollback would bring back another client's settings.

mod read_check;
mod restore;
mod state_sync;

use std::borrow::Cow;

pub use read_check::ReadCheck;
pub use restore::Restore;
pub use state_sync::{DirtySettings, StateSync, SyncedState, is_transactional};

use super::state::{ROLE, SESSION_AUTHORIZATION};
use super::surveyor::SurveyRun;
use crate::postgres::sql::{Begin, Isolation};
use crate::postgres::wire::backend::{self, DATA_ROW, READY, Row, Status};
use crate::postgres::wire::{Frame, Malformed, Notice, SqlState};

/// A client's own short `statement_timeout` can hit an internal query, which is then run again.
const MAX_RETRIES: u8 = 4;
const MAX_ROW_BYTES: usize = 16 * 1024 * 1024;

const IS: &str = "OPERATOR(pg_catalog.=)";
const SETTING_NAME: &str = "pg_catalog.lower(name COLLATE pg_catalog.\"C\")";

/// Whether pg_settings may lack the setting.
fn is_unlisted(name: &[u8]) -> bool {
    name.contains(&b'.') || name == ROLE || name == SESSION_AUTHORIZATION
}

pub enum InternalQuery {
    /// Gives the connection the client's settings, by this SQL.
    ApplySettings(String),
    /// Statements whose result riprap does not need.
    Command(String),
    Survey(SurveyRun),
    SyncState(Box<StateSync>),
    CheckRead(Box<ReadCheck>),
    /// These messages, which keep a replayed statement's generated values.
    KeepValues(Vec<u8>),
    /// Ends the read-only transaction in which a read was repeated.
    CommitReadOnly,
    /// Puts the server into a failed transaction, because the client is in one.
    FailTransaction(Begin),
    DiscardSequences,
    DiscardPlans,
    /// Removes the custom settings that another client may have made.
    ResetAll,
    DiscardAll,
    Rollback,
    /// A Sync message, which ends a request that only prepared or closed statements.
    Sync,
}

impl InternalQuery {
    /// Empty if it is not a Query.
    pub fn sql(&self) -> Cow<'_, str> {
        match self {
            Self::ApplySettings(sql) | Self::Command(sql) => sql.into(),
            Self::Survey(survey) => survey.sql().into(),
            Self::SyncState(sync) => sync.sql().into(),
            Self::CheckRead(check) => check.sql().into(),
            Self::CommitReadOnly => "COMMIT".into(),
            Self::FailTransaction(modes) => format!("{}; SELECT transaction_failed_in_riprap", begin(*modes)).into(),
            Self::DiscardSequences => "DISCARD SEQUENCES".into(),
            Self::DiscardPlans => "DISCARD PLANS".into(),
            Self::ResetAll => "RESET ALL".into(),
            Self::DiscardAll => "DISCARD ALL".into(),
            Self::Rollback => "ROLLBACK".into(),
            Self::Sync | Self::KeepValues(_) => "".into(),
        }
    }
}

/// An internal query that has been sent, and its replies so far.
pub struct RunningQuery {
    query: InternalQuery,
    retries: u8,
    rows: Vec<Row>,
    row_bytes: usize,
    error: Option<Notice>,
    /// Set by its ReadyForQuery.
    status: Option<Status>,
}

impl RunningQuery {
    pub fn new(query: InternalQuery) -> Box<Self> {
        Box::new(Self { query, retries: 0, rows: Vec::new(), row_bytes: 0, error: None, status: None })
    }

    /// The memory of its SQL, where that may be long, and of its rows.
    pub fn size(&self) -> usize {
        match &self.query {
            InternalQuery::ApplySettings(sql) | InternalQuery::Command(sql) => sql.len() + self.row_bytes,
            _ => self.row_bytes,
        }
    }

    pub fn query(&self) -> &InternalQuery {
        &self.query
    }

    /// The server's transaction status, once the query has finished.
    pub fn status(&self) -> Option<Status> {
        self.status
    }

    pub fn fail(&mut self, error: Notice) {
        self.error = Some(error);
    }

    /// Takes in a reply that is not an error or a notice.
    pub fn reply(&mut self, frame: Frame<'_>) -> Result<(), Malformed> {
        let malformed = || Malformed("a malformed answer to a statement of riprap's own".into());
        match frame.tag {
            _ if self.status.is_some() => return Err(malformed()),
            READY => self.status = Some(Status::parse(frame.body()).ok_or_else(malformed)?),
            DATA_ROW if frame.rest > 0 || self.row_bytes > MAX_ROW_BYTES => {
                let message = "the session's settings are too large for riprap to carry";
                self.fail(Notice::error(SqlState::LIMIT_EXCEEDED, message));
            }
            DATA_ROW => match (&mut self.query, backend::row(frame.body()).ok_or_else(malformed)?) {
                (InternalQuery::Survey(survey), row) => survey.row(row),
                (_, row) => {
                    self.row_bytes += frame.raw.len();
                    self.rows.push(row);
                }
            },
            _ => {}
        }
        Ok(())
    }

    /// Readies a finished query to be sent again if a timeout interrupted it, and says whether it did.
    pub fn retry(&mut self) -> bool {
        let may_retry = self.status == Some(Status::Idle)
            && self.retries < MAX_RETRIES
            && !matches!(
                self.query,
                InternalQuery::CommitReadOnly
                    | InternalQuery::CheckRead(_)
                    | InternalQuery::Survey(_)
                    | InternalQuery::KeepValues(_)
            );
        let retries = self.error.take_if(|error| may_retry && error.code() == SqlState::QUERY_CANCELED).is_some();
        if retries {
            (self.retries, self.rows, self.row_bytes, self.status) = (self.retries + 1, Vec::new(), 0, None);
        }
        retries
    }

    pub fn into_result(self) -> (InternalQuery, Result<Vec<Row>, Notice>) {
        (self.query, self.error.map_or(Ok(self.rows), Err))
    }
}

/// The SQL that begins a transaction with these modes.
pub fn begin(modes: Begin) -> Cow<'static, str> {
    let isolation = modes.isolation.map(|isolation| match isolation {
        Isolation::ReadUncommitted => " ISOLATION LEVEL READ UNCOMMITTED",
        Isolation::ReadCommitted => " ISOLATION LEVEL READ COMMITTED",
        Isolation::RepeatableRead => " ISOLATION LEVEL REPEATABLE READ",
        Isolation::Serializable => " ISOLATION LEVEL SERIALIZABLE",
    });
    let access = modes.read_only.map(|is_read_only| if is_read_only { " READ ONLY" } else { " READ WRITE" });
    let deferrable =
        modes.deferrable.map(|is_deferrable| if is_deferrable { " DEFERRABLE" } else { " NOT DEFERRABLE" });
    [isolation, access, deferrable].into_iter().flatten().fold("BEGIN".into(), |sql: Cow<'_, str>, mode| sql + mode)
}
