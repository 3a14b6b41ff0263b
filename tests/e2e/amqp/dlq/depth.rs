//! How many messages each dead-letter queue holds, and how old they are, in the status, the metrics and `dlq list`.

use std::process::Command;

use serde_json::{Value, json};

use super::{assert_in_order, incident};
use crate::amqp::command::{Dlq, park, success};
use crate::amqp::fixture::Fixture;
use crate::amqp::on_both_kinds;
use crate::harness::amqp::Kind;
use crate::harness::{Riprap, eventually};

/// Waits until the status shows this depth, and a time that starts with `oldest`.
async fn shown(riprap: &Riprap, depth: u32, oldest: &str) -> Value {
    eventually(&format!("a depth of {depth} since {oldest}"), async || {
        let row = riprap.status().await["dead_letter_queues"][0].clone();
        (row["depth"] == depth && row["oldest"].as_str().is_some_and(|it| it.starts_with(oldest))).then_some(row)
    })
    .await
}

async fn list(riprap: &Riprap, flags: &[&str]) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_riprap"));
    success(command.env_clear().args(["dlq", "list", "--admin", &riprap.admin.to_string()]).args(flags), b"").await
}

on_both_kinds!(a_new_process_shows_what_was_parked_before_it_and_follows_a_purge);
async fn a_new_process_shows_what_was_parked_before_it_and_follows_a_purge(kind: Kind) {
    let mut fixture = Fixture::around(incident(kind, 0..5).await, "").await;
    let (mut consumer, riprap, parked) = (fixture.consumer(1).await, &fixture.riprap, fixture.queue.parked());
    let row = shown(riprap, 5, "2023-11-14T22:13:20Z").await;
    assert_eq!([&row["queue"], &row["name"]], [&json!(fixture.queue.name), &json!(parked.name)]);
    let (metrics, labels) = (riprap.metrics().await, [("queue", &*fixture.queue.name)]);
    assert_eq!(metrics.sum("riprap_amqp_dead_letter_messages", &labels), 5.0);
    assert!(metrics.sum("riprap_amqp_dead_letter_age_seconds", &labels) > 365.0 * 86_400.0);
    assert!(list(riprap, &[]).await.contains(&format!("{}  5  ", parked.name)));

    Dlq::new("purge", &fixture.queue).with(["--until", "2023-11-14T22:13:21Z", "--yes"]).output().await;
    shown(riprap, 3, "2023-11-14T22:13:22Z").await;
    fixture.riprap.terminate().await;
    consumer.until_closed().await;
    fixture.riprap.exits_cleanly().await;
    assert_in_order(&parked, 2..5).await;
}

#[tokio::test]
async fn a_queue_stays_listed_after_its_consumer_has_left() {
    let fixture = Fixture::new("").await;
    assert_eq!(list(&fixture.riprap, &["--json"]).await.trim(), "[]");
    park(&fixture, ["one", "two"]).await;
    shown(&fixture.riprap, 2, "2").await;
    let listed: Value = list(&fixture.riprap, &["--json"]).await.parse().unwrap();
    assert!(listed[0]["depth"] == 2 && listed[0]["age_seconds"].as_u64().unwrap() < 600, "{listed}");
}
