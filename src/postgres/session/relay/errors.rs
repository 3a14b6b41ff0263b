//! An error from the server: what the client is told, and what the server then skips.

use super::visit::{Cancel, Mismatch};
use super::{Cause, Relay};
use crate::postgres::session::state::{Attempt, Debt, Ends, Purpose};
use crate::postgres::signal::{Fault, Scope, Signal};
use crate::postgres::wire::backend::Status;
use crate::postgres::wire::frontend::SYNC;
use crate::postgres::wire::{Malformed, Notice, SqlState};

impl Relay<'_> {
    /// Takes in an error, and says whether it goes to the client as it is. One that is not
    /// `whole` is too large to change.
    pub(super) fn failed(&mut self, error: Notice, whole: bool) -> Result<bool, Cause> {
        if self.server.owed.is_empty() {
            return Err(Malformed(format!("an error that no message caused: {error}")).into());
        }
        let replacement = if whole { self.translate(error) } else { None };
        if let Some(request) = self.server.requests.oldest() {
            (request.answered, request.failed) = (true, true);
        }
        self.server.visit.suspicion.failed();
        self.server.visit.copying = false;
        self.skip();
        Ok(replacement.map(|fault| self.client.complain(fault)).is_none())
    }

    fn translate(&mut self, error: Notice) -> Option<Fault> {
        let server = &mut *self.server;
        let (request, code) = (server.requests.front()?, error.code());
        let inside = server.status != Status::Idle;
        let scoped = |mut signal: Signal, may_have_committed: bool| {
            if may_have_committed {
                signal.scope = Scope::Unknown;
            }
            Fault::from(signal)
        };
        match &server.owed.front()?.purpose {
            Purpose::Refuse(fault) if code != SqlState::IN_FAILED_TRANSACTION => {
                return Some(match (**fault).clone() {
                    Fault::Transient(signal) => scoped(signal, request.has_committed),
                    plain => plain,
                });
            }
            Purpose::Use(statement, alias) if error.says(&String::from_utf8_lossy(alias)) => {
                // Something that riprap could not see has deallocated it, and perhaps others.
                server.spoiled |= code == SqlState::INVALID_STATEMENT_NAME;
                return Some(error.replacing(alias, &statement.name).into());
            }
            _ => {}
        }
        if request.attempt == Attempt::Guarded && code == SqlState::READ_ONLY_TRANSACTION {
            return Some(Signal::outcome_unknown().because(error).into());
        }
        let signal = Signal::classify(&error, server.visit.cancel != Cancel::Unasked)?;
        Some(scoped(signal, request.has_committed || request.flow.path(inside).commits_part_way))
    }

    /// After an error in an extended message, the server discards all others until a Sync.
    fn skip(&mut self) {
        if self.server.owed.front().is_some_and(|debt| debt.ends.is_ready()) {
            return;
        }
        self.server.unnamed = None;
        let mut is_culprit = true;
        while self.server.owed.front().is_some_and(|debt| debt.ends != Ends::Synced) {
            let Some(debt) = self.server.owed.pop() else {
                break;
            };
            let ends = debt.ends;
            self.write_off(debt, std::mem::take(&mut is_culprit));
            if ends == Ends::Answered {
                // A Query behind a prefix that failed. Nothing was sent after it.
                self.server.out.push(SYNC);
                self.server.owed.push(Ends::Synced, Purpose::Relay);
                self.raise_barrier();
            }
        }
        if let Some(request) = self.server.requests.open().filter(|_| self.server.owed.is_empty()) {
            self.client.skip_rest(request);
        }
    }

    fn write_off(&mut self, debt: Debt, is_culprit: bool) {
        let server = &mut *self.server;
        match debt.purpose {
            Purpose::Change | Purpose::Define(_) => {
                let Some(change) = server.pending.pop().filter(|_| is_culprit) else {
                    return;
                };
                match change.alias {
                    // Its Parse may have succeeded, and only the Describe failed.
                    Some(alias) => server.prepared.discard(&alias),
                    None if change.name.is_empty() => self.client.statements.set(b"", None),
                    None => {}
                }
            }
            Purpose::Recheck(_, Some(alias), _) => server.prepared.discard(&alias),
            Purpose::Evict(name) => server.prepared.discard(&name),
            Purpose::Begin => server.visit.mismatch = Some(Mismatch::BlockMissing),
            _ => {}
        }
    }
}
