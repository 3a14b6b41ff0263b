//! Accepting clients, so that those whom nobody knows yet can take neither all places nor all descriptors.

use std::convert::Infallible;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use rlimit::Resource;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

/// Connections beyond `max_clients` that may be logging in, being refused or cancelling.
const MAX_STRANGERS: usize = 4096;
/// How many may use spare descriptors, to be told that there is no room.
const MAX_SURPLUS: usize = 8;
/// How long a stranger may keep riprap waiting when its place is wanted.
const GRACE: Duration = Duration::from_secs(1);
/// A crowd that is logging in frees a place sooner than this.
const STANDSTILL: Duration = Duration::from_millis(100);

/// A connection's place until it is logged in or gone.
pub struct Stranger {
    /// There are descriptors enough for it to stay.
    pub has_room: bool,
    crowding: Arc<Notify>,
    _place: OwnedSemaphorePermit,
}

impl Stranger {
    /// Waits for something that is up to the peer: for `patience`, or less if its place is wanted.
    pub async fn wait<T>(&self, patience: Duration, peer: impl Future<Output = T>) -> Option<T> {
        let mut peer = pin!(peer);
        if let Ok(outcome) = timeout(GRACE, &mut peer).await {
            return Some(outcome);
        }
        tokio::select! {
            biased;
            outcome = timeout(patience.saturating_sub(GRACE), peer) => outcome.ok(),
            () = self.crowding.notified() => None,
        }
    }
}

/// Runs `serve` as a task for each client, which will open `more_sockets` of its own.
pub async fn accept<Task: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    more_sockets: usize,
    serve: impl Fn(TcpStream, IpAddr, Stranger) -> Task,
) -> Infallible {
    let [places, surplus] = [MAX_STRANGERS, MAX_SURPLUS].map(|count| Arc::new(Semaphore::new(count)));
    let crowding = Arc::new(Notify::new());
    loop {
        let (socket, address) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!(%error, "could not accept a client");
                crowding.notify_waiters();
                sleep(STANDSTILL).await;
                continue;
            }
        };
        let has_room = leaves_spare(&socket, more_sockets * (MAX_STRANGERS - places.available_permits()));
        if !has_room {
            crowding.notify_waiters();
        }
        let _place = take_place(if has_room { &places } else { &surplus }, &crowding).await;
        tokio::spawn(serve(socket, address.ip(), Stranger { has_room, crowding: crowding.clone(), _place }));
    }
}

async fn take_place(places: &Arc<Semaphore>, crowding: &Notify) -> OwnedSemaphorePermit {
    loop {
        match timeout(STANDSTILL, places.clone().acquire_owned()).await {
            Ok(Ok(place)) => return place,
            _ => crowding.notify_waiters(),
        }
    }
}

/// Whether descriptors are left for servers and the admin listener, beside those `promised`.
/// The kernel gives out the lowest that is free, so all below this socket's are in use.
fn leaves_spare(socket: &TcpStream, promised: usize) -> bool {
    let limit = Resource::NOFILE.get_soft().unwrap_or(u64::MAX);
    let spare = (limit / 8).clamp(32, 512);
    u64::from(socket.as_raw_fd().unsigned_abs()) + promised as u64 + spare < limit
}
