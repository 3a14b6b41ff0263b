//! One connection beyond the caps, for a client that waits to cancel or terminate another. Its target may hold the last.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{GrantMailbox, Lease, Pool};

/// How long the client waits for an ordinary connection first, and between tries.
const WAIT: Duration = Duration::from_millis(100);

/// Serves the wait that began at `since`, unless the pool does. The pool is back within its caps at its next release.
pub async fn overflow(pool: Arc<Pool>, grants: GrantMailbox, since: Instant) {
    let (id, pools) = (pool.id, &pool.pools);
    let is_client = |waiter: &GrantMailbox| Arc::ptr_eq(waiter, &grants);
    loop {
        tokio::time::sleep(WAIT).await;
        match pools.update(|scheduler, _| scheduler.start_overflow(id, is_client, since)) {
            None => return,
            Some(false) => {}
            Some(true) => break,
        }
    }
    let dialled = pool.within(Instant::now(), pool.dial()).await;
    let connection = dialled.and_then(|(_, outcome)| outcome.ok().flatten());
    let lease = connection.map(|(connection, defaults)| Lease::new(connection, defaults, &pool));
    pools.update(|scheduler, commands| scheduler.end_overflow(id, is_client, lease, Instant::now(), commands));
}
