//! Running a request of riprap's own, before a client's first message or after its last.
//!
//! Each has a ReadyForQuery to itself, and is seen to succeed before anything else is sent: in a
//! transaction shared with the client, a rollback would bring back another client's settings.

use super::{Cause, Exit, Relay, Stage};
use crate::postgres::session::client::{Presence, Skipping};
use crate::postgres::session::{Closing, Want};
use crate::postgres::signal::{Fault, Signal};
use crate::postgres::wire::backend::{self, DATA_ROW, READY, Row, Status};
use crate::postgres::wire::frontend::{self, Object};
use crate::postgres::wire::{Frame, Malformed, Notice, SqlState};

/// A client's own short `statement_timeout` can hit an errand, which is then run again.
const MAX_RETRIES: u8 = 4;
const MAX_ROW_BYTES: usize = 16 * 1024 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Errand {
    /// Gives the connection the client's settings.
    Apply,
    ForgetSequences,
    /// Asks the catalog whether a read may run again.
    Vet,
    /// Ends the read-only block that such a read ran in.
    EndGuard,
    /// Puts the server into a failed transaction, as the client is.
    FailBlock,
    /// Gives back the client's startup values to settings that it has reset.
    Restore,
    Audit,
    /// Ends a request that only prepared, or closes statements.
    Sync,
    Rollback,
    Reset,
}

pub(super) struct Running {
    errand: Errand,
    /// Empty for a mere Sync.
    sql: String,
    retries: u8,
    rows: Vec<Row>,
    row_bytes: usize,
    pub error: Option<Notice>,
    /// Set by its ReadyForQuery.
    status: Option<Status>,
}

impl Relay<'_> {
    pub(super) fn start(&mut self, errand: Errand, sql: impl Into<String>) {
        self.run(errand, sql.into(), 0);
    }

    fn run(&mut self, errand: Errand, sql: String, retries: u8) {
        let server = &mut *self.server;
        // After an error the server would discard these too.
        if self.client.skipping == Skipping::No {
            for name in server.prepared.take_stale() {
                frontend::close(&mut server.out, Object::Statement(&name));
            }
        }
        if sql.is_empty() {
            server.out.push(frontend::SYNC);
        } else {
            frontend::query(&mut server.out, sql.as_bytes());
            server.unnamed = None;
            server.visit.portals.close(b"");
        }
        server.progress = self.now;
        server.visit.errand =
            Some(Box::new(Running { errand, sql, retries, rows: Vec::new(), row_bytes: 0, error: None, status: None }));
    }

    /// Acts on the answer to the errand, if it has all come.
    #[inline]
    pub(super) fn finish_errand(&mut self) -> Option<Exit> {
        let errand = &mut self.server.visit.errand;
        let running = errand.take_if(|running| running.status.is_some())?;
        self.finish(*running)
    }

    fn finish(&mut self, running: Running) -> Option<Exit> {
        let status = running.status?;
        self.server.status = status;
        let was_interrupted = |error: &Notice| {
            error.code() == SqlState::QUERY_CANCELED && status == Status::Idle && running.retries < MAX_RETRIES
        };
        match (running.errand, running.error) {
            (Errand::FailBlock, _) if status == Status::Failed => self.server.visit.mismatch = None,
            (Errand::FailBlock, None) => return Some(Exit::Fatal(Signal::session_lost().into())),
            // On a direct connection this would be the failure of the read's own commit.
            (Errand::EndGuard, Some(error)) if status == Status::Idle => {
                let signal = Signal::classify(&error, false);
                if self.client.presence != Presence::Gone {
                    self.client.complain(signal.map_or(error.into(), Fault::from));
                }
            }
            (errand, Some(error)) if was_interrupted(&error) => self.run(errand, running.sql, running.retries + 1),
            (Errand::Vet, error) => self.vetted(error.is_none() && running.rows == [[Some(b"f".to_vec())]]),
            (_, Some(error)) => return Some(self.give_up(&error)),
            (Errand::Apply, None) => self.server.settings = self.client.settings.clone(),
            (Errand::ForgetSequences, None) => self.server.foreign_sequences = false,
            (Errand::Audit, None) => self.adopt(&running.rows),
            (Errand::Reset, None) => self.was_reset(),
            (Errand::EndGuard | Errand::Restore | Errand::Sync | Errand::Rollback, None) => {}
        }
        None
    }

    /// An errand has failed, so the connection's state is not known.
    fn give_up(&mut self, error: &Notice) -> Exit {
        match self.server.visit.stage {
            _ if self.client.presence == Presence::Gone => Exit::Close(Closing::Unfit),
            // What an earlier client did may be to blame, so a new connection gets a try.
            Stage::SettingUp(want) if want.opened_after.is_none() => {
                Exit::Unfit(Want { opened_after: Some(self.now), ..want })
            }
            _ => {
                self.ready();
                Exit::Fatal(Signal::session_lost().because(error).into())
            }
        }
    }
}

impl Running {
    /// Takes in a reply that is not an error or a notice.
    pub fn reply(&mut self, frame: Frame<'_>) -> Result<(), Cause> {
        let malformed = || Malformed("a malformed answer to a statement of riprap's own".into());
        match frame.tag {
            _ if self.status.is_some() => return Err(malformed().into()),
            READY => self.status = Some(Status::parse(frame.body()).ok_or_else(malformed)?),
            DATA_ROW if frame.rest > 0 || self.row_bytes > MAX_ROW_BYTES => {
                let message = "the session's settings are too large for riprap to carry";
                self.error = Some(Notice::error(SqlState::LIMIT_EXCEEDED, message));
            }
            DATA_ROW => {
                self.row_bytes += frame.raw.len();
                let row = backend::row(frame.body()).ok_or_else(malformed)?;
                self.rows.push(row);
            }
            _ => {}
        }
        Ok(())
    }
}
