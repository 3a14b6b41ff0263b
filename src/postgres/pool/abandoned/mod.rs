//! Backends that riprap has given up on. Each counts toward the caps until its server shows that it has ended, has
//! restarted, or is no longer the one in use.

mod backends;
#[cfg(test)]
mod simulation;

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) use backends::{AbandonedBackends, BackendId, Cancel};
use futures_util::future::{join, join_all, maybe_done};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::Pool;
use super::lease::Slot;
use super::scheduler::PoolId;
use crate::postgres::cluster::{Activity, Connection, DialError, Identity, Peer, Process, Wanted};
use crate::postgres::wire::backend::CancelKey;

/// A backend that has been signalled is asked about again on the same connection, after these pauses.
const FOLLOW_UPS: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(40)];
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// Terminating a backend needs a login. If that fails or takes this long, a cancel request is all that is left.
const TERMINATE_TIMEOUT: Duration = Duration::from_secs(2);

/// A backend as it is handed over.
pub(super) struct AbandonedBackend {
    pub slot: Slot,
    pub server: Identity,
    pub process: Option<Process>,
    pub peer: Peer,
    pub key: CancelKey,
    pub cancel: Cancel,
    pub is_finishing: bool,
}

#[derive(Default)]
pub(super) struct Abandoned(Mutex<AbandonedBackends<Share>>);

struct Share {
    backend: AbandonedBackend,
    /// Owns the socket.
    _reader: AbortOnDropHandle<()>,
}

impl Abandoned {
    /// `read_to_end` makes the task that reports the end of the socket to [`Self::socket_closed`].
    pub fn add<F>(&self, backend: AbandonedBackend, read_to_end: impl FnOnce(BackendId) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let AbandonedBackend { process, cancel, is_finishing, .. } = backend;
        self.0.lock().add((backend.slot.pool(), process), cancel, is_finishing, Instant::now(), |id| Share {
            backend,
            _reader: AbortOnDropHandle::new(tokio::spawn(read_to_end(id))),
        });
    }

    pub fn socket_closed(&self, id: BackendId) {
        self.0.lock().socket_closed(id, Instant::now());
    }

    pub fn is_any_finishing(&self, is_wanted: impl Fn(PoolId) -> bool) -> bool {
        self.0.lock().is_any_finishing(is_wanted, Instant::now())
    }

    /// Frees the shares of the backends that have ended, or whose server `is_elsewhere`.
    pub fn free_ended(&self, is_elsewhere: impl Fn(&Identity) -> bool) {
        let ended = self.0.lock().take_ended(|share| is_elsewhere(&share.backend.server));
        drop(ended);
    }

    /// The pools for which [`Self::inspect`] must now be called.
    pub fn begin_inspections(&self, is_paused: bool, now: Instant) -> Vec<PoolId> {
        self.0.lock().begin_inspections(is_paused, now)
    }

    /// Asks each server about a pool's backends there, on a short-lived connection beyond the cap.
    pub async fn inspect(&self, pool: Arc<Pool>) {
        let (began, mut servers) = (Instant::now(), Vec::<Identity>::new());
        for Share { backend, .. } in self.0.lock().shares(pool.id) {
            if !servers.iter().any(|known| known.is_same_server(&backend.server)) {
                servers.push(backend.server.clone());
            }
        }
        let inspections = join_all(servers.iter().map(|server| self.inspect_at(server, &pool, began)));
        let mut inspections = pin!(maybe_done(pool.beyond_cap(inspections)));
        let _ = timeout(TERMINATE_TIMEOUT, inspections.as_mut()).await;
        let cancels = Vec::from_iter(self.0.lock().not_terminated(pool.id, began).map(Share::cancel_request));
        join(inspections, send_cancels(&pool, cancels)).await;
        self.0.lock().end_inspection(pool.id, began, Instant::now());
    }

    async fn inspect_at(&self, server: &Identity, pool: &Pool, began: Instant) {
        match pool.pools.cluster.connect_despite_pause(&pool.probe_login(), Wanted::Server(server)).await {
            Ok(mut connection) => {
                let _ = timeout(ANSWER_TIMEOUT, self.ask(pool, &mut connection)).await;
                connection.close().await;
            }
            Err(error) if error.is_transient() => {}
            // The pool cannot replace them while its login is refused, so their sockets are evidence enough.
            Err(_) => {
                let mut backends = self.0.lock();
                let inquiry = backends.inquiry(pool.id, |it| it.backend.server.is_same_server(server), began, began);
                backends.answered(&inquiry, &Activity::default(), Instant::now());
            }
        }
    }

    async fn ask(&self, pool: &Pool, connection: &mut Connection) -> Result<(), DialError> {
        let (cluster, mut follow_ups, began) = (&pool.pools.cluster, FOLLOW_UPS.into_iter(), Instant::now());
        self.free_ended(|server| !cluster.is_in_use(server));
        while cluster.is_in_use(&connection.identity) {
            let is_here = |share: &Share| share.backend.server.is_same_server(&connection.identity);
            let inquiry = self.0.lock().inquiry(pool.id, is_here, began, Instant::now());
            if inquiry.is_empty() {
                break;
            }
            let activity = connection.activity(&inquiry.backends).await?;
            let cancels: Vec<_> = (self.0.lock().answered(&inquiry, &activity, Instant::now()).into_iter())
                .map(Share::cancel_request)
                .collect();
            let has_signalled = !cancels.is_empty() || inquiry.backends.iter().any(|(_, signal)| signal.is_some());
            send_cancels(pool, cancels).await;
            let Some(pause) = follow_ups.next().filter(|_| has_signalled) else { break };
            sleep(pause).await;
        }
        Ok(())
    }
}

impl Share {
    fn cancel_request(&self) -> (Peer, CancelKey) {
        (self.backend.peer.clone(), self.backend.key)
    }
}

async fn send_cancels(pool: &Pool, cancels: Vec<(Peer, CancelKey)>) {
    let dialler = pool.pools.cluster.dialler();
    join_all(cancels.into_iter().map(|(peer, key)| dialler.cancel(peer, key))).await;
}
