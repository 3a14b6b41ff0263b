//! The background work of a cluster's pools: deadlines, idle connections, probes and gauges.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{Pool, Pools};
use crate::postgres::cluster::DialError;

/// A wait in the pool ends at most this long after its deadline. In return it needs no timer.
const TICK: Duration = Duration::from_millis(50);
/// How long a login is remembered for an outage, once its pool has no client and no connection.
const FORGET_AFTER: Duration = Duration::from_secs(3600);

impl Pools {
    pub(super) async fn keep_up(self: Arc<Self>) {
        let (mut breaker, mut probe) = (self.cluster.watch(), JoinSet::new());
        loop {
            tokio::select! {
                () = sleep(TICK) => {}
                () = self.news.notified() => {}
                _ = breaker.changed() => {}
                Some(_) = probe.join_next() => {}
            }
            let now = Instant::now();
            self.observe();
            let census = self.update(|ledger, orders| {
                ledger.tick(|lease| lease.link.is_quiet(), now, orders);
                ledger.census()
            });
            self.meters.publish(census);
            self.forget_unused(now);
            if probe.is_empty()
                && self.cluster.needs_probe()
                && let Some(pool) = self.pool_to_probe_with()
            {
                probe.spawn(pool.probe());
            }
        }
    }

    fn pool_to_probe_with(&self) -> Option<Arc<Pool>> {
        let directory = self.directory.lock();
        let checked = directory.pools.values().filter_map(|pool| Some((pool.logins.lock().accepted_at()?, pool)));
        checked.max_by_key(|(at, _)| *at).map(|(_, pool)| pool.clone())
    }

    fn forget_unused(&self, now: Instant) {
        let is_down = self.cluster.breaker().is_down();
        let directory = &mut *self.directory.lock();
        directory.pools.retain(|id, pool| {
            let is_remembered =
                || pool.logins.lock().accepted_at().is_some_and(|at| is_down || now < at + FORGET_AFTER);
            let is_gone = Arc::strong_count(pool) == 1 && !is_remembered() && self.ledger.lock().remove(*id);
            !is_gone || directory.ids.remove(&pool.key).is_none()
        });
    }
}

impl Pool {
    /// Dials once, for the cluster to learn from.
    async fn probe(self: Arc<Self>) {
        let credential = self.logins.lock().credential();
        let login = self.login(credential);
        match self.pools.cluster.connect(&login).await {
            Ok(connection) => connection.close().await,
            Err(DialError::Unreachable { .. }) => {}
            Err(refusal) => self.note_refusal(&login.credential, &refusal),
        }
    }
}
