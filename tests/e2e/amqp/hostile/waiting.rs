//! The two services that let riprap wait at no cost: giving a message back, and keeping a queue alive.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Instant;

use riprap::amqp::broker::{Connection, Dialler, Login, Options, Url};
use riprap::amqp::parking::{Job, KeepAlive, Outcome, Parker, Services, Task};
use riprap::amqp::retry::{QueueKind, Rules};
use riprap::config::ServerTls;
use riprap::health::Health;
use serde_json::json;

use super::parking::{drain, numbers, outlive_an_unused_queue};
use crate::amqp::fixture::Fixture;
use crate::amqp::{cases, on_both_kinds};
use crate::harness::amqp::{
    AMQPValue, Broker, Kind, Message, Policy, Property, Queue, Settlement, User, connection, text, unique,
};
use crate::harness::{Relay, wait_until, within};

fn services(queue: &Queue, user: User) -> (Services, Arc<Login>) {
    let url: Url = queue.login.user(user).url().parse().unwrap();
    let dialler = Dialler::new(vec![url.address], &ServerTls::new(url.tls_mode, None)).unwrap();
    (Services::new(dialler, Health::new(), Arc::default()), Arc::new(url.login))
}

/// Takes the queue's first message, and settles it as the parker says.
async fn give_back(queue: &Queue, user: User, keeps_order: bool) -> Outcome {
    let (services, login) = services(queue, user);
    let options = Options { name: "test", blocked_timeout: crate::harness::TIMEOUT, on_blocked: Box::new(drop) };
    let mut connection = Connection::open(&services.dialler, &login, options).await.unwrap();
    let (tag, message) = connection.get(queue.name.as_bytes()).await.unwrap().unwrap();
    let (message, mut parker) = (Arc::new(message), Parker::spawn(services));
    let policy = Rules::new(&Default::default()).policy(queue.name.as_bytes(), QueueKind::default()).unwrap().into();
    let task = Task::Return { keeps_order };
    parker.park(Job { id: (), message: Arc::downgrade(&message), policy, login, received: Instant::now(), task });
    let ((), outcome) = within("the outcome", poll_fn(|cx| parker.poll_outcome(cx))).await.unwrap();
    match outcome {
        Outcome::Republished => connection.ack(tag),
        _ => connection.requeue(tag),
    }
    connection.close().await.unwrap();
    outcome
}

cases!(a_message_that_is_given_back_survives_a_limit_of_0: with_every_permission = User::Other, without_configure = User::ReadWrite);
async fn a_message_that_is_given_back_survives_a_limit_of_0(user: User) {
    let queue = Queue::under(Policy::DeliveryLimit0, Kind::Quorum).await;
    queue.bind("amq.topic", &format!("{}.created", queue.name)).await;
    let message = Message::persistent("good").with(Property::Expiration, "600000").with_header("tenant", text("acme"));
    let key = format!("{}.created", queue.name);
    queue.login.client().await.publish_to("amq.topic", &key, message.with(Property::UserId, User::App.name())).await;
    for _ in 0..2 {
        queue.wait_for(1).await;
        assert_eq!(give_back(&queue, user, false).await, Outcome::Republished);
    }
    let fixture = Fixture::around(queue, "").await;
    let delivery = fixture.consumer(1).await.take(Settlement::Ack).await;
    assert_eq!((&*delivery.exchange, &delivery.routing_key), ("amq.topic", &key));
    assert_eq!(delivery.message.text("tenant").unwrap(), "acme");
    let expiration: u32 =
        str::from_utf8(delivery.message.property(Property::Expiration).unwrap()).unwrap().parse().unwrap();
    assert!((500_000..=600_000).contains(&expiration));
}

#[tokio::test]
async fn a_message_is_requeued_if_that_is_free_or_no_copy_can_be_made() {
    for (kind, user) in [(Kind::Classic, User::App), (Kind::Classic, User::ReadWrite), (Kind::Quorum, User::ReadOnly)] {
        let queue = Queue::new(kind).await;
        queue.put(["good"]).await;
        assert_eq!(give_back(&queue, user, false).await, Outcome::Requeue);
        queue.assert_holds(["good"]).await;
    }
}

#[tokio::test]
async fn a_message_is_requeued_during_an_alarm_and_no_copy_follows_it() {
    let broker = Broker::new().await;
    let queue = Queue::named(broker.login(), "orders").create(Kind::Quorum, []).await;
    queue.put(["good"]).await;
    broker.control(&["set_vm_memory_high_watermark", "absolute", "1"]).await;
    let mut publisher = queue.login.client().await;
    publisher.publish("nowhere", "blocked").await;
    publisher.expect::<connection::Blocked>().await;
    assert_eq!(give_back(&queue, User::App, false).await, Outcome::Requeue);

    broker.control(&["set_vm_memory_high_watermark", "0.6"]).await;
    let connection::Unblocked {} = publisher.expect().await;
    queue.put(["next"]).await;
    queue.assert_holds(["good", "next"]).await;
}

#[tokio::test]
async fn an_ordered_message_is_requeued_until_that_would_drop_it() {
    let queue = Queue::with(Kind::Quorum, [("x-delivery-limit", AMQPValue::LongInt(2))]).await;
    queue.put(["good"]).await;
    for expected in [Outcome::Requeue, Outcome::Requeue, Outcome::Republished, Outcome::Requeue] {
        queue.wait_for(1).await;
        assert_eq!(give_back(&queue, User::App, true).await, expected);
    }
    queue.assert_holds(["good"]).await;
}

async fn run_beside(keep_alive: &KeepAlive, services: &Services, test: impl Future<Output = ()>) {
    tokio::select! {
        () = test => {}
        never = keep_alive.run(services) => match never {},
    }
}

on_both_kinds!(queues_that_are_kept_alive_keep_their_messages);
async fn queues_that_are_kept_alive_keep_their_messages(kind: Kind) {
    let new = async || Queue::under(Policy::Expiry, kind).await;
    let source = new().await;
    let (empty, unordered, ordered, parked) = tokio::join!(new(), new(), new(), source.parked().create(kind, []));
    let (services, login) = services(&empty, User::ReadWrite);
    let keep_alive = KeepAlive::default();
    let _guards = [
        keep_alive.source(&login, empty.name.as_bytes(), false),
        keep_alive.source(&login, unordered.name.as_bytes(), false),
        keep_alive.source(&login, ordered.name.as_bytes(), true),
    ];
    let _parked = keep_dead_letters(&keep_alive, &login, &source);
    let test = async {
        tokio::join!(unordered.put(numbers(3)), ordered.put(numbers(3)), parked.put(numbers(3)));
        outlive_an_unused_queue(kind).await;
        assert!(empty.exists().await);
        keep_alive.stop().await;
        let (first, second, mut third) = tokio::join!(drain(&ordered, 3), drain(&parked, 3), drain(&unordered, 3));
        third.sort();
        assert_eq!([first, second, third], [numbers(3), numbers(3), numbers(3)]);
    };
    run_beside(&keep_alive, &services, test).await;
}

fn keep_dead_letters(keep_alive: &KeepAlive, login: &Arc<Login>, source: &Queue) -> impl Sized + use<> {
    let policy = Rules::new(&Default::default()).policy(source.name.as_bytes(), QueueKind::default()).unwrap();
    keep_alive.dead_letter_queue(login, &Arc::new(policy), [127, 0, 0, 1].into())
}

async fn set_policy(broker: &Broker, pattern: &str, definition: &str) {
    broker.control(&["set_policy", "--apply-to", "queues", "later", pattern, definition]).await;
}

/// Only a rotation tells riprap why another process parked a quorum queue's messages.
async fn wait_until_rotated(keep_alive: &KeepAlive) {
    let has_causes = async || json!(keep_alive.dead_letter_queues())[0]["causes"][0].is_object();
    wait_until("the dead-letter queue to be rotated", has_causes).await;
}

cases!(quorum_queues_are_kept_alive_through_an_alarm_at_no_cost: between_rotations = false, during_a_rotation = true);
async fn quorum_queues_are_kept_alive_through_an_alarm_at_no_cost(interrupts: bool) {
    let broker = Broker::new().await;
    let relay = Relay::to(broker.address()).await;
    let new = async |name: &str| Queue::named(broker.login(), name).create(Kind::Quorum, []).await;
    let (held, empty, ordered) = (new("orders-held").await, new("orders-empty").await, new("orders-ordered").await);
    let (source, parked) = (new("source").await, new("source.dlq").await);
    let witness = new("orders-unused").await;
    tokio::join!(held.put(numbers(3)), ordered.put(numbers(3)), parked.put(numbers(3)));
    let (services, login) = services(&Queue::named(broker.login().at(relay.address), "source"), User::App);
    let keep_alive = KeepAlive::default();
    let test = async {
        if interrupts {
            relay.go_silent_at("x-riprap-");
        }
        let _guards = [&held, &empty].map(|queue| keep_alive.source(&login, queue.name.as_bytes(), false));
        if interrupts {
            relay.wait_for_fault().await
        } else {
            held.wait_for_consumers(1).await
        }
        broker.control(&["set_vm_memory_high_watermark", "absolute", "1"]).await;
        let mut publisher = broker.login().client().await;
        publisher.publish("nowhere", "blocked").await;
        publisher.expect::<connection::Blocked>().await;
        relay.heal();

        let _ordered = keep_alive.source(&login, ordered.name.as_bytes(), true);
        let _parked = keep_dead_letters(&keep_alive, &login, &source);
        parked.wait_for_consumers(1).await;
        // From version 4 on, a stand-in would have to take the ordered queue's first message.
        let pattern = if broker.major_version().await == 3 { "." } else { "held|empty|unused|dlq" };
        set_policy(&broker, pattern, r#"{"expires": 8000, "delivery-limit": 0}"#).await;
        wait_until("an unused queue to expire", async || !witness.exists().await).await;
        assert!(empty.exists().await);

        set_policy(&broker, pattern, r#"{"delivery-limit": 0}"#).await;
        broker.control(&["set_vm_memory_high_watermark", "0.6"]).await;
        ordered.wait_for_consumers(1).await;
        wait_until_rotated(&keep_alive).await;
        keep_alive.stop().await;
        let (first, second, mut third) = tokio::join!(drain(&ordered, 3), drain(&parked, 3), drain(&held, 3));
        third.sort();
        assert_eq!([first, second, third], [numbers(3), numbers(3), numbers(3)]);
    };
    run_beside(&keep_alive, &services, test).await;
}

#[tokio::test]
async fn a_dead_letter_queue_beyond_a_later_length_limit_is_kept_alive_whole() {
    let broker = Broker::new().await;
    let source = Queue::named(broker.login(), "orders").create(Kind::Quorum, []).await;
    let parked = source.parked().create(Kind::Quorum, [("x-overflow", text("reject-publish"))]).await;
    parked.put(numbers(900)).await;
    set_policy(&broker, "dlq", r#"{"max-length": 5, "delivery-limit": 0}"#).await;
    let (services, login) = services(&source, User::App);
    let keep_alive = KeepAlive::default();
    let _guard = keep_dead_letters(&keep_alive, &login, &source);
    let test = async {
        wait_until_rotated(&keep_alive).await;
        keep_alive.stop().await;
        assert_eq!(drain(&parked, 900).await, numbers(900));
    };
    run_beside(&keep_alive, &services, test).await;
}

cases!(a_quorum_queue_that_cannot_be_rotated_is_kept_alive_too: read_only = false, single_active = true);
async fn a_quorum_queue_that_cannot_be_rotated_is_kept_alive_too(is_single_active: bool) {
    let login = Queue::under(Policy::Expiry, Kind::Quorum).await.login;
    let arguments = [("x-single-active-consumer", AMQPValue::Boolean(is_single_active))];
    let queue = Queue::named(login, &unique(&Policy::Expiry.prefix())).create(Kind::Quorum, arguments).await;
    let (services, login) = services(&queue, if is_single_active { User::App } else { User::ReadOnly });
    let keep_alive = KeepAlive::default();
    let _guard = keep_alive.source(&login, queue.name.as_bytes(), false);
    let test = async {
        queue.put(numbers(3)).await;
        outlive_an_unused_queue(Kind::Quorum).await;
        keep_alive.stop().await;
        queue.wait_for(3).await;
    };
    run_beside(&keep_alive, &services, test).await;
}
