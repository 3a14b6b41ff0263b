//! Messages that kill or hang their consumer, and consumers that fail on every message.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::sleep;

use super::fixture::{Fixture, assert_parked_as, bodies};
use super::{cases, on_both_kinds};
use crate::harness::amqp::{AMQPValue, Broker, Client, Kind, Message, Policy, Queue, Settlement, unique};
use crate::harness::{wait_until, within};

const POLL: Duration = Duration::from_millis(50);

/// A quorum queue drops a message the third time that it comes back.
async fn limited(kind: Kind, settings: &str) -> Fixture {
    let queue = match kind {
        Kind::Quorum => Queue::with(kind, [("x-delivery-limit", AMQPValue::LongInt(2))]).await,
        _ => Queue::new(kind).await,
    };
    Fixture::around(queue, settings).await
}

fn good(count: usize) -> Vec<String> {
    (0..count).map(|number| format!("good {number}")).collect()
}

/// Drops the connection with no close, and waits until the broker has its messages back.
async fn die(fixture: &Fixture, client: Client) {
    drop(client);
    wait_until("the client to be gone", async || fixture.riprap.status().await["amqp"]["clients"] == 0).await;
}

/// Acks until a message is parked, and gives `None`, or until it is sent the poison, and gives what it held then.
async fn work(fixture: &Fixture, client: &mut Client, handled: &mut Vec<String>) -> Option<usize> {
    loop {
        // All that has come is worked on at once, so the poison takes the others with it.
        let mut held = Vec::new();
        while let Some(delivery) = client.delivery_within(POLL).await {
            held.push(delivery);
        }
        if held.iter().any(|delivery| delivery.body() == "poison") {
            return Some(held.len());
        } else if held.is_empty() && fixture.riprap.status().await["amqp"]["parked"] == 1 {
            return None;
        }
        for delivery in held {
            client.settle(&delivery, Settlement::Ack).await;
            handled.push(delivery.body().into());
        }
    }
}

cases!(a_message_that_kills_its_consumer_is_parked_alone:
    classic = (Kind::Classic, 10, 25),
    quorum = (Kind::Quorum, 10, 25),
    one_at_a_time = (Kind::Classic, 1, 9),
    with_no_prefetch = (Kind::Classic, 0, 9),
    the_only_message = (Kind::Quorum, 10, 0));
async fn a_message_that_kills_its_consumer_is_parked_alone((kind, prefetch, count): (Kind, u16, usize)) {
    let (fixture, mut bodies) = (limited(kind, "").await, good(count));
    bodies.insert(count / 5, "poison".into());
    fixture.queue.put(bodies).await;
    let (mut handled, mut deaths) = (Vec::new(), Vec::new());
    let mut client = fixture.consumer(prefetch).await;
    while let Some(held) = within("the poison", work(&fixture, &mut client, &mut handled)).await {
        deaths.push(held);
        assert!(deaths.len() <= 8);
        die(&fixture, client).await;
        client = fixture.consumer(prefetch).await;
    }
    assert_eq!(deaths.last(), Some(&1), "{deaths:?}");
    assert_eq!((handled.len(), BTreeSet::from_iter(handled)), (count, BTreeSet::from_iter(good(count))));
    let copy = fixture.only_parked(client).await;
    assert_eq!(copy.body(), "poison");
    assert_parked_as(&copy, "crashed", deaths.len() as i64);
    assert_eq!(copy.text("x-riprap-cause").unwrap(), "killed its consumer");
    assert!(copy.text("x-riprap-consumer").unwrap().starts_with("tests at 127.0.0.1"));
    assert_eq!(copy.header("x-riprap-redelivered"), None);
}

#[tokio::test]
async fn a_message_that_hangs_its_consumer_until_it_misses_its_heartbeats_is_parked_alone() {
    let mut fixture = Fixture::new("max_crashes = 3").await;
    fixture.login.heartbeat = 1;
    fixture.queue.put(["good", "poison"]).await;
    let mut client = fixture.consumer(10).await;
    client.delivery().await;
    for _ in 0..2 {
        client.until_closed().await;
        fixture.queue.wait_for(2).await;
        client = fixture.consumer(10).await;
    }
    assert_eq!(client.take(Settlement::Ack).await.body(), "good");
    assert_eq!(client.delivery().await.body(), "poison");
    client.until_closed().await;
    let _client = fixture.consumer(10).await;
    fixture.queue.parked().assert_holds(["poison"]).await;
}

#[tokio::test]
async fn a_message_that_hangs_its_consumer_until_the_consumer_timeout_is_parked() {
    let broker = Broker::with_settings("consumer_timeout = 500").await;
    // A channel looks for timeouts once a minute, and `rabbitmq.conf` has no key for that.
    broker.control(&["eval", "application:set_env(rabbit, channel_tick_interval, 100)."]).await;
    let queue = Queue::named(broker.login(), "orders").create(Kind::Classic, []).await;
    let fixture = Fixture::around(queue, "max_crashes = 3").await;
    fixture.queue.put(["poison"]).await;
    for _ in 0..5 {
        let mut client = fixture.consumer(1).await;
        client.delivery().await;
        assert_eq!(client.channel_error().await.reply_code, 406);
    }
    // On a slow machine, the timeout can come again before the message is parked.
    let (parked, mut timeouts) = (fixture.queue.parked(), 5);
    loop {
        let mut client = fixture.consumer(1).await;
        tokio::select! {
            () = parked.wait_for(1) => break,
            _ = client.channel_error() => timeouts += 1,
        }
    }
    let copy = &parked.drain().await[0];
    assert_eq!(copy.text("x-riprap-reason").unwrap(), "crashed");
    assert!((5..=timeouts).any(|crashes| copy.header("x-riprap-attempts") == Some(AMQPValue::LongInt(crashes))));
}

on_both_kinds!(a_consumer_that_alternates_between_replicas_takes_no_more_than_eight_deaths);
async fn a_consumer_that_alternates_between_replicas_takes_no_more_than_eight_deaths(kind: Kind) {
    let first = limited(kind, "").await;
    let (replicas, mut deaths) = ([Fixture::around(first.queue.clone(), "").await, first], 0);
    replicas[0].queue.put(["poison"]).await;
    let parked = replicas[0].queue.parked();
    while !parked.exists().await {
        let mut client = replicas[deaths % 2].consumer(10).await;
        client.delivery().await;
        die(&replicas[deaths % 2], client).await;
        deaths += 1;
        assert!(deaths <= 8);
    }
    parked.wait_for(1).await;
    let [copy] = parked.take().await;
    assert_parked_as(&copy, "crashed", if kind == Kind::Classic { 7 } else { deaths as i64 });
    assert_eq!(copy.header("x-riprap-crashes"), None);
}

/// Has a consumer die over the queue's only message this many `times`, on each of `replicas` in turn.
async fn crash(replicas: &[Fixture], times: usize) {
    for fixture in replicas.iter().cycle().take(times) {
        let mut client = fixture.consumer(1).await;
        assert_eq!(client.delivery().await.message.header("x-riprap-crashes"), None);
        die(fixture, client).await;
    }
}

#[tokio::test]
async fn a_replayed_message_starts_with_no_crashes_on_every_replica() {
    let first = limited(Kind::Quorum, "").await;
    let replicas = [Fixture::around(first.queue.clone(), "").await, first];
    let queue = &replicas[0].queue;
    queue.put(["poison"]).await;
    crash(&replicas, 7).await;
    queue.parked().wait_for(1).await;
    let path = format!("/replay?vhost=/&queue={}", queue.name);
    let mut idle = replicas[0].consumer(1).await;
    wait_until("the replay", async || replicas[0].riprap.request("POST", &path).await.0 == 200).await;
    idle.delivery().await;
    idle.close().await;
    crash(&replicas, 4).await;
    let mut client = replicas[0].consumer(1).await;
    client.take(Settlement::Ack).await;
    replicas[0].assert_none_parked(client).await;
}

cases!(a_message_that_is_given_anothers_headers_does_not_get_its_crashes: in_its_queue = true, in_another = false);
async fn a_message_that_is_given_anothers_headers_does_not_get_its_crashes(is_same_queue: bool) {
    let first = [limited(Kind::Quorum, "").await];
    first[0].queue.put(["job"]).await;
    crash(&first, 6).await;
    first[0].queue.wait_for(1).await;
    let [copy] = first[0].queue.take().await;
    assert!(copy.header("x-riprap-crashes").is_some());
    let next = if is_same_queue { first } else { [limited(Kind::Classic, "").await] };
    next[0].queue.put([if is_same_queue { Message { body: "next".into(), ..copy } } else { copy }]).await;
    let mut client = next[0].consumer(1).await;
    client.delivery().await;
    die(&next[0], client).await;
    crash(&next, 2).await;
    let mut client = next[0].consumer(1).await;
    client.take(Settlement::Ack).await;
    next[0].assert_none_parked(client).await;
}

#[tokio::test]
async fn an_operator_is_told_of_a_second_poison_message_in_a_row_and_can_have_it_parked() {
    let fixtures = [Fixture::new("max_crashes = 3\nqueues = [{ match = '*', ordered = true }]").await];
    let Fixture { riprap, queue, .. } = &fixtures[0];
    let path = format!("/unblock?vhost=/&queue={}", queue.name);
    let trouble = async || {
        let status = riprap.status().await;
        status["troubles"].as_array().unwrap().iter().find(|it| it["kind"] == "queue_blocked").cloned()
    };
    let crash_until_told = async || {
        for _ in 0..5 {
            crash(&fixtures, 1).await;
            if let Some(trouble) = trouble().await {
                return trouble;
            }
        }
        panic!("the status says nothing");
    };
    queue.put(["first", "second", "third"]).await;
    crash(&fixtures, 6).await;
    assert!(trouble().await.is_none() && riprap.command(&path).await["crashes"].is_null());
    let told = crash_until_told().await;
    assert_eq!(told["commands"][0]["command"], format!("riprap unblock --vhost=/ -- {}", queue.name));
    assert_eq!(riprap.command(&path).await["crashes"], 5);
    assert!(trouble().await.is_none());

    // That parks one message only, and an ack ends the trouble too.
    crash_until_told().await;
    let mut client = fixtures[0].consumer(1).await;
    assert_eq!(client.take(Settlement::Ack).await.body(), "third");
    wait_until("the trouble's end", async || trouble().await.is_none()).await;
    queue.parked().assert_holds(["first", "second"]).await;
}

#[tokio::test]
async fn a_consumer_that_closes_cleanly_as_it_dies_takes_no_more_than_eight_deaths() {
    let (fixture, mut closes) = (limited(Kind::Quorum, "").await, 0);
    fixture.queue.put(["poison"]).await;
    while !fixture.queue.parked().exists().await {
        let mut client = fixture.consumer(10).await;
        client.delivery().await;
        client.close().await;
        closes += 1;
        assert!(closes <= 8);
    }
    fixture.queue.parked().assert_holds(["poison"]).await;
}

cases!(crashes_do_not_take_a_queue_that_keeps_its_order_to_a_policys_limit:
    ordered = ("queues = [{ match = '*', ordered = true }]", false),
    single_active = ("", true));
async fn crashes_do_not_take_a_queue_that_keeps_its_order_to_a_policys_limit((rule, is_single): (&str, bool)) {
    let queue = Queue::named(Broker::shared().await.login(), &unique(&Policy::DeliveryLimit2.prefix()));
    let queue = queue.create(Kind::Quorum, [("x-single-active-consumer", AMQPValue::Boolean(is_single))]).await;
    let fixture = Fixture::around(queue, rule).await;
    fixture.queue.put(good(3)).await;
    for _ in 0..5 {
        let mut client = fixture.consumer(10).await;
        client.delivery().await;
        die(&fixture, client).await;
    }
    fixture.queue.wait_for(3).await;
}

cases!(a_declared_limit_of_zero_costs_no_message_at_a_crash: competing = false, single_active = true);
async fn a_declared_limit_of_zero_costs_no_message_at_a_crash(is_single: bool) {
    let arguments =
        [("x-single-active-consumer", AMQPValue::Boolean(is_single)), ("x-delivery-limit", AMQPValue::LongInt(0))];
    let fixture = Fixture::around(Queue::with(Kind::Quorum, arguments).await, "").await;
    fixture.queue.put(good(5)).await;
    let mut client = fixture.client().await;
    client.declare(fixture.queue.declaration.clone()).await;
    client.prefetch(2, false).await;
    client.consume(&fixture.queue.name).await;
    client.delivery().await;
    client.delivery().await;
    die(&fixture, client).await;
    fixture.queue.wait_for(5).await;
}

#[tokio::test]
async fn workers_that_die_together_do_not_pass_their_messages_on_to_each_other() {
    let (fixture, mut workers) = (limited(Kind::Quorum, "").await, Vec::new());
    for _ in 0..12 {
        workers.push(fixture.consumer(20).await);
    }
    fixture.queue.put(good(12)).await;
    for worker in &mut workers {
        worker.delivery().await;
    }
    drop(workers);
    fixture.queue.wait_for(12).await;
}

#[tokio::test]
async fn a_single_active_consumer_keeps_its_order_below_the_queues_own_limit() {
    let arguments =
        [("x-single-active-consumer", AMQPValue::Boolean(true)), ("x-delivery-limit", AMQPValue::LongInt(20))];
    let fixture = Fixture::around(Queue::with(Kind::Quorum, arguments).await, "").await;
    fixture.queue.put(good(5)).await;
    for _ in 0..3 {
        let mut client = fixture.consumer(2).await;
        assert_eq!(client.delivery().await.body(), "good 0");
        die(&fixture, client).await;
    }
    assert_eq!(bodies(&fixture.consumer(2).await.take_many(5, Settlement::Ack).await), good(5));
}

cases!(a_job_that_outlasts_the_shutdown_timeout_costs_no_delivery: by_default = "", with_max_crashes_off = "max_crashes = 0");
async fn a_job_that_outlasts_the_shutdown_timeout_costs_no_delivery(rule: &str) {
    let queue = Queue::under(Policy::DeliveryLimit0, Kind::Quorum).await;
    let mut fixture = Fixture::around(queue, &format!("{rule}\n[runtime]\nshutdown_timeout = '200ms'")).await;
    fixture.queue.put(good(3)).await;
    let mut busy = fixture.consumer(10).await;
    for _ in 0..3 {
        busy.delivery().await;
    }
    fixture.riprap.terminate().await;
    fixture.riprap.exits_cleanly().await;
    fixture.queue.assert_holds(["good 0", "good 1", "good 2"]).await;
}

#[tokio::test]
async fn killing_a_consumer_costs_no_delivery() {
    let fixture = Fixture::around(Queue::under(Policy::DeliveryLimit0, Kind::Quorum).await, "").await;
    fixture.queue.put(["good"]).await;
    let mut busy = fixture.consumer(10).await;
    busy.delivery().await;
    let clients: serde_json::Value = fixture.riprap.get("/clients").await.1.parse().unwrap();
    fixture.riprap.command(&format!("/kill?id={}", clients[0]["id"])).await;
    assert_eq!(busy.until_closed().await.unwrap().reply_code, 320);
    fixture.queue.assert_holds(["good"]).await;
}

#[tokio::test]
async fn clean_closes_do_not_take_messages_to_the_delivery_limit() {
    let fixture = limited(Kind::Quorum, "").await;
    fixture.queue.put(good(3)).await;
    for closes in 0..5 {
        let mut client = fixture.consumer(10).await;
        // The third close makes them suspects, which come one at a time.
        for _ in 0..if closes < 3 { 3 } else { 1 } {
            client.delivery().await;
        }
        client.close().await;
        fixture.queue.wait_for(3).await;
    }
    let mut left = Vec::from_iter(fixture.queue.drain().await.iter().map(|copy| copy.body().to_owned()));
    left.sort();
    assert_eq!(left, good(3));
}

cases!(a_deploy_that_dies_on_everything_parks_at_most_one:
    classic = (Kind::Classic, good(12)),
    quorum = (Kind::Quorum, good(12)),
    identical = (Kind::Quorum, vec!["same".into(); 12]));
async fn a_deploy_that_dies_on_everything_parks_at_most_one((kind, mut bodies): (Kind, Vec<String>)) {
    let fixture = limited(kind, "max_crashes = 3").await;
    fixture.queue.put(bodies.clone()).await;
    for _ in 0..12 {
        let mut client = fixture.consumer(4).await;
        client.delivery().await;
        client.sync_with(&fixture.queue.name).await;
        die(&fixture, client).await;
    }
    let (mut client, mut found) = (fixture.consumer(4).await, Vec::new());
    while found.len() < bodies.len() - 1 {
        found.push(client.take(Settlement::Ack).await.body().to_owned());
    }
    wait_until("the last message", async || {
        found.extend(fixture.queue.parked().drain().await.iter().map(|copy| copy.body().to_owned()));
        if let Some(delivery) = client.delivery_within(POLL).await {
            client.settle(&delivery, Settlement::Ack).await;
            found.push(delivery.body().into());
        }
        found.len() == bodies.len()
    })
    .await;
    fixture.assert_none_parked(client).await;
    found.sort();
    bodies.sort();
    assert_eq!(found, bodies);
}

on_both_kinds!(restarts_during_a_slow_job_park_nothing_and_a_batch_still_fills);
async fn restarts_during_a_slow_job_park_nothing_and_a_batch_still_fills(kind: Kind) {
    let fixture = limited(kind, "").await;
    fixture.queue.put(good(5)).await;
    for _ in 0..2 {
        let mut client = fixture.consumer(5).await;
        for _ in 0..5 {
            client.delivery().await;
        }
        die(&fixture, client).await;
    }
    let (mut client, mut batch) = (fixture.consumer(5).await, Vec::new());
    for _ in 0..5 {
        batch.push(client.delivery().await);
    }
    assert!(batch[1].at - batch[0].at > Duration::from_secs(1), "the first was never alone");
    for delivery in &batch {
        assert!(delivery.redelivered);
        client.settle(delivery, Settlement::Ack).await;
    }
    fixture.assert_none_parked(client).await;
}

#[tokio::test]
async fn a_clean_close_is_no_crash() {
    let fixture = Fixture::new("max_crashes = 3").await;
    fixture.queue.put(["slow"]).await;
    for _ in 0..8 {
        let mut client = fixture.consumer(1).await;
        client.delivery().await;
        client.close().await;
    }
    fixture.queue.assert_holds(["slow"]).await;
    assert_eq!(fixture.riprap.events("error").len(), 0);
}

async fn fail_everything(client: &mut Client) -> ! {
    loop {
        if let Some(delivery) = client.delivery_within(POLL).await {
            client.settle(&delivery, Settlement::Requeue).await;
        }
    }
}

cases!(a_consumer_that_fails_everything_gets_no_good_message_parked:
    classic = (Kind::Classic, 10, false),
    quorum = (Kind::Quorum, 10, false),
    classic_on_two_replicas = (Kind::Classic, 1, true),
    quorum_on_two_replicas = (Kind::Quorum, 1, true));
async fn a_consumer_that_fails_everything_gets_no_good_message_parked((kind, prefetch, is_apart): (Kind, u16, bool)) {
    const COUNT: usize = 150;
    let fixture = limited(kind, "").await;
    let other = if is_apart { Some(Fixture::around(fixture.queue.clone(), "").await) } else { None };
    let mut broken = fixture.consumer(prefetch).await;
    let mut healthy = other.as_ref().unwrap_or(&fixture).consumer(prefetch).await;
    fixture.queue.put(good(COUNT)).await;
    let mut handled = BTreeSet::new();
    let slow_work = async {
        while handled.len() < COUNT {
            sleep(Duration::from_millis(15)).await;
            assert!(handled.insert(healthy.take(Settlement::Ack).await.body().to_owned()));
        }
    };
    tokio::select! {
        () = slow_work => {}
        _ = fail_everything(&mut broken) => {}
    }
    fixture.riprap.wait_for_log(&["fails its messages and acks none"]).await;
    healthy.close().await;

    // Once it works again, it has its whole prefetch.
    fixture.queue.put(good(1 + usize::from(prefetch))).await;
    broken.take(Settlement::Ack).await;
    let mut held = Vec::new();
    for _ in 0..prefetch {
        held.push(broken.delivery().await);
    }
    for delivery in held {
        broken.settle(&delivery, Settlement::Ack).await;
    }
    assert_eq!(fixture.riprap.status().await["amqp"]["queues"][0]["paused_consumers"], 0);
    fixture.assert_none_parked(broken).await;
}

on_both_kinds!(a_message_that_every_consumer_fails_is_parked);
async fn a_message_that_every_consumer_fails_is_parked(kind: Kind) {
    let fixture = limited(kind, "").await;
    let (mut one, mut other) = (fixture.consumer(10).await, fixture.consumer(10).await);
    fixture.queue.put(["bad", "worse"]).await;
    let parked = fixture.queue.parked();
    tokio::select! {
        () = parked.assert_holds(["bad", "worse"]) => {}
        _ = fail_everything(&mut one) => {}
        _ = fail_everything(&mut other) => {}
    }
}

on_both_kinds!(a_lone_consumer_that_fails_everything_is_not_taken_for_its_own_neighbour);
async fn a_lone_consumer_that_fails_everything_is_not_taken_for_its_own_neighbour(kind: Kind) {
    let fixture = Fixture::of(kind, "").await;
    fixture.queue.put(good(40)).await;
    let mut client = fixture.consumer(2).await;
    client.take_many(4 * 40, Settlement::Requeue).await;
    fixture.queue.parked().wait_for(40).await;
    fixture.assert_all_settled(client).await;
    assert_eq!(fixture.riprap.events("error").len(), 0);
}

#[tokio::test]
async fn a_rejected_message_is_never_handed_on() {
    let fixture = Fixture::new("on_reject = 'retry'").await;
    let (mut rejecting, mut busy) = (fixture.consumer(1).await, fixture.client().await);
    fixture.queue.put(["invalid"]).await;
    rejecting.take(Settlement::Reject).await;
    busy.consume(&fixture.queue.name).await;
    rejecting.take_many(3, Settlement::Reject).await;
    fixture.queue.parked().assert_holds(["invalid"]).await;
    fixture.assert_no_delivery(&mut busy).await;
}
