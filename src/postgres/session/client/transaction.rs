//! The transaction as the client knows it, which a server may not.

use std::mem;

use crate::postgres::signal::Fault;
use crate::postgres::sql::Begin;
use crate::postgres::wire::backend::Status;
use crate::postgres::wire::{Notice, SqlState};

#[derive(Clone, Debug, Default)]
pub struct Transaction {
    state: State,
    /// The modes of the latest `BEGIN`, which `AND CHAIN` carries on.
    modes: Begin,
}

#[derive(Clone, Debug, Default)]
enum State {
    #[default]
    None,
    /// riprap has answered the `BEGIN`, and will send it to a server with the first statement.
    Deferred,
    /// A server has it. It is aborted once that server has failed a statement.
    Open { is_aborted: bool },
    /// It was lost, or never reached a server. The client may not have been sent the error yet.
    Failed { error: Box<Fault>, is_reported: bool },
}

impl Transaction {
    /// What a ReadyForQuery says.
    #[inline]
    pub fn status(&self) -> Status {
        match self.state {
            State::None => Status::Idle,
            State::Deferred | State::Open { is_aborted: false } => Status::InBlock,
            State::Open { is_aborted: true } | State::Failed { .. } => Status::Failed,
        }
    }

    pub fn is_none(&self) -> bool {
        matches!(self.state, State::None)
    }

    pub fn is_deferred(&self) -> bool {
        matches!(self.state, State::Deferred)
    }

    pub fn is_failed(&self) -> bool {
        matches!(self.state, State::Failed { .. })
    }

    pub fn modes(&self) -> Begin {
        self.modes
    }

    pub fn set_modes(&mut self, modes: Begin) {
        self.modes = modes;
    }

    /// Begins a transaction that no server knows of yet.
    pub fn defer(&mut self) {
        self.state = State::Deferred;
    }

    /// Takes the status of a server's ReadyForQuery. Only a rollback or a commit ends a failed transaction.
    #[inline]
    pub fn update(&mut self, status: Status) {
        match status {
            _ if self.is_failed() => {}
            Status::Idle => self.state = State::None,
            _ => self.state = State::Open { is_aborted: status == Status::Failed },
        }
    }

    /// A server has run the client's `ROLLBACK`. Its ReadyForQuery will give the new status.
    pub fn rolled_back(&mut self) {
        if self.is_failed() {
            self.state = State::Open { is_aborted: true };
        }
    }

    pub fn fail(&mut self, error: Fault, is_reported: bool) {
        self.state = State::Failed { error: Box::new(error), is_reported };
    }

    /// Ends the transaction. If it had failed, this gives the error that a `COMMIT` must get:
    /// some drivers ignore earlier errors, and take the command tag `ROLLBACK` for success.
    pub fn end(&mut self) -> Option<Fault> {
        match mem::take(&mut self.state) {
            State::Failed { error, is_reported } => Some(error.of_transaction(is_reported)),
            _ => None,
        }
    }

    /// The error for a statement, if the transaction has failed. Only the first says why.
    pub fn statement_error(&mut self) -> Option<Fault> {
        let State::Failed { error, is_reported } = &mut self.state else {
            return None;
        };
        Some(if mem::replace(is_reported, true) { Self::aborted() } else { (**error).clone() })
    }

    /// The server's error for a statement in an aborted transaction.
    pub fn aborted() -> Fault {
        let message = "current transaction is aborted, commands ignored until end of transaction block";
        Notice::error(SqlState::IN_FAILED_TRANSACTION, message).into()
    }
}
