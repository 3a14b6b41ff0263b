//! What riprap does around a statement that may change the session.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Relay;
use super::errand::Errand;
use super::forward::Obstacle;
use crate::postgres::session::Action;
use crate::postgres::session::state::{Ends, Purpose, Statement};
use crate::postgres::signal::Signal;
use crate::postgres::sql::{Effects, Facts, Kind, Pin, Pins, Verb};
use crate::postgres::wire::backend::Status;
use crate::postgres::wire::frontend::{self, NO_TYPES, Object};

/// Forgets the values that other clients drew from sequences, unless this transaction has drawn
/// one itself, which leaves a lock.
const FORGET_SEQUENCES: &str = "DO $$BEGIN IF NOT EXISTS (\
    SELECT FROM pg_catalog.pg_locks JOIN pg_catalog.pg_sequence ON seqrelid OPERATOR(pg_catalog.=) relation \
    WHERE pid OPERATOR(pg_catalog.=) pg_catalog.pg_backend_pid()) THEN DISCARD SEQUENCES; END IF; END$$";

/// Pins that the server cannot be asked about, and that `DISCARD ALL` ends.
const DISCARDED: Pins = Pins::of(&[Pin::Function, Pin::Sequence, Pin::UnknownSetting]);

impl Relay<'_> {
    /// Does what must come before a Query, or before a Bind that has these `bound` parameters.
    #[inline]
    pub(super) fn prepare_for(&mut self, facts: &Facts, bound: Option<&[u8]>) -> Result<(), Obstacle> {
        let parameters = bound.unwrap_or_default();
        let Some(effects) = &facts.effects else {
            return if facts.creates { Ok(self.suspect(facts, parameters)?) } else { Ok(()) };
        };
        // The command tags that say which statements are gone must be known to be this one's.
        let names_statements = effects.deallocates_all || !effects.prepared.is_empty();
        if names_statements && self.must_drain() {
            return Err(Obstacle::Hold);
        }
        self.suspect(facts, parameters)?;
        let aliased = self.aliased(effects);
        for (_, statement) in aliased.iter().filter(|(verb, _)| *verb == Verb::Execute) {
            self.check_dialect(statement)?;
            self.suspect(&statement.facts, &[])?;
        }
        if self.server.visit.suspicion.pins.contains(Pin::Sequence) {
            self.forget_foreign_sequences(bound.is_none())?;
        }
        for (verb, statement) in &aliased {
            self.stand_in(*verb, statement);
        }
        Ok(())
    }

    /// Notes what some SQL may do to the session, if the client may do it.
    pub(super) fn suspect(&mut self, facts: &Facts, parameters: &[u8]) -> Result<(), Signal> {
        let none = Effects::default();
        let effects = facts.effects.as_deref().unwrap_or(&none);
        let mut pins = self.server.visit.suspicion.pins_of(effects, parameters, &self.client.settings);
        if facts.creates && self.client.settings.searches_temporary_schema() {
            pins.insert(Pin::TemporaryObject);
        }
        if !pins.is_empty() {
            self.reserve_pin()?;
        }
        if pins.contains(Pin::Sequence) {
            self.client.terms.reads_sequences.store(true, Ordering::Relaxed);
        }
        self.server.visit.suspicion.note(effects, pins, parameters, &self.client.settings);
        // The next request must see startup values restored, and be read in the right dialect.
        self.request().exclusive |= !effects.settings.is_empty() || !pins.is_empty() || effects.sets_parser;
        effects.vacates.iter().for_each(|database| self.client.act(Action::Vacate(database.clone())));
        Ok(())
    }

    pub(super) fn forget_foreign_sequences(&mut self, before_query: bool) -> Result<(), Obstacle> {
        if !self.server.foreign_sequences {
            return Ok(());
        }
        if before_query && self.must_drain() {
            return Err(Obstacle::Hold);
        }
        if before_query && self.server.status == Status::Idle && !self.request().binds {
            self.start(Errand::ForgetSequences, "DISCARD SEQUENCES");
            return Err(Obstacle::Hold);
        }
        let name = self.server.prepared.new_name();
        self.prefix(&name, FORGET_SEQUENCES, Purpose::ForgetSequences);
        Ok(())
    }

    /// The statements that some SQL names, and that go by an alias.
    fn aliased(&self, effects: &Effects) -> Vec<(Verb, Arc<Statement>)> {
        let known =
            effects.prepared.iter().filter_map(|(verb, name)| Some((*verb, self.client.statements.get(name)?.clone())));
        known.filter(|(_, statement)| !statement.verbatim).collect()
    }

    /// Puts a statement on the server under the client's name, for SQL that uses that name.
    fn stand_in(&mut self, verb: Verb, statement: &Statement) {
        let name = &*statement.name;
        let (sql, types) = match (verb, &statement.sql) {
            (Verb::Execute, Some(sql)) => (&**sql, statement.parameter_types()),
            _ => (&b""[..], NO_TYPES),
        };
        self.request().exclusive = true;
        frontend::close(&mut self.server.out, Object::Statement(name));
        frontend::parse(&mut self.server.out, name, sql, types);
        self.server.owed.push(Ends::Parsed, Purpose::Own);
        if !self.server.visit.stand_ins.contains(&statement.name) {
            self.server.visit.stand_ins.push(name.into());
        }
    }

    /// Notes the statements of a Query or an Execute that has been sent.
    #[inline]
    pub(super) fn runs(&mut self, facts: &Facts) {
        self.request().runs(facts);
        if let Kind::Begin(begin) = facts.first {
            self.client.begin = begin;
        }
        let mut decides_what_follows = facts.copies_in;
        if let Some(effects) = &facts.effects {
            let deallocated = effects.prepared.iter().filter(|(verb, _)| *verb == Verb::Deallocate);
            self.server.visit.deallocating = deallocated.map(|(_, name)| name.clone()).collect();
            decides_what_follows |= effects.deallocates_all || !effects.prepared.is_empty();
        }
        if decides_what_follows {
            self.raise_barrier();
        }
    }

    /// Learns from a command tag what one of the client's statements has done.
    #[inline]
    pub(super) fn completed(&mut self, tag: &[u8]) {
        let server = &mut *self.server;
        match tag {
            b"COMMIT\0" | b"PREPARE TRANSACTION\0" => {
                server.requests.oldest().into_iter().for_each(|request| request.has_committed = true)
            }
            b"ROLLBACK\0" => server.visit.suspicion.rolled_back(),
            b"DEALLOCATE\0" => {
                if let Some(name) = server.visit.deallocating.pop_front() {
                    self.client.statements.set(&name, None);
                    server.visit.stand_ins.retain(|stand_in| *stand_in != name);
                }
            }
            b"DEALLOCATE ALL\0" | b"DISCARD ALL\0" => {
                self.client.statements.deallocate_all();
                server.prepared.clear();
                server.visit.stand_ins.clear();
                if tag == b"DISCARD ALL\0" {
                    server.visit.suspicion.pins = server.visit.suspicion.pins.without(DISCARDED);
                    server.foreign_sequences = false;
                }
            }
            _ => {}
        }
    }
}
