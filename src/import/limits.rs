//! Pool modes, pool sizes and timeouts: those of `[pgbouncer]`, and what a database or a user puts in their place.

use std::time::Duration;

use super::document::Table;
use super::entry::{Entry, Error};
use super::notes::Notes;
use super::parameters::Parameters;
use crate::config::Route;

const DEFAULT_POOL_SIZE: u32 = 20;
const DEFAULT_MAX_CLIENTS: u32 = 100;
const DEFAULT_WAIT: Duration = Duration::from_secs(120);

/// A size of 0 is no cap.
#[derive(Clone)]
pub(super) struct Limits {
    mode: &'static str,
    pool_size: u32,
    min_pool_size: u32,
    per_database: u32,
    per_user: u32,
    wait: Duration,
    query_timeout: Option<Duration>,
    idle_timeout: Option<Duration>,
}

impl Limits {
    pub fn translate(general: &mut Parameters, postgres: &mut Table, notes: &mut Notes) -> Result<Self, Error> {
        if general.get("pool_mode").is_none() {
            let how = r#"PgBouncer's default is session pooling, which is kept; mode = "auto" would share connections"#;
            notes.changed_or_default("pool_mode", None, how);
        }
        let mut limits = Self {
            mode: "session",
            pool_size: general.read("default_pool_size", Entry::number)?.unwrap_or(DEFAULT_POOL_SIZE),
            min_pool_size: 0,
            per_database: 0,
            per_user: 0,
            wait: DEFAULT_WAIT,
            query_timeout: None,
            idle_timeout: None,
        };
        limits.read(general, |entry| entry.number().map(Some), notes)?;
        postgres.extend(limits.table());
        postgres.set("max_clients", max_clients(general)?);
        translate_lifetimes(general, postgres, notes)?;
        if let Some(entry) = general.take("max_prepared_statements") {
            match entry.number()? {
                0 => notes.changed(&entry, "riprap cannot turn prepared statements off, and they work in every mode"),
                count => postgres.set("max_prepared_statements", count),
            }
        }
        limits.add_new_bounds(general, postgres, notes)?;
        Ok(limits)
    }

    /// These limits, with what the connection string of a database or a user overrides.
    pub fn under(&self, parameters: &mut Parameters, notes: &mut Notes) -> Result<Self, Error> {
        let mut limits = self.clone();
        limits.pool_size = parameters.read("pool_size", Entry::count)?.flatten().unwrap_or(self.pool_size);
        limits.read(parameters, Entry::count, notes)?;
        // In a connection string, 0 leaves the general value in force.
        let inherit = |own: u32, general| if own == 0 { general } else { own };
        limits.per_database = inherit(limits.per_database, self.per_database);
        limits.per_user = inherit(limits.per_user, self.per_user);
        limits.query_timeout = limits.query_timeout.filter(|it| !it.is_zero()).or(self.query_timeout);
        limits.idle_timeout = limits.idle_timeout.filter(|it| !it.is_zero()).or(self.idle_timeout);
        Ok(limits)
    }

    fn read(
        &mut self,
        parameters: &mut Parameters,
        number: impl Fn(&Entry) -> Result<Option<u32>, Error>,
        notes: &mut Notes,
    ) -> Result<(), Error> {
        if let Some(entry) = parameters.take("pool_mode") {
            self.mode = mode(&entry, notes)?;
        }
        self.min_pool_size = parameters.read("min_pool_size", &number)?.flatten().unwrap_or(self.min_pool_size);
        for (key, cap) in [("max_db_connections", &mut self.per_database), ("max_user_connections", &mut self.per_user)]
        {
            let Some(entry) = parameters.take(key) else { continue };
            *cap = number(&entry)?.unwrap_or(0);
            if *cap > 0 {
                let how = "it caps each pool, and no longer their sum; max_total_connections caps the sum for a server";
                notes.changed(&entry, how);
            }
        }
        self.wait = timeout(parameters, "query_wait_timeout", notes)?.unwrap_or(self.wait);
        self.query_timeout = timeout(parameters, "query_timeout", notes)?.or(self.query_timeout);
        self.idle_timeout = timeout(parameters, "idle_transaction_timeout", notes)?.or(self.idle_timeout);
        Ok(())
    }

    pub fn table(&self) -> Table {
        let (mut table, caps) = (Table::default(), [self.pool_size, self.per_database, self.per_user]);
        let size = caps.into_iter().filter(|cap| *cap > 0).min();
        table.set("mode", self.mode);
        table.set("max_connections", size.unwrap_or(0));
        table.set("min_connections", self.min_pool_size.min(size.unwrap_or(u32::MAX)));
        table.set("connect_timeout", self.wait);
        table.set_some("query_timeout", self.query_timeout);
        table.set_some("idle_in_transaction_timeout", self.idle_timeout);
        table
    }

    /// The most server connections that PgBouncer opens for one entry of `[databases]`, if that is capped.
    pub fn per_database(&self) -> Option<u32> {
        Some(self.per_database).filter(|cap| *cap > 0)
    }

    /// PgBouncer has these off or lacks them. They are written out, so that they are easy to change.
    fn add_new_bounds(&self, general: &mut Parameters, postgres: &mut Table, notes: &mut Notes) -> Result<(), Error> {
        let ours = Route::default();
        let bounds = [
            ("query_timeout", self.query_timeout, ours.query_timeout, "a statement that runs longer is cancelled"),
            ("lock_timeout", None, ours.lock_timeout, "a statement that waits longer for a lock is cancelled"),
            (
                "idle_in_transaction_timeout",
                self.idle_timeout,
                ours.idle_in_transaction_timeout,
                "a transaction that is idle for longer is rolled back",
            ),
        ];
        for (key, _, timeout, effect) in bounds.into_iter().filter(|(_, written, ..)| written.is_none()) {
            postgres.set_some(key, timeout.get());
            notes.new_bound(format!("{key} = {timeout}: {effect}; raise it in a route, or write 0 for off"));
        }
        let idle = general.read("tcp_keepidle", Entry::number)?.filter(|seconds| *seconds > 0);
        match (general.read("tcp_keepalive", Entry::flag)?, idle) {
            (Some(false), _) => postgres.set("keepalive", Duration::ZERO),
            (_, idle) => {
                let keepalive = idle.map_or(ours.keepalive, |seconds| Duration::from_secs(seconds.into()).into());
                postgres.set_some("keepalive", keepalive.get());
                let effect = "a connection is closed once its other end has acknowledged nothing for twice as long";
                notes.new_bound(format!("keepalive = {keepalive}: {effect}"));
            }
        }
        notes.new_bound("max_memory = 256MiB: when clients together hold more, the one that holds most is closed");
        Ok(())
    }
}

/// In PgBouncer 0 lets nobody in, and in riprap everybody.
fn max_clients(general: &mut Parameters) -> Result<u32, Error> {
    let positive =
        |entry: &Entry| Some(entry.number()?).filter(|it| *it > 0).ok_or_else(|| entry.error("write 1 or more"));
    Ok(general.read("max_client_conn", positive)?.unwrap_or(DEFAULT_MAX_CLIENTS))
}

fn mode(entry: &Entry, notes: &mut Notes) -> Result<&'static str, Error> {
    let how = match entry.choice(&["session", "transaction", "statement"])? {
        "session" => return Ok("session"),
        "transaction" => {
            "a client keeps its settings, and keeps its connection while it has state such as a temporary table"
        }
        _ => "riprap has no statement mode, so transactions of several statements are now allowed",
    };
    notes.changed(entry, format!(r#"it becomes mode = "auto": {how}"#));
    Ok("auto")
}

fn timeout(parameters: &mut Parameters, key: &str, notes: &mut Notes) -> Result<Option<Duration>, Error> {
    let Some(entry) = parameters.take(key) else { return Ok(None) };
    let timeout = entry.seconds()?;
    if !timeout.is_zero() {
        notes.changed(&entry, "a client that meets it gets an error, and stays connected");
    }
    Ok(Some(timeout))
}

fn translate_lifetimes(general: &mut Parameters, postgres: &mut Table, notes: &mut Notes) -> Result<(), Error> {
    if let Some(entry) = general.take("server_lifetime") {
        let lifetime = entry.seconds()?;
        if lifetime.is_zero() {
            notes.changed(&entry, r#"it becomes "1ms", which also closes a connection after one use; 0 would be off"#);
        }
        postgres.set("server_lifetime", lifetime.max(Duration::from_millis(1)));
    }
    postgres.set_some("server_idle_timeout", general.read("server_idle_timeout", Entry::seconds)?);
    Ok(())
}
