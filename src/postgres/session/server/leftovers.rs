//! What clients may have left on a connection that no state sync can list.

use std::mem;
use std::time::Instant;

use super::lasting::LastingCaches;
use super::plans::CachedPlans;
use crate::postgres::sql::{CacheInputs, Draws, Facts};

/// Which kinds of state may have been left.
#[derive(Clone, Copy, Default)]
pub struct Kinds {
    /// Values of `lastval()` and `currval()`.
    pub sequences: bool,
    /// Custom settings whose names riprap does not know.
    pub settings: bool,
    /// Whatever code may have left that the catalog did not know of.
    pub unnoticed: bool,
    /// The global variables of a procedural language.
    pub globals: bool,
    /// The buffers for temporary tables, after which `temp_buffers` cannot change.
    pub temporary: bool,
}

#[derive(Default)]
pub struct Leftovers {
    /// The id of the latest client, and which of that client's checkouts it was.
    last_checkout: Option<(u64, u64)>,
    own: Kinds,
    /// The latest client is better off with this connection than with another.
    is_reserved: bool,
    foreign: Kinds,
    /// When another client last used the connection.
    foreign_until: Option<Instant>,
    plans: CachedPlans,
    lasting: LastingCaches,
}

impl Leftovers {
    pub fn last_client(&self) -> Option<u64> {
        self.last_checkout.map(|last| last.0)
    }

    /// A client that has had `checkouts` before gets the connection, which was `last_used` then.
    /// After a checkout elsewhere, even its own leftovers here are out of date.
    #[inline]
    pub fn attach(&mut self, client: u64, checkouts: u64, last_used: Instant) {
        if self.last_checkout.replace((client, checkouts + 1)).is_some_and(|last| last != (client, checkouts)) {
            self.hand_over(last_used);
        }
    }

    #[inline]
    fn hand_over(&mut self, now: Instant) {
        let (own, foreign) = (mem::take(&mut self.own), &mut self.foreign);
        self.plans.hand_over();
        self.lasting.hand_over();
        foreign.sequences |= own.sequences;
        foreign.settings |= own.settings;
        foreign.globals |= own.globals;
        foreign.temporary |= own.temporary;
        (self.foreign_until, self.is_reserved) = (Some(now), false);
    }

    /// The client is gone.
    pub fn leave(&mut self, now: Instant) {
        self.hand_over(now);
        self.last_checkout = None;
    }

    pub fn discarded_all(&mut self) {
        (self.foreign.sequences, self.foreign.settings, self.foreign.unnoticed) = (false, false, false);
        self.discarded_plans();
    }

    /// The present client runs SQL with these `facts`, which `may_do_more` with sequences and temporary tables.
    #[inline]
    pub fn note(&mut self, facts: &Facts, may_do_more: bool) {
        self.own.sequences |= may_do_more || facts.draws != Draws::Nothing;
        self.own.temporary |= may_do_more || facts.uses_temporary;
        self.note_change(facts.changes);
        if facts.fills_lasting_cache {
            self.lasting.note_fill(facts.defers);
        }
        if let Some(effects) = facts.effects.as_ref().filter(|it| it.runs_unreadable || it.keeps_globals) {
            self.note_unreadable(effects.keeps_globals);
        }
    }

    pub fn note_change(&mut self, changes: CacheInputs) {
        self.plans.note_change(changes);
        self.lasting.note_change(changes);
    }

    pub fn note_unreadable(&mut self, keeps_globals: bool) {
        self.own.globals |= keeps_globals;
        (self.own.sequences, self.own.settings, self.own.temporary) = (true, true, true);
        self.plans.note_change(CacheInputs::ROLE);
    }

    /// Earlier clients may have run code that the catalog did not know of, and whose state perhaps `outlives_reset`.
    pub fn note_unnoticed(&mut self, outlives_reset: bool) {
        (self.foreign.unnoticed, self.foreign.globals) = (true, self.foreign.globals || outlives_reset);
    }

    /// The client may yet call `lastval()`.
    pub fn reserve_if_drawn(&mut self) {
        self.is_reserved |= self.own.sequences;
    }

    pub fn discarded_sequences(&mut self) {
        self.foreign.sequences = false;
    }

    pub fn discarded_plans(&mut self) {
        self.plans.discarded();
    }

    #[inline]
    pub fn plans(&mut self) -> &mut CachedPlans {
        &mut self.plans
    }

    #[inline]
    pub fn lasting(&mut self) -> &mut LastingCaches {
        &mut self.lasting
    }

    #[inline]
    pub fn needs_move(&self) -> bool {
        self.lasting.needs_move()
    }

    pub fn reset_settings(&mut self) {
        self.foreign.settings = false;
    }

    /// What the present client must not meet.
    pub fn foreign(&self) -> Kinds {
        self.foreign
    }

    #[inline]
    pub fn is_reserved_against(&self, client: u64) -> bool {
        (self.is_reserved || self.own.globals) && self.last_client() != Some(client)
    }

    pub fn has_globals(&self) -> bool {
        self.own.globals
    }

    pub fn was_shared_since(&self, since: Instant) -> bool {
        self.foreign_until >= Some(since)
    }
}
