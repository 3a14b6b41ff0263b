//! Each queue's kind, learnt from relayed declares, since AMQP has no way to ask.

use std::time::Duration;

use hashlink::LruCache;
use parking_lot::Mutex;

use crate::amqp::wire::flag::declare;
use crate::amqp::wire::{Table, Value};

/// Beyond this many queues, the least recently declared or consumed is forgotten.
const CAPACITY: usize = 131_072;

/// The default is an ordinary queue, which an unknown queue is assumed to be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueKind {
    /// If not, the rest is only assumed.
    pub is_declared: bool,
    pub lifetime: Lifetime,
    pub is_stream: bool,
    pub is_single_active: bool,
    /// Its `x-delivery-limit` is 0, so it drops a message the first time that it comes back.
    pub forbids_requeue: bool,
    /// It has `x-expires`.
    pub expires: bool,
    /// Its `x-message-ttl`, in milliseconds.
    pub message_ttl: Option<u32>,
    /// Its `x-consumer-timeout`.
    pub consumer_timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Lifetime {
    #[default]
    Permanent,
    AutoDelete,
    /// It belongs to the client with this id.
    Exclusive(u64),
}

impl QueueKind {
    pub fn declared(flags: u8, arguments: Table<'_>, client: u64) -> Self {
        let string = |key| arguments.get(key).and_then(Value::as_string);
        let millis = |key| u32::try_from(arguments.get(key)?.as_integer()?).ok();
        Self {
            is_declared: true,
            lifetime: match (flags & declare::EXCLUSIVE != 0, flags & declare::AUTO_DELETE != 0) {
                (true, _) => Lifetime::Exclusive(client),
                (false, true) => Lifetime::AutoDelete,
                (false, false) => Lifetime::Permanent,
            },
            is_stream: string("x-queue-type") == Some(b"stream"),
            is_single_active: arguments.get("x-single-active-consumer").is_some_and(Value::is_true),
            forbids_requeue: arguments.get("x-delivery-limit").and_then(Value::as_integer) == Some(0),
            expires: arguments.get("x-expires").is_some(),
            message_ttl: millis("x-message-ttl"),
            consumer_timeout: millis("x-consumer-timeout")
                .filter(|&millis| millis > 0)
                .map(|millis| Duration::from_millis(millis.into())),
        }
    }
}

/// Shared by all clients, since one often declares what another consumes.
pub struct Catalog(Mutex<LruCache<Key, QueueKind>>);

/// A virtual host and a queue.
pub type Key = (Box<[u8]>, Box<[u8]>);

impl Default for Catalog {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(CAPACITY)))
    }
}

impl Catalog {
    pub fn record(&self, key: Key, kind: QueueKind) {
        if kind == QueueKind::default() {
            self.0.lock().remove(&key);
        } else {
            self.0.lock().insert(key, kind);
        }
    }

    /// The kind of a queue that `client` uses.
    pub fn kind(&self, key: &Key, client: u64) -> QueueKind {
        let kind = self.0.lock().get(key).copied().unwrap_or_default();
        match kind.lifetime {
            // Another client's exclusive queue cannot be used, so this is a new one of the same name.
            Lifetime::Exclusive(owner) if owner != client => QueueKind::default(),
            _ => kind,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_catalog_forgets_the_least_recently_used_queue_and_spends_no_room_on_ordinary_ones() {
        let (catalog, stream) = (Catalog::default(), QueueKind { is_stream: true, ..QueueKind::default() });
        let key = |queue: usize| -> Key { (b"/"[..].into(), queue.to_be_bytes().into()) };
        let record = |queue, kind| catalog.record(key(queue), kind);
        let is_known = |queue: usize| catalog.kind(&key(queue), 1) == stream;
        (0..CAPACITY).for_each(|queue| record(queue, stream));
        record(CAPACITY, QueueKind::default());
        assert!(is_known(0));
        record(CAPACITY + 1, stream);
        assert_eq!([0, 1, 2, CAPACITY + 1].map(is_known), [true, false, true, true]);
    }
}
