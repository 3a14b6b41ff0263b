//! What a login finds out about its role, its database and their defaults, with the rights of an ordinary user.

use super::connection::DialError;
use super::position::Position;
use super::queries::{Answer, Queries, if_allowed, values};
use crate::postgres::continuity;
use crate::postgres::defaults::{Listed, Reading};
use crate::postgres::wire::backend::Row;
use crate::postgres::wire::{Notice, text};

/// The backend's own entry has the ids that it logged in with, whatever has been renamed since.
const BACKEND: &str = "SELECT own.usesysid, own.datid, quote_ident(current_user)::regrole::oid, \
    encode(timestamptz_send(pg_conf_load_time()), 'hex'), \
    (SELECT string_agg(pid::text, ' ') FROM pg_stat_get_activity(NULL) \
        WHERE usesysid = own.usesysid AND datid = own.datid HAVING count(*) <= 5000) \
    FROM pg_stat_get_activity(pg_backend_pid()) own";
const USER: &str = "quote_ident(session_user)::regrole::oid";
const APPLIES: &str = "setrole IN (0, quote_ident(session_user)::regrole::oid) \
    AND setdatabase IN (0, (SELECT datid FROM pg_stat_get_activity(pg_backend_pid())))";
const GRANTED: &str = "FROM pg_parameter_acl WHERE has_parameter_privilege(session_user, parname, 'SET')";
/// Makes the server send text in its own encoding, and show what the user who logged in may see.
const AS_STORED: &str = "SET LOCAL client_encoding = 'SQL_ASCII'; SET LOCAL role = none;";
/// A longer default is in force like any other, but riprap does not know its value.
const MAX_VALUE: usize = 32 * 1024;
pub(super) const SYSTEM: &str = "SELECT system_identifier FROM pg_control_system()";

type Bytes = Box<[u8]>;

/// How much a login reads.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    Nothing,
    Fingerprint,
    /// The defaults too. Startup parameters would hide some, so the login must have none.
    Defaults,
}

/// Changes whenever a new backend would start differently from the one before.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fingerprint {
    user: Bytes,
    database: Bytes,
    /// The versions of the rows that hold the defaults, and the user's rights to change settings.
    defaults: Bytes,
    /// The current role, unless a startup parameter chose it. The server skips a default role that it may not take.
    role: Option<Bytes>,
    /// When the server read its configuration, and the user's memberships. Open backends follow both by themselves.
    environment: [Bytes; 2],
}

#[derive(Default)]
pub struct Profile {
    pub fingerprint: Fingerprint,
    /// The process ids of all backends of this user in this database, sorted. Empty if they are not known.
    pub backends: Vec<i32>,
    pub reading: Reading,
    /// The server's system identifier, which is read with the defaults. Empty if the server denies it.
    pub system: Bytes,
    /// `None` if the server cannot tell this user what became of a transaction.
    pub run: Option<continuity::Reading>,
    /// Read only for a route that uses standbys.
    pub position: Option<Position>,
}

impl Fingerprint {
    /// Whether both backends have the same user, database and defaults.
    pub fn starts_like(&self, other: &Self) -> bool {
        (&self.user, &self.database, &self.defaults) == (&other.user, &other.database, &other.defaults)
            && self.role.as_ref().zip(other.role.as_ref()).is_none_or(|(own, others)| own == others)
    }

    /// Whether the server would also accept and report the same startup parameters for both.
    pub fn logs_in_like(&self, other: &Self) -> bool {
        self.starts_like(other) && self.environment == other.environment
    }

    /// Whether another role or database has taken the name since `before`, given that both are from one system.
    pub fn replaces(&self, before: &Self) -> bool {
        let differs = |own: &Bytes, others: &Bytes| own != others && !own.is_empty() && !others.is_empty();
        differs(&self.user, &before.user) || differs(&self.database, &before.database)
    }
}

impl Profile {
    /// The queries whose answers [`Self::new`] takes, for a server of this major `version`.
    pub(super) fn queries(version: u32) -> [String; 2] {
        let granted = if version >= 15 { format!("(SELECT sum(oid::int8) {GRANTED})") } else { "0".into() };
        let catalog = format!(
            "SELECT concat_ws('/', rolsuper, {granted}, (SELECT string_agg(xmin::text, ' ' ORDER BY setrole, \
            setdatabase) FROM pg_db_role_setting WHERE {APPLIES})), \
            (SELECT sum(xmin::text::int8) FROM pg_auth_members WHERE member = {USER}) \
            FROM pg_roles WHERE rolname = session_user"
        );
        [BACKEND.into(), catalog]
    }

    pub(super) fn new([backend, catalog]: [Answer; 2], pid: i32, has_chosen_role: bool) -> Result<Self, Notice> {
        let [user, database, role, loaded, pids] = first(if_allowed(backend)?);
        let [defaults, memberships] = first(if_allowed(catalog)?);
        let mut backends: Vec<i32> = text(&pids).split(' ').filter_map(|pid| pid.parse().ok()).collect();
        backends.sort_unstable();
        // Another proxy in front of the server gives out process ids of its own.
        if backends.binary_search(&pid).is_err() {
            backends.clear();
        }
        let (role, environment) = ((!has_chosen_role).then_some(role), [loaded, memberships]);
        let fingerprint = Fingerprint { user, database, defaults, role, environment };
        Ok(Self { fingerprint, backends, ..Self::default() })
    }

    /// Reads the defaults. The fingerprint must be read afterwards, so that it covers any change in between.
    pub(super) async fn read_defaults(queries: &mut Queries<'_, '_>) -> Result<(Reading, Bytes), DialError> {
        let settings = format!(
            "{AS_STORED} SELECT name, context, source, \
            CASE WHEN octet_length(reset_val) <= {MAX_VALUE} THEN reset_val END FROM pg_settings"
        );
        let assigned = format!(
            "{AS_STORED} SELECT entry FROM pg_db_role_setting, unnest(setconfig) entry \
            WHERE {APPLIES} AND octet_length(entry) <= {MAX_VALUE} ORDER BY setrole <> 0, setdatabase <> 0"
        );
        let role = "SET LOCAL client_encoding = 'SQL_ASCII'; SELECT current_setting('role')";
        let superuser = format!("{AS_STORED} SELECT rolsuper FROM pg_roles WHERE rolname = session_user");
        let granted =
            if queries.version() >= 15 { format!("{AS_STORED} SELECT parname {GRANTED}") } else { String::new() };
        let extensions = format!("{AS_STORED} SELECT extname FROM pg_extension");
        let answers = queries.run([&settings, &assigned, role, &superuser, &granted, &extensions, SYSTEM]).await?;
        let [settings, assigned, role, superuser, granted, extensions, system] = answers.map(if_allowed);
        let reading = Reading {
            settings: settings?.into_iter().filter_map(listed).collect(),
            assigned: values(assigned?).filter_map(|entry| assignment(&entry)).collect(),
            role: values(role?).next(),
            is_superuser: values(superuser?).any(|value| *value == *b"t"),
            granted: values(granted?).collect(),
            extensions: values(extensions?).collect(),
        };
        Ok((reading, values(system?).next().unwrap_or_default()))
    }
}

/// The first values in `rows`. Those that are missing are empty.
fn first<const N: usize>(rows: Vec<Row>) -> [Bytes; N] {
    let mut values = values(rows);
    std::array::from_fn(|_| values.next().unwrap_or_default())
}

fn listed(row: Row) -> Option<Listed> {
    let [name, context, source, reset_value] = row.try_into().ok()?;
    let (name, context, source) = (name?.to_ascii_lowercase().into(), context?.into(), source?.into());
    Some(Listed { name, context, source, reset_value: reset_value.map(Bytes::from) })
}

/// Splits an entry of `setconfig`.
fn assignment(entry: &[u8]) -> Option<(Bytes, Bytes)> {
    let mut parts = entry.splitn(2, |byte| *byte == b'=');
    Some((parts.next()?.to_ascii_lowercase().into(), parts.next()?.into()))
}
