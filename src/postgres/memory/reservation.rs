//! Memory of connections that have no session to end. Each use has a small part of the budget, and is refused past it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{Budget, Held, STEP};

/// Each use may take one of this many parts of the limit.
const PARTS: usize = 16;

#[derive(Clone, Copy)]
pub enum Use {
    /// The startup parameters and the password of a client that has not logged in.
    Login,
    /// The last replies to a client whose session is over.
    Closing,
    /// What a client has left on a server connection that is back in its pool.
    IdleConnection,
}

/// The bytes that are reserved, by use.
pub(super) type Allowances = [AtomicUsize; 3];

/// Dropping it gives the bytes back.
pub struct Reservation {
    budget: Arc<Budget>,
    usage: Use,
    bytes: usize,
}

impl Reservation {
    pub fn new(budget: &Arc<Budget>, usage: Use) -> Self {
        Self { budget: budget.clone(), usage, bytes: 0 }
    }

    /// Adds `bytes` if there is room, and says whether there was. There always is for less than a [`STEP`].
    #[must_use]
    pub fn grow(&mut self, bytes: usize) -> bool {
        if bytes < STEP {
            return true;
        }
        let most = self.budget.limit() / PARTS;
        let add = |taken: usize| taken.checked_add(bytes).filter(|sum| *sum <= most);
        let has_room = self.allowance().fetch_update(Relaxed, Relaxed, add).is_ok();
        if has_room {
            self.bytes += bytes;
            self.budget.change(Held::default(), Held::required(bytes));
        }
        has_room
    }

    fn allowance(&self) -> &AtomicUsize {
        &self.budget.allowances[self.usage as usize]
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.allowance().fetch_sub(self.bytes, Relaxed);
            self.budget.change(Held::required(self.bytes), Held::default());
        }
    }
}
