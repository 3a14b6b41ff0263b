//! Decides, without I/O, which client gets which connection of a cluster's pools, and when to dial or close one.
//!
//! A connection counts against the caps from [`Command::Dial`] until [`Scheduler::closed`] or
//! [`Scheduler::abandoned_ended`].

mod pool_state;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
mod warm;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use pool_state::PoolState;
pub use pool_state::{Command, Commands, Counts, FULL_SERVER_BACKOFF, Limits, PoolDetail, PoolId, Pooled, Refusal};

use super::revocation::Revocation;
use crate::postgres::cluster::Availability;
use crate::postgres::session::CheckoutRequest;
use crate::postgres::wire::Notice;

/// The most dials at once, so that a server that has just come back is not flooded with logins.
const DIALS_PER_CLUSTER: usize = 12;
/// Dials that have taken this long are no flood, and do not keep others from starting.
const SLOW_DIAL: Duration = Duration::from_secs(1);

/// Under `max_total_connections`, how long a pool that has its fair share goes without a connection before it gets one more.
const MAX_STALL: Duration = Duration::from_millis(250);

/// `C` is a connection, and `W` identifies a waiting client.
pub struct Scheduler<C, W> {
    pools: BTreeMap<PoolId, PoolState<C, W>>,
    /// Pools that need a connection, and are held back only by the cluster's limits.
    needs_dial: BTreeSet<PoolId>,
    /// The pool for which another has closed a connection.
    yielded_to: Option<PoolId>,
    max_total: usize,
    total: usize,
    /// The dials that count against [`DIALS_PER_CLUSTER`], and when the latest began.
    recent_dials: usize,
    last_dial: Option<Instant>,
    /// The dials of pools whose logins hang.
    hung: usize,
    closing: usize,
    /// Idle connections may lead to a former primary, and are not given out.
    is_held: bool,
    /// How many servers each pool spreads its clients over.
    spread: usize,
    availability: Availability,
    /// Connections opened before this may lead to a server that is gone.
    stale_before: Option<Instant>,
}

impl<C: Pooled, W> Scheduler<C, W> {
    pub fn new(max_total: usize, availability: Availability) -> Self {
        let (pools, needs_dial, yielded_to, last_dial, is_held, stale_before) = Default::default();
        let [total, recent_dials, hung, closing] = [0; 4];
        Self {
            pools,
            needs_dial,
            yielded_to,
            max_total,
            total,
            recent_dials,
            last_dial,
            hung,
            closing,
            is_held,
            spread: 1,
            availability,
            stale_before,
        }
    }

    /// Forgets a pool if it has no connection and no waiter, and says whether it did.
    pub fn remove(&mut self, pool: PoolId) -> bool {
        let is_unused = self.pools.get(&pool).is_some_and(|state| state.total == 0 && state.waiters.is_empty());
        is_unused && self.pools.remove(&pool).is_some()
    }

    pub fn set_availability(&mut self, availability: Availability, stale_before: Option<Instant>) {
        if availability != self.availability {
            self.pools.values_mut().for_each(|state| state.is_paused = availability.is_paused_for(&state.database));
        }
        (self.availability, self.stale_before) = (availability, stale_before);
    }

    /// An idle connection for `checkout`, if there is one. If not, `waiter` joins the queue.
    pub fn acquire(
        &mut self,
        pool: PoolId,
        checkout: CheckoutRequest,
        waiter: impl FnOnce() -> W,
        now: Instant,
        commands: &mut Commands<C, W>,
    ) -> Option<C> {
        let state = self.pools.get_mut(&pool)?;
        if let Some(revocation) = state.revocation.as_ref().filter(|revocation| revocation.covers(checkout.client)) {
            commands.push(Command::Refuse(waiter(), Refusal::Denied(revocation.error())));
            return None;
        }
        // A pool gets a connection to each server first, or a lone client would use only one.
        let must_grow = self.spread > 1
            && state.total < self.spread.min(state.limits.connections)
            && state.refused.is_none()
            && self.total < self.max_total
            && !self.availability.breaker.is_down();
        while !(state.is_paused || self.is_held || must_grow)
            && let Some(connection) = state.take_idle(&checkout, self.spread > 1)
        {
            if state.is_reusable(&connection, Some(&checkout), self.stale_before, now) {
                return Some(connection);
            }
            state.close(connection, &mut self.closing, commands);
            // The rest are too old for this client only, and closing one has made room to dial.
            if checkout.opened_after.is_some()
                && state.idle.iter().all(|(idle, _)| Some(idle.opened()) < checkout.opened_after)
            {
                break;
            }
        }
        // A client that retries after a lost connection keeps its place in the queue.
        let index =
            state.waiters.iter().rposition(|(_, other)| other.since <= checkout.since).map_or(0, |before| before + 1);
        state.waiters.insert(index, (waiter(), checkout));
        if self.availability.breaker.is_down() {
            state.expire(&self.availability, now, commands);
        }
        if !self.is_held || state.idle.is_empty() {
            self.dial_if_needed(pool, now, commands);
        }
        None
    }

    /// Takes a waiter out of the queue, and says whether it was still there.
    pub fn withdraw(&mut self, pool: PoolId, is_waiter: impl Fn(&W) -> bool) -> bool {
        let Some(state) = self.pools.get_mut(&pool) else { return false };
        let index = state.waiters.iter().position(|(waiter, _)| is_waiter(waiter));
        index.and_then(|index| state.waiters.remove(index)).is_some()
    }

    pub fn release(&mut self, pool: PoolId, connection: C, now: Instant, commands: &mut Commands<C, W>) {
        let should_yield = !self.needs_dial.is_empty() && self.yields(pool, now);
        let is_over_total = self.shared_total() > self.max_total.saturating_add(self.closing);
        let Some(state) = self.pools.get_mut(&pool) else { return };
        state.last_release = Some(now);
        let next = state.waiters.front().map(|(_, checkout)| checkout);
        let is_paused = state.is_paused;
        // The caps may have been lowered since it was opened.
        let is_excess = state.is_over_cap() || is_over_total;
        let is_unwanted = should_yield || is_excess || (is_paused && !state.is_denied());
        if is_unwanted || !state.is_reusable(&connection, next, self.stale_before, now) {
            state.close(connection, &mut self.closing, commands);
        } else if !is_paused && let Some((waiter, _)) = state.waiters.pop_front() {
            commands.push(Command::Grant(waiter, connection));
        } else {
            state.idle.push_back((connection, now));
            self.start_dials(now, commands);
        }
    }

    /// Takes the result of a [`Command::Dial`]. `Err(None)` means an outage, during which the cluster paces the dials.
    pub fn dialled(
        &mut self,
        pool: PoolId,
        outcome: Result<C, Option<Refusal>>,
        now: Instant,
        commands: &mut Commands<C, W>,
    ) {
        let Some(state) = self.pools.get_mut(&pool) else { return };
        state.dialling -= 1;
        self.recent_dials = self.recent_dials.saturating_sub(1);
        self.hung -= usize::from(state.is_hung);
        match outcome {
            Ok(connection) => {
                state.refused = None;
                // A new connection serves one client even if it has expired, or a short lifetime could starve the pool.
                let opened = Some(connection.opened());
                let is_usable = opened >= self.stale_before.max(state.invalid_before)
                    && !state.is_over_cap()
                    && !connection.is_retired();
                state.last_server = connection.server();
                match state.waiters.iter().position(|(_, checkout)| opened >= checkout.opened_after) {
                    Some(index) if is_usable && !state.is_paused => {
                        if let Some((waiter, _)) = state.waiters.remove(index) {
                            commands.push(Command::Grant(waiter, connection));
                        }
                    }
                    _ => self.release(pool, connection, now, commands),
                }
            }
            Err(refusal) => {
                state.refused = refusal.map(|refusal| (refusal, now));
                state.total -= 1;
                self.total -= 1;
                state.refuse_if_denied(commands);
            }
        }
        self.dial_if_needed(pool, now, commands);
    }

    /// Counts one more connection for the waiter of `since`, if the pool is full and no cap is exceeded yet.
    /// `None` if that wait is over.
    pub fn start_overflow(&mut self, pool: PoolId, is_waiter: impl Fn(&W) -> bool, since: Instant) -> Option<bool> {
        let state = self.pools.get_mut(&pool)?;
        state.waiters.iter().find(|(waiter, checkout)| is_waiter(waiter) && checkout.since == since)?;
        let room = (state.limits.connections.checked_sub(state.total)).min(self.max_total.checked_sub(self.total));
        let starts = room == Some(0)
            && state.limits.connections > 0
            && !(state.is_paused || self.availability.breaker.is_down());
        state.total += usize::from(starts);
        self.total += usize::from(starts);
        Some(starts)
    }

    /// Takes the result of the dial after [`Self::start_overflow`].
    pub fn end_overflow(
        &mut self,
        pool: PoolId,
        is_waiter: impl Fn(&W) -> bool,
        connection: Option<C>,
        now: Instant,
        commands: &mut Commands<C, W>,
    ) {
        let Some(connection) = connection else {
            self.closing(pool);
            return self.closed(pool, now, commands);
        };
        let Some(state) = self.pools.get_mut(&pool) else { return };
        let may_serve = |(waiter, checkout): &(W, CheckoutRequest)| {
            is_waiter(waiter) && state.is_reusable(&connection, Some(checkout), self.stale_before, now)
        };
        let index = state.waiters.iter().position(may_serve).filter(|_| !state.is_paused);
        match index.and_then(|index| state.waiters.remove(index)) {
            Some((waiter, _)) => commands.push(Command::Grant(waiter, connection)),
            None => self.release(pool, connection, now, commands),
        }
    }

    /// A connection that was in use is being closed.
    pub fn closing(&mut self, pool: PoolId) {
        if let Some(state) = self.pools.get_mut(&pool) {
            state.closing += 1;
            self.closing += 1;
        }
    }

    /// A connection that was being closed is gone.
    pub fn closed(&mut self, pool: PoolId, now: Instant, commands: &mut Commands<C, W>) {
        let Some(state) = self.pools.get_mut(&pool) else { return };
        (state.total, state.closing) = (state.total - 1, state.closing - 1);
        (self.total, self.closing) = (self.total - 1, self.closing - 1);
        state.refuse_if_denied(commands);
        self.dial_if_needed(pool, now, commands);
    }

    /// A connection that was being closed has a backend that may run for long.
    pub fn abandoned(&mut self, pool: PoolId) {
        if let Some(state) = self.pools.get_mut(&pool) {
            (state.closing, state.abandoned) = (state.closing - 1, state.abandoned + 1);
            self.closing -= 1;
        }
    }

    pub fn abandoned_ended(&mut self, pool: PoolId, now: Instant, commands: &mut Commands<C, W>) {
        self.pools.entry(pool).and_modify(|state| state.abandoned -= 1);
        self.closing(pool);
        self.closed(pool, now, commands);
    }

    /// Records whether logins of a pool's user to its database hang, although the server answers.
    pub fn set_hung(&mut self, pool: PoolId, is_hung: bool) {
        if let Some(state) = self.pools.get_mut(&pool).filter(|state| state.is_hung != is_hung) {
            state.is_hung = is_hung;
            self.hung = if is_hung { self.hung + state.dialling } else { self.hung - state.dialling };
        }
    }

    pub fn set_spread(&mut self, servers: usize) {
        self.spread = servers;
    }

    /// While they are held, clients wait instead of taking idle connections.
    pub fn set_held(&mut self, is_held: bool, now: Instant, commands: &mut Commands<C, W>)
    where
        W: Clone,
    {
        self.is_held = is_held;
        for pool in self.pool_ids().into_iter().filter(|_| !is_held) {
            // Each waiter asks again, so that it gets the connection that suits it.
            let state = self.pools.get_mut(&pool).filter(|state| !state.idle.is_empty());
            for (waiter, checkout) in state.map(|state| std::mem::take(&mut state.waiters)).unwrap_or_default() {
                let idle = self.acquire(pool, checkout, || waiter.clone(), now, commands);
                commands.extend(idle.map(|connection| Command::Grant(waiter, connection)));
            }
        }
    }

    /// Records that the server refuses a pool's login, or with `None` that it accepts the login again.
    pub fn set_denial(&mut self, pool: PoolId, denial: Option<Notice>, now: Instant, commands: &mut Commands<C, W>) {
        if let Some(state) = self.pools.get_mut(&pool) {
            state.refused = denial.map(|denial| (Refusal::Denied(denial), now));
            state.refuse_if_denied(commands);
        }
        self.dial_if_needed(pool, now, commands);
    }

    /// Refuses the clients that `revocation` covers, from now on.
    pub fn revoke(&mut self, pool: PoolId, revocation: Revocation, commands: &mut Commands<C, W>) {
        let Some(state) = self.pools.get_mut(&pool).filter(|state| state.revocation != Some(revocation)) else {
            return;
        };
        state.revocation = Some(revocation.or_later(state.revocation));
        for (waiter, checkout) in std::mem::take(&mut state.waiters) {
            if revocation.covers(checkout.client) {
                commands.push(Command::Refuse(waiter, Refusal::Denied(revocation.error())));
            } else {
                state.waiters.push_back((waiter, checkout));
            }
        }
    }

    /// Closes a pool's idle connections now, and those in use as they are released.
    pub fn invalidate(&mut self, pool: PoolId, now: Instant, commands: &mut Commands<C, W>) {
        if let Some(state) = self.pools.get_mut(&pool) {
            state.invalid_before = Some(now);
            state.close_idle_if(|_, _, _| true, &mut self.closing, commands);
        }
    }

    /// Adds a pool, or gives one new limits. Connections beyond them are closed once they are idle.
    pub fn set_limits(&mut self, pool: PoolId, limits: Limits, commands: &mut Commands<C, W>) {
        let is_paused = self.availability.is_paused();
        let state = self.pools.entry(pool).or_insert_with(|| PoolState { is_paused, ..PoolState::new(limits) });
        state.limits = limits;
        state.close_idle_if(|state, _, _| state.is_over_cap(), &mut self.closing, commands);
    }

    /// Says which pauses apply to a pool, besides the cluster's.
    pub fn set_database(&mut self, pool: PoolId, database: &[u8]) {
        if let Some(state) = self.pools.get_mut(&pool) {
            (state.database, state.is_paused) = (database.into(), self.availability.is_paused_for(database));
        }
    }

    pub fn set_max_total(&mut self, max_total: usize, commands: &mut Commands<C, W>) {
        self.max_total = max_total;
        for state in self.pools.values_mut() {
            while self.total - self.closing > max_total
                && let Some((connection, _)) = state.idle.pop_front()
            {
                state.close(connection, &mut self.closing, commands);
            }
        }
    }

    /// Replaces a pool's connections, unless the server would refuse new ones.
    pub fn recycle(&mut self, pool: PoolId, now: Instant, commands: &mut Commands<C, W>) {
        if self.pools.get(&pool).is_some_and(|state| !state.is_denied()) {
            self.invalidate(pool, now, commands);
        }
    }

    /// Call this once the availability shows that a pause has begun or ended. A paused pool closes its connections: a
    /// smart shutdown would wait for them, and after a switchover they would lead to the wrong server.
    pub fn apply_pauses(&mut self, now: Instant, commands: &mut Commands<C, W>) {
        for pool in self.pool_ids() {
            if self.pools.get(&pool).is_some_and(|state| state.is_paused) {
                self.recycle(pool, now, commands);
                continue;
            }
            let waits = |state: &&mut PoolState<C, W>| !state.waiters.is_empty();
            while !self.is_held
                && let Some((connection, _)) = self.pools.get_mut(&pool).filter(waits).and_then(|it| it.idle.pop_back())
            {
                self.release(pool, connection, now, commands);
            }
            self.dial_if_needed(pool, now, commands);
        }
    }

    fn pool_ids(&self) -> Vec<PoolId> {
        self.pools.keys().copied().collect()
    }

    /// Refuses waiters that have timed out, and closes idle connections that are old or fail `is_quiet`.
    pub fn tick(&mut self, is_quiet: impl Fn(&C) -> bool, now: Instant, commands: &mut Commands<C, W>) {
        for (pool, state) in &mut self.pools {
            let is_done = |state: &PoolState<C, W>, connection: &C, since: Instant| {
                let is_stale = !state.is_denied()
                    && state.open() > state.minimum
                    && connection.idle_timeout().is_some_and(|timeout| since + timeout <= now);
                is_stale || !is_quiet(connection) || !state.is_reusable(connection, None, self.stale_before, now)
            };
            state.close_idle_if(is_done, &mut self.closing, commands);
            let is_held = self.is_held && !state.idle.is_empty() && !state.is_running_out_of_time(now);
            if !(state.is_paused || is_held) {
                state.grant_reserved(now, commands);
            }
            state.expire(&self.availability, now, commands);
            if !is_held && state.wanted_dials(now) > 0 {
                self.needs_dial.insert(*pool);
            }
        }
        // During an outage dials take turns, and would all go ahead at its end.
        if !self.availability.breaker.is_down() && self.last_dial.take_if(|at| *at + SLOW_DIAL <= now).is_some() {
            self.recent_dials = 0;
        }
        self.start_dials(now, commands);
        self.warm_up(now, commands);
    }

    pub fn counts(&self) -> Counts {
        self.pools.values().map(PoolState::counts).fold(Counts::default(), |sum, counts| Counts {
            idle: sum.idle + counts.idle,
            active: sum.active + counts.active,
            waiters: sum.waiters + counts.waiters,
            abandoned: sum.abandoned + counts.abandoned,
        })
    }

    /// One pool's counts, and when its first waiter began to wait.
    pub fn pool_counts(&self, pool: PoolId) -> (Counts, Option<Instant>) {
        let Some(state) = self.pools.get(&pool) else { return Default::default() };
        (state.counts(), state.waiters.front().map(|(_, checkout)| checkout.since))
    }

    pub fn pool_detail(&self, pool: PoolId, pid: impl Fn(&C) -> i32) -> PoolDetail {
        let Some(state) = self.pools.get(&pool) else { return PoolDetail::default() };
        PoolDetail {
            dialling: state.dialling,
            idle: state.idle.iter().map(|(connection, since)| (pid(connection), *since)).collect(),
            outdated_before: self.stale_before.max(state.invalid_before),
        }
    }

    /// When a client last had or wanted a connection of `pool`, or else of any pool.
    pub fn last_use(&self, pool: Option<PoolId>, now: Instant) -> Option<Instant> {
        let last_use = |state: &PoolState<C, W>| {
            let Counts { active, waiters, .. } = state.counts();
            if active + waiters > 0 { Some(now) } else { state.last_release }
        };
        match pool {
            Some(pool) => self.pools.get(&pool).and_then(last_use),
            // A warm pool's next client must not have to wait for a check.
            None if self.pools.values().any(|state| state.minimum > 0) => Some(now),
            None => self.pools.values().filter_map(last_use).max(),
        }
    }

    /// When a client last gave back a connection, which shows that the server was answering.
    pub fn last_release(&self) -> Option<Instant> {
        self.pools.values().filter_map(|state| state.last_release).max()
    }

    /// What counts against `max_total`. Logins that hang get no more than half of it, or they would starve other pools.
    #[inline]
    fn shared_total(&self) -> usize {
        self.total - self.hung.saturating_sub(self.max_total / 2)
    }

    /// How many connections of `pool` are in use, or may be finishing something while they close.
    pub fn busy(&self, pool: PoolId) -> usize {
        self.pools.get(&pool).map_or(0, |state| state.counts().active + state.closing)
    }

    fn dial_if_needed(&mut self, pool: PoolId, now: Instant, commands: &mut Commands<C, W>) {
        if self.pools.get(&pool).is_some_and(|state| state.wanted_dials(now) > 0) {
            self.needs_dial.insert(pool);
        }
        self.start_dials(now, commands);
    }

    /// Dials for the pools that have the fewest connections, closing other pools' idle connections for room.
    #[inline]
    fn start_dials(&mut self, now: Instant, commands: &mut Commands<C, W>) {
        while !self.needs_dial.is_empty() && self.recent_dials < DIALS_PER_CLUSTER {
            let wanted = |pool: &PoolId| self.pools.get(pool).map_or(0, |state| state.wanted_dials(now));
            self.needs_dial.retain(|pool| wanted(pool) > 0);
            let wanted: usize = self.needs_dial.iter().map(wanted).sum();
            let Some(pool) = self.next_to_dial(now) else { return };
            if self.shared_total() < self.max_total {
                self.dial(pool, now, commands);
                self.yielded_to = None;
                continue;
            }
            // A pool with fewer connections keeps those that it is still using.
            let own = self.pools.get(&pool).map_or(0, |state| state.total);
            let is_spare = |state: &PoolState<C, W>| {
                state.idle.front().is_some_and(|&(_, since)| state.total > own || since + MAX_STALL <= now)
            };
            let spare = self.pools.values_mut().filter(|state| self.closing < wanted && is_spare(state));
            let Some(state) = spare.min_by_key(|state| (state.is_denied(), state.idle.front().map(|idle| idle.1)))
            else {
                return;
            };
            if let Some((connection, _)) = state.idle.pop_front() {
                state.close(connection, &mut self.closing, commands);
            }
        }
    }

    fn dial(&mut self, pool: PoolId, now: Instant, commands: &mut Commands<C, W>) {
        let Some(state) = self.pools.get_mut(&pool) else { return };
        (state.total, state.dialling) = (state.total + 1, state.dialling + 1);
        self.total += 1;
        (self.recent_dials, self.last_dial) = (self.recent_dials + 1, Some(now));
        self.hung += usize::from(state.is_hung);
        commands.push(Command::Dial(pool));
    }

    /// Among the pools that need a dial, the one with the fewest connections, and then with the oldest waiter.
    fn next_to_dial(&self, now: Instant) -> Option<PoolId> {
        let rank = |pool: &PoolId| {
            let state = self.pools.get(pool).filter(|state| state.wanted_dials(now) > 0)?;
            Some((self.yielded_to != Some(*pool), state.total, state.waiters.get(state.dialling)?.1.since, *pool))
        };
        self.needs_dial.iter().filter_map(rank).min().map(|(.., pool)| pool)
    }

    /// Whether `pool` closes a released connection to make room for another pool. That costs a login, so the other
    /// must have at least two connections fewer, or have had none to give its waiters for a while.
    fn yields(&mut self, pool: PoolId, now: Instant) -> bool {
        let is_full = self.shared_total() >= self.max_total && self.closing == 0;
        let Some(own) = self.pools.get(&pool).filter(|own| is_full && !own.waiters.is_empty()) else { return false };
        let claim = |id: &PoolId| {
            let other = self.pools.get(id).filter(|other| *id != pool && other.wanted_dials(now) > 0)?;
            let stalled_since = other.waiters.front().map(|(_, checkout)| checkout.since).max(other.last_release)?;
            let is_stalled = other.dialling == 0 && stalled_since + MAX_STALL <= now;
            (other.total + 1 < own.total || is_stalled).then_some((!is_stalled, stalled_since, *id))
        };
        self.yielded_to = self.needs_dial.iter().filter_map(claim).min().map(|(.., id)| id);
        self.yielded_to.is_some()
    }
}
