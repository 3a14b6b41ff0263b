//! Cleaning up after an incident: `riprap dlq`, depth and age, and `replay_when_healthy`.

mod automatic;
mod basics;
mod depth;
mod export;
mod filters;
mod interrupts;

use std::ops::Range;

use crate::harness::amqp::{AMQPValue, Kind, Message, Policy, Property, Queue, text};

/// 2023-11-14T22:13:20Z.
const START: u64 = 1_700_000_000;

/// A copy as riprap parks it, `number` seconds after [`START`]. Every third is patient.
fn copy(number: u32) -> Message {
    let (reason, cause) = if number.is_multiple_of(3) { ("patient", "SQLSTATE 57P03") } else { ("quick", "a bug") };
    Message::persistent(number.to_string())
        .with(Property::MessageId, format!("m-{number}"))
        .with_header("shard", AMQPValue::LongInt((number % 5) as i32))
        .with_header("x-riprap-cause", text(cause))
        .with_header("x-riprap-failed-at", AMQPValue::Timestamp(START + u64::from(number)))
        .with_header("x-riprap-reason", text(reason))
        .with_header("x-riprap-routing-key", text(if number.is_multiple_of(2) { "even" } else { "odd" }))
}

/// A queue with these copies parked. If either is a quorum queue, one requeue would drop a message.
async fn incident(kind: Kind, numbers: Range<u32>) -> Queue {
    let queue = Queue::under(Policy::DeliveryLimit0, kind).await;
    queue.parked().create(kind, []).await.put(numbers.map(copy)).await;
    queue
}

/// Empties the queue, which must hold these copies in this order.
async fn assert_in_order(queue: &Queue, numbers: impl IntoIterator<Item = u32>) {
    let found = Vec::from_iter(queue.drain().await.iter().map(|message| message.body().parse::<u32>().unwrap()));
    assert_eq!(found, Vec::from_iter(numbers), "in {}", queue.name);
}
