//! Messages that cannot be published, consumed, forwarded or parked, and those that are parked.

use serde_json::Value;

use super::command::{command, quote};
use super::trouble::{Severity, Trouble};
use super::words::{count, if_any};
use super::{Facts, RECENT, age, items, number, sum, text};
use crate::health::{Occurrences, Problem};

/// A forward keeps failing once this many posts in a row have failed.
const FAILURES: u64 = 2;

pub(super) fn find(facts: &Facts) -> Vec<Trouble> {
    let problems = facts.recent().filter_map(|(it, occurrences)| problem(facts, it, occurrences));
    let forwards = items(&facts.status["forwards"]).filter_map(|it| forward(facts, it));
    let parked = items(&facts.status["dead_letter_queues"]).filter_map(parked);
    // A supervisor may wait for minutes before each restart.
    let blocked = facts.problems.iter().filter_map(|(it, occurrences)| blocked(it, occurrences));
    blocked
        .chain(problems)
        .chain(forwards)
        .chain(resuming(facts))
        .chain(paused(facts))
        .chain(parked)
        .chain(unknown(facts))
        .collect()
}

fn problem(facts: &Facts, problem: &Problem, it: &Occurrences) -> Option<Trouble> {
    let trouble = match problem {
        Problem::PublisherBlocked => {
            let alarm = match (it.cause.contains("memory"), it.cause.contains("disk")) {
                (true, false) => "a memory alarm",
                (false, true) => "a disk alarm",
                _ => "an alarm",
            };
            Trouble::warning("broker_alarm", format!("The broker has {alarm}, and blocks publishers"))
                .explaining("amqp")
                .doing(
                    "Keeping publishers connected. Consumers go on, and only they or the broker's operator can end it.",
                )
                .affecting([Some(count(it.count, "blocked connection"))])
        }
        Problem::ParkingFails { queue } => Trouble::warning("parking_fails", "Parking is refused")
            .subject(queue)
            .explaining(queue)
            .doing("Keeping the failed messages unacknowledged, and trying again."),
        Problem::AmqpClientRefused => Trouble::warning("amqp_clients_refused", "AMQP clients are refused")
            .affecting([Some(facts.how_often(it))])
            .suggesting("See the clients", command("clients", &[("protocol", "amqp")])),
        _ => return None,
    };
    Some(trouble.since_instant(it.first).cause(&it.cause))
}

fn blocked(problem: &Problem, it: &Occurrences) -> Option<Trouble> {
    let Problem::QueueBlocked { vhost, queue } = problem else { return None };
    let unblock = format!("{} -- {}", command("unblock", &[("vhost", vhost)]), quote(queue));
    let trouble = Trouble::warning("queue_blocked", "A message keeps killing its consumer")
        .subject(queue)
        .explaining(queue)
        .doing("Parking no more, since the consumer may die on every message. If it does, fix the consumer.")
        .suggesting("If the message is at fault, park it", unblock);
    Some(trouble.since_instant(it.first).cause(&it.cause))
}

fn forward(facts: &Facts, forward: &Value) -> Option<Trouble> {
    let (failures, held) = (number(&forward["failures"]), number(&forward["held"]));
    let is_recent = age(facts.status, &forward["last_failed_at"]).is_some_and(|age| age < RECENT);
    let (kind, doing) = match text(&forward["state"]) {
        _ if forward["silent_since"].is_string() => {
            ("forward_stopped", "Waiting for its broker, which does not answer.")
        }
        "unauthorized" => {
            ("forward_stopped", "Its token was refused. Trying again when that changes, and once a minute.")
        }
        "disconnected" => ("forward_stopped", "Connecting to its broker."),
        "paused" if !has_outage(facts) => ("forward_failing", "Trying one message at a time, until one is accepted."),
        "forwarding" if failures >= FAILURES && (is_recent || held > 0) => {
            ("forward_failing", "Retrying each message, and parking those that are refused or run out of attempts.")
        }
        _ => return None,
    };
    let title = if kind == "forward_stopped" { "Forwarding has stopped" } else { "A forward keeps failing" };
    let queue = text(&forward["queue"]);
    let trouble =
        Trouble::warning(kind, title).subject(format!("{queue} to {}", text(&forward["to"]))).explaining(queue);
    let affected = [if_any(failures, "failed post", " in a row"), if_any(held, "message", " held")];
    let rest = Some("The messages in its queue".into());
    Some(trouble.doing(doing).affecting(affected).affecting([rest]).cause(text(&forward["last_error"])))
}

/// While the broker is down, its own trouble counts them.
fn resuming(facts: &Facts) -> Option<Trouble> {
    let amqp = Some(&facts.status["amqp"]).filter(|amqp| amqp["breaker"] == "closed")?;
    let clients = if_any(number(&amqp["resuming_clients"]), "client", "")?;
    let trouble = Trouble::warning("amqp_clients_resuming", "AMQP clients have lost their broker connection");
    Some(trouble.doing("Reconnecting, and restoring their channels.").affecting([Some(clients)]))
}

fn paused(facts: &Facts) -> impl Iterator<Item = Trouble> {
    let is_explained = has_outage(facts) || !facts.status["paused_until"].is_null();
    items(&facts.status["amqp"]["queues"]).filter(move |_| !is_explained).filter_map(|queue| {
        let consumers = if_any(number(&queue["paused_consumers"]), "consumer", "")?;
        let (vhost, name) = (text(&queue["vhost"]), text(&queue["name"]));
        let trouble = Trouble::warning("consumers_paused", "Consumers are paused").subject(place(vhost, name));
        Some(
            trouble
                .explaining(name)
                .doing(
                    "Leaving the messages of a consumer that fails them all to the others, and trying it now and then.",
                )
                .affecting([Some(consumers)])
                .suggesting("See the consumers", command("clients", &[("vhost", vhost), ("queue", name)])),
        )
    })
}

fn parked(queue: &Value) -> Option<Trouble> {
    let (depth, vhost) = (number(&queue["depth"]), text(&queue["vhost"]));
    let title = if_any(depth, "message", if depth == 1 { " is parked" } else { " are parked" })?;
    let causes = || items(&queue["causes"]);
    let cause = |it: &Value| {
        let label = match (it["cause"].as_str(), it["reason"].as_str()) {
            (Some(cause), Some(reason)) if !cause.starts_with(reason) => format!("{reason}, {cause}"),
            (cause, reason) => cause.or(reason).unwrap_or("no cause recorded").into(),
        };
        Some(format!("{} × {label}", number(&it["count"])))
    };
    let unread = Some(depth.saturating_sub(sum(causes(), "count"))).filter(|unread| *unread > 0);
    let replay = format!("{} -- {}", command("dlq replay", &[("vhost", vhost)]), quote(text(&queue["queue"])));
    Some(
        Trouble::new(Severity::Note, "parked", title)
            .subject(place(vhost, text(&queue["name"])))
            .since(&queue["oldest"])
            .affecting(causes().map(cause))
            .affecting([unread.map(|unread| format!("{unread} whose causes riprap has not counted"))])
            .suggesting("Replay them", replay),
    )
}

/// After a restart, an empty list of dead-letter queues must not pass for "nothing is parked".
fn unknown(facts: &Facts) -> Option<Trouble> {
    let (amqp, known) = (&facts.status["amqp"], &facts.status["dead_letter_queues"]);
    (amqp.is_object() && items(&amqp["queues"]).chain(items(known)).next().is_none()).then(|| {
        Trouble::new(Severity::Note, "parked_unknown", "Whether messages are parked is not known").doing(
            "Waiting for a consumer. riprap has no credentials of its own, so it reads a dead-letter queue with those \
             of the original queue's consumer.",
        )
    })
}

/// Whether something that consumers may depend on is down.
fn has_outage(facts: &Facts) -> bool {
    facts.clusters().chain(items(&facts.status["dependencies"])).any(|it| it["breaker"] != "closed")
}

fn place(vhost: &str, queue: &str) -> String {
    if vhost == "/" { queue.into() } else { format!("{queue} in {vhost}") }
}
