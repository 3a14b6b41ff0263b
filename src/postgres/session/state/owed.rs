//! The replies that a server still owes, in the order in which it must send them.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{ServerName, Statement};
use crate::postgres::signal::Fault;
use crate::postgres::wire::backend::*;

/// How far a client may pipeline before it has to wait for replies.
const MAX_DEBTS: usize = 16_384;

pub struct Debt {
    pub ends: Ends,
    pub purpose: Purpose,
}

/// The reply that settles a debt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ends {
    Parsed,
    Bound,
    Closed,
    Described,
    Executed,
    /// The ReadyForQuery of a Sync, which the server sends even after an error.
    Synced,
    /// The ReadyForQuery of a Query or a function call, which the server skips after an error.
    Answered,
}

pub enum Purpose {
    // The client's own messages, whose replies it gets.
    Relay,
    /// It makes the oldest pending change to the client's statements.
    Change,
    /// It names this statement by an alias.
    Use(Arc<Statement>, ServerName),
    /// It describes the unnamed statement, whose shape the client then relies on.
    Learn(Arc<Statement>),

    // riprap's own, of which the client sees only an error.
    Own,
    /// A client's Parse under an alias and a Describe of that, with this parser fingerprint.
    Define(u64),
    /// A client's statement parsed again and described, to see that it still has its shape.
    Recheck(Arc<Statement>, Option<ServerName>, u64),
    Evict(Box<[u8]>),
    /// The `BEGIN` that riprap promised.
    Begin,
    ForgetSequences,
    /// A message that is made to fail, so that the server acts as after this error.
    Refuse(Box<Fault>),
}

#[derive(Default)]
pub struct Owed {
    debts: VecDeque<Debt>,
    /// How many of the latest the server need not send until it is asked to flush.
    unflushed: usize,
    /// The client's further messages wait until nothing is owed.
    barrier: bool,
}

impl Ends {
    pub fn is_settled_by(self, tag: u8) -> bool {
        match self {
            Self::Parsed => tag == PARSE_COMPLETE,
            Self::Bound => tag == BIND_COMPLETE,
            Self::Closed => tag == CLOSE_COMPLETE,
            Self::Described => matches!(tag, ROW_DESCRIPTION | NO_DATA),
            Self::Executed => matches!(tag, COMMAND_COMPLETE | EMPTY_QUERY | PORTAL_SUSPENDED),
            Self::Synced | Self::Answered => tag == READY,
        }
    }

    pub fn is_ready(self) -> bool {
        matches!(self, Self::Synced | Self::Answered)
    }
}

impl Purpose {
    pub fn is_clients(&self) -> bool {
        matches!(self, Self::Relay | Self::Change | Self::Use(..) | Self::Learn(_))
    }
}

impl Owed {
    #[inline]
    pub fn push(&mut self, ends: Ends, purpose: Purpose) {
        self.debts.push_back(Debt { ends, purpose });
        self.unflushed = if ends.is_ready() { 0 } else { self.unflushed + 1 };
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Debt> {
        let debt = self.debts.pop_front();
        self.unflushed = self.unflushed.min(self.debts.len());
        self.barrier &= !self.debts.is_empty();
        debt
    }

    pub fn front(&self) -> Option<&Debt> {
        self.debts.front()
    }

    pub fn back_mut(&mut self) -> Option<&mut Debt> {
        self.debts.back_mut()
    }

    pub fn len(&self) -> usize {
        self.debts.len()
    }

    pub fn is_empty(&self) -> bool {
        self.debts.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.debts.len() >= MAX_DEBTS
    }

    pub fn raise_barrier(&mut self) {
        self.barrier = !self.debts.is_empty();
    }

    pub fn has_barrier(&self) -> bool {
        self.barrier
    }

    /// Notes a Flush, and says whether there was anything for it to do.
    pub fn flush(&mut self) -> bool {
        std::mem::take(&mut self.unflushed) > 0
    }

    /// Whether the server has every reason to send something.
    pub fn is_due(&self) -> bool {
        self.debts.len() > self.unflushed
    }

    /// Gives back the memory of a long pipeline.
    pub fn shrink(&mut self) {
        self.debts.shrink_to(64);
    }
}
