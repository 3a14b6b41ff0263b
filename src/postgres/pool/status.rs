//! A cluster and its pools as `/status` shows them. It is all worked out when someone asks.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::pinned::PinnedClient;
use super::{Pool, Pools};
use crate::postgres::cluster::Condition;
use crate::postgres::wire::text;

#[derive(Serialize)]
pub struct ClusterStatus {
    #[serde(flatten)]
    condition: Condition,
    pools: Vec<PoolStatus>,
}

#[derive(Serialize)]
struct PoolStatus {
    user: String,
    database: String,
    /// 0 is no cap.
    max_connections: usize,
    idle: usize,
    active: usize,
    waiters: usize,
    longest_wait_seconds: f64,
    pinned: Vec<PinnedClient>,
}

impl Pools {
    /// `None` for a retired cluster on which no client has a connection. Its breaker opens after `patience`.
    pub(super) fn status(&self, patience: Option<Duration>, now: Instant) -> Option<ClusterStatus> {
        let all: Vec<_> = self.directory.lock().pools.values().cloned().collect();
        let mut pools: Vec<_> = all.iter().map(|pool| pool.status(now)).collect();
        pools.sort_by(|one, other| (&one.database, &one.user).cmp(&(&other.database, &other.user)));
        (!self.cluster.is_retired() || pools.iter().any(|pool| pool.active > 0))
            .then(|| ClusterStatus { condition: self.cluster.condition(patience, now), pools })
    }
}

impl Pool {
    fn status(&self, now: Instant) -> PoolStatus {
        let (census, first_waiter) = self.pools.ledger.lock().survey(self.id);
        let longest_wait = first_waiter.map_or(Duration::ZERO, |since| now.saturating_duration_since(since));
        PoolStatus {
            user: text(&self.key.user).into(),
            database: text(&self.key.database).into(),
            max_connections: Some(self.limits().connections).filter(|cap| *cap < usize::MAX).unwrap_or(0),
            idle: census.idle,
            active: census.active,
            waiters: census.waiters,
            longest_wait_seconds: longest_wait.as_millis() as f64 / 1000.0,
            pinned: self.pinned.lock().clients.values().cloned().collect(),
        }
    }
}
