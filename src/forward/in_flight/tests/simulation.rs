//! A forward against a model of a quorum queue whose delivery limit is 0, with random outages, answers and delays.

use std::collections::{BTreeMap, BTreeSet};

use super::*;

const MESSAGES: u8 = 40;
const CONCURRENCY: usize = 3;

struct Model {
    in_flight: InFlight,
    conditions: Conditions,
    rng: Rng,
    /// Whether connections are cut and copies fail. Messages may then repeat, and none may be lost.
    has_faults: bool,
    /// By message number, which is a message's body.
    keys: Vec<Option<u8>>,
    ready: VecDeque<Message>,
    unacked: BTreeMap<u64, Message>,
    tag: u64,
    /// The last tag before the present consumer.
    after_tag: u64,
    posts: Vec<(u64, u8)>,
    parkings: Vec<(u64, u8)>,
    copies: VecDeque<(u64, Arc<Message>)>,
    confirms: VecDeque<u64>,
    finished: BTreeSet<u8>,
    copies_made: usize,
}

fn clone(original: &Message) -> Message {
    message(original.header(), original.body())
}

impl Model {
    fn new(seed: u64, has_faults: bool) -> Self {
        let mut settings = config::Amqp::default();
        settings.retries.max_waiting = seed as usize % 8;
        let (keys, ready, unacked, posts, parkings, copies, confirms, finished) = Default::default();
        Self {
            in_flight: in_flight(&settings, QueueInfo::default(), CONCURRENCY, seed),
            conditions: Conditions { is_paused: false, consumer: None, now: Instant::now() },
            rng: Rng::with_seed(seed),
            has_faults,
            keys,
            ready,
            unacked,
            tag: 0,
            after_tag: 0,
            posts,
            parkings,
            copies,
            confirms,
            finished,
            copies_made: 0,
        }
    }

    fn is_done(&self) -> bool {
        self.keys.len() == usize::from(MESSAGES) && self.ready.is_empty() && self.in_flight.counts().held == 0
    }

    fn has_credit(&self) -> bool {
        self.conditions
            .consumer
            .is_some_and(|prefetch| self.unacked.range(self.after_tag + 1..).count() < prefetch.into())
    }

    fn disturb(&mut self) {
        let now = self.conditions.now;
        match self.rng.u8(..100) {
            0..2 => self.conditions.is_paused = self.rng.u8(..3) == 0,
            2..4 => self.conditions.now += MAX_HOLD,
            4..15 => self.conditions.now += 20 * SECOND,
            15..30 if self.keys.len() < MESSAGES.into() => {
                self.ready.push_back(message(&Header::default().encode(), &[self.keys.len() as u8]));
                self.keys.push((self.rng.u8(..4) > 0).then(|| self.rng.u8(..3)));
            }
            30..50 if self.has_credit() => self.deliver(),
            50..65 if !self.posts.is_empty() => self.answer(),
            65..70 if !self.parkings.is_empty() => {
                let (id, number) = self.parkings.swap_remove(0);
                let outcome = *self.rng.choice(&[PARKED, PARKED, Outcome::DependencyDown]).unwrap();
                if outcome == PARKED {
                    self.finish(number);
                }
                self.in_flight.parking_reported(id, outcome, now);
            }
            70..85 => self.copy(),
            85..99 => self.confirms.pop_front().into_iter().for_each(|id| self.in_flight.copy_reported(id, true, now)),
            99 if self.has_faults => self.reconnect(),
            _ => {}
        }
    }

    fn deliver(&mut self) {
        let Some(message) = self.ready.pop_front() else { return };
        self.tag += 1;
        let key = self.keys[usize::from(message.body()[0])].map(|key| [key].into());
        self.in_flight.delivered(self.tag, clone(&message), key, self.conditions.now);
        self.unacked.insert(self.tag, message);
    }

    fn answer(&mut self) {
        let (id, number) = self.posts.swap_remove(self.rng.usize(..self.posts.len()));
        let outcome = match self.rng.u8(..10) {
            0 => PostOutcome::DependencyDown,
            1 => PostOutcome::Unauthorized,
            2 => invalid(),
            3..7 => failed(*self.rng.choice(&[Cause::Patient, Cause::Quick, Cause::Rejected]).unwrap()),
            _ => {
                self.finish(number);
                PostOutcome::Done
            }
        };
        self.in_flight.posted(id, outcome, self.conditions.now);
    }

    fn finish(&mut self, number: u8) {
        assert!(self.finished.insert(number) || self.has_faults, "{number} was finished twice");
    }

    fn copy(&mut self) {
        let Some((id, copy)) = self.copies.pop_front() else { return };
        if self.has_faults && self.rng.u8(..4) == 0 {
            return self.in_flight.copy_reported(id, false, self.conditions.now);
        }
        self.ready.push_back(clone(&copy));
        self.confirms.push_back(id);
        self.copies_made += 1;
    }

    /// The broker's own requeue is not the forward's doing, so the model lets it cost nothing.
    fn reconnect(&mut self) {
        while !self.posts.is_empty() {
            self.answer();
        }
        mem::take(&mut self.unacked).into_values().rev().for_each(|message| self.ready.push_front(message));
        (self.parkings, self.copies, self.confirms, self.conditions.consumer) = Default::default();
        self.in_flight.connected(QueueInfo::default(), self.conditions.now);
    }

    fn step(&mut self) {
        loop {
            let action = self.in_flight.next_action(self.conditions);
            let wanted = self.in_flight.prefetch(self.conditions);
            if self.conditions.consumer != Some(wanted) && !self.has_credit() {
                (self.conditions.consumer, self.after_tag) = (Some(wanted).filter(|&it| it > 0), self.tag);
            }
            let Some(action) = action else { break };
            self.execute(action);
        }
        let now = self.conditions.now;
        assert!(self.conditions.consumer.is_some() || !self.unacked.is_empty(), "the queue could expire");
        assert!(self.in_flight.is_open() && self.in_flight.deadline(now).is_none_or(|deadline| deadline > now));
        assert_eq!(self.in_flight.counts().posting, self.posts.len());
    }

    fn execute(&mut self, action: Action) {
        match action {
            Action::Post { id, message, .. } => {
                let number = message.body()[0];
                let key = self.keys[usize::from(number)];
                let is_ahead = |older: &u8| key.is_some() && self.keys[usize::from(*older)] == key;
                let is_in_order = (0..number).filter(is_ahead).all(|older| self.finished.contains(&older));
                assert!(self.has_faults || is_in_order && !self.finished.contains(&number), "{number} is out of turn");
                assert!(!self.conditions.is_paused && self.posts.len() < CONCURRENCY);
                self.posts.push((id, number));
            }
            Action::Park { id, message, .. } => {
                assert!(!self.conditions.is_paused && copy_headers::copy_id(&message).is_none());
                self.parkings.push((id, message.body()[0]));
            }
            Action::Copy { id, message, .. } => self.copies.push_back((id, message)),
            Action::Settle(tag, settlement) => {
                assert_eq!(settlement, Settlement::Ack);
                let acked = self.unacked.remove(&tag).unwrap();
                let has_copy = self.ready.iter().chain(self.unacked.values()).any(|other| other.body() == acked.body());
                assert!(has_copy || self.finished.contains(&acked.body()[0]), "{tag} was acked before it was safe");
            }
        }
    }
}

fn simulate(has_faults: bool) {
    let mut copies = 0;
    for seed in 0..200 {
        println!("seed {seed}");
        let mut model = Model::new(seed, has_faults);
        let is_done = (0..100_000).any(|_| {
            model.disturb();
            model.step();
            model.is_done()
        });
        assert!(is_done && model.unacked.is_empty() && model.finished.len() == usize::from(MESSAGES));
        copies += model.copies_made;
    }
    assert!(copies > 1000);
}

#[test]
fn waiting_costs_no_delivery_and_each_key_is_posted_once_and_in_order() {
    simulate(false);
}

#[test]
fn lost_connections_and_failed_copies_lose_no_message() {
    simulate(true);
}
