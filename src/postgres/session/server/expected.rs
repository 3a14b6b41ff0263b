//! A reply that a server must still send, and what riprap does when it comes.

use std::sync::Arc;

use super::cache::ServerName;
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
    /// The query that says whether the client can have the right to signal another.
    ConfirmRight,
    /// A message that is made to fail, so that the server acts as it would after this error.
    Refuse(Box<Fault>),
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
            Self::Sync | Self::Query => tag == READY,
        }
    }
}

impl Purpose {
    #[inline]
    pub fn is_clients(&self) -> bool {
        matches!(self, Self::Forward | Self::Change | Self::Use(..) | Self::Learn(_))
    }
}
