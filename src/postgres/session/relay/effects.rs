//! What riprap does around a statement that may change the session.

use std::sync::atomic::Ordering;

use super::Relay;
use super::forward::Obstacle;
use crate::config::Mode;
use crate::postgres::session::Action;
use crate::postgres::session::state::{Ends, Purpose};
use crate::postgres::signal::Signal;
use crate::postgres::sql::{Effects, Facts, Kind, Pin, Pins, Verb};
use crate::postgres::wire::frontend::{self, NO_TYPES, Object};

/// Forgets the values that other clients drew from sequences, unless this transaction has drawn
/// one itself, which leaves a lock.
const FORGET_SEQUENCES: &str = "DO $$BEGIN IF NOT EXISTS (\
    SELECT FROM pg_catalog.pg_locks JOIN pg_catalog.pg_sequence ON seqrelid OPERATOR(pg_catalog.=) relation \
    WHERE pid OPERATOR(pg_catalog.=) pg_catalog.pg_backend_pid()) THEN DISCARD SEQUENCES; END IF; END$$";

/// Pins that the server cannot be asked about, and that `DISCARD ALL` ends.
const DISCARDED: Pins = Pins::of(&[Pin::Function, Pin::Sequence, Pin::UnknownSetting]);

impl Relay<'_> {
    /// Does what must come before a Query or a Bind with these `parameters`.
    #[inline]
    pub(super) fn prepare_for(&mut self, facts: &Facts, parameters: &[u8]) -> Result<(), Obstacle> {
        let Some(effects) = &facts.effects else {
            return if facts.creates {
                Ok(self.suspect(facts, parameters)?)
            } else {
                Ok(())
            };
        };
        // The command tags that say which statements are gone must be known to be this one's.
        let names_statements = effects.deallocates_all || !effects.prepared.is_empty();
        if names_statements && self.must_drain() {
            return Err(Obstacle::Hold);
        }
        self.suspect(facts, parameters)?;
        for (verb, name) in &effects.prepared {
            self.stand_in(*verb, name)?;
        }
        if self.server.suspicion.pins.contains(Pin::Sequence) {
            self.forget_foreign_sequences();
        }
        Ok(())
    }

    /// Notes what some SQL may do to the session, if the client may do it.
    pub(super) fn suspect(&mut self, facts: &Facts, parameters: &[u8]) -> Result<(), Signal> {
        let none = Effects::default();
        let effects = facts.effects.as_deref().unwrap_or(&none);
        let mut pins = self
            .server
            .suspicion
            .pins_of(effects, parameters, &self.client.settings);
        if facts.creates && self.client.settings.searches_temporary_schema() {
            pins.insert(Pin::TemporaryObject);
        }
        if !pins.is_empty() {
            self.reserve_pin()?;
        }
        if pins.contains(Pin::Sequence) {
            self.client
                .terms
                .reads_sequences
                .store(true, Ordering::Relaxed);
        }
        self.server
            .suspicion
            .note(effects, pins, parameters, &self.client.settings);
        // The next request must see startup values restored, and be read in the right dialect.
        self.request().exclusive |=
            !effects.settings.is_empty() || !pins.is_empty() || effects.sets_parser;
        effects
            .vacates
            .iter()
            .for_each(|database| self.client.act(Action::Vacate(database.clone())));
        Ok(())
    }

    pub(super) fn reserve_pin(&mut self) -> Result<(), Signal> {
        if self.server.pin_slot.is_none() && self.client.terms.mode == Mode::Auto {
            self.server.pin_slot = Some(
                self.client
                    .terms
                    .pins
                    .take()
                    .ok_or_else(Signal::pin_limit)?,
            );
        }
        Ok(())
    }

    pub(super) fn forget_foreign_sequences(&mut self) {
        if self.server.foreign_sequences {
            let name = self.server.prepared.new_name();
            self.prefix(&name, FORGET_SEQUENCES, Purpose::ForgetSequences);
        }
    }

    /// Where SQL names a statement that goes by an alias, puts one on the server under that name.
    fn stand_in(&mut self, verb: Verb, name: &[u8]) -> Result<(), Signal> {
        let aliased = self
            .client
            .statements
            .get(name)
            .filter(|statement| !statement.verbatim);
        let Some(statement) = aliased.cloned() else {
            return Ok(());
        };
        let (sql, types) = match (verb, &statement.sql) {
            (Verb::Execute, Some(sql)) => {
                self.suspect(&statement.facts, &[])?;
                (&**sql, statement.parameter_types())
            }
            _ => (&b""[..], NO_TYPES),
        };
        self.request().exclusive = true;
        frontend::close(&mut self.server.out, Object::Statement(name));
        frontend::parse(&mut self.server.out, name, sql, types);
        self.server.owed.push(Ends::Parsed, Purpose::Own);
        if !self.server.stand_ins.contains(&statement.name) {
            self.server.stand_ins.push(name.into());
        }
        Ok(())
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
            let deallocated = effects
                .prepared
                .iter()
                .filter(|(verb, _)| *verb == Verb::Deallocate);
            self.server.deallocating = deallocated.map(|(_, name)| name.clone()).collect();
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
            b"COMMIT\0" | b"PREPARE TRANSACTION\0" => server
                .requests
                .front_mut()
                .into_iter()
                .for_each(|request| request.has_committed = true),
            b"ROLLBACK\0" => server.suspicion.rolled_back(),
            b"DEALLOCATE\0" => {
                if let Some(name) = server.deallocating.pop_front() {
                    self.client.statements.set(&name, None);
                    server.stand_ins.retain(|stand_in| *stand_in != name);
                }
            }
            b"DEALLOCATE ALL\0" | b"DISCARD ALL\0" => {
                self.client.statements.deallocate_all();
                server.prepared.clear();
                server.stand_ins.clear();
                if tag == b"DISCARD ALL\0" {
                    server.suspicion.pins = server.suspicion.pins.without(DISCARDED);
                    server.foreign_sequences = false;
                }
            }
            _ => {}
        }
    }
}
