//! `SHOW CLIENTS`, `SHOW SERVERS` and `SHOW HOLDERS`: a row for each connection.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use crate::console::table::Kind::{BigInt, Float, Int, Text};
use crate::console::table::{Column, Row, Value, row};
use crate::health::clients::{ClientInfo, Details, PostgresDetails, State};
use crate::net::ServerAddress;
use crate::postgres::{ClusterReport, PoolReport, ServerReport};

pub const SOCKETS: [Column; 21] = [
    ("type", Text),
    ("user", Text),
    ("database", Text),
    ("replication", Text),
    ("state", Text),
    ("addr", Text),
    ("port", Int),
    ("local_addr", Text),
    ("local_port", Int),
    ("connect_time", Text),
    ("request_time", Text),
    ("wait", Int),
    ("wait_us", Int),
    ("close_needed", Int),
    ("ptr", Text),
    ("link", Text),
    ("remote_pid", Int),
    ("tls", Text),
    ("application_name", Text),
    ("prepared_statements", Int),
    // Too large for PgBouncer's `int4`.
    ("id", BigInt),
];

pub const CLIENTS: [Column; 7] = [
    ("held_seconds", Float),
    ("activity", Text),
    ("activity_seconds", Float),
    ("pinned", Text),
    ("server_pid", Int),
    ("memory_bytes", BigInt),
    ("statement", Text),
];

pub const HOLDERS: [Column; 9] = [
    ("id", BigInt),
    ("held_seconds", Float),
    ("activity", Text),
    ("user", Text),
    ("database", Text),
    ("application_name", Text),
    ("addr", Text),
    ("replica", Text),
    ("statement", Text),
];

type Client<'a> = (&'a ClientInfo, &'a PostgresDetails);

pub fn holders(clients: &[ClientInfo]) -> Vec<Row> {
    let holder = |(client, details): Client<'_>| {
        row![
            client.id,
            client.held_seconds,
            activity(client.state),
            &*client.user,
            &*details.database,
            &*details.application_name,
            &*client.address,
            client.replica.as_deref(),
            details.statement.as_deref(),
        ]
    };
    of_postgres(clients).filter(|(client, _)| client.held_seconds.is_some()).map(holder).collect()
}

pub fn clients(clients: &[ClientInfo]) -> Vec<Row> {
    of_postgres(clients).map(client).collect()
}

pub fn servers(clusters: &[ClusterReport], clients: &[ClientInfo]) -> Vec<Row> {
    let linked: HashMap<_, _> = of_postgres(clients)
        .filter_map(|(client, it)| Some(((&*client.user, &*it.database, it.server_pid?), (client, it))))
        .collect();
    let mut rows = Vec::new();
    for pool in clusters.iter().flat_map(|cluster| &cluster.pools) {
        for connection in &pool.servers {
            let client = linked.get(&(&*pool.user, &*pool.database, connection.info.pid));
            rows.push(server(pool, connection, client.copied().filter(|_| connection.idle_since.is_none())));
        }
    }
    rows
}

fn of_postgres(clients: &[ClientInfo]) -> impl Iterator<Item = Client<'_>> {
    clients
        .iter()
        .filter_map(|client| if let Details::Postgres(it) = &client.details { Some((client, it)) } else { None })
}

fn client((client, details): Client<'_>) -> Row {
    let (state, wait) = match client.state {
        _ if client.held_seconds.is_some() => ("active", Duration::ZERO),
        State::Waiting | State::Recovering => ("waiting", in_state(client)),
        _ => ("idle", Duration::ZERO),
    };
    row![
        "C",
        &*client.user,
        &*details.database,
        details.replication.unwrap_or("none"),
        state,
        &*client.address,
        client.port.unwrap_or(0),
        Value::Null,
        Value::Null,
        humantime::parse_rfc3339(&client.connected_at).ok().map(timestamp),
        ago(in_state(client)),
        wait.as_secs(),
        wait.subsec_micros(),
        0,
        pointer(client.id),
        details.server_pid.map(pointer).unwrap_or_default(),
        0,
        tls(client.tls),
        &*details.application_name,
        Value::Null,
        client.id,
        client.held_seconds,
        activity(client.state),
        client.state_seconds,
        details.pinned.as_deref(),
        details.server_pid,
        client.memory_bytes,
        details.statement.as_deref(),
    ]
}

fn server(pool: &PoolReport, server: &ServerReport, client: Option<Client<'_>>) -> Row {
    let ServerReport { info, idle_since, is_outdated } = server;
    let split = |address: Option<SocketAddr>| address.map_or(("unix".into(), 0), |it| (it.ip().to_string(), it.port()));
    let (addr, port) = split(if let ServerAddress::Tcp(address) = info.address { Some(address) } else { None });
    let (local_addr, local_port) = split(info.local_address);
    let last_request = idle_since.map(|since| since.elapsed()).or(client.map(|(client, _)| in_state(client)));
    row![
        "S",
        pool.route.server_user.as_deref().unwrap_or(&pool.user),
        &*pool.database,
        "none",
        if idle_since.is_some() { "idle" } else { "active" },
        addr,
        port,
        local_addr,
        local_port,
        ago(info.opened.elapsed()),
        ago(last_request.unwrap_or_default()),
        0,
        0,
        *is_outdated,
        pointer(info.pid),
        client.map(|(client, _)| pointer(client.id)).unwrap_or_default(),
        info.pid,
        tls(info.is_tls),
        client.map_or("", |(_, details)| &details.application_name),
        Value::Null,
        info.pid,
    ]
}

/// As in `GET /clients`.
fn activity(state: State) -> Option<String> {
    serde_json::to_value(state).ok()?.as_str().map(Into::into)
}

fn in_state(client: &ClientInfo) -> Duration {
    client.state_seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).unwrap_or_default()
}

/// PgBouncer's is an address in memory, which serves only to match `ptr` with `link`.
fn pointer(id: impl std::fmt::LowerHex) -> String {
    format!("{id:#x}")
}

fn tls(is_tls: bool) -> &'static str {
    if is_tls { "TLS" } else { "" }
}

fn ago(age: Duration) -> Option<String> {
    SystemTime::now().checked_sub(age).map(timestamp)
}

fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string().replace('T', " ").replace('Z', " UTC")
}
