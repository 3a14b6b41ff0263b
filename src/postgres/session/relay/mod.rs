//! A client together with the server connection that it holds.
//!
//! Requests go up through [`forward`] and replies come down through [`replies`]. Wherever the next
//! message's fate depends on an answer that has not come, the message waits. Once nothing is owed,
//! [`errands`] put the connection in order, and it is released. [`loss`] says what became of the
//! requests when it is lost instead.

mod aliases;
mod backend;
mod deadline;
mod effects;
mod errands;
mod errors;
mod forward;
mod large;
mod loss;
mod replay;
mod replies;

use std::time::Instant;

pub use backend::Backend;
use backend::Stage;
pub(super) use large::LargeSql;
pub(super) use loss::Cause;
pub(super) use replay::Replay;

use super::client::Client;
use super::state::{Ends, Purpose, Request};
use super::{Action, Closing, Want};
use crate::net::Buffer;
use crate::postgres::signal::Fault;
use crate::postgres::wire::frontend::{self, NO_PARAMETERS, NO_TYPES};

/// How many requests of a pipeline keep their messages, to be sent again after a loss.
const MAX_JOURNALS: usize = 4;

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
        Self {
            client,
            server,
            now,
        }
    }

    pub fn attach(&mut self, want: Want) {
        let visitor = self
            .server
            .visitor
            .replace((self.client.id, self.client.visits + 1));
        // After a visit elsewhere, even this client's own values here are out of date.
        self.server.foreign_sequences |=
            visitor.is_some_and(|visitor| visitor != (self.client.id, self.client.visits));
        self.client.visits += 1;
        self.server.stage = Stage::SettingUp {
            want,
            cancelled: false,
        };
        (self.server.attached, self.server.progress) = (self.now, self.now);
    }

    /// A cancel hits only the client's own statements, and only while it holds the connection.
    pub fn cancel(&mut self) {
        let server = &mut *self.server;
        if let Stage::SettingUp { cancelled, .. } = &mut server.stage {
            *cancelled = true;
        } else if !server.owed.is_empty() && !server.cancelling {
            (server.cancelling, server.cancelled) = (true, true);
            self.client.act(Action::Cancel);
        }
    }

    pub fn cancel_ended(&mut self, delivered: bool) {
        self.server.cancelling = false;
        self.server.spoiled |= !delivered;
    }

    /// The request that the client's next message belongs to.
    #[inline]
    fn request(&mut self) -> &mut Request {
        let server = &mut *self.server;
        if server.requests.back().is_none_or(|request| request.closed) {
            if server.requests.is_empty() {
                server.progress = self.now;
            }
            server.request_count += 1;
            let journal = (server.requests.len() < MAX_JOURNALS).then(Buffer::default);
            server.requests.push_back(Request {
                number: server.request_count,
                journal,
                ..Request::default()
            });
        }
        let last = server.requests.len() - 1;
        &mut server.requests[last]
    }

    /// Runs a statement of riprap's own ahead of the client's next message, with no Sync between
    /// them: they share a transaction, and the client's does not run if riprap's fails.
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
