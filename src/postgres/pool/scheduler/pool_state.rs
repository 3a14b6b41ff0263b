//! The connections and the queue of one pool, and the types in the scheduler's interface.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::postgres::cluster::Availability;
use crate::postgres::pool::revocation::Revocation;
use crate::postgres::session::{CheckoutRequest, ServerConnection};
use crate::postgres::wire::Notice;
use crate::resilience::Breaker;

/// The most dials at once, so that a pool whose logins hang leaves dials for the others.
const DIALS_PER_POOL: usize = 4;
/// One login that never ends does not keep a pool from dialling.
const DIALS_PER_HUNG_POOL: usize = 2;
/// How long to wait before dialling a server again that had no room.
pub const FULL_SERVER_BACKOFF: Duration = Duration::from_millis(250);
/// How long a client waits for a new connection, before it takes one that is reserved for another client.
const RESERVATION_WAIT: Duration = Duration::from_millis(250);
/// How many idle connections are compared, to find one that suits a client.
const CANDIDATES: usize = 32;

pub type PoolId = u64;

/// What the scheduler needs to know about a connection.
pub trait Pooled {
    fn opened(&self) -> Instant;
    /// When it is too old to use again.
    fn expires(&self) -> Option<Instant>;
    fn idle_timeout(&self) -> Option<Duration>;
    fn fit(&self, checkout: &CheckoutRequest) -> u8;
    /// Whether this client should rather get a new connection.
    fn is_reserved(&self, _checkout: &CheckoutRequest) -> bool {
        false
    }
    /// Whether its server may serve no further transaction of this pool.
    fn is_retired(&self) -> bool {
        false
    }
    /// Whether its process id stands for a client.
    fn is_owned(&self) -> bool {
        false
    }
    /// Tells the servers of one pool apart.
    fn server(&self) -> u64 {
        0
    }
}

pub enum Command<C, W> {
    Grant(W, C),
    Refuse(W, Refusal),
    Dial(PoolId),
    Close(C),
}

pub type Commands<C, W> = SmallVec<[Command<C, W>; 1]>;

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    PoolTimeout,
    Unavailable,
    /// The server had no room for another connection.
    ServerFull(Notice),
    /// The server refuses this login, and retrying will not help.
    Denied(Notice),
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub connections: usize,
    pub connect_timeout: Option<Duration>,
    pub outage_timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Counts {
    pub idle: usize,
    pub active: usize,
    pub waiters: usize,
    pub abandoned: usize,
}

#[derive(Default)]
pub struct PoolDetail {
    pub dialling: usize,
    /// By process id, the time at which each became idle.
    pub idle: HashMap<i32, Instant>,
    /// Connections opened before this are closed when they are released.
    pub outdated_before: Option<Instant>,
}

pub(super) struct PoolState<C, W> {
    pub database: Box<[u8]>,
    /// What the availability says of its database.
    pub is_paused: bool,
    pub limits: Limits,
    /// How many connections it keeps open while no client needs them.
    pub minimum: usize,
    pub suspended_at: Option<Instant>,
    /// The server of the connection that was given out last.
    pub last_server: u64,
    /// Each with the time at which it became idle, oldest first.
    pub idle: VecDeque<(C, Instant)>,
    pub waiters: VecDeque<(W, CheckoutRequest)>,
    /// Includes those that are being dialled or closed, and abandoned backends.
    pub total: usize,
    pub dialling: usize,
    pub closing: usize,
    pub abandoned: usize,
    /// Some login of its user to its database hangs, although the server answers.
    pub is_hung: bool,
    pub last_release: Option<Instant>,
    /// Connections opened before this must close: they have old settings, or block a `DROP DATABASE`.
    pub invalid_before: Option<Instant>,
    /// The server's refusal of the latest dial, and its time.
    pub refused: Option<(Refusal, Instant)>,
    pub revocation: Option<Revocation>,
}

impl<C: Pooled, W> PoolState<C, W> {
    pub fn new(limits: Limits) -> Self {
        let (idle, waiters, last_release, invalid_before, refused, revocation) = Default::default();
        Self {
            database: Box::default(),
            is_paused: false,
            limits,
            minimum: 0,
            suspended_at: None,
            last_server: 0,
            idle,
            waiters,
            total: 0,
            dialling: 0,
            closing: 0,
            abandoned: 0,
            is_hung: false,
            last_release,
            invalid_before,
            refused,
            revocation,
        }
    }

    /// Connections that are idle or in use.
    pub fn open(&self) -> usize {
        self.total - self.dialling - self.closing - self.abandoned
    }

    #[inline]
    pub fn is_over_cap(&self) -> bool {
        self.open() > self.limits.connections
    }

    pub fn counts(&self) -> Counts {
        let (idle, waiters) = (self.idle.len(), self.waiters.len());
        Counts { idle, active: self.open() - idle, waiters, abandoned: self.abandoned }
    }

    pub fn is_denied(&self) -> bool {
        matches!(self.refused, Some((Refusal::Denied(_), _)))
    }

    #[inline]
    pub fn wanted_dials(&self, now: Instant) -> usize {
        let most = if self.is_hung { DIALS_PER_HUNG_POOL } else { DIALS_PER_POOL };
        let room = self.limits.connections.saturating_sub(self.total).min(most.saturating_sub(self.dialling));
        let wanted = self.waiters.len().saturating_sub(self.dialling).min(room);
        match self.refused {
            _ if self.is_paused => 0,
            None => wanted,
            Some((Refusal::Denied(_), _)) if self.total > self.abandoned => 0,
            Some((Refusal::ServerFull(_), at)) if self.dialling > 0 || now < at + FULL_SERVER_BACKOFF => 0,
            Some(_) => wanted.min(1),
        }
    }

    /// Takes the idle connection that fits best. Among equals, it takes the one released last. If the pool
    /// `spreads`, the servers take turns, except that a client gets the connection that is kept for it.
    #[inline]
    pub fn take_idle(&mut self, checkout: &CheckoutRequest, spreads: bool) -> Option<C> {
        let mut best: Option<((u64, u8), usize)> = None;
        for (index, (connection, _)) in self.idle.iter().enumerate().rev().take(CANDIDATES) {
            if connection.is_reserved(checkout) && self.total < self.limits.connections && self.refused.is_none() {
                continue;
            }
            let fit = connection.fit(checkout);
            if fit == ServerConnection::PERFECT_FIT && !spreads {
                return self.idle.remove(index).map(|idle| idle.0);
            }
            let turn = match fit {
                _ if !spreads => 0,
                0 => 0,
                ServerConnection::PERFECT_FIT if connection.is_owned() => u64::MAX,
                _ => self.last_server.wrapping_sub(connection.server()),
            };
            if best.is_none_or(|best| (turn, fit) > best.0) {
                best = Some(((turn, fit), index));
            }
        }
        let (connection, _) = self.idle.remove(best?.1)?;
        if spreads {
            self.last_server = connection.server();
        }
        Some(connection)
    }

    /// Whether the first waiter has used half of its time.
    pub fn is_running_out_of_time(&self, now: Instant) -> bool {
        let first = self.waiters.front().zip(self.limits.connect_timeout);
        first.is_some_and(|((_, checkout), timeout)| checkout.since + timeout / 2 <= now)
    }

    /// Gives reserved connections to the waiters that no new one has come for.
    pub fn grant_reserved(&mut self, now: Instant, commands: &mut Commands<C, W>) {
        while let Some(((_, checkout), (connection, _))) = self.waiters.front().zip(self.idle.back())
            && Some(connection.opened()) >= checkout.opened_after
            && !connection.is_retired()
            && (self.dialling == 0 || checkout.since + RESERVATION_WAIT <= now)
            && let Some(((waiter, _), (connection, _))) = self.waiters.pop_front().zip(self.idle.pop_back())
        {
            commands.push(Command::Grant(waiter, connection));
        }
    }

    /// While the server refuses the login, a connection cannot be replaced, so its lifetime is ignored.
    #[inline]
    pub fn is_reusable(
        &self,
        connection: &C,
        checkout: Option<&CheckoutRequest>,
        stale_before: Option<Instant>,
        now: Instant,
    ) -> bool {
        let oldest = stale_before.max(self.invalid_before).max(checkout.and_then(|checkout| checkout.opened_after));
        Some(connection.opened()) >= oldest
            && !connection.is_retired()
            && (connection.expires().is_none_or(|expires| now < expires) || self.is_denied())
    }

    pub fn close(&mut self, connection: C, closing: &mut usize, commands: &mut Commands<C, W>) {
        self.closing += 1;
        *closing += 1;
        commands.push(Command::Close(connection));
    }

    pub fn close_idle_if(
        &mut self,
        is_done: impl Fn(&Self, &C, Instant) -> bool,
        closing: &mut usize,
        commands: &mut Commands<C, W>,
    ) {
        for _ in 0..self.idle.len() {
            match self.idle.pop_front() {
                Some((connection, since)) if is_done(self, &connection, since) => {
                    self.close(connection, closing, commands)
                }
                kept => self.idle.extend(kept),
            }
        }
    }

    /// If the login is denied and no connection is left, the waiters have nothing to wait for.
    pub fn refuse_if_denied(&mut self, commands: &mut Commands<C, W>) {
        if let Some((denial @ Refusal::Denied(_), _)) = &self.refused
            && self.total == self.closing + self.abandoned
        {
            commands.extend(self.waiters.drain(..).map(|(waiter, _)| Command::Refuse(waiter, denial.clone())));
        }
    }

    pub fn expire(&mut self, availability: &Availability, now: Instant, commands: &mut Commands<C, W>) {
        if self.waiters.is_empty() {
            return;
        }
        let availability = availability.of(&self.database);
        let breaker = match availability.effective_breaker() {
            None => return,
            // Open connections may still work while no new one can be had.
            Some(Breaker::Down { since }) if self.open() > 0 && self.last_release > Some(since) => {
                Breaker::Up { since }
            }
            Some(other) => other,
        };
        let Limits { connect_timeout, outage_timeout, .. } = self.limits;
        let is_over = |checkout: &CheckoutRequest| {
            let began = availability.skip_pauses(checkout.since);
            breaker.deadline(began, connect_timeout, outage_timeout).is_some_and(|deadline| deadline <= now)
        };
        while self.waiters.front().is_some_and(|(_, checkout)| is_over(checkout)) {
            let refusal = match &self.refused {
                _ if breaker.is_down() => Refusal::Unavailable,
                Some((full @ Refusal::ServerFull(_), _)) => full.clone(),
                _ if self.open() == 0 && self.dialling > 0 => Refusal::Unavailable,
                _ => Refusal::PoolTimeout,
            };
            commands.extend(self.waiters.pop_front().map(|(waiter, _)| Command::Refuse(waiter, refusal)));
        }
    }
}
