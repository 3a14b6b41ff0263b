//! How a client's task follows a pause, a reload and a shutdown. Until there is one, that costs it
//! one read of a number that does not change.

use std::sync::Arc;
use std::time::Instant;

use super::Driver;
use crate::net;
use crate::postgres::client::Stage;
use crate::postgres::session::Gate;

impl Driver {
    #[inline]
    pub(super) fn read_news(&mut self, now: Instant) {
        let edition = self.shared.edition();
        if edition != self.edition {
            self.edition = edition;
            self.take_in_news(now);
        }
    }

    #[cold]
    fn take_in_news(&mut self, now: Instant) {
        // First, so that a pause which this client does not see cannot count it as resting.
        self.rest = None;
        let regime = self.shared.regime();
        self.is_outdated = !Arc::ptr_eq(&regime.rules.settings, &self.pool.settings);
        match regime.stage {
            Stage::Serving => self.session.set_gate(if regime.is_paused { Gate::Paused } else { Gate::Open }, now),
            Stage::Draining => self.session.set_gate(Gate::Closing, now),
            Stage::Closed => self.session.cut_off(now),
        }
        self.act(now);
    }

    /// Does what had to wait until nothing else moved, and says whether there is more to do.
    #[inline]
    pub(super) fn comply(&mut self, now: Instant) -> bool {
        (self.is_outdated && self.leave_old_pool(now)) || (self.session.gate() != Gate::Open && self.heed_gate(now))
    }

    #[cold]
    fn leave_old_pool(&mut self, now: Instant) -> bool {
        if self.link.is_some() || (self.awaits_grant && !self.pool.withdraw(&self.grants)) {
            return false;
        }
        self.awaits_grant = false;
        self.join_new_pool();
        if let Some(want) = self.session.wanted() {
            self.acquire(want, now);
            self.act(now);
        }
        true
    }

    /// For a client that has no connection and no place in a queue.
    #[cold]
    pub(super) fn join_new_pool(&mut self) {
        let pool = self.shared.clusters.pool(&self.pool.key);
        let _ = net::retune(self.stream.tcp(), pool.route.keepalive.get());
        self.session.agree_to(pool.terms.clone());
        (self.pool, self.is_outdated) = (pool, false);
    }

    #[cold]
    fn heed_gate(&mut self, now: Instant) -> bool {
        let is_dismissed = self.session.dismiss(now);
        self.act(now);
        let rest = self.rest.take();
        self.rest = self.session.is_resting().then(|| rest.unwrap_or_else(|| self.pool.pools.rest()));
        is_dismissed
    }
}
