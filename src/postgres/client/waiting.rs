//! A login's wait for a server, which a pause or an outage can make long.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::shared::Shared;
use crate::net::Socket;
use crate::postgres::pool::Pool;
use crate::postgres::signal::Fault;
use crate::postgres::wire::{Notice, SqlState};

/// Unread bytes keep the socket ready, so a hang-up cannot be awaited. It is polled this often.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Runs `request` on `pool`, and again if a reload moves the pool. Fails if the client hangs up, so
/// that a driver that keeps reconnecting cannot use up the pending logins.
pub(super) async fn run<Response: Future>(
    shared: &Shared,
    client: &Socket,
    pool: &mut Arc<Pool>,
    request: impl Fn(Arc<Pool>) -> Response,
) -> Result<Response::Output, Fault> {
    let began = Instant::now();
    let gone = || Notice::fatal(SqlState::CONNECTION_FAILURE, "the client hung up while it waited").into();
    loop {
        *pool = tokio::select! {
            biased;
            answer = request(pool.clone()) => {
                // The requests that it sent behind its login must not run either.
                return if began.elapsed() >= POLL_INTERVAL && client.has_hung_up() { Err(gone()) } else { Ok(answer) };
            }
            successor = moved(shared, pool) => successor,
            () = hung_up(client) => return Err(gone()),
        };
    }
}

async fn moved(shared: &Shared, pool: &Pool) -> Arc<Pool> {
    let mut control = shared.watch();
    loop {
        let successor = shared.clusters.pool(&pool.key);
        if !successor.shares_connections_with(pool) {
            return successor;
        }
        let _ = control.changed().await;
    }
}

async fn hung_up(client: &Socket) {
    sleep(POLL_INTERVAL).await;
    while !client.has_hung_up() {
        sleep(POLL_INTERVAL).await;
    }
}
