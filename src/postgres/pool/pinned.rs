//! Which of a pool's clients are pinned, and why.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::health::Timestamp;
use crate::net::ClientAddress;

const WARNING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct PinnedClients {
    clients: BTreeMap<i32, PinnedClient>,
    warned: Option<Instant>,
}

#[derive(Clone, Serialize)]
pub(super) struct PinnedClient {
    pid: i32,
    address: ClientAddress,
    reason: String,
    since: Timestamp,
}

impl PinnedClients {
    /// Adds a client or updates its reason, and says whether the client is new.
    pub fn insert(&mut self, pid: i32, address: ClientAddress, reason: String, now: Instant) -> bool {
        let since = self.clients.get(&pid).map_or(Timestamp(now), |client| client.since);
        self.clients.insert(pid, PinnedClient { pid, address, reason, since }).is_none()
    }

    pub fn remove(&mut self, pid: i32) -> Option<ClientAddress> {
        self.clients.remove(&pid).map(|client| client.address)
    }

    pub fn len(&self) -> usize {
        self.clients.len()
    }

    pub fn list(&self) -> Vec<PinnedClient> {
        self.clients.values().cloned().collect()
    }

    /// The number of pinned clients, if they hold half the pool and a warning is due.
    pub fn count_to_warn_of(&mut self, pool_size: usize, now: Instant) -> Option<usize> {
        let count = self.clients.len();
        if count < pool_size.div_ceil(2) || self.warned.is_some_and(|at| now < at + WARNING_INTERVAL) {
            return None;
        }
        self.warned = Some(now);
        Some(count)
    }
}
