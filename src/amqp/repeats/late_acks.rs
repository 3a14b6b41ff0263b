//! Acks for deliveries that a lost broker connection took with it. Each settles one redelivery of its message.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hashlink::LruCache;
use parking_lot::Mutex;

use super::Digest;
use crate::amqp::message::Message;
use crate::amqp::parking::format;
use crate::amqp::wire::{Header, Property};

const MAX_MESSAGES: usize = 65_536;
/// The redelivery may have gone to a client of another replica.
const LIFETIME: Duration = Duration::from_secs(15 * 60);
/// How long a redelivery waits for its ack, counted from its arrival or from the latest late ack.
const ACK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct LateAcks(Arc<Mutex<State>>);

struct State {
    messages: LruCache<Digest, Counts>,
    last_ack: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Counts {
    /// Lost deliveries that clients still hold.
    held: u32,
    acked: u32,
    until: Instant,
}

/// Stands for a lost delivery while its client holds it.
pub struct Receipt {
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
        Self(Arc::new(Mutex::new(State { messages: LruCache::new(MAX_MESSAGES), last_ack: None })))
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

    pub fn is_empty(&self, now: Instant) -> bool {
        let messages = &mut self.0.lock().messages;
        while messages.iter().next().is_some_and(|(_, oldest)| oldest.until <= now) {
            messages.remove_lru();
        }
        messages.is_empty()
    }

    /// The broker has requeued a message that a client holds.
    pub fn lost(&self, digest: Digest, now: Instant) -> Receipt {
        let messages = &mut self.0.lock().messages;
        let earlier = messages.remove(&digest).filter(|counts| now < counts.until);
        let (held, acked) = earlier.map_or((0, 0), |counts| (counts.held, counts.acked));
        messages.insert(digest, Counts { held: held.saturating_add(1), acked, until: now + LIFETIME });
        Receipt { late_acks: self.clone(), digest }
    }

    /// What to do with a redelivery that was `received` then.
    pub fn check(&self, digest: Digest, received: Instant, now: Instant) -> Redelivery {
        let state = &mut *self.0.lock();
        let until = state.last_ack.map_or(received, |last_ack| last_ack.max(received)) + ACK_TIMEOUT;
        let verdict = state.update(digest, |counts| match counts {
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
        verdict.unwrap_or(Redelivery::Deliver)
    }
}

impl State {
    fn update<T>(&mut self, digest: Digest, change: impl FnOnce(&mut Counts) -> T) -> Option<T> {
        let counts = self.messages.peek_mut(&digest)?;
        let result = change(counts);
        if counts.held == 0 && counts.acked == 0 {
            self.messages.remove(&digest);
        }
        Some(result)
    }
}

impl Receipt {
    pub fn acked(self, now: Instant) {
        let state = &mut *self.late_acks.0.lock();
        state.last_ack = Some(now);
        state.update(self.digest, |counts| counts.acked = counts.acked.saturating_add((counts.held > 0).into()));
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.late_acks.0.lock().update(self.digest, |counts| counts.held = counts.held.saturating_sub(1));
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
    fn an_ack_that_comes_after_its_redelivery_was_passed_on_settles_nothing() {
        let (acks, digest, now) = (LateAcks::default(), Digest::numbered(1), Instant::now());
        let (receipt, later) = (acks.lost(digest, now), now + ACK_TIMEOUT);
        assert_eq!(acks.check(digest, now, later), Redelivery::Deliver);
        receipt.acked(later);
        assert_eq!(acks.check(digest, later, later), Redelivery::Deliver);
    }
}
