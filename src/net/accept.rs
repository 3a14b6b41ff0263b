//! Accepts clients, and limits those that have not logged in, so that they cannot use up the descriptors.

use std::convert::Infallible;
use std::os::fd::{AsFd, AsRawFd};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use rlimit::Resource;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{ClientAddress, Incoming, Socket};

/// Connections beyond `max_clients` that may be logging in, being refused or cancelling.
const MAX_PENDING: usize = 4096;
/// How many may use spare descriptors, to be told that there is no room.
const MAX_SURPLUS: usize = 8;
/// How long a pending login may stall before it is dropped to make room.
const GRACE: Duration = Duration::from_secs(1);
/// If no permit comes free for this long, the pending logins are stalled and not merely many.
const STALLED: Duration = Duration::from_millis(100);

/// A connection's permit until it has logged in or left.
pub struct PendingLogin {
    /// There are enough descriptors for the connection to stay.
    pub has_room: bool,
    /// No listener of its service can be reached from another host.
    pub is_local_only: bool,
    evict: Arc<Notify>,
    _permit: OwnedSemaphorePermit,
    _token: TaskTrackerToken,
}

impl PendingLogin {
    /// Waits for the peer for up to `limit`, or less if other connections need the permit.
    pub async fn wait<T>(&self, limit: Duration, peer: impl Future<Output = T>) -> Option<T> {
        let mut peer = pin!(peer);
        if let Ok(outcome) = timeout(GRACE, &mut peer).await {
            return Some(outcome);
        }
        tokio::select! {
            biased;
            outcome = timeout(limit.saturating_sub(GRACE), peer) => outcome.ok(),
            () = self.evict.notified() => None,
        }
    }
}

/// Runs `serve` as a task for each client, which will open `more_sockets` of its own.
pub async fn accept<Task: Future<Output = ()> + Send + 'static>(
    mut incoming: Incoming,
    more_sockets: usize,
    serve: impl Fn(Socket, ClientAddress, PendingLogin) -> Task,
) -> Infallible {
    let [permits, surplus] = [MAX_PENDING, MAX_SURPLUS].map(|count| Arc::new(Semaphore::new(count)));
    let evict = Arc::new(Notify::new());
    let (is_local_only, token) = (incoming.is_local_only(), incoming.token());
    while let Some(accepted) = incoming.next().await {
        let (socket, address) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!(%error, "could not accept a client");
                evict.notify_waiters();
                sleep(STALLED).await;
                continue;
            }
        };
        let has_room = leaves_spare(&socket, more_sockets * (MAX_PENDING - permits.available_permits()));
        if !has_room {
            evict.notify_waiters();
        }
        let _permit = take_permit(if has_room { &permits } else { &surplus }, &evict).await;
        let pending = PendingLogin { has_room, is_local_only, evict: evict.clone(), _permit, _token: token.clone() };
        tokio::spawn(serve(socket, address, pending));
    }
    drop((incoming, token));
    std::future::pending().await
}

async fn take_permit(permits: &Arc<Semaphore>, evict: &Notify) -> OwnedSemaphorePermit {
    loop {
        match timeout(STALLED, permits.clone().acquire_owned()).await {
            Ok(Ok(permit)) => return permit,
            _ => evict.notify_waiters(),
        }
    }
}

/// Whether descriptors are left for servers and the admin listener, besides the `promised` ones. The kernel gives out
/// the lowest free descriptor, so all below this socket's are in use.
fn leaves_spare(socket: &Socket, promised: usize) -> bool {
    let limit = Resource::NOFILE.get_soft().unwrap_or(u64::MAX);
    let spare = (limit / 8).clamp(32, 512);
    u64::from(socket.as_fd().as_raw_fd().unsigned_abs()) + promised as u64 + spare < limit
}
