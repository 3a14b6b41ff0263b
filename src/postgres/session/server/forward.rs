//! Sends one of the client's messages to the server, with whatever must go ahead of it.
//!
//! A message that depends on an earlier result, such as `DEALLOCATE`, is held until that result arrives.

use std::sync::Arc;
use std::time::Instant;

use super::additions;
use super::commits::{Committer, Guard};
use super::expected::{Purpose, Sent};
use super::own_timeout;
use super::portals::Portal;
use super::prerequisites::{self, Prerequisites, Sql};
use super::signals::{self, SignalCalls};
use super::splice::Spliced;
use super::state::ServerState;
use super::statements::{Located, check_meaning};
use crate::postgres::session::client::{Client, LargeSql, Obstacle, RunState, Step, Transaction};
use crate::postgres::session::request::TimeLimit;
use crate::postgres::session::state::{ParseContext, Statement, unreadable, user_types};
use crate::postgres::signal::Fault;
use crate::postgres::sql::{Begin, Facts, Flow, Kind, Verb};
use crate::postgres::wire::backend::CLOSE_COMPLETE;
use crate::postgres::wire::frontend::{self, Message, NO_TYPES, Object};
use crate::postgres::wire::{Frame, Malformed};

const TOO_LARGE: &str = "SQL of more than 1 MiB";

pub struct Forwarder<'a> {
    client: &'a mut Client,
    server: &'a mut ServerState,
    now: Instant,
}

/// How a statement gets riprap's [`additions`].
enum Additions {
    None,
    Spliced(Spliced),
    AfterExecute(Arc<[String]>),
}

impl<'a> Forwarder<'a> {
    #[inline]
    pub fn new(client: &'a mut Client, server: &'a mut ServerState, now: Instant) -> Self {
        Self { client, server, now }
    }

    /// The `following` bytes are those that the client has sent behind the message.
    pub fn forward(&mut self, message: Message<'_>, frame: Frame<'_>, following: &[u8]) -> Step {
        let sent = match message {
            _ if self.client.run_state != RunState::Running && self.may_begin_transaction(message) => {
                Err(self.client.reader.rejection().cloned().map_or(Obstacle::Wait, Obstacle::Refuse))
            }
            Message::Terminate if self.server.pipeline.drain() => return Step::Hold,
            Message::Terminate => return Step::Terminate,
            // The server too ignores COPY messages outside a COPY.
            Message::CopyData | Message::CopyEnd => return self.client.reader.discard(frame),
            Message::Flush if self.server.pipeline.open_request().is_none() => {
                return self.client.reader.discard(frame);
            }
            Message::Flush => {
                self.server.pipeline.flush();
                Ok(())
            }
            Message::Sync => self.sync(frame, following),
            Message::Query { sql } => self.query(sql, frame, following),
            Message::FunctionCall => self.function_call(frame),
            Message::Parse { name, sql, types } => self.parse(name, sql, types, frame),
            Message::Bind { portal, statement, parameters } => {
                self.bind(portal, statement, parameters, frame, following)
            }
            Message::Execute { portal } => self.execute(portal, frame, following),
            Message::Describe(Object::Statement(name)) => self.describe(name, frame),
            Message::Describe(Object::Portal(name)) => {
                let commits =
                    self.server.statements.portals().get(name).is_some_and(|portal| portal.facts.is_lone_commit());
                self.send(frame, Sent::Describe, if commits { Purpose::NoRows } else { Purpose::Forward })
            }
            Message::Close(Object::Statement(name)) if self.closes_locally(name, following) => {
                return self.close_locally(name, frame);
            }
            Message::Close(Object::Statement(name)) => {
                self.server.statements.close(&mut self.server.pipeline, name);
                self.server.dirty.may_have_changed();
                Ok(())
            }
            Message::Close(Object::Portal(name)) => {
                self.server.statements.portals().close(name);
                self.send(frame, Sent::Close, Purpose::Forward)
            }
        };
        let step = match sent {
            Ok(()) if frame.rest > 0 => self.start_stream(message, frame),
            Ok(()) => self.client.reader.sent(frame),
            Err(Obstacle::Wait) => return Step::Hold,
            Err(Obstacle::Refuse(error)) => {
                self.server.pipeline.refuse(error, message.stands_alone());
                self.server.statements.forget_unnamed();
                if let Message::Query { sql } = message {
                    let (facts, _) = self.client.scan(sql);
                    self.note_refused(&facts);
                }
                if matches!(message, Message::Query { .. } | Message::Parse { name: [], .. }) {
                    self.client.state.statements.set(b"", None);
                }
                self.client.reader.discard(frame)
            }
        };
        let request = self.server.pipeline.request();
        request.add_message(message, frame);
        request.writes = self.server.marks.sent();
        if request.is_closed && request.is_exclusive {
            // The client must not hear of a change that is lost before the state sync.
            request.holds_replies |= request.flow.reads && self.server.dirty.needs_sync();
            self.server.pipeline.drain();
        }
        self.server.pipeline.journal_mut().push(frame.raw, &self.client.state);
        step
    }

    /// While it takes COPY data the server ignores Sync and Flush. They are dropped here, because
    /// it would answer a Sync after all if the COPY failed before reading it.
    pub fn forward_copy(&mut self, message: Message<'_>, frame: Frame<'_>) -> Result<Step, Malformed> {
        match message {
            Message::CopyData => self.server.pipeline.output().push(frame.raw),
            Message::CopyEnd => {
                self.server.pipeline.output().push(frame.raw);
                self.server.pipeline.output().push(frontend::FLUSH);
                self.server.pipeline.set_copying(false);
            }
            // The journal has no end for a COPY that failed. If the server has no such error this time, it gets another.
            _ if self.client.lost.is_some() => {
                self.server.pipeline.output().push(frontend::COPY_FAIL);
                self.server.pipeline.output().push(frontend::FLUSH);
                self.server.pipeline.set_copying(false);
                return Ok(Step::Hold);
            }
            Message::Sync | Message::Flush => {}
            Message::Terminate => return Ok(Step::Terminate),
            _ => return Err(Malformed(format!("unexpected message type 0x{:02X} during COPY from stdin", frame.tag))),
        }
        if matches!(message, Message::CopyData | Message::CopyEnd) {
            self.server.pipeline.journal_mut().push(frame.raw, &self.client.state);
        }
        Ok(self.client.reader.sent(frame))
    }

    /// Sends a further part of a large message. The last part comes with its `sql`, if it has any.
    pub fn forward_part(&mut self, part: &[u8], sql: Option<Box<LargeSql>>) {
        self.server.pipeline.journal_mut().push(part, &self.client.state);
        match sql.map(|sql| sql.finish()) {
            None => self.server.pipeline.output().push(part),
            Some((Some(name), facts)) => {
                self.server.pipeline.output().push(part);
                let statement = Statement::new(&name, None, &[], (facts, self.client.state.reported.dialect()), true);
                self.server.statements.parsed_verbatim(&mut self.server.pipeline, Arc::new(statement));
            }
            Some((None, facts)) => {
                self.server.pipeline.reopen_request();
                let is_false_commit = self.client.transaction.is_failed() && is_commit(&facts);
                let refusal = is_false_commit.then(Transaction::aborted);
                let refusal =
                    refusal.or_else(|| additions::check_without(self.client, &facts, TOO_LARGE).err().map(Fault::from));
                if let Some(error) =
                    refusal.or_else(|| self.prerequisites().meet_at_once(&facts).err().map(Fault::from))
                {
                    // It can still be kept from running: the server refuses a Query that does not end in a NUL.
                    self.server.pipeline.output().push(&vec![b' '; part.len()]);
                    self.server.pipeline.replace_error(error);
                    self.note_refused(&facts);
                } else {
                    self.server.pipeline.output().push(part);
                    self.note_statements(&facts);
                    self.server.pipeline.request().timeout =
                        self.server.dirty.overrides().query_timeout.then_some(TimeLimit::NONE);
                }
                let request = self.server.pipeline.request();
                (request.is_closed, request.writes) = (true, self.server.marks.sent());
                self.server.pipeline.drain();
            }
        }
    }

    /// Whether it does is known only once the requests before it have been answered.
    fn may_begin_transaction(&self, message: Message<'_>) -> bool {
        message.asks_for_work()
            && self.server.pipeline.open_request().is_none()
            && (self.client.transaction.is_none() || !self.server.pipeline.requests().is_empty())
    }

    /// Sends a frame unchanged.
    #[inline]
    fn send(&mut self, frame: Frame<'_>, sent: Sent, purpose: Purpose) -> Result<(), Obstacle> {
        self.server.pipeline.send(sent, purpose).push(frame.raw);
        Ok(())
    }

    fn drain(&mut self) -> Result<(), Obstacle> {
        if self.server.pipeline.drain() { Err(Obstacle::Wait) } else { Ok(()) }
    }

    #[cold]
    fn start_stream(&mut self, message: Message<'_>, frame: Frame<'_>) -> Step {
        let Client { reader, state, .. } = &mut *self.client;
        let (step, scanner) = (reader.sent(frame), || state.scanner());
        match message {
            Message::Query { sql } => reader.scan_large(scanner(), None, sql),
            Message::Parse { name, sql, .. } => reader.scan_large(scanner(), Some(name), sql),
            _ => {}
        }
        step
    }

    /// Whether a request inside a block only closes a statement that the server knows by an alias. tokio-postgres sends
    /// one ahead of its `COMMIT`, which would otherwise wait for the answer.
    fn closes_locally(&self, name: &[u8], following: &[u8]) -> bool {
        following.starts_with(frontend::SYNC)
            && self.server.pipeline.is_idle()
            && !(self.client.transaction.is_none() || self.server.statements.has_copies())
            && self.client.state.statements.get(name).is_some_and(|statement| !(statement.verbatim || name.is_empty()))
    }

    #[cold]
    fn close_locally(&mut self, name: &[u8], frame: Frame<'_>) -> Step {
        let Client { state, writer, transaction, reader, .. } = &mut *self.client;
        state.statements.set(name, None);
        writer.reply(CLOSE_COMPLETE, &[]);
        writer.ready(transaction.status());
        [frame.raw, frontend::SYNC].iter().for_each(|message| self.server.pipeline.journal_mut().push(message, state));
        reader.forget_facts();
        Step::Took(frame.raw.len() + frontend::SYNC.len())
    }

    #[inline]
    fn sync(&mut self, frame: Frame<'_>, following: &[u8]) -> Result<(), Obstacle> {
        if self.server.pipeline.open_request().is_some_and(|request| request.may_write) {
            self.committer().before_sync(has_request(following))?;
        }
        self.client.reader.stop_skipping();
        self.send(frame, Sent::Sync, Purpose::Forward)
    }

    fn query(&mut self, sql: &[u8], frame: Frame<'_>, following: &[u8]) -> Result<(), Obstacle> {
        if self.server.pipeline.open_request().is_some_and(|open| open.is_extended) {
            self.await_extended_messages()?;
        }
        if frame.rest > 0 {
            // Nothing can be sent in the middle of it: not after an error, nor when it turns out to call `lastval()`.
            self.intercept(&unknown_statement())?;
            self.prerequisites().ask_timeout(&unknown_statement(), true)?;
            self.prerequisites().discard_foreign_sequences(true)?;
            self.drain()?;
            self.client.state.statements.set(b"", None);
            let purpose = self.server.statements.drop_unnamed(&mut self.server.pipeline, &self.client.state);
            self.server.latest_sql.set(sql, self.client.state.reported.dialect(), self.now);
            return self.send(frame, Sent::Query, purpose);
        }
        let (facts, dialect) = self.client.scan(sql);
        let rewritten = match self.client.lost {
            Some(_) => {
                self.prerequisites().keep_values(frame.raw.len() + following.len(), (sql, dialect), (NO_TYPES, None))?
            }
            None => None,
        };
        let sql = rewritten.as_deref().unwrap_or(sql);
        let guard = match facts.may_write || facts.flow.ends {
            true => self.committer().plan_query(&facts, has_request(following))?,
            false => Guard::None,
        };
        self.prerequisites().ask_timeout(&facts, true)?;
        let mut additions = self.prepare_for(Sql { facts: &facts, text: Some(sql), parameters: None })?;
        if signals::exist(&facts) {
            additions = self.rewrite_signals(sql, additions);
        }
        if facts.statements > 1 && self.server.dirty.overrides().query_timeout {
            self.server.pipeline.request().timeout = Some(own_timeout::within_query(sql, &self.client.state));
        }
        if guard == Guard::Wrap {
            self.committer().begin_wrap(&facts);
        }
        // Nothing may be sent behind a `COPY` until it has ended.
        let is_marked = matches!(guard, Guard::Mark | Guard::Wrap) && !facts.copies_in;
        let sent = if is_marked { Sent::Statement } else { Sent::Query };
        let purpose = self.server.statements.drop_unnamed(&mut self.server.pipeline, &self.client.state);
        if let Additions::Spliced((sql, splice)) = additions {
            frontend::query(self.server.pipeline.send(sent, purpose), &sql);
            self.server.pipeline.set_splice(splice);
            self.server.pipeline.request().is_exclusive = true;
        } else if let Some(sql) = &rewritten {
            frontend::query(self.server.pipeline.send(sent, purpose), sql);
        } else {
            self.send(frame, sent, purpose)?;
        }
        self.server.latest_sql.set(sql, dialect, self.now);
        self.note_statements(&facts);
        let position = self.server.pipeline.journal().end();
        if is_marked {
            self.committer().mark_query(position + frame.raw.len() as u64);
        } else if guard == Guard::Commit {
            self.server.pipeline.request().commit_at = Some(position);
        }
        Ok(())
    }

    #[cold]
    fn rewrite_signals(&mut self, sql: &[u8], additions: Additions) -> Additions {
        match additions {
            Additions::Spliced((sql, splice)) => {
                Additions::Spliced((self.signal_calls().query(&sql).map_or(sql, |(sql, _)| sql), splice))
            }
            _ => self.signal_calls().query(sql).map_or(additions, Additions::Spliced),
        }
    }

    fn signal_calls(&mut self) -> SignalCalls<'_> {
        SignalCalls::new(self.client, self.server, self.now)
    }

    /// Drivers use these messages for large objects, whose functions leave the session alone.
    #[cold]
    fn function_call(&mut self, frame: Frame<'_>) -> Result<(), Obstacle> {
        self.await_extended_messages()?;
        let oid = frame.body().first_chunk().copied().map(u32::from_be_bytes);
        let is_harmless = matches!(oid, Some(715 | 952..=958 | 964 | 1004 | 3170..=3172));
        let facts = if is_harmless { unknown_statement() } else { unreadable(unknown_statement()) };
        self.prepare_for(Sql { facts: &facts, text: Some(frame.body()), parameters: None })?;
        self.send(frame, Sent::Query, Purpose::Forward).map(|()| self.note_statements(&facts))
    }

    fn execute(&mut self, portal: &[u8], frame: Frame<'_>, following: &[u8]) -> Result<(), Obstacle> {
        let position = self.server.pipeline.journal().end();
        let unknown = || Portal { facts: unknown_statement(), bound_at: position, additions: None };
        let Portal { facts, bound_at, additions } =
            self.server.statements.portals().get(portal).cloned().unwrap_or_else(unknown);
        let behind_sync = || following.strip_prefix(frontend::SYNC).unwrap_or(following);
        if facts.is_lone_commit() && self.committer().before_commit(has_request(behind_sync()), false)? {
            self.server.pipeline.request().commit_at = Some(position);
        }
        self.send(frame, Sent::Execute, if facts.may_write { Purpose::Keep(bound_at) } else { Purpose::Forward })?;
        for sql in additions.as_deref().unwrap_or_default() {
            self.server.pipeline.prefix(&self.server.statements.temporary_name(), sql, Purpose::Internal);
        }
        self.note_statements(&facts);
        Ok(())
    }

    /// Comes before a Query or a function call that shares its request with other messages.
    #[cold]
    fn await_extended_messages(&mut self) -> Result<(), Obstacle> {
        // After an error in those the server would skip it, and send no ReadyForQuery.
        self.drain()?;
        let inside = !self.client.transaction.is_none();
        if self.server.pipeline.open_request().is_some_and(|open| open.statements > 0 && !open.flow.path(inside).inside)
        {
            self.server.pipeline.doubt_block();
        }
        Ok(())
    }

    fn parse(&mut self, name: &[u8], sql: &[u8], types: &[u8], frame: Frame<'_>) -> Result<(), Obstacle> {
        let is_verbatim =
            self.server.statements.admit(&self.server.pipeline, &self.client.state, name, frame.rest > 0)?;
        if self.server.dirty.overrides().query_timeout {
            let facts = if frame.rest > 0 { unknown_statement() } else { self.client.scan(sql).0 };
            self.prerequisites().ask_timeout(&facts, false)?;
        }
        let state = &self.client.state;
        if frame.rest > 0 {
            if !name.is_empty() {
                self.server.dirty.reserve_pin(self.client, self.now)?;
            }
            return self.drain().map(|()| self.server.pipeline.output().push(frame.raw));
        }
        let is_same = |statement: &&Arc<Statement>| {
            statement.has_text(sql, types)
                && statement.dialect == state.reported.dialect()
                && statement.shape.get().is_none()
        };
        let statement = match state.statements.get(b"").filter(|_| name.is_empty()).filter(is_same) {
            Some(statement) => statement.clone(),
            None => Arc::new(self.new_statement(name, sql, types, is_verbatim)),
        };
        // A Parse by itself can wait for a lock.
        self.server.latest_sql.set(sql, statement.dialect, self.now);
        if is_verbatim {
            self.server.pipeline.output().push(frame.raw);
            self.server.statements.parsed_verbatim(&mut self.server.pipeline, statement);
        } else {
            let parser = self.parser();
            self.server.statements.parse_aliased(&mut self.server.pipeline, &self.client.state, statement, parser);
        }
        Ok(())
    }

    fn new_statement(&mut self, name: &[u8], sql: &[u8], types: &[u8], is_verbatim: bool) -> Statement {
        let ((mut facts, dialect), is_in_doubt) = (self.client.scan(sql), self.server.dirty.overrides().parser);
        // The server reports new quoting rules only at the end of the request that sets them.
        let follows_statement = || self.server.pipeline.open_request().is_some_and(|open| open.statements > 0);
        if is_in_doubt && follows_statement() && (sql.contains(&b'\\') || !sql.is_ascii()) {
            facts = unreadable(facts);
        }
        let state = &self.client.state;
        let context = (!is_verbatim).then(|| ParseContext::new(sql, &state.settings, &state.reported, is_in_doubt));
        Statement { context, ..Statement::new(name, Some(sql), types, (facts, dialect), is_verbatim) }
    }

    #[inline(never)]
    fn describe(&mut self, name: &[u8], frame: Frame<'_>) -> Result<(), Obstacle> {
        match self.locate(name)? {
            (Some(statement), Some(alias)) => {
                let out = self.server.pipeline.send(Sent::Describe, Purpose::Use(statement, alias));
                frontend::describe(out, Object::Statement(&alias));
                Ok(())
            }
            (Some(statement), None) => self.send(frame, Sent::Describe, Purpose::Learn(statement)),
            (None, _) => {
                self.server.statements.hide_missing(&mut self.server.pipeline, name);
                self.send(frame, Sent::Describe, Purpose::Forward)
            }
        }
    }

    fn bind(
        &mut self,
        portal: &[u8],
        name: &[u8],
        parameters: &[u8],
        frame: Frame<'_>,
        following: &[u8],
    ) -> Result<(), Obstacle> {
        let mut rewritten = None;
        if self.client.lost.is_some()
            && let Some(known) = self.server.statements.look_up(&self.server.pipeline, &self.client.state, name)?.0
        {
            let (sql, remaining) = (known.sql.as_deref().unwrap_or_default(), frame.raw.len() + following.len());
            // The result formats come last, so a large Bind is read whole.
            let whole = [parameters, following.get(..frame.rest).unwrap_or_default()].concat();
            rewritten = self.prerequisites().keep_values(
                remaining,
                (sql, known.dialect),
                (known.parameter_types(), Some(&whole)),
            )?;
        }
        if self.server.dirty.overrides().query_timeout {
            let known = self.server.statements.look_up(&self.server.pipeline, &self.client.state, name)?.0;
            self.prerequisites()
                .ask_timeout(&known.map_or_else(unknown_statement, |statement| statement.facts.clone()), false)?;
        }
        let (statement, alias) = self.locate(name)?;
        let mut facts = statement.as_ref().map_or_else(unknown_statement, |statement| statement.facts.clone());
        if self.server.survey.hazards().has_stateful_type
            && statement.as_ref().is_some_and(|it| user_types(&it.types).count() > 0)
        {
            facts = unreadable(facts);
        }
        if facts.effects.is_some() {
            frontend::values(parameters).into_iter().flatten().flatten().for_each(|value| facts.add_hints(value));
        }
        self.server.statements.portals().admit(portal)?;
        let text = statement.as_ref().and_then(|statement| statement.sql.as_deref());
        let additions = match self.prepare_for(Sql { facts: &facts, text, parameters: Some(parameters) })? {
            Additions::AfterExecute(additions) => Some(additions),
            _ => None,
        };
        if statement.is_none() {
            self.server.statements.hide_missing(&mut self.server.pipeline, name);
        }
        let dialect = statement.as_ref().map(|statement| statement.dialect);
        self.server.latest_sql.set(text.unwrap_or_default(), dialect.unwrap_or_default(), self.now);
        let request = self.server.pipeline.request();
        request.binds = true;
        // Text that was not kept can be neither checked nor parsed again.
        if statement.as_ref().is_some_and(|statement| statement.sql.is_none()) {
            request.is_repeatable = false;
        }
        let signalling = text.zip(statement.as_ref()).filter(|_| signals::exist(&facts));
        self.server.statements.bound(
            portal,
            name,
            Portal { facts, bound_at: self.server.pipeline.journal().end(), additions },
        );
        let substitute = match rewritten.zip(statement.as_ref()) {
            Some((sql, statement)) => {
                let (name, types) = (self.server.statements.temporary_name(), statement.parameter_types());
                frontend::parse(self.server.pipeline.send(Sent::Parse, Purpose::Internal), &name, &sql, types);
                Some(name)
            }
            None => signalling.and_then(|(sql, it)| self.signal_calls().parse(sql, it.parameter_types(), parameters)),
        };
        if let Some(name) = substitute {
            let out = self.server.pipeline.send(Sent::Bind, Purpose::Forward);
            frontend::bind(out, portal, &name, parameters, frame.rest);
            return Ok(());
        }
        let Some((statement, alias)) = statement.zip(alias) else {
            return self.send(frame, Sent::Bind, Purpose::Forward);
        };
        let out = self.server.pipeline.send(Sent::Bind, Purpose::Use(statement, alias));
        frontend::bind(out, portal, &alias, parameters, frame.rest);
        Ok(())
    }

    #[inline]
    fn locate(&mut self, name: &[u8]) -> Result<Located, Obstacle> {
        let parser = self.parser();
        self.server.statements.locate(&mut self.server.pipeline, &self.client.state, name, parser)
    }

    /// A fingerprint of the settings that SQL is parsed under now. While they are in doubt it is
    /// the client's alone, so that nobody else runs what it parses.
    #[inline]
    fn parser(&self) -> u64 {
        if self.server.dirty.overrides().parser {
            self.client.state.login.id
        } else {
            self.client.state.settings.parser()
        }
    }

    #[inline]
    fn committer(&mut self) -> Committer<'_> {
        Committer::new(self.client, self.server)
    }

    #[inline]
    fn prerequisites(&mut self) -> Prerequisites<'_> {
        Prerequisites::new(self.client, self.server)
    }

    /// Does what must come before a Query or a Bind.
    #[inline]
    fn prepare_for(&mut self, sql: Sql<'_>) -> Result<Additions, Obstacle> {
        if self.client.transaction.is_failed() || self.client.reader.rejection().is_some() {
            self.intercept(sql.facts)?;
        }
        if prerequisites::exist(sql.facts)
            || self.client.listening.is_some()
            || self.server.leftovers.plans().is_discard_due()
        {
            self.prepare_for_effects(sql)
        } else {
            Ok(Additions::None)
        }
    }

    #[inline(never)]
    fn prepare_for_effects(&mut self, sql: Sql<'_>) -> Result<Additions, Obstacle> {
        let (effects, now) = (sql.facts.effects.as_deref(), self.now);
        let needs_additions = |client: &Client| effects.is_some_and(|effects| additions::are_needed(client, effects));
        if signals::exist(sql.facts) {
            self.signal_calls().locate(sql)?;
        }
        // Command tags must be known to be this one's: they say which statements are gone, and which replies are riprap's.
        if effects
            .is_some_and(|effects| effects.deallocates_all || !effects.prepared.is_empty() || effects.changes_channels)
            || (sql.parameters.is_none() && needs_additions(self.client))
        {
            self.drain()?;
        }
        let named = effects.iter().flat_map(|effects| &effects.prepared);
        let named = named.filter_map(|(verb, name)| Some((*verb, self.client.state.statements.get(name)?.clone())));
        let aliased: Vec<_> = named.filter(|(_, statement)| !statement.verbatim).collect();
        for (_, statement) in aliased.iter().filter(|(verb, _)| *verb == Verb::Execute) {
            check_meaning(&self.client.state, statement)?;
            let executed = Sql { facts: &statement.facts, text: statement.sql.as_deref(), parameters: None };
            let pins = self.prerequisites().meet(executed, now)?;
            self.prerequisites().note(executed, pins, false);
        }
        let pins = self.prerequisites().meet(sql, now)?;
        let additions = if needs_additions(self.client) { self.additions(sql)? } else { Additions::None };
        self.prerequisites().note(sql, pins, !matches!(additions, Additions::None));
        aliased
            .iter()
            .for_each(|(verb, statement)| self.server.statements.copy(&mut self.server.pipeline, *verb, statement));
        Ok(additions)
    }

    fn additions(&mut self, Sql { facts, text, parameters }: Sql<'_>) -> Result<Additions, Obstacle> {
        Ok(match (text, parameters) {
            (None, _) => additions::check_without(self.client, facts, TOO_LARGE).map(|()| Additions::None)?,
            (Some(sql), Some(_)) => Additions::AfterExecute(additions::after(self.client, sql, facts, false).into()),
            (Some(sql), None) => additions::splice(self.client, sql, facts, !self.server.pipeline.request().binds)?
                .map_or(Additions::None, Additions::Spliced),
        })
    }

    /// Refuses the commit of a failed transaction, and the statement that an earlier cancel was meant for.
    #[cold]
    fn intercept(&mut self, facts: &Facts) -> Result<(), Obstacle> {
        if self.client.transaction.is_failed() && is_commit(facts) {
            // A `ROLLBACK` ahead of it may still end the failed transaction.
            self.drain()?;
            self.server.pipeline.prefix(b"", "ROLLBACK", Purpose::Internal);
            return Err(self.client.transaction.end().map_or(Obstacle::Wait, Obstacle::Refuse));
        }
        let is_cancellable = facts.flow.uses_data() && !facts.lone().is_some_and(|_| facts.flow.delimits);
        is_cancellable.then(|| self.client.reader.take_rejection()).flatten().map_or(Ok(()), |error| Err(error.into()))
    }

    /// A refused Query that would have opened a transaction must leave a failed one.
    #[cold]
    fn note_refused(&mut self, facts: &Facts) {
        if facts.opens_transaction() {
            let request = self.server.pipeline.request();
            request.flow = request.flow.then(Flow::of(Kind::Begin(Begin::default())));
        }
    }

    /// Notes the statements of a Query or an Execute that has been sent.
    #[inline]
    fn note_statements(&mut self, facts: &Facts) {
        let request = self.server.pipeline.request();
        request.add_statements(facts);
        request.may_write |= self.server.marks.note(facts, self.server.dirty.needs_sync());
        if let Kind::Begin(modes) = facts.first {
            self.client.transaction.set_modes(modes);
        }
        let mut decides_what_follows = facts.copies_in;
        if let Some(effects) = &facts.effects {
            self.server.statements.deallocating(effects);
            decides_what_follows |= effects.deallocates_all || !effects.prepared.is_empty();
        }
        if decides_what_follows {
            self.server.pipeline.drain();
        }
    }
}

fn is_commit(facts: &Facts) -> bool {
    matches!(facts.first, Kind::Commit { .. } | Kind::PrepareTransaction)
}

/// Whether these messages hold a further request, and not just the end of a `COPY` or of the session.
fn has_request(following: &[u8]) -> bool {
    !matches!(following.first(), None | Some(b'X' | b'H' | b'd' | b'c' | b'f'))
}

/// The facts of SQL that riprap has not seen, such as a cursor's or a function's.
fn unknown_statement() -> Facts {
    Facts { first: Kind::Other, statements: 1, flow: Flow::of(Kind::Other), may_write: true, ..Facts::default() }
}
