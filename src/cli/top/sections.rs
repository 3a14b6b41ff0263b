//! The tables of `riprap top`, as text that cannot drive a terminal.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde_json::Value;

use super::snapshot::Snapshot;
use crate::admin::json::{self, age, number};
use crate::admin::{duration, items};
use crate::cli::admin::troubles::seconds;
use crate::cli::terminal::{columns, escape, text};

pub const HOLDERS: &str = "Longest holders";

pub struct Section {
    title: &'static str,
    header: Vec<String>,
    rows: Vec<Vec<String>>,
}

/// The columns of each section come in order of importance, since a narrow terminal drops the last ones.
pub fn all(snapshot: &Snapshot) -> Vec<Section> {
    let has = |field: &str| snapshot.replicas().any(|it| it[field].is_object() || it[field].get(0).is_some());
    let mut sections = Vec::from_iter(has("postgres").then(|| pools(snapshot)));
    sections.push(holders(snapshot));
    sections.extend(has("postgres").then(|| waiters(snapshot)));
    sections.extend(Some(standbys(snapshot)).filter(|section| !section.rows.is_empty()));
    sections.extend((has("amqp") || has("forwards")).then(|| queues(snapshot)));
    sections.push(events(snapshot));
    if snapshot.replicas().count() == 1 {
        sections.iter_mut().for_each(|section| section.remove_column("REPLICA"));
    }
    sections
}

impl Section {
    fn new<const N: usize>(title: &'static str, header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Self {
        Self { title, header: header.map(Into::into).into(), rows: rows.map(Into::into).collect() }
    }

    pub fn title(&self) -> &'static str {
        self.title
    }

    pub fn header(&self) -> &[String] {
        &self.header
    }

    pub fn rows(&self) -> &[Vec<String>] {
        &self.rows
    }

    /// For a file or a pipe.
    pub fn lines(self) -> Vec<String> {
        let title = if self.rows.is_empty() { format!("\n{}: none", self.title) } else { format!("\n{}", self.title) };
        let table = if self.rows.is_empty() { Vec::new() } else { columns(&[vec![self.header], self.rows].concat()) };
        [title].into_iter().chain(table.into_iter().map(|line| format!("  {line}"))).collect()
    }

    fn remove_column(&mut self, name: &str) {
        if let Some(column) = self.header.iter().position(|other| other == name) {
            self.rows.iter_mut().chain([&mut self.header]).for_each(|row| drop(row.remove(column)));
        }
    }
}

fn pools(snapshot: &Snapshot) -> Section {
    let mut pools =
        Vec::from_iter(snapshot.replicas().flat_map(|replica| json::pools(replica).map(move |pool| (replica, pool))));
    pools.sort_by_key(|(_, pool)| Reverse((pool["waiters"].as_u64(), pool["active"].as_u64())));
    let rows = pools.into_iter().map(|(replica, pool)| {
        let [database, user, active, waiters, idle] =
            ["database", "user", "active", "waiters", "idle"].map(|field| text(&pool[field]));
        let limit = if pool["max_connections"] == 0 { String::new() } else { format!("/{}", pool["max_connections"]) };
        let wait = if pool["waiters"] == 0 { "-".into() } else { seconds(&pool["longest_wait_seconds"]) };
        let pinned = items(&pool["pinned"]).count().to_string();
        [database, user, active + &limit, waiters, wait, idle, pinned, place(&replica["address"])]
    });
    Section::new("Pools", ["DATABASE", "USER", "IN USE", "WAITING", "LONGEST", "IDLE", "PINNED", "REPLICA"], rows)
}

fn standbys(snapshot: &Snapshot) -> Section {
    let rows = snapshot.replicas().flat_map(|replica| {
        json::clusters(replica).flat_map(|cluster| items(&cluster["standbys"])).map(move |it| {
            let seen = age(replica, &it["seen_at"]).map(|age| duration(age) + " ago").unwrap_or_default();
            let state =
                it["left_out"].as_str().map_or("takes reads".into(), |why| format!("left out: {}", escape(why)));
            [text(&it["address"]), seconds(&it["lag_seconds"]), seen, place(&replica["address"]), state]
        })
    });
    Section::new("Standbys", ["ADDRESS", "LAG", "SEEN", "REPLICA", "STATE"], rows)
}

fn holders(snapshot: &Snapshot) -> Section {
    let rows = snapshot.holders().map(|client| {
        let doing = match client["unsettled"].as_u64() {
            Some(unsettled) => format!("{unsettled} unsettled from {}", text(&client["queues"])),
            None => text(&client["statement"]),
        };
        let [id, who, pool, address, replica] = identify(client);
        [id, seconds(&client["held_seconds"]), text(&client["state"]), who, pool, address, replica, doing]
    });
    Section::new(HOLDERS, ["ID", "HELD", "STATE", "APPLICATION", "USER", "ADDRESS", "REPLICA", "DOING"], rows)
}

fn waiters(snapshot: &Snapshot) -> Section {
    let rows = snapshot.waiters().filter(|client| client["protocol"] == "postgres").map(|client| {
        let [id, who, pool, address, replica] = identify(client);
        [id, seconds(&client["state_seconds"]), who, pool, address, replica, text(&client["statement"])]
    });
    Section::new("Waiters", ["ID", "WAITED", "APPLICATION", "USER", "ADDRESS", "REPLICA", "STATEMENT"], rows)
}

/// A client's id, name, user with its database or virtual host, address and replica.
pub fn identify(client: &Value) -> [String; 5] {
    let either = |one: &str, other: &str| text(client.get(one).filter(|it| *it != "").unwrap_or(&client[other]));
    let user = format!("{}@{}", text(&client["user"]), either("database", "vhost"));
    let name = either("application_name", "connection_name");
    [text(&client["id"]), name, user, text(&client["address"]), place(&client["replica"])]
}

/// A queue's counts are summed over the replicas, except its dead-letter queue's depth, which each reads for itself.
fn queues(snapshot: &Snapshot) -> Section {
    let mut queues = BTreeMap::<[String; 2], [u64; 4]>::new();
    for replica in snapshot.replicas() {
        for it in items(&replica["amqp"]["queues"]) {
            let counts = queues.entry([text(&it["name"]), text(&it["vhost"])]).or_default();
            for (count, field) in counts.iter_mut().zip(["consumers", "paused_consumers", "waiting"]) {
                *count += number(&it[field]);
            }
        }
        for it in items(&replica["forwards"]) {
            let [consumers, paused, waiting, _] = queues.entry([text(&it["queue"]), text(&it["vhost"])]).or_default();
            *consumers += 1;
            *paused += u64::from(it["state"] != "forwarding");
            *waiting += number(&it["waiting"]);
        }
        for it in items(&replica["dead_letter_queues"]) {
            let [.., parked] = queues.entry([text(&it["queue"]), text(&it["vhost"])]).or_default();
            *parked = number(&it["depth"]).max(*parked);
        }
    }
    let mut queues = Vec::from_iter(queues);
    queues.sort_by_key(|&(_, [_, paused, waiting, parked])| Reverse((paused, waiting, parked)));
    let rows = queues.into_iter().map(|([name, vhost], counts)| {
        let [consumers, paused, waiting, parked] = counts.map(|count| count.to_string());
        [name, vhost, consumers, paused, waiting, parked]
    });
    Section::new("Queues", ["QUEUE", "VHOST", "CONSUMERS", "PAUSED", "WAITING", "PARKED"], rows)
}

fn events(snapshot: &Snapshot) -> Section {
    let rows = snapshot.events().iter().map(|event| {
        let ago = age(snapshot.status(), &event["at"]).map(duration).unwrap_or_default();
        let [kind, count, subject, detail] = ["event", "count", "subject", "detail"].map(|field| text(&event[field]));
        [ago, kind, count, subject, place(&event["peer"]), detail]
    });
    Section::new("Recent events", ["AGO", "EVENT", "COUNT", "SUBJECT", "REPLICA", "DETAIL"], rows)
}

/// A peer's address, which is null for the replica that was asked.
fn place(address: &Value) -> String {
    if address.is_null() { "this".into() } else { text(address) }
}
