//! Under which settings a backend has filled the caches that last until it ends, such as the types of a function's
//! variables. A client with another search path, role or time zone may need another connection.

use super::plans::Fingerprints;
use crate::postgres::catalog::LastingInputs;
use crate::postgres::session::state::Settings;
use crate::postgres::sql::CacheInputs;

#[derive(Default)]
pub struct LastingCaches {
    filled_under: Fingerprints,
    /// The same for those that were there when the present client got the connection from another.
    foreign: Fingerprints,
    inputs: LastingInputs,
    /// The fingerprint of the present client's settings.
    current: u64,
    /// Its transaction may have changed those.
    is_in_doubt: bool,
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
        (self.is_in_doubt, self.has_filled, self.needs_move) = (false, false, false);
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
        self.is_in_doubt |= changes.intersects(self.inputs.transaction);
    }

    pub fn note_fill(&mut self) {
        self.has_filled = true;
        self.filled_under = if self.is_in_doubt { Fingerprints::Several } else { self.filled_under.with(self.current) };
    }

    #[inline]
    pub fn are_foreign(&self) -> bool {
        self.foreign != Fingerprints::None
    }

    /// Whether they may hold what the present client would not get, once it has made these `changes`.
    pub fn are_stale(&self, changes: CacheInputs) -> bool {
        let is_same = self.foreign == Fingerprints::One(self.current) && !self.is_in_doubt;
        self.are_foreign() && (!is_same || changes.intersects(self.inputs.transaction))
    }

    pub fn ask_to_move(&mut self) {
        self.needs_move = true;
    }

    #[inline]
    pub fn needs_move(&self) -> bool {
        self.needs_move
    }
}
