//! The pools of one cluster, by id and by name.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::scheduler::PoolId;
use super::{Destination, Pool, PoolKey};

type Name = (PoolKey, Destination);

/// A pool is *current* while new clients get it. One that a reload has moved stays only for its earlier clients.
#[derive(Default)]
pub(super) struct Directory {
    current: HashMap<Name, PoolId>,
    /// The latest version of each.
    pools: HashMap<PoolId, Arc<Pool>>,
    last_id: PoolId,
}

impl Directory {
    /// The id of the current pool with this name, or a new id for one.
    pub fn id_for(&mut self, name: Name) -> PoolId {
        *self.current.entry(name).or_insert_with(|| {
            self.last_id += 1;
            self.last_id
        })
    }

    pub fn insert(&mut self, pool: Pool) -> Arc<Pool> {
        self.pools.entry(pool.id).insert_entry(Arc::new(pool)).get().clone()
    }

    pub fn get(&self, id: PoolId) -> Option<&Arc<Pool>> {
        self.pools.get(&id)
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.pools.values()
    }

    pub fn current(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.current.values().filter_map(|id| self.get(*id))
    }

    /// The latest version of `pool`, if it is current.
    pub fn successor(&self, pool: &Pool) -> Option<&Arc<Pool>> {
        self.get(pool.id).filter(|_| self.current.get(&name(pool)) == Some(&pool.id))
    }

    pub fn note_moved(&mut self, pool: &Pool) {
        self.current.remove(&name(pool));
    }

    /// `keep` is also told whether the pool is current.
    pub fn retain(&mut self, mut keep: impl FnMut(&Arc<Pool>, bool) -> bool) {
        let current: HashSet<_> = self.current.values().copied().collect();
        for (id, pool) in self.pools.extract_if(|id, pool| !keep(pool, current.contains(id))) {
            if current.contains(&id) {
                self.current.remove(&name(&pool));
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.pools.is_empty()
    }
}

fn name(pool: &Pool) -> Name {
    (pool.key.clone(), pool.destination.clone())
}
