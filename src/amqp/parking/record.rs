//! What a dead letter's headers say about it: riprap's own, or else the broker's `x-death`.

use std::time::SystemTime;

use ring::digest::{Context, SHA256};

use super::format;
use crate::amqp::message::Message;
use crate::amqp::wire::{Header, Property, Table, Value};

pub struct Record<'a> {
    message: &'a Message,
    header: Header<'a>,
}

impl<'a> Record<'a> {
    pub fn of(message: &'a Message) -> Self {
        Self { message, header: Header::parse(message.header()).unwrap_or_default() }
    }

    pub fn headers(&self) -> Table<'a> {
        self.header.headers()
    }

    pub fn reason(&self) -> Option<&'a [u8]> {
        self.field(format::REASON, "reason")?.as_string()
    }

    pub fn cause(&self) -> Option<&'a [u8]> {
        self.headers().get(format::CAUSE)?.as_string()
    }

    /// The key that it was first published with.
    pub fn routing_key(&self) -> Option<&'a [u8]> {
        let value = self.field(format::ROUTING_KEY, "routing-keys")?;
        value.elements().next().unwrap_or(value).as_string()
    }

    pub fn failed_at(&self) -> Option<SystemTime> {
        self.field(format::FAILED_AT, "time")?.as_time()
    }

    /// How many times `replay_when_healthy` has sent it back.
    pub fn replays(&self) -> u32 {
        let count = self.headers().get(format::REPLAYS).and_then(Value::as_integer);
        count.and_then(|count| count.try_into().ok()).unwrap_or(0)
    }

    /// Its `message_id`, or else a digest of what no rotation changes.
    pub fn id(&self) -> Vec<u8> {
        if let Some(id) = self.header.get(Property::MessageId).filter(|id| !id.is_empty()) {
            return id.into();
        }
        let time = self.field(format::FAILED_AT, "time").map(|time| time.bytes);
        let mut digest = Context::new(&SHA256);
        for part in [time.unwrap_or_default(), self.routing_key().unwrap_or_default(), self.message.body()] {
            digest.update(&(part.len() as u64).to_be_bytes());
            digest.update(part);
        }
        hex::encode(&digest.finish().as_ref()[..8]).into()
    }

    fn field(&self, own: &str, in_death: &str) -> Option<Value<'a>> {
        // The latest death comes first.
        let from_broker = || self.headers().get("x-death")?.elements().next()?.as_table()?.get(in_death);
        self.headers().get(own).or_else(from_broker)
    }
}
