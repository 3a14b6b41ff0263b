//! All pools of one cluster. They share a scheduler, whose commands are executed here.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use super::abandoned::Abandoned;
use super::by_database::ByDatabase;
use super::directory::Directory;
use super::maintenance::Maintenance;
use super::metrics::PoolMetrics;
use super::recoveries::Recoveries;
use super::scheduler::{Command, Commands, Counts, Limits, PoolId, Refusal, Scheduler};
use super::{Account, ClusterReport, ClusterStatus, Destination, GrantMailbox, Lease, Pool, PoolKey, cap};
use crate::config::{self, Route};
use crate::health::Paused;
use crate::postgres::cluster::Cluster;
use crate::postgres::continuity::Runs;
use crate::postgres::session::{PinLimit, Surveyor};
use crate::postgres::signal::{Fault, Signal};
use crate::postgres::wire::Notice;

/// How many unknown passwords are checked at once, so that unauthenticated clients cannot fill the server.
const MAX_GUESSES: usize = 8;
/// How long a cached login is kept for use in an outage, once its pool has no client and no connection.
const KEEP_UNUSED: Duration = Duration::from_secs(3600);

pub struct Pools {
    pub cluster: Cluster,
    scheduler: Mutex<Scheduler<Lease, GrantMailbox>>,
    directory: Mutex<Directory>,
    surveyors: ByDatabase<Surveyor>,
    pub(super) guesses: Semaphore,
    pub(super) pin_limit: PinLimit,
    pub(super) abandoned: Abandoned,
    /// Idle connections wait for a check for a promotion.
    is_held: AtomicBool,
    /// Wakes the background task before its next tick.
    wake: Notify,
    pub metrics: PoolMetrics,
    pub(super) runs: Runs,
    pub(super) recoveries: Recoveries,
}

impl Pools {
    /// Also starts the background task, for timeouts, idle connections, probes and gauges.
    pub(super) fn start(cluster: Cluster, servers: usize, max_total: usize) -> Arc<Self> {
        let metrics = PoolMetrics::new(&cluster.monitor.name);
        let scheduler = Mutex::new(Scheduler::new(cap(max_total), cluster.monitor.availability()));
        let (directory, surveyors, abandoned, is_held, wake, runs, recoveries) = Default::default();
        let (guesses, pin_limit) = (Semaphore::new(MAX_GUESSES), PinLimit::of(cap(max_total)));
        let pools = Arc::new(Self {
            cluster,
            scheduler,
            directory,
            surveyors,
            guesses,
            pin_limit,
            abandoned,
            is_held,
            wake,
            metrics,
            runs,
            recoveries,
        });
        tokio::spawn(Maintenance::run(pools.clone(), servers));
        pools
    }

    pub(super) fn set_max_total(self: &Arc<Self>, max_total: usize) {
        self.pin_limit.resize(cap(max_total));
        self.update(|scheduler, commands| scheduler.set_max_total(cap(max_total), commands));
    }

    /// For a cluster that the settings no longer name. The background task ends once the pools are unused.
    pub(super) fn retire(&self) {
        self.cluster.monitor.retire();
        let _scheduler = self.scheduler.lock();
        self.metrics.publish_counts(Counts::default());
    }

    /// Closes the idle connections to a database that is about to be dropped or copied.
    pub fn close_connections(self: &Arc<Self>, database: &[u8]) {
        for pool in self.all().iter().filter(|pool| pool.destination.database() == database) {
            pool.account.logins().expire();
            self.update(|scheduler, commands| {
                scheduler.suspend_minimum(pool.id, Instant::now());
                scheduler.invalidate(pool.id, Instant::now(), commands);
            });
        }
    }

    /// The pool for `key` under `settings`. If a reload has moved it here, it takes over the cached logins of its
    /// `predecessor`. A pool that nobody logs in to is soon removed.
    pub fn pool(
        self: &Arc<Self>,
        key: &PoolKey,
        route: Route,
        settings: &Arc<config::Postgres>,
        predecessor: Option<&Pool>,
    ) -> Arc<Pool> {
        let mut directory = self.directory.lock();
        let id = directory.id_for((key.clone(), Destination::new(key, &route)));
        let known = directory.get(id);
        if let Some(pool) = known.filter(|pool| Arc::ptr_eq(&pool.settings, settings)) {
            return pool.clone();
        }
        let mut pool = Pool::new(id, key.clone(), route, settings.clone(), self.clone());
        if let Some(old) = known.map(Arc::as_ref).or(predecessor) {
            pool.inherit(old);
        }
        self.update(|scheduler, commands| {
            scheduler.set_limits(id, pool.limits(), commands);
            scheduler.set_database(id, &key.database);
            if known.is_some_and(|old| !old.dials_like(&pool)) {
                scheduler.recycle(id, Instant::now(), commands);
            }
        });
        self.enforce_revocation(id, &pool.account);
        directory.insert(pool)
    }

    pub(super) fn surveyor(&self, database: &[u8]) -> Arc<Surveyor> {
        self.surveyors.get_or_insert_with(database, Surveyor::default)
    }

    /// The pools that new clients would be given.
    pub(super) fn current(&self) -> Vec<Arc<Pool>> {
        self.directory.lock().current().cloned().collect()
    }

    fn all(&self) -> Vec<Arc<Pool>> {
        self.directory.lock().all().cloned().collect()
    }

    pub(super) fn by_id(&self, id: PoolId) -> Option<Arc<Pool>> {
        self.directory.lock().get(id).cloned()
    }

    pub(super) fn has_accepted_login(&self) -> bool {
        self.directory.lock().all().any(|pool| pool.has_login())
    }

    /// The latest version of `pool`, unless a reload has moved it.
    pub(super) fn successor(&self, pool: &Pool) -> Option<Arc<Pool>> {
        self.directory.lock().successor(pool).cloned()
    }

    /// Stops dialling for a pool that a reload has moved, and closes its connections as they are released.
    pub(super) fn evict(self: &Arc<Self>, pool: &Pool) {
        self.directory.lock().note_moved(pool);
        let limits = Limits { connections: 0, ..pool.limits() };
        self.update(|scheduler, commands| {
            scheduler.set_minimum(pool.id, 0);
            scheduler.set_limits(pool.id, limits, commands);
        });
    }

    /// Removes the pools that nobody uses, and says whether any pool is left.
    pub(super) fn remove_unused(&self, now: Instant) -> bool {
        let (is_retired, mut directory) = (self.cluster.monitor.is_retired(), self.directory.lock());
        directory.retain(|pool, is_current| {
            // A client that has not yet seen a reload holds this pool's predecessor, which shares these fields.
            let is_held = Arc::strong_count(pool) > 1
                || Arc::strong_count(&pool.pinned) > 1
                || (is_current && Arc::strong_count(&pool.account) > 1);
            // Any client can make riprap create a pool for `auth_query`, and its password is in the settings.
            let accepted_at = || pool.account.logins().accepted_at().filter(|_| !pool.key.is_for_auth);
            let has_cached_login =
                || accepted_at().is_some_and(|at| now < at + KEEP_UNUSED || pool.availability().is_unavailable());
            is_held
                || (is_current && !is_retired && (has_cached_login() || pool.minimum() > 0))
                || !self.scheduler.lock().remove(pool.id)
        });
        !directory.is_empty()
    }

    pub(super) fn set_paused(self: &Arc<Self>, paused: &Paused, now: Instant) {
        self.cluster.monitor.set_paused(paused, now);
        self.sync_availability();
        self.update(|scheduler, commands| scheduler.apply_pauses(now, commands));
    }

    /// Whether the server is doing nothing for riprap in `database`, or else in any.
    pub(super) fn are_quiet(&self, database: Option<&[u8]>) -> bool {
        let is_wanted = |pool: &&Arc<Pool>| database.is_none_or(|database| *pool.key.database == *database);
        let pools: Vec<_> = self.directory.lock().all().filter(is_wanted).cloned().collect();
        let is_finishing = self.abandoned.is_any_finishing(|id| pools.iter().any(|pool| pool.id == id));
        let is_working = is_finishing || self.cluster.monitor.is_dialling(database);
        let scheduler = self.scheduler.lock();
        !is_working && pools.iter().all(|pool| scheduler.busy(pool.id) <= pool.idle_guards.len())
    }

    /// Makes the background task run before its next tick.
    pub(super) fn wake(&self) {
        self.wake.notify_one();
    }

    pub(super) async fn woken(&self) {
        self.wake.notified().await;
    }

    /// Ends the waits and the idle connections whose time is up, and publishes the metrics.
    pub(super) fn tick(self: &Arc<Self>, now: Instant) -> Counts {
        self.directory.lock().all().for_each(|pool| pool.stats.flush(&self.metrics, now));
        let minimums: Vec<_> = self.current().iter().map(|pool| (pool.id, pool.minimum())).collect();
        let spread = self.cluster.review(now);
        self.update(|scheduler, commands| {
            let is_retired = self.cluster.monitor.is_retired();
            minimums.into_iter().for_each(|(pool, minimum)| scheduler.set_minimum(pool, minimum));
            scheduler.set_spread(spread);
            scheduler.tick(|lease| !is_retired && lease.socket.is_quiet(), now, commands);
            let counts = scheduler.counts();
            self.publish_counts(counts);
            counts
        })
    }

    fn publish_counts(&self, counts: Counts) {
        // A later cluster of the same name would have the same gauges.
        if !self.cluster.monitor.is_retired() {
            self.metrics.publish_counts(counts);
        }
    }

    /// The server has no room for a client of `pool`, so a warm pool that takes up that room gives way.
    pub(super) fn make_room(self: &Arc<Self>, pool: &Pool, error: &Notice) {
        let is_in_the_way = |other: &Destination| match error.field(Notice::ROUTINE) {
            b"InitializeSessionUserId" => other.user() == pool.destination.user(),
            b"CheckMyDatabase" => other.database() == pool.destination.database(),
            _ => true,
        };
        let others =
            self.current().into_iter().filter(|other| other.id != pool.id && is_in_the_way(&other.destination));
        let others: Vec<_> = others.map(|other| other.id).collect();
        self.update(|scheduler, commands| scheduler.give_way(&others, Instant::now(), commands));
    }

    /// Keeps idle connections from clients, or gives them out again.
    pub(super) fn set_held(self: &Arc<Self>, is_held: bool, now: Instant) {
        if self.is_held.swap(is_held, Ordering::Relaxed) != is_held {
            // A check may just have found them stale.
            self.sync_availability();
            self.update(|scheduler, commands| scheduler.set_held(is_held, now, commands));
        }
    }

    /// Starts the check that a new waiter may be waiting for.
    pub(super) fn note_waiter(&self) {
        if self.is_held.load(Ordering::Relaxed) {
            self.wake();
        }
    }

    pub(super) fn hung_up(&self, last_error: Option<&Notice>, at: Instant) {
        self.cluster.monitor.note_hang_up(last_error, at);
        self.wake();
    }

    pub(super) fn went_silent(&self) {
        self.cluster.monitor.note_unresponsive();
        self.sync_availability();
        self.wake();
    }

    /// `None` for a retired cluster on which no client has a connection.
    pub(super) fn status(&self, outage_timeout: Option<Duration>, now: Instant) -> Option<ClusterStatus> {
        let mut pools: Vec<_> = self.all().iter().map(|pool| pool.status(now)).collect();
        pools.sort_by(|one, other| (&one.database, &one.user).cmp(&(&other.database, &other.user)));
        let last_outage = self.recoveries.last_outage();
        (!self.cluster.monitor.is_retired() || pools.iter().any(|pool| pool.counts.active > 0)).then(|| ClusterStatus {
            state: self.cluster.state(outage_timeout, now),
            last_outage,
            pools,
        })
    }

    pub(super) fn report(&self, now: Instant) -> ClusterReport {
        // So that the totals of a scrape agree with its pools.
        self.publish_counts(self.scheduler.lock().counts());
        ClusterReport::of(self, &self.all(), now)
    }

    pub(super) fn reconnect(self: &Arc<Self>, database: Option<&[u8]>) {
        for pool in self.current().iter().filter(|pool| database.is_none_or(|name| *pool.key.database == *name)) {
            self.update(|scheduler, commands| scheduler.invalidate(pool.id, Instant::now(), commands));
        }
    }

    pub(super) fn sync_availability(&self) {
        let mut scheduler = self.scheduler.lock();
        scheduler.set_availability(self.cluster.monitor.availability(), self.cluster.monitor.stale_before());
    }

    /// Calls the scheduler, and executes its commands after unlocking it.
    #[inline]
    pub(super) fn update<T>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Scheduler<Lease, GrantMailbox>, &mut Commands<Lease, GrantMailbox>) -> T,
    ) -> T {
        let mut commands = Commands::new();
        let outcome = change(&mut self.scheduler.lock(), &mut commands);
        if !commands.is_empty() {
            commands.into_iter().for_each(|command| self.execute(command));
        }
        outcome
    }

    /// Tells the scheduler which clients `account` has revoked.
    pub(super) fn enforce_revocation(self: &Arc<Self>, pool: PoolId, account: &Account) {
        let Some(revocation) = account.revocations().current() else { return };
        self.update(|scheduler, commands| scheduler.revoke(pool, revocation, commands));
    }

    fn execute(self: &Arc<Self>, command: Command<Lease, GrantMailbox>) {
        match command {
            Command::Grant(waiter, lease) => waiter.put(Ok(lease)),
            Command::Refuse(waiter, refusal) => {
                if let Refusal::Denied(error) = &refusal {
                    self.cluster.monitor.note_denial(error);
                }
                waiter.put(Err(Box::new(self.fault(refusal))));
            }
            Command::Close(lease) => lease.close_counted(),
            Command::Dial(id) => drop(tokio::spawn(self.clone().dial(id))),
        }
    }

    pub(super) fn fault(&self, refusal: Refusal) -> Fault {
        match refusal {
            Refusal::PoolTimeout => Signal::pool_timeout().into(),
            Refusal::Unavailable => self.cluster.monitor.unavailable().into(),
            Refusal::ServerFull(error) => {
                let error = error.severity("ERROR");
                Signal::classify(&error, false).map_or(error.into(), Fault::from)
            }
            Refusal::Denied(error) => error.into(),
        }
    }

    async fn dial(self: Arc<Self>, id: PoolId) {
        let Some(pool) = self.by_id(id) else { return };
        let outcome = pool.open().await;
        self.sync_availability();
        self.enforce_revocation(id, &pool.account);
        let spread = self.cluster.review(Instant::now());
        self.update(|scheduler, commands| {
            scheduler.set_spread(spread);
            scheduler.dialled(id, outcome, Instant::now(), commands);
        });
    }
}
