//! Waits until the synchronous standbys have the commits that a look-up found.
//!
//! A backend that is ended while it waits for them leaves its commit visible, so `committed` does not prove that.

use std::sync::Arc;

use tokio::sync::OwnedMutexGuard;

use super::Waiter;
use super::server::{Failure, Server};
use crate::postgres::continuity::{Finding, SynchronousCommit};
use crate::postgres::pool::Pool;

/// Goes on after its waiters have left, and keeps the `turn`, so that barriers cannot pile up on the server.
pub(super) async fn run(
    pool: Arc<Pool>,
    mut server: Server,
    level: SynchronousCommit,
    waiters: Vec<Waiter>,
    turn: OwnedMutexGuard<()>,
) {
    let outcome = server.replicate(level).await;
    drop(turn);
    for waiter in waiters {
        match outcome {
            Ok(()) => waiter.answer(Finding::Committed),
            // The next server may not have the commit.
            Err(Failure::Transient) => pool.enqueue(waiter),
            Err(Failure::Final(why)) => waiter.answer(Finding::Unknown(why)),
        }
    }
    pool.look_ups.wake.notify_one();
    server.close().await;
}
