//! A content header whose table can be read can be parked and replayed, and keeps its other entries.

use std::time::SystemTime;

use riprap::amqp::parking::{ParkReason, format};
use riprap::amqp::retry::Cause;
use riprap::amqp::wire::{Header, Table};
use riprap::amqp::{Message, Origin};

const ORIGIN: Origin<'_> = Origin { exchange: b"", routing_key: b"q" };

fn own_entries(table: Table<'_>) -> Vec<(&[u8], &[u8])> {
    let is_own = |key: &[u8]| !key.starts_with(b"x-riprap-") && key != b"CC" && key != b"BCC";
    table.entries().flatten().filter(|(key, _)| is_own(key)).map(|(key, value)| (key, value.bytes)).collect()
}

pub fn check(input: &[u8]) {
    format::first_origin(ORIGIN, input);
    let Ok(header) = Header::parse(input) else {
        return;
    };
    let _ = header.headers().check_depth();
    let message = Message::new(ORIGIN, input, 0, None);
    format::was_dead_lettered(&message, b"q");
    let reason = ParkReason {
        cause: Cause::Quick,
        deliveries: 4,
        is_past_hold: false,
        symptom: None,
        consumer: "c".into(),
        failing_for: Default::default(),
    };
    let Ok(parked) = format::parked(&message, b"q", &reason, SystemTime::UNIX_EPOCH) else {
        return assert!(header.headers().entries().any(|entry| entry.is_err()), "a sound message cannot be parked");
    };
    let replayed = format::replayed(&Message::new(ORIGIN, &parked, 0, None), b"q").unwrap();
    assert_eq!(own_entries(Header::parse(&replayed).unwrap().headers()), own_entries(header.headers()));
}
