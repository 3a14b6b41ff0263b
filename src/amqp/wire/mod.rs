//! AMQP 0-9-1 as bytes. Everything is read in place, and what needs no change is never re-encoded.

mod constants;
mod error;
mod fields;
pub mod frame;
mod json;
mod method;
mod output;
mod properties;
mod scanner;
mod table;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

pub use constants::*;
pub use error::Malformed;
pub use fields::Table;
pub use frame::{Frame, Kind};
pub use method::{Method, OwnedMethod};
pub use output::{FrameSink, Output};
pub use properties::{Header, Property};
pub use scanner::{LOOKAHEAD, NextRead, Scanner};
pub use table::{TableBuf, Value};

/// A name for display. On the wire it need not be UTF-8.
pub fn text(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(bytes)
}

/// A name in the form of those that RabbitMQ generates.
pub fn random_name(prefix: &[u8], rng: &mut fastrand::Rng) -> Vec<u8> {
    prefix.iter().copied().chain((0..22).map(|_| rng.alphanumeric() as u8)).collect()
}
