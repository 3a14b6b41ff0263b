//! Which of a pool's clients are pinned, and why.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::Pool;
use crate::health::{EventKind, Moment};
use crate::postgres::sql::{Pin, Pins};
use crate::postgres::wire::text;

const WARNING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Pinned {
    pub clients: BTreeMap<i32, PinnedClient>,
    warned: Option<Instant>,
}

#[derive(Clone, Serialize)]
pub(super) struct PinnedClient {
    pid: i32,
    address: IpAddr,
    reason: String,
    since: Moment,
}

impl Pool {
    /// Notes why a client is pinned, and warns when pins hold half the pool.
    pub fn pin(&self, pid: i32, address: IpAddr, pins: Pins, now: Instant) {
        let reason = pins.iter().map(Pin::name).collect::<Vec<_>>().join(",");
        let (user, database) = (text(&self.key.user), text(&self.key.database));
        tracing::info!(%address, pid, user = &*user, database = &*database, reason, "pinned a client");

        let Pinned { clients, warned } = &mut *self.pinned.lock();
        if let Some(client) = clients.get_mut(&pid) {
            client.reason = reason;
            return;
        }
        clients.insert(pid, PinnedClient { pid, address: address.to_canonical(), reason, since: Moment(now) });
        self.pools.meters.pins.increment(1);
        let (pinned, size) = (clients.len(), self.limits().connections);
        if pinned >= size.div_ceil(2) && warned.is_none_or(|at| at + WARNING_INTERVAL <= now) {
            *warned = Some(now);
            let message =
                format!("pinned clients hold {pinned} of the {size} connections for {}; the log says why", self.key);
            self.pools.cluster.raise(EventKind::Error, message);
        }
    }

    pub fn unpin(&self, pid: i32) {
        if let Some(PinnedClient { address, .. }) = self.pinned.lock().clients.remove(&pid) {
            tracing::debug!(%address, pid, "unpinned a client");
            self.pools.meters.pins.decrement(1);
        }
    }
}
