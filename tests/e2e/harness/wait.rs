//! Waits that fail the test instead of hanging it.

use std::time::Duration;

use tokio::time::{sleep, timeout};

/// How long anything may take. Generous, since only a failing test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Awaits `future`, and panics naming `what` if it outlasts [`PATIENCE`].
pub async fn within<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("waited {PATIENCE:?} in vain for: {what}"))
}

/// Polls `find` until it gives a value.
pub async fn eventually<T>(what: &str, mut find: impl AsyncFnMut() -> Option<T>) -> T {
    within(what, async {
        loop {
            match find().await {
                Some(found) => return found,
                None => sleep(Duration::from_millis(10)).await,
            }
        }
    })
    .await
}

/// Polls `condition` until it holds.
pub async fn wait_until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    eventually(what, async || condition().await.then_some(())).await;
}
