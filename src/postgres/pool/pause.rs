//! Pausing a cluster's pools, and knowing when its servers are quiet.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::Pools;

/// Says that a client which keeps its connection will begin nothing on it. It must be dropped
/// before the connection is given back.
pub struct Rest(Arc<Pools>);

impl Pools {
    pub(super) fn set_paused(self: &Arc<Self>, is_paused: bool, now: Instant) {
        self.cluster.set_paused(is_paused, now);
        self.observe();
        self.update(|ledger, orders| if is_paused { ledger.pause(now, orders) } else { ledger.resume(now, orders) });
    }

    pub fn rest(self: &Arc<Self>) -> Rest {
        self.resting.fetch_add(1, Ordering::SeqCst);
        Rest(self.clone())
    }

    pub(super) fn are_quiet(&self) -> bool {
        let is_dialling = self.cluster.is_dialling();
        let ledger = self.ledger.lock();
        !is_dialling && ledger.busy() <= self.resting.load(Ordering::SeqCst)
    }
}

impl Drop for Rest {
    fn drop(&mut self) {
        self.0.resting.fetch_sub(1, Ordering::SeqCst);
    }
}
