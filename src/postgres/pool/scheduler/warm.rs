//! Keeps a pool's minimum of connections open, with whatever room no client is waiting for.

use std::time::{Duration, Instant};

use super::pool_state::PoolState;
use super::{Commands, DIALS_PER_CLUSTER, PoolId, Pooled, Refusal, Scheduler};

/// The most dials at once for one pool's minimum.
const DIALS_PER_POOL: usize = 2;
/// How long a minimum is let go after the server was full, or after it stood in someone's way.
const SUSPENSION: Duration = Duration::from_secs(10);

impl<C: Pooled, W> Scheduler<C, W> {
    pub fn set_minimum(&mut self, pool: PoolId, minimum: usize) {
        self.pools.entry(pool).and_modify(|state| state.minimum = minimum);
    }

    /// Opens no connections for the minimum of `pool` for a while.
    pub fn suspend_minimum(&mut self, pool: PoolId, now: Instant) {
        self.pools.entry(pool).and_modify(|state| state.suspended_at = Some(now));
    }

    /// The server had no room for another pool, so the one of `pools` that has most idle connections closes one.
    pub fn give_way(&mut self, pools: &[PoolId], now: Instant, commands: &mut Commands<C, W>) {
        pools.iter().for_each(|pool| self.suspend_minimum(*pool, now));
        let warm = self.pools.iter_mut().filter(|(id, state)| pools.contains(id) && state.minimum > 0);
        if let Some((_, state)) = warm.max_by_key(|(_, state)| state.idle.len())
            && let Some((connection, _)) = state.idle.pop_front()
        {
            state.close(connection, &mut self.closing, commands);
        }
    }

    /// During an outage the cluster's probe finds the server.
    pub(super) fn warm_up(&mut self, now: Instant, commands: &mut Commands<C, W>) {
        let is_short_of_room = |state: &PoolState<C, W>| {
            !state.waiters.is_empty() && matches!(state.refused, Some((Refusal::ServerFull(_), _)))
        };
        if !self.needs_dial.is_empty()
            || self.availability.breaker.is_down()
            || self.pools.values().any(is_short_of_room)
        {
            return;
        }
        while self.total < self.max_total && self.recent_dials < DIALS_PER_CLUSTER / 2 {
            let cold = self.pools.iter().filter(|(_, state)| state.is_cold(now));
            let Some((&pool, _)) = cold.min_by_key(|(_, state)| state.total) else { return };
            self.dial(pool, now, commands);
        }
    }
}

impl<C: Pooled, W> PoolState<C, W> {
    fn is_cold(&self, now: Instant) -> bool {
        let is_suspended = self.suspended_at.is_some_and(|at| now < at + SUSPENSION);
        let may_dial = match &self.refused {
            None => self.dialling < DIALS_PER_POOL,
            Some((Refusal::ServerFull(_), at)) => self.dialling == 0 && *at + SUSPENSION <= now,
            Some(_) => false,
        };
        self.open() + self.dialling < self.minimum
            && self.total < self.limits.connections
            && may_dial
            && !(is_suspended || self.is_paused || self.is_hung)
    }
}
