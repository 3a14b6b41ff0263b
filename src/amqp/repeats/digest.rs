//! Recognises a message when it is delivered again.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use ring::digest::{Context, SHA256};

use crate::amqp::message::Message;
use crate::amqp::parking::format::{DELIVERY_COUNTS, PARKED_AT};
use crate::amqp::wire::{Header, Property};

/// Identical messages in one queue share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest {
    content: [u8; 16],
    id: IdDigest,
    check: u32,
}

/// Messages in one queue that have the same `message_id` share it. It can be taken before the body has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IdDigest(u64);

impl IdDigest {
    pub fn of(vhost: &[u8], queue: &[u8], header: &Header<'_>) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::new().hash_one((vhost, queue, header.get(Property::MessageId))))
    }
}

impl Digest {
    /// It leaves out whatever a redelivery, or a copy that riprap makes, may change. `None` for part of a message.
    ///
    /// A replayed message has a new digest, since a replica that did not park it would still blame it.
    pub fn of(vhost: &[u8], queue: &[u8], message: &Message) -> Option<Self> {
        let mut header = Header::parse(message.header()).ok().filter(|_| message.is_complete())?;
        let changes = |name: &[u8]| {
            name.starts_with(b"x-riprap-") && name != PARKED_AT.as_bytes()
                || DELIVERY_COUNTS.iter().chain(&["CC"]).any(|it| it.as_bytes() == name)
        };
        let mut entries = Vec::from_iter(header.headers().entries().flatten().filter(|(name, _)| !changes(name)));
        // RabbitMQ may sort them.
        entries.sort_by_key(|&(name, _)| name);
        for property in [Property::Headers, Property::Expiration, Property::UserId] {
            header.replace(property, None);
        }

        let mut hash = Context::new(&SHA256);
        add(&mut hash, &[vhost, queue, header.get(Property::MessageId).unwrap_or_default(), message.body()]);
        // A header holds it as a signed integer.
        let check = u32::from_be_bytes(*hash.clone().finish().as_ref().first_chunk()?) >> 1;
        let origin = message.origin();
        add(&mut hash, &[origin.exchange, origin.routing_key, &header.encode()]);
        for (name, value) in entries {
            add(&mut hash, &[name, &[value.kind], value.bytes]);
        }
        Some(Self { content: *hash.finish().as_ref().first_chunk()?, id: IdDigest::of(vhost, queue, &header), check })
    }

    /// Covers only the queue, `message_id` and body, so it outlasts a broker that adds a timestamp to each copy. Copies
    /// carry it, so every release must compute the same.
    pub fn check(self) -> u32 {
        self.check
    }

    pub fn id(self) -> IdDigest {
        self.id
    }

    #[cfg(test)]
    pub fn numbered(number: usize) -> Self {
        Self { content: (number as u128).to_le_bytes(), id: IdDigest(number as u64), check: number as u32 }
    }
}

fn add(hash: &mut Context, parts: &[&[u8]]) {
    for part in parts {
        hash.update(&(part.len() as u64).to_le_bytes());
        hash.update(part);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::amqp::message::Origin;
    use crate::amqp::repeats::CrashCount;
    use crate::amqp::wire::{TableBuf, Value};

    #[test]
    fn it_tells_messages_apart_but_not_their_deliveries() {
        let digest = |[vhost, queue, key, id, body]: [&str; 5], headers: &[(&str, &str)]| {
            let mut header = Header::default();
            header.replace(Property::MessageId, Some(id.as_bytes()));
            let table =
                TableBuf::from_iter(headers.iter().map(|(name, value)| (name, Value::string(value.as_bytes()))));
            let origin = Origin { exchange: b"", routing_key: key.as_bytes() };
            let mut message = Message::new(origin, &header.encode_with(table.as_table()), 1, None);
            message.extend(body.as_bytes());
            Digest::of(vhost.as_bytes(), queue.as_bytes(), &message)
        };
        let first = digest(["x"; 5], &[("a", "1"), ("b", "2")]).unwrap();
        let again = [("x-delivery-count", "3"), ("b", "2"), ("x-riprap-queue", "x"), ("a", "1")];
        assert_eq!(digest(["x"; 5], &again), Some(first));
        assert_ne!(digest(["x"; 5], &[("a", "2"), ("b", "1")]).unwrap(), first);
        for changed in 0..5 {
            let parts = std::array::from_fn(|index| if index == changed { "y" } else { "x" });
            assert_ne!(digest(parts, &again).unwrap(), first);
        }
        assert_eq!(digest(["x", "x", "x", "x", ""], &[]), None);

        for body in (0..32).map(|number| number.to_string()) {
            let check = |headers| digest(["x", "x", "x", "x", &body], headers).unwrap().check();
            let sent = CrashCount { check: check(&[]), ..CrashCount::default() }.to_table();
            assert_eq!(CrashCount::read(sent.as_table()).check, check(&[("timestamp_in_ms", "1")]));
        }
    }
}
