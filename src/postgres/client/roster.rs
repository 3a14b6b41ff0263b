//! The clients that are logged in, and the keys with which their statements can be cancelled.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use metrics::Gauge;
use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::sync::oneshot;

use crate::net::Mailbox;
use crate::postgres::auth::random;
use crate::postgres::wire::backend::CancelKey;

/// Process ids start above any that a server has, so that a notification's is never mistaken.
pub(super) const PIDS: std::ops::RangeInclusive<i32> = 1 << 30..=i32::MAX;

/// A request to cancel. Whoever made it waits until this is dropped.
pub type Cancel = oneshot::Sender<()>;

pub struct Roster {
    clients: Mutex<HashMap<i32, Listing>>,
    last_id: AtomicU64,
    gauge: Gauge,
}

struct Listing {
    secret: i32,
    /// A replication stream has no end to wait for, and a commit that is waited for may need it.
    is_stream: bool,
    cancels: Arc<Mailbox<Cancel>>,
}

/// A client's place on the roster, until it is dropped.
pub struct Seat {
    roster: Arc<Roster>,
    pub id: u64,
    pub key: CancelKey,
    pub cancels: Arc<Mailbox<Cancel>>,
}

impl Roster {
    pub(super) fn new() -> Self {
        Self {
            clients: Mutex::default(),
            last_id: AtomicU64::new(0),
            gauge: metrics::gauge!("riprap_postgres_clients"),
        }
    }

    /// A seat for the calling task, unless `max_clients` are taken. 0 is no cap.
    pub async fn seat(self: &Arc<Self>, max_clients: usize, is_stream: bool) -> Option<Seat> {
        let (cancels, secret) = (Mailbox::new().await, i32::from_ne_bytes(random()));
        let mut clients = self.clients.lock();
        while max_clients == 0 || clients.len() < max_clients {
            let pid = fastrand::i32(PIDS);
            if let Entry::Vacant(place) = clients.entry(pid) {
                place.insert(Listing { secret, is_stream, cancels: cancels.clone() });
                self.gauge.increment(1);
                let id = self.last_id.fetch_add(1, Ordering::Relaxed);
                return Some(Seat { roster: self.clone(), id, key: CancelKey { pid, secret }, cancels });
            }
        }
        None
    }

    pub fn is_full(&self, max_clients: usize) -> bool {
        (1..=self.count()).contains(&max_clients)
    }

    pub fn count(&self) -> usize {
        self.clients.lock().len()
    }

    /// Whether no client is left that a shutdown waits for.
    pub fn is_drained(&self) -> bool {
        self.clients.lock().values().all(|listing| listing.is_stream)
    }

    pub(super) fn wake_all(&self) {
        self.clients.lock().values().for_each(|listing| listing.cancels.wake());
    }

    /// Says whether the key is known, once the cancel can no longer hit anything: the client may then go on.
    pub async fn cancel(&self, key: CancelKey) -> bool {
        let (request, ended) = oneshot::channel();
        match self.clients.lock().get(&key.pid) {
            Some(listing) if bool::from(listing.secret.ct_eq(&key.secret)) => listing.cancels.put(request),
            _ => return false,
        }
        let _ = ended.await;
        true
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.roster.clients.lock().remove(&self.key.pid);
        self.roster.gauge.decrement(1);
    }
}
