//! Under which search path and role a backend has filled the caches that last until it ends, such as the types of a
//! function's variables. A client with another path or role needs another connection.

use super::plans::Fingerprints;
use crate::postgres::session::state::Settings;
use crate::postgres::sql::CacheInputs;

#[derive(Default)]
pub struct LastingCaches {
    filled_under: Fingerprints,
    /// Another client than the present one has filled some.
    are_foreign: bool,
    /// What is in force. It is `Several` once the client may have changed one of the `inputs`.
    current: Fingerprints,
    inputs: CacheInputs,
}

impl LastingCaches {
    #[inline]
    pub fn hand_over(&mut self) {
        self.are_foreign = self.filled_under != Fingerprints::None;
    }

    /// A client with these `settings` gets the connection, in a database whose caches depend on these `inputs`.
    #[inline]
    pub fn begin(&mut self, settings: &Settings, inputs: CacheInputs) {
        (self.current, self.inputs) = (Fingerprints::One(settings.search_path()), inputs);
    }

    pub fn note_change(&mut self, changes: CacheInputs) {
        if changes.intersects(self.inputs) {
            self.current = Fingerprints::Several;
        }
    }

    pub fn note_fill(&mut self) {
        self.filled_under = match self.current {
            Fingerprints::One(current) => self.filled_under.with(current),
            _ => Fingerprints::Several,
        };
    }

    #[inline]
    pub fn are_foreign(&self) -> bool {
        self.are_foreign
    }

    /// Whether they may hold what the present client would not get, once it has made these `changes`.
    pub fn are_stale(&self, changes: CacheInputs) -> bool {
        let is_same = self.current == self.filled_under && self.current != Fingerprints::Several;
        self.are_foreign && (!is_same || changes.intersects(self.inputs))
    }
}
