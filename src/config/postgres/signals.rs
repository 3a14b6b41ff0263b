//! `[postgres.signals]`: another SQLSTATE for a reason, to suit a driver's retry rules.

use std::collections::BTreeMap;

use crate::config::read::Section;

const REASONS: [&str; 16] = [
    "pool_timeout",
    "unavailable",
    "query_timeout",
    "transaction_lost",
    "outcome_unknown",
    "session_lost",
    "pin_limit",
    "shutdown",
    "lock_not_available",
    "deadlock_detected",
    "serialization_failure",
    "insufficient_resources",
    "disk_full",
    "out_of_memory",
    "too_many_connections",
    "configuration_limit_exceeded",
];

pub fn read(section: &mut Section) -> BTreeMap<String, String> {
    let overridden = |reason: &str| {
        let code: String = section.optional(reason)?;
        section.ensure(
            code.len() == 5 && code.bytes().all(|b| b.is_ascii_digit() || b.is_ascii_uppercase()),
            reason,
            r#"write a SQLSTATE of five digits or capital letters, such as "08007""#,
        );
        section.ensure(
            !["00", "01", "02"].iter().any(|class| code.starts_with(class)),
            reason,
            "classes 00, 01 and 02 are not errors; write a SQLSTATE of another class",
        );
        Some((reason.to_owned(), code))
    };
    REASONS.into_iter().filter_map(overridden).collect()
}
