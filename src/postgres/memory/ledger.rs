//! The clients that hold enough memory to be counted, and the choice of those that must give some up.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicUsize};
use std::task::Waker;

use super::Held;

/// What the budget wants of a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Keep,
    DropOptional,
    /// It may first wait a moment for the answers to the requests that it has sent.
    End,
    EndNow,
}

#[derive(Default)]
pub(super) struct Ledger {
    /// By address.
    entries: HashMap<usize, Arc<Entry>>,
    /// The clients that have been told to end, and still hold their memory.
    ending: Vec<Arc<Entry>>,
}

/// One client, whose task writes what it holds without taking the ledger's lock.
pub(super) struct Entry {
    required: AtomicUsize,
    optional: AtomicUsize,
    /// What it holds together with other clients. The total has that only once.
    shared: AtomicUsize,
    verdict: AtomicU8,
    waker: Waker,
}

impl Ledger {
    pub fn open(&mut self, waker: Waker) -> Arc<Entry> {
        let (required, optional, shared, verdict) = Default::default();
        let entry = Arc::new(Entry { required, optional, shared, verdict, waker });
        self.entries.insert(Arc::as_ptr(&entry).addr(), entry.clone());
        entry
    }

    pub fn close(&mut self, entry: &Arc<Entry>) {
        self.entries.remove(&Arc::as_ptr(entry).addr());
        self.ending.retain(|other| !Arc::ptr_eq(other, entry));
    }

    /// Gives the verdicts that bring `used` within `limit`. Says whether any client must end at once.
    pub fn enforce(&mut self, used: Held, limit: usize) -> bool {
        if used.optional > 0 && used.total() > limit {
            let holders = self.entries.values().filter(|entry| entry.held().optional > 0);
            holders.for_each(|entry| entry.tell(Verdict::DropOptional));
        }
        // Optional bytes are as good as free, so they cost no client its session.
        let mut staying = used.required.saturating_sub(self.ending.iter().map(|entry| entry.size()).sum());
        while staying > limit
            && let Some(largest) = self.largest()
        {
            staying = staying.saturating_sub(largest.size());
            largest.tell(Verdict::End);
            self.ending.push(largest);
        }
        let is_urgent = used.required.saturating_sub(limit) > limit / 8 && !self.ending.is_empty();
        if is_urgent {
            self.ending.iter().for_each(|entry| entry.tell(Verdict::EndNow));
        }
        is_urgent
    }

    fn largest(&self) -> Option<Arc<Entry>> {
        let staying = self.entries.values().filter(|entry| entry.verdict() < Verdict::End && entry.size() > 0);
        staying.max_by_key(|entry| entry.size()).cloned()
    }
}

impl Entry {
    #[inline]
    pub fn held(&self) -> Held {
        Held { required: self.required.load(Relaxed), optional: self.optional.load(Relaxed) }
    }

    pub fn set_held(&self, held: Held) {
        self.required.store(held.required, Relaxed);
        self.optional.store(held.optional, Relaxed);
    }

    pub fn set_shared(&self, bytes: usize) {
        self.shared.store(bytes, Relaxed);
    }

    /// The most that ending the client can free.
    pub fn size(&self) -> usize {
        self.required.load(Relaxed) + self.shared.load(Relaxed)
    }

    #[inline]
    pub fn verdict(&self) -> Verdict {
        match self.verdict.load(Relaxed) {
            0 => Verdict::Keep,
            1 => Verdict::DropOptional,
            2 => Verdict::End,
            _ => Verdict::EndNow,
        }
    }

    /// A request for optional bytes is given once. A client that must end stays so.
    pub fn take_verdict(&self) -> Verdict {
        let verdict = self.verdict();
        if verdict == Verdict::DropOptional {
            let _ = self.verdict.compare_exchange(verdict as u8, Verdict::Keep as u8, Relaxed, Relaxed);
        }
        verdict
    }

    fn tell(&self, verdict: Verdict) {
        if self.verdict.fetch_max(verdict as u8, Relaxed) < verdict as u8 {
            self.waker.wake_by_ref();
        }
    }
}
