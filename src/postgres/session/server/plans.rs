//! Under which settings a connection's cached plans were made, and so whether another client may use them.

use crate::postgres::catalog::Folded;
use crate::postgres::session::state::Settings;
use crate::postgres::sql::CacheInputs;

#[derive(Default)]
pub struct CachedPlans {
    /// Some were made by another client than the present one.
    are_foreign: bool,
    /// The present client has taken a role or a setting under which they may hold too much.
    is_discard_due: bool,
    parser: Fingerprints,
    role: Fingerprints,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Fingerprints {
    #[default]
    None,
    One(u64),
    Several,
}

impl Fingerprints {
    #[inline]
    pub fn with(self, fingerprint: u64) -> Self {
        match self {
            Self::None => Self::One(fingerprint),
            Self::One(known) if known == fingerprint => self,
            _ => Self::Several,
        }
    }
}

impl CachedPlans {
    #[inline]
    pub fn hand_over(&mut self) {
        (self.are_foreign, self.is_discard_due) = (true, false);
    }

    /// A client with these `settings` begins to use the connection.
    #[inline]
    pub fn note(&mut self, settings: &Settings) {
        (self.parser, self.role) = (self.parser.with(settings.parser()), self.role.with(settings.role()));
    }

    pub fn note_change(&mut self, changes: CacheInputs) {
        for (kind, known) in [(CacheInputs::FORMATS, &mut self.parser), (CacheInputs::ROLE, &mut self.role)] {
            if changes.intersects(kind) {
                *known = Fingerprints::Several;
            }
        }
    }

    /// The present client is about to make these `changes`, in a database whose plans hold this much.
    pub fn expect_change(&mut self, changes: CacheInputs, folded: Folded) {
        let matters = |kind, least| changes.intersects(kind) && folded >= least;
        self.is_discard_due |= self.are_foreign
            && (matters(CacheInputs::ROLE, Folded::Role) || matters(CacheInputs::FORMATS, Folded::Constants));
    }

    /// Whether they must be discarded before the next statement that uses data.
    #[inline]
    pub fn is_discard_due(&self) -> bool {
        self.is_discard_due
    }

    pub fn discarded(&mut self) {
        // In the middle of a client's work, its changes are still in force.
        let (parser, role) = if self.is_discard_due { (self.parser, self.role) } else { Default::default() };
        *self = Self { parser, role, ..Self::default() };
    }

    /// Whether one may hold a value that a client with the `wanted` settings would not get. The connection has the
    /// `latest` settings.
    #[inline]
    pub fn are_stale(&self, folded: Folded, latest: &Settings, wanted: &Settings) -> bool {
        let differs = |known: Fingerprints, latest, wanted| known.with(latest).with(wanted) == Fingerprints::Several;
        self.are_foreign
            && (folded == Folded::Anything
                || (folded >= Folded::Role && differs(self.role, latest.role(), wanted.role()))
                || (folded >= Folded::Constants && differs(self.parser, latest.parser(), wanted.parser())))
    }
}
