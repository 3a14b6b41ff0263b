//! Under which settings a backend has filled the caches that last until it ends, such as the types of a function's
//! variables. A client with another search path, role or time zone may need another connection.

use super::plans::Fingerprints;
use crate::postgres::catalog::LastingInputs;
use crate::postgres::session::state::Settings;
use crate::postgres::sql::CacheInputs;

#[derive(Default)]
pub struct LastingCaches {
    filled_under: Fingerprints,
    /// Another client than the present one has filled some.
    are_foreign: bool,
    inputs: LastingInputs,
    /// The fingerprint of the present client's settings.
    current: u64,
    /// Since it got the connection, it may have changed those for a transaction.
    is_in_doubt: bool,
    has_filled: bool,
}

impl LastingCaches {
    #[inline]
    pub fn hand_over(&mut self) {
        self.are_foreign = self.filled_under != Fingerprints::None;
    }

    /// A client with these `settings` gets the connection, in a database whose caches depend on these `inputs`.
    #[inline]
    pub fn begin(&mut self, settings: &Settings, inputs: LastingInputs) {
        (self.inputs, self.is_in_doubt, self.has_filled) = (inputs, false, false);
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
        self.are_foreign
    }

    /// Whether they may hold what the present client would not get, once it has made these `changes`.
    pub fn are_stale(&self, changes: CacheInputs) -> bool {
        let is_same = self.filled_under == Fingerprints::One(self.current);
        self.are_foreign && (!is_same || changes.intersects(self.inputs.transaction))
    }
}
