//! What an operator has paused.

use std::collections::BTreeSet;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Paused {
    pub all: bool,
    /// By the names that clients use.
    pub databases: BTreeSet<Box<[u8]>>,
}

impl Paused {
    pub const ALL: Self = Self { all: true, databases: BTreeSet::new() };

    pub fn covers(&self, database: &[u8]) -> bool {
        self.all || self.databases.contains(database)
    }

    pub fn covers_any(&self) -> bool {
        self.all || !self.databases.is_empty()
    }
}
