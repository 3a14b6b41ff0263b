//! Starting, stopping, and a broker that comes and goes.

use nix::sys::signal::Signal;
use serde_json::json;

use super::{Forward, Settings, bodies, keyed};
use crate::amqp::fixture::LONGEST_PAUSE;
use crate::amqp::on_both_kinds;
use crate::harness::amqp::{Broker, Kind, Queue, basic, unique};
use crate::harness::{Relay, Service};

async fn through(relay: &Relay, queue: Queue) -> Forward {
    let settings = Settings { forward: "order_by = 'session'", ..Settings::default() };
    Forward::from_url(&queue.login.at(relay).url(), queue, Service::new().await, settings).await
}

#[tokio::test]
async fn it_starts_with_the_broker_down() {
    let queue = Queue::new(Kind::Classic).await;
    let relay = Relay::to(queue.broker()).await;
    relay.go_down();
    queue.put(["early"]).await;
    let mut forward = through(&relay, queue).await;
    assert_eq!(forward.riprap.wait_for_event("connection_failed").await["subject"], forward.queue.name);
    forward.wait_for_status(json!({"state": "disconnected"})).await;
    relay.heal();
    assert_eq!(forward.service.take(200).await.body(), "early");
    forward.assert_none_parked().await;
    assert_eq!(["connection_failed", "connection_restored"].map(|kind| forward.riprap.events(kind).len()), [1, 1]);
    assert!(!forward.riprap.log().contains(&forward.queue.login.password));
}

on_both_kinds!(a_lost_broker_repeats_only_what_was_unacknowledged_and_in_order);
async fn a_lost_broker_repeats_only_what_was_unacknowledged_and_in_order(kind: Kind) {
    let queue = Queue::new(kind).await;
    let relay = Relay::to(queue.broker()).await;
    let mut forward = through(&relay, queue).await;
    forward.queue.put(["a1", "a2", "a3"].map(keyed)).await;
    let mut in_flight = forward.service.post().await;
    relay.cut();
    forward.wait_for_status(json!({"state": "disconnected"})).await;
    forward.queue.wait_for(3).await;
    // While that post is unanswered, riprap does not even consume again, which it otherwise would after 100 ms.
    forward.assert_in_flight(0, LONGEST_PAUSE).await;
    assert_eq!(forward.queue.ready().await, 3);
    in_flight.answer(200);
    assert_eq!(bodies(&forward.service.take_many(3, 200).await), ["a1", "a2", "a3"]);
    forward.assert_none_parked().await;
}

#[tokio::test]
async fn it_waits_for_a_queue_that_is_missing_or_deleted() {
    let queue = Queue::named(Broker::shared().await.login(), &unique("later"));
    let mut forward = Forward::between(queue, Service::new().await, Settings::default()).await;
    forward.riprap.wait_for_log(&["error", "NOT_FOUND"]).await;
    for body in ["first", "second"] {
        forward.queue.clone().create(Kind::Classic, []).await.put([body]).await;
        assert_eq!(forward.service.take(200).await.body(), body);
        forward.queue.delete().await;
    }
}

#[tokio::test]
async fn a_refused_consumer_is_reported_once() {
    let queue = Queue::new(Kind::Classic).await;
    let (relay, mut owner) = (Relay::to(queue.broker()).await, queue.login.client().await);
    owner.consume_with(&queue.name, basic::Consume { exclusive: true, ..Default::default() }).await;
    let forward = through(&relay, queue).await;
    crate::harness::wait_until("four tries", async || relay.arrivals().len() >= 4).await;
    assert_eq!(["error", "connection_restored"].map(|kind| forward.riprap.events(kind).len()), [1, 0]);
    owner.close().await;
    forward.riprap.wait_for_event("connection_restored").await;
}

on_both_kinds!(sigterm_finishes_the_posts_in_flight_and_begins_no_more);
async fn sigterm_finishes_the_posts_in_flight_and_begins_no_more(kind: Kind) {
    let settings = Settings { forward: "concurrency = 3", ..Settings::default() };
    let mut forward = Forward::between(Queue::new(kind).await, Service::new().await, settings).await;
    forward.queue.put(["200", "400", "503", "untried"]).await;
    let posts = [forward.service.post().await, forward.service.post().await, forward.service.post().await];
    forward.wait_for_status(json!({"held": 4})).await;
    forward.riprap.terminate().await;
    forward.assert_in_flight(3, LONGEST_PAUSE).await;
    for mut post in posts {
        post.answer(post.body().parse().unwrap());
    }
    assert!(forward.riprap.process.exit().await.success());
    forward.service.assert_nothing_received();
    forward.queue.assert_holds(["503", "untried"]).await;
    forward.queue.parked().assert_holds(["400"]).await;
}

#[tokio::test]
async fn a_killed_riprap_loses_nothing() {
    let mut forward = Forward::new(Settings::default()).await;
    forward.queue.put(["in flight"]).await;
    let _unanswered = forward.service.post().await;
    forward.riprap.process.signal(Signal::SIGKILL);
    forward.queue.assert_holds(["in flight"]).await;
}

#[tokio::test]
async fn it_survives_a_restart_of_the_broker() {
    let mut broker = Broker::new().await;
    let queue = Queue::named(broker.login(), "invoices").create(Kind::Quorum, []).await;
    let settings = Settings { forward: "order_by = 'session'", ..Settings::default() };
    let mut forward = Forward::between(queue, Service::new().await, settings).await;
    forward.queue.put(["a1", "a2", "a3"].map(keyed)).await;
    let mut in_flight = forward.service.post().await;
    broker.stop().await;
    forward.riprap.wait_for_event("connection_failed").await;
    in_flight.answer(200);
    broker.start().await;
    assert_eq!(bodies(&forward.service.take_many(3, 200).await), ["a1", "a2", "a3"]);
    forward.riprap.wait_for_event("connection_restored").await;
    forward.assert_none_parked().await;
    assert_eq!(forward.riprap.events("maintenance").len(), 1);
}
