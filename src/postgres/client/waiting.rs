//! A login's wait for a server, which a pause or an outage can make long.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::sleep;

use super::Shared;
use crate::postgres::pool::Pool;
use crate::postgres::signal::Fault;
use crate::postgres::wire::{Notice, SqlState};

/// Readiness cannot be awaited while the client's early bytes lie unread, so it is looked at this often.
const GLANCE: Duration = Duration::from_secs(1);

/// Puts `question` to `pool`, and again to its successor if a reload moves it to other servers.
/// It fails if the client hangs up, so that a driver which keeps trying cannot take every place.
pub(super) async fn ask<Answer: Future>(
    shared: &Shared,
    client: &TcpStream,
    pool: &mut Arc<Pool>,
    question: impl Fn(Arc<Pool>) -> Answer,
) -> Result<Answer::Output, Fault> {
    loop {
        *pool = tokio::select! {
            biased;
            answer = question(pool.clone()) => return Ok(answer),
            successor = moved(shared, pool) => successor,
            () = hung_up(client) => {
                return Err(Notice::fatal(SqlState::CONNECTION_FAILURE, "the client hung up while it waited").into());
            }
        };
    }
}

async fn moved(shared: &Shared, pool: &Pool) -> Arc<Pool> {
    let mut regime = shared.watch();
    loop {
        let successor = shared.clusters.pool(&pool.key);
        if !Arc::ptr_eq(&successor.pools, &pool.pools) {
            return successor;
        }
        let _ = regime.changed().await;
    }
}

async fn hung_up(client: &TcpStream) {
    loop {
        sleep(GLANCE).await;
        if client.ready(Interest::READABLE).await.ok().is_none_or(|ready| ready.is_read_closed()) {
            return;
        }
    }
}
