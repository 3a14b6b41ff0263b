//! `max_clients`, which a reload can change, and which a shutdown waits to see empty.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::watch;

#[derive(Default)]
pub struct Seats {
    /// 0 is no limit.
    limit: AtomicUsize,
    taken: watch::Sender<usize>,
}

/// Given back when dropped.
pub struct Seat(watch::Sender<usize>);

impl Seats {
    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
    }

    pub fn taken(&self) -> usize {
        *self.taken.borrow()
    }

    pub fn are_all_taken(&self) -> bool {
        (1..=self.taken()).contains(&self.limit())
    }

    pub fn take(&self) -> Option<Seat> {
        let limit = self.limit();
        let is_free = self.taken.send_if_modified(|taken| {
            let is_free = limit == 0 || *taken < limit;
            *taken += usize::from(is_free);
            is_free
        });
        is_free.then(|| Seat(self.taken.clone()))
    }

    pub async fn emptied(&self) {
        // This fails only without a sender, and here is one.
        let _ = self.taken.subscribe().wait_for(|&taken| taken == 0).await;
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.send_modify(|taken| *taken -= 1);
    }
}
