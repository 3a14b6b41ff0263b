//! A reply that a server must still send, and what riprap does when it comes.

use std::sync::Arc;

use super::cache::ServerName;
use super::marks::Question;
use crate::postgres::session::state::Statement;
use crate::postgres::signal::Fault;
use crate::postgres::wire::backend::*;

pub struct Expected {
    pub sent: Sent,
    pub purpose: Purpose,
}

/// The message that the reply is to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    Parse,
    Bind,
    Close,
    Describe,
    Execute,
    /// The server answers it even after an error.
    Sync,
    /// Also a function call. The server skips it after an error in an extended message.
    Query,
    /// A Query that more of its request follows, so that its ReadyForQuery ends nothing.
    Statement,
}

pub enum Purpose {
    // The client's own messages, whose replies it gets.
    Forward,
    /// It makes the oldest pending change to the client's statements.
    Change,
    /// It names this statement by an alias.
    Use(Arc<Statement>, ServerName),
    /// It describes the unnamed statement, whose shape the client then relies on.
    Learn(Arc<Statement>),
    /// It describes the portal of a `COMMIT`.
    NoRows,
    /// It runs a write that was bound at this position in the journal, and whose rows a replay may need.
    Keep(u64),

    // riprap's own messages, of which the client sees only an error.
    Internal,
    /// A client's Parse under an alias, and a Describe of that, with the key under which the copy is shared.
    Define(u64),
    /// A client's statement, parsed again and described to see that it still has its shape.
    Reparse(Arc<Statement>, Option<ServerName>, u64),
    Evict(Box<[u8]>),
    /// The `BEGIN` that riprap deferred.
    Begin,
    DiscardSequences,
    DiscardPlans,
    /// The query that says whether the client can have the right to signal another.
    ConfirmRight,
    ShowTimeout,
    /// The Parse of this SQL under this name.
    PrepareOwn(Box<str>, ServerName),
    Mark(Box<Question>),
    /// The `COMMIT` or `ROLLBACK` after a wrapped Query.
    EndWrap,
    /// A message that is made to fail, so that the server acts as it would after this error.
    Refuse(Box<Fault>),
}

impl Expected {
    /// Whether its ReadyForQuery is the last of its request.
    pub fn ends_request(&self) -> bool {
        self.sent == Sent::Sync
            || (self.sent == Sent::Query && (self.purpose.is_clients() || matches!(self.purpose, Purpose::EndWrap)))
    }

    /// Whether its replies are known without a server, given that it succeeds.
    pub fn is_foregone(&self) -> bool {
        match self.purpose {
            Purpose::Mark(_) | Purpose::ShowTimeout | Purpose::Refuse(_) => false,
            Purpose::NoRows => true,
            _ => matches!(self.sent, Sent::Parse | Sent::Bind | Sent::Close),
        }
    }
}

impl Sent {
    /// Whether `tag` is the last reply to it.
    #[inline]
    pub fn ends_with(self, tag: u8) -> bool {
        match self {
            Self::Parse => tag == PARSE_COMPLETE,
            Self::Bind => tag == BIND_COMPLETE,
            Self::Close => tag == CLOSE_COMPLETE,
            Self::Describe => matches!(tag, ROW_DESCRIPTION | NO_DATA),
            Self::Execute => matches!(tag, COMMAND_COMPLETE | EMPTY_QUERY | PORTAL_SUSPENDED),
            Self::Sync | Self::Query | Self::Statement => tag == READY,
        }
    }
}

impl Purpose {
    #[inline]
    pub fn is_clients(&self) -> bool {
        matches!(self, Self::Forward | Self::Change | Self::Use(..) | Self::Learn(_) | Self::NoRows | Self::Keep(_))
    }
}
