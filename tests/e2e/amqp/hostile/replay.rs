//! `riprap dlq replay` into queues that have limits.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::sleep;

use super::parking::{drain, numbers};
use crate::amqp::command::Dlq;
use crate::amqp::fixture::{Fixture, bodies};
use crate::amqp::{cases, on_both_kinds};
use crate::harness::amqp::{AMQPValue, Broker, Kind, Message, Policy, Property, Queue, Settlement, User, text, unique};
use crate::harness::wait_until;

/// A dead-letter queue that `queue`'s policy does not match, and the command that replays it.
async fn parked(queue: &Queue, kind: Kind, count: u32) -> (Queue, Dlq) {
    let parked = Queue::named(queue.login.clone(), &unique("parked")).create(kind, []).await;
    parked.put(numbers(count)).await;
    let replay = Dlq::new("replay", queue).with(["--from", &parked.name]);
    (parked, replay)
}

/// Waits until the two queues hold `expected` between them, and nothing else.
async fn assert_between(queue: &Queue, parked: &Queue, mut expected: Vec<String>) {
    wait_until("every message", async || (queue.ready().await + parked.ready().await) as usize >= expected.len()).await;
    let found = [queue.drain().await, parked.drain().await].concat();
    let mut found = Vec::from_iter(found.iter().map(Message::body));
    found.sort_unstable();
    expected.sort_unstable();
    assert_eq!(found, expected);
}

cases!(a_slow_consumer_gets_every_message_in_order:
    by_argument = Queue::with(Kind::Classic, [("x-max-length", AMQPValue::LongInt(5))]).await,
    classic_by_policy = Queue::under(Policy::MaxLength, Kind::Classic).await,
    quorum_by_policy = Queue::under(Policy::MaxLength, Kind::Quorum).await);
async fn a_slow_consumer_gets_every_message_in_order(queue: Queue) {
    let (parked, replay) = parked(&queue, Kind::Classic, 40).await;
    let waiting = ["w1", "w2", "w3", "w4"].map(String::from);
    queue.put(waiting.clone()).await;
    let mut client = queue.login.client().await;
    client.prefetch(1, false).await;
    client.consume(&queue.name).await;
    let consume = async {
        let mut bodies = Vec::new();
        for _ in 0..44 {
            sleep(Duration::from_millis(20)).await;
            bodies.push(client.take(Settlement::Ack).await.body().to_owned());
        }
        bodies
    };
    let (report, bodies) = tokio::join!(replay.json(), consume);
    assert_eq!(bodies, [&waiting[..], &numbers(40)].concat());
    assert_eq!((&report["replayed"], parked.ready().await), (&40.into(), 0));
}

#[tokio::test]
async fn an_idle_queue_is_filled_to_the_limit_in_its_arguments() {
    let queue = Queue::with(Kind::Classic, [("x-max-length", AMQPValue::LongInt(100))]).await;
    queue.put(["waiting"]).await;
    let (parked, replay) = parked(&queue, Kind::Quorum, 150).await;
    let outcome = replay.run().await;
    assert!(outcome.code == 1 && outcome.errors.contains("full") && outcome.output.contains("99"), "{outcome:?}");
    assert_eq!(drain(&queue, 100).await, [vec!["waiting".into()], numbers(99)].concat());
    assert_eq!(drain(&parked, 51).await, numbers(150)[99..]);
}

cases!(a_limit_that_cannot_be_read_costs_no_message:
    classic = (Kind::Classic, 0, false),
    quorum = (Kind::Quorum, 0, false),
    classic_with_a_backlog = (Kind::Classic, 4, false),
    quorum_with_a_backlog = (Kind::Quorum, 4, false),
    classic_with_a_stalled_consumer = (Kind::Classic, 3, true),
    quorum_with_a_stalled_consumer = (Kind::Quorum, 3, true));
async fn a_limit_that_cannot_be_read_costs_no_message((kind, backlog, has_consumer): (Kind, u32, bool)) {
    let queue = Queue::under(Policy::MaxLength, kind).await;
    let mut client = queue.login.client().await;
    if has_consumer {
        client.prefetch(1, false).await;
        client.consume(&queue.name).await;
        queue.put(["held"]).await;
        client.delivery().await;
    }
    let waiting = Vec::from_iter((0..backlog).map(|number| format!("waiting {number}")));
    queue.put(waiting.clone()).await;
    let (parked, replay) = parked(&queue, kind, 20).await;
    let outcome = replay.run().await;
    assert!(outcome.code == 1 && outcome.errors.contains("full"), "{outcome:?}");
    assert_eq!(queue.ready().await, Policy::LENGTH);
    assert_between(&queue, &parked, [waiting, numbers(20)].concat()).await;
}

#[tokio::test]
async fn a_limit_on_bytes_costs_no_message() {
    let queue = Queue::with(Kind::Classic, [("x-max-length-bytes", AMQPValue::LongInt(30))]).await;
    let (parked, replay) = parked(&queue, Kind::Classic, 10).await;
    let large = "x".repeat(20);
    parked.put([large.clone()]).await;
    assert_eq!(replay.run().await.code, 1);
    assert_between(&queue, &parked, [numbers(10), vec![large]].concat()).await;
}

on_both_kinds!(a_message_that_even_the_empty_queue_cannot_hold_stays_parked);
async fn a_message_that_even_the_empty_queue_cannot_hold_stays_parked(kind: Kind) {
    let queue = Queue::with(kind, [("x-max-length-bytes", AMQPValue::LongInt(30))]).await;
    let mut busy = queue.login.client().await;
    busy.prefetch(1, false).await;
    busy.consume(&queue.name).await;
    queue.put(["held"]).await;
    busy.delivery().await;
    let (parked, replay) = parked(&queue, kind, 0).await;
    let large = "x".repeat(40);
    parked.put([large.clone()]).await;
    let outcome = replay.run().await;
    assert!(outcome.code == 1 && outcome.errors.contains("x-max-length-bytes"), "{outcome:?}");
    assert_between(&queue, &parked, vec![large]).await;
}

on_both_kinds!(a_queue_without_a_limit_gets_everything_though_its_consumer_has_stalled);
async fn a_queue_without_a_limit_gets_everything_though_its_consumer_has_stalled(kind: Kind) {
    let queue = Queue::under(Policy::DeliveryLimit0, kind).await;
    let (parked, replay) = parked(&queue, kind, 30).await;
    let mut client = queue.login.client().await;
    client.prefetch(1, false).await;
    client.consume(&queue.name).await;
    assert_eq!(replay.json().await["replayed"], 30);
    let deliveries = client.take_many(30, Settlement::Ack).await;
    assert_eq!(Vec::from_iter(deliveries.iter().map(|it| it.body())), numbers(30));
    assert_eq!(parked.ready().await, 0);
}

#[tokio::test]
async fn a_refused_replay_costs_the_parked_messages_no_delivery() {
    let limit = [("x-max-length", AMQPValue::LongInt(2)), ("x-overflow", text("reject-publish"))];
    let queue = Queue::under(Policy::DeliveryLimit0, Kind::Quorum).await;
    queue.delete().await;
    let (queue, parked) =
        (queue.clone().create(Kind::Classic, limit).await, queue.parked().create(Kind::Quorum, []).await);
    parked.put(numbers(6)).await;
    assert_eq!(Dlq::new("replay", &queue).with(["--has-room", "--limit", "4"]).run().await.code, 1);
    assert_eq!(drain(&queue, 2).await, numbers(2));
    assert_eq!(drain(&parked, 4).await, numbers(6)[2..]);
}

on_both_kinds!(a_replay_through_riprap_leaves_the_queue_its_retries);
async fn a_replay_through_riprap_leaves_the_queue_its_retries(kind: Kind) {
    let fixture = Fixture::of(kind, "").await;
    fixture.queue.put(["waiting"]).await;
    fixture.queue.parked().create(kind, []).await.put(numbers(2)).await;
    for user in [User::App, User::ReadWrite] {
        let relayed = Queue::named(fixture.login.user(user), &fixture.queue.name);
        assert_eq!(Dlq::new("replay", &relayed).with(["--limit", "1"]).json().await["replayed"], 1);
    }
    let mut client = fixture.login.client().await;
    client.consume(&fixture.queue.name).await;
    assert_eq!(bodies(&client.take_many(3, Settlement::Requeue).await), ["waiting", "000", "001"]);
    assert_eq!(client.delivery().await.attempt(), 2);
}

on_both_kinds!(a_large_message_costs_none_of_the_many_small_ones_that_it_displaces);
async fn a_large_message_costs_none_of_the_many_small_ones_that_it_displaces(kind: Kind) {
    let queue = Queue::with(kind, [("x-max-length-bytes", AMQPValue::LongInt(700))]).await;
    queue.put(numbers(200)).await;
    let ((parked, replay), large) = (parked(&queue, Kind::Classic, 0).await, "x".repeat(600));
    parked.put([large.clone()]).await;
    replay.run().await;
    assert_between(&queue, &parked, [numbers(200), vec![large]].concat()).await;
}

#[tokio::test]
async fn keeping_replays_each_message_once_whatever_its_priority() {
    let queue = Queue::new(Kind::Classic).await;
    let (parked, replay) = parked(&queue, Kind::Quorum, 20).await;
    parked.put([Message::persistent("020").with(Property::Priority, [9])]).await;
    assert_eq!(replay.with(["--keep"]).json().await["replayed"], 21);
    for queue in [queue, parked] {
        let mut found = drain(&queue, 21).await;
        found.sort();
        assert_eq!(found, numbers(21));
    }
}

#[tokio::test]
async fn a_replayed_message_is_parked_if_its_dead_letter_exchange_would_not_know_its_key() {
    let queue = Queue::with(Kind::Classic, [("x-dead-letter-exchange", text("amq.direct"))]).await;
    let (dead_letters, key) = (Queue::new(Kind::Classic).await, unique("created"));
    tokio::join!(queue.bind("amq.topic", &key), dead_letters.bind("amq.direct", &key));
    let fixture = Fixture::around(queue, "").await;
    let mut client = fixture.consumer(1).await;
    client.publish_to("amq.topic", &key, "invalid").await;
    client.take(Settlement::Reject).await;
    dead_letters.wait_for(1).await;
    Dlq::new("replay", &fixture.queue).with(["--from", &dead_letters.name]).json().await;
    client.take(Settlement::Reject).await;
    assert_eq!(fixture.only_parked(client).await.body(), "invalid");
}

#[tokio::test]
async fn two_replays_into_a_full_queue_lose_nothing() {
    let queue = Queue::under(Policy::MaxLength, Kind::Classic).await;
    let (parked, replay) = parked(&queue, Kind::Classic, 40).await;
    tokio::join!(replay.run(), replay.run());
    assert_between(&queue, &parked, numbers(40)).await;
}

cases!(a_full_queue_with_priorities_loses_no_message: with_a_backlog = 2, empty = 0);
async fn a_full_queue_with_priorities_loses_no_message(backlog: u32) {
    let queue = Queue::named(Broker::shared().await.login(), &unique(&Policy::MaxLength.prefix()));
    let queue = queue.create(Kind::Classic, [("x-max-priority", AMQPValue::LongInt(5))]).await;
    let waiting = Vec::from_iter((0..backlog).map(|number| format!("waiting {number}")));
    queue.put(waiting.clone()).await;
    let (parked, replay) = parked(&queue, Kind::Classic, 2).await;
    let urgent = Vec::from_iter((0..10).map(|number| format!("urgent {number}")));
    parked.put(urgent.iter().map(|body| Message::persistent(body.as_str()).with(Property::Priority, [5]))).await;
    let outcome = replay.run().await;
    assert!(outcome.code == 1 && outcome.errors.contains("full"), "{outcome:?}");
    let found = [queue.drain().await, parked.drain().await].concat();
    let found = BTreeSet::from_iter(found.iter().map(|message| message.body().to_owned()));
    assert_eq!(found, BTreeSet::from_iter([waiting, numbers(2), urgent].concat()));
}
