//! Lets a pool's replays take back their row locks and ids before other work gets a new connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How long other work waits for the replays, from when it first has a server again.
const MAX_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct ReplayOrder {
    /// It is written under the lock.
    replays: AtomicUsize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// When the first of the present replays was lost.
    since: Option<Instant>,
    until: Option<Instant>,
    waiters: Vec<Waker>,
}

/// A replay's claim to go first.
pub struct Precedence(Arc<ReplayOrder>);

impl ReplayOrder {
    pub fn claim(self: &Arc<Self>, now: Instant) -> Precedence {
        let mut state = self.state.lock();
        state.since.get_or_insert(now);
        self.replays.fetch_add(1, Ordering::Relaxed);
        Precedence(self.clone())
    }

    #[inline]
    pub fn has_replays(&self) -> bool {
        self.replays.load(Ordering::Relaxed) > 0
    }

    /// Until when other work must wait, on a connection that was `opened` then. One that has outlived the loss shows
    /// that there was no outage. `waker` is woken if the wait ends sooner.
    pub fn wait(&self, opened: Instant, waker: &Waker, now: Instant) -> Option<Instant> {
        let mut state = self.state.lock();
        state.since.filter(|since| *since <= opened)?;
        let until = Some(*state.until.get_or_insert(now + MAX_WAIT)).filter(|until| now < *until)?;
        state.waiters.push(waker.clone());
        Some(until)
    }
}

impl Drop for Precedence {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        if self.0.replays.fetch_sub(1, Ordering::Relaxed) == 1 {
            let waiters = std::mem::take(&mut *state).waiters;
            drop(state);
            waiters.into_iter().for_each(Waker::wake);
        }
    }
}
