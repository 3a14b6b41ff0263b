//! The task that asks a server about a pool's lost transactions until each has its answer.

use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::server::{Failure, Server};
use super::{Waiter, barrier};
use crate::postgres::continuity::{Finding, Hindrance, Verdict, judge};
use crate::postgres::pool::Pool;
use crate::resilience::Backoff;

/// A backend that has been terminated is gone within milliseconds.
const ASKING: Backoff =
    Backoff { first: Duration::from_millis(2), max: Duration::from_millis(100), multiplier: 2.0, jitter: 0.1 };
/// Clients notice one outage at slightly different times, and this lets them share the connection.
const LINGER: Duration = Duration::from_millis(250);
/// A server that takes longer to answer is dialled again.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// How many inquiries one query covers.
const BATCH: usize = 1024;

pub(super) struct Worker {
    pool: Arc<Pool>,
    waiters: Vec<Waiter>,
    server: Option<Server>,
    /// How often it has asked since the last waiter came.
    rounds: u32,
}

impl Worker {
    pub fn new(pool: Arc<Pool>) -> Self {
        Self { pool, waiters: Vec::new(), server: None, rounds: 0 }
    }

    pub async fn run(mut self) {
        while self.has_waiters() || self.linger().await {
            match self.ask().await {
                Ok(()) => {}
                Err(Failure::Transient) => {
                    self.waiters.iter().for_each(|waiter| waiter.note_delay(Hindrance::NoServer))
                }
                Err(Failure::Final(why)) => self.waiters.drain(..).for_each(|it| it.answer(Finding::Unknown(why))),
            }
            if !self.waiters.is_empty() {
                let pause = ASKING.pause(self.rounds, &mut fastrand::Rng::new());
                self.rounds = self.rounds.saturating_add(1);
                let _ = timeout(pause, self.pool.look_ups.wake.notified()).await;
            }
        }
        if let Some(server) = self.server {
            server.close().await;
        }
    }

    /// Takes in the new waiters, and forgets those that have left.
    fn has_waiters(&mut self) -> bool {
        if let Some(new) = self.pool.look_ups.queue.lock().as_mut().filter(|new| !new.is_empty()) {
            self.waiters.append(new);
            self.rounds = 0;
        }
        self.waiters.retain(Waiter::is_waiting);
        !self.waiters.is_empty()
    }

    /// Says whether another waiter came. If not, the next one starts a new worker.
    async fn linger(&mut self) -> bool {
        loop {
            let is_quiet = timeout(LINGER, self.pool.look_ups.wake.notified()).await.is_err();
            if is_quiet && self.pool.look_ups.queue.lock().take_if(|new| new.is_empty()).is_some() {
                return false;
            }
            if self.has_waiters() {
                return true;
            }
        }
    }

    /// A failure drops the connection.
    async fn ask(&mut self) -> Result<(), Failure> {
        let mut server = match self.server.take() {
            Some(server) => server,
            None => self.dial().await?,
        };
        let mut evidence = Vec::new();
        for batch in self.waiters.chunks(BATCH) {
            let inquiries: Vec<_> = batch.iter().map(|waiter| &waiter.inquiry).collect();
            evidence.extend(timeout(ANSWER_TIMEOUT, server.ask(&inquiries)).await.unwrap_or(Err(Failure::Transient))?);
        }
        let (mut committed, mut highest) = (Vec::new(), None);
        for (waiter, evidence) in mem::take(&mut self.waiters).into_iter().zip(evidence) {
            match judge(&waiter.inquiry, &evidence) {
                Verdict::Found(finding) => waiter.answer(finding),
                Verdict::Wait(why) => {
                    waiter.note_delay(why);
                    self.waiters.push(waiter);
                }
                Verdict::Replicate(level) => {
                    waiter.note_delay(Hindrance::NotReplicated);
                    committed.push(waiter);
                    highest = highest.max(Some(level));
                }
            }
        }
        // A barrier that is under way may have begun before these commits, and so proves nothing about them.
        match highest.and_then(|level| Some((level, self.pool.look_ups.barrier.clone().try_lock_owned().ok()?))) {
            Some((level, turn)) => drop(tokio::spawn(barrier::run(self.pool.clone(), server, level, committed, turn))),
            None => {
                self.waiters.append(&mut committed);
                self.server = Some(server);
            }
        }
        Ok(())
    }

    /// Gives up once nobody waits.
    async fn dial(&mut self) -> Result<Server, Failure> {
        let mut dial = pin!(Server::dial(self.pool.clone()));
        loop {
            tokio::select! {
                server = &mut dial => {
                    self.has_waiters();
                    return server;
                }
                () = sleep(LINGER) => if !self.has_waiters() { return Err(Failure::Transient) },
            }
        }
    }
}
