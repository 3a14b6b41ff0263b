//! The broker's faults that other tests rely on really happen.

use super::{Broker, Kind, Queue};

#[tokio::test]
async fn a_stop_is_announced_a_crash_is_not_and_messages_outlast_both() {
    let mut broker = Broker::with("").await;
    let queue = Queue::named(broker.login(), "orders").create(Kind::Quorum, []).await;
    queue.put(["kept"]).await;

    let mut client = broker.login().client().await;
    let (close, ()) = tokio::join!(client.until_closed(), broker.stop());
    assert_eq!(close.unwrap().reply_code, 320);
    broker.start().await;

    let mut client = broker.login().client().await;
    broker.crash().await;
    assert_eq!(client.until_closed().await, None);
    broker.start().await;
    queue.assert_holds(["kept"]).await;
}
