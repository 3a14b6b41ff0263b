//! What an operator sees of retries.

use amq_protocol::protocol::{basic, queue};

use super::fixture::{ENDLESS_PAUSE, Fixture};
use crate::harness::amqp::Settlement;

#[tokio::test]
async fn deliveries_retries_and_parked_messages_are_counted() {
    let fixture = Fixture::new("").await;
    let mut client = fixture.consumer(1).await;
    for (times, settlement) in [(4, Settlement::Requeue), (1, Settlement::Reject), (1, Settlement::Ack)] {
        fixture.queue.put(["counted"]).await;
        client.take_many(times, settlement).await;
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
        fixture.riprap.wait_for_metric(&format!("riprap_amqp_{name}"), labels, value.into()).await;
        if name.ends_with("_total") {
            let labels = [labels, &[("queue", &*fixture.queue.name)]].concat();
            fixture.riprap.wait_for_metric(&format!("riprap_amqp_queue_{name}"), &labels, value.into()).await;
        }
    }
}

#[tokio::test]
async fn waiting_messages_are_counted_until_their_consumer_leaves() {
    let fixture = Fixture::new(ENDLESS_PAUSE).await;
    let waiting = async |count| {
        fixture.riprap.wait_for_metric("riprap_amqp_waiting_messages", &[], count).await;
        let queue = [("queue", &*fixture.queue.name)];
        fixture.riprap.wait_for_metric("riprap_amqp_queue_waiting_messages", &queue, count).await;
    };
    fixture.queue.put(["one", "two"]).await;
    let mut client = fixture.consumer(1).await;
    client.take_many(2, Settlement::Requeue).await;
    waiting(2.0).await;
    drop(client);
    waiting(0.0).await;
}

#[tokio::test]
async fn only_a_queue_that_exists_and_has_a_name_of_its_own_keeps_series() {
    let fixture = Fixture::new("").await;
    let mut client = fixture.client().await;
    let generated = client.declare(queue::Declare { exclusive: true, ..Default::default() }).await;
    client.consume(&generated).await;
    client.publish(&generated, "counted").await;
    client.take(Settlement::Ack).await;
    let unnamed = [("vhost", ""), ("queue", "")];
    fixture.riprap.wait_for_metric("riprap_amqp_queue_deliveries_total", &unnamed, 1.0).await;

    client.send(basic::Consume { queue: "invented".into(), ..Default::default() }).await;
    assert_eq!(client.channel_error().await.reply_code, 404);
    fixture.riprap.wait_for_metric("riprap_amqp_queue_consumers", &[], 0.0).await;
    let metrics = fixture.riprap.metrics().await.0;
    assert!(!metrics.contains("invented") && !metrics.contains(&generated), "{metrics}");
}
