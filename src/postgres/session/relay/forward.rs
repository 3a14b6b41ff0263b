//! The client's messages on their way to the server.

use std::time::Duration;

use super::Relay;
use crate::postgres::session::Gate;
use crate::postgres::session::client::{Inflow, Skipping, Step};
use crate::postgres::session::state::{Ends, Purpose};
use crate::postgres::signal::Fault;
use crate::postgres::sql::{Facts, Flow, Kind};
use crate::postgres::wire::backend::Status;
use crate::postgres::wire::frontend::{self, Message, NO_TYPES, Object};
use crate::postgres::wire::{Frame, Malformed};

/// A client whose pipeline never runs dry goes to the back of the queue after this long.
const TURN: Duration = Duration::from_secs(1);

/// Fails in every state but a failed transaction, where it gets the 25P02 that is due.
const REFUSAL: &[u8] = b"SELECT refused_by_riprap";

/// Why a message is not sent as it is.
pub(super) enum Obstacle {
    /// It waits for replies.
    Hold,
    Refuse(Fault),
}

impl<F: Into<Fault>> From<F> for Obstacle {
    fn from(fault: F) -> Self {
        Self::Refuse(fault.into())
    }
}

impl Relay<'_> {
    pub fn forward(&mut self, message: Message<'_>, frame: Frame<'_>) -> Result<Step, Malformed> {
        if self.server.visit.copying {
            return self.copy(message, frame);
        }
        if self.must_wait() {
            return Ok(Step::Hold);
        }
        let sent = match message {
            _ if self.client.gate != Gate::Open && self.may_begin_transaction(message) => {
                Err(self.client.verdict.take().map_or(Obstacle::Hold, |cancelled| Obstacle::Refuse(*cancelled)))
            }
            Message::Terminate if self.must_drain() => return Ok(Step::Hold),
            Message::Terminate => return Ok(Step::Goodbye),
            // The server too ignores COPY messages outside a COPY.
            Message::CopyData | Message::CopyEnd => return Ok(self.client.drop_frame(frame)),
            Message::Flush if self.server.requests.open().is_none() => {
                return Ok(self.client.drop_frame(frame));
            }
            Message::Flush => {
                self.flush();
                Ok(())
            }
            Message::Sync => {
                self.client.skipping = Skipping::No;
                self.send(frame, Ends::Synced, Purpose::Relay);
                Ok(())
            }
            Message::Query { sql } => self.query(sql, frame),
            Message::FunctionCall => self.call(frame),
            Message::Parse { name, sql, types } => self.parse(name, sql, types, frame),
            Message::Bind { portal, statement, parameters } => self.bind(portal, statement, parameters, frame),
            Message::Execute { portal } => {
                let facts = self.server.visit.portals.get(portal).cloned().unwrap_or_else(unknown_statement);
                self.send(frame, Ends::Executed, Purpose::Relay);
                self.runs(&facts);
                Ok(())
            }
            Message::Describe(Object::Statement(name)) => self.describe(name, frame),
            Message::Describe(Object::Portal(_)) => {
                self.send(frame, Ends::Described, Purpose::Relay);
                Ok(())
            }
            Message::Close(Object::Statement(name)) => self.close(name),
            Message::Close(Object::Portal(name)) => {
                self.server.visit.portals.close(name);
                self.send(frame, Ends::Closed, Purpose::Relay);
                Ok(())
            }
        };
        let step = match sent {
            Ok(()) => self.took(frame),
            Err(Obstacle::Hold) => return Ok(Step::Hold),
            Err(Obstacle::Refuse(fault)) => {
                self.refuse(fault, message.stands_alone());
                self.client.drop_frame(frame)
            }
        };
        let request = self.request();
        request.record(frame);
        request.closed = message.stands_alone() || message == Message::Sync;
        request.is_extended |= !message.stands_alone();
        if request.closed && request.exclusive {
            self.raise_barrier();
        }
        Ok(step)
    }

    fn must_wait(&mut self) -> bool {
        let server = &mut *self.server;
        if server.owed.has_barrier()
            || server.visit.is_cancelling()
            || server.visit.owes_ready
            || server.visit.errand.is_some()
        {
            return true;
        }
        if server.owed.is_full() || server.pending.is_full() {
            self.flush();
            return true;
        }
        let between_transactions =
            server.status == Status::Idle && server.requests.back().is_some_and(|last| last.closed);
        !server.visit.is_serving()
            || (between_transactions && self.now > server.visit.began + TURN && !self.is_kept() && self.must_drain())
    }

    /// Whether it does is known only once the requests before it have been answered.
    fn may_begin_transaction(&self, message: Message<'_>) -> bool {
        let server = &*self.server;
        message.asks_for_work()
            && server.requests.open().is_none()
            && (server.status == Status::Idle || !server.requests.is_empty())
    }

    /// Sends a frame unchanged.
    #[inline]
    pub(super) fn send(&mut self, frame: Frame<'_>, ends: Ends, purpose: Purpose) {
        self.server.out.push(frame.raw);
        self.server.owed.push(ends, purpose);
    }

    /// Moves past a frame that has been sent, and lets the rest of a large one follow.
    fn took(&mut self, frame: Frame<'_>) -> Step {
        if frame.rest > 0 && matches!(self.client.inflow, Inflow::Between) {
            self.client.inflow = Inflow::Streaming { left: frame.rest, sql: None };
        }
        Step::Took(frame.raw.len())
    }

    /// Sends a message that fails in place of the client's, so that the server aborts the
    /// transaction and skips what follows, just as if it had raised `fault` itself.
    pub(super) fn refuse(&mut self, fault: Fault, stands_alone: bool) {
        let purpose = Purpose::Refuse(Box::new(fault));
        if stands_alone {
            frontend::query(&mut self.server.out, REFUSAL);
            self.server.owed.push(Ends::Answered, purpose);
            self.server.unnamed = None;
        } else {
            frontend::parse(&mut self.server.out, &self.server.prepared.new_name(), REFUSAL, NO_TYPES);
            self.server.owed.push(Ends::Parsed, purpose);
        }
    }

    fn query(&mut self, sql: &[u8], frame: Frame<'_>) -> Result<(), Obstacle> {
        if self.server.requests.open().is_some_and(|open| open.is_extended) {
            self.await_extended_messages()?;
        }
        if frame.rest > 0 {
            return self.large_query(sql, frame);
        }
        let facts = self.client.scan(sql);
        self.prepare_for(&facts, None)?;
        let purpose = self.drop_unnamed();
        self.send(frame, Ends::Answered, purpose);
        self.runs(&facts);
        Ok(())
    }

    /// Comes before a Query or a function call that shares its request with other messages.
    fn await_extended_messages(&mut self) -> Result<(), Obstacle> {
        // After an error in those the server would skip it, and owe no ReadyForQuery.
        if self.must_drain() {
            return Err(Obstacle::Hold);
        }
        // Postgres 18 leaves their implicit transaction open, and fails the statement after it ends.
        let inside = self.server.status != Status::Idle;
        self.server.spoiled |=
            self.server.requests.open().is_some_and(|open| open.statements > 0 && !open.flow.path(inside).inside);
        Ok(())
    }

    fn call(&mut self, frame: Frame<'_>) -> Result<(), Obstacle> {
        self.await_extended_messages()?;
        self.send(frame, Ends::Answered, Purpose::Relay);
        self.runs(&unknown_statement());
        Ok(())
    }

    fn bind(&mut self, portal: &[u8], name: &[u8], parameters: &[u8], frame: Frame<'_>) -> Result<(), Obstacle> {
        let (statement, alias) = self.locate(name)?;
        let facts = statement.as_ref().map_or_else(unknown_statement, |statement| statement.facts.clone());
        self.server.visit.portals.admit(portal)?;
        self.prepare_for(&facts, Some(parameters))?;
        // Text that was not kept can be neither vetted nor parsed again.
        if statement.as_ref().is_some_and(|statement| statement.sql.is_none()) {
            self.request().journal = None;
        }
        match statement.zip(alias) {
            Some((statement, alias)) => {
                frontend::bind(&mut self.server.out, portal, &alias, parameters, frame.rest);
                self.server.owed.push(Ends::Bound, Purpose::Use(statement, alias));
            }
            None => self.send(frame, Ends::Bound, Purpose::Relay),
        }
        self.request().binds = true;
        self.server.visit.large_unbound &= !name.is_empty();
        self.server.visit.portals.bind(portal, facts);
        Ok(())
    }

    /// While it takes COPY data the server ignores Sync and Flush. They are dropped here, because
    /// it would answer a Sync after all if the COPY failed before reading it.
    fn copy(&mut self, message: Message<'_>, frame: Frame<'_>) -> Result<Step, Malformed> {
        match message {
            Message::CopyData => self.server.out.push(frame.raw),
            Message::CopyEnd => {
                self.server.out.push(frame.raw);
                self.server.out.push(frontend::FLUSH);
                self.server.visit.copying = false;
            }
            Message::Sync | Message::Flush => {}
            Message::Terminate => return Ok(Step::Goodbye),
            _ => {
                return Err(Malformed(format!("unexpected message type 0x{:02X} during COPY from stdin", frame.tag)));
            }
        }
        Ok(self.took(frame))
    }
}

/// The facts of SQL that riprap has not seen, such as a cursor's or a function's.
fn unknown_statement() -> Facts {
    Facts { first: Kind::Other, statements: 1, flow: Flow::of(Kind::Other), ..Facts::default() }
}
