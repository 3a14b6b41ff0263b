//! What is counted for one pool and for one database, from the first login that succeeds.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use super::metrics::PoolMetrics;
use super::report::ServerInfo;
use crate::postgres::usage::{Totals, Usage, UsageLog};

/// PgBouncer's default `stats_period`. As there, an average covers the last one to two periods.
const PERIOD: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct PoolStats {
    pub log: Arc<UsageLog>,
    clients: AtomicUsize,
    servers: Mutex<Vec<Weak<ServerInfo>>>,
    /// `None` until a login has succeeded.
    counted: Mutex<Option<Counted>>,
}

struct Counted {
    database: Arc<DatabaseTotals>,
    /// `None` if too many pools have series already.
    own: Option<(Totals, OwnedSemaphorePermit)>,
}

/// Counts a client in its pool until it is dropped.
pub struct Membership(Arc<PoolStats>);

pub(super) struct DatabaseTotals(Mutex<Periods>);

struct Periods {
    total: Usage,
    /// The start of the previous period and of the current one, with the total at that time.
    previous: (Instant, Usage),
    current: (Instant, Usage),
}

/// A database's usage in all, and during the `span` until now.
#[derive(Clone, Copy, Default)]
pub struct DatabaseUsage {
    pub total: Usage,
    pub recent: Usage,
    pub span: Duration,
}

impl PoolStats {
    /// A login to `database` has succeeded, so the pool's names may become labels.
    pub(super) fn logged_in(&self, database: &[u8], metrics: &PoolMetrics) {
        let mut counted = self.counted.lock();
        let counted =
            counted.get_or_insert_with(|| Counted { database: metrics.totals_of(database, Instant::now()), own: None });
        if counted.own.is_none() {
            counted.own = metrics.reserve_series().map(|permit| (Totals::default(), permit));
        }
    }

    pub(super) fn join(self: &Arc<Self>) -> Membership {
        self.clients.fetch_add(1, Ordering::Relaxed);
        Membership(self.clone())
    }

    pub(super) fn clients(&self) -> usize {
        self.clients.load(Ordering::Relaxed)
    }

    /// Lists a server connection until the result is dropped.
    pub(super) fn list(&self, server: ServerInfo) -> Arc<ServerInfo> {
        let (server, mut servers) = (Arc::new(server), self.servers.lock());
        servers.retain(|server| server.strong_count() > 0);
        servers.push(Arc::downgrade(&server));
        server
    }

    pub(super) fn servers(&self) -> Vec<ServerInfo> {
        self.servers.lock().iter().filter_map(|server| Some(*server.upgrade()?)).collect()
    }

    /// Adds what the log has collected to the totals of the pool, its database and its cluster.
    pub(super) fn flush(&self, metrics: &PoolMetrics, now: Instant) {
        let mut counted = self.counted.lock();
        let Some((Counted { database, own }, batch)) = counted.as_mut().zip(self.log.take()) else { return };
        metrics.add_to_totals(&batch);
        database.add(batch.usage, now);
        match own {
            Some((totals, _)) => totals.add(&batch),
            None => metrics.add_to_others(&batch),
        }
    }

    /// `None` before the first login. The inner value is `None` if the pool has no series of its own.
    pub(super) fn totals(&self) -> Option<Option<Totals>> {
        self.counted.lock().as_ref().map(|counted| counted.own.as_ref().map(|(totals, _)| *totals))
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.0.clients.fetch_sub(1, Ordering::Relaxed);
    }
}

impl DatabaseTotals {
    pub fn new(now: Instant) -> Self {
        let total = Usage::default();
        Self(Mutex::new(Periods { total, previous: (now, total), current: (now, total) }))
    }

    fn add(&self, usage: Usage, now: Instant) {
        let mut periods = self.0.lock();
        periods.advance(now);
        periods.total += usage;
    }

    pub fn usage(&self, now: Instant) -> DatabaseUsage {
        let mut periods = self.0.lock();
        periods.advance(now);
        let Periods { total, previous: (since, before), .. } = *periods;
        DatabaseUsage { total, recent: total - before, span: now.saturating_duration_since(since) }
    }
}

impl Periods {
    /// The total has not changed since the last call.
    fn advance(&mut self, now: Instant) {
        while self.current.0 + PERIOD <= now {
            (self.previous, self.current) = (self.current, (self.current.0 + PERIOD, self.total));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUERY: fn() -> Usage = || Usage { queries: 1, ..Usage::default() };

    #[test]
    fn recent_usage_covers_one_to_two_periods_however_long_a_database_was_idle() {
        let start = Instant::now();
        let (totals, at) = (DatabaseTotals::new(start), |seconds| start + Duration::from_secs(seconds));
        let read = |seconds| {
            let DatabaseUsage { total, recent, span } = totals.usage(at(seconds));
            (total.queries, recent.queries, span.as_secs())
        };
        totals.add(QUERY(), at(10));
        totals.add(QUERY(), at(70));
        assert_eq!([read(100), read(130), read(6010)], [(2, 2, 100), (2, 1, 70), (2, 0, 70)]);
    }

    #[test]
    fn pools_past_the_cap_share_their_totals_until_one_with_series_is_gone() {
        let (metrics, now) = (PoolMetrics::new("db"), Instant::now());
        let mut pools = Vec::from_iter((0..502).map(|_| PoolStats::default()));
        assert!(pools[0].totals().is_none(), "nobody has logged in");
        let query = |pool: &PoolStats| {
            pool.logged_in(b"app", &metrics);
            pool.log.add(QUERY());
            pool.flush(&metrics, now);
            pool.totals().unwrap().map(|totals| totals.usage.queries)
        };
        assert_eq!(pools.iter().filter_map(query).count(), 500);
        pools.remove(0);
        assert_eq!([query(&pools[499]), query(&pools[500])], [Some(1), None]);
        assert_eq!(metrics.others().unwrap().usage.queries, 3);
        assert_eq!(metrics.databases()[0].1.usage(now).total.queries, 504);
    }
}
