//! The messages that consumers held when they died, and which of them is to blame.
//!
//! Any consumer dies now and then, so a message becomes a *suspect* only at its second crash. Suspects are delivered
//! one at a time, and each further crash is blamed on one of them. A bad deploy dies on every message, so riprap parks
//! only one suspect without *proof* that the consumer works: that it had acked other messages before it died.
//! Consumers that are killed whatever they hold give that proof too. So there is none for a while after a blamed
//! message has been acked after all.
//!
//! Each replica counts by itself, but goes on from the [`CrashCount`] that a copy of the message carries.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashlink::LruCache;
use parking_lot::Mutex;

use super::{CrashCount, Digest};
use crate::amqp::retry::{Cause, History, Key, Policy};
use crate::health::Codes;

const MAX_MESSAGES: usize = 65_536;
const MAX_QUEUES: usize = 16_384;
/// Far longer than a hang takes to reach the broker's default consumer timeout.
const LIFETIME: Duration = Duration::from_secs(6 * 60 * 60);
/// A message is a suspect from this many crashes on.
const SUSPECT_AT: u32 = 2;
/// How many more crashes it takes to park a message without proof.
const WITHOUT_PROOF: u32 = 2;
/// A crash this soon after the delivery of a second suspect, as when that completes a batch, parks neither.
const RECENT: Duration = Duration::from_secs(5);
/// How long a queue has no proof after a message was blamed wrongly.
const NO_PROOF_FOR: Duration = Duration::from_secs(10 * 60);

/// A message that a client held when it died. Plain data.
pub struct HeldMessage {
    pub digest: Digest,
    pub queue: Key,
    pub policy: Arc<Policy>,
    /// It was delivered as a suspect.
    pub is_suspect: bool,
    pub sent_at: Instant,
    pub redelivered: bool,
    pub consumer: String,
    pub codes: Codes,
}

/// What is known about a message. Plain data.
#[derive(Clone)]
pub struct Suspect {
    pub crashes: u32,
    /// How many of those were blamed on it.
    pub blamed: u32,
    pub history: History,
    /// The consumer that it killed last, if it is to be parked.
    pub park_for: Option<String>,
}

/// What a crash has shown. Plain data.
#[derive(Default)]
pub struct CrashReport {
    /// The queues that have new suspects.
    pub suspected: HashSet<Key>,
    pub block: Option<Block>,
}

/// A message would be parked, but for an earlier one that was parked without proof. Plain data.
pub struct Block {
    pub queue: Key,
    pub consumer: String,
    pub crashes: u32,
    /// The queue had no such message before.
    pub is_new: bool,
}

pub struct Crashes(Mutex<State>);

struct State {
    messages: LruCache<Digest, Record>,
    queues: LruCache<Key, QueueRecord>,
}

struct Record {
    queue: Key,
    suspect: Suspect,
    /// How many crashes came while the client held nothing else.
    alone: u32,
    suspected_at: Instant,
    last_crash: Instant,
    /// How often it was to be parked. More than once means that parking has failed.
    parkings: u32,
    /// It was a redelivery at its first crash here, so another replica may have seen earlier ones.
    may_have_crashed_elsewhere: bool,
    /// Its crash count says that the consumer is known to work.
    has_proof: bool,
    /// The consumer that it killed last, if it has been found to block its queue.
    blocks: Option<String>,
}

#[derive(Clone, Copy, Default)]
struct QueueRecord {
    last_proof: Option<Instant>,
    /// A message was parked without proof, and none has come since.
    has_unproven_parking: bool,
    /// When a message was last acked that had been all that a dying client held.
    wrong_blame: Option<Instant>,
    /// The latest message that was found to block it.
    blocked_by: Option<Digest>,
}

impl Default for Crashes {
    fn default() -> Self {
        Self(Mutex::new(State { messages: LruCache::new(MAX_MESSAGES), queues: LruCache::new(MAX_QUEUES) }))
    }
}

impl Crashes {
    pub fn is_empty(&self, now: Instant) -> bool {
        let messages = &mut self.0.lock().messages;
        while messages.iter().next().is_some_and(|(_, oldest)| oldest.last_crash + LIFETIME <= now) {
            messages.remove_lru();
        }
        messages.is_empty()
    }

    /// A client has died that held `messages`, and `total` deliveries in all. It had acked messages of the `working`
    /// queues.
    pub fn record(&self, messages: &[HeldMessage], total: usize, working: &HashSet<Key>, now: Instant) -> CrashReport {
        let (state, mut counted, mut report) = (&mut *self.0.lock(), HashSet::new(), CrashReport::default());
        for held in messages.iter().filter(|held| counted.insert(held.digest)) {
            let mut record = state.messages.remove(&held.digest).unwrap_or_else(|| {
                let mut record = Record::new(&held.queue, now);
                (record.suspect.crashes, record.may_have_crashed_elsewhere) =
                    (held.redelivered.into(), held.redelivered);
                record
            });
            record.suspect.crashes = record.suspect.crashes.saturating_add(1);
            record.suspect.history.failed(Cause::Crashed, held.codes.clone());
            record.last_crash = now;
            if record.suspect.crashes == SUSPECT_AT {
                record.suspected_at = now;
                report.suspected.insert(held.queue.clone());
            }
            state.messages.insert(held.digest, record);
            if working.contains(&held.queue) && state.takes_proof(&held.queue, now) {
                let queue = QueueRecord { last_proof: Some(now), ..QueueRecord::default() };
                state.queues.insert(held.queue.clone(), queue);
            }
        }
        // The client has several suspects only if it took too long over the first.
        let alone = |held: &HeldMessage| state.messages.peek(&held.digest).map(|record| record.alone);
        let suspects = messages.iter().filter(|held| held.is_suspect);
        if let Some(held) = suspects.clone().min_by_key(|held| (Reverse(alone(held)), held.sent_at)) {
            let is_other_suspect = |other: &HeldMessage| other.digest != held.digest && now < other.sent_at + RECENT;
            let is_clear = alone(held) > Some(0) || !suspects.clone().any(is_other_suspect);
            state.blame(held, total == 1);
            if is_clear {
                report.block = state.decide(held, now);
            }
        }
        report
    }

    /// `None` for a message that no dying client has held. Of identical messages, only one is to be parked.
    pub fn look_up(&self, digest: Digest) -> Option<Suspect> {
        let messages = &mut self.0.lock().messages;
        let suspect = &mut messages.peek_mut(&digest)?.suspect;
        Some(Suspect { park_for: suspect.park_for.take(), ..suspect.clone() })
    }

    /// Takes over the counts that a copy in this `queue` carries, where they are higher.
    pub fn merge(&self, digest: Digest, queue: Key, crash_count: CrashCount, now: Instant) {
        let state = &mut *self.0.lock();
        let mut record = state.messages.remove(&digest).unwrap_or_else(|| Record::new(&queue, now));
        if !record.suspect.is_isolated() {
            record.suspected_at = now;
        }
        record.suspect.crashes = record.suspect.crashes.max(crash_count.crashes);
        record.suspect.blamed = record.suspect.blamed.max(crash_count.blamed);
        record.alone = record.alone.max(crash_count.alone);
        record.has_proof = crash_count.has_proof;
        record.last_crash = now;
        state.messages.insert(digest, record);
        if crash_count.has_unproven_parking {
            let known = state.queues.remove(&queue).unwrap_or_default();
            state.queues.insert(queue, QueueRecord { has_unproven_parking: true, ..known });
        }
    }

    /// What a copy of the message is to carry.
    pub fn crash_count(&self, digest: Digest, now: Instant) -> Option<CrashCount> {
        let state = self.0.lock();
        let record = state.messages.peek(&digest)?;
        Some(CrashCount {
            check: digest.check(),
            crashes: record.suspect.crashes,
            blamed: record.suspect.blamed,
            alone: record.alone,
            has_proof: state.has_proof(record, now),
            has_unproven_parking: state.queues.peek(&record.queue).is_some_and(|it| it.has_unproven_parking),
        })
    }

    /// Whether the message is to be parked, and that has not been tried yet.
    pub fn awaits_first_parking(&self, digest: Digest) -> bool {
        self.0.lock().messages.peek(&digest).is_some_and(|it| it.parkings == 1 && it.suspect.park_for.is_some())
    }

    /// Whether it is worth a copy to tell other replicas about the message.
    pub fn is_blamed_across_replicas(&self, digest: Digest) -> bool {
        self.0
            .lock()
            .messages
            .peek(&digest)
            .is_some_and(|record| record.may_have_crashed_elsewhere && record.suspect.blamed > 0)
    }

    /// A consumer whose messages cannot overtake a suspect has acked one. No better proof can come from it.
    pub fn unblocked(&self, queue: &Key) {
        if let Some(queue) = self.0.lock().queues.peek_mut(queue) {
            queue.has_unproven_parking = false;
        }
    }

    /// Whether acks of the queue's other messages would show that its consumer works.
    pub fn takes_proof(&self, queue: &Key, now: Instant) -> bool {
        self.0.lock().takes_proof(queue, now)
    }

    /// Returns the queue that the message blocked, if any.
    pub fn acked(&self, digest: Digest, now: Instant) -> Option<Key> {
        let state = &mut *self.0.lock();
        let record = state.messages.remove(&digest)?;
        if record.alone > 0 {
            let queue = state.queues.remove(&record.queue).unwrap_or_default();
            let queue = QueueRecord { last_proof: None, wrong_blame: Some(now), ..queue };
            state.queues.insert(record.queue.clone(), queue);
        }
        record.blocks.and(Some(record.queue))
    }

    /// The message has left its queue. Returns that, if it blocked it.
    pub fn forget(&self, digest: Digest) -> Option<Key> {
        self.0.lock().messages.remove(&digest).and_then(|record| record.blocks.and(Some(record.queue)))
    }

    /// Has the message that blocks `queue` parked, on an operator's word. Returns how many crashes it has had.
    pub fn unblock(&self, queue: &Key) -> Option<u32> {
        let state = &mut *self.0.lock();
        let digest = state.queues.peek_mut(queue)?.blocked_by.take()?;
        let record = state.messages.peek_mut(&digest)?;
        (record.suspect.park_for, record.parkings) = (Some(record.blocks.clone()?), record.parkings.saturating_add(1));
        Some(record.suspect.crashes)
    }
}

impl State {
    fn takes_proof(&self, queue: &Key, now: Instant) -> bool {
        self.queues.peek(queue).and_then(|queue| queue.wrong_blame).is_none_or(|at| at + NO_PROOF_FOR <= now)
    }

    fn has_proof(&self, record: &Record, now: Instant) -> bool {
        let last_proof = self.queues.peek(&record.queue).and_then(|queue| queue.last_proof);
        record.suspect.is_isolated() && last_proof > Some(record.suspected_at)
            || record.has_proof && self.takes_proof(&record.queue, now)
    }

    fn blame(&mut self, held: &HeldMessage, was_alone: bool) {
        let Some(record) = self.messages.peek_mut(&held.digest) else { return };
        record.suspect.blamed = record.suspect.blamed.saturating_add(1);
        record.alone = record.alone.saturating_add(was_alone.into());
    }

    fn decide(&mut self, held: &HeldMessage, now: Instant) -> Option<Block> {
        let has_proof = self.messages.peek(&held.digest).is_some_and(|record| self.has_proof(record, now));
        let known = self.queues.peek(&held.queue).and_then(|queue| queue.blocked_by);
        let is_new = !known.is_some_and(|digest| self.messages.contains_key(&digest));
        let record = self.messages.peek_mut(&held.digest)?;
        let count = record.suspect.blamed.saturating_add(SUSPECT_AT);
        let excess = (count as usize).checked_sub(held.policy.retries.max_crashes)?;
        let queue = self.queues.get(&held.queue).copied().unwrap_or_default();
        if record.parkings == 0 && !has_proof {
            if excess < WITHOUT_PROOF as usize {
                return None;
            } else if queue.has_unproven_parking {
                record.blocks = Some(held.consumer.clone());
                self.queues.insert(held.queue.clone(), QueueRecord { blocked_by: Some(held.digest), ..queue });
                let (queue, consumer) = (held.queue.clone(), held.consumer.clone());
                return Some(Block { queue, consumer, crashes: record.suspect.crashes, is_new });
            }
            self.queues.insert(held.queue.clone(), QueueRecord { has_unproven_parking: true, ..queue });
        }
        (record.suspect.park_for, record.parkings) = (Some(held.consumer.clone()), record.parkings.saturating_add(1));
        None
    }
}

impl Record {
    fn new(queue: &Key, now: Instant) -> Self {
        let suspect = Suspect { crashes: 0, blamed: 0, history: History::new(now), park_for: None };
        Self {
            queue: queue.clone(),
            suspect,
            alone: 0,
            suspected_at: now,
            last_crash: now,
            parkings: 0,
            may_have_crashed_elsewhere: false,
            has_proof: false,
            blocks: None,
        }
    }
}

impl Suspect {
    /// Whether it is to be delivered alone.
    pub fn is_isolated(&self) -> bool {
        self.crashes >= SUSPECT_AT
    }
}
