//! The background task of a cluster's pools: timeouts, gauges, probes, checks for a promotion, and inspections of
//! abandoned backends.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::scheduler::Counts;
use super::{Pool, Pools};
use crate::health::{FRESH, Unreachable};
use crate::postgres::cluster::{CheckEnd, Login};

/// How often timeouts are checked. A waiter may be refused this much late, but needs no timer of its own.
const TICK: Duration = Duration::from_millis(50);

pub(super) struct Maintenance {
    pools: Arc<Pools>,
    /// Says whether its login was accepted.
    probe: JoinSet<bool>,
    /// Each gives its server's index.
    checks: JoinSet<(usize, CheckEnd)>,
    inspections: JoinSet<()>,
    /// Failures in a row. Each makes the next attempt use another pool's login, since one database may be to blame.
    failed_probes: usize,
    failed_checks: Vec<usize>,
    hung: Vec<Arc<Login>>,
}

impl Maintenance {
    /// Ends once the cluster is retired and its pools are unused.
    pub async fn run(pools: Arc<Pools>, servers: usize) {
        let (probe, checks, inspections, hung) = Default::default();
        let pinged = pools.clone();
        let _pings = AbortOnDropHandle::new(tokio::spawn(async move {
            pinged.cluster.monitor.reachability.keep_checking(|was_up| check_reachable(&pinged, was_up)).await
        }));
        let mut availability = pools.cluster.monitor.watch();
        let mut this =
            Self { pools, probe, checks, inspections, failed_probes: 0, failed_checks: vec![0; servers], hung };
        loop {
            tokio::select! {
                () = tokio::time::sleep(TICK) => {}
                () = this.pools.woken() => {}
                _ = availability.changed() => {}
                Some(Ok(was_accepted)) = this.probe.join_next() => {
                    this.failed_probes = if was_accepted { 0 } else { this.failed_probes.wrapping_add(1) };
                }
                Some(Ok((index, end))) = this.checks.join_next() => {
                    this.failed_checks[index] = if end == CheckEnd::Done { 0 } else { this.failed_checks[index] + 1 };
                }
                Some(_) = this.inspections.join_next() => {}
            }
            if !this.tick(Instant::now()) {
                return;
            }
        }
    }

    /// Says whether there is anything left to maintain.
    fn tick(&mut self, now: Instant) -> bool {
        self.note_hung_logins();
        self.pools.sync_availability();
        self.inspect_abandoned(now);
        let (counts, is_retired) = (self.pools.tick(now), self.pools.cluster.monitor.is_retired());
        if !self.pools.remove_unused(now) && is_retired {
            return false;
        }
        if self.probe.is_empty() && self.pools.cluster.monitor.needs_probe() {
            self.probe.spawn(probe(self.pools.clone(), self.pool_to_log_in_with(self.failed_probes, now)));
        }
        self.check_for_promotion(counts, now);
        true
    }

    fn note_hung_logins(&mut self) {
        let before = std::mem::replace(&mut self.hung, self.pools.cluster.hung_logins());
        if before.is_empty() && self.hung.is_empty() {
            return;
        }
        let is_among = |logins: &[Arc<Login>], pool: &Pool| logins.iter().any(|login| pool.key.is_of(login));
        for pool in self.pools.current() {
            let is_hung = is_among(&self.hung, &pool);
            self.pools.update(|scheduler, _| scheduler.set_hung(pool.id, is_hung));
            if is_hung && !is_among(&before, &pool) {
                pool.warn("logins hang although the server answers; a lock on the database may be in their way");
            }
        }
    }

    fn inspect_abandoned(&mut self, now: Instant) {
        let (pools, cluster) = (&self.pools, &self.pools.cluster);
        let is_left = cluster.monitor.is_retired() && !pools.abandoned.is_any_finishing(|_| true);
        pools.abandoned.free_ended(|server| is_left || !cluster.is_in_use(server));
        // During an outage, only the probe dials.
        if cluster.monitor.is_down() {
            return;
        }
        let due = pools.abandoned.begin_inspections(cluster.monitor.availability().is_paused(), now);
        for pool in due.into_iter().filter_map(|id| pools.by_id(id)) {
            self.inspections.spawn(async move { pool.pools.abandoned.inspect(pool.clone()).await });
        }
    }

    /// With no connection open there is nothing to move, and the next dial compares the servers itself.
    fn check_for_promotion(&mut self, counts: Counts, now: Instant) {
        let (pools, cluster) = (&self.pools, &self.pools.cluster);
        let may_check = counts != Counts::default()
            && !(cluster.monitor.availability().is_unavailable() || cluster.monitor.is_retired())
            && pools.has_accepted_login();
        if may_check {
            let last_use = pools.update(|scheduler, _| scheduler.last_use(None, now));
            for (index, is_in_use) in cluster.begin_checks(last_use, now) {
                let pool = self.pool_to_log_in_with(self.failed_checks[index], now);
                self.checks.spawn(check(pools.clone(), pool, index, is_in_use));
            }
        }
        pools.set_held(may_check && cluster.awaits_check(now), now);
    }

    /// The pool that clients used last, and another after each failure. It must not be paused, and the server must have
    /// accepted its login.
    fn pool_to_log_in_with(&self, failures: usize, now: Instant) -> Option<Arc<Pool>> {
        let rank = |pool: Arc<Pool>| {
            let is_paused = pool.availability().is_paused();
            let accepted_at = pool.account.logins().accepted_at().filter(|_| !is_paused)?;
            let is_hung = self.hung.iter().any(|login| pool.key.is_of(login));
            let last_use = self.pools.update(|scheduler, _| scheduler.last_use(Some(pool.id), now));
            Some(((is_hung, Reverse((last_use, accepted_at))), pool))
        };
        let mut ranked: Vec<_> = self.pools.current().into_iter().filter_map(rank).collect();
        ranked.sort_by_key(|(rank, _)| *rank);
        let position = failures.checked_rem(ranked.len())?;
        Some(ranked.swap_remove(position).1)
    }
}

async fn check(pools: Arc<Pools>, pool: Option<Arc<Pool>>, index: usize, is_in_use: bool) -> (usize, CheckEnd) {
    let login = pool.as_ref().map(|pool| pool.probe_login());
    let check = pools.cluster.check(index, login.as_ref());
    (index, if let Some(pool) = pool.filter(|_| is_in_use) { pool.beyond_cap(check).await } else { check.await })
}

/// A server that is back may be starting or have become a standby, which only a login shows.
async fn check_reachable(pools: &Arc<Pools>, was_up: bool) -> Result<(), Unreachable> {
    ping(pools).await?;
    if !was_up && pools.has_accepted_login() {
        pools.cluster.monitor.want_probe();
    }
    Ok(())
}

/// A server that has just finished a transaction is up, even if it is slow to take a new connection.
async fn ping(pools: &Arc<Pools>) -> Result<(), Unreachable> {
    let has_answered = || pools.update(|scheduler, _| scheduler.last_release()).is_some_and(|at| at.elapsed() < FRESH);
    if has_answered() {
        return Ok(());
    }
    let is_in_use = pools.update(|scheduler, _| scheduler.counts()).active > 0;
    pools.cluster.ping(is_in_use).await.or_else(|why| if has_answered() { Ok(()) } else { Err(why) })
}

/// Dials once, so that the cluster learns whether a server is there. Says whether it got in.
async fn probe(pools: Arc<Pools>, pool: Option<Arc<Pool>>) -> bool {
    let Some(pool) = pool else {
        pools.cluster.probe_with_failed_login().await;
        return false;
    };
    let (login, mut availability) = (pool.login(), pools.cluster.monitor.watch());
    let outcome = tokio::select! {
        outcome = pools.cluster.connect(&login) => outcome,
        // The next probe takes the login of another database.
        _ = availability.wait_for(|it| !it.is_paused() && it.is_paused_for(&pool.key.database)) => return false,
    };
    match outcome {
        Ok(connection) => {
            // The credential stays unconfirmed: the transaction that terminated the backends may be changing it.
            pool.account.note_backends(&connection);
            pools.enforce_revocation(pool.id, &pool.account);
            connection.close().await;
            true
        }
        Err(error) => {
            pool.note_refusal(&login.credential, &error);
            false
        }
    }
}
