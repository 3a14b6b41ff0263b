//! Leaving a cluster's servers alone during a pause.

use std::sync::atomic::Ordering;
use std::time::Instant;

use super::Cluster;

/// The right to dial, which counts as work on the servers until it is dropped.
pub(super) struct Leave<'a>(&'a Cluster);

impl Cluster {
    pub fn set_paused(&self, is_paused: bool, now: Instant) {
        self.view.lock().needs_probe |= !is_paused;
        self.outlook.send_modify(|outlook| outlook.set_paused(is_paused, now));
    }

    /// Whether a login is under way on a server that may be there to notice it.
    pub fn is_dialling(&self) -> bool {
        self.attempts.load(Ordering::Relaxed) > 0 && !self.breaker().is_down()
    }

    pub(super) async fn leave_to_dial(&self) -> Leave<'_> {
        let mut outlook = self.watch();
        // No pause can begin while this is borrowed, so one that has begun sees every attempt.
        let _unpaused = outlook.wait_for(|outlook| !outlook.is_paused()).await;
        self.attempts.fetch_add(1, Ordering::Relaxed);
        Leave(self)
    }
}

impl Drop for Leave<'_> {
    fn drop(&mut self) {
        self.0.attempts.fetch_sub(1, Ordering::Relaxed);
    }
}
