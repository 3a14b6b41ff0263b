//! One pool's page in the ledger.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::{Census, Limits, Order, Orders, Pooled, Refusal};
use crate::postgres::cluster::Outlook;
use crate::postgres::session::{Backend, Want};
use crate::resilience::Breaker;

/// One pool whose logins hang must leave dials for the others.
const DIALS_PER_POOL: usize = 4;
/// How long a pool leaves a server alone that has no room for another connection.
const REST: Duration = Duration::from_millis(250);
/// How many idle connections are compared, to find one that suits a client.
const CANDIDATES: usize = 32;

pub(super) struct Book<C, W> {
    pub limits: Limits,
    /// Longest idle first, with the time since when.
    pub idle: VecDeque<(C, Instant)>,
    pub waiters: VecDeque<(W, Want)>,
    pub counted: usize,
    pub dialling: usize,
    pub closing: usize,
    pub last_release: Option<Instant>,
    /// Connections opened before this are out of date, or in the way of a `DROP DATABASE` or the like.
    pub vacated: Option<Instant>,
    /// Why the latest dial failed, if the server said no, and when.
    pub refused: Option<(Refusal, Instant)>,
}

impl<C: Pooled, W> Book<C, W> {
    pub fn new(limits: Limits) -> Self {
        let (idle, waiters) = Default::default();
        Self {
            limits,
            idle,
            waiters,
            counted: 0,
            dialling: 0,
            closing: 0,
            last_release: None,
            vacated: None,
            refused: None,
        }
    }

    /// Connections that are idle or in use.
    pub fn open(&self) -> usize {
        self.counted - self.dialling - self.closing
    }

    #[inline]
    pub fn is_over_cap(&self) -> bool {
        self.open() > self.limits.connections
    }

    pub fn census(&self) -> Census {
        Census { idle: self.idle.len(), active: self.open() - self.idle.len(), waiters: self.waiters.len() }
    }

    pub fn is_denied(&self) -> bool {
        matches!(self.refused, Some((Refusal::Denied(_), _)))
    }

    #[inline]
    pub fn wanted_dials(&self, now: Instant) -> usize {
        let room = self.limits.connections.saturating_sub(self.counted).min(DIALS_PER_POOL - self.dialling);
        let wanted = self.waiters.len().saturating_sub(self.dialling).min(room);
        match self.refused {
            None => wanted,
            Some((Refusal::Denied(_), _)) if self.counted > 0 => 0,
            Some((Refusal::ServerFull(_), at)) if self.dialling > 0 || now < at + REST => 0,
            Some(_) => wanted.min(1),
        }
    }

    /// The latest to be released among those that fit best.
    #[inline]
    pub fn take_idle(&mut self, want: &Want) -> Option<C> {
        let mut best: Option<(u8, usize)> = None;
        for (place, (connection, _)) in self.idle.iter().enumerate().rev().take(CANDIDATES) {
            let fit = connection.fit(want);
            if best.is_none_or(|best| fit > best.0) {
                best = Some((fit, place));
            }
            if fit == Backend::PERFECT_FIT {
                break;
            }
        }
        self.idle.remove(best?.1).map(|idle| idle.0)
    }

    /// A connection that could not be replaced outlives its lifetime.
    #[inline]
    pub fn may_serve(
        &self,
        connection: &C,
        want: Option<&Want>,
        doubted_before: Option<Instant>,
        now: Instant,
    ) -> bool {
        let oldest = doubted_before.max(self.vacated).max(want.and_then(|want| want.opened_after));
        Some(connection.opened()) >= oldest
            && (connection.expires().is_none_or(|expires| now < expires) || self.is_denied())
    }

    pub fn close(&mut self, connection: C, closing: &mut usize, orders: &mut Orders<C, W>) {
        self.closing += 1;
        *closing += 1;
        orders.push(Order::Close(connection));
    }

    pub fn retire(
        &mut self,
        is_done: impl Fn(&Self, &C, Instant) -> bool,
        closing: &mut usize,
        orders: &mut Orders<C, W>,
    ) {
        for _ in 0..self.idle.len() {
            match self.idle.pop_front() {
                Some((connection, since)) if is_done(self, &connection, since) => {
                    self.close(connection, closing, orders)
                }
                kept => self.idle.extend(kept),
            }
        }
    }

    /// With its login denied and no connection left, a pool has nothing to wait for.
    pub fn deny_if_bereft(&mut self, orders: &mut Orders<C, W>) {
        if let Some((denial @ Refusal::Denied(_), _)) = &self.refused
            && self.counted == self.closing
        {
            orders.extend(self.waiters.drain(..).map(|(waiter, _)| Order::Refuse(waiter, denial.clone())));
        }
    }

    pub fn expire(&mut self, outlook: &Outlook, now: Instant, orders: &mut Orders<C, W>) {
        let breaker = match outlook.for_waits() {
            None => return,
            // Open connections may still work while no new one can be had.
            Some(Breaker::Down { since }) if self.open() > 0 && self.last_release > Some(since) => {
                Breaker::Up { since }
            }
            Some(other) => other,
        };
        let Limits { connect_timeout, outage_timeout, .. } = self.limits;
        let is_over = |want: &Want| {
            let began = outlook.discount(want.since);
            breaker.deadline(began, connect_timeout, outage_timeout).is_some_and(|deadline| deadline <= now)
        };
        while self.waiters.front().is_some_and(|(_, want)| is_over(want)) {
            let refusal = match &self.refused {
                _ if breaker.is_down() => Refusal::Unavailable,
                Some((full @ Refusal::ServerFull(_), _)) => full.clone(),
                _ if self.open() == 0 && self.dialling > 0 => Refusal::Unavailable,
                _ => Refusal::PoolTimeout,
            };
            orders.extend(self.waiters.pop_front().map(|(waiter, _)| Order::Refuse(waiter, refusal)));
        }
    }
}
