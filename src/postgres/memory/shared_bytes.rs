//! Memory that several clients hold together, and that counts once.

use std::mem;
use std::sync::Arc;

use super::account::counted;
use super::{Budget, Held};

/// Dropping it gives the bytes back.
pub struct SharedBytes {
    budget: Arc<Budget>,
    counted: usize,
}

impl SharedBytes {
    pub(super) fn new(budget: Arc<Budget>) -> Self {
        Self { budget, counted: 0 }
    }

    /// Each client's [`Share`](super::Share) must be up to date, because this may end the largest.
    pub fn set(&mut self, bytes: usize) {
        let after = counted(self.counted, bytes);
        let before = mem::replace(&mut self.counted, after);
        if after != before {
            self.budget.change(Held::required(before), Held::required(after));
        }
    }
}

impl Drop for SharedBytes {
    fn drop(&mut self) {
        self.set(0);
    }
}
