//! The tier follows from what Postgres was doing while the consumer held the message.

use std::net::Ipv4Addr;

use super::fixture::{Fixture, assert_parked_as, attempts, bodies};
use super::{cases, on_both_kinds};
use crate::harness::amqp::{Kind, Settlement};
use crate::harness::{Database, Login, Port, Relay, wait_until};

/// One riprap for both protocols, with a relay on its way to Postgres.
struct Setup {
    amqp: Fixture,
    relay: Relay,
    postgres: Login,
    db: Database,
    _port: Port,
}

impl Setup {
    async fn new(kind: Kind, settings: &str) -> Self {
        let (db, port) = (Database::shared().await, Port::reserve());
        db.run("CREATE TABLE t ()").await;
        let relay = Relay::to(&db).await;
        let settings = format!(
            "{settings}\n[postgres]\nlisten = '{}'\nservers = ['{}']\noutage_timeout = '100ms'\nlock_timeout = '100ms'",
            port.address(),
            relay.address
        );
        let amqp = Fixture::of(kind, &settings).await;
        amqp.riprap.wait_for_log(&["listening", "postgres"]).await;
        Self { amqp, relay, postgres: db.at(port.address()), db, _port: port }
    }

    async fn begin_outage(&self) {
        self.relay.go_down();
        self.postgres.refusal().await.assert_fatal("57P03");
        self.amqp.riprap.wait_for_event("connection_failed").await;
    }

    async fn end_outage(&self) {
        self.relay.heal();
        wait_until("Postgres to serve", async || self.postgres.attempt().await.is_ok()).await;
        self.amqp.riprap.wait_for_event("connection_restored").await;
    }

    /// Has riprap send a transient signal to a Postgres client at 127.0.0.1.
    async fn signal(&self) {
        let _holder = self.db.lock("t").await;
        let reply = self.postgres.wire().await.query("TABLE t").await;
        reply.assert_signal("55P03", "transaction", "lock_not_available");
    }
}

#[tokio::test]
async fn a_parked_copy_has_the_sqlstate_that_its_consumer_met_and_nothing_else_of_the_error() {
    let setup = Setup::new(Kind::Classic, "").await;
    let (mut client, mut postgres) = (setup.amqp.consumer(1).await, setup.postgres.wire().await);
    setup.amqp.queue.put(["bad"]).await;
    for _ in 0..4 {
        let delivery = client.delivery().await;
        for sql in ["BEGIN", "SELECT 'hunter2'::int", "SELECT 1", "ROLLBACK"] {
            postgres.query(sql).await;
        }
        client.settle(&delivery, Settlement::Requeue).await;
    }
    let [copy] = setup.amqp.queue.parked().take().await;
    assert_eq!(copy.text("x-riprap-sqlstate").unwrap(), "22P02");
    assert_eq!(copy.text("x-riprap-cause").unwrap(), "out of attempts (SQLSTATE 22P02)");
    assert!(!String::from_utf8_lossy(&copy.content_header()).contains("hunter2"));

    // The error was before this delivery, and the copy's headers are those of its new failure.
    setup.amqp.queue.put([copy]).await;
    let tag = client.take(Settlement::Reject).await.consumer;
    let copy = setup.amqp.only_parked(client).await;
    assert_eq!((copy.text("x-riprap-sqlstate"), copy.text("x-riprap-cause").unwrap()), (None, "rejected".into()));
    assert_eq!(copy.text("x-riprap-consumer").unwrap(), format!("tests at 127.0.0.1, consumer tag {tag}"));
    assert_eq!(copy.header("x-riprap-first-failed-at").unwrap(), copy.header("x-riprap-failed-at").unwrap());
}

cases!(a_lasting_outage_gets_thirteen_deliveries:
    requeue = (Kind::Classic, Settlement::Requeue),
    reject = (Kind::Classic, Settlement::Reject),
    reject_and_requeue = (Kind::Quorum, Settlement::RejectAndRequeue),
    nack_and_drop = (Kind::Quorum, Settlement::NackAndDrop));
async fn a_lasting_outage_gets_thirteen_deliveries((kind, settlement): (Kind, Settlement)) {
    let setup = Setup::new(kind, "").await;
    setup.begin_outage().await;
    setup.amqp.queue.put(["unlucky"]).await;
    let mut client = setup.amqp.consumer(1).await;
    assert_eq!(attempts(&client.take_many(13, settlement).await), Vec::from_iter(1..=13));
    assert_parked_as(&setup.amqp.only_parked(client).await, "patient", 13);
}

on_both_kinds!(an_outage_longer_than_the_quick_tier_parks_nothing);
async fn an_outage_longer_than_the_quick_tier_parks_nothing(kind: Kind) {
    let setup = Setup::new(kind, "on_reject = 'forward'").await;
    setup.amqp.queue.put(["unlucky"]).await;
    let mut client = setup.amqp.consumer(1).await;
    let first = client.delivery().await;
    setup.begin_outage().await;
    client.settle(&first, Settlement::Reject).await;
    client.take_many(7, Settlement::Reject).await;
    setup.end_outage().await;
    assert_eq!(client.take(Settlement::Ack).await.attempt(), 9);
    setup.amqp.assert_none_parked(client).await;
}

#[tokio::test]
async fn an_outage_that_ended_while_the_message_was_held_still_counts() {
    let setup = Setup::new(Kind::Classic, "").await;
    setup.amqp.queue.put(["unlucky"]).await;
    let mut client = setup.amqp.consumer(1).await;
    let held = client.delivery().await;
    setup.begin_outage().await;
    setup.end_outage().await;
    client.settle(&held, Settlement::Reject).await;
    // The retry began after the outage, so this reject is meant.
    assert_eq!(client.take(Settlement::Reject).await.attempt(), 2);
    assert_parked_as(&setup.amqp.only_parked(client).await, "rejected", 2);
}

#[tokio::test]
async fn a_signal_before_the_delivery_does_not_earn_the_patient_tier() {
    let setup = Setup::new(Kind::Classic, "").await;
    setup.signal().await;
    setup.amqp.queue.put(["invalid"]).await;
    let mut client = setup.amqp.consumer(1).await;
    client.take(Settlement::Reject).await;
    assert_parked_as(&setup.amqp.only_parked(client).await, "rejected", 1);
}

#[tokio::test]
async fn a_signal_for_a_statement_that_began_before_the_delivery_does_not_earn_the_patient_tier() {
    let setup = Setup::new(Kind::Classic, "").await;
    let mut client = setup.amqp.consumer(1).await;
    setup.db.run("CREATE TABLE gate ()").await;
    let (gate, _holder) = (setup.db.lock("gate").await, setup.db.lock("t").await);
    let mut earlier = setup.postgres.wire().await;
    let sql = "SET LOCAL lock_timeout = 0; TABLE gate; SET LOCAL lock_timeout = 1; TABLE t";
    let (reply, held) = tokio::join!(earlier.query(sql), async {
        setup.db.wait_for_blocked().await;
        setup.amqp.queue.put(["invalid"]).await;
        let held = client.delivery().await;
        drop(gate);
        held
    });
    reply.assert_signal("55P03", "transaction", "lock_not_available");
    client.settle(&held, Settlement::Reject).await;
    assert_parked_as(&setup.amqp.only_parked(client).await, "rejected", 1);
}

#[tokio::test]
async fn a_signal_to_another_address_does_not_earn_the_patient_tier() {
    let mut setup = Setup::new(Kind::Classic, "").await;
    setup.amqp.login.source = Ipv4Addr::new(127, 0, 0, 2).into();
    setup.amqp.queue.put(["invalid"]).await;
    let mut client = setup.amqp.consumer(1).await;
    let held = client.delivery().await;
    setup.signal().await;
    client.settle(&held, Settlement::Reject).await;
    assert_parked_as(&setup.amqp.only_parked(client).await, "rejected", 1);
}

#[tokio::test]
async fn an_error_from_postgres_itself_does_not_earn_the_patient_tier() {
    let setup = Setup::new(Kind::Classic, "").await;
    setup.amqp.queue.put(["invalid"]).await;
    let mut client = setup.amqp.consumer(1).await;
    let held = client.delivery().await;
    setup.postgres.wire().await.query("SELECT 1 / 0").await.assert_error("22012");
    client.settle(&held, Settlement::Reject).await;
    assert_parked_as(&setup.amqp.only_parked(client).await, "rejected", 1);
}

#[tokio::test]
async fn signals_choose_the_patient_tier_and_each_tier_counts_for_itself() {
    let setup = Setup::new(Kind::Classic, "").await;
    setup.amqp.queue.put(["poison"]).await;
    let mut client = setup.amqp.consumer(1).await;
    for has_signal in [false, true, true, false, true, false, true, true, false] {
        let delivery = client.delivery().await;
        if has_signal {
            setup.signal().await;
        }
        client.settle(&delivery, Settlement::Requeue).await;
    }
    assert_parked_as(&setup.amqp.only_parked(client).await, "quick", 9);
}

#[tokio::test]
async fn an_outage_draws_no_more_messages_into_failing() {
    let setup = Setup::new(Kind::Classic, "").await;
    setup.begin_outage().await;
    setup.amqp.queue.put(["first", "second", "third"]).await;
    let mut client = setup.amqp.consumer(1).await;
    assert_eq!(bodies(&client.take_many(6, Settlement::Requeue).await), ["first"; 6]);
    assert_eq!(setup.amqp.queue.ready().await, 2);
}
