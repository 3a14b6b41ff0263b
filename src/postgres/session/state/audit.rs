//! Asking the server what became of the session, where the lexer has only suspected.
//!
//! The SQL runs under the client's own search path and encoding, so it qualifies every name and
//! returns values in hex.

use std::collections::BTreeMap;

use super::settings::{ROLE, SESSION_AUTHORIZATION, set_config};
use super::suspicion::Suspect;
use super::{Settings, Suspicion, literal};
use crate::postgres::sql::{Pin, Pins};
use crate::postgres::wire::backend::Row;

const IS: &str = "OPERATOR(pg_catalog.=)";
const SETTING_NAME: &str = "pg_catalog.lower(name COLLATE pg_catalog.\"C\")";

/// A question about a client's session, and the reading of its answer.
pub struct Audit<'a> {
    pub suspicion: &'a Suspicion,
    pub startup: &'a Settings,
    /// As they were before the suspect statements.
    pub settings: &'a Settings,
    pub user: &'a [u8],
}

pub struct Findings {
    /// What the server connection has now.
    pub actual: Settings,
    /// What the client should have: the same, and startup values where it reset them.
    pub wanted: Settings,
    pub pins: Pins,
    /// The connection may have state that the audit could not see.
    pub blind: bool,
}

impl Audit<'_> {
    /// Statements whose rows are a kind, a name and a value. Empty if there is nothing to ask.
    pub fn sql(&self) -> String {
        let mut statements = Vec::new();
        let asked = || self.suspicion.settings.iter().filter(|(name, suspect)| self.must_ask(name, **suspect));
        // Only pg_settings knows whether a SET took effect, but it is slow and lacks custom names.
        // Those need it only after an error, in case an extension owns the name and refused it.
        let listed = asked().filter(|(name, _)| !is_unlisted(name) || self.suspicion.saw_error);
        let listed: Vec<_> = listed.map(|(name, _)| literal(name)).collect();
        if !listed.is_empty() {
            statements.push(format!(
                "SELECT 'listed', {}, CASE WHEN source {IS} 'session' THEN {} END \
                 FROM pg_catalog.pg_settings WHERE {SETTING_NAME} {IS} ANY (ARRAY[{}])",
                hex(SETTING_NAME),
                hex("setting"),
                listed.join(", "),
            ));
        }
        let unlisted = asked().filter(|(name, _)| is_unlisted(name)).map(|(name, _)| format!("({})", literal(name)));
        let unlisted: Vec<_> = unlisted.collect();
        if !unlisted.is_empty() {
            statements.push(format!(
                "SELECT 'unlisted', {}, {} FROM (VALUES {}) AS asked (name)",
                hex("name"),
                hex("pg_catalog.current_setting(name, true)"),
                unlisted.join(", "),
            ));
        }
        for (pin, evidence) in self.suspicion.pins.iter().filter_map(|pin| Some((pin, evidence(pin)?))) {
            let name = ::hex::encode(pin.name());
            statements.push(format!("SELECT 'pin', '{name}', '' FROM pg_catalog.{evidence} LIMIT 1"));
        }
        statements.join("; ")
    }

    pub fn read(&self, rows: &[Row]) -> Findings {
        let unhex = |column: &Option<Vec<u8>>| ::hex::decode(column.as_ref()?).ok();
        let answers: BTreeMap<_, _> = rows
            .iter()
            .filter_map(|row| match &row[..] {
                [Some(kind), name, value] => Some(((&kind[..], unhex(name)?), unhex(value))),
                _ => None,
            })
            .collect();
        let answer = |kind: &'static str, name: &[u8]| answers.get(&(kind.as_bytes(), name.to_vec())).cloned();

        let holds = |pin: &Pin| evidence(*pin).is_none() || answer("pin", pin.name().as_bytes()).is_some();
        let mut pins = Pins::of(&self.suspicion.pins.iter().filter(holds).collect::<Vec<_>>());
        let mut blind = pins.contains(Pin::UnknownSetting) && self.suspicion.unknown_undone;
        if blind {
            pins.remove(Pin::UnknownSetting);
        }

        let mut actual: BTreeMap<_, _> = self.settings.iter().cloned().collect();
        for (name, &suspect) in &self.suspicion.settings {
            let value = match (answer("listed", name), answer("unlisted", name)) {
                _ if !self.must_ask(name, suspect) => None,
                (Some(value), _) => value,
                (None, Some(value)) => value.filter(|value| !self.is_unset(name, value, suspect)),
                // No such setting, or one that this role may not see. Unless the role has
                // changed since, the client cannot have set it.
                (None, None) if !suspect.was_set || !self.changes_role() => continue,
                (None, None) if self.suspicion.saw_error => {
                    blind = true;
                    continue;
                }
                (None, None) => {
                    pins.insert(Pin::UnknownSetting);
                    continue;
                }
            };
            match value {
                Some(value) => actual.insert(name.clone(), value.into()),
                None => actual.remove(name),
            };
        }
        let wanted = Settings::new(self.startup.iter().cloned().chain(actual.clone()));
        Findings { actual: Settings::new(actual), wanted, pins, blind }
    }

    /// A setting that had its startup value, and was at most reset, is to have it again either way.
    fn must_ask(&self, name: &[u8], suspect: Suspect) -> bool {
        let is_new_custom = name.contains(&b'.') && self.startup.get(name).is_none();
        suspect.was_set || is_new_custom || self.settings.get(name) != self.startup.get(name)
    }

    fn is_unset(&self, name: &[u8], value: &[u8], suspect: Suspect) -> bool {
        let has_startup_value = self.startup.get(name).is_some();
        // A custom setting that was reset still exists, as it must on the next connection.
        value == unset_value(name, self.user)
            && if has_startup_value { suspect.reset_last } else { !name.contains(&b'.') }
    }

    fn changes_role(&self) -> bool {
        [ROLE, SESSION_AUTHORIZATION].iter().any(|name| self.suspicion.settings.contains_key(*name))
    }
}

/// Statements that give back their `startup` values to the settings that have been reset.
/// They are for use inside a transaction, and a rollback undoes them along with the reset.
pub fn restoration(suspicion: &Suspicion, startup: &Settings, user: &[u8]) -> Option<String> {
    let restore = |(name, value): &(Box<[u8]>, Box<[u8]>)| {
        let suspect = suspicion.settings.get(name).filter(|suspect| suspect.was_reset)?;
        let (call, quoted) = (set_config(name, Some(value)), literal(name));
        if is_unlisted(name) {
            let unset = literal(unset_value(name, user));
            let sql = format!("SELECT {call} WHERE pg_catalog.current_setting({quoted}, true) {IS} {unset}");
            suspect.reset_last.then_some(sql)
        } else {
            let is_reset = format!("{SETTING_NAME} {IS} {quoted} AND NOT source {IS} 'session'");
            Some(format!("SELECT {call} FROM pg_catalog.pg_settings WHERE {is_reset}"))
        }
    };
    let statements: Vec<_> = startup.iter().filter_map(restore).collect();
    (!statements.is_empty()).then(|| statements.join("; "))
}

fn is_unlisted(name: &[u8]) -> bool {
    name.contains(&b'.') || name == ROLE || name == SESSION_AUTHORIZATION
}

/// How a setting that pg_settings does not list reads after a reset.
fn unset_value<'a>(name: &[u8], user: &'a [u8]) -> &'a [u8] {
    match name {
        ROLE => b"none",
        SESSION_AUTHORIZATION => user,
        _ => b"",
    }
}

/// A relation that has rows for as long as the state behind `pin` exists.
fn evidence(pin: Pin) -> Option<String> {
    Some(match pin {
        Pin::Listen => "pg_listening_channels()".into(),
        Pin::AdvisoryLock => {
            format!("pg_locks WHERE locktype {IS} 'advisory' AND pid {IS} pg_catalog.pg_backend_pid()")
        }
        Pin::TemporaryObject => format!(
            "pg_depend WHERE refclassid {IS} 'pg_catalog.pg_namespace'::pg_catalog.regclass \
             AND refobjid {IS} pg_catalog.pg_my_temp_schema()"
        ),
        Pin::HeldCursor => "pg_cursors WHERE is_holdable".into(),
        Pin::SqlPrepare => "pg_prepared_statements WHERE from_sql".into(),
        Pin::Load | Pin::Function | Pin::Sequence | Pin::UnknownSetting | Pin::LargeStatement => {
            return None;
        }
    })
}

fn hex(text: &str) -> String {
    format!("pg_catalog.encode(pg_catalog.convert_to({text}, pg_catalog.getdatabaseencoding()), 'hex')")
}
