//! Each side has its own heartbeats, and any frame is a sign of life.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::stage::Stage;
use crate::harness::Relay;
use crate::harness::amqp::{Broker, Kind, Login, Queue};

const BEAT: Duration = Duration::from_millis(250);
/// Six heartbeat periods: twice what the broker waits for a silent peer.
const BEATS: u32 = 24;

#[tokio::test]
async fn one_way_traffic_keeps_both_connections_up() {
    // Whichever side's period riprap takes toward the broker, it is then one second.
    let broker = Broker::with("heartbeat = 1").await;
    let queue = Queue::named(broker.login(), "orders").create(Kind::Classic, []).await;
    let relay = Relay::to(&broker).await;
    let mut stage = Stage::through(relay.address, queue, "").await;
    stage.login.heartbeat = 1;
    let (mut publisher, mut consumer) = (stage.client().await, stage.consumer(0).await);
    let dialled = relay.arrivals().len();

    for _ in 0..BEATS {
        // The publisher sends no heartbeats, and the consumer nothing else.
        publisher.publish("orders", "steady").await;
        consumer.send_heartbeat().await;
        assert!(!consumer.delivery().await.redelivered);
        sleep(BEAT).await;
    }
    publisher.sync().await;
    consumer.sync().await;
    assert!(publisher.heartbeats_received >= 3);
    assert_eq!(relay.arrivals().len(), dialled, "a broker connection was replaced");
}

#[tokio::test]
async fn a_silent_client_is_dropped_and_its_messages_return() {
    let stage = Stage::new("").await;
    stage.queue.put(["held"]).await;
    let mut client = Login { heartbeat: 1, ..stage.login.clone() }.client().await;
    let last_word = Instant::now();
    client.consume(&stage.queue.name).await;
    client.delivery().await;
    client.until_closed().await;
    assert!(last_word.elapsed() >= Duration::from_secs(2));
    stage.queue.assert_holds(["held"]).await;
}
