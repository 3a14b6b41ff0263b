//! Server connections for one user and database, within the caps.

mod admission;
mod clusters;
mod directory;
mod ledger;
mod link;
mod logins;
mod meters;
mod pause;
mod pinned;
mod pools;
mod status;
mod upkeep;

use std::sync::Arc;
use std::time::Instant;

pub use admission::{Admitted, Denied};
pub use clusters::Clusters;
use ledger::{Limits, PoolId};
pub use link::{Lease, Link};
use logins::Logins;
use parking_lot::Mutex;
pub use pause::Rest;
use pinned::Pinned;
pub use pools::Pools;
pub use status::ClusterStatus;

use super::auth::scram::Verifier;
use super::cluster::Login;
use super::session::{Closing, PinSlots, Terms, Want};
use super::signal::{Codes, Fault};
use super::sql::PinOn;
use super::wire::startup::{Parameter, Startup};
use super::wire::text;
use crate::config::{self, Route, Timeout};
use crate::net::Mailbox;

/// Where a waiter gets its answer.
pub type Grants = Arc<Mailbox<Result<Lease, Box<Fault>>>>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PoolKey {
    pub user: Box<[u8]>,
    pub database: Box<[u8]>,
    /// It runs `auth_query`, and so is kept apart from any client's settings.
    pub is_for_auth: bool,
}

/// A pool under one set of settings. A reload gives it a successor, which has the same
/// connections and queue if it is in the same cluster.
pub struct Pool {
    id: PoolId,
    pub key: PoolKey,
    pub route: Route,
    pub settings: Arc<config::Postgres>,
    pub terms: Arc<Terms>,
    pub pools: Arc<Pools>,
    /// Shared with every successor.
    pub account: Arc<Account>,
    /// Shared with its successors in this cluster.
    pinned: Arc<Mutex<Pinned>>,
}

/// What is known of the logins of a pool's user.
#[derive(Default)]
pub struct Account {
    logins: Mutex<Logins>,
    /// Held for a login check, so that only one at a time exceeds the cap.
    checking: tokio::sync::Mutex<()>,
    /// Held first by a login whose password is not the remembered one, so one that is waits for one guess at most.
    guessing: tokio::sync::Mutex<()>,
    /// What `auth_query` last gave for this user, for use during an outage.
    pub verifier: Mutex<Option<Verifier>>,
}

impl Pool {
    fn new(id: PoolId, key: PoolKey, route: Route, settings: Arc<config::Postgres>, pools: Arc<Pools>) -> Self {
        let terms = Arc::new(Terms {
            user: key.user.clone(),
            mode: route.mode,
            query_timeout: route.query_timeout.get(),
            idle_timeout: route.idle_in_transaction_timeout.get(),
            connect_timeout: route.connect_timeout.get(),
            replay_reads: settings.replay_reads,
            max_prepared: settings.max_prepared_statements,
            pin_on: PinOn::new(&settings.pin_on),
            codes: Codes(settings.signals.clone()),
            pins: PinSlots::of_pool(size(&route, &settings)),
            reads_sequences: Arc::default(),
            parsed: Default::default(),
        });
        Self { id, key, route, settings, terms, pools, account: Arc::default(), pinned: Arc::default() }
    }

    /// Takes over what `old` has learnt, before anyone uses this pool.
    fn succeed(&mut self, old: &Self) {
        let Some(terms) = Arc::get_mut(&mut self.terms) else {
            return;
        };
        (self.account, terms.reads_sequences) = (old.account.clone(), old.terms.reads_sequences.clone());
        if Arc::ptr_eq(&self.pools, &old.pools) {
            self.pinned = old.pinned.clone();
            terms.pins.share(&old.terms.pins);
        } else {
            // Other servers may have other passwords.
            self.account.logins.lock().expire();
        }
    }

    /// Whether a connection that was opened for `other` is as good as one of this pool's own.
    fn dials_as(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|pool| {
            let config::Postgres { server_tls, server_lifetime, server_idle_timeout, .. } = &*pool.settings;
            (pool.bounds(), pool.route.keepalive, server_tls.mode, &server_tls.ca, server_lifetime, server_idle_timeout)
        });
        own == others
    }

    fn limits(&self) -> Limits {
        let (connect_timeout, outage_timeout) = (self.route.connect_timeout.get(), self.route.outage_timeout.get());
        Limits { connections: size(&self.route, &self.settings), connect_timeout, outage_timeout }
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

    /// Those that the server enforces, by its names for them.
    fn bounds(&self) -> [(&'static str, Timeout); 3] {
        [
            ("lock_timeout", self.route.lock_timeout),
            ("statement_timeout", self.route.query_timeout),
            ("idle_in_transaction_session_timeout", self.route.idle_in_transaction_timeout),
        ]
    }

    /// How one of the pool's own connections logs in: with riprap's bounds as its defaults.
    fn login(&self) -> Arc<Login> {
        let bound = |(name, timeout): (&str, Timeout)| -> Option<Parameter> {
            Some((name.as_bytes().into(), timeout.get()?.as_millis().max(1).to_string().as_bytes().into()))
        };
        let settings = self.bounds().into_iter().filter_map(bound).collect();
        let (user, database) = (self.key.user.clone(), self.key.database.clone());
        let startup = Startup { user, database, settings, ..Startup::default() };
        Arc::new(Login { startup, credential: self.account.logins.lock().credential(), route: self.route.clone() })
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

impl std::fmt::Display for PoolKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "user {:?} on database {:?}", text(&self.user), text(&self.database))
    }
}
