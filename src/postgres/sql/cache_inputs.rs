//! The settings on which a backend's cached plans and compiled functions depend.

use super::PARSER_SETTINGS;

/// These change the results of functions that the planner calls ahead of time, and so what a cached plan gives.
const OUTPUT_SETTINGS: [&str; 7] = [
    "bytea_output",
    "default_text_search_config",
    "extra_float_digits",
    "lc_numeric",
    "lc_time",
    "quote_all_identifiers",
    "xmlbinary",
];

/// A set of kinds of setting. The low bits are for changes that outlast their statement, and the next for others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CacheInputs(u8);

impl CacheInputs {
    pub const NONE: Self = Self(0);
    /// The role and the session authorization.
    pub const ROLE: Self = Self(1);
    /// `TimeZone`, `DateStyle` and the others under which values are read and written.
    pub const FORMATS: Self = Self(1 << 1);
    pub const SEARCH_PATH: Self = Self(1 << 2);
    pub const ALL: Self = Self::ROLE.with(Self::FORMATS).with(Self::SEARCH_PATH);

    pub fn of_setting(name: &[u8]) -> Self {
        let is = |known: &str| name.eq_ignore_ascii_case(known.as_bytes());
        if is("role") || is("session_authorization") {
            Self::ROLE
        } else if is("search_path") {
            Self::SEARCH_PATH
        } else if PARSER_SETTINGS.into_iter().chain(OUTPUT_SETTINGS).any(is) {
            Self::FORMATS
        } else {
            Self::NONE
        }
    }

    pub const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn add(&mut self, other: Self) {
        *self = self.with(other);
    }

    pub fn intersects(self, other: Self) -> bool {
        self.kinds() & other.kinds() != 0
    }

    /// The same kinds, for changes that end with their statement or are only a guess.
    pub fn as_brief(self) -> Self {
        Self(self.kinds() << Self::ALL.0.count_ones())
    }

    pub fn without_brief(self) -> Self {
        Self(self.0 & Self::ALL.0)
    }

    fn kinds(self) -> u8 {
        (self.0 | self.0 >> Self::ALL.0.count_ones()) & Self::ALL.0
    }

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }
}
