//! All pools of one cluster, and the carrying out of what their ledger orders.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use super::ledger::{Ledger, Order, Orders, PoolId, Refusal};
use super::meters::Meters;
use super::{Grants, Lease, Pool, PoolKey};
use crate::config::{self, Route};
use crate::postgres::cluster::{Cluster, DialError};
use crate::postgres::signal::{Codes, Fault, Signal};
use crate::postgres::wire::Notice;

/// How many logins are checked at once, so that strangers cannot fill the server.
const MAX_CHECKS: usize = 8;

pub struct Pools {
    pub cluster: Cluster,
    pub(super) settings: Arc<config::Postgres>,
    pub(super) codes: Arc<Codes>,
    pub(super) ledger: Mutex<Ledger<Lease, Grants>>,
    pub(super) directory: Mutex<Directory>,
    pub(super) checks: Semaphore,
    /// Wakes the upkeep ahead of its time.
    pub(super) news: Notify,
    pub meters: Meters,
}

#[derive(Default)]
pub(super) struct Directory {
    pub ids: HashMap<PoolKey, PoolId>,
    pub pools: HashMap<PoolId, Arc<Pool>>,
    last_id: PoolId,
}

impl Pools {
    /// Starts their upkeep too.
    pub fn start(cluster: Cluster, settings: Arc<config::Postgres>, codes: Arc<Codes>) -> Arc<Self> {
        let meters = Meters::new(&cluster.name);
        let max_total = Some(settings.max_total_connections).filter(|cap| *cap > 0).unwrap_or(usize::MAX);
        let ledger = Mutex::new(Ledger::new(max_total, cluster.breaker()));
        let (directory, news, checks) = (Mutex::default(), Notify::new(), Semaphore::new(MAX_CHECKS));
        let pools = Arc::new(Self { cluster, settings, codes, ledger, directory, checks, news, meters });
        tokio::spawn(pools.clone().keep_up());
        pools
    }

    /// The pool for `key`. One that nobody manages to log in to is soon forgotten.
    pub fn pool(self: &Arc<Self>, key: PoolKey, route: Route) -> Arc<Pool> {
        let Directory { ids, pools, last_id } = &mut *self.directory.lock();
        let id = *ids.entry(key.clone()).or_insert_with(|| {
            *last_id += 1;
            *last_id
        });
        let add = || {
            let pool = Pool::new(id, key, route, self.clone());
            self.ledger.lock().add(id, pool.limits());
            Arc::new(pool)
        };
        pools.entry(id).or_insert_with(add).clone()
    }

    /// Closes the idle connections to a database that is about to be dropped or copied.
    pub fn vacate(self: &Arc<Self>, database: &[u8]) {
        let pools: Vec<_> =
            self.directory.lock().pools.values().filter(|pool| *pool.key.database == *database).cloned().collect();
        for pool in pools {
            pool.logins.lock().expire();
            self.update(|ledger, orders| ledger.vacate(pool.id, Instant::now(), orders));
        }
    }

    pub(super) fn hung_up(&self, last_words: Option<&Notice>) {
        self.cluster.hung_up(last_words);
        self.news.notify_one();
    }

    pub(super) fn went_silent(&self) {
        self.cluster.went_silent();
        self.observe();
        self.news.notify_one();
    }

    /// Tells the ledger what the cluster knows.
    pub(super) fn observe(&self) {
        let mut ledger = self.ledger.lock();
        ledger.observe(self.cluster.breaker(), self.cluster.doubted_before());
    }

    /// Changes the ledger, and carries out its orders once the lock is given up.
    #[inline]
    pub(super) fn update<T>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Ledger<Lease, Grants>, &mut Orders<Lease, Grants>) -> T,
    ) -> T {
        let mut orders = Orders::new();
        let outcome = change(&mut self.ledger.lock(), &mut orders);
        if !orders.is_empty() {
            orders.into_iter().for_each(|order| self.carry_out(order));
        }
        outcome
    }

    fn carry_out(self: &Arc<Self>, order: Order<Lease, Grants>) {
        match order {
            Order::Grant(waiter, lease) => waiter.put(Ok(lease)),
            Order::Refuse(waiter, refusal) => waiter.put(Err(Box::new(self.fault(refusal)))),
            Order::Close(lease) => lease.retire(),
            Order::Dial(id) => drop(tokio::spawn(self.clone().dial(id))),
        }
    }

    pub(super) fn fault(&self, refusal: Refusal) -> Fault {
        match refusal {
            Refusal::PoolTimeout => Signal::pool_timeout().into(),
            Refusal::Unavailable => self.cluster.unavailable().into(),
            Refusal::ServerFull(error) => {
                let error = error.severity("ERROR");
                Signal::classify(&error, false).map_or(error.into(), Fault::from)
            }
            Refusal::Denied(error) => error.into(),
        }
    }

    async fn dial(self: Arc<Self>, id: PoolId) {
        let Some(pool) = self.directory.lock().pools.get(&id).cloned() else {
            return;
        };
        let credential = pool.logins.lock().credential();
        let login = pool.login(credential);
        let outcome = match self.cluster.connect(&login).await {
            Ok(connection) => Ok(Lease::new(connection, &self, id)),
            Err(DialError::Unreachable { .. }) => Err(None),
            Err(DialError::Refused(error)) if error.code().is_class(b"53") => Err(Some(Refusal::ServerFull(error))),
            Err(DialError::Refused(error)) => Err(pool.refused(&login.credential, error).map(Refusal::Denied)),
            Err(DialError::NeedsPassword) => {
                Err(pool.refused(&login.credential, Notice::wrong_password(&pool.key.user)).map(Refusal::Denied))
            }
        };
        self.observe();
        self.update(|ledger, orders| ledger.dialled(id, outcome, Instant::now(), orders));
    }
}
