//! What relayed declares have shown of each queue. AMQP has no way to ask.

use std::collections::HashMap;
use std::mem;
use std::time::Duration;

use parking_lot::Mutex;

use crate::amqp::wire::method::flag::declare;
use crate::amqp::wire::{Table, Value};

/// At least this many queues are remembered, and at most twice as many.
const GENERATION: usize = 65_536;

/// The default is an ordinary queue, which is also what an unknown one is taken for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueKind {
    pub lifetime: Lifetime,
    pub is_stream: bool,
    pub is_single_active: bool,
    /// It is deleted once it has had no consumer for a while.
    pub expires: bool,
    pub has_dead_letter_exchange: bool,
    /// Its own limit on how long a delivery may stay unacknowledged.
    pub consumer_timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Lifetime {
    #[default]
    Lasting,
    AutoDelete,
    /// It belongs to the client with this number, and ends with it.
    Exclusive(u64),
}

impl QueueKind {
    pub fn declared(flags: u8, arguments: Table<'_>, client: u64) -> Self {
        let string = |key| arguments.get(key).and_then(Value::as_string);
        let millis = |key| u32::try_from(arguments.get(key)?.as_integer()?).ok().filter(|&millis| millis > 0);
        Self {
            lifetime: if flags & declare::EXCLUSIVE != 0 {
                Lifetime::Exclusive(client)
            } else if flags & declare::AUTO_DELETE != 0 {
                Lifetime::AutoDelete
            } else {
                Lifetime::Lasting
            },
            is_stream: string("x-queue-type") == Some(b"stream"),
            is_single_active: (arguments.get("x-single-active-consumer")).is_some_and(Value::is_true),
            expires: arguments.get("x-expires").is_some(),
            has_dead_letter_exchange: string("x-dead-letter-exchange").is_some(),
            consumer_timeout: millis("x-consumer-timeout").map(|millis| Duration::from_millis(millis.into())),
        }
    }
}

/// Shared by all clients, since one often declares what another consumes.
#[derive(Default)]
pub struct Catalog(Mutex<Generations>);

/// A virtual host and a queue.
type Key = (Box<[u8]>, Box<[u8]>);

/// A queue that is neither declared nor consumed for a whole generation is forgotten.
#[derive(Default)]
struct Generations {
    young: HashMap<Key, QueueKind>,
    old: HashMap<Key, QueueKind>,
}

impl Generations {
    fn take(&mut self, key: &Key) -> Option<QueueKind> {
        self.young.remove(key).or_else(|| self.old.remove(key))
    }

    fn put(&mut self, key: Key, kind: QueueKind) {
        if kind != QueueKind::default() {
            if self.young.len() >= GENERATION {
                self.old = mem::take(&mut self.young);
            }
            self.young.insert(key, kind);
        }
    }
}

impl Catalog {
    pub fn learn(&self, vhost: &[u8], queue: &[u8], kind: QueueKind) {
        let (key, mut known) = ((vhost.into(), queue.into()), self.0.lock());
        known.take(&key);
        known.put(key, kind);
    }

    pub fn forget(&self, vhost: &[u8], queue: &[u8]) {
        self.learn(vhost, queue, QueueKind::default());
    }

    /// The kind of a queue that `client` uses.
    pub fn kind(&self, vhost: &[u8], queue: &[u8], client: u64) -> QueueKind {
        let (key, mut known) = ((vhost.into(), queue.into()), self.0.lock());
        let kind = known.take(&key).unwrap_or_default();
        known.put(key, kind);
        match kind.lifetime {
            // Nobody can use another's exclusive queue, so this is a new one of the same name.
            Lifetime::Exclusive(owner) if owner != client => QueueKind::default(),
            _ => kind,
        }
    }
}
