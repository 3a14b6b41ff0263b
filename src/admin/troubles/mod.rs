//! Works out what is wrong from a replica's status, so that the page, `riprap status` and `riprap top` say the same.

mod command;
mod messages;
mod postgres;
mod replica;
mod servers;
mod trouble;
mod words;

use std::time::{Duration, Instant};

pub use command::{quote, with_flags};
use serde_json::{Value, json};
use tokio::time::timeout;
use trouble::{Severity, Trouble};
pub use words::duration;
use words::{count, list};

use super::json::{self, age, items, number, sum, text};
use super::peer_reports;
use crate::health::clients::{ClientInfo, Filter, Protocol};
use crate::health::peers::Report;
use crate::health::{Occurrences, Problem};
use crate::replica::Replica;

/// How long something that happens in an instant, such as a timeout, stays a trouble.
const RECENT: Duration = Duration::from_secs(15);
/// So that one kind cannot push the others off the screen.
const MAX_OF_A_KIND: usize = 5;
const MAX_NOTES: usize = 20;
const MAX_IN_HEADLINE: usize = 3;
/// With the wait for a check, this is still less than a peer waits for the status.
const LISTING_TIMEOUT: Duration = Duration::from_millis(600);

/// What the troubles are worked out from.
struct Facts<'a> {
    status: &'a Value,
    problems: &'a [(Problem, Occurrences)],
    now: Instant,
}

/// A replica's own status, with its troubles.
pub async fn status(replica: &Replica) -> Value {
    replica.health.check_servers().await;
    let (mut status, now) = (json!(replica.status()), Instant::now());
    let mut troubles = Facts { status: &status, problems: &replica.health.problems.list(now), now }.troubles();
    if troubles.iter().any(Trouble::wants_holders) {
        let filter = Filter { protocol: Some(Protocol::Postgres), ..Filter::default() };
        let mut clients = timeout(LISTING_TIMEOUT, replica.clients(&filter)).await.unwrap_or_default().clients;
        clients.retain(|client| client.held_seconds.is_some());
        clients.sort_unstable_by(ClientInfo::order);
        troubles.iter_mut().for_each(|trouble| trouble.name_holders(&clients));
    }
    for (field, value) in verdict(troubles) {
        status[field] = value;
    }
    status
}

/// Adds the troubles of the peers in `report` to its own.
pub fn add_peers(report: &mut Report) {
    let of = |list: Option<&Value>| -> Vec<Trouble> {
        list.into_iter().flat_map(items).filter_map(|it| serde_json::from_value(it.clone()).ok()).collect()
    };
    let mut troubles = of(report.get("troubles"));
    let mut silent = Vec::new();
    for peer in peer_reports(report) {
        let address = text(&peer["address"]);
        silent.extend(peer["error"].as_str().map(|why| (address, why)));
        for trouble in of(peer.get("troubles")) {
            if trouble.is_worth_adding_to(&troubles) {
                troubles.push(trouble.on_peer(address));
            }
        }
    }
    troubles.extend(replica::silent_peers(&silent));
    report.extend(verdict(troubles).map(|(field, value)| (field.into(), value)));
}

fn verdict(mut all: Vec<Trouble>) -> [(&'static str, Value); 3] {
    all.sort_by_key(Trouble::severity);
    let mut troubles = Vec::<Trouble>::new();
    for trouble in all {
        let most = if trouble.severity() == Severity::Note { MAX_NOTES } else { MAX_OF_A_KIND };
        if troubles.iter().filter(|other| other.kind() == trouble.kind()).count() < most {
            troubles.push(trouble);
        }
    }
    let severity = troubles.first().map(Trouble::severity).filter(|severity| *severity != Severity::Note);
    let worst = troubles.iter().filter(|trouble| Some(trouble.severity()) == severity);
    let headline = headline(worst.map(Trouble::title));
    [
        ("headline", headline.into()),
        ("severity", severity.map_or(json!("ok"), |it| json!(it))),
        ("troubles", json!(troubles)),
    ]
}

fn headline<'a>(all: impl Iterator<Item = &'a str>) -> String {
    let mut titles = Vec::new();
    for title in all {
        if !titles.contains(&title) {
            titles.push(title);
        }
    }
    let down: Option<Vec<_>> = titles.iter().map(|title| title.strip_suffix(" is down")).collect();
    match down {
        _ if titles.is_empty() => "Everything is up".into(),
        Some(names) if names.len() > 1 => list(&names).replace(" The broker", " the broker") + " are down",
        _ => {
            let more = titles.split_off(titles.len().min(MAX_IN_HEADLINE)).len() as u64;
            titles.join(". ") + &if more > 0 { format!(". And {}", count(more, "more trouble")) } else { String::new() }
        }
    }
}

impl<'a> Facts<'a> {
    fn troubles(&self) -> Vec<Trouble> {
        let mut troubles =
            [servers::find, replica::find, postgres::find, messages::find].map(|find| find(self)).concat();
        troubles.extend(replica::other_errors(self, &troubles));
        troubles
    }

    fn clusters(&self) -> impl Iterator<Item = &'a Value> + use<'a> {
        json::clusters(self.status)
    }

    fn pools(&self) -> impl Iterator<Item = &'a Value> + use<'a> {
        json::pools(self.status)
    }

    /// The problems that last, or have just happened.
    fn recent(&self) -> impl Iterator<Item = &'a (Problem, Occurrences)> {
        self.problems.iter().filter(|(_, it)| self.is_recent(it))
    }

    fn is_recent(&self, it: &Occurrences) -> bool {
        it.last.is_none_or(|last| self.now < last + RECENT)
    }

    /// How often a problem has happened, as in "12 times, the last 3 s ago".
    fn how_often(&self, it: &Occurrences) -> String {
        let ago = duration(self.now.saturating_duration_since(it.last.unwrap_or(self.now)));
        if it.count == 1 {
            format!("Once, {ago} ago")
        } else {
            format!("{}, the last {ago} ago", count(it.count, "time"))
        }
    }

    fn until(&self, time: &Value) -> Option<String> {
        json::time_left(self.status, time).map(duration)
    }
}

#[cfg(test)]
mod tests;
