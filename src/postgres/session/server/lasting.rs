//! Under which settings a backend has filled the caches that last until it ends, such as the types of a function's
//! variables. A client with another search path, role or time zone may need another connection.

use super::plans::Fingerprints;
use crate::postgres::catalog::LastingInputs;
use crate::postgres::session::state::Settings;
use crate::postgres::sql::{CacheInputs, Facts};

#[derive(Default)]
pub struct LastingCaches {
    filled_under: Fingerprints,
    /// The same for those that were there when the present client got the connection from another.
    foreign: Fingerprints,
    inputs: LastingInputs,
    /// The fingerprint of the present client's settings.
    current: u64,
    /// Which of those its transaction may have changed.
    changed: CacheInputs,
    /// The transaction has left a cursor or a deferred trigger that may fill some at any later statement.
    is_pending: bool,
    has_filled: bool,
    /// Its next statement would use stale ones, and waits for the transaction to move to another connection.
    needs_move: bool,
}

impl LastingCaches {
    #[inline]
    pub fn hand_over(&mut self) {
        (self.foreign, self.needs_move) = (self.filled_under, false);
    }

    /// A client with these `settings` gets the connection, in a database whose caches depend on these `inputs`.
    #[inline]
    pub fn begin(&mut self, settings: &Settings, inputs: LastingInputs) {
        self.inputs = inputs;
        self.between_transactions(settings);
    }

    #[inline]
    pub fn between_transactions(&mut self, settings: &Settings) {
        (self.changed, self.is_pending, self.has_filled, self.needs_move) = Default::default();
        self.note_settings(settings);
    }

    /// The client has these `settings`, and may have had them for some time.
    #[inline]
    pub fn note_settings(&mut self, settings: &Settings) {
        let of = |kind, fingerprint| if self.inputs.session.intersects(kind) { fingerprint } else { 0 };
        self.current = settings.search_path()
            ^ of(CacheInputs::ROLE, settings.role())
            ^ of(CacheInputs::FORMATS, settings.parser());
        if self.has_filled {
            self.filled_under = self.filled_under.with(self.current);
        }
    }

    pub fn note_change(&mut self, changes: CacheInputs) {
        self.changed.add(changes);
        // A portal that is bound but not finished can also run the code later.
        if self.has_filled && self.matter(if self.is_pending { changes } else { changes.without_brief() }) {
            self.filled_under = Fingerprints::Several;
        }
    }

    pub fn note_fill(&mut self, defers: bool) {
        (self.has_filled, self.is_pending) = (true, self.is_pending || defers);
        self.filled_under =
            if self.matter(self.changed) { Fingerprints::Several } else { self.filled_under.with(self.current) };
    }

    #[inline]
    pub fn are_foreign(&self) -> bool {
        self.foreign != Fingerprints::None
    }

    /// Whether they may hold what the present client would not get, once it has made these `changes`.
    pub fn are_stale(&self, changes: CacheInputs) -> bool {
        self.are_foreign() && (self.foreign != Fingerprints::One(self.current) || self.matter(changes))
    }

    /// Whether stale ones would be used if a statement with these `facts` and further `changes` ran next. Finding so
    /// can cost the client its transaction, so a brief change counts only if the code is known to run under it.
    pub fn would_be_stale(&self, facts: &Facts, changes: CacheInputs) -> bool {
        let own = if facts.fills_under_clause { facts.changes } else { facts.changes.without_brief() };
        (facts.fills_lasting_cache || self.is_pending)
            && self.are_stale(own.with(changes).with(self.changed.without_brief()))
    }

    fn matter(&self, changes: CacheInputs) -> bool {
        changes.intersects(self.inputs.transaction)
    }

    pub fn ask_to_move(&mut self) {
        self.needs_move = true;
    }

    #[inline]
    pub fn needs_move(&self) -> bool {
        self.needs_move
    }
}
