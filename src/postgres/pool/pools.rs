//! All pools of one cluster, and the carrying out of what their ledger orders.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use super::directory::Directory;
use super::ledger::{Census, Ledger, Order, Orders, PoolId, Refusal};
use super::meters::Meters;
use super::{Grants, Lease, cap};
use crate::postgres::cluster::{Cluster, DialError};
use crate::postgres::signal::{Fault, Signal};
use crate::postgres::wire::Notice;

/// How many unknown logins are checked at once, so that strangers cannot fill the server.
const MAX_GUESSES: usize = 8;

pub struct Pools {
    pub cluster: Cluster,
    pub(super) ledger: Mutex<Ledger<Lease, Grants>>,
    pub(super) directory: Mutex<Directory>,
    pub(super) guesses: Semaphore,
    /// How many of the connections in use have a [`super::Rest`].
    pub(super) resting: AtomicUsize,
    /// Wakes the upkeep ahead of its time.
    pub(super) news: Notify,
    pub meters: Meters,
}

impl Pools {
    /// Starts their upkeep too.
    pub(super) fn start(cluster: Cluster, max_total: usize) -> Arc<Self> {
        let meters = Meters::new(&cluster.name);
        let ledger = Mutex::new(Ledger::new(cap(max_total), cluster.outlook()));
        let (directory, resting, news) = Default::default();
        let guesses = Semaphore::new(MAX_GUESSES);
        let pools = Arc::new(Self { cluster, ledger, directory, guesses, resting, news, meters });
        tokio::spawn(pools.clone().keep_up());
        pools
    }

    pub(super) fn limit_total(self: &Arc<Self>, max_total: usize) {
        self.update(|ledger, orders| ledger.limit_total(cap(max_total), orders));
    }

    /// For a cluster that the settings no longer name. Its upkeep ends once its pools are unused.
    pub(super) fn retire(&self) {
        self.cluster.retire();
        let _ledger = self.ledger.lock();
        self.meters.publish_census(Census::default());
    }

    /// Closes the idle connections to a database that is about to be dropped or copied.
    pub fn vacate(self: &Arc<Self>, database: &[u8]) {
        let pools: Vec<_> =
            self.directory.lock().pools.values().filter(|pool| *pool.key.database == *database).cloned().collect();
        for pool in pools {
            pool.account.logins.lock().expire();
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
        ledger.observe(self.cluster.outlook(), self.cluster.doubted_before());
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
        let find = || self.directory.lock().pools.get(&id).cloned();
        let Some(pool) = find() else {
            return;
        };
        let login = pool.login();
        let outcome = match self.cluster.connect(&login).await {
            // The settings were reloaded while it waited to dial.
            Ok(connection) if find().is_some_and(|successor| !successor.dials_as(&pool)) => {
                connection.close().await;
                Err(None)
            }
            Ok(connection) => Ok(Lease::new(connection, &pool)),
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
