//! What a database's own code may do to a session.
//!
//! A [`Survey`] reads the system catalogs. [`objects`] turns each row into edges of a [`graph`], which says what runs
//! what. The closure of that graph is an [`Index`], in which the lexer looks up the names that a statement uses.

mod extensions;
mod folding;
mod graph;
mod objects;
mod settings;
mod survey;
#[cfg(test)]
pub mod tests;
mod tree;
mod variables;

use std::sync::Arc;

use super::sql::{self, Behaviour, CacheInputs, Dialect, Facts, Index, LoginTriggers, Name, PinOn, Scanner, Use};
pub use folding::Folded;
use survey::Version;
pub use survey::{Progress, Survey};

/// Immutable: a survey that finds a change makes a new one. The default has no effects and lacks no name.
#[derive(Debug, Default)]
pub struct Catalog {
    index: Option<Arc<Index>>,
    digest: u64,
    hazards: Hazards,
    custom_settings: Vec<Box<[u8]>>,
    failure: Option<String>,
    /// The state of the database that it describes.
    version: Option<Version>,
}

/// What the database's code may do that no name in a statement shows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hazards {
    /// It may leave a session in a state that `DISCARD ALL` does not put right.
    pub outlives_reset: bool,
    /// Binding a parameter to one of the database's own types may set state, as a domain's check can.
    pub has_stateful_type: bool,
    /// What a cached plan may hold of one client's session.
    pub folded: Folded,
    pub lasting_inputs: LastingInputs,
    /// It may list or change a session's channels, at any point of a transaction.
    pub uses_channels: bool,
}

/// The settings on which a cache may depend that lasts as long as the backend.
#[derive(Clone, Copy, Debug, Default)]
pub struct LastingInputs {
    pub session: CacheInputs,
    /// Those that count even if they are set only for a transaction. riprap does not learn such a value, so the
    /// connection then serves no other client.
    pub transaction: CacheInputs,
}

impl LastingInputs {
    fn with(self, other: Self) -> Self {
        Self { session: self.session.with(other.session), transaction: self.transaction.with(other.transaction) }
    }
}

impl Catalog {
    /// Takes the place of a catalog that could not be read. Any statement that can run code may then do anything, and
    /// may leave state that `outlives_reset` if the database has code that can.
    fn unreadable(reason: String, outlives_reset: bool) -> Self {
        let every_statement = (Name::STATEMENT, Use::Call, Behaviour::unreadable());
        let lasting = extensions::LASTING.iter().map(|name| (Name::of(name), Use::Call, extensions::behaviour(name)));
        let globals = if outlives_reset { Behaviour::keeping_globals() } else { Behaviour::default() };
        let reachable = (Name::UNREADABLE, Use::Call, Behaviour::reaching_anything().and(&globals));
        let lasting_inputs = LastingInputs { session: CacheInputs::SEARCH_PATH, transaction: CacheInputs::NONE };
        Self {
            index: Some(Arc::new(Index::partial(lasting.chain([every_statement, reachable])))),
            digest: u64::MAX - u64::from(outlives_reset),
            hazards: Hazards { outlives_reset, folded: Folded::Anything, lasting_inputs, ..Hazards::default() },
            failure: Some(reason),
            ..Self::default()
        }
    }

    /// Why the catalog is unreadable, if it is.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    /// Whether the next survey can tell from a fingerprint that nothing has changed.
    pub fn has_fingerprint(&self) -> bool {
        self.version.is_some()
    }

    /// The facts of `sql`, with those of the code that it may run.
    pub fn scan(&self, sql: &[u8], dialect: Dialect, pin_on: &PinOn) -> Facts {
        sql::scan_with(sql, dialect, pin_on, self.index.as_ref())
    }

    /// [`Self::scan`] for SQL that arrives in pieces.
    pub fn scanner(&self, dialect: Dialect, pin_on: &PinOn) -> Scanner {
        Scanner::with(dialect, pin_on, self.index.as_ref())
    }

    /// What a statement that uses these names may do. Those that this catalog lacks too come back as unseen.
    pub fn facts_of(&self, names: &[Box<[u8]>]) -> Facts {
        self.index.as_ref().map(|index| sql::facts_of(names, index)).unwrap_or_default()
    }

    /// Differs between catalogs whose code may do different things to a session. Harmless objects do not count.
    pub fn digest(&self) -> u64 {
        self.digest
    }

    pub fn hazards(&self) -> Hazards {
        self.hazards
    }

    pub fn login_triggers(&self) -> Option<LoginTriggers<'_>> {
        LoginTriggers::of(self.index.as_ref()?)
    }

    /// The custom settings that the database's code mentions, in lower case. There are at most 256.
    pub fn custom_settings(&self) -> &[Box<[u8]>] {
        &self.custom_settings
    }
}
