//! How prepared statements follow their client from one server connection to the next.
//!
//! A client's Parse always reaches a server, under an alias. On another connection the statement
//! is found by its digest, or parsed again; and then it is described before it runs, because its
//! client would misread rows of another shape.

use std::sync::Arc;

use super::Relay;
use super::forward::Obstacle;
use crate::config::Mode;
use crate::postgres::session::state::{Change, Ends, Purpose, ServerName, Statement};
use crate::postgres::sql;
use crate::postgres::wire::backend::PARSE_COMPLETE;
use crate::postgres::wire::frontend::{self, Object};
use crate::postgres::wire::{Frame, Notice, SqlState, write};

/// A statement that riprap may not know, and the name that it has on the server if not its own.
type Located = (Option<Arc<Statement>>, Option<ServerName>);

impl Relay<'_> {
    pub(super) fn parse(&mut self, name: &[u8], sql: &[u8], types: &[u8], frame: Frame<'_>) -> Result<(), Obstacle> {
        let mut verbatim = name.is_empty() || frame.rest > 0 || self.client.mode == Mode::Session;
        if !name.is_empty() {
            // Whether a name that the server knows is taken is for the server to say.
            let existing = self.look_up(name)?.0;
            verbatim |= existing.as_ref().is_some_and(|statement| statement.verbatim);
            let taken =
                existing.is_some_and(|statement| !statement.verbatim) || (verbatim && ServerName::resembles(name));
            self.client.statements.admit(name, taken)?;
        }
        if frame.rest > 0 {
            return self.large_parse(name, sql, frame);
        }
        let unchanged = |statement: &&Arc<Statement>| {
            statement.has_text(sql, types)
                && statement.dialect == self.client.told.dialect()
                && statement.shape.get().is_none()
        };
        let statement = match self.client.statements.get(b"").filter(|_| name.is_empty()).filter(unchanged) {
            Some(statement) => statement.clone(),
            None => Arc::new(Statement::new(name, Some(sql), types, self.client.read(sql), verbatim)),
        };
        if verbatim {
            self.server.out.push(frame.raw);
            self.parsed_verbatim(statement);
        } else {
            let alias = self.new_alias();
            frontend::parse(&mut self.server.out, &alias, sql, types);
            frontend::describe(&mut self.server.out, Object::Statement(&alias));
            self.server.owed.push(Ends::Described, Purpose::Define(self.parser()));
            self.change(name, Some(statement), Some(alias));
        }
        Ok(())
    }

    /// Notes a Parse that has been sent under the client's own name.
    pub(super) fn parsed_verbatim(&mut self, statement: Arc<Statement>) {
        if statement.name.is_empty() {
            self.server.visit.large_unbound = statement.sql.is_none();
            self.server.unnamed = Some(statement.clone());
        }
        self.server.owed.push(Ends::Parsed, Purpose::Change);
        self.change(&statement.name.clone(), Some(statement), None);
    }

    pub(super) fn describe(&mut self, name: &[u8], frame: Frame<'_>) -> Result<(), Obstacle> {
        match self.locate(name)? {
            (Some(statement), Some(alias)) => {
                frontend::describe(&mut self.server.out, Object::Statement(&alias));
                self.server.owed.push(Ends::Described, Purpose::Use(statement, alias));
            }
            (Some(statement), None) => self.send(frame, Ends::Described, Purpose::Learn(statement)),
            (None, _) => self.send(frame, Ends::Described, Purpose::Relay),
        }
        Ok(())
    }

    /// The alias stays, for other clients. The Close goes under the client's name, which the
    /// server need not know.
    pub(super) fn close(&mut self, name: &[u8]) -> Result<(), Obstacle> {
        let known_as = if ServerName::resembles(name) { &self.server.prepared.new_name() } else { name };
        frontend::close(&mut self.server.out, Object::Statement(known_as));
        self.server.owed.push(Ends::Closed, Purpose::Change);
        self.change(name, None, None);
        self.server.visit.suspicion.unasked |= self.server.visit.suspicion.is_any();
        if name.is_empty() {
            (self.server.unnamed, self.server.visit.large_unbound) = (None, false);
        }
        Ok(())
    }

    /// Notes that a Query destroys the unnamed statement, and gives the purpose of its debt.
    #[inline]
    pub(super) fn drop_unnamed(&mut self) -> Purpose {
        (self.server.unnamed, self.server.visit.large_unbound) = (None, false);
        self.server.visit.portals.close(b"");
        if self.client.statements.get(b"").is_none() && self.server.pending.latest(b"").is_none() {
            return Purpose::Relay;
        }
        self.change(b"", None, None);
        Purpose::Change
    }

    /// Finds the client's statement on this connection, or has it prepared there.
    pub(super) fn locate(&mut self, name: &[u8]) -> Result<Located, Obstacle> {
        let (statement, alias) = self.look_up(name)?;
        let Some(statement) = statement else {
            if name.is_empty() {
                // The server's may be another client's.
                frontend::close(&mut self.server.out, Object::Statement(name));
                self.server.owed.push(Ends::Closed, Purpose::Own);
                self.server.unnamed = None;
            } else if ServerName::resembles(name) {
                let message = [b"prepared statement \"", name, b"\" does not exist"].concat();
                return Err(Notice::error(SqlState::INVALID_STATEMENT_NAME, message).into());
            }
            return Ok((None, None));
        };
        let is_there = match name {
            [] => self.server.unnamed.as_ref().is_some_and(|unnamed| Arc::ptr_eq(unnamed, &statement)),
            _ => statement.verbatim || alias.is_some(),
        };
        if is_there {
            return Ok((Some(statement), alias));
        }
        self.check_dialect(&statement)?;
        let parser = self.parser();
        let shape = statement.shape.get();
        if let Some(alias) =
            shape.filter(|_| !name.is_empty()).and_then(|shape| self.server.prepared.find((shape.digest, parser)))
        {
            return Ok((Some(statement), Some(alias)));
        }
        let Some(sql) = &statement.sql else {
            let message = "the unnamed prepared statement was too large for riprap to keep";
            return Err(Notice::error(SqlState::INVALID_STATEMENT_NAME, message)
                .with(Notice::HINT, "Parse it again.")
                .into());
        };
        // If an error had this Parse skipped, the next request would find another client's statement.
        self.request().exclusive |= name.is_empty();
        if name.is_empty() && shape.is_none() {
            frontend::parse(&mut self.server.out, name, sql, &statement.types);
            self.server.owed.push(Ends::Parsed, Purpose::Own);
            self.server.unnamed = Some(statement.clone());
            return Ok((Some(statement), None));
        }
        let alias = (!name.is_empty()).then(|| self.new_alias());
        let known_as = alias.as_deref().unwrap_or_default();
        frontend::parse(&mut self.server.out, known_as, sql, statement.parameter_types());
        frontend::describe(&mut self.server.out, Object::Statement(known_as));
        self.server.owed.push(Ends::Described, Purpose::Recheck(statement.clone(), alias, parser));
        self.raise_barrier();
        Err(Obstacle::Hold)
    }

    /// Text that is parsed again under other quoting rules could do what riprap has not seen.
    #[inline]
    pub(super) fn check_dialect(&self, statement: &Statement) -> Result<(), Notice> {
        let dialect = self.client.told.dialect();
        match &statement.sql {
            Some(text)
                if dialect != statement.dialect
                    && sql::scan(text, dialect, &self.client.terms.pin_on) != statement.facts =>
            {
                Err(outdated("cached plan must not change its meaning"))
            }
            _ => Ok(()),
        }
    }

    /// The server has described a statement that a client has just parsed.
    pub(super) fn defined(&mut self, parser: u64, columns: &[u8]) {
        let Some(Change { name, statement: Some(statement), alias: Some(alias), .. }) = self.server.pending.pop()
        else {
            return;
        };
        let shape = statement.shape.get_or_init(|| statement.described(&self.server.incoming.types, columns));
        self.server.prepared.insert((shape.digest, parser), alias);
        let sql = statement.sql.as_deref().unwrap_or_default();
        self.client.terms.parsed.insert((sql, &*statement.types, self.client.settings.fingerprint()));
        self.client.statements.set(&name, Some(statement));
        write(&mut self.client.out, PARSE_COMPLETE, &[]);
    }

    /// The server has described a statement that riprap parsed again.
    pub(super) fn rechecked(
        &mut self,
        statement: Arc<Statement>,
        alias: Option<ServerName>,
        parser: u64,
        columns: &[u8],
    ) {
        let found = statement.described(&self.server.incoming.types, columns);
        let is_unchanged = *statement.shape.get_or_init(|| found.clone()) == found;
        match alias {
            Some(alias) => self.server.prepared.insert((found.digest, parser), alias),
            None => self.server.unnamed = is_unchanged.then_some(statement),
        }
        if !is_unchanged {
            // The server's own words, which some drivers look for.
            self.refuse(outdated("cached plan must not change result type").into(), false);
            self.raise_barrier();
        }
    }

    /// The statement called `name`, as it will be if the request so far succeeds.
    fn look_up(&mut self, name: &[u8]) -> Result<Located, Obstacle> {
        let open = self.server.requests.open().map(|request| request.number);
        match self.server.pending.latest(name) {
            None => Ok((self.client.statements.get(name).cloned(), None)),
            Some(change) if Some(change.request) == open => Ok((change.statement.clone(), change.alias)),
            // An earlier request may fail, and this one still run.
            Some(_) => Err(Obstacle::Hold),
        }
    }

    fn change(&mut self, name: &[u8], statement: Option<Arc<Statement>>, alias: Option<ServerName>) {
        let request = self.request().number;
        self.server.pending.push(Change { name: name.into(), statement, alias, request });
    }

    /// Makes room on the server for one more statement, and names it.
    fn new_alias(&mut self) -> ServerName {
        self.request();
        let server = &mut *self.server;
        server.prepared.shrink_to(self.client.terms.max_prepared.saturating_sub(server.pending.aliases() + 1));
        for name in server.prepared.take_stale() {
            frontend::close(&mut server.out, Object::Statement(&name));
            server.owed.push(Ends::Closed, Purpose::Evict(name));
        }
        server.prepared.new_name()
    }

    /// A fingerprint of the settings that SQL is parsed under now. While they are in doubt it is
    /// the client's alone, so that nobody else runs what it parses.
    fn parser(&self) -> u64 {
        if self.server.visit.suspicion.own_parser { self.client.id } else { self.client.settings.parser() }
    }
}

/// Drivers prepare a statement afresh when they see this routine.
fn outdated(message: &str) -> Notice {
    Notice::error(SqlState::FEATURE_NOT_SUPPORTED, message).with(Notice::ROUTINE, "RevalidateCachedQuery")
}
