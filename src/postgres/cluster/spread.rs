//! Which server each pooled connection leads to, so that every pool spreads its own evenly.

use std::time::{Duration, Instant};

use super::choice::Identity;
use super::sockets::{SocketHandle, WeakHandle};

/// A dial counts for this long although it has no connection: while it runs, and so that a server whose connections
/// the pool cannot use does not get every dial.
const DIAL_COUNTS_FOR: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Spread {
    connections: Vec<Entry>,
    dials: Vec<(u64, Identity, Instant)>,
}

struct Entry {
    /// `None` for a connection outside the pools.
    pool: Option<u64>,
    is_standby: bool,
    handle: WeakHandle,
}

impl Spread {
    /// The server at which `pool` has fewest connections. Other logins go to the first, and so agree on the defaults.
    pub fn pick<'a>(&mut self, pool: Option<u64>, targets: &[&'a Identity], now: Instant) -> Option<&'a Identity> {
        let Some(pool) = pool else { return targets.first().copied() };
        self.dials.retain(|(.., at)| now < *at + DIAL_COUNTS_FOR);
        let load = |target: &Identity| {
            let dials = self.dials.iter().filter(|(own, server, _)| *own == pool && server.is_same_server(target));
            // Pools of one connection would otherwise all use the first server.
            (self.to(Some(pool), target).count() + dials.count(), self.to(None, target).count(), fastrand::u8(..))
        };
        let target = targets.iter().copied().min_by_key(|target| load(target))?;
        self.dials.push((pool, target.clone(), now));
        Some(target)
    }

    pub fn add(&mut self, pool: Option<u64>, handle: &SocketHandle, is_standby: bool) {
        self.connections.retain(|entry| entry.handle.upgrade().is_some());
        self.connections.push(Entry { pool, is_standby, handle: handle.downgrade() });
    }

    /// Each open connection, with whether its server was a standby when it was opened.
    pub fn open(&self) -> impl Iterator<Item = (SocketHandle, bool)> {
        self.connections.iter().filter_map(|entry| Some((entry.handle.upgrade()?, entry.is_standby)))
    }

    /// Retires connections of each pool that has at least two more to one server than to another.
    pub fn even_out(&self, targets: &[&Identity]) {
        let mut pools: Vec<_> = self.connections.iter().filter_map(|entry| entry.pool).collect();
        pools.sort_unstable();
        pools.dedup();
        for pool in pools {
            let counts = targets.iter().map(|target| (self.to(Some(pool), target).count(), *target));
            let fewest = counts.clone().map(|(count, _)| count).min();
            if let Some(((most, fullest), fewest)) = counts.max_by_key(|(count, _)| *count).zip(fewest) {
                self.to(Some(pool), fullest).take((most - fewest) / 2).for_each(|handle| handle.retire());
            }
        }
    }

    /// The connections to `server` that are not retired: those of `pool`, or else of any.
    fn to(&self, pool: Option<u64>, server: &Identity) -> impl Iterator<Item = SocketHandle> {
        let entries =
            self.connections.iter().filter(move |it| it.pool.is_some() && (pool.is_none() || it.pool == pool));
        let handles = entries.filter_map(|entry| entry.handle.upgrade());
        handles.filter(|handle| !handle.is_retired() && handle.server().is_same_server(server))
    }
}
