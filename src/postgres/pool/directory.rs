//! Finding a cluster's pools, replacing them after a reload, and forgetting them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::ledger::{Limits, PoolId};
use super::{Pool, PoolKey, Pools};
use crate::config::{self, Route};

/// How long a login is remembered for an outage, once its pool has no client and no connection.
const FORGET_AFTER: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct Directory {
    /// A pool that has moved to another cluster is not among these.
    ids: HashMap<PoolKey, PoolId>,
    pub pools: HashMap<PoolId, Arc<Pool>>,
    last_id: PoolId,
}

impl Pools {
    /// The pool for `key` under `settings`. One that nobody manages to log in to is soon forgotten.
    /// If it is new here, it takes over the logins of its `predecessor` in another cluster.
    pub fn pool(
        self: &Arc<Self>,
        key: &PoolKey,
        route: Route,
        settings: &Arc<config::Postgres>,
        predecessor: Option<&Pool>,
    ) -> Arc<Pool> {
        let Directory { ids, pools, last_id } = &mut *self.directory.lock();
        let id = ids.get(key).copied().unwrap_or_else(|| {
            *last_id += 1;
            ids.insert(key.clone(), *last_id);
            *last_id
        });
        let known = pools.get(&id);
        if let Some(pool) = known.filter(|pool| Arc::ptr_eq(&pool.settings, settings)) {
            return pool.clone();
        }
        let mut pool = Pool::new(id, key.clone(), route, settings.clone(), self.clone());
        if let Some(old) = known.map(Arc::as_ref).or(predecessor) {
            pool.succeed(old);
        }
        self.update(|ledger, orders| {
            ledger.limit(id, pool.limits(), orders);
            if known.is_some_and(|old| !old.dials_as(&pool)) {
                ledger.renew(id, Instant::now(), orders);
            }
        });
        pools.entry(id).insert_entry(Arc::new(pool)).get().clone()
    }

    /// Those that new clients would be given.
    pub(super) fn current(&self) -> Vec<Arc<Pool>> {
        let directory = self.directory.lock();
        directory.ids.values().filter_map(|id| directory.pools.get(id).cloned()).collect()
    }

    /// Gives a pool that has moved no more connections, and closes those it has as they come back.
    pub(super) fn evict(self: &Arc<Self>, pool: &Pool) {
        self.directory.lock().ids.remove(&pool.key);
        self.update(|ledger, orders| ledger.limit(pool.id, Limits { connections: 0, ..pool.limits() }, orders));
    }

    /// Says whether any pool is left.
    pub(super) fn forget_unused(&self, now: Instant) -> bool {
        let (is_away, is_retired) = (self.cluster.outlook().is_away(), self.cluster.is_retired());
        let Directory { ids, pools, .. } = &mut *self.directory.lock();
        pools.retain(|id, pool| {
            let is_current = ids.get(&pool.key) == Some(id);
            // A client that has yet to follow a reload holds an earlier pool, which shares these with this one.
            let is_held = Arc::strong_count(pool) > 1
                || Arc::strong_count(&pool.pinned) > 1
                || (is_current && Arc::strong_count(&pool.account) > 1);
            // Anyone can cause a pool for `auth_query`, and its login is in the settings.
            let accepted_at = || pool.account.logins.lock().accepted_at().filter(|_| !pool.key.is_for_auth);
            let is_remembered = || accepted_at().is_some_and(|at| is_away || now < at + FORGET_AFTER);
            let is_kept = is_held || (is_current && !is_retired && is_remembered()) || !self.ledger.lock().remove(*id);
            if is_current && !is_kept {
                ids.remove(&pool.key);
            }
            is_kept
        });
        !pools.is_empty()
    }
}
