//! Finds out whether an exchange or a queue that another client declared is durable, which AMQP has no method for.
//!
//! The request is a durable declare with an invalid argument, so it creates nothing. If the object exists, the broker's
//! refusal names the first property that differs.

use super::Object;
use crate::amqp::broker::invalid_queue_arguments;
use crate::amqp::resume::refusal::Refusal;
use crate::amqp::resume::steps::Steps;
use crate::amqp::wire::{Method, TableBuf, Value, flag};

/// Only these are sent, since a type that the broker does not know would close the connection.
const EXCHANGE_TYPES: [&str; 4] = ["topic", "direct", "fanout", "headers"];

/// Adds the first request about `object`.
pub fn ask(object: &Object, steps: &mut Steps) {
    match object {
        Object::Exchange(exchange) => ask_exchange(exchange, EXCHANGE_TYPES[0], steps),
        Object::Queue(queue) => {
            let (flags, arguments) = (flag::declare::DURABLE, invalid_queue_arguments());
            steps.push(Method::Declare { ticket: 0, queue, flags, arguments: arguments.as_table() });
        }
    }
}

/// The broker compares an exchange's type first. So if the `request` guessed that wrong, this adds another.
pub fn correct(request: Method<'_>, refusal: &Refusal, steps: &mut Steps) {
    // After a long name, the broker cuts its text short before the type, and ends it with dots.
    let may_be_current =
        |kind: &&str| refusal.why.ends_with("...") || refusal.why.ends_with(&format!(" but current is '{kind}'"));
    if let Method::ExchangeDeclare { exchange, kind: guess, .. } = request
        && differs(refusal, "type")
        && let Some(kind) =
            EXCHANGE_TYPES.into_iter().skip_while(|kind| kind.as_bytes() != guess).skip(1).find(may_be_current)
    {
        ask_exchange(exchange, kind, steps);
    }
}

pub fn shows_temporary(refusal: &Refusal) -> bool {
    ["durable", "auto_delete", "x-expires"].into_iter().any(|property| differs(refusal, property))
}

fn differs(refusal: &Refusal, property: &str) -> bool {
    refusal.why.starts_with(&format!("PRECONDITION_FAILED - inequivalent arg '{property}'"))
}

fn ask_exchange(exchange: &[u8], kind: &str, steps: &mut Steps) {
    let (flags, invalid) = (flag::exchange::DURABLE, TableBuf::from_iter([("alternate-exchange", Value::TRUE)]));
    steps.push(Method::ExchangeDeclare {
        ticket: 0,
        exchange,
        kind: kind.as_bytes(),
        flags,
        arguments: invalid.as_table(),
    });
}
