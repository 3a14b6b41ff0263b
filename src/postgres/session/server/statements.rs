//! Makes a client's prepared statements follow it from one server connection to the next.
//!
//! A client's Parse always reaches a server, under an alias. On another connection the statement
//! is found by its digest, or else parsed again. Then it is described before it runs, because its
//! client would misread rows of another shape.

use std::collections::VecDeque;
use std::sync::Arc;

use super::cache::{ServerName, StatementCache};
use super::expected::{Purpose, Sent};
use super::pending::{Change, Pending};
use super::pipeline::Pipeline;
use super::portals::{Portal, Portals};
use crate::config::Mode;
use crate::postgres::session::client::{Client, Obstacle};
use crate::postgres::session::state::{NAME, ParseContext, SessionState, Statement};
use crate::postgres::sql::{Effects, Facts, Kind, Verb};
use crate::postgres::wire::backend::{PARSE_COMPLETE, Status};
use crate::postgres::wire::frontend::{self, BINARY_RESULTS, NO_TYPES, Object};
use crate::postgres::wire::{Notice, SqlState};

/// A connection in its pool forgets an unnamed statement that is larger. It is parsed again if it is needed.
const MAX_IDLE_UNNAMED: usize = 16 * 1024;

const MAX_OWN: usize = 8;

/// A statement, if riprap knows it, and its name on the server, if that is not the client's.
pub type Located = (Option<Arc<Statement>>, Option<ServerName>);

#[derive(Default)]
pub struct ServerStatements {
    cache: StatementCache,
    pending: Pending,
    portals: Portals,
    /// The server's unnamed statement, where it is known.
    unnamed: Option<Arc<Statement>>,
    /// The unnamed statement is too large to keep, and has not been bound yet.
    is_large_unbound: bool,
    /// Statements that are on the server under the client's names for now, because its SQL named them.
    copies: Vec<Box<[u8]>>,
    /// The names in the `DEALLOCATE` statements that are running.
    deallocating: VecDeque<Box<[u8]>>,
    /// riprap's own statements, by their SQL.
    own: Vec<(Box<str>, ServerName)>,
    /// The latest ParameterDescription.
    parameter_types: Vec<u8>,
    /// How many named statements of clients have been prepared since [`Self::take_parses`].
    parses: u64,
    /// Some statement was parsed under other settings than those that it runs under.
    has_switched: bool,
}

impl ServerStatements {
    pub fn portals(&mut self) -> &mut Portals {
        &mut self.portals
    }

    #[inline]
    pub fn take_parses(&mut self) -> u64 {
        std::mem::take(&mut self.parses)
    }

    /// The memory that it holds for the client.
    #[inline]
    pub fn size(&self) -> usize {
        self.pending.size() + self.portals.size() + (self.copies.len() + self.deallocating.len()) * NAME
    }

    /// The memory that it keeps once the client has let go.
    #[inline]
    pub fn idle_size(&self) -> usize {
        self.unnamed.as_deref().map_or(0, Statement::size) + self.parameter_types.capacity()
    }

    pub fn is_full(&self) -> bool {
        self.pending.is_full()
    }

    pub fn is_large_unbound(&self) -> bool {
        self.is_large_unbound
    }

    pub fn has_copies(&self) -> bool {
        !self.copies.is_empty()
    }

    /// Whether the client may parse a statement called `name`, and if so whether it keeps that name on the server.
    #[inline]
    pub fn admit(
        &self,
        pipeline: &Pipeline,
        state: &SessionState,
        name: &[u8],
        is_large: bool,
    ) -> Result<bool, Obstacle> {
        if name.is_empty() {
            return Ok(true);
        }
        let existing = self.look_up(pipeline, state, name)?.0.map(|statement| statement.verbatim);
        // Whether a name that the server knows is taken is for the server to say.
        let is_verbatim = is_large || state.mode == Mode::Session || existing == Some(true);
        state.statements.admit(name, existing == Some(false) || (is_verbatim && ServerName::resembles(name)))?;
        Ok(is_verbatim)
    }

    /// Sends the Parse of a statement under an alias. `parser` is the fingerprint of the settings that it is read under.
    pub fn parse_aliased(
        &mut self,
        pipeline: &mut Pipeline,
        state: &SessionState,
        statement: Arc<Statement>,
        parser: u64,
    ) {
        let alias = self.new_alias(pipeline, state);
        let out = pipeline.send(Sent::Describe, Purpose::Define(statement.sharing_key(parser)));
        frontend::parse(out, &alias, statement.sql.as_deref().unwrap_or_default(), &statement.types);
        frontend::describe(out, Object::Statement(&alias));
        self.change(pipeline, statement.name.clone(), Some(statement), Some(alias));
    }

    /// Notes a Parse that has been sent under the client's own name.
    #[inline]
    pub fn parsed_verbatim(&mut self, pipeline: &mut Pipeline, statement: Arc<Statement>) {
        if statement.name.is_empty() {
            self.is_large_unbound = statement.sql.is_none();
            self.unnamed = Some(statement.clone());
        }
        self.parses += u64::from(!statement.name.is_empty());
        pipeline.send(Sent::Parse, Purpose::Change);
        self.change(pipeline, statement.name.clone(), Some(statement), None);
    }

    #[inline]
    pub fn bound(&mut self, portal: &[u8], name: &[u8], bound: Portal) {
        self.portals.bind(portal, bound);
        self.is_large_unbound &= !name.is_empty();
    }

    /// The alias stays, for other clients. The Close goes under the client's name, which the server need not know.
    pub fn close(&mut self, pipeline: &mut Pipeline, name: &[u8]) {
        let sent_as = if ServerName::resembles(name) { &self.cache.new_name() } else { name };
        frontend::close(pipeline.send(Sent::Close, Purpose::Change), Object::Statement(sent_as));
        self.change(pipeline, name.into(), None, None);
        if name.is_empty() {
            (self.unnamed, self.is_large_unbound) = (None, false);
        }
    }

    /// Notes that a client's Query destroys its unnamed statement, and gives the purpose of that Query.
    #[inline]
    pub fn drop_unnamed(&mut self, pipeline: &mut Pipeline, state: &SessionState) -> Purpose {
        (self.unnamed, self.is_large_unbound) = (None, false);
        self.portals.close(b"");
        if state.statements.get(b"").is_none() && self.pending.latest(b"").is_none() {
            return Purpose::Forward;
        }
        self.change(pipeline, Box::default(), None, None);
        Purpose::Change
    }

    /// The server's unnamed statement is no longer the client's.
    pub fn forget_unnamed(&mut self) {
        self.unnamed = None;
    }

    /// A name for a statement that riprap runs once.
    pub fn temporary_name(&mut self) -> ServerName {
        let name = self.cache.new_name();
        self.cache.discard(&name);
        name
    }

    /// Runs a statement of riprap's own inside the client's request, and leaves the unnamed statement and portal alone.
    /// Code that riprap cannot read `may_have_deallocated` an earlier copy.
    pub fn run_own(&mut self, pipeline: &mut Pipeline, sql: &str, purpose: Purpose, may_have_deallocated: bool) {
        if may_have_deallocated || self.own.len() > MAX_OWN {
            self.forget_own();
        }
        let known = self.own.iter().find(|(own, _)| **own == *sql).map(|(_, name)| *name);
        let name = known.unwrap_or_else(|| {
            self.evict_stale(pipeline);
            let name = self.cache.new_name();
            let out = pipeline.send(Sent::Parse, Purpose::PrepareOwn(sql.into(), name));
            frontend::parse(out, &name, sql.as_bytes(), NO_TYPES);
            name
        });
        let out = pipeline.send(Sent::Close, purpose);
        frontend::bind(out, &name, &name, BINARY_RESULTS, 0);
        frontend::execute(out, &name);
        frontend::close(out, Object::Portal(&name));
    }

    pub fn forget_own(&mut self) {
        self.own.drain(..).for_each(|(_, name)| self.cache.discard(&name));
    }

    /// Finds the client's statement on this connection, or has it prepared there.
    pub fn locate(
        &mut self,
        pipeline: &mut Pipeline,
        state: &SessionState,
        name: &[u8],
        parser: u64,
    ) -> Result<Located, Obstacle> {
        let (statement, alias) = self.look_up(pipeline, state, name)?;
        let Some(statement) = statement else {
            if ServerName::resembles(name) {
                let message = [b"prepared statement \"", name, b"\" does not exist"].concat();
                return Err(Notice::error(SqlState::INVALID_STATEMENT_NAME, message).into());
            }
            return Ok((None, None));
        };
        let is_there = match name {
            [] => self.unnamed.as_ref().is_some_and(|unnamed| Arc::ptr_eq(unnamed, &statement)),
            _ => statement.verbatim || alias.is_some(),
        };
        if is_there {
            return Ok((Some(statement), alias));
        }
        let (shape, key) = (statement.shape.get(), statement.sharing_key(parser));
        if let Some(alias) = shape.filter(|_| !name.is_empty()).and_then(|shape| self.cache.find((shape.digest, key))) {
            return Ok((Some(statement), Some(alias)));
        }
        let Some(sql) = &statement.sql else {
            let message = "the unnamed prepared statement was too large for riprap to keep";
            return Err(Notice::error(SqlState::INVALID_STATEMENT_NAME, message)
                .with(Notice::HINT, "Parse it again.")
                .into());
        };
        // Switching takes a snapshot, which a statement that uses no data must not, and fails in an aborted transaction.
        let Facts { first, flow, .. } = statement.facts;
        let may_switch =
            flow.uses_data() && !flow.delimits && first != Kind::Stepwise && pipeline.status() != Status::Failed;
        let context =
            statement.context.as_ref().filter(|it| may_switch && !it.is_in_force(&state.settings, &state.reported));
        let switch = context.map(ParseContext::switch_sql);
        if switch.is_none() {
            check_meaning(state, &statement)?;
        }
        // If an error had this Parse skipped, the next request would find another client's statement.
        pipeline.request().is_exclusive |= name.is_empty();
        if name.is_empty() && shape.is_none() {
            frontend::parse(pipeline.send(Sent::Parse, Purpose::Internal), name, sql, &statement.types);
            self.unnamed = Some(statement.clone());
            return Ok((Some(statement), None));
        }
        let alias = (!name.is_empty()).then(|| self.new_alias(pipeline, state));
        let sent_as = alias.as_deref().unwrap_or_default();
        if let Some([enter, _]) = &switch {
            self.has_switched = true;
            pipeline.prefix(&self.temporary_name(), enter, Purpose::Internal);
        }
        let out = pipeline.send(Sent::Describe, Purpose::Reparse(statement.clone(), alias, key));
        frontend::parse(out, sent_as, sql, statement.parameter_types());
        frontend::describe(out, Object::Statement(sent_as));
        if let Some([_, leave]) = &switch {
            pipeline.prefix(&self.temporary_name(), leave, Purpose::Internal);
        }
        pipeline.drain();
        Err(Obstacle::Wait)
    }

    /// Comes just before a message that names a statement which the client does not have. The server's unnamed
    /// statement may be another client's.
    pub fn hide_missing(&mut self, pipeline: &mut Pipeline, name: &[u8]) {
        if name.is_empty() {
            frontend::close(pipeline.send(Sent::Close, Purpose::Internal), Object::Statement(name));
            self.unnamed = None;
        }
    }

    /// Puts a statement on the server under the client's name, for SQL that uses that name.
    pub fn copy(&mut self, pipeline: &mut Pipeline, verb: Verb, statement: &Statement) {
        let (sql, types) = match (verb, &statement.sql) {
            (Verb::Execute, Some(sql)) => (&**sql, statement.parameter_types()),
            _ => (&b""[..], NO_TYPES),
        };
        pipeline.request().is_exclusive = true;
        let out = pipeline.send(Sent::Parse, Purpose::Internal);
        frontend::close(out, Object::Statement(&statement.name));
        frontend::parse(out, &statement.name, sql, types);
        if !self.copies.contains(&statement.name) {
            self.copies.push(statement.name.clone());
        }
    }

    /// Has the copies closed with the next internal query, and says whether there are any.
    pub fn discard_copies(&mut self) -> bool {
        self.copies.iter().for_each(|name| self.cache.discard(name));
        self.copies.drain(..).len() > 0
    }

    /// Closes the statements that are no longer wanted. The caller takes in the replies.
    pub fn close_stale(&mut self, pipeline: &mut Pipeline) {
        self.cache.take_stale().iter().for_each(|name| frontend::close(pipeline.output(), Object::Statement(name)));
    }

    /// Notes the `DEALLOCATE` statements of SQL that has been sent.
    pub fn deallocating(&mut self, effects: &Effects) {
        let deallocated = effects.prepared.iter().filter(|(verb, _)| *verb == Verb::Deallocate);
        self.deallocating = deallocated.map(|(_, name)| name.clone()).collect();
        if effects.deallocates_all {
            self.forget_own();
        }
    }

    /// The server has run the next of those.
    pub fn deallocated(&mut self, state: &mut SessionState) {
        if let Some(name) = self.deallocating.pop_front() {
            state.statements.set(&name, None);
            self.copies.retain(|copy| *copy != name);
        }
    }

    pub fn deallocated_all(&mut self, state: &mut SessionState) {
        state.statements.deallocate_all();
        self.discarded_all();
    }

    /// The server has dropped its statements, and the client has not.
    pub fn discarded_all(&mut self) {
        self.cache.clear();
        self.copies.clear();
        self.own.clear();
    }

    /// The server will read each statement again at its next use, under the settings of that moment.
    pub fn discarded_plans(&mut self) {
        if std::mem::take(&mut self.has_switched) {
            self.cache.shrink_to(0);
        }
    }

    pub fn parameters_described(&mut self, types: &[u8]) {
        types.clone_into(&mut self.parameter_types);
    }

    /// Takes in the last reply to a message that was sent for `purpose`. For a Describe its `body` has the columns.
    #[inline]
    pub fn replied(&mut self, pipeline: &mut Pipeline, client: &mut Client, purpose: Purpose, body: &[u8]) {
        let state = &mut client.state;
        match purpose {
            Purpose::Change | Purpose::Define(_) => {
                let Some(Change { name, statement, alias, .. }) = self.pending.pop() else {
                    return;
                };
                if let (Purpose::Define(key), Some(statement), Some(alias)) = (purpose, &statement, alias) {
                    let shape = statement.shape.get_or_init(|| statement.described(&self.parameter_types, body));
                    self.cache.insert((shape.digest, key), alias);
                    let sql = statement.sql.as_deref().unwrap_or_default();
                    state.config.parsed.insert((sql, &*statement.types, state.settings.fingerprint()));
                    client.writer.reply(PARSE_COMPLETE, &[]);
                }
                match pipeline.oldest_request() {
                    Some(request) if name.is_empty() => request.replaces_unnamed = self.pending.latest(b"").is_some(),
                    // The client now has the name, so this request cannot be repeated.
                    Some(request) if statement.is_some() => {
                        (request.has_replies, request.is_repeatable) = (true, false)
                    }
                    _ => {}
                }
                state.statements.set(&name, statement);
            }
            Purpose::PrepareOwn(sql, name) if self.own.iter().any(|(own, _)| *own == sql) => self.cache.discard(&name),
            Purpose::PrepareOwn(sql, name) => self.own.push((sql, name)),
            Purpose::Learn(statement) => {
                statement.shape.get_or_init(|| statement.described(&self.parameter_types, body));
                state.statements.recount(&statement.name);
            }
            Purpose::Reparse(statement, alias, key) => {
                let found = statement.described(&self.parameter_types, body);
                let is_unchanged = *statement.shape.get_or_init(|| found.clone()) == found;
                state.statements.recount(&statement.name);
                match alias {
                    Some(alias) => self.cache.insert((found.digest, key), alias),
                    None => self.unnamed = is_unchanged.then_some(statement),
                }
                if !is_unchanged {
                    // The server's own words, which some drivers look for.
                    pipeline.refuse(outdated("cached plan must not change result type").into(), false);
                    pipeline.drain();
                }
            }
            _ => {}
        }
    }

    /// A message that was sent for `purpose` gets no reply: it `has_failed`, or comes after one that has.
    pub fn skipped(&mut self, state: &mut SessionState, purpose: Purpose, has_failed: bool) {
        self.unnamed = None;
        match purpose {
            Purpose::Change | Purpose::Define(_) => match self.pending.pop().filter(|_| has_failed) {
                // Its Parse may have succeeded, and only the Describe failed.
                Some(Change { alias: Some(alias), .. }) => self.cache.discard(&alias),
                Some(change) if change.name.is_empty() => state.statements.set(b"", None),
                _ => {}
            },
            Purpose::Reparse(_, Some(alias), _) => self.cache.discard(&alias),
            Purpose::Evict(name) => self.cache.discard(&name),
            _ => {}
        }
    }

    /// Forgets what belonged to the client that is letting go of the connection.
    #[inline]
    pub fn released(&mut self) {
        self.is_large_unbound = false;
        self.unnamed.take_if(|statement| statement.text_size() > MAX_IDLE_UNNAMED);
        if self.deallocating.capacity() > 0 || self.parameter_types.capacity() > MAX_IDLE_UNNAMED {
            (self.deallocating, self.parameter_types) = Default::default();
        }
    }

    /// The statement called `name`, as it will be if the request so far succeeds.
    #[inline]
    pub fn look_up(&self, pipeline: &Pipeline, state: &SessionState, name: &[u8]) -> Result<Located, Obstacle> {
        let open = pipeline.open_request().map(|request| request.number);
        match self.pending.latest(name) {
            None => Ok((state.statements.get(name).cloned(), None)),
            Some(change) if Some(change.request) == open => Ok((change.statement.clone(), change.alias)),
            // An earlier request may fail, and this one still run.
            Some(_) => Err(Obstacle::Wait),
        }
    }

    #[inline]
    fn change(
        &mut self,
        pipeline: &mut Pipeline,
        name: Box<[u8]>,
        statement: Option<Arc<Statement>>,
        alias: Option<ServerName>,
    ) {
        let request = pipeline.request();
        request.replaces_unnamed |= name.is_empty();
        self.pending.push(Change { name, statement, alias, request: request.number });
    }

    /// Makes room on the server for one more statement, and names it.
    fn new_alias(&mut self, pipeline: &mut Pipeline, state: &SessionState) -> ServerName {
        pipeline.request();
        self.parses += 1;
        self.cache.shrink_to(state.config.max_prepared.saturating_sub(self.pending.aliases() + 1));
        self.evict_stale(pipeline);
        self.cache.new_name()
    }

    fn evict_stale(&mut self, pipeline: &mut Pipeline) {
        for name in self.cache.take_stale() {
            frontend::close(pipeline.send(Sent::Close, Purpose::Evict(name.clone())), Object::Statement(&name));
        }
    }
}

/// Text that is parsed again under other settings could have other constants, or do what riprap has not seen.
pub fn check_meaning(state: &SessionState, statement: &Statement) -> Result<(), Notice> {
    let Some(sql) = &statement.sql else { return Ok(()) };
    let is_stale = |context: &ParseContext| !context.is_in_force(&state.settings, &state.reported);
    let has_constants = statement.facts.flow.uses_data() && sql.contains(&b'\'');
    if (has_constants && statement.context.as_ref().is_some_and(is_stale))
        || (state.reported.dialect() != statement.dialect && state.scan(sql) != statement.facts)
    {
        return Err(outdated("cached plan must not change its meaning"));
    }
    Ok(())
}

/// Drivers prepare a statement afresh when they see this routine.
fn outdated(message: &str) -> Notice {
    Notice::error(SqlState::FEATURE_NOT_SUPPORTED, message).with(Notice::ROUTINE, "RevalidateCachedQuery")
}
