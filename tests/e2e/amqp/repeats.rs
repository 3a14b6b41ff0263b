//! What a lost broker connection repeats: deliveries that were acked too late, and unconfirmed publishes.

use super::cases;
use super::fixture::Fixture;
use crate::harness::amqp::{AMQPValue, Client, Delivery, Kind, Message, Property, Queue, Settlement, text};
use crate::harness::{Relay, wait_until};

async fn relayed(kind: Kind) -> (Fixture, Relay) {
    let queue = Queue::new(kind).await;
    let relay = Relay::to(queue.broker()).await;
    let mut fixture = Fixture::through(relay.address, queue, "").await;
    fixture.login = fixture.login.without_blocked_notices();
    (fixture, relay)
}

fn with_id(id: &str) -> Message {
    Message::persistent("the same body").with(Property::MessageId, id)
}

async fn hold(client: &mut Client, count: usize) -> Vec<Delivery> {
    let mut held = Vec::new();
    for _ in 0..count {
        held.push(client.delivery().await);
    }
    held
}

cases!(an_ack_after_the_broker_was_lost_counts:
    classic_during_the_outage = (Kind::Classic, true),
    quorum_during_the_outage = (Kind::Quorum, true),
    classic_after_it = (Kind::Classic, false),
    quorum_after_it = (Kind::Quorum, false));
async fn an_ack_after_the_broker_was_lost_counts((kind, is_during): (Kind, bool)) {
    let (fixture, relay) = relayed(kind).await;
    fixture.queue.put((0..21).map(|number| with_id(&number.to_string()))).await;
    let mut client = fixture.consumer(30).await;
    let held = hold(&mut client, 21).await;
    relay.go_down();
    fixture.riprap.wait_for_log(&["lost its broker"]).await;
    fixture.queue.wait_for(21).await;
    if !is_during {
        relay.heal();
        fixture.queue.wait_for(0).await;
    }
    client.settle(&held[0], Settlement::Requeue).await;
    for delivery in &held[1..] {
        client.settle(delivery, Settlement::Ack).await;
    }
    relay.heal();
    assert_eq!(client.take(Settlement::Ack).await.message.property(Property::MessageId), Some(&b"0"[..]));

    // A new message is no redelivery, however alike.
    fixture.queue.put([with_id("7")]).await;
    assert!(!client.take(Settlement::Ack).await.redelivered);
    fixture.assert_none_parked(client).await;
}

#[tokio::test]
async fn only_a_message_that_is_surely_the_acked_one_is_kept_from_its_consumer() {
    let (fixture, relay) = relayed(Kind::Classic).await;
    let transient = with_id("transient").with(Property::DeliveryMode, [1]);
    let replayed = with_id("replayed").with_header("x-riprap-queue", text(&fixture.queue.name));
    let other_body = Message::persistent("another body").with(Property::MessageId, "twin");
    fixture.queue.put([Message::persistent("no id"), transient, replayed, with_id("twin")]).await;
    let mut client = fixture.consumer(10).await;
    let acked = hold(&mut client, 4).await;
    fixture.queue.put([with_id("twin"), other_body]).await;
    let failed = hold(&mut client, 2).await;
    relay.go_down();
    fixture.riprap.wait_for_log(&["lost its broker"]).await;
    for (held, settlement) in [(acked, Settlement::Ack), (failed, Settlement::Requeue)] {
        for delivery in held {
            client.settle(&delivery, settlement).await;
        }
    }
    relay.heal();
    let again = client.take_many(5, Settlement::Ack).await;
    let mut ids = Vec::from_iter(again.iter().map(|it| it.message.property(Property::MessageId).unwrap_or_default()));
    ids.sort_unstable();
    assert_eq!(ids, ["", "replayed", "transient", "twin", "twin"].map(str::as_bytes));
    fixture.assert_none_parked(client).await;
}

#[tokio::test]
async fn an_ack_whose_redelivery_went_elsewhere_does_not_settle_a_later_message() {
    let (fixture, relay) = relayed(Kind::Classic).await;
    fixture.queue.put([with_id("job")]).await;
    let mut client = fixture.consumer(10).await;
    let first = client.delivery().await;
    relay.go_down();
    fixture.riprap.wait_for_log(&["lost its broker"]).await;
    client.settle(&first, Settlement::Ack).await;
    fixture.queue.wait_for(1).await;
    let [_] = fixture.queue.take().await;
    relay.heal();
    fixture.queue.put([with_id("job")]).await;
    assert!(!client.delivery().await.redelivered);
    drop(client);
    assert!(fixture.consumer(10).await.delivery().await.redelivered);
}

#[tokio::test]
async fn a_publish_that_is_sent_again_is_marked_if_the_mark_fits() {
    let (mut fixture, relay) = relayed(Kind::Classic).await;
    fixture.login.frame_max = 8192;
    let padded = |length| Message::persistent("full").with_header("padding", text(&"x".repeat(length)));
    let full = padded(8192 - 8 - padded(0).content_header().len());
    let mut client = fixture.client().await;
    client.select_confirms().await;
    client.publish(&fixture.queue.name, "before").await;
    client.confirmed([1]).await;
    relay.go_silent_at("unconfirmed");
    let unconfirmed = Message::persistent("unconfirmed").with_header("tenant", text("acme"));
    client.publish(&fixture.queue.name, unconfirmed.clone()).await;
    client.publish(&fixture.queue.name, full.clone()).await;
    relay.wait_for_fault().await;
    relay.cut();
    relay.heal();
    client.confirmed([2, 3]).await;
    client.publish(&fixture.queue.name, "after").await;
    client.confirmed([4]).await;

    wait_until("the four messages", async || fixture.queue.ready().await == 4).await;
    let [before, marked, unmarked, after] = fixture.queue.take().await;
    assert_eq!(marked.header("x-riprap-resent"), Some(AMQPValue::Boolean(true)));
    assert_eq!(marked.without_riprap_headers(), unconfirmed);
    assert_eq!([before, unmarked, after], ["before".into(), full, "after".into()]);
}
