//! The durable queues that a connection declared, on a broker that has come back without any of its durable objects.
//!
//! The broker confirms a message that reaches no queue, so a publisher would never learn of the loss.

use std::collections::{BTreeMap, BTreeSet};

use super::Name;
use crate::amqp::resume::Publish;
use crate::amqp::wire::{Method, flag};

#[derive(Default)]
pub struct LostQueues {
    queues: BTreeSet<Name>,
    /// By exchange, the routing keys and queues of their bindings.
    bindings: BTreeMap<Name, BTreeSet<(Name, Name)>>,
}

impl LostQueues {
    pub fn insert<'a>(&mut self, queue: &[u8], bindings: impl Iterator<Item = Method<'a>>) {
        self.queues.insert(queue.into());
        for bind in bindings {
            if let Method::Bind { exchange, routing_key, .. } = bind {
                self.bindings.entry(exchange.into()).or_default().insert((routing_key.into(), queue.into()));
            }
        }
    }

    pub fn contains(&self, queue: &[u8]) -> bool {
        self.queues.contains(queue)
    }

    /// The queue exists again, or the client has deleted it.
    pub fn remove(&mut self, queue: &[u8]) {
        if self.queues.remove(queue) {
            self.bindings.retain(|_, bindings| {
                bindings.retain(|(_, bound)| **bound != *queue);
                !bindings.is_empty()
            });
        }
    }

    /// A lost queue that `publish` may be meant for. A mandatory publish is returned, so needs no check.
    #[inline]
    pub fn destination(&self, publish: &Publish) -> Option<&Name> {
        if self.queues.is_empty() {
            return None;
        }
        let Ok(Method::Publish { exchange, routing_key, flags, .. }) = Method::parse(publish.frames().next()?.payload)
        else {
            return None;
        };
        match exchange {
            _ if flags & flag::publish::MANDATORY != 0 => None,
            b"" => self.queues.get(routing_key),
            b"amq.direct" => {
                let (key, queue) =
                    self.bindings.get(exchange)?.range((routing_key.into(), Name::default())..).next()?;
                (**key == *routing_key).then_some(queue)
            }
            _ => self.bindings.get(exchange)?.first().map(|(_, queue)| queue),
        }
    }
}
