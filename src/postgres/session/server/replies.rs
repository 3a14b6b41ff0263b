//! Matches each of the server's replies to the message that caused it, and passes the client's on.

use super::commits::Committer;
use super::expected::{Expected, Purpose, Sent};
use super::pipeline::Cancel;
use super::reader::ReplyHandler;
use super::splice::Splice;
use super::state::ServerState;
use crate::postgres::continuity::SynchronousCommit;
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
    server: &'a mut ServerState,
}

impl ReplyHandler for ReplyRouter<'_> {
    #[inline]
    fn forwards_rows(&self) -> bool {
        self.server.pipeline.is_clients_turn()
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
            _ => match self.server.pipeline.running_query() {
                Some(query) => query.reply(frame)?,
                None => return self.expected_reply(frame),
            },
        }
        Ok(false)
    }

    #[inline]
    fn forward(&mut self, bytes: &[u8]) {
        self.client.writer.forward(bytes);
        self.server.meter.sent(bytes.len());
        if let Some(request) = self.server.pipeline.oldest_request() {
            request.has_replies = true;
            if request.may_write && bytes.first() == Some(&DATA_ROW) {
                self.keep(bytes, true);
            }
        }
    }

    fn forward_rest(&mut self, bytes: &[u8]) {
        self.client.writer.forward_rest(bytes);
        self.server.meter.sent(bytes.len());
        if let Some(rows) = self.server.recording.rows() {
            rows.keep_rest(bytes, self.client.state.config.max_journal);
        }
    }
}

impl<'a> ReplyRouter<'a> {
    #[inline]
    pub fn new(client: &'a mut Client, server: &'a mut ServerState) -> Self {
        Self { client, server }
    }

    /// Gives the client the ReadyForQuery of a request that ended with `status`.
    #[inline]
    pub fn send_ready(&mut self, request: &Request, status: Status) {
        let inside = !self.client.transaction.is_none();
        self.server.dirty.answered(status == Status::Idle || request.flow.path(inside).commits);
        self.client.transaction.update(status);
        self.client.report(&self.server.reported);
        self.client.writer.ready(self.client.transaction.status());
        let has_next = !self.server.pipeline.requests().is_empty();
        self.server.meter.answered(status, request.begins.is_some(), has_next, self.server.last_activity);
        let (next, recording) = (self.server.pipeline.unanswered_from(), &mut self.server.recording);
        if status == Status::Idle {
            self.server.pipeline.journal_mut().drop_before(next);
            recording.end(self.client);
        } else {
            recording.request_ended(request, next, self.server.pipeline.journal_mut(), self.client);
        }
    }

    /// Readies the writer for the oldest request's replies. A read outside a block needs no record, unless its replies
    /// come while it could still turn into more.
    #[inline]
    pub fn prepare_for_replies(&mut self) {
        let Some(request) = self.server.pipeline.requests().front() else { return };
        let (config, is_lone) =
            (&self.client.state.config, self.client.transaction.is_none() && !request.flow.delimits);
        if (!is_lone || request.may_write || request.holds_replies || !request.is_closed)
            && (config.replay_transactions || config.resolve_commits)
            && self.server.backend.is_some()
        {
            self.server.recording.begin(request, self.client);
            if request.holds_replies {
                self.client.writer.hold(is_lone);
            }
        }
    }

    /// Keeps a write's rows or command tag, in case a replay must give it the same generated values.
    fn keep(&mut self, replies: &[u8], are_rows: bool) {
        let Some(request) = self.server.pipeline.requests().front().filter(|request| request.wrap.is_none()) else {
            return;
        };
        let (position, precedes_more) = match self.server.pipeline.expected().front().map(|expected| &expected.purpose)
        {
            Some(Purpose::Keep(position)) => (*position, are_rows),
            _ if !request.is_extended => (request.start, are_rows || request.statements > 1),
            _ => return,
        };
        if let Some(rows) = self.server.recording.rows() {
            rows.keep(position, replies, precedes_more, self.client.state.config.max_journal);
        }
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
        let expected = self.server.pipeline.expected().front().ok_or_else(unexpected)?;
        let (mut is_clients, sent) = (self.server.pipeline.is_clients_turn(), expected.sent);
        let (is_last, ends_wrap) = (sent.ends_with(tag), matches!(expected.purpose, Purpose::EndWrap));
        match tag {
            READY if !is_last || self.server.pipeline.is_copying() => return Err(unexpected()),
            COMMAND_COMPLETE if matches!(expected.purpose, Purpose::DiscardSequences) => {
                self.server.leftovers.discarded_sequences();
            }
            COMMAND_COMPLETE if matches!(expected.purpose, Purpose::DiscardPlans) => self.server.discarded_plans(),
            COMMAND_COMPLETE if matches!(expected.purpose, Purpose::ConfirmRight) => {
                self.client.process_ids.confirm(body)
            }
            COMMAND_COMPLETE if ends_wrap => self.wrap_ended(body),
            COMMAND_COMPLETE => {
                self.server.pipeline.splice().into_iter().for_each(Splice::statement_completed);
                is_clients = is_clients && self.command_complete(frame);
            }
            DATA_ROW if matches!(expected.purpose, Purpose::Mark(_)) => {
                let Purpose::Mark(question) = &expected.purpose else { return Err(unexpected()) };
                let mark = self.server.marks.answered(question, body).ok_or_else(unexpected)?;
                self.server.backend.iter().for_each(|backend| backend.run.observe(&mark));
                self.server.recording.rows().into_iter().for_each(|rows| rows.marked(mark));
            }
            DATA_ROW if matches!(expected.purpose, Purpose::ShowTimeout) => {
                let value = row(body).and_then(|row| row.into_iter().next()?).ok_or_else(unexpected)?;
                self.server.dirty.timeout_shown(&value, &self.client.state);
            }
            PARAMETER_DESCRIPTION => self.server.statements.parameters_described(body),
            // Had more been sent, there would be no telling which of its Syncs the server ignores.
            COPY_IN if self.server.pipeline.expected().len() > 1 => return Err(unexpected()),
            COPY_IN => self.server.pipeline.set_copying(true),
            _ => {}
        }
        match is_last.then(|| self.server.pipeline.pop_expected()).flatten().map(|expected| expected.purpose) {
            None => return Ok(is_clients),
            Some(Purpose::Forward | Purpose::NoRows | Purpose::Keep(_) | Purpose::EndWrap) => {}
            Some(Purpose::DiscardSequences | Purpose::DiscardPlans | Purpose::ShowTimeout | Purpose::ConfirmRight) => {
                return Ok(false);
            }
            Some(purpose) => self.server.statements.replied(&mut self.server.pipeline, self.client, purpose, body),
        }
        if tag == READY && sent != Sent::Statement {
            let status = Status::parse(body).ok_or_else(unexpected)?;
            let is_wrapped = !ends_wrap && self.server.pipeline.requests().front().is_some_and(|it| it.wrap.is_some());
            if !(is_wrapped && self.committer().continue_wrap(status)) {
                self.finish_request(status);
            }
        }
        Ok(is_clients && tag != READY)
    }

    fn committer(&mut self) -> Committer<'_> {
        Committer::new(self.client, self.server)
    }

    fn wrap_ended(&mut self, tag: &[u8]) {
        let Some(request) = self.server.pipeline.oldest_request().filter(|_| tag == b"COMMIT\0") else { return };
        request.has_committed = true;
        if let Some(tag) = request.wrap.as_mut().and_then(|wrap| wrap.take_last_tag()) {
            self.client.writer.reply(COMMAND_COMPLETE, &[&tag]);
        }
    }

    /// Learns from a command tag what one of the client's statements has done, and says whether the client gets it now.
    #[inline]
    fn command_complete(&mut self, frame: Frame<'_>) -> bool {
        if self.server.pipeline.requests().front().is_some_and(|request| request.may_write) {
            self.keep(frame.raw, false);
        }
        let (Some(request), tag) = (self.server.pipeline.oldest_request(), frame.body()) else { return true };
        let is_due = request.wrap.as_mut().is_none_or(|wrap| wrap.completed(tag));
        request.has_rolled_back = tag == b"ROLLBACK\0";
        match tag {
            b"COMMIT\0" | b"PREPARE TRANSACTION\0" => request.has_committed = true,
            b"ROLLBACK\0" => {
                self.server.dirty.rolled_back();
                self.client.transaction.rolled_back();
            }
            b"DEALLOCATE\0" => {
                // A second attempt would find the statement gone.
                request.is_repeatable = false;
                self.server.statements.deallocated(&mut self.client.state);
            }
            b"DEALLOCATE ALL\0" => self.server.statements.deallocated_all(&mut self.client.state),
            b"DISCARD ALL\0" => {
                self.server.statements.deallocated_all(&mut self.client.state);
                // A random seed survives it, and so may whatever a function in `pin_on` has done.
                if self.server.dirty.discarded_all() {
                    self.server.pipeline.taint();
                }
                self.server.leftovers.discarded_sequences();
                self.client.listening = None;
            }
            _ => {}
        }
        is_due
    }

    /// The client's ReadyForQuery is withheld if internal queries must run before its next request.
    #[inline]
    fn finish_request(&mut self, status: Status) {
        let Some(request) = self.server.pipeline.finish_request(status) else {
            return;
        };
        let is_read_only = request.attempt == Attempt::ReadOnly;
        let status = if is_read_only { Status::Idle } else { status };
        let surveyor = &self.client.state.config.surveyor;
        self.server.survey.ran(request.flow.uses_data(), status == Status::Idle || request.has_committed, surveyor);
        self.note_commit(&request, status);
        let needs_query = match status {
            _ if !self.server.pipeline.requests().is_empty() => false,
            Status::Idle => {
                self.server.statements.portals().clear();
                let is_dirty = self.server.dirty.needs_sync()
                    || self.server.statements.has_copies()
                    || self.server.survey.is_in_doubt();
                let has_more = self.client.listening.is_some() || self.server.lifted_bounds.is_some();
                is_dirty || has_more || is_read_only || self.client.transaction.is_failed()
            }
            Status::InBlock | Status::Failed => false,
        };
        if needs_query {
            self.server.pipeline.withhold(Request { final_status: Some(status), ..request });
        } else {
            self.send_ready(&request, status);
            self.prepare_for_replies();
        }
    }

    /// Tells the server's run of any commit that the client is about to hear of.
    #[inline]
    fn note_commit(&mut self, request: &Request, status: Status) {
        let server = &mut *self.server;
        if server.marks.unfinished() == 0 {
            return server.marks.nothing_written(status);
        }
        let path = request.flow.path(!self.client.transaction.is_none());
        let has_succeeded = status == Status::Idle && !request.has_failed && !request.has_rolled_back;
        let written = if status == Status::Idle {
            server.committed_settings =
                if has_succeeded { server.marks.settings(request).to_vec() } else { Vec::new() };
            server.marks.transaction_ended(request)
        } else {
            server.marks.request_ended(request, server.pipeline.requests().is_empty());
            Some(None)
        };
        if let Some((mark, backend)) = written.zip(server.backend.as_ref())
            && (has_succeeded || request.has_committed || path.commits_part_way)
        {
            if let Some(level) = self.client.state.settings.get(b"synchronous_commit").filter(|_| mark.is_none()) {
                backend.run.uses(SynchronousCommit::parse(level));
            }
            backend.run.acknowledged(mark.as_ref());
        }
    }

    fn notice(&mut self, frame: Frame<'_>) -> Result<bool, Cause> {
        let notice = Notice::parse(frame.body());
        if notice.ends_session() {
            return Err(Cause::Fatal(notice));
        }
        if frame.tag == NOTICE
            && let (true, event) = self.client.process_ids.take_warning(&notice)
        {
            self.client.events.extend(event);
            return Ok(false);
        }
        let is_clients =
            |it: &Expected| it.purpose.is_clients() || matches!(it.purpose, Purpose::Define(_) | Purpose::EndWrap);
        match self.server.pipeline.running_query() {
            Some(query) if frame.tag == ERROR => query.fail(notice),
            Some(_) => {}
            None if frame.tag == NOTICE => return Ok(self.server.pipeline.expected().front().is_none_or(is_clients)),
            None => return self.error(notice, frame.rest == 0),
        }
        Ok(false)
    }

    /// Takes in an error, and says whether it goes to the client as it is. One that is not whole is too large to change.
    fn error(&mut self, error: Notice, is_whole: bool) -> Result<bool, Cause> {
        let Some(expected) = self.server.pipeline.expected().front() else {
            return Err(Malformed(format!("an error that no message caused: {error}")).into());
        };
        // The client's request goes on. It is left to a later `lastval()` to discard the values.
        match (expected.sent, &expected.purpose) {
            (Sent::Query, Purpose::DiscardSequences | Purpose::ConfirmRight) => return Ok(false),
            // This error has aborted nothing, so the client's message is still answered as it would have been.
            (Sent::Query, Purpose::ShowTimeout)
                if error.code() == SqlState::IN_FAILED_TRANSACTION || self.client.transaction.is_none() =>
            {
                self.server.dirty.timeout_not_shown();
                return Ok(false);
            }
            // The Query before it has aborted the transaction, and the client has that error.
            (_, Purpose::Mark(_) | Purpose::PrepareOwn(..))
                if self.server.pipeline.requests().front().is_some_and(|request| request.has_failed) =>
            {
                self.skip();
                return Ok(false);
            }
            // The server has changed since the login, so a new connection must find out what it allows.
            (_, Purpose::Mark(_) | Purpose::PrepareOwn(..))
                if !error.code().is_class(b"25") && !error.code().is_class(b"57") =>
            {
                self.server.statements.forget_own();
                self.server.pipeline.taint();
                return self.fail(error, is_whole);
            }
            _ => {}
        }
        self.fail(error, is_whole)
    }

    /// Has the oldest request fail with `error`.
    fn fail(&mut self, error: Notice, is_whole: bool) -> Result<bool, Cause> {
        let Some(expected) = self.server.pipeline.expected().front() else { return Ok(false) };
        let (is_outside, request) = (self.client.transaction.is_none(), self.server.pipeline.requests().front());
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
        if self.server.leftovers.foreign().temporary && error.says("\"temp_buffers\"") {
            self.server.pipeline.taint();
        }
        let corrected = self.server.pipeline.splice().filter(|_| is_whole).and_then(|splice| splice.correct(&error));
        let replacement = is_whole.then(|| self.translate(&error)).flatten().or(corrected.map(Fault::from));
        if replacement.is_none() {
            self.client.events.push(Event::Failed(error.code()));
        }
        if fails_transaction {
            self.client.transaction.fail(replacement.clone().unwrap_or_else(|| error.into()), true);
        }
        if let Some(request) = self.server.pipeline.oldest_request() {
            (request.has_replies, request.has_failed) = (true, true);
        }
        self.server.dirty.failed();
        self.server.pipeline.set_copying(false);
        self.skip();
        self.client.writer.stop_repeating();
        Ok(replacement.map(|error| self.client.send_error(error)).is_none())
    }

    /// What the client gets in place of `error`, if anything.
    fn translate(&mut self, error: &Notice) -> Option<Fault> {
        let (request, code) = (self.server.pipeline.requests().front()?, error.code());
        let path = request.flow.path(!self.client.transaction.is_none());
        let may_have_committed = request.has_committed || path.commits_part_way;
        match &self.server.pipeline.expected().front()?.purpose {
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
                    self.server.pipeline.taint();
                }
                return Some(error.into());
            }
            _ => {}
        }
        if let Some(denial) = self.client.process_ids.denial(error) {
            return Some(denial.into());
        }
        // A replay cannot give back the values that the lost session had drawn.
        if self.server.recording.losses() > 0 && matches!(error.field(Notice::ROUTINE), b"lastval" | b"currval_oid") {
            return Some(Signal::transaction_lost().because(error).unknown_if(may_have_committed).into());
        }
        if request.attempt == Attempt::ReadOnly && code == SqlState::READ_ONLY_TRANSACTION {
            return Some(Signal::outcome_unknown().because(error).into());
        }
        let signal = Signal::classify(error, self.server.pipeline.cancel() != Cancel::None)?;
        Some(signal.unknown_if(may_have_committed).into())
    }

    /// After an error in an extended message, the server discards all others until a Sync.
    fn skip(&mut self) {
        if self.server.pipeline.expected().front().is_some_and(|expected| expected.sent.ends_with(READY)) {
            return;
        }
        let mut has_failed = true;
        while self.server.pipeline.expected().front().is_some_and(|expected| expected.sent != Sent::Sync)
            && let Some(Expected { sent, purpose }) = self.server.pipeline.pop_expected()
        {
            if matches!(purpose, Purpose::ShowTimeout) {
                self.server.dirty.timeout_not_shown();
                has_failed = false;
                continue;
            }
            self.server.statements.skipped(&mut self.client.state, purpose, std::mem::take(&mut has_failed));
            if sent == Sent::Query {
                // A Query behind a prefix that failed. Nothing was sent after it.
                self.server.pipeline.send(Sent::Sync, Purpose::Forward).push(SYNC);
                self.server.pipeline.drain();
            }
        }
        if let Some(request) =
            self.server.pipeline.open_request().filter(|_| self.server.pipeline.expected().is_empty())
        {
            self.client.reader.skip_rest_of(request);
        }
    }
}
