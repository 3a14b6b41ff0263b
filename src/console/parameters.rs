//! The session parameters that drivers expect of any Postgres server. The console's never change.

/// A version that drivers and psql support, since some refuse PgBouncer's.
const SERVER_VERSION: &str = concat!("14.0 (riprap ", env!("CARGO_PKG_VERSION"), ")");

/// What a client is told at login.
pub const REPORTED: [(&str, &str); 9] = [
    ("server_version", SERVER_VERSION),
    ("client_encoding", "UTF8"),
    ("server_encoding", "UTF8"),
    ("DateStyle", "ISO, MDY"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("integer_datetimes", "on"),
    ("standard_conforming_strings", "on"),
    ("is_superuser", "on"),
];

const UNREPORTED: [(&str, &str); 5] = [
    ("transaction_isolation", "read committed"),
    ("default_transaction_isolation", "read committed"),
    ("transaction_read_only", "off"),
    ("default_transaction_read_only", "off"),
    ("extra_float_digits", "1"),
];

/// Further names that drivers set, and the first words of `SET TIME ZONE` and its like.
const IGNORED: [&str; 12] = [
    "application_name",
    "bytea_output",
    "client_min_messages",
    "default_transaction_deferrable",
    "idle_in_transaction_session_timeout",
    "lock_timeout",
    "search_path",
    "statement_timeout",
    "characteristics",
    "names",
    "time",
    "transaction",
];

/// A parameter's name and value.
pub fn find(name: &str) -> Option<(&'static str, &'static str)> {
    REPORTED.into_iter().chain(UNREPORTED).find(|(known, _)| known.eq_ignore_ascii_case(name))
}

/// Whether a `SET` of `name` may succeed without effect. That of a pooler's setting must not.
pub fn may_be_set(name: &str) -> bool {
    find(name).is_some() || IGNORED.iter().any(|known| known.eq_ignore_ascii_case(name))
}
