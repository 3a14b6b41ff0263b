//! A timer for deadlines that move with every message and almost never pass.

use std::pin::Pin;
use std::task::Context;
use std::time::{Duration, Instant};

use tokio::time::{Sleep, sleep_until};

/// The timer is reset only when it has fired or a deadline is earlier. So it may fire early, and the caller checks the
/// time. One task must do all the polling.
#[derive(Default)]
pub struct Timer(Option<(Instant, Pin<Box<Sleep>>)>);

impl Timer {
    /// Whether it has fired. If not, the task is woken no later than `deadline`.
    #[inline]
    pub fn poll(&mut self, cx: &mut Context<'_>, deadline: Option<Instant>) -> bool {
        let Some(deadline) = deadline else { return false };
        let has_fired = match &self.0 {
            Some((set_for, sleep)) if *set_for <= deadline => sleep.is_elapsed(),
            _ => {
                // Without `unconstrained`, a task that is out of budget would not register the timer.
                let (_, sleep) = self.0.insert((deadline, Box::pin(sleep_until(deadline.into()))));
                std::pin::pin!(tokio::task::unconstrained(sleep)).poll(cx).is_ready()
            }
        };
        if has_fired {
            self.0 = None;
        }
        has_fired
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
