//! All that can happen in the simulation.

use std::mem;
use std::time::Duration;

use super::{CONNECT_TIMEOUT, Connection, OUTAGE_TIMEOUT, POOL, World};
use crate::health::Paused;
use crate::postgres::continuity::tests::model::Outage;
use crate::postgres::session::tests::claims;
use crate::postgres::session::{CloseReason, Session};

/// How many kinds of step [`World::advance`] knows.
pub const MOVES: u8 = 8;

impl World {
    /// One step in `calm` is of each kind of trouble.
    pub fn random_event(&mut self, calm: u32) {
        let index = self.rng.usize(..self.clients.len());
        let is_heads = self.rng.bool();
        match self.rng.u32(..calm * 4) {
            0 | 1 => self.client(index, |client| client.harness.cut()),
            2 => self.silence(index, is_heads),
            3 => self.restart(is_heads),
            4 => self.fail_over(),
            5 | 6 => self.client(index, |client| client.harness.tell(Session::cancel)),
            7 => self.reload(),
            8 => self.set_paused(true),
            9 => self.clients[index].harness.is_reading = false,
            10 => self.leave(index),
            11 => self.pass(Duration::from_secs(40)),
            16 if is_heads => self.set_draining(true),
            16 => self.shut_down(),
            17 if is_heads => self.shared.pool.borrow().feed.disconnected("it was cut"),
            17 => self.shared.database.borrow_mut().has_late_function = true,
            12..=15 => self.pass(Duration::from_secs(2)),
            _ => self.routine(index),
        }
    }

    fn routine(&mut self, index: usize) {
        let most = self.rng.choice([3, 40, 300, usize::MAX, usize::MAX]).unwrap();
        match self.rng.u8(..200) {
            0 => self.is_server_up = true,
            1..=3 => self.set_paused(false),
            4..=7 => self.clients[index].harness.is_reading = true,
            8..=17 => drop(self.end_dial()),
            18..=27 => drop(self.end_close()),
            28..=47 => self.ask(index),
            which => drop(self.advance(index, which % MOVES, most)),
        }
    }

    /// Moves up to `most` bytes one way, or lets the server go on. Says whether anything happened.
    pub fn advance(&mut self, index: usize, which: u8, most: usize) -> bool {
        let (mut has_moved, is_delivered, is_server_up) = (false, self.rng.u8(..4) > 0, self.is_server_up);
        self.client(index, |client| {
            let harness = &mut client.harness;
            has_moved = match which {
                0 if client.unsent.is_empty() || !harness.session.wants_client_bytes() => false,
                0 => {
                    harness.send(client.unsent.drain(..most.min(client.unsent.len())).as_slice());
                    true
                }
                1 => harness.carry_up(most),
                2 => {
                    let (earlier, has_moved) = (harness.closes.len(), harness.carry_down(most));
                    let is_malformed = harness.closes[earlier..].iter().any(|it| matches!(it, CloseReason::Stalled));
                    assert!(!is_malformed, "riprap did not understand its server");
                    has_moved
                }
                3 => harness.read(most),
                4 => harness.server.as_mut().is_some_and(|server| server.wake()),
                5 => harness.resume(),
                6 => is_server_up && harness.look_up(),
                _ => {
                    let was_cancelling = harness.is_cancelling;
                    harness.end_cancel(is_delivered);
                    was_cancelling
                }
            };
        });
        has_moved
    }

    /// A client that has had all its answers checks them, and asks for more. One that has gone is replaced.
    fn ask(&mut self, index: usize) {
        let client = &mut self.clients[index];
        if !client.is_answered() {
            return;
        }
        if client.harness.session.is_over() {
            let new_client = self.new_client();
            return self.departed.push(mem::replace(&mut self.clients[index], new_client));
        }
        if client.harness.session.to_client().is_empty() {
            claims::check(&client.harness, &client.requests);
        }
        for _ in 0..self.rng.choice([1, 1, 3]).unwrap() {
            let request = client.generator.request();
            client.unsent.extend(&request.bytes);
            client.requests.push(request);
        }
    }

    pub fn leave(&mut self, index: usize) {
        self.client(index, |client| client.harness.tell(Session::client_left));
    }

    fn silence(&mut self, index: usize, both_ways: bool) {
        let harness = &mut self.clients[index].harness;
        if harness.server.is_some() {
            (harness.down, harness.up) = (self.rng.usize(..30), if both_ways { 0 } else { usize::MAX });
        }
    }

    fn restart(&mut self, is_crash: bool) {
        (self.is_server_up, self.restarted) = (false, Some(self.now));
        self.shared.suffer(if is_crash { Outage::Crash } else { Outage::Restart });
        self.shared.database.borrow_mut().storage.stranger(self.rng.bool());
        for index in 0..self.clients.len() {
            self.client(index, |client| {
                client.harness.server.iter_mut().for_each(|server| server.die("57P01"));
                if is_crash {
                    client.harness.cut();
                }
            });
        }
    }

    /// Another server is found, and connections to the old one still work.
    fn fail_over(&mut self) {
        self.shared.pool.borrow_mut().server_start += 1;
        self.stale_before = Some(self.now);
    }

    fn reload(&mut self) {
        let cap = self.rng.usize(1..4);
        self.set_cap(cap);
        self.pool(|scheduler, now, commands| scheduler.recycle(POOL, now, commands));
        let session_config = self.shared.reloaded_config();
        for client in self.clients.iter_mut().filter(|client| client.harness.server.is_none()) {
            client.harness.session.set_config(session_config.clone());
        }
    }

    pub fn set_paused(&mut self, is_paused: bool) {
        if is_paused == self.availability.is_paused() {
            return;
        }
        self.availability.set_paused(&Paused { all: is_paused, ..Paused::default() }, self.now);
        self.pool(|scheduler, now, commands| scheduler.apply_pauses(now, commands));
        self.set_draining(self.is_draining);
    }

    /// `shutdown_timeout` has passed. The clients that come next connect to another replica.
    pub fn shut_down(&mut self) {
        for index in 0..self.clients.len() {
            self.client(index, |client| client.harness.tell(Session::shut_down));
        }
        self.set_draining(false);
    }

    fn set_draining(&mut self, is_draining: bool) {
        self.is_draining = is_draining;
        let run_state = self.run_state();
        for index in 0..self.clients.len() {
            self.client(index, |client| client.harness.tell(|session, now| session.set_run_state(run_state, now)));
        }
    }

    pub fn end_dial(&mut self) -> bool {
        if self.dialling == 0 {
            return false;
        }
        self.dialling -= 1;
        self.availability.note_attempt(self.now);
        if self.is_server_up {
            self.availability.breaker.succeeded(self.now);
            self.stale_before = self.stale_before.max(self.restarted);
        } else {
            self.availability.breaker.failed(self.now);
            self.alive -= 1;
        }
        let outcome = self.is_server_up.then(|| self.shared.dial()).ok_or(None);
        self.pool(|scheduler, opened, commands| {
            scheduler.dialled(
                POOL,
                outcome.map(|(state, server)| Connection { state, server, opened }),
                opened,
                commands,
            );
        });
        true
    }

    pub fn end_close(&mut self) -> bool {
        let is_closing = self.closing > 0;
        if is_closing {
            (self.closing, self.alive) = (self.closing - 1, self.alive - 1);
            self.pool(|scheduler, now, commands| scheduler.closed(POOL, now, commands));
        }
        is_closing
    }

    pub fn pass(&mut self, time: Duration) {
        self.now += time;
        // The probe.
        if self.is_server_up && !self.availability.is_paused() {
            self.availability.breaker.succeeded(self.now);
        }
        self.pool(|scheduler, now, commands| scheduler.tick(|_| true, now, commands));
        // The scheduler has refused every waiter that timed out. A breaker that has just opened allows longer.
        let longest = CONNECT_TIMEOUT + OUTAGE_TIMEOUT * 2;
        for checkout in
            self.clients.iter().filter_map(|client| client.queued).filter(|_| !self.availability.is_paused())
        {
            let is_held = self.availability.opens_at(Some(OUTAGE_TIMEOUT)).is_some_and(|opens| self.now < opens);
            assert!(
                is_held || self.now < self.availability.skip_pauses(checkout.since) + longest,
                "a wait outlasts its deadline"
            );
        }
        for index in 0..self.clients.len() {
            self.client(index, |client| client.harness.tell(Session::tick));
        }
    }
}
