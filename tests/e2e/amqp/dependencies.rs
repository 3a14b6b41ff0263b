//! Breakers, and the consumers of queues with `depends_on`.

use std::time::Duration;

use super::cases;
use super::fixture::{Fixture, assert_parked_as, attempts, bodies};
use crate::harness::amqp::{AMQPValue, Broker, Client, Kind, Queue, Settlement, basic, table, unique};
use crate::harness::{Database, Login, Port, Relay, Service};

pub const MAX_HOLD: Duration = Duration::from_secs(2);
/// For a dependency whose breaker follows its probes at once.
pub const FAST_PROBES: &str = "interval = '20ms'\nwindow = 4\ntimeout = '1m'";
const UP: &str = "riprap_dependency_up";

#[derive(Clone, Copy)]
pub enum Storage {
    Classic,
    Quorum,
    /// It drops a message that is requeued three times.
    LimitedQuorum,
}

impl Storage {
    pub async fn queue(self) -> Queue {
        match self {
            Self::Classic => Queue::new(Kind::Classic).await,
            Self::Quorum => Queue::new(Kind::Quorum).await,
            Self::LimitedQuorum => Queue::with(Kind::Quorum, [("x-delivery-limit", AMQPValue::LongInt(2))]).await,
        }
    }
}

enum Dependency {
    Http(Service),
    Postgres { relay: Relay, login: Box<Login>, _port: Port },
}

impl Dependency {
    async fn http() -> Self {
        Self::Http(Service::new().await)
    }

    async fn postgres() -> Self {
        let (db, port) = (Database::shared().await, Port::reserve());
        Self::Postgres { relay: Relay::to(&db).await, login: db.at(port.address()).into(), _port: port }
    }

    fn name(&self) -> &str {
        if let Self::Http(_) = self { "billing" } else { "postgres" }
    }

    fn settings(&self) -> String {
        match self {
            Self::Http(service) => {
                format!("[dependencies.billing]\nprobe = '{}'\n{FAST_PROBES}", service.url("/health"))
            }
            Self::Postgres { relay, login, .. } => format!(
                "[postgres]\nlisten = '{}'\nservers = ['{}']\noutage_timeout = '100ms'",
                login.address, relay.address
            ),
        }
    }
}

struct Setup {
    amqp: Fixture,
    dependency: Dependency,
}

impl Setup {
    /// `rule` adds to the queue's rule.
    async fn new(dependency: Dependency, queue: Queue, rule: &str) -> Self {
        let rule = format!("[[amqp.queues]]\nmatch = '{}'\ndepends_on = ['{}']\n{rule}", queue.name, dependency.name());
        let amqp =
            Fixture::around(queue, &format!("max_hold = '{MAX_HOLD:?}'\n{rule}\n{}", dependency.settings())).await;
        if let Dependency::Postgres { login, .. } = &dependency {
            login.wire().await.assert_usable().await;
        }
        Self { amqp, dependency }
    }

    async fn http(queue: Queue) -> Self {
        Self::new(Dependency::http().await, queue, "").await
    }

    async fn open(&self) {
        match &self.dependency {
            Dependency::Http(service) => service.go_down(503),
            Dependency::Postgres { relay, .. } => relay.go_down(),
        }
        self.amqp.riprap.wait_for_event("connection_failed").await;
    }

    async fn close(&self) {
        match &self.dependency {
            Dependency::Http(service) => service.heal(),
            Dependency::Postgres { relay, .. } => relay.heal(),
        }
        self.amqp.riprap.wait_for_event("connection_restored").await;
    }
}

async fn watching(service: &Service, settings: &str) -> Fixture {
    Fixture::new(&format!("[dependencies.billing]\nprobe = '{}'\n{settings}", service.url("/health"))).await
}

cases!(probes_alone_open_a_breaker_and_close_it: transient = 503, other_5xx = 500);
async fn probes_alone_open_a_breaker_and_close_it(status: u16) {
    let service = Service::new().await;
    let Fixture { riprap, .. } = watching(&service, &format!("{FAST_PROBES}\nsuccesses_to_close = 5")).await;
    riprap.wait_for_metric(UP, &[("dependency", "billing")], 1.0).await;
    service.go_down(status);
    let event = riprap.wait_for_event("connection_failed").await;
    assert!(event["subject"] == "billing" && event["detail"].as_str().unwrap().contains(&status.to_string()));
    riprap.wait_for_metric(UP, &[], 0.0).await;

    let failed = service.probes().len();
    service.heal();
    assert_eq!(riprap.wait_for_event("connection_restored").await["subject"], "billing");
    assert!(service.probes().len() >= failed + 5);
    riprap.wait_for_metric(UP, &[], 1.0).await;
    assert_eq!(["connection_failed", "connection_restored"].map(|kind| riprap.events(kind).len()), [1, 1]);
}

#[tokio::test]
async fn a_refused_probe_is_reported_once_and_decides_nothing() {
    let service = Service::new().await;
    service.go_down(404);
    let Fixture { riprap, .. } = watching(&service, FAST_PROBES).await;
    service.wait_for_probes(10).await;
    assert_eq!(["error", "connection_failed"].map(|kind| riprap.events(kind).len()), [1, 0]);
}

cases!(an_outage_longer_than_every_limit_parks_and_drops_nothing:
    http_classic = (Dependency::http().await, Storage::Classic),
    http_quorum = (Dependency::http().await, Storage::LimitedQuorum),
    postgres_quorum = (Dependency::postgres().await, Storage::LimitedQuorum));
async fn an_outage_longer_than_every_limit_parks_and_drops_nothing((dependency, storage): (Dependency, Storage)) {
    let setup = Setup::new(dependency, storage.queue().await, "patient.retries = 0").await;
    let mut client = setup.amqp.consumer(2).await;
    setup.amqp.queue.put(["1", "2", "3"]).await;
    let held = [client.delivery().await, client.delivery().await];
    setup.open().await;
    client.settle(&held[0], Settlement::Requeue).await;
    client.settle(&held[1], Settlement::Reject).await;
    end_outage_after_max_hold(&setup, &mut client, 3).await;

    let deliveries = client.take_many(3, Settlement::Ack).await;
    let mut bodies = bodies(&deliveries);
    bodies.sort_unstable();
    assert_eq!(bodies, ["1", "2", "3"]);
    setup.amqp.assert_none_parked(client).await;
}

cases!(an_ordered_queue_keeps_its_order_through_a_long_outage:
    classic = Storage::Classic, quorum = Storage::Quorum, limited_quorum = Storage::LimitedQuorum);
async fn an_ordered_queue_keeps_its_order_through_a_long_outage(storage: Storage) {
    let setup = Setup::new(Dependency::http().await, storage.queue().await, "ordered = true").await;
    let mut client = setup.amqp.consumer(10).await;
    setup.amqp.queue.put(["1", "2", "3"]).await;
    let held = client.delivery().await;
    setup.open().await;
    client.settle(&held, Settlement::Requeue).await;
    end_outage_after_max_hold(&setup, &mut client, 3).await;
    assert_eq!(bodies(&client.take_many(3, Settlement::Ack).await), ["1", "2", "3"]);
    setup.amqp.assert_none_parked(client).await;
}

/// Ends the outage once all `count` messages have gone back to the queue, and stayed there for another `max_hold`.
async fn end_outage_after_max_hold(setup: &Setup, client: &mut Client, count: u32) {
    // The broker's count of consumers would include the task that keeps a paused consumer's quorum queue alive.
    setup.amqp.wait_for_pause().await;
    setup.amqp.queue.wait_for(count).await;
    setup.amqp.riprap.wait_out(MAX_HOLD).await;
    setup.amqp.assert_no_delivery(client).await;
    assert_eq!(setup.amqp.queue.ready().await, count);
    setup.close().await;
}

cases!(a_consumer_that_starts_in_an_outage_gets_nothing_until_it_ends:
    http = Dependency::http().await, postgres = Dependency::postgres().await);
async fn a_consumer_that_starts_in_an_outage_gets_nothing_until_it_ends(dependency: Dependency) {
    let setup = Setup::new(dependency, Queue::new(Kind::Classic).await, "").await;
    setup.amqp.queue.put(["1", "2", "3"]).await;
    setup.open().await;
    let mut client = setup.amqp.consumer(1).await;
    setup.amqp.assert_no_delivery(&mut client).await;
    setup.close().await;
    let deliveries = client.take_many(3, Settlement::Ack).await;
    assert_eq!((bodies(&deliveries), attempts(&deliveries)), (vec!["1", "2", "3"], vec![1, 1, 1]));
    setup.amqp.assert_none_parked(client).await;
}

#[tokio::test]
async fn a_paused_consumer_can_still_ack_and_cancel() {
    let setup = Setup::http(Queue::new(Kind::Quorum).await).await;
    let mut client = setup.amqp.consumer(1).await;
    setup.amqp.queue.put(["held", "next"]).await;
    let held = client.delivery().await;
    setup.open().await;
    setup.amqp.wait_for_pause().await;
    client.settle(&held, Settlement::Ack).await;
    client.cancel(&held.consumer).await;
    setup.close().await;
    setup.amqp.assert_no_delivery(&mut client).await;
    client.close().await;
    setup.amqp.queue.assert_holds(["next"]).await;
}

#[tokio::test]
async fn a_bug_is_still_parked_after_an_outage() {
    let setup = Setup::http(Queue::new(Kind::Classic).await).await;
    let mut client = setup.amqp.consumer(1).await;
    setup.open().await;
    setup.close().await;
    setup.amqp.queue.put(["invalid"]).await;
    client.take(Settlement::Reject).await;
    assert_parked_as(&setup.amqp.only_parked(client).await, "rejected", 1);
}

#[tokio::test]
async fn a_failure_that_opens_no_breaker_is_still_trouble() {
    let service = Service::new().await;
    let rule = "[[amqp.queues]]\nmatch = '*'\ndepends_on = ['billing']";
    let fixture = watching(&service, &format!("interval = '20ms'\nwindow = 9999\nmin_results = 9999\n{rule}")).await;
    let mut client = fixture.consumer(1).await;
    fixture.queue.put(["unlucky"]).await;
    let held = client.delivery().await;
    service.go_down(503);
    service.wait_for_probes(service.probes().len() + 2).await;
    service.heal();
    service.wait_for_probes(service.probes().len() + 2).await;
    client.settle(&held, Settlement::Reject).await;
    assert_eq!(client.take(Settlement::Ack).await.attempt(), 2);
    fixture.riprap.wait_for_metric("riprap_amqp_retries_total", &[("tier", "patient")], 1.0).await;
}

#[derive(Clone, Copy, PartialEq)]
enum Unpaused {
    NoAck,
    ExclusiveConsumer,
    ExclusiveQueue,
    AutoDelete,
    Expiring,
    NoDependency,
}

cases!(some_are_never_paused:
    no_ack = Unpaused::NoAck,
    exclusive_consumer = Unpaused::ExclusiveConsumer,
    exclusive_queue = Unpaused::ExclusiveQueue,
    auto_delete = Unpaused::AutoDelete,
    expiring = Unpaused::Expiring,
    no_dependency = Unpaused::NoDependency);
async fn some_are_never_paused(case: Unpaused) {
    let login = Broker::shared().await.login();
    let setup = Setup::http(Queue::named(login, &unique("brief"))).await;
    let mut declaration = setup.amqp.queue.declaration.clone();
    (declaration.exclusive, declaration.auto_delete) = (case == Unpaused::ExclusiveQueue, case == Unpaused::AutoDelete);
    match case {
        Unpaused::Expiring => declaration.arguments = table([("x-expires", AMQPValue::LongInt(600_000))]),
        Unpaused::NoDependency => declaration.queue = format!("{}-other", declaration.queue).into(),
        _ => {}
    }
    let mut client = setup.amqp.login.client().await;
    let queue = client.declare(declaration).await;
    let (no_ack, exclusive) = (case == Unpaused::NoAck, case == Unpaused::ExclusiveConsumer);
    client.consume_with(&queue, basic::Consume { no_ack, exclusive, ..Default::default() }).await;
    setup.open().await;
    setup.amqp.riprap.wait_until_idle().await;
    client.sync().await;
    client.publish(&queue, "urgent").await;
    assert_eq!(client.delivery().await.body(), "urgent");
}

#[tokio::test]
async fn consumers_resume_after_an_outage_that_began_before_any_login() {
    let (db, port) = (Database::shared().await, Port::reserve());
    let (relay, login) = (Relay::to(&db).await, db.at(port.address()));
    relay.go_down();
    let dependency = Dependency::Postgres { relay, login: login.clone().into(), _port: port };
    let rule = "[[amqp.queues]]\nmatch = '*'\ndepends_on = ['postgres']";
    let setup = Setup { amqp: Fixture::new(&format!("{rule}\n{}", dependency.settings())).await, dependency };
    let mut client = setup.amqp.consumer(1).await;
    login.refusal().await.assert_fatal("57P03");
    setup.amqp.wait_for_pause().await;
    setup.amqp.queue.put(["1"]).await;
    setup.close().await;
    client.take(Settlement::Ack).await;
}

cases!(nothing_is_parked_for_an_outage_that_no_probe_has_seen_yet: reject = Settlement::Reject, requeue = Settlement::Requeue);
async fn nothing_is_parked_for_an_outage_that_no_probe_has_seen_yet(settlement: Settlement) {
    let service = Service::new().await;
    let rule = "[[amqp.queues]]\nmatch = '*'\ndepends_on = ['billing']\nquick.retries = 0";
    let fixture = watching(&service, &format!("interval = '1h'\ntimeout = '1m'\n{rule}")).await;
    service.wait_for_probes(1).await;
    service.go_down(503);
    let mut client = fixture.consumer(1).await;
    fixture.queue.put(["unlucky"]).await;
    client.take(settlement).await;
    assert_eq!(client.take(Settlement::Ack).await.attempt(), 2);
    fixture.assert_none_parked(client).await;
}
