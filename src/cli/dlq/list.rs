//! `riprap dlq list`. AMQP cannot list queues, so the names come from the status of a replica and its peers.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde_json::Value;

use crate::admin::{items, status_call};
use crate::cli::admin::{Reports, dead_letter_table};
use crate::cli::failure::Failure;
use crate::cli::terminal::{escape_json, note, print};
use crate::health::peers::Remote;

pub async fn list(remote: &Remote, json: bool) -> Result<(), Failure> {
    let reports = Reports::fetch(remote, status_call()).await?;
    let queues = merge(reports.each().flat_map(|(_, status)| items(&status["dead_letter_queues"])));
    if json {
        print(&escape_json(&format!("{:#}\n", Value::from(queues))))?;
    } else if queues.is_empty() {
        print("riprap knows of no dead-letter queue.\n")?;
    } else {
        print(&(dead_letter_table(queues.iter()).join("\n") + "\n"))?;
    }
    note(&format!(
        "AMQP cannot list queues. These names are from riprap at {} and its peers, which know the dead-letter queue \
         of each queue that has been consumed or forwarded through them since they started.\n",
        remote.url
    ));
    reports.check_all("get the status of")
}

/// One row for each queue, the longest first. It has the latest depth, and an age from any replica that knows one.
fn merge<'a>(rows: impl Iterator<Item = &'a Value>) -> Vec<Value> {
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_key(|row| Reverse(row["checked_at"].as_str()));
    let mut queues = BTreeMap::new();
    for row in rows {
        let latest = queues.entry([row["vhost"].as_str(), row["name"].as_str()]).or_insert_with(|| row.clone());
        if latest["oldest"].is_null() && latest["depth"].as_u64() > Some(0) {
            ["oldest", "age_seconds"].into_iter().for_each(|field| latest[field] = row[field].clone());
        }
    }
    let mut queues = Vec::from_iter(queues.into_values());
    queues.sort_by_key(|queue| Reverse(queue["depth"].as_u64()));
    queues
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn replicas_that_know_one_queue_give_one_row() {
        let row = |name, depth, at, age: Option<u32>| json!({"vhost": "/", "name": name, "depth": depth, "checked_at": at, "oldest": age, "age_seconds": age});
        let rows = [row("a", 1, "1", None), row("b", 5, "1", Some(60)), row("b", 7, "2", None)];
        assert_eq!(merge(rows.iter()), [row("b", 7, "2", Some(60)), row("a", 1, "1", None)]);
    }
}
