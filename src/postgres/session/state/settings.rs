//! The settings by which a session differs from a new server connection.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::size::ALLOCATION;
use super::{application_name, literal};
use crate::postgres::defaults::Defaults;
use crate::postgres::sql::CacheInputs;
use crate::postgres::wire::startup::Parameter;

pub const ROLE: &[u8] = b"role";
pub const NO_ROLE: &[u8] = b"none";
pub const SESSION_AUTHORIZATION: &[u8] = b"session_authorization";
/// The value of a custom setting that was reset. It still exists, and only a server knows whether it
/// is now empty or has an extension's default. No real value holds a NUL.
const RESET: &[u8] = b"\0";

pub(super) static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
static NONE: LazyLock<Settings> = LazyLock::new(|| Settings::new([]));

/// Lower-case names with values in the server's encoding. It is immutable, and cheap to clone.
#[derive(Clone, Debug)]
pub struct Settings(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    sorted: Box<[Parameter]>,
    size: usize,
    fingerprint: u64,
    parser: u64,
    role: u64,
    search_path: u64,
    query_timeout: Option<Option<Duration>>,
    idle_timeout: Option<Option<Duration>>,
}

impl Settings {
    /// The last value of a name wins.
    pub fn new(values: impl IntoIterator<Item = Parameter>) -> Self {
        let values: BTreeMap<_, _> = values.into_iter().collect();
        let kinds = values.iter().map(|setting| (CacheInputs::of_setting(setting.0), setting));
        let inputs = Vec::from_iter(kinds.filter(|(kind, _)| !kind.is_empty()));
        let fingerprint_of = |kind| HASHER.hash_one(Vec::from_iter(inputs.iter().filter(|input| input.0 == kind)));
        Self(Arc::new(Inner {
            size: values.iter().map(|(name, value)| name.len() + value.len() + 2 * ALLOCATION).sum(),
            fingerprint: HASHER.hash_one(&values),
            parser: fingerprint_of(CacheInputs::FORMATS),
            role: fingerprint_of(CacheInputs::ROLE),
            search_path: fingerprint_of(CacheInputs::SEARCH_PATH),
            query_timeout: values.get(&b"statement_timeout"[..]).map(|value| timeout(value)),
            idle_timeout: values.get(&b"idle_in_transaction_session_timeout"[..]).map(|value| timeout(value)),
            sorted: values.into_iter().collect(),
        }))
    }

    pub fn get(&self, name: &[u8]) -> Option<&[u8]> {
        let index = self.0.sorted.binary_search_by(|(known, _)| (**known).cmp(name)).ok()?;
        Some(&self.0.sorted[index].1)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Parameter> {
        self.0.sorted.iter()
    }

    /// The memory that they hold.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// Whether the two are the same memory.
    #[inline]
    pub fn is_shared_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Equal settings have equal fingerprints.
    pub fn fingerprint(&self) -> u64 {
        self.0.fingerprint
    }

    /// A fingerprint of those that change what the text of a statement means.
    pub fn parser(&self) -> u64 {
        self.0.parser
    }

    /// A fingerprint of the role and the session authorization.
    pub fn role(&self) -> u64 {
        self.0.role
    }

    /// A fingerprint of the search path.
    pub fn search_path(&self) -> u64 {
        self.0.search_path
    }

    /// The client's own statement timeout if it has set one, which may be off.
    pub fn query_timeout(&self) -> Option<Option<Duration>> {
        self.0.query_timeout
    }

    /// The client's own idle timeout if it has set one, which may be off.
    pub fn idle_timeout(&self) -> Option<Option<Duration>> {
        self.0.idle_timeout
    }

    /// These, and the `others` that have no value here.
    pub fn or(&self, others: &[Parameter]) -> Self {
        let is_set = |(name, value): &&Parameter| **value != *RESET || others.iter().all(|other| other.0 != *name);
        Self::new(others.iter().chain(self.iter().filter(is_set)).cloned())
    }

    /// What `RESET ALL` leaves.
    pub fn identity(&self) -> Self {
        Self::new(self.iter().filter(|(name, _)| is_identity(name)).cloned())
    }

    /// What is left once the settings that `is_reset` picks have gone back to their `startup` values.
    pub fn reset(&self, startup: &Self, is_reset: impl Fn(&[u8]) -> bool) -> Self {
        let kept = self.iter().filter(|(name, _)| !is_reset(name)).cloned();
        let custom = self.iter().filter(|(name, _)| name.contains(&b'.')).map(|(name, _)| (name.clone(), RESET.into()));
        Self::new(custom.chain(startup.iter().filter(|(name, _)| is_reset(name)).cloned()).chain(kept))
    }

    /// Whether a server would report another value for this `parameter` under `other`.
    pub fn differs_in(&self, other: &Self, parameter: &[u8]) -> bool {
        let differs = |name: &[u8]| self.get(name) != other.get(name);
        match parameter {
            b"is_superuser" => differs(ROLE) || differs(SESSION_AUTHORIZATION),
            _ => differs(&parameter.to_ascii_lowercase()),
        }
    }

    /// The statement that gives `target` to a session with these settings and `defaults`, if they differ.
    #[inline]
    pub fn change_to(&self, target: &Self, defaults: &Defaults) -> Option<String> {
        (self != target).then(|| self.change_sql(target, defaults))
    }

    fn change_sql(&self, target: &Self, defaults: &Defaults) -> String {
        let mut steps: Vec<(&[u8], Option<&[u8]>)> = Vec::new();
        // The rest are set as the user who logged in, who may have more rights than its roles.
        if self.get(SESSION_AUTHORIZATION).is_some() {
            steps.push((SESSION_AUTHORIZATION, None));
        }
        let has_default_role = defaults.get(ROLE).is_some();
        if has_default_role || self.iter().any(|(name, _)| is_identity(name)) {
            steps.push((ROLE, has_default_role.then_some(NO_ROLE)));
        }
        // A value such as DateStyle's "ISO" changes only a part of the one before, so that goes first.
        let needs_reset = |name: &[u8], value: &[u8]| target.get(name).is_none_or(|new| new != value && !is_text(name));
        let stale = self.iter().filter(|(name, value)| !is_identity(name) && needs_reset(name, value));
        steps.extend(stale.map(|(name, _)| (&**name, None)));
        let fresh = target.iter().filter(|(name, value)| !is_identity(name) && self.get(name) != Some(value));
        steps.extend(fresh.map(|(name, value)| (&**name, Some(&**value).filter(|value| *value != RESET))));
        steps.extend(target.get(SESSION_AUTHORIZATION).map(|value| (SESSION_AUTHORIZATION, Some(value))));
        steps.extend(Some((ROLE, target.get(ROLE))).filter(|(_, role)| role.is_some() || has_default_role));
        // The usual change, which the server need not plan. Other values would each get an entry in pg_stat_statements.
        if let [(application_name::NAME, Some(name))] = steps[..] {
            return format!("SET application_name = {}", literal(name));
        }
        let calls: Vec<_> = steps.into_iter().map(|(name, value)| set_config(name, value)).collect();
        // An array is evaluated in order, and has no limit on its length as a select list has.
        format!("SELECT ARRAY[{}] IS NULL", calls.join(", "))
    }
}

fn is_identity(name: &[u8]) -> bool {
    name == ROLE || name == SESSION_AUTHORIZATION
}

/// Whether a new value owes nothing to the one before.
fn is_text(name: &[u8]) -> bool {
    name == application_name::NAME || name.contains(&b'.')
}

/// The call that sets `name` for the session, or resets it.
fn set_config(name: &[u8], value: Option<&[u8]>) -> String {
    format!("pg_catalog.set_config({}, {}, false)", literal(name), value.map_or("NULL".into(), literal))
}

impl Default for Settings {
    fn default() -> Self {
        NONE.clone()
    }
}

impl PartialEq for Settings {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || (self.0.fingerprint == other.0.fingerprint && self.0.sorted == other.0.sorted)
    }
}

/// A timeout as the server reads it: milliseconds unless it has a unit, and 0 for none.
pub fn timeout(value: &[u8]) -> Option<Duration> {
    let value = std::str::from_utf8(value).ok()?.trim();
    let number = value.trim_end_matches(char::is_alphabetic);
    let unit = match &value[number.len()..] {
        "us" => 0.001,
        "s" => 1e3,
        "min" => 60e3,
        "h" => 3600e3,
        "d" => 86_400e3,
        _ => 1.0,
    };
    let milliseconds = (number.trim().parse::<f64>().ok()? * unit).round() as u32;
    (milliseconds > 0).then(|| Duration::from_millis(milliseconds.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(pairs: &[(&str, &str)]) -> Settings {
        Settings::new(pairs.iter().map(|(name, value)| (name.as_bytes().into(), value.as_bytes().into())))
    }

    #[test]
    fn names_and_tenants_change_in_one_step_each() {
        let client = |name, tenant| settings(&[("application_name", name), ("app.tenant", tenant)]);
        let change = |to| client("a", "1").change_to(&to, &Defaults::default()).unwrap();
        assert_eq!(change(client("b'", "1")), r"SET application_name = E'b\x27'");
        assert_eq!(change(client("b", "2")).matches("set_config").count(), 2);
        assert!(change(client("a", "\0")).contains("(E'app.tenant', NULL, false)"));
    }

    #[test]
    fn the_role_is_dropped_first_and_taken_last() {
        let from = settings(&[("role", "a"), ("same", "1"), ("work_mem", "1"), ("zone", "1")]);
        let to = settings(&[("role", "a"), ("same", "1"), ("zone", "2")]);
        let sql = from
            .change_to(&to, &Defaults::default())
            .unwrap()
            .replace("pg_catalog.set_config", "")
            .replace(", false", "");
        assert_eq!(
            sql.replace("E'", "").replace('\'', ""),
            "SELECT ARRAY[(role, NULL), (work_mem, NULL), (zone, NULL), (zone, 2), (role, a)] IS NULL"
        );
        assert_eq!(to.change_to(&settings(&[("zone", "2"), ("same", "1"), ("role", "a")]), &Defaults::default()), None);
    }

    #[test]
    fn a_reset_goes_back_to_the_startup_values_and_leaves_custom_settings_defined() {
        let now = settings(&[("app.x", "1"), ("role", "a"), ("work_mem", "1"), ("zone", "2")]);
        let after = now.reset(&settings(&[("zone", "1")]), |name| name != ROLE);
        assert_eq!(after, settings(&[("app.x", "\0"), ("role", "a"), ("zone", "1")]));
        assert!(
            Settings::default()
                .change_to(&after, &Defaults::default())
                .unwrap()
                .contains("set_config(E'app.x', NULL, false)")
        );
    }

    #[test]
    fn timeouts_read_as_on_the_server() {
        let read = |value: &str| timeout(value.as_bytes()).map(|timeout| timeout.as_millis());
        assert_eq!(["250", "1.5s", "2 min", "0", "0s"].map(read), [Some(250), Some(1500), Some(120_000), None, None]);
    }
}
