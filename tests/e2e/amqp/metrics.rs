//! What an operator sees of retries.

use super::stage::{ENDLESS_PAUSE, Stage};
use crate::harness::amqp::Verdict;

#[tokio::test]
async fn deliveries_retries_and_parked_messages_are_counted() {
    let stage = Stage::new("").await;
    let mut client = stage.consumer(1).await;
    for (times, verdict) in [(4, Verdict::Requeue), (1, Verdict::Reject), (1, Verdict::Ack)] {
        stage.queue.put(["counted"]).await;
        client.take_many(times, verdict).await;
    }
    let expected: [(_, &[_], _); 7] = [
        ("clients", &[], 1),
        ("deliveries_total", &[], 6),
        ("retries_total", &[("tier", "quick")], 3),
        ("retries_total", &[("tier", "patient")], 0),
        ("parked_total", &[("reason", "quick")], 1),
        ("parked_total", &[("reason", "rejected")], 1),
        ("kept_bytes", &[], 0),
    ];
    for (name, labels, value) in expected {
        let name = format!("riprap_amqp_{name}");
        stage.riprap.wait_for_metric(&name, labels, value.into()).await;
    }
}

#[tokio::test]
async fn waiting_messages_are_counted_until_their_consumer_leaves() {
    let stage = Stage::new(ENDLESS_PAUSE).await;
    let waiting = |count| stage.riprap.wait_for_metric("riprap_amqp_waiting_messages", &[], count);
    stage.queue.put(["one", "two"]).await;
    let mut client = stage.consumer(1).await;
    client.take_many(2, Verdict::Requeue).await;
    waiting(2.0).await;
    drop(client);
    waiting(0.0).await;
}
