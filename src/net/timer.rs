//! A timer for deadlines that move with every message and almost never pass.

use std::mem;
use std::pin::{Pin, pin};
use std::task::Context;
use std::time::{Duration, Instant};

use tokio::task::unconstrained;
use tokio::time::{Sleep, sleep_until};

/// The timer is reset only when it has fired or a deadline is earlier. So it may fire early, and the caller checks the
/// time. One task must do all the polling, until [`Self::release`].
#[derive(Default)]
pub struct Timer(Option<Box<Set>>);

struct Set {
    deadline: Instant,
    sleep: Pin<Box<Sleep>>,
    /// It wakes the task that polls it.
    has_waker: bool,
}

impl Timer {
    /// Whether it has fired. If not, the task is woken no later than `deadline`.
    #[inline]
    pub fn poll(&mut self, cx: &mut Context<'_>, deadline: Option<Instant>) -> bool {
        let Some(deadline) = deadline else { return false };
        let set = match &mut self.0 {
            Some(set) if set.deadline <= deadline => set,
            unfit => unfit.insert(Box::new(Set {
                deadline,
                sleep: Box::pin(sleep_until(deadline.into())),
                has_waker: false,
            })),
        };
        let has_fired = match mem::replace(&mut set.has_waker, true) {
            true => set.sleep.is_elapsed(),
            // Without `unconstrained`, a task that is out of budget would not register the timer.
            false => pin!(unconstrained(set.sleep.as_mut())).poll(cx).is_ready(),
        };
        if has_fired {
            self.0 = None;
        }
        has_fired
    }

    /// Lets another task poll it from now on.
    #[inline]
    pub fn release(&mut self) {
        self.0.iter_mut().for_each(|set| set.has_waker = false);
    }
}

/// Runs `future` until `deadline`, if there is one.
pub async fn until<T>(deadline: Option<Instant>, future: impl Future<Output = T>) -> Option<T> {
    match deadline {
        Some(deadline) => tokio::time::timeout_at(deadline.into(), future).await.ok(),
        None => Some(future.await),
    }
}

/// Runs `future` for at most `limit`, if there is one.
pub async fn within<T>(limit: Option<Duration>, future: impl Future<Output = T>) -> Option<T> {
    until(limit.map(|limit| Instant::now() + limit), future).await
}

/// Runs `work` to its end, and holds `guard` for no more than `limit` of that time.
pub fn holding<T>(guard: impl Sized, limit: Duration, work: impl Future<Output = T>) -> impl Future<Output = T> {
    // An `async fn` would have room for `work` twice, at each level of nesting.
    let mut work = Box::pin(work);
    async move {
        if let Ok(outcome) = tokio::time::timeout(limit, &mut work).await {
            return outcome;
        }
        drop(guard);
        work.await
    }
}
