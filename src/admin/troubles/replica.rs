//! Troubles of riprap itself: pauses, limits, sweeps, peers, and errors that nothing else explains.

use serde_json::Value;

use super::command::command;
use super::postgres::waiters;
use super::trouble::Trouble;
use super::words::{count, list, mebibytes};
use super::{Facts, items, number, text};
use crate::health::Problem;

/// The part of a `max_memory` that is worth a warning.
const NEARLY_FULL: f64 = 0.8;

pub(super) fn find(facts: &Facts) -> Vec<Trouble> {
    let status = facts.status;
    let stopping = (status["state"] == "stopping")
        .then(|| Trouble::warning("stopping", "riprap is stopping").doing("Letting the work in hand finish."));
    let pauses = [status].into_iter().chain(items(&status["paused_databases"])).filter_map(|it| pause(facts, it));
    let gateways = [("postgres", "Postgres"), ("amqp", "AMQP")];
    let limits = gateways.into_iter().flat_map(|(key, name)| {
        [no_room(key, name, &status[key]), little_memory(key, name, &status[key])].into_iter().flatten()
    });
    let sweeps = items(&status["sweeps"]).filter_map(|it| sweep(facts, it));
    stopping.into_iter().chain(pauses).chain(limits).chain(sweeps).collect()
}

/// `paused` is the whole status, or one of its `paused_databases`.
fn pause(facts: &Facts, paused: &Value) -> Option<Trouble> {
    let doing = format!("Holding new transactions until the pause ends, in {}.", facts.until(&paused["paused_until"])?);
    let database = paused["database"].as_str();
    let trouble = match database {
        Some(database) => Trouble::warning("database_paused", "A database is paused").subject(database),
        None => Trouble::warning("paused", "riprap is paused"),
    };
    let pools = facts.pools().filter(|pool| database.is_none_or(|database| pool["database"] == database));
    let resume = command("resume", database.map(|database| ("database", database)).as_slice());
    Some(trouble.doing(doing).affecting([waiters(pools)]).suggesting("End the pause now", resume))
}

fn no_room(key: &str, name: &str, gateway: &Value) -> Option<Trouble> {
    let limit = number(&gateway["max_clients"]);
    (1..=number(&gateway["clients"])).contains(&limit).then(|| {
        Trouble::warning(&format!("{key}_max_clients"), format!("No room for more {name} clients"))
            .doing(format!("Refusing new ones, since max_clients is {limit}."))
            .suggesting("See the clients", command("clients", &[("protocol", key)]))
    })
}

fn little_memory(key: &str, name: &str, gateway: &Value) -> Option<Trouble> {
    let (used, doing) = match key {
        "postgres" => ("memory_bytes", "Past postgres.max_memory, the client that holds most is closed."),
        _ => ("kept_bytes", "Past amqp.max_memory, riprap cannot keep more messages for retrying and resending."),
    };
    let (used, limit) = (number(&gateway[used]), number(&gateway["max_memory"]));
    (limit > 0 && used as f64 >= limit as f64 * NEARLY_FULL).then(|| {
        Trouble::warning(&format!("{key}_max_memory"), format!("{name} clients are near their memory limit"))
            .doing(doing)
            .cause(&format!("{} of {} in use", mebibytes(used), mebibytes(limit)))
            .suggesting("See what each holds", command("clients", &[("protocol", key)]))
    })
}

fn sweep(facts: &Facts, sweep: &Value) -> Option<Trouble> {
    let (name, error) = (text(&sweep["name"]), sweep["last_error"].as_str()?);
    let when = facts.until(&sweep["next_run"]).map_or("once it can connect".into(), |left| format!("in {left}"));
    let trouble = Trouble::warning("sweep_failed", "A recovery sweep failed").subject(name);
    Some(trouble.doing(format!("Sweeping again {when}.")).cause(error))
}

/// The recent `error` events that none of the `known` troubles explains. A sweep's status says if it still fails.
pub(super) fn other_errors(facts: &Facts, known: &[Trouble]) -> Vec<Trouble> {
    let errors = facts.recent().filter_map(|(problem, it)| {
        let Problem::Error { subject } = problem else { return None };
        let is_sweep = items(&facts.status["sweeps"]).any(|sweep| sweep["name"] == **subject);
        (!is_sweep && !known.iter().any(|trouble| trouble.explains(subject))).then(|| {
            let trouble = Trouble::warning("error", "riprap has reported an error").subject(subject).cause(&it.cause);
            trouble.since_instant(it.first).affecting([Some(facts.how_often(it))])
        })
    });
    errors.collect()
}

/// Each peer's address, and why it gave no status.
pub(super) fn silent_peers(peers: &[(&str, &str)]) -> Option<Trouble> {
    let (_, why) = peers.first()?;
    let title = format!("No answer from {}", count(peers.len() as u64, "other replica"));
    let doing = "Serving its own clients. A pause, a reload or a cancel reaches only the replicas that answer.";
    let addresses = Vec::from_iter(peers.iter().map(|(address, _)| *address));
    Some(Trouble::warning("peer_silent", title).subject(list(&addresses)).doing(doing).cause(why))
}
