//! What a session asks its driver to do.

use std::time::Instant;

use super::Backend;
use crate::postgres::signal::Reason;
use crate::postgres::sql::Pins;
use crate::postgres::wire::Notice;

pub enum Action {
    /// Get a server connection, and answer with [`super::Session::granted`].
    Acquire(Want),
    /// Stop waiting for one.
    Withdraw,
    /// The server connection is fit for any other client.
    Release(Box<Backend>),
    Close(Closing),
    /// Send a cancel for the server connection, and answer with [`super::Session::cancel_ended`].
    Cancel,
    /// Close the idle connections to this database.
    Vacate(Box<[u8]>),
    Signalled(Reason),
    /// The reasons for which the client is pinned have changed.
    Pinned(Pins),
}

/// The server connection that a client waits for.
#[derive(Clone, Copy, Debug)]
pub struct Want {
    pub since: Instant,
    /// Only one that was opened after this will do.
    pub opened_after: Option<Instant>,
    /// It is best if this client was the last to use it.
    pub client: u64,
    /// It is good if its settings have this fingerprint.
    pub settings: u64,
}

/// Why a server connection must not be used again.
#[derive(Debug)]
pub enum Closing {
    /// It is quiet, in a state that cannot be put right.
    Unfit,
    /// Its client vanished, so its statement is to be cancelled.
    Abandoned,
    /// Its client stalled. A deadline never cancels.
    Stalled,
    /// It has stopped answering.
    Silent,
    /// The server hung up, with these last words if any.
    Lost(Option<Notice>),
}
