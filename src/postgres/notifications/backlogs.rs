//! The notifications that clients have not taken yet, and what happens when there are too many.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use super::{Limits, Notification, SubscriberId};
use crate::postgres::memory::{Share, SharedBytes};

/// What a notification costs beyond its text, so that the limits on bytes also limit the count.
const NOTIFICATION_OVERHEAD: usize = 128;
/// What a place in a queue costs: a pointer, and as much spare capacity.
const ENTRY_SIZE: usize = 16;
/// A queue of this capacity is not worth shrinking.
const SMALL_QUEUE: usize = 8;

#[derive(Default)]
pub(super) struct Backlogs {
    limits: Limits,
    /// By subscriber.
    queues: Vec<Queue>,
    /// The memory in use, in which a notification counts once however many queues hold it.
    total_bytes: usize,
    /// The same, in the memory budget.
    counted: Option<SharedBytes>,
    /// The full queues, each with the time by which its client must make progress.
    full: BTreeMap<SubscriberId, Instant>,
    /// The same for all queues together.
    total_deadline: Option<Instant>,
}

#[derive(Default)]
struct Queue {
    entries: VecDeque<Entry>,
    bytes: usize,
    /// When the first notification arrived after the client last made progress.
    behind_since: Option<Instant>,
    /// How much the client has taken since it last made progress.
    taken: usize,
    share: Option<Share>,
}

/// The outer count is of queues alone, so it says when a notification has left the last of them.
type Entry = Arc<Arc<Notification>>;

impl Backlogs {
    #[cfg(test)]
    pub fn new(limits: Limits) -> Self {
        Self { limits, ..Self::default() }
    }

    pub fn len(&self, id: SubscriberId) -> usize {
        self.queues.get(id).map_or(0, |queue| queue.entries.len())
    }

    pub fn count_as(&mut self, id: SubscriberId, share: Option<Share>) {
        self.counted = self.counted.take().or_else(|| share.as_ref().map(Share::new_total));
        self.queue(id).share = share;
    }

    /// Appends `notification` to each of these queues, and calls `wake` for those that were empty.
    pub fn push(
        &mut self,
        ids: impl Iterator<Item = SubscriberId>,
        notification: Notification,
        now: Instant,
        wake: impl Fn(SubscriberId),
    ) {
        let bytes = size(&notification);
        let entry = Arc::new(Arc::new(notification));
        for id in ids {
            self.total_bytes += ENTRY_SIZE;
            let Limits { client_bytes, max_stall, .. } = self.limits;
            let queue = self.queue(id);
            queue.entries.push_back(entry.clone());
            queue.bytes += bytes;
            queue.share.iter().for_each(|share| share.set(queue.bytes));
            let behind_since = *queue.behind_since.get_or_insert(now);
            if queue.entries.len() == 1 {
                wake(id);
            }
            if queue.bytes >= client_bytes {
                self.full.insert(id, behind_since + max_stall);
            }
        }
        if Arc::strong_count(&entry) > 1 {
            self.total_bytes += bytes;
        }
        self.counted.iter_mut().for_each(|counted| counted.set(self.total_bytes));
        if self.total_bytes >= self.limits.total_bytes {
            self.total_deadline.get_or_insert(now + self.limits.max_stall);
        }
    }

    pub fn pop(&mut self, id: SubscriberId) -> Option<Arc<Notification>> {
        let entry = self.queues.get_mut(id)?.entries.pop_front()?;
        let notification = Arc::clone(&*entry);
        self.release(id, entry);
        self.note_progress(id);
        Some(notification)
    }

    pub fn discard(&mut self, id: SubscriberId, is_unwanted: impl Fn(&Notification) -> bool) {
        let Some(queue) = self.queues.get_mut(id) else { return };
        for entry in std::mem::take(&mut queue.entries) {
            if is_unwanted(&entry) {
                self.release(id, entry);
            } else {
                self.queues[id].entries.push_back(entry);
            }
        }
        self.note_progress(id);
    }

    pub fn clear(&mut self, id: SubscriberId) {
        self.discard(id, |_| true);
    }

    pub fn is_full(&self) -> bool {
        !self.full.is_empty() || self.total_deadline.is_some()
    }

    /// While something is full, when [`Self::clear_overdue`] is next due.
    pub fn deadline(&self) -> Option<Instant> {
        self.full.values().copied().chain(self.total_deadline).min()
    }

    /// Empties the queues that have held up the others for too long, and says whose they were.
    pub fn clear_overdue(&mut self, now: Instant) -> Vec<SubscriberId> {
        let mut cleared: Vec<_> = self.full.iter().filter(|(_, due)| **due <= now).map(|(id, _)| *id).collect();
        cleared.iter().for_each(|id| self.clear(*id));
        if self.total_deadline.is_some_and(|due| due <= now) {
            let mut ids: Vec<_> = (0..self.queues.len()).collect();
            ids.sort_by_key(|id| Reverse(self.queues[*id].bytes));
            // Free a quarter, or the others would soon be held up again.
            for id in ids {
                if self.total_deadline.is_none() && self.total_bytes <= self.limits.total_bytes / 4 * 3 {
                    break;
                }
                self.clear(id);
                cleared.push(id);
            }
        }
        cleared
    }

    /// Accounts for an entry that has left its queue.
    fn release(&mut self, id: SubscriberId, entry: Entry) {
        let (queue, bytes) = (&mut self.queues[id], size(&entry));
        queue.bytes -= bytes;
        queue.taken += bytes;
        self.total_bytes -= ENTRY_SIZE + Arc::into_inner(entry).map_or(0, |_| bytes);
    }

    fn queue(&mut self, id: SubscriberId) -> &mut Queue {
        if id >= self.queues.len() {
            self.queues.resize_with(id + 1, Queue::default);
        }
        &mut self.queues[id]
    }

    fn note_progress(&mut self, id: SubscriberId) {
        let queue = &mut self.queues[id];
        // The total falls first, so that no other client is ended for bytes that are gone.
        self.counted.iter_mut().for_each(|counted| counted.set(self.total_bytes));
        queue.share.iter().for_each(|share| share.set(queue.bytes));
        if queue.entries.is_empty() || queue.taken >= self.limits.min_progress {
            (queue.behind_since, queue.taken) = (None, 0);
            self.full.remove(&id);
        }
        if queue.entries.capacity() > SMALL_QUEUE.max(queue.entries.len() * 3) {
            queue.entries.shrink_to(queue.entries.len() * 2);
        }
        if self.total_bytes + self.limits.min_progress <= self.limits.total_bytes {
            self.total_deadline = None;
        }
    }

    /// The bytes of all queues together, and of the largest.
    #[cfg(test)]
    pub fn bytes(&self) -> (usize, usize) {
        (self.total_bytes, self.queues.iter().map(|queue| queue.bytes).max().unwrap_or(0))
    }
}

fn size(notification: &Notification) -> usize {
    NOTIFICATION_OVERHEAD + notification.channel.len() + notification.payload.len()
}
