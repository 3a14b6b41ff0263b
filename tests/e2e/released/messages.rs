//! Messages that the release parked, and the headers that it gave to messages and posts.

use serde_json::Value;

use super::deployment::Deployment;
use super::{assert_has_fields, differences, output_of, recorded};
use crate::amqp::stored_in_format_1;
use crate::harness::amqp::{AMQPValue, Kind, Message, Property, Settlement, User, text};

async fn peek(deployment: &Deployment) -> Value {
    output_of(deployment.command("dlq peek QUEUE --url BROKER --json")).await.parse().unwrap()
}

#[tokio::test]
async fn a_message_that_it_parked_opens_whole() {
    let (deployment, stored) = (Deployment::new().await, stored_in_format_1());
    deployment.queue.parked().create(Kind::Classic, []).await.put([stored.clone()]).await;
    let shown = peek(&deployment).await;
    assert_eq!(differences(&recorded("peek.json").parse().unwrap(), &shown, Value::eq), [""; 0]);

    output_of(deployment.command("dlq replay QUEUE --url BROKER")).await;
    let mut consumer = deployment.amqp().client().await;
    consumer.consume(&deployment.queue.name).await;
    let delivery = consumer.take(Settlement::Ack).await;
    assert_eq!((&*delivery.exchange, &*delivery.routing_key), ("amq.topic", "order.created"));
    assert_eq!(delivery.message.without_riprap_headers(), stored.without_riprap_headers());
    for moved in ["x-riprap-expiration", "x-riprap-user-id", "x-riprap-cc"] {
        assert_eq!(delivery.message.header(moved), Some(stored.header(moved).unwrap()), "{moved}");
    }
}

#[tokio::test]
async fn retries_and_parked_copies_have_its_headers() {
    let deployment = Deployment::new().await;
    let message = Message::persistent(*b"\xFF")
        .with(Property::Expiration, "600000")
        .with(Property::UserId, User::App.name())
        .with_header("CC", AMQPValue::FieldArray(vec![text("audit")].into()));
    deployment.queue.put([message]).await;
    let mut consumer = deployment.amqp().client().await;
    consumer.consume(&deployment.queue.name).await;
    let retry = consumer.take_many(2, Settlement::Requeue).await.pop().unwrap();
    assert_eq!(retry.message.number("x-riprap-attempt"), Some(2));
    deployment.queue.parked().wait_for(1).await;
    assert_has_fields("peek-binary.json", &peek(&deployment).await);
}

#[tokio::test]
async fn posts_have_its_headers() {
    let mut deployment = Deployment::new().await;
    let message = Message::persistent("invoice")
        .with(Property::ContentType, "text/plain")
        .with(Property::ContentEncoding, "gzip")
        .with(Property::MessageId, "100%");
    deployment.forwarded.put([message]).await;
    let post = deployment.service.take(200).await;
    let names = ["Content-Type", "Content-Encoding", "X-Riprap-Message-Id", "X-Riprap-Attempt"];
    assert_eq!(names.map(|name| post.header(name)), ["text/plain", "gzip", "100%25", "1"].map(Some));
    assert_eq!(post.body(), "invoice");
}
