//! The background work of a cluster's pools: deadlines, idle connections, probes and gauges.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{Pool, Pools};
use crate::postgres::cluster::DialError;

/// A wait in the pool ends at most this long after its deadline. In return it needs no timer.
const TICK: Duration = Duration::from_millis(50);

impl Pools {
    pub(super) async fn keep_up(self: Arc<Self>) {
        let (mut outlook, mut probe) = (self.cluster.watch(), JoinSet::new());
        loop {
            tokio::select! {
                () = sleep(TICK) => {}
                () = self.news.notified() => {}
                _ = outlook.changed() => {}
                Some(_) = probe.join_next() => {}
            }
            let now = Instant::now();
            self.observe();
            let is_retired = self.update(|ledger, orders| {
                let is_retired = self.cluster.is_retired();
                ledger.tick(|lease| !is_retired && lease.link.is_quiet(), now, orders);
                // A later cluster of the same name would have the same gauges.
                if !is_retired {
                    self.meters.publish_census(ledger.census());
                }
                is_retired
            });
            self.meters.publish_timings();
            if !self.forget_unused(now) && is_retired {
                return;
            }
            if probe.is_empty() && self.cluster.needs_probe() {
                probe.spawn(self.clone().probe());
            }
        }
    }

    async fn probe(self: Arc<Self>) {
        match self.pool_to_probe_with() {
            Some(pool) => pool.probe().await,
            None => self.cluster.knock().await,
        }
    }

    fn pool_to_probe_with(&self) -> Option<Arc<Pool>> {
        let accepted_at = |pool: &Pool| pool.account.logins.lock().accepted_at();
        let checked = self.current().into_iter().filter_map(|pool| Some((accepted_at(&pool)?, pool)));
        checked.max_by_key(|(at, _)| *at).map(|(_, pool)| pool)
    }
}

impl Pool {
    /// Dials once, for the cluster to learn from.
    async fn probe(self: Arc<Self>) {
        let login = self.login();
        match self.pools.cluster.connect(&login).await {
            Ok(connection) => connection.close().await,
            Err(DialError::Unreachable { .. }) => {}
            Err(refusal) => self.note_refusal(&login.credential, &refusal),
        }
    }
}
