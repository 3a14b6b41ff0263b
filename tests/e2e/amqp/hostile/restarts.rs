//! Restoring connections on a broker that others change meanwhile.

use std::time::Duration;

use amq_protocol::protocol::{exchange, queue};

use crate::amqp::fixture::{Fixture, Path};
use crate::amqp::{cases, direct_and_relayed};
use crate::harness::amqp::{
    Client, Declare, Kind, Login, Message, Method, Policy, Property, Queue, Settlement, basic, table, text, tx, unique,
};
use crate::harness::{Relay, eventually, wait_until};

async fn behind_relay(queue: Queue, settings: &str) -> (Fixture, Relay) {
    let relay = Relay::to(queue.broker()).await;
    (Fixture::through(relay.address, queue, settings).await, relay)
}

async fn heal(fixture: &Fixture, relay: &Relay) {
    relay.heal();
    fixture.riprap.wait_for_metric("riprap_amqp_resumed_total", &[], 1.0).await;
}

async fn declare_exchange(client: &mut Client, name: &str, durable: bool) {
    let declare = exchange::Declare { exchange: name.into(), kind: "fanout".into(), durable, ..Default::default() };
    let exchange::DeclareOk {} = client.call(declare).await;
}

async fn delete_exchange(client: &mut Client, name: &str) {
    let exchange::DeleteOk {} = client.call(exchange::Delete { exchange: name.into(), ..Default::default() }).await;
}

async fn bind(client: &mut Client, queue: &str, exchange: &str) {
    let bind = queue::Bind { queue: queue.into(), exchange: exchange.into(), ..Default::default() };
    let queue::BindOk {} = client.call(bind).await;
}

#[tokio::test]
async fn what_was_durable_and_is_gone_stays_gone() {
    let (fixture, relay) = Fixture::with_relay("").await;
    let (kept, deleted) = (&fixture.queue, fixture.queue.suffixed("-deleted"));
    let (mut client, mut operator) = (fixture.client().await, kept.login.client().await);
    let [unbound, gone] = ["unbound", "gone"].map(unique);
    for exchange in [&unbound, &gone] {
        declare_exchange(&mut client, exchange, true).await;
        bind(&mut client, &kept.name, exchange).await;
    }
    client.declare(deleted.declaration.clone()).await;
    client.consume(&kept.name).await;
    let doomed = client.consume(&deleted.name).await;

    relay.go_down();
    deleted.wait_for_consumers(0).await;
    deleted.delete().await;
    delete_exchange(&mut operator, &gone).await;
    let unbind =
        queue::Unbind { queue: kept.name.as_str().into(), exchange: unbound.as_str().into(), ..Default::default() };
    let queue::UnbindOk {} = operator.call(unbind).await;
    heal(&fixture, &relay).await;

    assert_eq!(client.expect::<basic::Cancel>().await.consumer_tag.as_str(), doomed);
    fixture.riprap.wait_for_log(&["did not restore", &gone]).await;
    assert!(!deleted.exists().await);
    operator.publish_to(&unbound, "", "by the old binding").await;
    operator.publish(&kept.name, "by name").await;
    assert_eq!(client.delivery().await.body(), "by name");
    operator.publish_to(&gone, "", "to the old exchange").await;
    assert_eq!(operator.channel_error().await.reply_code, 404);
}

#[tokio::test]
async fn a_missing_exchange_holds_up_no_consumer_and_is_bound_once_its_owner_is_back() {
    let (fixture, relay) = Fixture::with_relay("").await;
    let (mut client, mut owner, exchange) =
        (fixture.client().await, fixture.queue.login.client().await, unique("news"));
    declare_exchange(&mut owner, &exchange, false).await;
    let own = client.declare(Declare { exclusive: true, ..Default::default() }).await;
    bind(&mut client, &own, &exchange).await;
    client.consume(&own).await;
    client.consume(&fixture.queue.name).await;
    relay.go_down();
    delete_exchange(&mut owner, &exchange).await;
    heal(&fixture, &relay).await;
    fixture.queue.put(["resumed"]).await;
    assert_eq!(client.delivery().await.body(), "resumed");

    declare_exchange(&mut owner, &exchange, false).await;
    let delivery = eventually("the binding", async || {
        owner.publish_to(&exchange, "", "bound").await;
        client.delivery_within(Duration::from_millis(50)).await
    });
    assert_eq!(delivery.await.body(), "bound");
}

cases!(a_binding_to_what_others_declared_is_restored_only_if_that_is_temporary: short_names = 0, long_names = 190);
async fn a_binding_to_what_others_declared_is_restored_only_if_that_is_temporary(padding: usize) {
    let name = |name| unique(name) + &"x".repeat(padding);
    let (fixture, relay) = Fixture::with_relay("").await;
    let (queue, mut client) = (&fixture.queue, fixture.client().await);
    let (mut owner, [durable, temporary, theirs]) = (queue.login.client().await, ["durable", "news", "q"].map(name));
    let their_queue = Declare { queue: theirs.as_str().into(), durable: true, auto_delete: true, ..Default::default() };
    declare_exchange(&mut owner, &durable, true).await;
    declare_exchange(&mut owner, &temporary, false).await;
    owner.declare(their_queue.clone()).await;
    for (queue, exchange) in [(&queue.name, &durable), (&queue.name, &temporary), (&theirs, &durable)] {
        bind(&mut client, queue, exchange).await;
    }
    client.consume(&queue.name).await;

    // As after a restart, from which the owner is back first.
    relay.go_down();
    delete_exchange(&mut owner, &temporary).await;
    declare_exchange(&mut owner, &temporary, false).await;
    let queue::DeleteOk { .. } =
        owner.call(queue::Delete { queue: theirs.as_str().into(), ..Default::default() }).await;
    owner.declare(their_queue).await;
    let unbind =
        queue::Unbind { queue: queue.name.as_str().into(), exchange: durable.as_str().into(), ..Default::default() };
    let queue::UnbindOk {} = owner.call(unbind).await;
    heal(&fixture, &relay).await;

    owner.consume(&theirs).await;
    owner.publish_to(&durable, "", "for their queue").await;
    owner.publish_to(&temporary, "", "news").await;
    assert_eq!(client.delivery().await.body(), "news");
    assert_eq!(owner.delivery().await.body(), "for their queue");
}

/// RabbitMQ 4.2 closes the connection when it refuses a declare of such an exchange.
#[tokio::test]
async fn a_binding_to_an_exchange_with_a_long_name_that_is_not_ascii_is_restored() {
    let (fixture, relay) = Fixture::with_relay("").await;
    let (queue, mut client, exchange) = (&fixture.queue, fixture.client().await, unique("news") + &"é".repeat(90));
    let mut owner = queue.login.client().await;
    declare_exchange(&mut owner, &exchange, true).await;
    bind(&mut client, &queue.name, &exchange).await;
    client.consume(&queue.name).await;
    relay.go_down();
    heal(&fixture, &relay).await;
    owner.publish_to(&exchange, "", "news").await;
    assert_eq!(client.delivery().await.body(), "news");
}

#[tokio::test]
async fn a_deleted_queue_costs_its_neighbours_no_delivery() {
    let (fixture, relay) = behind_relay(Queue::under(Policy::DeliveryLimit0, Kind::Quorum).await, "").await;
    let deleted = fixture.queue.suffixed("-deleted").create(Kind::Classic, []).await;
    let mut client = fixture.login.client().await;
    client.prefetch(10, false).await;
    client.consume(&fixture.queue.name).await;
    client.consume(&deleted.name).await;
    relay.go_down();
    fixture.queue.wait_for_consumers(0).await;
    deleted.wait_for_consumers(0).await;
    deleted.delete().await;
    fixture.queue.put(["one life"]).await;
    heal(&fixture, &relay).await;
    client.expect::<basic::Cancel>().await;
    let delivery = client.delivery().await;
    assert_eq!((delivery.body(), delivery.redelivered), ("one life", false));
}

#[tokio::test]
async fn a_publisher_is_told_if_the_broker_has_none_of_its_durable_queues() {
    let (mut fixture, relay) = Fixture::with_relay("").await;
    fixture.login = fixture.login.without_blocked_notices();
    let mut client = fixture.client().await;
    relay.go_down();
    fixture.queue.delete().await;
    heal(&fixture, &relay).await;
    client.publish(&fixture.queue.name, "unroutable").await;
    let close = client.until_closed().await.unwrap();
    assert!(close.reply_code == 320 && close.reply_text.as_str().contains(&fixture.queue.name), "{close:?}");
}

#[tokio::test]
async fn a_client_whose_exclusive_queue_another_has_taken_is_closed() {
    let (fixture, relay) = Fixture::with_relay("outage_timeout = '10m'").await;
    let lock = Queue::named(fixture.queue.login.clone(), &unique("lock"));
    let declaration = Declare { queue: lock.name.as_str().into(), exclusive: true, ..Default::default() };
    let mut first = Login { heartbeat: 1, ..fixture.login.clone() }.client().await;
    first.declare(declaration.clone()).await;
    relay.go_down();
    let _second = eventually("the lock", async || {
        first.send_heartbeat().await;
        let mut second = lock.login.client().await;
        second.send(declaration.clone()).await;
        queue::DeclareOk::from_class(&second.answer().await?).map(|_| second)
    })
    .await;
    relay.heal();
    wait_until("the close", async || {
        first.send_heartbeat().await;
        fixture.riprap.log().contains("three heartbeats")
    })
    .await;
    assert_eq!(first.until_closed().await.unwrap().reply_code, 320);
}

/// The stream is declared by someone else.
async fn stream_consumer(offset: Option<&str>) -> (Fixture, Relay, Client) {
    let (fixture, relay) = behind_relay(Queue::new(Kind::Stream).await, "").await;
    let mut client = fixture.login.client().await;
    client.prefetch(10, false).await;
    let arguments = table(offset.map(|offset| ("x-stream-offset", text(offset))));
    client.consume_with(&fixture.queue.name, basic::Consume { arguments, ..Default::default() }).await;
    (fixture, relay, client)
}

cases!(a_new_stream_consumer_is_told_of_a_gap: next = Some("next"), last = Some("last"), by_default = None);
async fn a_new_stream_consumer_is_told_of_a_gap(offset: Option<&str>) {
    let (fixture, relay, mut client) = stream_consumer(offset).await;
    relay.go_down();
    fixture.queue.put(["meanwhile"]).await;
    heal(&fixture, &relay).await;
    client.expect::<basic::Cancel>().await;
    fixture.riprap.wait_for_log(&["is a stream", &fixture.queue.name]).await;
}

cases!(a_stream_consumer_gets_what_was_published_meanwhile: after_a_delivery = None, from_an_interval = Some("1s"));
async fn a_stream_consumer_gets_what_was_published_meanwhile(offset: Option<&str>) {
    let (fixture, relay, mut client) = stream_consumer(offset).await;
    if offset.is_none() {
        fixture.queue.put(["before"]).await;
        client.take(Settlement::Ack).await;
    }
    relay.go_down();
    fixture.queue.put(["meanwhile"]).await;
    // The message is then older than the interval.
    fixture.riprap.wait_out(Duration::from_millis(1100)).await;
    heal(&fixture, &relay).await;
    assert_eq!(client.delivery().await.body(), "meanwhile");
}

#[tokio::test]
async fn an_idle_stream_consumer_gets_what_was_published_meanwhile() {
    let (fixture, relay, mut client) = stream_consumer(None).await;
    fixture.riprap.wait_out(Duration::from_secs(5)).await;
    client.sync().await;
    relay.go_down();
    fixture.queue.put(["meanwhile"]).await;
    heal(&fixture, &relay).await;
    assert_eq!(client.delivery().await.body(), "meanwhile");
}

#[tokio::test]
async fn many_consumers_of_one_channel_are_restored() {
    let (fixture, relay) = Fixture::with_relay("").await;
    let mut client = fixture.consumer(1).await;
    for _ in 1..300 {
        client
            .send(basic::Consume { queue: fixture.queue.name.as_str().into(), nowait: true, ..Default::default() })
            .await;
    }
    client.sync().await;
    relay.go_down();
    fixture.queue.wait_for_consumers(0).await;
    heal(&fixture, &relay).await;
    fixture.queue.wait_for_consumers(300).await;
}

/// A client that holds a delivery from an auto-delete queue, has published, and has then selected transactions.
async fn late_transaction(path: &Path) -> (Client, Queue, u64) {
    let (mut client, output) = (path.login.client().await, Queue::new(Kind::Classic).await);
    let input = Declare { queue: unique("input").into(), durable: true, auto_delete: true, ..Default::default() };
    let input = client.declare(input).await;
    client.prefetch(1, false).await;
    client.consume(&input).await;
    client.publish(&input, "held").await;
    client.publish(&input, "next").await;
    let held = client.delivery().await;
    let tx::SelectOk {} = client.call(tx::Select {}).await;
    (client, output, held.tag)
}

direct_and_relayed!(a_late_transaction_keeps_its_consumers_and_their_deliveries);
async fn a_late_transaction_keeps_its_consumers_and_their_deliveries(path: &Path) {
    let (mut client, output, delivery_tag) = late_transaction(path).await;
    client.send(basic::Ack { delivery_tag, multiple: false }).await;
    client.publish(&output.name, "rolled back").await;
    let tx::RollbackOk {} = client.call(tx::Rollback {}).await;

    client.send(basic::Ack { delivery_tag, multiple: false }).await;
    client.publish(&output.name, "committed").await;
    let unroutable = basic::Publish { routing_key: unique("nowhere").into(), mandatory: true, ..Default::default() };
    client.publish_with(unroutable, "returned").await;
    client.sync().await;
    client.assert_nothing_received().await;
    assert_eq!(output.ready().await, 0);
    client.send(tx::Commit {}).await;
    assert_eq!(client.expect_content::<basic::Return>().await.1.body(), "returned");
    let tx::CommitOk {} = client.expect().await;
    let next = client.delivery().await;
    assert_eq!((next.body(), next.redelivered), ("next", false));
    output.assert_holds(["committed"]).await;
}

direct_and_relayed!(a_late_transaction_that_fails_publishes_nothing);
async fn a_late_transaction_that_fails_publishes_nothing(path: &Path) {
    let (mut client, output, _) = late_transaction(path).await;
    client.publish(&output.name, "first").await;
    client.publish_to(&unique("missing"), "", "refused").await;
    client.send(tx::Commit {}).await;
    assert_eq!(client.channel_error().await.reply_code, 404);
    client.open_channel(1).await;
    client.publish(&output.name, "later").await;
    output.assert_holds(["later"]).await;
}

direct_and_relayed!(a_late_transaction_with_direct_reply_to_commits_all_or_nothing);
async fn a_late_transaction_with_direct_reply_to_commits_all_or_nothing(path: &Path) {
    const REPLY_TO: &str = "amq.rabbitmq.reply-to";
    let request = || Message::bare("request").with(Property::ReplyTo, REPLY_TO);
    for first in [Message::bare("plain"), request()] {
        let (mut client, output, _) = late_transaction(path).await;
        client.consume_with(REPLY_TO, basic::Consume { no_ack: true, ..Default::default() }).await;
        client.publish(&output.name, request()).await;
        let tx::CommitOk {} = client.call(tx::Commit {}).await;
        let [sent] = output.take().await;
        client.publish(str::from_utf8(sent.property(Property::ReplyTo).unwrap()).unwrap(), "reply").await;
        client.publish(&output.name, "committed").await;
        let tx::CommitOk {} = client.call(tx::Commit {}).await;
        assert_eq!(client.delivery().await.body(), "reply");

        client.publish(&output.name, first).await;
        client.publish_to(&unique("missing"), "", "refused").await;
        client.send(tx::Commit {}).await;
        let error = client.channel_error().await;
        assert!(error.reply_code == 404 || error.reply_text.as_str().contains("direct reply-to"), "{error:?}");
        client.open_channel(1).await;
        client.publish(&output.name, "later").await;
        output.assert_holds(["committed", "later"]).await;
    }
}

#[tokio::test]
async fn consumers_with_different_prefetches_on_one_channel_are_restored() {
    let (fixture, relay) = Fixture::with_relay("").await;
    let mut client = fixture.client().await;
    for prefetch in 1..=20 {
        client.prefetch(prefetch, false).await;
        client.consume(&fixture.queue.name).await;
    }
    relay.cut();
    client.sync_with(&fixture.queue.name).await;
    fixture.queue.wait_for_consumers(20).await;
}
