//! `riprap clients` and `riprap kill`: who is connected, and ending one of them.

use std::time::Duration;

use serde_json::Value;

use super::control::Reports;
use crate::admin::{clients_call, items, kill_call};
use crate::cli::failure::Failure;
use crate::cli::terminal::{escape, escape_json, note, print, table};
use crate::health::clients::{Act, ClientInfo, Filter};
use crate::health::peers::Remote;

const POSTGRES: &str = "id held state for user database application address server_pid memory replica statement";
const AMQP: &str = "id held state user vhost connection_name address unsettled waiting memory replica queues";
/// `--json` has the whole of a statement.
const MAX_STATEMENT: usize = 120;

pub async fn clients(remote: &Remote, filter: &Filter, json: bool) -> Result<(), Failure> {
    let reports = Reports::fetch(remote, clients_call(filter)).await?;
    let clients = &reports.report["clients"];
    print(&if json { escape_json(&format!("{clients:#}\n")) } else { describe(clients) })?;
    if !json && items(clients).any(|client| !client["held_seconds"].is_null()) {
        note("\nThe longest holder is first. `riprap kill ID` ends a client, and rolls its transaction back.\n");
    }
    reports.check_all("list the clients of")
}

pub async fn kill(remote: &Remote, id: u64, act: Act) -> Result<(), Failure> {
    let mut report = Reports::fetch(remote, kill_call(id, act)).await?.report;
    let (action, done) = match act {
        Act::Kill => ("end the client", "ended"),
        Act::Cancel => ("cancel the statement", "cancelled the statement of"),
    };
    if let Some(error) = report["error"].as_str() {
        return Err(Failure::runtime(action, escape(error)));
    }
    let client: ClientInfo = serde_json::from_value(report["client"].take())
        .map_err(|error| Failure::runtime("read the replica's answer", error))?;
    let place = client.replica.as_ref().map(|replica| format!(" on {replica}")).unwrap_or_default();
    print(&(escape(&format!("{done} {client}{place}")) + "\n"))
}

fn describe(clients: &Value) -> String {
    let has_peers = items(clients).any(|client| !client["replica"].is_null());
    let section = |(protocol, title, fields): (&str, &str, &str)| {
        let rows: Vec<_> = items(clients).filter(|client| client["protocol"] == protocol).map(readable).collect();
        let lines = table(rows.iter(), &if has_peers { fields.into() } else { fields.replace(" replica", "") });
        (!rows.is_empty()).then(|| format!("{title} clients: {}\n{}\n", rows.len(), lines.join("\n")))
    };
    let sections = [("postgres", "Postgres", POSTGRES), ("amqp", "AMQP", AMQP)].into_iter().filter_map(section);
    sections.reduce(|first, second| first + "\n" + &second).unwrap_or("No clients.\n".into())
}

/// Adds the columns that are not fields.
fn readable(client: &Value) -> Value {
    let age = |field: &str| {
        let age = Duration::try_from_secs_f64(client[field].as_f64()?).ok()?;
        let rounded = if age.as_secs() > 0 {
            Duration::from_secs(age.as_secs())
        } else {
            Duration::from_millis(age.subsec_millis().into())
        };
        Some(humantime::format_duration(rounded).to_string().replace(' ', ""))
    };
    let mut row = client.clone();
    (row["held"], row["for"]) = (age("held_seconds").into(), age("state_seconds").into());
    row["application"] = client["application_name"].as_str().filter(|name| !name.is_empty()).into();
    row["memory"] = client["memory_bytes"].as_u64().map(|bytes| format!("{}KiB", bytes.div_ceil(1024))).into();
    if let Some((state, why)) = client["state"].as_str().zip(client["pinned"].as_str()) {
        row["state"] =
            if state == "pinned" { format!("pinned ({why})") } else { format!("{state}, pinned ({why})") }.into();
    }
    if let Some(sql) = client["statement"].as_str().filter(|sql| sql.chars().count() > MAX_STATEMENT) {
        row["statement"] = sql.chars().take(MAX_STATEMENT).chain(['…']).collect::<String>().into();
    }
    row
}
