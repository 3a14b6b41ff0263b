//! `riprap status`: each replica's status, for a person or as JSON.

use std::time::Duration;

use serde_json::Value;

use super::control::Reports;
use super::{Target, troubles};
use crate::admin::{items, json, status_call};
use crate::cli::failure::Failure;
use crate::cli::terminal::{self, escape_json, print, text};

const MIB: f64 = 1024.0 * 1024.0;

pub async fn status(target: &Target, json: bool) -> Result<(), Failure> {
    let remote = &target.remote()?;
    let (reports, action) = (Reports::fetch(remote, status_call()).await?, "get the status of");
    if json {
        print(&escape_json(&format!("{:#}\n", reports.report)))?;
        return reports.check_all(action);
    }
    print(&(troubles::describe(&reports.report, &target.flags(remote)).join("\n") + "\n\n"))?;
    let outcome = reports.print(action, describe);
    if reports.each().any(|(_, status)| status["postgres"].is_object() || status["amqp"].is_object()) {
        print(
            "`riprap clients` lists the clients, with the longest holder first. `riprap top` keeps all this live.\n",
        )?;
    }
    outcome
}

fn describe(status: &Value) -> String {
    let (postgres, amqp) = (&status["postgres"], &status["amqp"]);
    let until = status["paused_until"].as_str().map(|_| format!(" until {}", text(&status["paused_until"])));
    let (state, version) = (text(&status["state"]) + &until.unwrap_or_default(), text(&status["version"]));
    let mut lines = vec![format!("{state}, started {} ago, version {version}", age(status, &status["started_at"]))];

    let pools = || json::pools(status);
    for cluster in json::clusters(status) {
        lines.push(service_line(status, "Postgres", &cluster["name"], cluster));
        lines.extend(outage_line(status, &cluster["last_outage"]));
    }
    lines.extend(amqp.is_object().then(|| service_line(status, "AMQP", &amqp["servers"], amqp)));
    lines.extend(items(&status["dependencies"]).map(|it| service_line(status, "Dependency", &it["name"], it)));
    for (name, gateway) in [("Postgres", postgres), ("AMQP", amqp)] {
        lines.extend(gateway.get("clients").map(|clients| format!("  {name} clients: {}", text(clients))));
    }
    let memory = postgres["memory_bytes"].as_f64().zip(postgres["max_memory"].as_f64());
    lines.extend(memory.map(|(used, most)| format!("  Postgres memory: {:.1} of {:.1} MiB", used / MIB, most / MIB)));

    let standbys = json::clusters(status).flat_map(|cluster| items(&cluster["standbys"]));
    lines.extend(table("Standbys", standbys, "address lag_seconds seen_at left_out"));
    lines.extend(table("Pools", pools(), "user database active idle max_connections waiters"));
    lines.extend(table("Pinned clients", pools().flat_map(|pool| items(&pool["pinned"])), "pid address since reason"));
    lines.extend(table("Queues", items(&amqp["queues"]), "vhost name consumers paused_consumers waiting parked"));
    lines.extend(table("Forwards", items(&status["forwards"]), "queue to state in_flight waiting delivered parked"));
    lines.extend(titled("Dead-letter queues", &dead_letter_table(items(&status["dead_letter_queues"]))));
    lines.extend(table("Sweeps", items(&status["sweeps"]), "name last_run found recovered failed last_error"));
    lines.join("\n") + "\n\n"
}

fn service_line(status: &Value, kind: &str, name: &Value, it: &Value) -> String {
    let state = match (it["condition"].as_str(), it.get("current")) {
        _ if it["breaker"] != "closed" => {
            let doing = if it["breaker"] == "holding" { "clients are being held" } else { "its breaker is open" };
            format!("DOWN for {}, and {doing}: {}", age(status, &it["since"]), text(&it["last_error"]))
        }
        (Some("unchecked"), _) => "not checked".into(),
        (Some("failing"), _) => format!("failing: {}", text(&it["last_error"])),
        (Some("unverified"), _) => "it answers, but no login has succeeded yet".into(),
        (_, None | Some(Value::Null)) => "up".into(),
        (_, Some(current)) => format!("up, using {}", text(current)),
    };
    format!("  {kind} {}: {state}", text(name))
}

fn outage_line(status: &Value, outage: &Value) -> Option<String> {
    let sum = |one: &str, other: &str| Some(outage[one].as_u64()?.saturating_add(outage[other].as_u64()?));
    let (carried, failed) = (sum("committed", "replayed")?, sum("lost", "unknown")?);
    let reason = |(name, count): (&String, _)| format!("{}: {}", text(&name.as_str().into()), text(count));
    let reasons = outage["reasons"].as_object()?.iter().map(reason).collect::<Vec<_>>().join(", ");
    let (age, why) = (age(status, &outage["at"]), if failed > 0 { format!(" ({reasons})") } else { String::new() });
    Some(format!("    Transactions in the last outage, {age} ago: {carried} carried through, {failed} not{why}"))
}

/// By the replica's clock.
fn age(status: &Value, since: &Value) -> String {
    let age = json::age(status, since);
    humantime::format_duration(Duration::from_secs(age.unwrap_or_default().as_secs())).to_string()
}

/// Nothing, if there are no rows.
fn table<'a>(title: &str, rows: impl Iterator<Item = &'a Value>, fields: &str) -> Vec<String> {
    titled(title, &terminal::table(rows, fields))
}

fn titled(title: &str, lines: &[String]) -> Vec<String> {
    let title = lines.first().map(|_| format!("\n  {title}"));
    title.into_iter().chain(lines.iter().map(|line| format!("    {line}"))).collect()
}

pub fn dead_letter_table<'a>(queues: impl Iterator<Item = &'a Value>) -> Vec<String> {
    let rows = Vec::from_iter(queues.cloned().map(|mut queue| {
        let age = queue["age_seconds"].as_u64().map(Duration::from_secs);
        queue["age"] = age.map(|age| humantime::format_duration(age).to_string()).into();
        queue
    }));
    terminal::table(rows.iter(), "vhost queue name depth age")
}
