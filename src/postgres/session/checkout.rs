//! How a session asks the pool for a server connection, and why it closes one.

use std::time::Instant;

use crate::postgres::wire::Notice;

/// The server connection that a client waits for.
#[derive(Clone, Copy, Debug)]
pub struct CheckoutRequest {
    pub since: Instant,
    /// The connection must have been opened after this.
    pub opened_after: Option<Instant>,
    /// The best connection is one that this client was the last to use.
    pub client: u64,
    /// The next best has settings with this fingerprint.
    pub settings: u64,
}

/// What the backend of a connection that is being closed may still be doing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InFlight {
    Nothing,
    /// Statements in a transaction block, and nothing that could commit it.
    Uncommitted,
    /// Statements that may commit, but that write only if a function does.
    Read,
    /// A write that may be committing.
    Commit,
    /// A `CONCURRENTLY` statement, which a cancel would leave half done.
    Unbreakable,
}

/// Why a server connection must not be used again.
#[derive(Debug)]
pub enum CloseReason {
    /// It is idle, in a state that cannot be reset.
    Unusable,
    /// Its client is gone, so its statement is cancelled where that is safe.
    Abandoned,
    /// An operator has ended its client, so its statement is stopped whatever it is.
    Killed,
    /// Its client stalled. A deadline never cancels.
    Stalled,
    /// It has stopped answering.
    Silent,
    /// The server hung up, after this fatal error if it sent one.
    Lost(Option<Notice>),
}
