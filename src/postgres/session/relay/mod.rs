//! A client together with the server connection that it holds.
//!
//! After [`setup`], requests go up through [`forward`] and replies come down through [`replies`].
//! Wherever the next message's fate depends on an answer that has not come, the message waits. Once
//! nothing is owed, [`parting`] puts the connection in order, and it is released. [`loss`] says what
//! became of the requests when it is lost instead.

mod aliases;
mod backend;
mod deadline;
mod effects;
mod errand;
mod errors;
mod forward;
mod large;
mod loss;
mod parting;
mod pins;
mod replay;
mod replies;
mod setup;
mod visit;

use std::time::Instant;

pub use backend::Backend;

pub(super) use large::LargeSql;
pub(super) use loss::Cause;
pub(super) use replay::Replay;
use visit::{Cancel, Stage};

use super::client::Client;
use super::state::{Ends, Purpose, Request};
use super::{Action, Closing, Want};

use crate::postgres::signal::Fault;
use crate::postgres::wire::frontend::{self, NO_PARAMETERS, NO_TYPES};

pub(super) struct Relay<'a> {
    client: &'a mut Client,
    server: &'a mut Backend,
    now: Instant,
}

/// How a client and its server connection part.
pub(super) enum Exit {
    Release,
    Close(Closing),
    /// The connection would not take the client's settings. Another may.
    Unfit(Want),
    /// The session cannot go on.
    Fatal(Fault),
    Lost(Cause),
}

impl<'a> Relay<'a> {
    pub fn new(client: &'a mut Client, server: &'a mut Backend, now: Instant) -> Self {
        Self { client, server, now }
    }

    /// A cancel hits only the client's own statements, and only while it holds the connection.
    pub fn cancel(&mut self) {
        let visit = &mut self.server.visit;
        if !visit.is_serving() {
            visit.stage = Stage::CalledOff;
        } else if !self.server.owed.is_empty() && !visit.is_cancelling() {
            visit.cancel = Cancel::OnItsWay;
            self.client.act(Action::Cancel);
        }
    }

    pub fn cancel_ended(&mut self, delivered: bool) {
        self.server.visit.cancel = Cancel::Ended;
        self.server.spoiled |= !delivered;
    }

    /// The request that the client's next message belongs to.
    #[inline]
    fn request(&mut self) -> &mut Request {
        if self.server.requests.is_empty() {
            self.server.progress = self.now;
        }
        self.server.requests.open_or_new()
    }

    /// Runs a statement of riprap's own ahead of the client's next message, with no Sync between
    /// them: they share a transaction, and the client's does not run if riprap's fails. Ahead of a
    /// Query that must be a block: Postgres 18 would leave an implicit transaction open after it.
    fn prefix(&mut self, name: &[u8], sql: &str, purpose: Purpose) {
        self.request().exclusive = true;
        frontend::parse(&mut self.server.out, name, sql.as_bytes(), NO_TYPES);
        frontend::bind(&mut self.server.out, name, name, NO_PARAMETERS, 0);
        frontend::execute(&mut self.server.out, name);
        self.server.owed.push(Ends::Executed, purpose);
        if name.is_empty() {
            self.server.unnamed = None;
        } else {
            self.server.prepared.discard(name);
        }
    }

    /// Has the server send what it owes without waiting for a Sync.
    fn flush(&mut self) {
        if self.server.owed.flush() {
            self.server.out.push(frontend::FLUSH);
        }
    }

    /// Holds the client's further messages until nothing is owed.
    fn raise_barrier(&mut self) {
        self.server.owed.raise_barrier();
        self.flush();
    }

    /// Raises the barrier if anything is owed, and says whether it did.
    fn must_drain(&mut self) -> bool {
        self.raise_barrier();
        self.server.owed.has_barrier()
    }
}
