//! Pools of server connections. A [`Pool`] serves one user and database, [`Pools`] are all the pools of one cluster,
//! and [`Clusters`] finds the pool for a client.

mod abandoned;
mod account;
mod by_database;
mod clusters;
mod destination;
mod dial;
mod directory;
mod lease;
mod lease_request;
mod listener;
mod login_cache;
mod login_check;
mod look_up;
mod maintenance;
mod metrics;
mod overflow;
mod pinned;
mod pools;
mod recoveries;
mod report;
mod revocation;
mod scheduler;
mod statistics;

use std::sync::Arc;
use std::time::Instant;

pub use account::{Account, Admitted};
pub use clusters::Clusters;
pub use destination::Destination;
pub use lease::{Lease, ServerSocket};
pub use listener::serve_listeners;
pub use login_check::{Admission, LoginCheck};
use look_up::LookUps;
pub use overflow::overflow;
use parking_lot::Mutex;
use pinned::{PinnedClient, PinnedClients};
pub use pools::Pools;
use recoveries::LastOutage;
pub use report::{ClusterReport, PoolReport, ServerReport};
use scheduler::{Counts, Limits, PoolId};
use serde::Serialize;
use statistics::PoolStats;
pub use statistics::{DatabaseUsage, Membership};
use tokio_util::task::task_tracker::{TaskTracker, TaskTrackerToken};

use super::auth::Credential;
use super::cluster::{Availability, ClusterState, Login};
use super::session::{CheckoutRequest, CloseReason, PinSlots, SessionConfig};
use super::signal::{Codes, Fault};
use super::sql::{PinOn, Pins};
use super::wire::text;
use crate::config::{self, Route};
use crate::health::EventKind;
use crate::health::clients::seconds;
use crate::net::{ClientAddress, Mailbox};

/// Where a waiting client receives its connection or its error.
pub type GrantMailbox = Arc<Mailbox<Result<Lease, Box<Fault>>>>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PoolKey {
    pub user: Box<[u8]>,
    pub database: Box<[u8]>,
    /// The pool runs `auth_query`. It is separate so that no client's settings affect that query.
    pub is_for_auth: bool,
}

/// A pool under one version of the settings. A reload replaces it with a successor, which keeps the connections and the
/// queue if it has the same destination in the same cluster.
pub struct Pool {
    id: PoolId,
    pub key: PoolKey,
    pub destination: Destination,
    pub route: Route,
    pub settings: Arc<config::Postgres>,
    pub session_config: Arc<SessionConfig>,
    pub pools: Arc<Pools>,
    /// Shared with every successor.
    pub account: Arc<Account>,
    /// Shared with its successors in this cluster.
    pinned: Arc<Mutex<PinnedClients>>,
    /// Shared with its successors in this cluster.
    look_ups: Arc<LookUps>,
    /// Shared with its successors in this cluster.
    pub stats: Arc<PoolStats>,
    /// Counts the tokens from [`Self::idle_guard`], and from its successors in this cluster.
    idle_guards: TaskTracker,
}

#[derive(Serialize)]
pub struct ClusterStatus {
    #[serde(flatten)]
    state: ClusterState,
    last_outage: Option<LastOutage>,
    pools: Vec<PoolStatus>,
}

#[derive(Serialize)]
struct PoolStatus {
    user: String,
    database: String,
    /// 0 is no cap.
    max_connections: usize,
    #[serde(flatten)]
    counts: Counts,
    longest_wait_seconds: f64,
    pinned: Vec<PinnedClient>,
}

impl Pool {
    fn new(id: PoolId, key: PoolKey, route: Route, settings: Arc<config::Postgres>, pools: Arc<Pools>) -> Self {
        let destination = Destination::new(&key, &route);
        let session_config = Arc::new(SessionConfig {
            user: destination.user().into(),
            mode: route.mode,
            query_timeout: route.query_timeout.get(),
            idle_timeout: route.idle_in_transaction_timeout.get(),
            connect_timeout: route.connect_timeout.get(),
            replay_reads: settings.replay_reads,
            resolve_commits: route.resolve_commits,
            replay_transactions: route.replay_transactions,
            max_journal: usize::try_from(route.max_journal.0).unwrap_or(usize::MAX),
            replays: Arc::default(),
            max_prepared: settings.max_prepared_statements,
            pin_on: PinOn::new(&settings.pin_on),
            codes: Codes(settings.signals.clone()),
            lock_timeout: route.lock_timeout.get(),
            pins: PinSlots::new(size(&route, &settings), pools.pin_limit.clone()),
            surveyor: pools.surveyor(destination.database()),
            notifications: Arc::default(),
            sequences: Arc::default(),
            parsed: Default::default(),
        });
        let (account, pinned, look_ups, stats, idle_guards) = Default::default();
        Self {
            id,
            key,
            destination,
            route,
            settings,
            session_config,
            pools,
            account,
            pinned,
            look_ups,
            stats,
            idle_guards,
        }
    }

    /// Takes over the caches and counts of `old`. Call it before the pool is shared.
    fn inherit(&mut self, old: &Self) {
        let has_stayed = self.shares_connections_with(old);
        let Some(session_config) = Arc::get_mut(&mut self.session_config) else { return };
        if self.destination.has_logins_of(&old.destination) {
            self.account = old.account.clone();
        }
        session_config.replays = old.session_config.replays.clone();
        session_config.sequences = old.session_config.sequences.clone();
        if has_stayed {
            self.pinned = old.pinned.clone();
            self.look_ups = old.look_ups.clone();
            self.stats = old.stats.clone();
            self.idle_guards = old.idle_guards.clone();
            session_config.pins.inherit(&old.session_config.pins);
            session_config.notifications = old.session_config.notifications.clone();
        } else {
            self.account.move_to_other_servers();
        }
    }

    /// Whether both are versions of one pool, which no reload has moved.
    pub fn shares_connections_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.pools, &other.pools) && self.id == other.id
    }

    /// Whether a client that logged in to `old` may go on here. Otherwise its login says nothing about this pool's role,
    /// or this pool lacks its password. A pool that refuses every client says so itself.
    pub fn takes_clients_of(&self, old: &Self) -> bool {
        let both_have_server_users = self.route.server_user.is_some() && old.route.server_user.is_some();
        Arc::ptr_eq(&self.account, &old.account) || both_have_server_users || self.route.is_refused
    }

    /// How many connections it keeps open. It needs a login that the server has accepted.
    fn minimum(&self) -> usize {
        let is_wanted = self.route.min_connections > 0 && self.has_login();
        if is_wanted { self.route.min_connections.min(size(&self.route, &self.settings)) } else { 0 }
    }

    /// Whether both pools open connections with the same settings.
    fn dials_like(&self, other: &Self) -> bool {
        let (own, others) = (&self.settings, &other.settings);
        self.route.bounds() == other.route.bounds()
            && self.route.keepalive == other.route.keepalive
            && own.server_tls == others.server_tls
            && (own.server_lifetime, own.server_idle_timeout) == (others.server_lifetime, others.server_idle_timeout)
    }

    fn limits(&self) -> Limits {
        let (connect_timeout, outage_timeout) = (self.route.connect_timeout.get(), self.route.outage_timeout.get());
        Limits { connections: size(&self.route, &self.settings), connect_timeout, outage_timeout }
    }

    /// Counts a client that has logged in.
    pub fn join(&self) -> Membership {
        self.stats.logged_in(&self.key.database, &self.pools.metrics);
        self.stats.join()
    }

    /// An idle connection, or `None` if the client was queued and its answer will come through `grants`.
    #[inline]
    pub fn acquire(&self, checkout: CheckoutRequest, grants: &GrantMailbox, now: Instant) -> Option<Lease> {
        loop {
            let idle = self
                .pools
                .update(|scheduler, commands| scheduler.acquire(self.id, checkout, || grants.clone(), now, commands));
            let Some(lease) = idle else {
                self.pools.note_waiter();
                return None;
            };
            if lease.socket.is_quiet() {
                return Some(lease);
            }
            lease.socket.close(CloseReason::Unusable);
        }
    }

    /// The cluster's, with the pauses of this pool's database.
    pub fn availability(&self) -> Availability {
        self.pools.cluster.monitor.availability().of(&self.key.database)
    }

    /// Runs `work` until the deadline of a client that began to wait at `began`.
    async fn within<T>(&self, began: Instant, work: impl Future<Output = T>) -> Option<T> {
        self.pools.cluster.within(began, &self.key.database, &self.route, work).await
    }

    /// Tells a pause not to wait for a connection that a client keeps but will not use. Drop the token before the
    /// connection is released.
    pub fn idle_guard(&self) -> TaskTrackerToken {
        self.idle_guards.token()
    }

    /// Whether clients hold all the connections that it may have.
    pub fn is_full(&self) -> bool {
        self.pools.update(|scheduler, _| scheduler.pool_counts(self.id)).0.active >= self.limits().connections
    }

    /// Takes a client out of the queue. If this returns false, its answer is already on the way.
    pub fn withdraw(&self, grants: &GrantMailbox) -> bool {
        self.pools.update(|scheduler, _| scheduler.withdraw(self.id, |waiter| Arc::ptr_eq(waiter, grants)))
    }

    #[inline]
    pub fn release(&self, lease: Lease, now: Instant) {
        self.pools.update(|scheduler, commands| scheduler.release(self.id, lease, now, commands));
    }

    /// Records why a client is pinned, and warns when pinned clients hold half the pool.
    pub fn pin(&self, pid: i32, address: ClientAddress, pins: Pins, now: Instant) {
        let reason = pins.names();
        let (user, database) = (text(&self.key.user), text(&self.key.database));
        tracing::info!(%address, pid, user = &*user, database = &*database, reason, "pinned a client");

        let (mut clients, size) = (self.pinned.lock(), self.limits().connections);
        if clients.insert(pid, address, reason, now) {
            self.pools.metrics.pinned();
            if let Some(pinned) = clients.count_to_warn_of(size, now) {
                let key = &self.key;
                let message =
                    format!("pinned clients hold {pinned} of the {size} connections for {key}; the log says why");
                self.pools.cluster.monitor.advise(message);
            }
        }
    }

    /// Tells the operator of something that a session has met.
    pub fn warn(&self, message: &str) {
        self.pools.cluster.monitor.raise(EventKind::Error, format!("{}: {message}", self.key));
    }

    pub fn unpin(&self, pid: i32) {
        if let Some(address) = self.pinned.lock().remove(pid) {
            tracing::debug!(%address, pid, "unpinned a client");
            self.pools.metrics.unpinned();
        }
    }

    fn status(&self, now: Instant) -> PoolStatus {
        let (counts, first_waiter) = self.pools.update(|scheduler, _| scheduler.pool_counts(self.id));
        PoolStatus {
            user: text(&self.key.user).into(),
            database: text(&self.key.database).into(),
            max_connections: Some(self.limits().connections).filter(|cap| *cap < usize::MAX).unwrap_or(0),
            counts,
            longest_wait_seconds: seconds(first_waiter.unwrap_or(now), now),
            pinned: self.pinned.lock().list(),
        }
    }

    /// Makes the pool log in with a credential from the settings.
    pub fn configure(&self, credential: Credential) {
        self.account.logins().accept(credential, Instant::now());
    }

    /// As [`Self::configure`], if that is a new password. The next client's login has the server check it.
    pub fn renew(&self, credential: Credential) {
        let mut logins = self.account.logins();
        if credential != Credential::None && !logins.is_cached(&credential) {
            logins.accept(credential, Instant::now());
            logins.expire();
            drop(logins);
            self.pools.update(|scheduler, commands| scheduler.set_denial(self.id, None, Instant::now(), commands));
        }
    }

    /// Whether it has a login that the server has not refused.
    pub fn has_login(&self) -> bool {
        self.account.logins().accepted_at().is_some()
    }
}

/// The most connections that a pool can have.
fn size(route: &Route, settings: &config::Postgres) -> usize {
    cap(route.max_connections).min(cap(settings.max_total_connections))
}

/// In the settings, 0 is no cap.
fn cap(setting: usize) -> usize {
    if setting == 0 { usize::MAX } else { setting }
}

impl PoolKey {
    fn is_of(&self, login: &Login) -> bool {
        (&self.user, &self.database) == (&login.startup.user, &login.startup.database)
    }
}

impl std::fmt::Display for PoolKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "user {:?} on database {:?}", text(&self.user), text(&self.database))
    }
}
