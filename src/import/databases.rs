//! The entries of `[databases]`: their names and their servers.

use std::net::Ipv6Addr;

use hashlink::LinkedHashMap;

use super::connection_string;
use super::entry::{Entry, Error};
use super::notes::Notes;
use super::parameters::Parameters;
use crate::config::{Address, MAX_NAME, SocketPath};

const KEYS: [&str; 23] = [
    "dbname",
    "host",
    "port",
    "user",
    "password",
    "auth_user",
    "auth_dbname",
    "auth_query",
    "client_encoding",
    "datestyle",
    "timezone",
    "application_name",
    "pool_mode",
    "pool_size",
    "min_pool_size",
    "reserve_pool",
    "reserve_pool_size",
    "query_wait_timeout",
    "max_db_connections",
    "max_db_client_connections",
    "server_lifetime",
    "load_balance_hosts",
    "connect_query",
];
const DEFAULT_PORT: u16 = 5432;
const ANY: &str = "*";

/// In the order of their routes, so with `*` last.
pub(super) struct Databases(Vec<Database>);

pub(super) struct Database {
    pub name: String,
    pub servers: Vec<String>,
    /// Its name on the server, if that differs.
    pub dbname: Option<String>,
    /// Those that have not been translated yet.
    pub parameters: Parameters,
}

impl Databases {
    pub fn new(entries: LinkedHashMap<String, Entry>, folder: Option<&str>, notes: &mut Notes) -> Result<Self, Error> {
        let mut all = Vec::new();
        for (name, entry) in entries {
            let mut parameters = connection_string::parse(&entry, &KEYS)?;
            let servers = servers(&entry, &mut parameters, folder, notes)?;
            let dbname = parameters.take("dbname").map(|it| it.text().to_owned()).filter(|it| *it != name);
            if name == "pgbouncer" {
                notes.dropped(&entry, "PgBouncer keeps this name for its console");
            } else if name != ANY && !is_literal(&name) {
                notes.dropped(
                    &entry,
                    "a route cannot match a name that has a * or is too long, so its clients are refused",
                );
            } else {
                all.push(Database { name, servers, dbname, parameters });
            }
        }
        all.sort_by_key(Database::is_fallback);
        Ok(Self(all))
    }

    /// The entry that serves clients of `name`.
    pub fn find(&self, name: &str) -> Option<&Database> {
        self.0.iter().find(|database| database.name == name || database.is_fallback())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Database> {
        self.0.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Database> {
        self.0.iter_mut()
    }
}

impl Database {
    pub fn is_fallback(&self) -> bool {
        self.name == ANY
    }
}

/// Whether a route's pattern of this text matches just this name.
pub(super) fn is_literal(name: &str) -> bool {
    !name.contains('*') && name.len() <= MAX_NAME
}

fn servers(
    entry: &Entry,
    parameters: &mut Parameters,
    folder: Option<&str>,
    notes: &mut Notes,
) -> Result<Vec<String>, Error> {
    let port = parameters.read("port", |port| port.port(port.count()?))?.unwrap_or(DEFAULT_PORT);
    let Some(hosts) = parameters.take("host") else {
        let missing = || entry.place().error("it has no host, and unix_socket_dir names no folder; add host=");
        return Ok(vec![format!("{}:{port}", folder.ok_or_else(missing)?)]);
    };
    let server = |host: &str| match host.trim() {
        host if host.starts_with('@') => Err(hosts.error("riprap cannot connect to an abstract Unix socket")),
        host if host.starts_with('/') => {
            let path = SocketPath::new(host.trim_end_matches('/'), port);
            path.map(|_| format!("{host}:{port}")).map_err(|_| hosts.error("the folder is too long for a Unix socket"))
        }
        host if host.parse::<Ipv6Addr>().is_ok() => Ok(format!("[{host}]:{port}")),
        host => Some(format!("{host}:{port}")).filter(|server| server.parse::<Address>().is_ok()).ok_or_else(|| {
            hosts.error("write names, IP addresses or absolute folders, with commas between and no port")
        }),
    };
    let servers: Vec<_> =
        hosts.text().split(',').filter(|it| !it.trim().is_empty()).map(server).collect::<Result<_, _>>()?;
    let balancing = parameters.read("load_balance_hosts", |it| it.choice(&["disable", "round-robin"]))?;
    match servers.len() {
        0 => return Err(hosts.error("name at least one")),
        2.. if balancing != Some("disable") => notes.changed(
            &hosts,
            r#"riprap stays with one of the hosts until it fails; target = "standby" spreads over standbys"#,
        ),
        _ => {}
    }
    Ok(servers)
}
