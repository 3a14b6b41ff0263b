//! Who may log in: `auth_type`, the user list, the HBA file and `auth_query`.

use std::collections::HashMap;

use super::databases::{Database, Databases};
use super::document::{Document, Table};
use super::entry::{Entry, Error};
use super::machine::{Machine, Paths};
use super::notes::Notes;
use super::parameters::Parameters;
use crate::config::{HbaSource, Settings};
use crate::postgres::auth::Credential;
use crate::postgres::auth::hba::{CertificateCheck, Hba};
use crate::postgres::auth::users_file::UsersFile;

const TYPES: [&str; 9] = ["md5", "scram-sha-256", "plain", "hba", "cert", "trust", "any", "pam", "ldap"];

#[derive(Default)]
pub(super) struct Logins {
    users: UsersFile,
    /// riprap decides who gets in, and does not leave that to the server.
    is_checked_here: bool,
    checks_certificates: bool,
    /// Some rule admits a client as itself without a password.
    waives_passwords: bool,
    /// By database, where the databases differ in this.
    look_ups: HashMap<String, Table>,
}

impl Logins {
    pub fn translate(
        general: &mut Parameters,
        databases: &mut Databases,
        paths: &Paths<'_>,
        document: &mut Document,
        notes: &mut Notes,
    ) -> Result<Self, Error> {
        let entry = general.take("auth_type");
        let kind = entry.as_ref().map(|entry| entry.choice(&TYPES)).transpose()?.unwrap_or("md5");
        let (auth, mut logins) = (&mut document.auth, Self::default());
        let is_external = matches!(kind, "pam" | "ldap");
        let users_file = general.take_text("auth_file");
        let look_ups = if is_external || kind == "any" { Vec::new() } else { look_ups(general, databases, notes)? };
        let has_look_ups = look_ups.iter().any(|(_, table)| !table.is_empty());
        let has_users = users_file.is_some() || has_look_ups;
        let is_scram = has_users && !is_external && kind != "any";
        auth.set("method", if is_scram { "scram" } else { "passthrough" });
        logins.is_checked_here = is_scram || matches!(kind, "any" | "trust" | "cert");
        if let Some(entry) = &users_file {
            logins.read_users(entry, paths, auth, notes)?;
        }
        logins.share_look_ups(look_ups, users_file.is_some(), auth);

        let mut note = |how: &str| notes.changed_or_default("auth_type", entry.as_ref(), how);
        match kind {
            _ if is_external => {
                note("riprap has neither PAM nor LDAP, so it passes each password on for the server to check");
                auth.set("hba", rules("password"));
            }
            "any" | "trust" => {
                let trusting = if kind == "any" { rules_for_any(databases, &mut note) } else { rules("trust") };
                auth.set("hba", trusting);
                logins.waives_passwords = kind == "trust";
                auth.set("allow_trust", true);
            }
            "cert" => {
                note(
                    "a name in the certificate must be exactly the user, with no wildcard and in the same letter case",
                );
                auth.set("hba", vec!["hostssl all all all cert", "hostssl replication all all cert"]);
                (logins.checks_certificates, logins.waives_passwords) = (true, true);
            }
            "md5" | "plain" if is_scram => note("clients log in with SCRAM, or with MD5 if only that hash is known"),
            "scram-sha-256" if is_scram => auth.set("hba", rules("scram-sha-256")),
            _ => {}
        }
        if !is_scram && !is_external && kind != "any" {
            note("there is no auth_file or auth_user, so PgBouncer let nobody in; riprap lets in whom the server does");
        }
        if let Some(entry) = entry.as_ref().filter(|_| kind == "hba") {
            let file =
                general.take_text("auth_hba_file").ok_or_else(|| entry.error("hba needs auth_hba_file; add it"))?;
            logins.read_rules(&file, general.take_text("auth_ident_file").as_ref(), paths, auth, notes)?;
        }
        if logins.waives_passwords && (logins.users.has_verifiers() || has_look_ups) {
            let how = "under trust, peer or cert, a user with only a SCRAM verifier must give its password if the server \
                wants one; PgBouncer let it use another client's login. To spare it that, put the password in auth_file";
            notes.changed_or_default("auth_type", entry.as_ref(), how);
        }
        Ok(logins)
    }

    fn read_users(
        &mut self,
        entry: &Entry,
        paths: &Paths<'_>,
        auth: &mut Table,
        notes: &mut Notes,
    ) -> Result<(), Error> {
        let path = paths.find_file(entry, notes)?;
        if paths.exists(&path) {
            self.users = UsersFile::load(path.as_ref()).map_err(Error::new)?;
            self.users.warnings().iter().for_each(|warning| notes.changed_or_default(entry.key(), None, warning));
        }
        notes.changed(entry, "riprap reads the same file, but notices a change to it only at a reload");
        auth.set("users_file", path);
        Ok(())
    }

    fn read_rules(
        &mut self,
        file: &Entry,
        maps: Option<&Entry>,
        paths: &Paths<'_>,
        auth: &mut Table,
        notes: &mut Notes,
    ) -> Result<(), Error> {
        let (path, maps) = (paths.find_file(file, notes)?, maps.map(|maps| paths.find_file(maps, notes)).transpose()?);
        if paths.exists(&path) && maps.as_ref().is_none_or(|maps| paths.exists(maps)) {
            let hba = Hba::load(path.as_ref(), maps.as_ref().map(|maps| maps.as_ref()));
            let hba = hba.map_err(|error| Error::new(error.to_string()))?;
            self.checks_certificates =
                hba.rules().iter().any(|it| it.requirement().certificate != CertificateCheck::None);
            self.waives_passwords = hba.rules().iter().any(|it| it.requirement().method.waives_password());
            auth.set_some("allow_trust", hba.has_trust().then_some(true));
            for rule in hba.rules().iter().filter(|rule| !rule.is_read_alike_by_pgbouncer()) {
                let how =
                    "PgBouncer skipped this rule or took its names literally, and riprap reads it as Postgres does";
                notes.changed_or_default(file.key(), None, format!("{}: {how}", rule.place()));
            }
        }
        auth.set("hba_file", path);
        auth.set_some("ident_file", maps);
        Ok(())
    }

    /// What all databases have in common goes under `[postgres.auth]`, which needs a user list or an `auth_user`.
    fn share_look_ups(&mut self, look_ups: Vec<(String, Table)>, has_users_file: bool, auth: &mut Table) {
        let first =
            look_ups.iter().map(|(_, table)| table).find(|table| !table.is_empty()).cloned().unwrap_or_default();
        if look_ups.iter().all(|(_, table)| *table == first) {
            return auth.extend(first);
        } else if !has_users_file {
            auth.extend(first);
        }
        self.look_ups = look_ups.into_iter().collect();
    }

    pub fn checks_certificates(&self) -> bool {
        self.checks_certificates
    }

    pub fn is_checked_here(&self) -> bool {
        self.is_checked_here
    }

    pub fn look_up_for(&self, database: &Database) -> Table {
        self.look_ups.get(&database.name).cloned().unwrap_or_default()
    }

    /// Whether the user list gives riprap this password for `user`.
    pub fn lists(&self, user: &str, password: &str) -> bool {
        self.users.credential(user.as_bytes()) == Credential::from_secret(password.as_bytes())
    }
}

/// Rules that let every client use `method`.
fn rules(method: &str) -> Vec<String> {
    vec![format!("local all,replication all {method}"), format!("host all,replication all all {method}")]
}

/// Under `any`, PgBouncer lets everyone into a database that has a `user`, and nobody into another.
fn rules_for_any(databases: &Databases, note: &mut impl FnMut(&str)) -> Vec<String> {
    let is_open = |database: &Database| database.parameters.get("user").is_some();
    if databases.iter().all(is_open) {
        return rules("trust");
    }
    note("PgBouncer refuses every client of a database that has no user=, so these get a reject rule");
    let rules_for = |database: &Database| {
        let name =
            if database.is_fallback() { "all".into() } else { format!(r#""{}""#, database.name.replace('"', r#""""#)) };
        let method = if is_open(database) { "trust" } else { "reject" };
        [format!("local {name} all {method}"), format!("host {name} all all {method}")]
    };
    databases.iter().flat_map(rules_for).collect()
}

/// For each database, the settings by which it looks up users. They are empty if it does not.
fn look_ups(
    general: &mut Parameters,
    databases: &mut Databases,
    notes: &mut Notes,
) -> Result<Vec<(String, Table)>, Error> {
    const KEYS: [&str; 3] = ["auth_user", "auth_query", "auth_dbname"];
    let inherited = KEYS.map(|key| general.take_text(key));
    let own = |database: &mut Database| KEYS.map(|key| database.parameters.take(key));
    let own: Vec<_> = databases.iter_mut().map(own).collect();
    let (mut all, mut is_used) = (Vec::new(), false);
    for (database, own) in databases.iter().zip(own) {
        let [user, query, dbname] = std::array::from_fn(|index| own[index].as_ref().or(inherited[index].as_ref()));
        let mut table = Table::default();
        match user {
            Some(user) => {
                if let Some(query) = query.filter(|query| !query.text().contains("$1")) {
                    return Err(query.error("write $1 where the user's name goes"));
                }
                table.set("auth_user", user.text());
                table.set_some("auth_query", query.map(Entry::text));
                table.set_some("auth_database", dbname.map(|it| auth_database(it, database, databases, notes)));
                is_used = true;
            }
            None => own.iter().flatten().for_each(|entry| notes.dropped(entry, "it has no effect without auth_user")),
        }
        all.push((database.name.clone(), table));
    }
    inherited
        .iter()
        .flatten()
        .filter(|_| !is_used)
        .for_each(|entry| notes.dropped(entry, "no database has an auth_user"));
    Ok(all)
}

/// `auth_dbname` names an entry of `[databases]`, and `auth_database` a database on the client's own servers.
fn auth_database(entry: &Entry, client: &Database, databases: &Databases, notes: &mut Notes) -> String {
    let named = databases.find(entry.text());
    if named.is_some_and(|named| named.servers != client.servers) {
        notes.changed(entry, "riprap looks a user up on the servers of the client's database, and this one has others");
    }
    named.and_then(|named| named.dbname.clone()).unwrap_or_else(|| entry.text().to_owned())
}

/// Fails if riprap could not enforce the HBA rules under these settings.
pub(super) fn check(settings: &Settings, machine: &dyn Machine) -> Result<(), Error> {
    let Some(postgres) = &settings.postgres else { return Ok(()) };
    let file = if let Some(HbaSource::File(path)) = &postgres.auth.hba { Some(path) } else { None };
    if file.into_iter().chain(&postgres.auth.ident_file).all(|path| machine.identify(path).is_some()) {
        Hba::configured(postgres).map_err(|error| Error::new(error.to_string()))?;
    }
    Ok(())
}
