//! Matches each of the server's replies to the message that caused it, and passes the client's on.

use super::dirty::DirtyState;
use super::expected::{Expected, Purpose, Sent};
use super::pipeline::{Cancel, Pipeline};
use super::reader::ReplyHandler;
use super::splice::Splice;
use super::state::ServerState;
use super::statements::ServerStatements;
use crate::postgres::notifications::Notification;
use crate::postgres::session::client::{Client, Event};
use crate::postgres::session::loss::Cause;
use crate::postgres::session::request::{Attempt, Request};
use crate::postgres::signal::{Fault, Signal};
use crate::postgres::sql::Begin;
use crate::postgres::wire::backend::*;
use crate::postgres::wire::frontend::SYNC;
use crate::postgres::wire::{Frame, Malformed, Notice, SqlState, text};

pub struct ReplyRouter<'a> {
    client: &'a mut Client,
    pipeline: &'a mut Pipeline,
    statements: &'a mut ServerStatements,
    dirty: &'a mut DirtyState,
    server: &'a mut ServerState,
}

impl ReplyHandler for ReplyRouter<'_> {
    #[inline]
    fn forwards_rows(&self) -> bool {
        self.pipeline.is_clients_turn()
    }

    #[inline]
    fn reply(&mut self, frame: Frame<'_>) -> Result<bool, Cause> {
        match frame.tag {
            // The client hears of it before its next ReadyForQuery, if the value still stands then.
            PARAMETER_STATUS => self.server.reported.note(frame.body()),
            NOTIFICATION if self.is_shared(frame.body()) => {}
            NOTIFICATION => match frame.body().strip_prefix(&self.server.pid.to_be_bytes()) {
                Some(rest) if frame.rest == 0 => {
                    self.client.writer.reply(NOTIFICATION, &[&self.client.state.login.pid.to_be_bytes(), rest]);
                }
                _ => return Ok(true),
            },
            ERROR | NOTICE => return self.notice(frame),
            _ => match self.pipeline.running_query() {
                Some(query) => query.reply(frame)?,
                None => return self.expected_reply(frame),
            },
        }
        Ok(false)
    }

    #[inline]
    fn forward(&mut self, bytes: &[u8]) {
        self.client.writer.forward(bytes);
        if let Some(request) = self.pipeline.oldest_request() {
            request.has_replies = true;
        }
    }
}

impl<'a> ReplyRouter<'a> {
    #[inline]
    pub fn new(
        client: &'a mut Client,
        pipeline: &'a mut Pipeline,
        statements: &'a mut ServerStatements,
        dirty: &'a mut DirtyState,
        server: &'a mut ServerState,
    ) -> Self {
        Self { client, pipeline, statements, dirty, server }
    }

    /// Gives the client the ReadyForQuery of a request that ended with `status`.
    #[inline]
    pub fn send_ready(&mut self, request: &Request, status: Status) {
        let inside = !self.client.transaction.is_none();
        self.dirty.answered(status == Status::Idle || request.flow.path(inside).commits);
        self.client.transaction.update(status);
        self.client.report(&self.server.reported);
        self.client.writer.ready(self.client.transaction.status());
    }

    /// Whether the client gets this notification through the pool's listening connection.
    fn is_shared(&self, body: &[u8]) -> bool {
        let listening = self.client.listening.as_ref();
        listening.zip(Notification::parse(body)).is_some_and(|(listening, it)| listening.hides(&it.channel))
    }

    #[inline]
    fn expected_reply(&mut self, frame: Frame<'_>) -> Result<bool, Cause> {
        let (tag, body) = (frame.tag, frame.body());
        let unexpected =
            || Cause::from(Malformed(format!("unexpected message \"{}\"", char::from(tag).escape_debug())));
        let expected = self.pipeline.expected().front().ok_or_else(unexpected)?;
        let (is_clients, is_last) = (self.pipeline.is_clients_turn(), expected.sent.ends_with(tag));
        match tag {
            READY if !is_last || self.pipeline.is_copying() => return Err(unexpected()),
            COMMAND_COMPLETE if matches!(expected.purpose, Purpose::DiscardSequences) => {
                self.server.residue.discarded_sequences();
            }
            COMMAND_COMPLETE => {
                self.pipeline.splice().into_iter().for_each(Splice::statement_completed);
                if is_clients {
                    self.command_complete(body);
                }
            }
            PARAMETER_DESCRIPTION => self.statements.parameters_described(body),
            // Had more been sent, there would be no telling which of its Syncs the server ignores.
            COPY_IN if self.pipeline.expected().len() > 1 => return Err(unexpected()),
            COPY_IN => self.pipeline.set_copying(true),
            _ => {}
        }
        match is_last.then(|| self.pipeline.pop_expected()).flatten().map(|expected| expected.purpose) {
            None => return Ok(is_clients),
            Some(Purpose::Forward) => {}
            Some(Purpose::DiscardSequences) => return Ok(false),
            Some(purpose) => self.statements.replied(self.pipeline, self.client, purpose, body),
        }
        if tag == READY {
            self.finish_request(Status::parse(body).ok_or_else(unexpected)?);
        }
        Ok(is_clients && tag != READY)
    }

    /// Learns from a command tag what one of the client's statements has done.
    #[inline]
    fn command_complete(&mut self, tag: &[u8]) {
        let Some(request) = self.pipeline.oldest_request() else { return };
        request.has_rolled_back = tag == b"ROLLBACK\0";
        match tag {
            b"COMMIT\0" | b"PREPARE TRANSACTION\0" => request.has_committed = true,
            b"ROLLBACK\0" => {
                self.dirty.rolled_back();
                self.client.transaction.rolled_back();
            }
            b"DEALLOCATE\0" => {
                // A second attempt would find the statement gone.
                request.journal = None;
                self.statements.deallocated(&mut self.client.state);
            }
            b"DEALLOCATE ALL\0" => self.statements.deallocated_all(&mut self.client.state),
            b"DISCARD ALL\0" => {
                self.statements.deallocated_all(&mut self.client.state);
                // A random seed survives it, and so may whatever a function in `pin_on` has done.
                if self.dirty.discarded_all() {
                    self.pipeline.taint();
                }
                self.server.residue.discarded_sequences();
                self.client.listening = None;
            }
            _ => {}
        }
    }

    /// The client's ReadyForQuery is withheld if internal queries must run before its next request.
    #[inline]
    fn finish_request(&mut self, status: Status) {
        let Some(request) = self.pipeline.finish_request(status) else {
            return;
        };
        let is_read_only = request.attempt == Attempt::ReadOnly;
        let status = if is_read_only { Status::Idle } else { status };
        let surveyor = &self.client.state.config.surveyor;
        self.server.survey.ran(request.flow.uses_data(), status == Status::Idle || request.has_committed, surveyor);
        let needs_query = match status {
            _ if !self.pipeline.requests().is_empty() => false,
            Status::Idle => {
                self.statements.portals().clear();
                let is_dirty =
                    self.dirty.needs_sync() || self.statements.has_copies() || self.server.survey.is_in_doubt();
                let has_more = self.client.listening.is_some() || self.server.lifted_bounds.is_some();
                is_dirty || has_more || is_read_only || self.client.transaction.is_failed()
            }
            Status::InBlock | Status::Failed => false,
        };
        if needs_query {
            self.pipeline.withhold(Request { final_status: Some(status), ..request });
        } else {
            self.send_ready(&request, status);
        }
    }

    fn notice(&mut self, frame: Frame<'_>) -> Result<bool, Cause> {
        let notice = Notice::parse(frame.body());
        if notice.ends_session() {
            return Err(Cause::Fatal(notice));
        }
        let is_clients = |it: &Expected| it.purpose.is_clients() || matches!(it.purpose, Purpose::Define(_));
        match self.pipeline.running_query() {
            Some(query) if frame.tag == ERROR => query.fail(notice),
            Some(_) => {}
            None if frame.tag == NOTICE => return Ok(self.pipeline.expected().front().is_none_or(is_clients)),
            None => return self.error(notice, frame.rest == 0),
        }
        Ok(false)
    }

    /// Takes in an error, and says whether it goes to the client as it is. One that is not whole is too large to change.
    fn error(&mut self, error: Notice, is_whole: bool) -> Result<bool, Cause> {
        let Some(expected) = self.pipeline.expected().front() else {
            return Err(Malformed(format!("an error that no message caused: {error}")).into());
        };
        // The client's request goes on. It is left to a later `lastval()` to discard the values.
        if expected.sent == Sent::Query && matches!(expected.purpose, Purpose::DiscardSequences) {
            return Ok(false);
        }
        let (is_outside, request) = (self.client.transaction.is_none(), self.pipeline.requests().front());
        // The error that kept a transaction from beginning is repeated at its `COMMIT`.
        let fails_transaction = match &expected.purpose {
            Purpose::Refuse(_) if error.code() != SqlState::IN_FAILED_TRANSACTION => {
                // A `BEGIN` behind a refused extended message is skipped, and its client knows that.
                is_outside && expected.sent == Sent::Query && request.is_some_and(|it| it.flow.path(false).inside)
            }
            purpose => matches!(purpose, Purpose::Begin),
        };
        // The server is put into a failed transaction by a `BEGIN` that cannot fail.
        if fails_transaction {
            self.client.transaction.set_modes(Begin::default());
        }
        // The buffers of another client's temporary tables are in the way, so a retry gets another connection.
        if self.server.residue.foreign().temporary && error.says("\"temp_buffers\"") {
            self.pipeline.taint();
        }
        let corrected = self.pipeline.splice().filter(|_| is_whole).and_then(|splice| splice.correct(&error));
        let replacement = is_whole.then(|| self.translate(&error)).flatten().or(corrected.map(Fault::from));
        if replacement.is_none() {
            self.client.events.push_back(Event::Failed(error.code()));
        }
        if fails_transaction {
            self.client.transaction.fail(replacement.clone().unwrap_or_else(|| error.into()), true);
        }
        if let Some(request) = self.pipeline.oldest_request() {
            (request.has_replies, request.has_failed) = (true, true);
        }
        self.dirty.failed();
        self.pipeline.set_copying(false);
        self.skip();
        self.client.writer.stop_repeating();
        Ok(replacement.map(|error| self.client.send_error(error)).is_none())
    }

    /// What the client gets in place of `error`, if anything.
    fn translate(&mut self, error: &Notice) -> Option<Fault> {
        let (request, code) = (self.pipeline.requests().front()?, error.code());
        let path = request.flow.path(!self.client.transaction.is_none());
        let may_have_committed = request.has_committed || path.commits_part_way;
        match &self.pipeline.expected().front()?.purpose {
            Purpose::Refuse(refusal) if code != SqlState::IN_FAILED_TRANSACTION => {
                return Some(match (**refusal).clone() {
                    Fault::Transient(signal) => signal.unknown_if(may_have_committed).into(),
                    plain => plain,
                });
            }
            Purpose::Use(statement, alias) if error.says(&text(alias)) => {
                let error = error.clone().replacing(alias, &statement.name);
                // Something that riprap could not see has deallocated it, and perhaps others.
                if code == SqlState::INVALID_STATEMENT_NAME {
                    self.pipeline.taint();
                }
                return Some(error.into());
            }
            _ => {}
        }
        if request.attempt == Attempt::ReadOnly && code == SqlState::READ_ONLY_TRANSACTION {
            return Some(Signal::outcome_unknown().because(error).into());
        }
        let signal = Signal::classify(error, self.pipeline.cancel() != Cancel::None)?;
        Some(signal.unknown_if(may_have_committed).into())
    }

    /// After an error in an extended message, the server discards all others until a Sync.
    fn skip(&mut self) {
        if self.pipeline.expected().front().is_some_and(|expected| expected.sent.ends_with(READY)) {
            return;
        }
        let mut has_failed = true;
        while self.pipeline.expected().front().is_some_and(|expected| expected.sent != Sent::Sync)
            && let Some(Expected { sent, purpose }) = self.pipeline.pop_expected()
        {
            self.statements.skipped(&mut self.client.state, purpose, std::mem::take(&mut has_failed));
            if sent == Sent::Query {
                // A Query behind a prefix that failed. Nothing was sent after it.
                self.pipeline.send(Sent::Sync, Purpose::Forward).push(SYNC);
                self.pipeline.drain();
            }
        }
        if let Some(request) = self.pipeline.open_request().filter(|_| self.pipeline.expected().is_empty()) {
            self.client.reader.skip_rest_of(request);
        }
    }
}
