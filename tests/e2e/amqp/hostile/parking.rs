//! Parking and peeking when policies match the dead-letter queue too.

use nix::sys::signal::Signal;
use tokio::time::sleep;

use crate::amqp::command::{Dlq, park};
use crate::amqp::fixture::Fixture;
use crate::amqp::{cases, on_both_kinds};
use crate::harness::amqp::{
    AMQPValue, Broker, DEAD_LETTER_EXCHANGE, Kind, Message, Policy, Property, Queue, Settlement, User, text, unique,
};
use crate::harness::{PROGRAM_TIMEOUT, wait_until, within, within_limit};

pub fn numbers(count: u32) -> Vec<String> {
    (0..count).map(|number| format!("{number:03}")).collect()
}

/// Removes a queue's messages, once it has `count`.
pub async fn drain(queue: &Queue, count: u32) -> Vec<String> {
    queue.wait_for(count).await;
    queue.drain().await.iter().map(|message| message.body().into()).collect()
}

/// Waits until a new queue under [`Policy::Expiry`] has expired, and so any older one that nothing kept alive.
pub async fn outlive_an_unused_queue(kind: Kind) {
    let witness = Queue::under(Policy::Expiry, kind).await;
    let expiry = async {
        while witness.exists().await {
            // Each look renews a classic queue.
            sleep(Policy::LIFETIME * 3 / 2).await;
        }
    };
    within("an unused queue to expire", expiry).await;
}

/// The lines in which the broker refused a request about `queue`.
fn refusals(broker: &Broker, queue: &Queue) -> usize {
    let name = format!("queue '{}'", queue.name);
    broker.log().lines().filter(|line| line.contains("channel exception") && line.contains(&name)).count()
}

cases!(looking_never_deletes:
    by_default = (Queue::quorum_by_default(&unique("orders")).await, 22),
    at_limit_0 = (Queue::under(Policy::DeliveryLimit0, Kind::Quorum).await, 2));
async fn looking_never_deletes((queue, looks): (Queue, usize)) {
    // As an earlier release declared it: with the broker's default limit.
    let parked = queue.parked().create(Kind::Quorum, []).await;
    parked.put(numbers(5)).await;
    for _ in 0..looks {
        let shown = Dlq::new("peek", &queue).with(["--limit", "2"]).json().await;
        assert_eq!(Vec::from_iter(shown.as_array().unwrap().iter().map(|it| &it["body"])), ["000", "001"]);
    }
    for _ in 0..2 {
        Dlq::new("replay", &queue).with(["--keep", "--limit", "3"]).output().await;
        assert_eq!(drain(&queue, 3).await, numbers(3));
    }
    assert_eq!(drain(&parked, 5).await, numbers(5));
}

#[tokio::test]
async fn a_user_who_cannot_put_messages_back_may_peek_only_at_a_classic_queue() {
    for (kind, code) in [(Kind::Classic, 0), (Kind::Quorum, 1)] {
        let queue = Queue::under(Policy::DeliveryLimit0, kind).await;
        let parked = queue.parked().create(kind, []).await;
        parked.put([Message::persistent("signed").with(Property::UserId, User::App.name())]).await;
        let peek_as = |user| Dlq::new("peek", &Queue::named(queue.login.user(user), &queue.name));
        let outcome = peek_as(User::ReadOnly).run().await;
        assert!(outcome.code == code && (code == 0 || outcome.errors.contains("write permission")), "{outcome:?}");
        parked.wait_for(1).await;
        assert!(peek_as(User::ReadWrite).output().await.contains("signed"));
        parked.assert_holds(["signed"]).await;
    }
}

#[tokio::test]
async fn a_peek_at_a_full_quorum_queue_keeps_every_message_in_order() {
    let limit = [("x-max-length", AMQPValue::LongInt(299)), ("x-overflow", text("reject-publish"))];
    let queue = Queue::under(Policy::DeliveryLimit0, Kind::Quorum).await;
    let parked = queue.parked().create(Kind::Quorum, limit).await;
    parked.put(numbers(300)).await;
    Dlq::new("peek", &queue).output().await;
    assert_eq!(drain(&parked, 300).await, numbers(300));
}

cases!(a_quorum_queue_gets_a_quorum_dead_letter_queue: ordinary = User::App, with_a_long_name = User::Other);
async fn a_quorum_queue_gets_a_quorum_dead_letter_queue(user: User) {
    // The broker cuts its refusals at 255 bytes.
    let width = if matches!(user, User::App) { 0 } else { 120 };
    let queue = Queue::named(Broker::shared().await.login().user(user), &format!("{:x<width$}", unique("orders")));
    let fixture = Fixture::around(queue.create(Kind::Quorum, []).await, "").await;
    park(&fixture, ["invalid"]).await;
    // The broker accepts this declare only if the arguments are the same.
    let arguments = [("x-overflow", text("reject-publish")), ("x-delivery-limit", AMQPValue::LongInt(i32::MAX))];
    fixture.queue.parked().create(Kind::Quorum, arguments).await.assert_holds(["invalid"]).await;
}

on_both_kinds!(a_length_policy_leaves_the_surplus_in_the_source);
async fn a_length_policy_leaves_the_surplus_in_the_source(kind: Kind) {
    let fixture = Fixture::around(Queue::under(Policy::MaxLength, kind).await, "").await;
    let mut client = fixture.consumer(1).await;
    let bodies = numbers(Policy::LENGTH + 3);
    for body in &bodies {
        fixture.queue.put([body.clone()]).await;
        client.take(Settlement::Reject).await;
    }
    fixture.riprap.wait_for_event("error").await;
    drop(client);
    let parked = fixture.queue.parked();
    wait_until("the requeue", async || parked.ready().await + fixture.queue.ready().await == bodies.len() as u32).await;
    let found = [parked.drain().await, fixture.queue.drain().await].concat();
    let mut found = Vec::from_iter(found.iter().map(Message::body));
    found.sort_unstable();
    assert_eq!(found, bodies);
}

on_both_kinds!(what_an_older_dead_letter_queue_drops_goes_back_to_its_source_and_parking_stops);
async fn what_an_older_dead_letter_queue_drops_goes_back_to_its_source_and_parking_stops(kind: Kind) {
    let fixture = Fixture::around(Queue::under(Policy::MaxLength, kind).await, "").await;
    let parked = fixture.queue.parked().create(kind, []).await;
    parked.put(numbers(Policy::LENGTH)).await;
    fixture.queue.put(["a", "b", "c", "d"]).await;
    let mut client = fixture.consumer(4).await;
    client.take_many(4, Settlement::Reject).await;
    assert!(fixture.riprap.wait_for_event("error").await.to_string().contains("drop the oldest"));
    assert_eq!(fixture.riprap.events("parked_messages_gone").len(), 2);
    drop(client);
    fixture.queue.assert_holds(["000", "001", "c", "d"]).await;
    parked.assert_holds(["002", "003", "004", "a", "b"]).await;
}

#[tokio::test]
async fn a_policy_that_overrides_a_quorum_dead_letter_queues_overflow_costs_no_message() {
    let fixture = Fixture::around(Queue::under(Policy::DropHead, Kind::Quorum).await, "").await;
    let mut client = fixture.consumer(0).await;
    for body in numbers(Policy::LENGTH + 3) {
        fixture.queue.put([body]).await;
        client.take(Settlement::Reject).await;
    }
    fixture.riprap.wait_for_event("error").await;
    client.close().await;
    fixture.queue.assert_holds(["000", "001", "007"]).await;
    fixture.queue.parked().assert_holds(["002", "003", "004", "005", "006"]).await;
}

on_both_kinds!(parked_messages_outlive_an_expiry_policy_while_their_source_has_a_consumer);
async fn parked_messages_outlive_an_expiry_policy_while_their_source_has_a_consumer(kind: Kind) {
    let mut fixture = Fixture::around(Queue::under(Policy::Expiry, kind).await, "").await;
    let mut client = fixture.consumer(1).await;
    fixture.queue.put(numbers(3)).await;
    client.take_many(3, Settlement::Reject).await;
    let parked = fixture.queue.parked();
    parked.wait_for(3).await;
    outlive_an_unused_queue(kind).await;
    parked.wait_for_consumers((kind == Kind::Quorum).into()).await;
    assert_eq!(Dlq::new("count", &fixture.queue).json().await["count"], 3);
    assert_eq!(Dlq::new("peek", &fixture.queue).json().await[0]["body"], "000");

    // A shutdown leaves no duplicate.
    fixture.riprap.terminate().await;
    client.until_closed().await;
    fixture.riprap.exits_cleanly().await;
    parked.wait_for_consumers(0).await;
    assert_eq!(drain(&parked, 3).await, numbers(3));
}

/// In a cluster, a queue that is deleted and declared again while a node is down can lose its messages.
#[tokio::test]
async fn an_empty_quorum_dead_letter_queue_does_not_expire_while_its_source_has_a_consumer() {
    let fixture = Fixture::of(Kind::Quorum, "").await;
    let create = async |queue: Queue| queue.create(Kind::Quorum, [("x-expires", AMQPValue::LongInt(12_000))]).await;
    let parked = create(fixture.queue.parked()).await;
    let _client = fixture.consumer(1).await;
    let witness = create(fixture.queue.suffixed(".unused")).await;
    let expiry = async {
        while witness.exists().await {
            sleep(Policy::LIFETIME).await;
        }
    };
    within_limit(PROGRAM_TIMEOUT, "an unused queue to expire", expiry).await;
    assert!(parked.exists().await);
}

/// Waits until riprap's longest dead-letter queue has this depth, and the round of looks that found it is over.
async fn wait_until_watched(fixture: &Fixture, depth: u32) {
    let mut first_look = None;
    let has_looked_again = async || {
        let queue = fixture.riprap.status().await["dead_letter_queues"][0].clone();
        queue["depth"] == depth && *first_look.get_or_insert_with(|| queue["checked_at"].clone()) != queue["checked_at"]
    };
    wait_until("riprap to look at the dead-letter queue twice", has_looked_again).await;
}

cases!(a_dead_letter_queue_that_is_declared_again_as_a_quorum_queue_is_not_read_as_a_classic_one:
    with_every_permission = User::App, without_configure = User::ReadWrite);
async fn a_dead_letter_queue_that_is_declared_again_as_a_quorum_queue_is_not_read_as_a_classic_one(user: User) {
    let mut fixture = Fixture::around(Queue::under(Policy::DeliveryLimit0, Kind::Quorum).await, "").await;
    let parked = fixture.queue.parked().create(Kind::Classic, []).await;
    let mut client = fixture.login.user(user).client().await;
    client.consume(&fixture.queue.name).await;
    wait_until_watched(&fixture, 0).await;

    // No look may find the queue missing.
    fixture.riprap.process.signal(Signal::SIGSTOP);
    parked.delete().await;
    let parked = parked.create(Kind::Quorum, []).await;
    parked.put(numbers(3)).await;
    fixture.riprap.process.signal(Signal::SIGCONT);
    let is_read = async || fixture.riprap.status().await["dead_letter_queues"][0]["causes"][0].is_object();
    wait_until("riprap to read the messages", is_read).await;
    assert_eq!(drain(&parked, 3).await, numbers(3));
}

#[tokio::test]
async fn a_dead_letter_queue_is_found_once_the_consumer_of_the_replica_that_created_it_has_left() {
    let fixture = Fixture::new("").await;
    let (mut elsewhere, parked) = (fixture.queue.login.client().await, fixture.queue.parked());
    elsewhere.consume(&fixture.queue.name).await;
    // By the time that riprap has found a later consumer's dead-letter queue, it has missed this one.
    let later = Queue::new(Kind::Classic).await;
    later.parked().create(Kind::Classic, []).await;
    let mut client = fixture.consumer(1).await;
    client.consume(&later.name).await;
    wait_until_watched(&fixture, 0).await;
    parked.create(Kind::Classic, []).await.put(numbers(3)).await;
    elsewhere.close().await;
    wait_until_watched(&fixture, 3).await;
}

#[tokio::test]
async fn parked_messages_that_expire_raise_an_event() {
    let fixture = Fixture::around(Queue::under(Policy::MessageTtl, Kind::Classic).await, "").await;
    let mut client = fixture.consumer(1).await;
    fixture.queue.put(["invalid"]).await;
    client.take(Settlement::Reject).await;
    let event = fixture.riprap.wait_for_event("parked_messages_gone").await;
    assert_eq!(event["subject"], fixture.queue.parked().name);
}

on_both_kinds!(a_reject_is_parked_once_its_queue_has_lost_its_dead_letter_exchange);
async fn a_reject_is_parked_once_its_queue_has_lost_its_dead_letter_exchange(kind: Kind) {
    let queue = Queue::with(kind, [("x-dead-letter-exchange", text(DEAD_LETTER_EXCHANGE))]).await;
    let (dead, fixture) = (queue.dead_letters().await, Fixture::around(queue, "").await);
    let mut client = fixture.login.client().await;
    client.consume(&fixture.queue.name).await;
    let mut counts = Vec::new();
    for _ in 0..3 {
        fixture.queue.put(["before"]).await;
        client.take(Settlement::Reject).await;
        dead.assert_holds(["before"]).await;
        counts.push(refusals(Broker::shared().await, &fixture.queue));
    }
    assert!(counts[2] <= 2, "only the first reading may write to the broker's log: {counts:?}");
    client.close().await;

    fixture.queue.delete().await;
    fixture.queue.clone().create(kind, []).await.put(["after"]).await;
    let mut client = fixture.login.client().await;
    client.consume(&fixture.queue.name).await;
    client.take(Settlement::Reject).await;
    assert_eq!(fixture.only_parked(client).await.body(), "after");
}

#[tokio::test]
async fn endless_requeues_reach_the_dead_letter_exchange_of_a_queue_with_a_delivery_limit() {
    let arguments = [
        ("x-dead-letter-exchange", text(DEAD_LETTER_EXCHANGE)),
        ("x-delivery-limit", AMQPValue::LongInt(7)),
        ("x-max-length", AMQPValue::ShortInt(1000)),
        ("x-single-active-consumer", AMQPValue::Boolean(true)),
    ];
    let queue = Queue::with(Kind::Quorum, arguments).await;
    let (dead, fixture) = (queue.dead_letters().await, Fixture::around(queue, "").await);
    fixture.queue.put(["poison"]).await;
    let mut client = fixture.login.client().await;
    client.consume(&fixture.queue.name).await;
    client.take_many(4, Settlement::Requeue).await;
    dead.assert_holds(["poison"]).await;
    assert!(!fixture.queue.parked().exists().await);
}

cases!(endless_requeues_are_parked_and_reach_the_dead_letter_exchange_of_a_policy:
    with_every_permission = User::App,
    without_configure_permission = User::ReadWrite);
async fn endless_requeues_are_parked_and_reach_the_dead_letter_exchange_of_a_policy(user: User) {
    let queue = Queue::under(Policy::DeliveryLimit2AndDeadLetter, Kind::Quorum).await;
    let (dead, parked) = (queue.dead_letters().await, queue.parked().create(Kind::Classic, []).await);
    let fixture = Fixture::around(queue, "").await;
    fixture.queue.put(["poison"]).await;
    let mut client = fixture.login.user(user).client().await;
    client.consume(&fixture.queue.name).await;
    client.take_many(4, Settlement::Requeue).await;
    dead.assert_holds(["poison"]).await;
    parked.assert_holds(["poison"]).await;
}

/// Release 0.1.0 declared the queue with no arguments, so it has the virtual host's default type.
#[tokio::test]
async fn a_dead_letter_queue_of_an_earlier_release_still_counts_peeks_replays_and_takes_more() {
    let classic = Queue::new(Kind::Classic).await;
    for queue in [classic, Queue::quorum_by_default(&unique("orders")).await] {
        let parked = queue.parked();
        let mut direct = queue.login.client().await;
        direct.declare(parked.declaration.clone()).await;
        parked.put([crate::amqp::replay::stored_in_format_1()]).await;
        let fixture = Fixture::around(queue, "").await;
        fixture.queue.put(["new"]).await;
        let mut client = fixture.consumer(1).await;
        client.take(Settlement::Reject).await;
        parked.wait_for(2).await;
        client.close().await;

        assert_eq!(Dlq::new("count", &fixture.queue).json().await["count"], 2);
        let shown = Dlq::new("peek", &fixture.queue).json().await;
        assert_eq!([&shown[0]["routing_key"], &shown[1]["body"]], ["order.created", "new"]);
        assert_eq!(Dlq::new("replay", &fixture.queue).json().await["replayed"], 2);
        let deliveries = fixture.consumer(2).await.take_many(2, Settlement::Ack).await;
        assert_eq!((&*deliveries[0].exchange, deliveries[1].body()), ("amq.topic", "new"));
    }
}
