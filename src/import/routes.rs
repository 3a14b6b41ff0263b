//! Turns `[databases]` and `[users]` into routes. Only the first matching route applies, so a user with settings of its
//! own gets a route for each database.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use hashlink::LinkedHashMap;

use super::databases::{Database, Databases, is_literal};
use super::document::{Document, Table};
use super::entry::{Entry, Error};
use super::limits::Limits;
use super::logins::Logins;
use super::notes::Notes;
use super::parameters::Parameters;
use super::{connection_string, dropped};
use crate::config::Secret;

const USER_KEYS: [&str; 10] = [
    "pool_mode",
    "pool_size",
    "reserve_pool_size",
    "max_user_connections",
    "max_user_client_connections",
    "query_timeout",
    "query_wait_timeout",
    "idle_transaction_timeout",
    "transaction_timeout",
    "client_idle_timeout",
];
const STARTUP_PARAMETERS: [&str; 4] = ["client_encoding", "datestyle", "timezone", "application_name"];
const MAX_ROUTES: usize = 20_000;

pub(super) struct Routes<'a> {
    limits: &'a Limits,
    logins: &'a Logins,
    secrets_folder: Option<&'a Path>,
    notes: &'a mut Notes,
    users: LinkedHashMap<String, Parameters>,
    secrets: Vec<(PathBuf, Secret)>,
    /// By servers: the sum of their databases' caps, unless one has none.
    totals: HashMap<Vec<String>, Option<u32>>,
}

impl<'a> Routes<'a> {
    pub fn new(limits: &'a Limits, logins: &'a Logins, secrets_folder: Option<&'a Path>, notes: &'a mut Notes) -> Self {
        let (users, secrets, totals) = Default::default();
        Self { limits, logins, secrets_folder, notes, users, secrets, totals }
    }

    /// Gives the password files that the routes name.
    pub fn translate(
        mut self,
        mut databases: Databases,
        users: LinkedHashMap<String, Entry>,
        document: &mut Document,
    ) -> Result<Vec<(PathBuf, Secret)>, Error> {
        users.into_iter().try_for_each(|(name, entry)| self.add_user(name, &entry))?;
        self.set_base(&databases, &mut document.postgres);
        for database in databases.iter_mut() {
            let routes = self.routes_of(database, &document.postgres)?;
            document.routes.extend(routes);
            if document.routes.len() > MAX_ROUTES {
                return Err(Error::new(format!("[databases] and [users] together need more than {MAX_ROUTES} routes")));
            }
        }
        let totals: Option<Vec<_>> = self.totals.into_values().collect();
        document.postgres.set_some("max_total_connections", totals.into_iter().flatten().max());
        Ok(self.secrets)
    }

    fn add_user(&mut self, name: String, entry: &Entry) -> Result<(), Error> {
        let parameters = connection_string::parse(entry, &USER_KEYS)?;
        let mut rest = parameters.clone();
        self.limits.under(&mut rest, self.notes)?;
        dropped::note(&rest, self.notes);
        match is_literal(&name) {
            true => _ = self.users.insert(name, parameters),
            false => self.notes.dropped(entry, "a route cannot match a name that has a * or is too long"),
        }
        Ok(())
    }

    fn set_base(&mut self, databases: &Databases, postgres: &mut Table) {
        let fallback = databases.iter().find(|database| database.is_fallback());
        let Some(first) = fallback.or(databases.iter().next()) else {
            self.notes.changed_or_default(
                "[databases]",
                None,
                "it is empty, so every client is refused until you add a route",
            );
            return postgres.set("require_route", true);
        };
        postgres.set("servers", first.servers.clone());
        // PgBouncer does not ask whether a server is a standby.
        postgres.set("target", "any");
        postgres.set_some("require_route", fallback.is_none().then_some(true));
    }

    /// A user's settings beat a database's. Where `user=` forces the user, they are those of that user.
    fn routes_of(&mut self, database: &mut Database, base: &Table) -> Result<Vec<Table>, Error> {
        let limits = self.limits.under(&mut database.parameters, self.notes)?;
        let total = self.totals.entry(database.servers.clone()).or_insert(Some(0));
        let cap = limits.per_database().filter(|_| !database.is_fallback());
        *total = total.zip(cap).map(|(total, cap)| total.saturating_add(cap));

        let mut shared = Table::default();
        shared.set("servers", database.servers.clone());
        shared.set_some("server_database", database.dbname.clone());
        let forced = self.force_user(&mut database.parameters, &mut shared)?;
        shared.set_some("parameters", startup_parameters(&mut database.parameters));
        shared.extend(self.logins.look_up_for(database));
        dropped::note(&database.parameters, self.notes);

        let mut under = |user: &Parameters| limits.under(&mut user.clone(), self.notes).map(|limits| limits.table());
        let for_all = under(&forced.as_ref().and_then(|user| self.users.get(user)).cloned().unwrap_or_default())?;
        let mut wanted = Vec::new();
        for (name, user) in self.users.iter().filter(|_| forced.is_none()) {
            wanted.extend(Some((Some(name), under(user)?)).filter(|(_, limits)| *limits != for_all));
        }
        let route = |(user, limits): (Option<&String>, Table)| {
            let (mut route, mut settings) = (Table::default(), shared.clone());
            settings.extend(limits);
            let settings = settings.beyond(base);
            let is_needed = user.is_some() || !database.is_fallback() || !settings.is_empty();
            route.set("database", database.name.as_str());
            route.set_some("user", user.map(String::as_str));
            route.extend(settings);
            is_needed.then_some(route)
        };
        Ok(wanted.into_iter().chain([(None, for_all)]).filter_map(route).collect())
    }

    fn force_user(&mut self, parameters: &mut Parameters, route: &mut Table) -> Result<Option<String>, Error> {
        let Some(user) = parameters.take("user") else { return Ok(None) };
        let password = parameters.take("password");
        if !self.logins.is_checked_here() {
            self.notes.dropped(&user, "only the server can check these clients' passwords, so each logs in as itself");
            password.inspect(|password| self.notes.dropped(password, "its user is dropped"));
            return Ok(None);
        }
        route.set("server_user", user.text());
        self.notes.changed(&user, "it becomes server_user, but clients with different user names get a pool each");
        match (password.filter(|it| !self.logins.lists(user.text(), it.text())), self.secrets_folder) {
            (None, _) => {}
            (Some(password), None) => self.notes.needs_action(
                &password,
                "it is never printed; import again with --secrets FOLDER, or add server_password_file to this route",
            ),
            (Some(password), Some(folder)) => {
                let path = folder.join(format!("server-password-{}", self.secrets.len() + 1));
                let text = path.to_str().ok_or_else(|| Error::new("--secrets: the path is not UTF-8"))?;
                route.set("server_password_file", text);
                self.secrets.push((path, password.text().to_owned().into()));
            }
        }
        Ok(Some(user.text().to_owned()))
    }
}

fn startup_parameters(parameters: &mut Parameters) -> Option<Table> {
    let mut table = Table::default();
    for key in STARTUP_PARAMETERS {
        table.set_some(key, parameters.take(key).as_ref().map(Entry::text));
    }
    Some(table).filter(|table| !table.is_empty())
}
