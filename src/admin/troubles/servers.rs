//! Postgres clusters, their standbys, the broker and HTTP dependencies that are not known to be up.

use std::time::Duration;

use serde_json::Value;

use super::postgres::{key, waiters};
use super::trouble::{Holders, Severity, Trouble};
use super::words::{duration, if_any};
use super::{Facts, age, items, number, sum, text};

/// A standby that riprap has not seen for this long may have been removed on purpose.
const STANDBY_GONE: Duration = Duration::from_secs(60 * 60);

pub(super) fn find(facts: &Facts) -> Vec<Trouble> {
    let clusters = facts.clusters().filter_map(|it| cluster(facts, it));
    let dependencies = items(&facts.status["dependencies"]).filter_map(|it| dependency(facts, it));
    let standbys = facts.clusters().flat_map(|it| items(&it["standbys"])).filter_map(|it| standby(facts, it));
    clusters.chain(standbys).chain(broker(facts)).chain(dependencies).collect()
}

/// `kind` starts the trouble's kind, and `name` its title.
fn unless_up(kind: &str, name: &str, server: &Value) -> Option<Trouble> {
    let condition = server["condition"].as_str()?;
    let (severity, predicate) = match condition {
        "down" => (Severity::Down, "is down"),
        "silent" => (Severity::Down, "does not answer"),
        "failing" => (Severity::Warning, "is failing"),
        "unchecked" => (Severity::Unchecked, "has not been checked"),
        "unverified" => (Severity::Unchecked, "answers, but no login has succeeded yet"),
        _ => return None,
    };
    let trouble = Trouble::new(severity, &format!("{kind}_{condition}"), format!("{name} {predicate}"));
    let trouble = trouble.cause(text(&server["last_error"]));
    Some(if severity == Severity::Down { trouble.since(&server["since"]) } else { trouble })
}

fn cluster(facts: &Facts, cluster: &Value) -> Option<Trouble> {
    let trouble = unless_up("postgres", "Postgres", cluster)?.subject(text(&cluster["name"]));
    if cluster["condition"] == "unverified" {
        return Some(trouble.doing("Waiting for a login, which will show whether it is a standby or still starting."));
    } else if trouble.severity() == Severity::Unchecked {
        return facts.status["paused_until"].is_null().then(|| trouble.doing("Waiting for its answer."));
    }
    let doing = match facts.until(&cluster["opens_at"]) {
        _ if cluster["breaker"] == "open" => {
            "Failing new statements with an error that says to retry, and reconnecting.".into()
        }
        Some(left) => {
            format!("Holding new statements for up to {left} more, and reconnecting. Clients stay connected.")
        }
        None => "Asking it again and again. Statements wait for it until their timeouts.".into(),
    };
    let pools = || items(&cluster["pools"]);
    let busy = if_any(sum(pools(), "active"), "client", " waiting for its answer, or in a transaction");
    let holders = Holders::Involved(pools().filter(|pool| number(&pool["active"]) > 0).map(key).collect());
    Some(trouble.doing(doing).affecting([busy, waiters(pools())]).affecting(held_work(facts)).held_by(holders))
}

fn standby(facts: &Facts, standby: &Value) -> Option<Trouble> {
    let (why, unseen) = (standby["left_out"].as_str()?, age(facts.status, &standby["seen_at"])?);
    let is_promoted = standby["promoted"] == true;
    let severity = if is_promoted || unseen >= STANDBY_GONE { Severity::Note } else { Severity::Warning };
    // It may still get reads, as the primary.
    let title = if is_promoted { "A server is no longer a standby" } else { "A standby gets no reads" };
    let trouble = Trouble::new(severity, "standby_left_out", title).subject(text(&standby["address"]));
    let doing = "Sending reads to the standbys that are fit, or else to the primary if the route allows that.";
    Some(trouble.doing(doing).cause(&format!("{why}; riprap last logged in to it {} ago", duration(unseen))))
}

fn broker(facts: &Facts) -> Option<Trouble> {
    let amqp = &facts.status["amqp"];
    let servers = items(&amqp["servers"]).map(text).collect::<Vec<_>>().join(", ");
    let trouble = unless_up("broker", "The broker", amqp)?.subject(servers).explaining("amqp");
    if trouble.severity() == Severity::Unchecked {
        return Some(trouble.doing("Waiting for its answer."));
    }
    let doing = match text(&amqp["breaker"]) {
        "open" => "Turning clients away until the broker is back.",
        _ => "Keeping clients connected, and asking it again and again. Their channels will be restored.",
    };
    let clients = if_any(number(&amqp["clients"]), "client", " waiting for the broker");
    Some(trouble.doing(doing).affecting([clients, if_any(number(&amqp["waiting"]), "message", " to retry")]))
}

fn dependency(facts: &Facts, dependency: &Value) -> Option<Trouble> {
    let name = text(&dependency["name"]);
    let trouble = unless_up("dependency", name, dependency)?.subject(format!("HTTP dependency {name}"));
    Some(match trouble.severity() {
        Severity::Down => trouble
            .doing("Pausing the queues that depend on it, and probing it until it answers.")
            .affecting(held_work(facts)),
        Severity::Warning => trouble.doing("Probing it. If it keeps failing, the queues that depend on it pause."),
        _ => {
            trouble.doing("Probing it. No probe has had a clear success or failure; the events say if one is refused.")
        }
    })
}

/// The status does not say which outage holds which message, so these are the replica's totals.
fn held_work(facts: &Facts) -> [Option<String>; 3] {
    let (amqp, forwards) = (&facts.status["amqp"], || items(&facts.status["forwards"]));
    [
        if_any(sum(forwards().chain([amqp]), "waiting"), "message", " to retry"),
        if_any(sum(items(&amqp["queues"]), "paused_consumers"), "paused consumer", ""),
        if_any(forwards().filter(|forward| forward["state"] == "paused").count() as u64, "paused forward", ""),
    ]
}
