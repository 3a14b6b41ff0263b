//! Postgres clients that wait, get errors or are refused, although their server is up.

use std::time::Duration;

use serde_json::Value;

use super::command::command;
use super::trouble::{Holders, Trouble};
use super::words::{duration, if_any};
use super::{Facts, items, number, sum, text};
use crate::health::{Occurrences, Problem};

/// A wait for a connection that is shorter than this is ordinary pooling.
const SLOW_SECONDS: f64 = 1.0;
const POOL_TIMEOUT: &str = "pool_timeout";
const LOCK_NOT_AVAILABLE: &str = "lock_not_available";

pub(super) fn find(facts: &Facts) -> Vec<Trouble> {
    let is_paused = |pool: &Value| {
        !facts.status["paused_until"].is_null()
            || items(&facts.status["paused_databases"]).any(|paused| paused["database"] == pool["database"])
    };
    let up = facts.clusters().filter(|cluster| cluster["breaker"] == "closed");
    let pools = up.flat_map(|cluster| items(&cluster["pools"]).map(move |pool| (cluster, pool)));
    let full = pools.filter(|(_, pool)| !is_paused(pool)).filter_map(|(cluster, it)| full_pool(facts, cluster, it));
    let errors = facts.recent().filter_map(|(problem, occurrences)| error(facts, problem, occurrences));
    full.chain(errors).collect()
}

/// A pool's user and database.
pub(super) fn key(pool: &Value) -> [String; 2] {
    ["user", "database"].map(|field| text(&pool[field]).into())
}

pub(super) fn waiters<'a>(pools: impl Iterator<Item = &'a Value>) -> Option<String> {
    let pools = Vec::from_iter(pools);
    let longest = pools.iter().filter_map(|pool| pool["longest_wait_seconds"].as_f64()).fold(0.0, f64::max);
    let longest = duration(Duration::try_from_secs_f64(longest).unwrap_or_default());
    if_any(sum(pools.into_iter(), "waiters"), "client", &format!(" waiting, the longest for {longest}"))
}

fn full_pool(facts: &Facts, cluster: &Value, pool: &Value) -> Option<Trouble> {
    let [active, abandoned, limit] = ["active", "abandoned", "max_connections"].map(|field| number(&pool[field]));
    let is_full = (1..=active + abandoned).contains(&limit);
    // The next client would time out too, for as long as the pool stays full.
    let timeout = Problem::Signal { reason: POOL_TIMEOUT, pool: Some(key(pool)) };
    let timeouts = facts.problems.iter().find(|(problem, it)| *problem == timeout && (is_full || facts.is_recent(it)));
    let is_slow = pool["longest_wait_seconds"].as_f64().is_some_and(|seconds| seconds >= SLOW_SECONDS);
    let title = match (is_full, timeouts.is_some(), is_slow) {
        (_, false, false) => return None,
        (true, true, _) => "A pool is full, and clients time out",
        (true, false, true) => "A pool is full, and clients are waiting",
        (false, _, true) => "Clients are waiting for a connection",
        (false, true, false) => "Clients have timed out waiting for a pool",
    };
    let [user, database] = key(pool);
    let mut cause = format!("{active} in use, of which {} pinned", items(&pool["pinned"]).count());
    cause.extend((abandoned > 0).then(|| format!("; {abandoned} abandoned and still running")));
    cause.extend((limit > 0).then(|| format!("; the limit is {limit}")));
    let mut trouble = Trouble::warning("pool_full", title).subject(format!("{user} on {database}")).cause(&cause);
    if let Some((_, it)) = timeouts {
        trouble = trouble.since_instant(it.first);
    }
    let timeouts = timeouts.map(|(_, it)| format!("Timed out: {}", facts.how_often(it).to_lowercase()));
    let trouble = trouble.affecting([waiters([pool].into_iter()), timeouts]);
    Some(match (is_full, is_slow) {
        (true, _) => trouble
            .doing("Serving clients in turn, as connections come free.")
            .held_by(Holders::Blocking(vec![key(pool)]))
            .suggesting("See who holds it", command("clients", &[("user", &user), ("database", &database)])),
        (false, true) => trouble
            .doing("The pool has room, so max_total_connections or the server's own limit is reached, or logins hang.")
            .held_by(Holders::Blocking(items(&cluster["pools"]).map(key).collect()))
            .suggesting("See who holds connections", command("clients", &[])),
        (false, false) => trouble.doing("Serving clients again: the pool is no longer full."),
    })
}

fn error(facts: &Facts, problem: &Problem, it: &Occurrences) -> Option<Trouble> {
    let trouble = match problem {
        Problem::Signal { reason: LOCK_NOT_AVAILABLE, pool: Some(pool) } => lock_timeouts(facts, pool),
        Problem::Signal { reason, pool } => {
            let trouble = signal(facts, reason, pool.is_some())?;
            pool.iter().fold(trouble, |trouble, [user, database]| trouble.subject(format!("{user} on {database}")))
        }
        Problem::LoginRefused { cluster } => Trouble::warning("login_refused", "Postgres refuses clients' logins")
            .subject(cluster)
            .explaining(cluster)
            .doing("Failing the logins and statements for which it cannot open a server connection.")
            .cause(&it.cause),
        _ => return None,
    };
    Some(trouble.since_instant(it.first).affecting([Some(facts.how_often(it))]))
}

/// The lock's owner may be any user of the database, or no client of riprap's at all.
fn lock_timeouts(facts: &Facts, [user, database]: &[String; 2]) -> Trouble {
    let pools = facts.pools().filter(|pool| pool["database"] == **database && number(&pool["active"]) > 0);
    Trouble::warning(LOCK_NOT_AVAILABLE, "Statements time out waiting for a lock")
        .subject(format!("{user} on {database}"))
        .cause("Another transaction held the lock for longer than lock_timeout.")
        .doing("Telling each client what is safe to retry.")
        .held_by(Holders::Involved(pools.map(key).collect()))
        .suggesting("See the open transactions", command("clients", &[("database", database)]))
}

/// Deadlocks and serialization failures are part of an application's normal work.
fn signal(facts: &Facts, reason: &str, has_pool: bool) -> Option<Trouble> {
    let has_outage = facts.clusters().any(|cluster| cluster["breaker"] != "closed");
    let (title, meaning) = match reason {
        POOL_TIMEOUT if !has_pool => ("Logins time out", "No server connection came free within connect_timeout."),
        "unavailable" if !has_outage => ("Clients have found no server", "No server took a connection in time."),
        "pin_limit" => ("Clients cannot be pinned", "Pinned clients hold all the connections that may be pinned."),
        "query_timeout" => ("Statements time out", "They ran for longer than query_timeout or statement_timeout."),
        "transaction_lost" => ("Transactions were lost", "They lost their server connection, and were rolled back."),
        "outcome_unknown" => ("Commits have an unknown outcome", "The server's answer was lost."),
        "session_lost" => ("Sessions were lost", "The server connection that held their state was lost."),
        "too_many_connections" => (
            "Postgres clients are refused: too many connections",
            "riprap's max_clients, its limit on open files or the server's max_connections is reached.",
        ),
        "out_of_memory" => ("Clients run out of memory", "postgres.max_memory or the server's memory is used up."),
        "disk_full" => ("The Postgres server's disk is full", "The server fails statements with SQLSTATE 53100."),
        "configuration_limit_exceeded" | "insufficient_resources" => {
            ("Postgres is short of resources", "The server fails statements with SQLSTATEs of class 53.")
        }
        _ => return None,
    };
    let trouble = Trouble::warning(reason, title).cause(meaning).doing("Telling each client what is safe to retry.");
    Some(match reason {
        "pin_limit" => trouble.suggesting("See who is pinned", command("clients", &[("state", "pinned")])),
        POOL_TIMEOUT | "query_timeout" | "too_many_connections" | "out_of_memory" => {
            trouble.suggesting("See the clients", command("clients", &[("protocol", "postgres")]))
        }
        _ => trouble,
    })
}
