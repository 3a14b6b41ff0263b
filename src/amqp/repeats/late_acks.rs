//! Acks for deliveries that a lost broker connection took with it. Each settles one redelivery of its message.
//!
//! The redelivery may go to another replica and leave the ack unused. So a new message with the same id voids the ack.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use hashlink::LruCache;
use parking_lot::Mutex;

use super::{Digest, IdDigest};
use crate::amqp::message::Message;
use crate::amqp::parking::format;
use crate::amqp::wire::{Header, Property};

const MAX_MESSAGES: usize = 65_536;
/// The redelivery may have gone to a client of another replica.
const LIFETIME: Duration = Duration::from_secs(15 * 60);
/// How long a redelivery waits for its ack, counted from its arrival or from the latest late ack.
const ACK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct LateAcks(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    /// Spares each first delivery the lock. It is written under the lock.
    has_any: AtomicBool,
}

struct State {
    messages: LruCache<Digest, Counts>,
    /// Counts are valid while their id has their generation here.
    generations: LruCache<IdDigest, u64>,
    last_generation: u64,
    last_ack: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Counts {
    /// Lost deliveries that clients still hold.
    held: u32,
    acked: u32,
    until: Instant,
    generation: u64,
}

/// Stands for a lost delivery while its client holds it.
pub struct LostDelivery {
    late_acks: LateAcks,
    digest: Digest,
}

#[derive(Debug, PartialEq)]
pub enum Redelivery {
    Deliver,
    /// Its consumer has acked it already.
    Ack,
    /// A client still holds it, and may yet ack it.
    Wait {
        until: Instant,
    },
}

impl Default for LateAcks {
    fn default() -> Self {
        let (messages, generations) = (LruCache::new(MAX_MESSAGES), LruCache::new(MAX_MESSAGES));
        let state = Mutex::new(State { messages, generations, last_generation: 0, last_ack: None });
        Self(Arc::new(Shared { state, has_any: AtomicBool::new(false) }))
    }
}

impl LateAcks {
    /// Only an id tells a message from a later one that is identical, and a replay repeats even that. A transient
    /// message may not come back at all.
    pub fn applies_to(message: &Message) -> bool {
        Header::parse(message.header()).is_ok_and(|header| {
            header.get(Property::MessageId).is_some_and(|id| !id.is_empty())
                && header.get(Property::DeliveryMode) == Some(format::PERSISTENT)
                && (header.headers().get(format::QUEUE).is_none() || format::is_redelivery(header.headers()))
        })
    }

    #[inline]
    pub fn is_empty(&self, now: Instant) -> bool {
        !self.0.has_any.load(Ordering::Acquire) || self.expire(now)
    }

    /// Returns whether nothing is left.
    fn expire(&self, now: Instant) -> bool {
        let messages = &mut self.0.state.lock().messages;
        while messages.iter().next().is_some_and(|(_, oldest)| oldest.until <= now) {
            messages.remove_lru();
        }
        self.0.has_any.store(!messages.is_empty(), Ordering::Release);
        messages.is_empty()
    }

    /// The broker has delivered a message for the first time.
    pub fn void(&self, id: IdDigest) {
        self.0.state.lock().generations.remove(&id);
    }

    /// The broker has requeued a message that a client holds.
    pub fn lost(&self, digest: Digest, now: Instant) -> LostDelivery {
        let State { messages, generations, last_generation, .. } = &mut *self.0.state.lock();
        *last_generation += 1;
        let generation = generations.remove(&digest.id()).unwrap_or(*last_generation);
        generations.insert(digest.id(), generation);
        let earlier = messages.remove(&digest).filter(|counts| now < counts.until && counts.generation == generation);
        let (held, acked) = earlier.map_or((0, 0), |counts| (counts.held, counts.acked));
        messages.insert(digest, Counts { held: held.saturating_add(1), acked, until: now + LIFETIME, generation });
        self.0.has_any.store(true, Ordering::Release);
        LostDelivery { late_acks: self.clone(), digest }
    }

    /// What to do with a redelivery that was `received` then.
    pub fn check(&self, digest: Digest, received: Instant, now: Instant) -> Redelivery {
        let state = &mut *self.0.state.lock();
        let until = state.last_ack.map_or(received, |last_ack| last_ack.max(received)) + ACK_TIMEOUT;
        let action = state.update(digest, |counts| match counts {
            _ if counts.until <= now => Redelivery::Deliver,
            Counts { acked: acked @ 1.., .. } => {
                *acked -= 1;
                Redelivery::Ack
            }
            _ if now < until => Redelivery::Wait { until },
            // The client gets it twice, and will ack both.
            Counts { held, .. } => {
                *held = held.saturating_sub(1);
                Redelivery::Deliver
            }
        });
        action.unwrap_or(Redelivery::Deliver)
    }
}

impl State {
    fn update<T>(&mut self, digest: Digest, change: impl FnOnce(&mut Counts) -> T) -> Option<T> {
        let counts = self.messages.peek_mut(&digest)?;
        let result = (self.generations.peek(&digest.id()) == Some(&counts.generation)).then(|| change(counts));
        if result.is_none() || counts.held == 0 && counts.acked == 0 {
            self.messages.remove(&digest);
        }
        result
    }
}

impl LostDelivery {
    pub fn acked(self, now: Instant) {
        let state = &mut *self.late_acks.0.state.lock();
        state.last_ack = Some(now);
        state.update(self.digest, |counts| counts.acked = counts.acked.saturating_add((counts.held > 0).into()));
    }
}

impl Drop for LostDelivery {
    fn drop(&mut self) {
        self.late_acks.0.state.lock().update(self.digest, |counts| counts.held = counts.held.saturating_sub(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_ack_settles_one_redelivery_and_only_for_a_while() {
        let (acks, digest, now) = (LateAcks::default(), Digest::numbered(1), Instant::now());
        let [first, second, failed] = [(); 3].map(|()| acks.lost(digest, now));
        assert_eq!(acks.check(digest, now, now), Redelivery::Wait { until: now + ACK_TIMEOUT });
        assert_eq!(acks.check(Digest::numbered(2), now, now), Redelivery::Deliver);
        first.acked(now);
        second.acked(now);
        drop(failed);
        let verdicts = [(); 3].map(|()| acks.check(digest, now, now));
        assert_eq!(verdicts, [Redelivery::Ack, Redelivery::Ack, Redelivery::Deliver]);
        assert!(acks.is_empty(now));

        acks.lost(digest, now).acked(now);
        assert_eq!(acks.check(digest, now + LIFETIME, now + LIFETIME), Redelivery::Deliver);
        assert!(acks.is_empty(now + LIFETIME));
    }

    #[test]
    fn a_new_message_with_the_same_id_voids_the_ack_for_good() {
        let (acks, digest, now) = (LateAcks::default(), Digest::numbered(1), Instant::now());
        acks.lost(digest, now).acked(now);
        acks.void(digest.id());
        drop(acks.lost(digest, now));
        assert_eq!(acks.check(digest, now, now), Redelivery::Deliver);
    }

    #[test]
    fn an_ack_that_comes_after_its_redelivery_was_passed_on_settles_nothing() {
        let (acks, digest, now) = (LateAcks::default(), Digest::numbered(1), Instant::now());
        let (lost, later) = (acks.lost(digest, now), now + ACK_TIMEOUT);
        assert_eq!(acks.check(digest, now, later), Redelivery::Deliver);
        lost.acked(later);
        assert_eq!(acks.check(digest, later, later), Redelivery::Deliver);
    }
}
