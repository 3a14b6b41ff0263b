//! A client's connection outlives the broker's.

use std::collections::HashSet;
use std::fs;

use amq_protocol::protocol::{exchange, queue};
use nix::sys::signal::Signal;

use super::clients::{command, installed};
use super::fixture::Fixture;
use crate::harness::amqp::{
    Broker, Client, DISPOSABLE_HOST, Declare, Kind, Login, Message, Property, Queue, Settlement, basic, connection, tx,
    unique,
};
use crate::harness::{Folder, Process, Relay, wait_for_backlog, wait_until};

struct Pika {
    process: Process,
    folder: Folder,
}

impl Pika {
    fn start(fixture: &Fixture, role: &str) -> Self {
        let (folder, mut python) = (Folder::new(), command(installed(".venv/bin/python"), fixture, Kind::Classic));
        python.arg(installed("python/steady.py")).arg(role);
        Self { process: Process::spawn(&mut python, &folder.path().join("output"), Signal::SIGKILL), folder }
    }

    /// The messages that it has published or consumed. Anything that it raised has ended it.
    fn messages(&mut self) -> HashSet<String> {
        let output = fs::read_to_string(self.folder.path().join("output")).unwrap();
        assert_eq!(self.process.status(), None, "{output}");
        output.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(String::from).collect()
    }
}

#[tokio::test]
async fn pika_runs_through_a_restart_and_a_crash_and_every_message_arrives() {
    let mut broker = Broker::new().await;
    let fixture = Fixture::around(Queue::named(broker.login(), "steady"), "outage_timeout = '5m'").await;
    let [consumer, publishers @ ..] = &mut ["consume", "confirm", "plain"].map(|role| Pika::start(&fixture, role));
    let mut all_arrive = async || {
        for publisher in &mut *publishers {
            let before = publisher.messages().len();
            wait_until("more publishes", async || publisher.messages().len() > before + 20).await;
            let published = publisher.messages();
            wait_for_backlog("every message", async || published.difference(&consumer.messages()).count()).await;
        }
    };
    all_arrive().await;
    // Direct clients show that the two faults differ: the stop is announced, and the crash is not.
    let mut direct = broker.login().client().await;
    let (close, ()) = tokio::join!(direct.until_closed(), broker.stop());
    assert_eq!(close.unwrap().reply_code, 320);
    fixture.riprap.wait_for_event("maintenance").await;
    fixture.riprap.wait_for_event("connection_failed").await;
    fixture.riprap.wait_for_metric("riprap_amqp_up", &[], 0.0).await;
    broker.start().await;
    all_arrive().await;
    fixture.riprap.wait_for_event("connection_restored").await;
    let mut direct = broker.login().client().await;
    broker.crash().await;
    assert_eq!(direct.until_closed().await, None);
    broker.start().await;
    all_arrive().await;
    fixture.riprap.wait_for_metric("riprap_amqp_resumed_total", &[], 6.0).await;
}

async fn cut(fixture: &Fixture, relay: &Relay) {
    let resumed = fixture.riprap.metrics().await.sum("riprap_amqp_resumed_total", &[]);
    relay.cut();
    fixture.riprap.wait_for_metric("riprap_amqp_resumed_total", &[], resumed + 1.0).await;
}

#[tokio::test]
async fn a_publisher_without_confirms_loses_nothing_to_a_cut_link() {
    let (mut fixture, relay) = Fixture::with_relay("").await;
    fixture.login = fixture.login.without_blocked_notices();
    let mut client = fixture.client().await;
    relay.lose_request("message 50");
    let bodies: HashSet<_> = (0..100).map(|number| format!("message {number}")).collect();
    for body in &bodies {
        client.publish(&fixture.queue.name, body.as_str()).await;
    }
    client.close().await;
    relay.wait_for_fault().await;
    assert_eq!(HashSet::from_iter(fixture.queue.drain().await.iter().map(|message| message.body().to_owned())), bodies);
}

#[tokio::test]
async fn a_body_in_one_large_frame_is_resent_retried_and_parked_whole() {
    let (mut fixture, relay) = Fixture::with_relay("").await;
    fixture.login = fixture.login.without_blocked_notices();
    let mut client = fixture.client().await;
    let message = Message::persistent(Vec::from_iter((0..251).cycle().take(64_000))).with(Property::MessageId, "large");
    relay.lose_request("large");
    client.publish(&fixture.queue.name, message.clone()).await;
    client.close().await;
    relay.wait_for_fault().await;
    let mut client = fixture.consumer(1).await;
    for delivery in client.take_many(4, Settlement::Requeue).await {
        assert!(delivery.message.body == message.body);
    }
    assert!(fixture.only_parked(client).await.body == message.body);
}

#[tokio::test]
async fn each_publish_is_confirmed_once_under_its_own_number_when_the_broker_has_it() {
    let (mut fixture, relay) = Fixture::with_relay("").await;
    fixture.login = fixture.login.without_blocked_notices();
    let mut client = fixture.client().await;
    let publish = async |client: &mut Client, numbers| {
        for number in numbers {
            client.publish(&fixture.queue.name, Message::persistent(format!("{number}"))).await;
        }
    };
    client.select_confirms().await;
    publish(&mut client, 1..=4).await;
    client.confirmed(1..=4).await;
    relay.go_silent();
    publish(&mut client, 5..=8).await;
    fixture.riprap.wait_until_idle().await;
    client.assert_nothing_received().await;
    relay.go_down();
    fixture.riprap.wait_for_event("connection_failed").await;
    publish(&mut client, 9..=10).await;
    fixture.riprap.wait_until_idle().await;
    client.assert_nothing_received().await;
    relay.heal();
    client.confirmed(5..=10).await;
    // A second confirm would come ahead of this answer.
    client.sync_with(&fixture.queue.name).await;
    fixture.queue.assert_holds(["1", "2", "3", "4", "5", "6", "7", "8", "9", "10"]).await;
}

#[tokio::test]
async fn past_outage_timeout_a_publisher_is_closed_and_told_what_may_be_lost() {
    let (fixture, relay) = Fixture::with_relay("outage_timeout = '2s'").await;
    let mut client = fixture.client().await;
    relay.go_down();
    client.publish(&fixture.queue.name, "stranded").await;
    let _: connection::Blocked = client.expect().await;
    let close = client.until_closed().await.unwrap();
    assert_eq!(close.reply_code, 320);
    assert!(close.reply_text.as_str().contains("1 published messages may be lost"), "{close:?}");
}

#[tokio::test]
async fn an_ack_from_before_the_restart_settles_nothing() {
    let (fixture, relay) = Fixture::with_relay("").await;
    fixture.queue.put(["once"]).await;
    let mut client = fixture.consumer(1).await;
    let stale = client.delivery().await;
    cut(&fixture, &relay).await;
    let again = client.delivery().await;
    assert_eq!((again.tag, again.redelivered, &again.consumer), (2, true, &stale.consumer));
    client.settle(&stale, Settlement::Ack).await;
    client.close().await;
    fixture.queue.assert_holds(["once"]).await;
}

#[tokio::test]
async fn a_consumer_waits_for_a_temporary_queue_that_another_client_declared() {
    let (fixture, relay) = Fixture::with_relay("").await;
    let mut queue = fixture.queue.suffixed("-temporary");
    queue.declaration.auto_delete = true;
    let (mut owner, mut client) = (fixture.login.client().await, fixture.login.client().await);
    owner.declare(queue.declaration.clone()).await;
    owner.close().await;
    client.consume(&queue.name).await;
    relay.go_down();
    queue.wait_for_consumers(0).await;
    queue.delete().await;
    relay.heal();
    let broker = Broker::shared().await;
    wait_until("a 404", async || broker.log().contains(&format!("no queue '{}'", queue.name))).await;
    queue.create(Kind::Classic, []).await.put(["at last"]).await;
    assert_eq!(client.delivery().await.body(), "at last");
}

#[tokio::test]
async fn a_server_named_queue_keeps_its_name_and_its_binding() {
    let (fixture, relay) = Fixture::with_relay("").await;
    let (mut client, exchange) = (fixture.client().await, unique("news"));
    let declare = exchange::Declare {
        exchange: exchange.as_str().into(),
        kind: "fanout".into(),
        auto_delete: true,
        ..Default::default()
    };
    let exchange::DeclareOk {} = client.call(declare).await;
    let name = client.declare(Declare { exclusive: true, ..Default::default() }).await;
    assert!(name.starts_with("riprap.gen-"), "{name}");
    let queue::BindOk {} = client.call(queue::Bind { exchange: exchange.as_str().into(), ..Default::default() }).await;
    client.consume_with(&name, basic::Consume { no_ack: true, ..Default::default() }).await;
    cut(&fixture, &relay).await;

    let mut other = fixture.queue.login.client().await;
    other.publish("", "nowhere").await;
    other.publish(&name, "by name").await;
    other.publish_to(&exchange, "", "by binding").await;
    assert_eq!([client.delivery().await.body(), client.delivery().await.body()], ["by name", "by binding"]);
}

#[tokio::test]
async fn confirms_and_transactions_can_be_selected_after_plain_publishes() {
    let fixture = Fixture::new("").await;
    let mut client = fixture.client().await;
    client.publish(&fixture.queue.name, "plain").await;
    client.select_confirms().await;
    client.publish(&fixture.queue.name, "confirmed").await;
    client.confirmed([1]).await;

    client.open_channel(2).await;
    client.publish(&fixture.queue.name, "plain too").await;
    let tx::SelectOk {} = client.call(tx::Select {}).await;
    client.publish(&fixture.queue.name, "rolled back").await;
    let tx::RollbackOk {} = client.call(tx::Rollback {}).await;
    client.publish(&fixture.queue.name, "committed").await;
    let tx::CommitOk {} = client.call(tx::Commit {}).await;
    fixture.queue.assert_holds(["plain", "confirmed", "plain too", "committed"]).await;
}

#[tokio::test]
async fn an_open_transaction_closes_its_channel_and_no_other() {
    let (fixture, relay) = Fixture::with_relay("").await;
    let mut client = fixture.client().await;
    client.open_channel(2).await;
    let tx::SelectOk {} = client.call(tx::Select {}).await;
    client.publish(&fixture.queue.name, "uncommitted").await;
    client.sync().await;
    relay.cut();
    assert_eq!(client.channel_error().await.reply_code, 406);
    client.channel = 1;
    client.sync().await;
    assert_eq!(fixture.queue.ready().await, 0);
}

#[tokio::test]
async fn a_client_moves_to_the_next_server() {
    let queue = Queue::new(Kind::Classic).await;
    let (first, second) = (Relay::to(queue.broker()).await, Relay::to(queue.broker()).await);
    let fixture = Fixture::around(queue, &format!("servers = ['{}', '{}']", first.address, second.address)).await;
    let mut client = fixture.consumer(1).await;
    first.go_down();
    fixture.riprap.wait_for_event("failover").await;
    fixture.queue.put(["moved"]).await;
    assert_eq!(client.delivery().await.body(), "moved");
}

#[tokio::test]
async fn a_close_by_an_operator_passes_through() {
    let broker = Broker::shared().await;
    let login = Login { virtual_host: DISPOSABLE_HOST.into(), ..broker.login() };
    let fixture = Fixture::around(Queue::named(login, "orders"), "").await;
    let mut client = fixture.client().await;
    broker.control(&["close_all_connections", "--vhost", DISPOSABLE_HOST, "go away"]).await;
    let close = client.until_closed().await.unwrap();
    assert!(close.reply_code == 320 && close.reply_text.as_str().contains("go away"), "{close:?}");
}
