//! `riprap dlq export` and `import`.

use std::fs;

use serde_json::json;

use super::{assert_in_order, incident};
use crate::amqp::command::{Dlq, park};
use crate::amqp::fixture::Fixture;
use crate::amqp::on_both_kinds;
use crate::harness::amqp::{AMQPValue, Kind, Message, Policy, Property, Queue, Settlement, text};

fn lines(numbers: impl Iterator<Item = u32>) -> String {
    numbers.map(|number| format!("{{\"version\":1,\"body\":\"{number}\"}}\n")).collect()
}

fn with_every_type() -> Message {
    let values: [&[u8]; 17] = [
        b"t\x01",
        b"b\x80",
        b"B\xff",
        b"s\x80\0",
        b"u\xff\xff",
        b"I\x80\0\0\0",
        b"i\xff\xff\xff\xff",
        b"l\x7f\xff\xff\xff\xff\xff\xff\xff",
        b"f\x3d\xcc\xcc\xcd",
        b"d\x80\0\0\0\0\0\0\0",
        b"D\x02\0\0\x01\x3a",
        b"S\0\0\0\x02\xff\n",
        b"x\0\0\0\x01a",
        b"T\0\0\0\0\x65\x53\xf1\0",
        b"V",
        b"A\0\0\0\x03t\0V",
        b"F\0\0\0\x06\x01zV\x01aV",
    ];
    let message = Message::persistent(Vec::from_iter(0..=255))
        .with(Property::ContentType, "application/octet-stream")
        .with(Property::CorrelationId, [0xff, 0])
        .with(Property::Priority, [3])
        .with(Property::Timestamp, 7_u64.to_be_bytes());
    values.iter().zip(b'a'..).fold(message, |message, (value, name)| message.with_encoded_header(&[name], value))
}

on_both_kinds!(the_round_trip_is_exact);
async fn the_round_trip_is_exact(kind: Kind) {
    let messages = [with_every_type(), Message::persistent("caf\u{e9}\u{2028}\r\n"), Message::persistent("")];
    let (from, to) = (incident(kind, 0..0).await, Queue::new(Kind::Classic).await);
    from.parked().put(messages.clone()).await;
    let exported = Dlq::new("export", &from).output().await;
    assert_eq!(Dlq::new("export", &from).output().await, exported);
    assert_eq!(Dlq::new("import", &to).with_input(&*exported).json().await, json!({"imported": 3}));
    assert_eq!(to.parked().take().await, messages);

    Dlq::new("import", &from).with_input(&*exported).output().await;
    assert_eq!(Dlq::new("export", &from).output().await, exported.repeat(2));
}

#[tokio::test]
async fn a_message_that_is_mended_by_hand_reaches_its_consumer() {
    let fixture = Fixture::new("").await;
    park(&fixture, [Message::persistent("ordr").with_header("tenant", text("acme"))]).await;
    let mended = Dlq::new("export", &fixture.queue).output().await.replace("ordr", "an order");
    Dlq::new("purge", &fixture.queue).with(["--yes"]).output().await;
    Dlq::new("import", &fixture.queue).with_input(mended).output().await;
    Dlq::new("replay", &fixture.queue).with(["--reason", "rejected"]).output().await;
    let delivery = fixture.consumer(1).await.take(Settlement::Ack).await;
    assert_eq!((delivery.body(), delivery.message.text("tenant").as_deref()), ("an order", Some("acme")));
}

#[tokio::test]
async fn a_file_is_read_as_editors_and_shells_save_it() {
    let queue = Queue::new(Kind::Quorum).await;
    let windows = format!("\u{feff}{}\n \n\u{feff}{}", lines(0..2), lines(2..3).trim_end()).replace('\n', "\r\n");
    let utf_16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    for file in [windows.into_bytes(), utf_16] {
        assert_eq!(Dlq::new("import", &queue).with_input(file).json().await, json!({"imported": 3}));
        assert_in_order(&queue.parked(), 0..3).await;
    }
}

#[tokio::test]
async fn an_imported_message_does_not_expire() {
    let queue = Queue::new(Kind::Classic).await;
    let line = json!({"version": 1, "body": "urgent", "properties": {"expiration": "0"}});
    assert_eq!(Dlq::new("import", &queue).with_input(line.to_string()).json().await, json!({"imported": 1}));
    let [parked] = queue.parked().take().await;
    assert_eq!(parked.text("x-riprap-expiration").unwrap(), "0");
}

#[tokio::test]
async fn bad_lines_are_named_and_nothing_is_imported() {
    let queue = incident(Kind::Classic, 0..0).await;
    let header = json!({"name": "large", "type": "string", "value": "x".repeat(200_000)});
    let too_large = json!({"version": 1, "body": "", "headers": [header]});
    let input = format!("{}\n{{\"version\":1,\n{}{too_large}\n", lines(0..300), lines(0..1));
    let outcome = Dlq::new("import", &queue).with_input(input).run().await;
    let is_named = ["line 302:", "line 304:", "nothing was imported"].map(|part| outcome.errors.contains(part));
    assert!(outcome.code == 1 && is_named == [true; 3], "{outcome:?}");
    assert_eq!(queue.parked().ready().await, 0);
}

#[tokio::test]
async fn an_import_that_the_queue_refuses_names_the_lines_that_are_left() {
    let queue = Queue::under(Policy::MaxLength, Kind::Classic).await;
    let outcome = Dlq::new("import", &queue).with_input(lines(0..130)).run().await;
    let is_named = ["confirm line 6, 7,", "from line 129 on"].map(|part| outcome.errors.contains(part));
    assert!(outcome.code == 1 && outcome.output.contains("Imported 5") && is_named == [true; 2], "{outcome:?}");
    assert_in_order(&queue.parked(), 0..5).await;
}

on_both_kinds!(what_an_import_pushes_out_of_a_full_queue_is_saved);
async fn what_an_import_pushes_out_of_a_full_queue_is_saved(kind: Kind) {
    let queue = Queue::under(Policy::DropHead, kind).await;
    queue.parked().create(kind, []).await.put((0..4).map(|number| number.to_string())).await;
    let outcome = Dlq::new("import", &queue).with_input(lines(4..20)).run().await;
    let saved = take_saved(&outcome.errors);
    assert!(outcome.code == 1 && outcome.errors.contains("from line 3 on"), "{outcome:?}");
    assert!(saved.lines().count() == 1 && saved.contains(r#""body":"0""#), "{saved}");
    assert_in_order(&queue.parked(), 1..6).await;
}

#[tokio::test]
async fn all_that_one_large_import_pushes_out_is_saved() {
    let queue = Queue::new(Kind::Classic).await;
    let parked = queue.parked().create(Kind::Classic, [("x-max-length-bytes", AMQPValue::LongInt(400))]).await;
    parked.put((0..100).map(|number| format!("{number:04}"))).await;
    let line = json!({"version": 1, "body": "x".repeat(320)}).to_string();
    let outcome = Dlq::new("import", &queue).with_input(line).run().await;
    assert_eq!((take_saved(&outcome.errors).lines().count(), parked.ready().await), (80, 21));
}

/// Reads and deletes the file that a failed import names.
fn take_saved(errors: &str) -> String {
    let path =
        errors.split([' ', ';', '\n']).find(|word| word.ends_with(".jsonl")).unwrap_or_else(|| panic!("{errors}"));
    let saved = fs::read_to_string(path).unwrap();
    fs::remove_file(path).unwrap();
    saved
}
