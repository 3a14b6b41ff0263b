//! Server connections for one user and database, within the caps.

mod admission;
mod ledger;
mod link;
mod logins;
mod meters;
mod pools;
mod upkeep;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

pub use admission::{Admitted, Denied};
use ledger::{Limits, PoolId};
pub use link::{Lease, Link};
use logins::Logins;
use parking_lot::Mutex;
pub use pools::Pools;

use super::auth::Credential;
use super::auth::scram::Verifier;
use super::cluster::Login;
use super::session::{Closing, PinSlots, Terms, Want};
use super::signal::Fault;
use super::wire::startup::{Parameter, Startup};
use super::wire::text;
use crate::config::{Route, Timeout};
use crate::health::EventKind;
use crate::net::Mailbox;

const PIN_WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// Where a waiter gets its answer.
pub type Grants = Arc<Mailbox<Result<Lease, Box<Fault>>>>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PoolKey {
    pub user: Box<[u8]>,
    pub database: Box<[u8]>,
    /// It runs `auth_query`, and so is kept apart from any client's settings.
    pub is_for_auth: bool,
}

pub struct Pool {
    id: PoolId,
    pub key: PoolKey,
    pub route: Route,
    pub terms: Arc<Terms>,
    pub pools: Arc<Pools>,
    logins: Mutex<Logins>,
    /// Held for a login check, so that only one at a time exceeds the cap.
    checking: tokio::sync::Mutex<()>,
    /// What `auth_query` last gave for this user, for use during an outage.
    pub verifier: Mutex<Option<Verifier>>,
    pinned: AtomicUsize,
    pin_warning: Mutex<Option<Instant>>,
}

impl Pool {
    fn new(id: PoolId, key: PoolKey, route: Route, pools: Arc<Pools>) -> Self {
        let settings = &pools.settings;
        let terms = Arc::new(Terms {
            user: key.user.clone(),
            mode: route.mode,
            query_timeout: route.query_timeout.get(),
            idle_timeout: route.idle_in_transaction_timeout.get(),
            connect_timeout: route.connect_timeout.get(),
            replay_reads: settings.replay_reads,
            max_prepared: settings.max_prepared_statements,
            pin_on: super::sql::PinOn::new(&settings.pin_on),
            codes: pools.codes.clone(),
            pins: PinSlots::of_pool(size(&route, &pools)),
            reads_sequences: AtomicBool::new(false),
            parsed: Default::default(),
        });
        let (logins, checking, verifier, pinned, pin_warning) = Default::default();
        Self { id, key, route, terms, pools, logins, checking, verifier, pinned, pin_warning }
    }

    fn limits(&self) -> Limits {
        let (connect_timeout, outage_timeout) = (self.route.connect_timeout.get(), self.route.outage_timeout.get());
        Limits { connections: size(&self.route, &self.pools), connect_timeout, outage_timeout }
    }

    /// An idle connection, or `None` if the answer will come through `grants`.
    #[inline]
    pub fn acquire(&self, want: Want, grants: &Grants, now: Instant) -> Option<Lease> {
        loop {
            let lease =
                self.pools.update(|ledger, orders| ledger.acquire(self.id, want, || grants.clone(), now, orders))?;
            if lease.link.is_quiet() {
                return Some(lease);
            }
            lease.link.close(Closing::Unfit);
        }
    }

    /// Leaves the queue, and says whether that was in time. If not, an answer is on its way.
    pub fn withdraw(&self, grants: &Grants) -> bool {
        self.pools.ledger.lock().withdraw(self.id, |waiter| Arc::ptr_eq(waiter, grants))
    }

    #[inline]
    pub fn release(&self, lease: Lease, now: Instant) {
        self.pools.update(|ledger, orders| ledger.release(self.id, lease, now, orders));
    }

    /// Counts a client that has been pinned, and warns when pins hold half the pool.
    pub fn pinned(&self, now: Instant) {
        self.pools.meters.pins.increment(1);
        let (pinned, size) = (self.pinned.fetch_add(1, Ordering::Relaxed) + 1, self.limits().connections);
        let mut warned = self.pin_warning.lock();
        if pinned >= size.div_ceil(2) && warned.is_none_or(|at| at + PIN_WARNING_INTERVAL <= now) {
            *warned = Some(now);
            let message =
                format!("pinned clients hold {pinned} of the {size} connections for {}; the log says why", self.key);
            self.pools.cluster.raise(EventKind::Error, message);
        }
    }

    pub fn unpinned(&self) {
        self.pools.meters.pins.decrement(1);
        self.pinned.fetch_sub(1, Ordering::Relaxed);
    }

    /// How one of the pool's own connections logs in: with riprap's bounds as its defaults.
    fn login(&self, credential: Credential) -> Arc<Login> {
        let bound = |(name, timeout): (&str, Timeout)| -> Option<Parameter> {
            Some((name.as_bytes().into(), timeout.get()?.as_millis().max(1).to_string().as_bytes().into()))
        };
        let bounds = [
            ("lock_timeout", self.route.lock_timeout),
            ("statement_timeout", self.route.query_timeout),
            ("idle_in_transaction_session_timeout", self.route.idle_in_transaction_timeout),
        ];
        let (user, database) = (self.key.user.clone(), self.key.database.clone());
        let startup =
            Startup { user, database, settings: bounds.into_iter().filter_map(bound).collect(), ..Startup::default() };
        Arc::new(Login { startup, credential, route: self.route.clone() })
    }
}

/// The most connections that a pool can have.
fn size(route: &Route, pools: &Pools) -> usize {
    [route.max_connections, pools.settings.max_total_connections]
        .into_iter()
        .filter(|cap| *cap > 0)
        .min()
        .unwrap_or(usize::MAX)
}

impl std::fmt::Display for PoolKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "user {:?} on database {:?}", text(&self.user), text(&self.database))
    }
}
