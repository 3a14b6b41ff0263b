//! The settings under which a statement was prepared, which gave its constants their meaning.

use std::sync::atomic::{AtomicU64, Ordering};

use super::literal;
use super::reported::Reported;
use super::settings::Settings;
use crate::postgres::sql::PARSER_SETTINGS;

#[derive(Clone, Debug)]
pub struct ParseContext {
    values: Settings,
    /// Statements share a copy on a server only if they have the same key.
    key: u64,
}

impl ParseContext {
    /// `is_in_doubt` says that the transaction may have set other values.
    pub fn new(sql: &[u8], settings: &Settings, reported: &Reported, is_in_doubt: bool) -> Self {
        static UNIQUE: AtomicU64 = AtomicU64::new(0);
        let values = values(settings, reported);
        let is_private = is_in_doubt || names_a_time(sql);
        Self { key: if is_private { UNIQUE.fetch_add(1, Ordering::Relaxed) } else { values.fingerprint() }, values }
    }

    pub fn size(&self) -> usize {
        self.values.size()
    }

    pub fn key(&self) -> u64 {
        self.key
    }

    pub fn is_in_force(&self, settings: &Settings, reported: &Reported) -> bool {
        self.values == values(settings, reported)
    }

    /// Two statements: one puts these settings in force, and one goes back to those before it.
    pub fn switch_sql(&self) -> [String; 2] {
        let set = |name: &str, value: &str| format!("pg_catalog.set_config('{name}', {value}, true)");
        let copy = |from: &str, to: &str| set(to, &format!("pg_catalog.current_setting('{from}')"));
        let enter = PARSER_SETTINGS.map(|name| {
            let value = self.values.get(name.as_bytes()).map_or("NULL".into(), literal);
            format!("{}, {}", copy(name, &format!("riprap.{name}")), set(name, &value))
        });
        let leave = PARSER_SETTINGS.map(|name| copy(&format!("riprap.{name}"), name));
        [enter, leave].map(|calls| format!("SELECT ARRAY[{}] IS NULL", calls.join(", ")))
    }
}

fn values(settings: &Settings, reported: &Reported) -> Settings {
    let value = |name: &[u8]| Some((name.into(), reported.get(name).or_else(|| settings.get(name))?.into()));
    Settings::new(PARSER_SETTINGS.iter().filter_map(|name| value(name.as_bytes())))
}

/// Whether `sql` may hold a constant such as `'now'`, which the server turns into a time when it parses it.
fn names_a_time(sql: &[u8]) -> bool {
    let is_time = |word: &[u8]| {
        ["now", "today", "tomorrow", "yesterday"].iter().any(|it| word.eq_ignore_ascii_case(it.as_bytes()))
    };
    // Each word comes with the byte after it, which for the function `now` is a parenthesis.
    let mut words = sql.split_inclusive(|byte| !byte.is_ascii_alphabetic()).filter_map(<[u8]>::split_last);
    words.any(|(next, word)| *next != b'(' && is_time(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_constant_names_a_time() {
        assert!(names_a_time(b"SELECT ' NOW'::date") && names_a_time(b"SELECT $$today 10:00$$::timestamp"));
        assert!(!names_a_time(b"SELECT now(), 'known' FROM t"));
    }
}
