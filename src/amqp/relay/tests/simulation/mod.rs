//! Many real relays on one model queue, with anything happening at any moment.
//!
//! The [`model`] checks every frame: that tags and confirms are in order, that nothing is called safe before
//! the broker has it, and that nothing is settled before it is done or parked. In the end all must be finished.

mod poison;

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::mem;

use super::model::{Broker, Client, History, Limits, Queue, Step, serial_in};
use super::*;
use crate::amqp::broker::Error;
use crate::amqp::parking::format;
use crate::amqp::resume::Handshake;
use crate::amqp::retry::Cause;
use crate::amqp::wire::Frame;

const HEARTBEAT_SECONDS: u16 = 10;
const QUICK: u32 = 2;
const PATIENT: u32 = 4;
/// How many kinds of step [`Simulation::advance`] knows.
const STEP_KINDS: u8 = 8;
const CONSUME: Method<'_> = Method::Consume { ticket: 0, queue: b"q", consumer: b"c", flags: 0, arguments: Table(&[]) };
const CANCEL: Method<'_> = Method::Cancel { consumer: b"c", no_wait: false };

struct Connection {
    relay: Relay,
    client: Client,
    broker: Broker,
    jobs: VecDeque<Job<DeliveryId>>,
    is_reading: bool,
    is_silent: bool,
}

struct Simulation {
    rng: Rng,
    now: Instant,
    /// Its consumers are paused while Postgres is down, and then spend no attempts.
    depends: bool,
    has_had_trouble: bool,
    settings: config::Amqp,
    /// That of the replica that gets the next connection.
    shared: Arc<Shared>,
    other_replicas: VecDeque<Arc<Shared>>,
    connections: Vec<Connection>,
    queues: BTreeMap<Vec<u8>, Queue>,
    history: History,
    is_broker_up: bool,
    serial: u64,
    /// That of every new connection. With none, each has a small one of its own.
    prefetch: Option<u16>,
}

fn any_settings(depends: bool, rng: &mut Rng) -> config::Amqp {
    settings(&format!(
        "quick.retries = {QUICK}\npatient.retries = {PATIENT}\nmax_hold = '40s'\nmax_crashes = 3\nmax_waiting = {}\nmax_memory = '{}'
         on_reject = '{}'\nqueues = [{{ match = 'q', ordered = {}, depends_on = [{}] }}]\n[postgres]",
        rng.usize(..4),
        rng.choice(["300B", "10kB", "1MB"]).unwrap(),
        rng.choice(["park", "retry"]).unwrap(),
        rng.u8(..4) == 0,
        if depends { "'postgres'" } else { "" },
    ))
}

impl Simulation {
    fn new(seed: u64, limits: Limits) -> Self {
        let (mut rng, depends) = (Rng::with_seed(seed), seed.is_multiple_of(3));
        let mut sim = Self { depends, ..Self::without_clients(any_settings(depends, &mut rng), limits, rng) };
        sim.connections = (0..sim.rng.usize(1..5)).map(|_| sim.connect()).collect();
        sim
    }

    fn without_clients(settings: config::Amqp, limits: Limits, rng: Rng) -> Self {
        Self {
            rng,
            now: Instant::now(),
            depends: false,
            has_had_trouble: false,
            shared: Arc::new(Shared::new(&settings, Health::new())),
            other_replicas: VecDeque::new(),
            settings,
            connections: Vec::new(),
            queues: [(b"q".into(), Queue::with(limits))].into(),
            history: History::default(),
            is_broker_up: true,
            serial: 0,
            prefetch: None,
        }
    }

    fn connect(&mut self) -> Connection {
        let (mut client, mut broker) = (Client::default(), Broker::default());
        let setup = [
            Some(Method::ChannelOpen { reserved: b"" }),
            self.rng.bool().then_some(Method::ConfirmSelect { no_wait: false }),
            Some(Method::Qos { size: 0, count: self.prefetch.unwrap_or_else(|| self.rng.u16(1..4)), global: false }),
            Some(CONSUME),
        ];
        client.script = setup.into_iter().flatten().map(Step::Call).collect();
        self.serial += 1;
        broker.deliveries = self.serial << 20;
        let mut relay = relay_with(&self.shared, &self.settings, HEARTBEAT_SECONDS, self.now);
        if let Some(next) = self.other_replicas.pop_front() {
            self.other_replicas.push_back(mem::replace(&mut self.shared, next));
        }
        relay.cx.rng = self.rng.fork();
        relay.upstream().set_handshake(Handshake { frame_limit: FRAME_LIMIT, ..Handshake::default() });
        Connection { relay, client, broker, jobs: VecDeque::new(), is_reading: true, is_silent: false }
    }

    /// Lets something happen to a connection, and does what its driver would.
    fn with<T>(&mut self, index: usize, event: impl FnOnce(&mut Connection, &mut History, Instant) -> T) -> T {
        let it = &mut self.connections[index];
        mem::swap(&mut it.broker.queues, &mut self.queues);
        let outcome = event(it, &mut self.history, self.now);
        if !it.relay.has_socket() {
            it.broker.restart();
            it.is_silent = false;
        }
        mem::swap(&mut it.broker.queues, &mut self.queues);
        it.jobs.extend(std::iter::from_fn(|| it.relay.next_job()));
        if it.relay.is_over() && it.relay.to_client().is_empty() {
            self.connections[index] = self.connect();
        }
        outcome
    }

    /// A higher `rarity` makes faults rarer among the routine steps.
    fn random_event(&mut self, rarity: u32) {
        let index = self.rng.usize(..self.connections.len());
        match self.rng.u32(..rarity * 4) {
            0 | 1 => self.cut(index),
            2 => self.connections[index].is_silent = true,
            3 => {
                self.is_broker_up = false;
                (0..self.connections.len()).for_each(|index| self.cut(index));
            }
            4 => self.connections[index].is_reading = false,
            5 => self.with(index, |it, _, now| it.relay.client_left(now)),
            6 => self.plan(index, Step::Call(Method::close(200, ""))),
            7 => self.kill(index),
            8 => self.reload(index),
            9 => self.set_postgres(false),
            10 => self.pass(Duration::from_secs(30)),
            11..=22 => self.pass(Duration::from_secs(1)),
            _ => self.routine(index),
        }
    }

    fn routine(&mut self, index: usize) {
        let (requeue, multiple) = (self.rng.u8(..4) > 0, self.rng.u8(..4) == 0);
        match self.rng.u8(..200) {
            0 => self.is_broker_up = true,
            1 => self.set_postgres(true),
            2..=5 => self.connections[index].is_reading = true,
            6..=9 => {
                self.serial += 1;
                let body = format!("m{} ", self.serial).repeat(self.rng.choice([1, 1, 1, 2000]).unwrap());
                self.plan(index, Step::Publish("", body));
            }
            10..=13 => self.plan(index, Step::Ack),
            14..=29 => self.plan(index, Step::Fail { requeue, multiple }),
            which => drop(self.advance(index, which % STEP_KINDS, true)),
        }
    }

    fn plan(&mut self, index: usize, step: Step) {
        let script = &mut self.connections[index].client.script;
        if script.is_empty() {
            script.push_back(step);
        }
    }

    /// Lets one party take a step, and says whether it could.
    fn advance(&mut self, index: usize, which: u8, is_random: bool) -> bool {
        let most = if is_random { self.rng.choice([5, 60, usize::MAX, usize::MAX]).unwrap() } else { usize::MAX };
        let take = |from: &mut Buffer| {
            let bytes = from[..from.len().min(most)].to_vec();
            from.consume(bytes.len());
            Some(bytes).filter(|bytes| !bytes.is_empty())
        };
        let (is_up, is_delayed) = (self.is_broker_up, is_random && self.rng.bool());
        let count = self.connections.iter().map(|it| it.broker.consumers()).sum();
        let found = QueueConsumers { count, includes_cancelled: false, ready: (!self.queue().is_empty()).into() };
        self.with(index, |it, history, now| {
            let (relay, is_connected) = (&mut it.relay, !it.is_silent);
            match which {
                0 => it.client.act(history),
                1 if relay.wants_client_bytes() => {
                    take(&mut it.client.out).map(|it| relay.client_sent(&it, now)).is_some()
                }
                2 if relay.has_socket() && is_connected => {
                    let frame = first_frame(relay.to_broker().contiguous());
                    frame.iter().for_each(|frame| it.broker.receive(whole(frame), history));
                    frame.map(|_| relay.broker_read(now)).is_some()
                }
                3 if relay.wants_broker_bytes() && is_connected => {
                    it.broker.push() | take(&mut it.broker.out).map(|it| relay.broker_sent(&it, now)).is_some()
                }
                4 if it.is_reading => {
                    let frame = first_frame(relay.to_client().contiguous());
                    frame.iter().for_each(|frame| it.client.receive(whole(frame), history));
                    frame.map(|_| relay.client_read(now)).is_some()
                }
                5 if relay.is_dialling() => {
                    relay.dialled(if is_up { Ok(()) } else { Err(Error::Timeout) }, now);
                    true
                }
                6 => it.jobs.pop_front().map(|job| it.park(job, is_up && !is_delayed, history, now)).is_some(),
                // A count takes time, in which the broker goes on.
                7 if is_random || !relay.upstream().is_changing_consumers(1) => {
                    relay.next_consumer_count().map(|it| relay.consumers_counted(&it, found, now)).is_some()
                }
                _ => false,
            }
        })
    }

    fn cut(&mut self, index: usize) {
        self.with(index, |it, _, now| {
            if it.relay.has_socket() {
                it.relay.broker_left("it hung up", now);
            }
        });
    }

    /// As `kill -9` would.
    fn kill(&mut self, index: usize) {
        self.with(index, |it, _, _| it.broker.restart());
        self.connections[index] = self.connect();
    }

    fn reload(&mut self, stopping: usize) {
        self.settings = any_settings(self.depends, &mut self.rng);
        self.shared.memory.set_limit(self.settings.max_memory.0);
        for index in 0..self.connections.len() {
            let shutdown = if index == stopping && self.rng.bool() { Shutdown::Graceful } else { Shutdown::None };
            let control = Control::new(&self.settings, shutdown);
            self.with(index, |it, _, now| {
                if !it.relay.cx.is_stopping() {
                    it.relay.apply(control, now);
                }
            });
        }
    }

    fn set_postgres(&mut self, is_up: bool) {
        let since = self.now;
        self.has_had_trouble |= !is_up;
        self.shared.health.cluster_changed(
            "db",
            if is_up { Breaker::Up { since } } else { Breaker::Down { since } },
            since,
        );
        (0..self.connections.len()).for_each(|index| self.with(index, |it, _, now| it.relay.health_changed(now)));
    }

    fn pass(&mut self, time: Duration) {
        for _ in 0..time.as_secs() {
            self.now += Duration::from_secs(1);
            self.tick();
        }
    }

    /// Ticks only when a relay asks to be, so that a missed deadline shows.
    fn tick(&mut self) {
        for index in 0..self.connections.len() {
            self.with(index, |it, _, now| {
                // Both peers are alive, which is all that their heartbeats would say.
                it.relay.client_sent(&[], now);
                if it.relay.has_socket() && !it.is_silent {
                    it.relay.broker_sent(&[], now);
                }
                if it.relay.deadline().is_some_and(|deadline| deadline <= now) {
                    it.relay.tick(now);
                }
            });
        }
    }

    /// Lets every party act until none can. The broker reads all that it has been sent before it delivers.
    fn settle_down(&mut self) {
        let mut has_moved = true;
        while mem::take(&mut has_moved) {
            for index in 0..self.connections.len() {
                for which in 0..STEP_KINDS {
                    while self.advance(index, which, false) {
                        has_moved = true;
                    }
                }
            }
        }
    }

    /// Nothing fails but the client's handler and its database, and no party lags.
    fn calm_event(&mut self) {
        let index = self.rng.usize(..self.connections.len());
        let (requeue, multiple) = (self.rng.u8(..4) > 0, self.rng.u8(..4) == 0);
        let script = &mut self.connections[index].client.script;
        match self.rng.u8(..60) {
            0 => self.plan(index, Step::Call(Method::close(200, ""))),
            1 if script.is_empty() => script.extend([CANCEL, CONSUME].map(Step::Call)),
            2 => self.reload(index),
            3 => self.set_postgres(false),
            4..=6 => self.set_postgres(true),
            7 => (0..60).for_each(|_| self.pass_calmly()),
            8..=19 => self.pass_calmly(),
            20..=39 => self.plan(index, Step::Fail { requeue, multiple }),
            _ => self.plan(index, Step::Ack),
        }
        self.settle_down();
    }

    fn pass_calmly(&mut self) {
        self.pass(Duration::from_secs(1));
        self.settle_down();
        let is_used =
            self.connections.iter().any(|it| it.broker.consumers() > 0) || self.shared.keep_alive.has_source();
        let now = self.now;
        self.queue().age(is_used, now);
    }

    fn queue(&mut self) -> &mut Queue {
        self.queues.get_mut(&b"q"[..]).unwrap()
    }

    fn check(&self) {
        let most = 1 + QUICK + if self.has_had_trouble { PATIENT } else { 0 };
        let is_exempt = self.depends && self.has_had_trouble;
        assert!(is_exempt || self.history.delivered.values().all(|count| *count <= most), "an attempt too many");
    }

    fn is_finished(&self) -> bool {
        let is_idle =
            |it: &Connection| !it.broker.has_unacked() && it.relay.cx.upstream.is_idle() && it.client.is_done();
        self.queues[&b"q"[..]].is_empty() && self.connections.iter().all(is_idle)
    }
}

impl Connection {
    fn park(&mut self, job: Job<DeliveryId>, succeeds: bool, history: &mut History, now: Instant) {
        let Some(message) = job.message.upgrade() else {
            return;
        };
        if !succeeds {
            self.relay.parking_reported(job.id, Outcome::Delayed, now);
            return self.jobs.push_back(job);
        }
        let serial = serial_in(message.header());
        if job.task.reason().is_none() {
            let queue = self.broker.queues.get_mut(&b"q"[..]).unwrap();
            if !job.task.needs_copy(&message, queue.delivery_limits()) {
                return self.relay.parking_reported(job.id, Outcome::Requeue, now);
            }
            let was_delivered = format::is_redelivery(Header::parse(message.header()).unwrap().headers());
            queue.publish_copy(text(message.body()).into_owned(), was_delivered, format::crash_count(message.header()));
            history.republished.insert(serial);
            return self.relay.parking_reported(job.id, Outcome::Republished, now);
        }
        let reason = job.task.reason().unwrap();
        if reason.cause == Cause::Crashed {
            history.blamed.push(text(message.body()).into_owned());
        } else {
            assert_eq!(reason.deliveries, history.delivered[&serial], "the count of attempts is untrue");
        }
        history.finished.insert(text(message.body()).into_owned());
        history.parked.insert(serial);
        drop(message);
        self.relay.parking_reported(job.id, parked(&job), now);
    }
}

fn whole(frame: &[u8]) -> Frame<'_> {
    Frame::parse(frame, FRAME_LIMIT).unwrap().unwrap()
}

#[test]
fn no_message_is_lost_stuck_or_tried_too_often() {
    let (runs, retried, parked, late_acks) = (Cell::new(0), Cell::new(0), Cell::new(0), Cell::new(0));
    crate::seeds::each(300, |seed| {
        let mut sim = Simulation::new(seed, Limits::default());
        let rarity = sim.rng.choice([30, 100, 400]).unwrap();
        for _ in 0..3000 {
            sim.random_event(rarity);
            sim.check();
        }

        // Nothing more goes wrong, though a silent broker stays so.
        sim.is_broker_up = true;
        sim.set_postgres(true);
        let end = sim.now + Duration::from_secs(600);
        while !sim.is_finished() {
            assert!(sim.now < end, "something is stuck");
            let mut has_moved = false;
            for index in 0..sim.connections.len() {
                sim.connections[index].is_reading = true;
                if sim.connections[index].client.has_work() {
                    sim.plan(index, Step::Ack);
                }
                has_moved |= (0..STEP_KINDS).fold(false, |moved, which| sim.advance(index, which, false) | moved);
            }
            sim.pass(Duration::from_secs((!has_moved).into()));
            sim.check();
        }
        assert_eq!(sim.history.stored, sim.history.finished, "a message was lost");
        sim.connections.clear();
        assert_eq!(sim.shared.memory.used(), 0);
        runs.update(|runs| runs + 1);
        retried.update(|count| count + sim.history.delivered.values().filter(|&&times| times > 1).count());
        late_acks.update(|count| count + sim.history.late_acks);
        parked.update(|count| count + sim.history.parked.len());
    });
    // A few seeds that `SEEDS` names may have none.
    assert!(
        runs.get() < 100 || retried.get() > 0 && parked.get() > 0 && late_acks.get() > 0,
        "the runs did not reach retries, parking and late acks"
    );
}

#[test]
fn a_queues_limits_never_cost_a_message_that_no_client_has_had() {
    const MESSAGES: usize = 200;
    let (runs, republished) = (Cell::new(0), Cell::new(0));
    crate::seeds::each(100, |seed| {
        let deliveries = Some(if seed.is_multiple_of(4) { 2 } else { 0 });
        let expires = Some(Duration::from_secs(45));
        let limits = Limits { deliveries, is_by_policy: false, length: Some(MESSAGES), expires };
        let mut sim = Simulation::new(seed, limits);
        for body in (0..MESSAGES).map(|number| format!("m{number}")) {
            sim.history.stored.insert(body.clone());
            sim.queue().publish(body);
        }
        sim.settle_down();
        for _ in 0..300 {
            sim.calm_event();
            let unseen = sim.queues[&b"q"[..]].dropped().iter().find(|body| !sim.history.seen.contains(*body));
            assert_eq!(unseen, None, "a message was dropped");
        }
        runs.update(|runs| runs + 1);
        republished.update(|count| count + sim.history.republished.len());
    });
    assert!(runs.get() < 100 || republished.get() > 0, "the runs never had to return a message");
}
