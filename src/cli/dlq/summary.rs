//! `riprap dlq summary`: counts the parked messages by reason, cause and routing key.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::SystemTime;

use serde_json::{Value as Json, json};

use super::dead_letters::DeadLetters;
use super::filter::Filter;
use super::messages;
use super::progress::Progress;
use super::read::{self, Matches};
use crate::amqp::Message;
use crate::amqp::parking::Record;
use crate::amqp::wire::{MAX_NAME, text};
use crate::cli::failure::Failure;
use crate::cli::terminal::{escape_json, print, table, text as cell};

/// How many different values are counted in each grouping. Any others share a group.
const MAX_GROUPS: usize = 1000;
/// How many of those a person is shown.
const MAX_SHOWN: usize = 20;
const NONE: &str = "(none)";
const OTHERS: &str = "(others)";

#[derive(Default)]
struct Summary {
    all: Group,
    groupings: [BTreeMap<String, Group>; 3],
}

/// Each grouping's key in the JSON, and the key of its values.
const GROUPINGS: [(&str, &str); 3] = [("reasons", "reason"), ("causes", "cause"), ("routing_keys", "routing_key")];

#[derive(Clone, Copy, Default)]
struct Group {
    count: u32,
    oldest: Option<SystemTime>,
    newest: Option<SystemTime>,
}

pub async fn summary(queue: &mut DeadLetters<'_>, filter: &Filter) -> Result<(), Failure> {
    let mut summary = Summary::default();
    let add = async |batch: Vec<&Message>, _: &mut Progress| {
        batch.into_iter().for_each(|message| summary.add(&Record::of(message)));
        true
    };
    read::visit(queue, filter, u32::MAX, Matches::Keep, add).await?;
    if queue.target().wants_json() {
        print(&escape_json(&format!("{:#}\n", summary.json())))
    } else {
        print(&summary.lines(queue.name()))
    }
}

impl Summary {
    fn add(&mut self, record: &Record<'_>) {
        let one = Group { count: 1, oldest: record.failed_at(), newest: record.failed_at() };
        self.all.merge(one);
        for (groups, value) in self.groupings.iter_mut().zip([record.reason(), record.cause(), record.routing_key()]) {
            let value = value.map_or(NONE.into(), |value| text(value.get(..MAX_NAME).unwrap_or(value)));
            let has_room = groups.len() < MAX_GROUPS || groups.contains_key(&*value);
            groups.entry(if has_room { value.into_owned() } else { OTHERS.into() }).or_default().merge(one);
        }
    }

    fn json(&self) -> Json {
        let mut json = self.all.json();
        for ((name, key), groups) in GROUPINGS.into_iter().zip(&self.groupings) {
            json[name] = rows(groups, key, usize::MAX).into();
        }
        json
    }

    fn lines(&self, queue: &str) -> String {
        let all = self.all.json();
        let span =
            self.all.oldest.map(|_| format!(", parked from {} to {}", cell(&all["oldest"]), cell(&all["newest"])));
        let mut lines = vec![format!("{} in {queue}{}", messages(self.all.count), span.unwrap_or_default())];
        for ((_, key), groups) in GROUPINGS.into_iter().zip(&self.groupings).filter(|(_, it)| !it.is_empty()) {
            lines.push(String::new());
            lines.extend(table(rows(groups, key, MAX_SHOWN).iter(), &format!("count {key} oldest newest")));
        }
        lines.join("\n") + "\n"
    }
}

/// The `most` largest groups, and then one for the others.
fn rows(groups: &BTreeMap<String, Group>, key: &str, most: usize) -> Vec<Json> {
    let mut sorted = Vec::from_iter(groups.iter().map(|(value, &group)| (value.as_str(), group)));
    sorted.sort_by_key(|&(value, group)| (value == OTHERS, Reverse(group.count)));
    let mut others = Group::default();
    sorted.drain(most.min(sorted.len())..).for_each(|(_, group)| others.merge(group));
    sorted.extend((others.count > 0).then_some((OTHERS, others)));
    let row = |(value, group): (&str, Group)| {
        let mut row = group.json();
        row[key] = value.into();
        row
    };
    sorted.into_iter().map(row).collect()
}

impl Group {
    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.oldest = self.oldest.into_iter().chain(other.oldest).min();
        self.newest = self.newest.max(other.newest);
    }

    fn json(self) -> Json {
        let show = |time: Option<SystemTime>| time.map(|time| humantime::format_rfc3339(time).to_string());
        json!({"count": self.count, "oldest": show(self.oldest), "newest": show(self.newest)})
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::amqp::Origin;
    use crate::amqp::parking::format::ROUTING_KEY;
    use crate::amqp::wire::{Header, TableBuf, Value};

    #[test]
    fn routing_keys_that_all_differ_take_bounded_room_and_are_all_counted() {
        let mut summary = Summary::default();
        for key in (0..3 * MAX_GROUPS).map(|number| number.to_string()) {
            let headers = TableBuf::from_iter([(ROUTING_KEY, Value::string(key.as_bytes()))]);
            let header = Header::default().encode_with(headers.as_table());
            summary.add(&Record::of(&Message::new(Origin { exchange: b"", routing_key: b"" }, &header, 0, None)));
        }
        assert_eq!(summary.groupings[2].len(), MAX_GROUPS + 1);
        let shown = rows(&summary.groupings[2], "key", MAX_SHOWN);
        assert_eq!(shown[MAX_SHOWN]["count"], 3 * MAX_GROUPS - MAX_SHOWN);
    }
}
