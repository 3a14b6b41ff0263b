//! A broker that is short of memory blocks its publishers, and parking is one of them.

use super::fixture::Fixture;
use crate::harness::amqp::{Broker, Kind, Queue, Settlement, basic, connection};
use crate::harness::{eventually, wait_until};

#[tokio::test]
async fn a_memory_alarm_blocks_publishers_and_holds_up_no_consumer() {
    let broker = Broker::new().await;
    let queue = Queue::named(broker.login(), "orders").create(Kind::Classic, []).await;
    queue.put(["poison", "good", "next"]).await;
    let left_behind = queue.suffixed("-left").create(Kind::Classic, []).await;
    let fixture = Fixture::around(queue, "max_clients = 3").await;
    let (mut publisher, mut consumer) = (fixture.client().await, fixture.client().await);
    // An exclusive consumer's window is never widened, so only an ack makes room for the third.
    consumer.prefetch(2, false).await;
    consumer.consume_with("orders", basic::Consume { exclusive: true, ..Default::default() }).await;

    broker.control(&["set_vm_memory_high_watermark", "absolute", "1"]).await;
    publisher.publish("nowhere", "blocked").await;
    assert_eq!(publisher.expect::<connection::Blocked>().await.reason.as_str(), "low on memory");
    assert_eq!(fixture.riprap.status().await["headline"], "The broker has a memory alarm, and blocks publishers");
    consumer.take(Settlement::Reject).await;
    consumer.take(Settlement::Ack).await;
    assert_eq!(consumer.take(Settlement::Ack).await.body(), "next");

    // More publishers than `max_clients` come and go, or come and stay.
    let mut staying = Vec::new();
    for stays in [false, true].repeat(3) {
        let mut visitor = eventually("a place", async || fixture.login.attempt().await.ok()).await;
        visitor.open_channel(1).await;
        visitor.publish(&left_behind.name, "kept").await;
        visitor.expect::<connection::Blocked>().await;
        staying.extend(stays.then_some(visitor));
    }
    fixture.login.client().await.consume(&left_behind.name).await;

    broker.control(&["set_vm_memory_high_watermark", "0.6"]).await;
    let connection::Unblocked {} = publisher.expect().await;
    publisher.sync().await;
    left_behind.assert_holds(["kept"; 6]).await;
    assert_eq!(fixture.only_parked(consumer).await.body(), "poison");
    wait_until("the end of the trouble", async || !fixture.riprap.status().await.to_string().contains("broker_alarm"))
        .await;
}
