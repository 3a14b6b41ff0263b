//! A request of riprap's own for a connection, at the front of a pool's queue.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::{GrantMailbox, Lease, Pool};
use crate::net::Mailbox;
use crate::postgres::session::{CheckoutRequest, CloseReason};
use crate::postgres::signal::Fault;

const RETRY: Duration = Duration::from_millis(50);
/// Asking a pool whose login the server denies makes it try that login again.
const RETRY_DENIED: Duration = Duration::from_secs(5);

/// Asks again after each refusal. Dropping it leaves the queue, and closes a connection that was granted meanwhile.
pub(super) struct LeaseRequest {
    pool: Arc<Pool>,
    grants: GrantMailbox,
    /// `None` while it is in the queue.
    ask_at: Option<Instant>,
}

impl LeaseRequest {
    /// The calling task is woken when the pool answers.
    pub async fn new(pool: Arc<Pool>) -> Self {
        Self { pool, grants: Mailbox::new().await, ask_at: Some(Instant::now()) }
    }

    /// The pool's next answer. Call it in the task that made the request.
    pub async fn answer(&mut self) -> Result<Lease, Fault> {
        poll_fn(|_| self.poll(Instant::now()).map_or(Poll::Pending, Poll::Ready)).await
    }

    pub fn poll(&mut self, now: Instant) -> Option<Result<Lease, Fault>> {
        if self.ask_at.take_if(|at| *at <= now).is_some() {
            // It goes first, because the clients in the queue may be waiting for those that wait for it.
            let (_, first) = self.pool.pools.update(|scheduler, _| scheduler.pool_counts(self.pool.id));
            let since = first.and_then(|first| first.checked_sub(Duration::from_nanos(1))).unwrap_or(now);
            let checkout = CheckoutRequest { since, opened_after: None, client: 0, settings: 0 };
            if let Some(lease) = self.pool.acquire(checkout, &self.grants, now) {
                return self.unless_reserved(lease, now).map(Ok).or_else(|| self.poll(now));
            }
        }
        let answer = match self.grants.take()? {
            Ok(lease) => match self.unless_reserved(lease, now) {
                Some(lease) => Ok(lease),
                None => return self.poll(now),
            },
            Err(fault) => Err(*fault),
        };
        self.ask_at = Some(now + if matches!(answer, Err(Fault::Plain(_))) { RETRY_DENIED } else { RETRY });
        Some(answer)
    }

    /// A connection whose process id stands for a client is closed, and another asked for.
    fn unless_reserved(&mut self, lease: Lease, now: Instant) -> Option<Lease> {
        if !lease.connection.excludes(0) {
            return Some(lease);
        }
        lease.socket.close(CloseReason::Unusable);
        self.ask_at = Some(now);
        None
    }
}

impl Drop for LeaseRequest {
    fn drop(&mut self) {
        self.pool.withdraw(&self.grants);
    }
}
