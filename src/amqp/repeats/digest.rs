//! Recognises a message when it is delivered again.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use ring::digest::{Context, SHA256};

use crate::amqp::message::Message;
use crate::amqp::parking::format::DELIVERY_COUNTS;
use crate::amqp::wire::{Header, Property};

/// Identical messages in one queue share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest {
    content: [u8; 16],
    id: IdDigest,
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
    pub fn of(vhost: &[u8], queue: &[u8], message: &Message) -> Option<Self> {
        let mut header = Header::parse(message.header()).ok().filter(|_| message.is_complete())?;
        let changes = |name: &[u8]| {
            name.starts_with(b"x-riprap-") || DELIVERY_COUNTS.iter().chain(&["CC"]).any(|it| it.as_bytes() == name)
        };
        let mut entries = Vec::from_iter(header.headers().entries().flatten().filter(|(name, _)| !changes(name)));
        // RabbitMQ may sort them.
        entries.sort_by_key(|&(name, _)| name);
        for property in [Property::Headers, Property::Expiration, Property::UserId] {
            header.replace(property, None);
        }

        let mut hash = Context::new(&SHA256);
        let mut add = |part: &[u8]| {
            hash.update(&part.len().to_le_bytes());
            hash.update(part);
        };
        let origin = message.origin();
        [vhost, queue, origin.exchange, origin.routing_key, &header.encode(), message.body()]
            .into_iter()
            .for_each(&mut add);
        for (name, value) in entries {
            [name, &[value.kind], value.bytes].into_iter().for_each(&mut add);
        }
        Some(Self { content: *hash.finish().as_ref().first_chunk()?, id: IdDigest::of(vhost, queue, &header) })
    }

    pub fn id(self) -> IdDigest {
        self.id
    }

    #[cfg(test)]
    pub fn numbered(number: usize) -> Self {
        Self { content: (number as u128).to_le_bytes(), id: IdDigest(number as u64) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::amqp::message::Origin;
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
    }
}
