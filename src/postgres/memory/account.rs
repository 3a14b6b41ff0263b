//! One client's part of the budget.

use std::sync::Arc;
use std::task::Waker;

use super::ledger::Entry;
use super::{Budget, STEP, SharedBytes, Verdict};

/// A number of bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Held {
    pub required: usize,
    /// What the client can give up and go on.
    pub optional: usize,
}

/// Dropping it gives everything back.
pub struct Account {
    budget: Arc<Budget>,
    /// `None` until the client has held a [`STEP`].
    entry: Option<Arc<Entry>>,
}

/// Says how much of some [`SharedBytes`] one client holds.
pub struct Share {
    budget: Arc<Budget>,
    entry: Arc<Entry>,
}

impl Held {
    #[inline]
    pub fn total(self) -> usize {
        self.required + self.optional
    }

    pub(super) fn required(required: usize) -> Self {
        Self { required, optional: 0 }
    }
}

impl Account {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self { budget, entry: None }
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    /// Whether the client may take this many more `optional` bytes. They are counted at its next [`Self::report`].
    #[inline]
    pub fn has_room_for(&self, optional: usize) -> bool {
        self.budget.has_room_for(optional)
    }

    /// Whether the client may take bytes that it could do without, but cannot give back.
    pub fn has_plenty_for(&self, bytes: usize) -> bool {
        self.budget.used().saturating_add(bytes) <= self.budget.limit() / 8
    }

    /// How many bytes the client may add to a buffer in one go, and keep the budget half empty. A buffer grows by doubling.
    pub fn burst(&self) -> usize {
        (self.budget.limit() / 2).saturating_sub(self.budget.used()) / 2
    }

    /// Notes what the client holds now. `waker` is woken if a later report will have another verdict than `Keep`.
    #[inline]
    pub fn report(&mut self, held: Held, waker: &Waker) -> Verdict {
        if self.entry.is_none() && held.total() < STEP { Verdict::Keep } else { self.count(held, waker) }
    }

    fn count(&mut self, held: Held, waker: &Waker) -> Verdict {
        let entry = self.entry.get_or_insert_with(|| self.budget.ledger.lock().open(waker.clone()));
        let before = entry.held();
        let after = Held {
            required: counted(before.required, held.required),
            optional: counted(before.optional, held.optional),
        };
        if after != before {
            entry.set_held(after);
            self.budget.change(before, after);
        }
        entry.take_verdict()
    }

    pub fn share(&mut self, waker: &Waker) -> Share {
        let entry = self.entry.get_or_insert_with(|| self.budget.ledger.lock().open(waker.clone()));
        Share { budget: self.budget.clone(), entry: entry.clone() }
    }

    /// Whether the budget has told the client to end.
    pub fn must_end(&self) -> bool {
        self.entry.as_ref().is_some_and(|entry| entry.verdict() >= Verdict::End)
    }

    /// What the client was last known to hold, apart from optional bytes.
    pub fn size(&self) -> usize {
        self.entry.as_ref().map_or(0, |entry| entry.size())
    }

    /// The client has freed all that it held.
    pub fn clear(&mut self) {
        let Some(entry) = self.entry.take() else { return };
        self.budget.close(&entry);
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.clear();
    }
}

impl Share {
    pub fn set(&self, bytes: usize) {
        self.entry.set_shared(bytes);
    }

    /// An empty count in the same budget.
    pub fn new_total(&self) -> SharedBytes {
        SharedBytes::new(self.budget.clone())
    }
}

/// What is counted for something that was counted as `before`, and now holds `bytes`.
pub(super) fn counted(before: usize, bytes: usize) -> usize {
    match bytes {
        ..STEP => 0,
        _ if bytes.abs_diff(before) < STEP => before,
        _ => bytes,
    }
}
