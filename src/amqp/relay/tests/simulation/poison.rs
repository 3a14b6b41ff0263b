//! Consumers that die, hang or fail, on a queue and a broker with which nothing else goes wrong.

use super::*;

const TICK: Duration = Duration::from_millis(250);
/// How long a client that has hung stays connected.
const HANG: Duration = Duration::from_secs(25);
const PREFETCH: u16 = 10;

/// How a client works through what it holds.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Style {
    InOrder,
    AnyOrder,
    /// A full prefetch at once, or what it has after this many idle ticks.
    Batch(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    DiesOnPoison,
    HangsOnPoison,
    DiesOnAll,
    FailsAll,
    FailsPoison,
}

struct Worker {
    style: Style,
    fault: Fault,
    /// It works once in this many ticks.
    pace: u32,
    idle: u32,
    hangs_until: Option<Instant>,
}

struct Scenario {
    sim: Simulation,
    workers: Vec<Worker>,
    deaths: usize,
    /// The bodies, in the order of their acks.
    handled: Vec<String>,
}

impl Scenario {
    /// An odd seed has a queue with a low delivery limit.
    fn new(seed: u64, more: &str, bodies: impl IntoIterator<Item = String>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let limits =
            Limits { deliveries: (seed % 2 == 1).then(|| rng.u32(1..4)), is_by_policy: true, ..Limits::default() };
        let mut sim = Simulation::without_clients(settings(more), limits, rng);
        sim.prefetch = Some(PREFETCH);
        let mut scenario = Self { sim, workers: Vec::new(), deaths: 0, handled: Vec::new() };
        scenario.publish(bodies);
        scenario
    }

    fn publish(&mut self, bodies: impl IntoIterator<Item = String>) {
        for body in bodies {
            self.sim.history.stored.insert(body.clone());
            self.sim.queue().publish(body);
        }
    }

    fn add(&mut self, style: Style, fault: Fault, pace: u32) {
        let connection = self.sim.connect();
        self.sim.connections.push(connection);
        self.workers.push(Worker { style, fault, pace, idle: 0, hangs_until: None });
    }

    /// Connections go to each replica in turn.
    fn add_replica(&mut self) {
        self.sim.other_replicas.push_back(Arc::new(Shared::new(&self.sim.settings, Health::new())));
    }

    fn any_style(&mut self) -> Style {
        self.sim.rng.choice([Style::InOrder, Style::AnyOrder, Style::Batch(2)]).unwrap()
    }

    fn any_prefetch(&mut self) {
        self.sim.prefetch = self.sim.rng.choice([1, 3, PREFETCH]);
    }

    fn tick(&mut self) {
        self.sim.now += TICK;
        self.sim.tick();
        self.sim.settle_down();
        for index in 0..self.workers.len() {
            self.work(index);
            self.sim.settle_down();
        }
        assert_eq!(self.sim.queue().dropped(), NOTHING, "the delivery limit cost a message");
    }

    fn work(&mut self, index: usize) {
        let (worker, now) = (&mut self.workers[index], self.sim.now);
        if !self.sim.connections[index].relay.has_client() {
            return;
        }
        let mut held = self.sim.connections[index].client.held();
        worker.idle = if held.is_empty() { 0 } else { worker.idle + 1 };
        match (worker.hangs_until, worker.style) {
            (Some(until), _) if until <= now => return self.die(index),
            (Some(_), _) => return,
            _ if worker.idle < worker.pace => return,
            (_, Style::Batch(ticks)) if Some(held.len() as u16) < self.sim.prefetch && worker.idle <= ticks => return,
            (_, Style::Batch(_)) => {}
            (_, Style::InOrder) => held.truncate(1),
            (_, Style::AnyOrder) => held = Vec::from_iter(self.sim.rng.choice(held)),
        }
        worker.idle = 0;
        match (worker.fault, held.iter().any(|(_, body)| body.starts_with("poison"))) {
            (Fault::DiesOnAll, _) | (Fault::DiesOnPoison, true) => self.die(index),
            (Fault::HangsOnPoison, true) => worker.hangs_until = Some(now + HANG),
            (Fault::FailsAll, _) | (Fault::FailsPoison, true) => {
                self.sim.plan(index, Step::Fail { requeue: true, multiple: held.len() > 1 });
            }
            _ => {
                for (tag, body) in held {
                    self.sim.with(index, |it, history, _| it.client.ack(tag, false, history));
                    self.handled.push(body);
                }
            }
        }
    }

    fn die(&mut self, index: usize) {
        self.deaths += 1;
        self.workers[index].hangs_until = None;
        self.sim.with(index, |it, _, now| it.relay.client_left(now));
    }

    fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let end = self.sim.now + Duration::from_secs(3600);
        while !is_done(self) {
            assert!(self.sim.now < end, "stuck after {} deaths and {} acks", self.deaths, self.handled.len());
            self.tick();
        }
    }

    fn finish(&mut self) {
        self.run_until(|it| it.sim.is_finished());
        assert_eq!(self.sim.history.stored, self.sim.history.finished);
    }

    fn parked(&self) -> usize {
        self.sim.history.parked.len()
    }
}

fn good(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|number| format!("good {number}"))
}

/// `count` good messages, with `poisons` others among them.
fn mixed(seed: u64, count: usize, poisons: usize) -> Vec<String> {
    let mut bodies = Vec::from_iter(good(count).chain((0..poisons).map(|number| format!("poison {number}"))));
    Rng::with_seed(seed).shuffle(&mut bodies);
    bodies
}

#[test]
fn a_message_that_kills_or_hangs_its_consumer_is_parked_alone_within_eight_deaths() {
    crate::seeds::each(32, |seed| {
        let count = [0, 1, 9, 40][seed as usize / 2 % 4];
        let mut test = Scenario::new(seed, "", mixed(seed, count, 1));
        test.any_prefetch();
        let fault = if test.sim.rng.bool() { Fault::DiesOnPoison } else { Fault::HangsOnPoison };
        for _ in 0..test.sim.rng.usize(1..3) {
            let style = test.any_style();
            test.add(style, fault, 1);
        }
        test.finish();
        assert_eq!(test.sim.history.blamed, ["poison 0"]);
        assert!(test.deaths <= 8, "{} deaths", test.deaths);
    });
}

#[test]
fn a_consumer_that_alternates_between_replicas_takes_no_more_than_eight_deaths() {
    crate::seeds::each(24, |seed| {
        let count = [0, 1, 9, 40][seed as usize / 2 % 4];
        let mut test = Scenario::new(seed, "", mixed(seed, count, 1));
        test.any_prefetch();
        test.add_replica();
        test.add(Style::InOrder, Fault::DiesOnPoison, 1);
        test.finish();
        assert_eq!(test.sim.history.blamed, ["poison 0"]);
        assert!(test.deaths <= 8, "{} deaths", test.deaths);
    });
}

#[test]
fn many_such_messages_are_all_parked_and_no_other() {
    crate::seeds::each(6, |seed| {
        let mut bodies = mixed(seed, 30, 12);
        match seed % 3 {
            0 => bodies.sort_by_key(|body| body.starts_with("good")),
            1 => bodies.iter_mut().for_each(|body| body.truncate(body.find(' ').unwrap())),
            _ => {}
        }
        let mut test = Scenario::new(seed, "", bodies);
        let style = test.any_style();
        test.add(style, Fault::DiesOnPoison, 1);
        // Some good messages keep coming, to show that the consumer works.
        for round in 0.. {
            let end = test.sim.now + Duration::from_secs(20);
            test.run_until(|it| it.sim.now > end);
            if test.sim.is_finished() {
                break;
            }
            assert!(round < 30, "{} are parked", test.parked());
            test.publish([format!("later {round}")]);
        }
        assert!(test.sim.history.blamed.iter().all(|body| body.starts_with("poison")));
        assert_eq!(test.parked(), 12);
    });
}

#[test]
fn a_batch_consumer_with_no_timer_is_never_left_waiting() {
    crate::seeds::each(2, |seed| {
        let mut test = Scenario::new(seed, "", good(PREFETCH.into()));
        test.add(Style::Batch(u32::MAX), Fault::DiesOnAll, 1);
        test.run_until(|it| it.deaths == 2 + seed as usize % 5);
        test.workers[0].fault = Fault::DiesOnPoison;
        test.finish();

        // While there is only one batch, nothing shows which of its messages is to blame.
        test.publish(mixed(seed, 9, 1).into_iter().map(|body| body + " again"));
        let deaths = test.deaths + 20;
        test.run_until(|it| it.deaths == deaths);
        for round in 0.. {
            assert!(
                round < 300,
                "{} deaths, {} acks, {:?}",
                test.deaths,
                test.handled.len(),
                test.sim.connections[0].client.held()
            );
            test.publish(good(5).map(|body| format!("{body} in {round}")));
            let end = test.sim.now + Duration::from_secs(5);
            test.run_until(|it| it.sim.now > end);
            if test.parked() > 0 {
                break;
            }
        }
        assert_eq!(test.sim.history.blamed, ["poison 0 again"]);
    });
}

#[test]
fn a_deploy_that_dies_on_everything_parks_at_most_one_and_loses_none() {
    crate::seeds::each(16, |seed| {
        let count = [1, 3, 15, 60][seed as usize / 2 % 4];
        let is_identical = seed % 5 == 0;
        let mut test = Scenario::new(seed, "", good(count).map(|body| if is_identical { "same".into() } else { body }));
        test.any_prefetch();
        if seed / 8 % 2 == 1 {
            test.add_replica();
        }
        let style = test.any_style();
        test.add(style, Fault::DiesOnAll, 1);
        if seed % 3 == 0 {
            // A slow neighbour that has the old code.
            test.add(Style::InOrder, Fault::None, 20);
        }
        test.run_until(|it| it.deaths >= 100 || it.sim.is_finished());
        test.workers[0].fault = Fault::None;
        test.finish();
        assert!(test.parked() <= 1, "{} are parked", test.parked());
        assert_eq!(test.handled.len() + test.parked(), count);
    });
}

#[test]
fn restarts_during_slow_jobs_lose_nothing_and_park_only_a_job_that_they_keep_interrupting() {
    crate::seeds::each(6, |seed| {
        let mut test = Scenario::new(seed, "", good(12));
        test.any_prefetch();
        test.add(Style::InOrder, Fault::None, 240);
        let restarts = if seed % 3 == 0 { 10 } else { 4 };
        for _ in 0..restarts {
            let end = test.sim.now + Duration::from_secs(test.sim.rng.u64(1..100));
            test.run_until(|it| it.sim.now > end);
            test.die(0);
            test.workers[0].idle = 0;
        }
        test.finish();
        assert_eq!(test.handled.len() + test.parked(), 12);
        // After the first two crashes, each parked message has been blamed for three.
        assert!(test.parked() <= (restarts - 2) / 3);
    });
}

#[test]
fn a_worker_that_is_killed_on_a_timer_gets_at_most_one_parked() {
    crate::seeds::each(6, |seed| {
        let mut test = Scenario::new(seed, "", good(25));
        test.add(Style::InOrder, Fault::None, 4);
        while !test.sim.is_finished() {
            let end = test.sim.now + TICK * (6 + 2 * (seed as u32 % 3));
            test.run_until(|it| it.sim.now >= end);
            test.die(0);
            test.workers[0].idle = 0;
            assert!(test.deaths < 500, "{} acks", test.handled.len());
        }
        assert!(test.parked() <= 1, "{} are parked", test.parked());
    });
}

#[test]
fn an_ordered_queue_keeps_its_order_and_is_unblocked() {
    crate::seeds::each(3, |seed| {
        let mut bodies = Vec::from_iter(good(6));
        (0..3).for_each(|number| bodies.insert(3 * number + seed as usize % 3, format!("poison {number}")));
        // A delivery limit makes riprap copy a message to the tail.
        let mut test = Scenario::new(seed * 2, "queues = [{ match = 'q', ordered = true }]", bodies.clone());
        test.add(Style::InOrder, Fault::DiesOnPoison, 8);
        test.finish();
        assert_eq!(test.handled, Vec::from_iter(bodies.into_iter().filter(|body| body.starts_with("good"))));
    });
}

#[test]
fn a_deploy_that_dies_on_everything_parks_one_message_of_an_ordered_queue_however_long_it_lasts() {
    crate::seeds::each(4, |seed| {
        let mut test = Scenario::new(seed, "queues = [{ match = 'q', ordered = true }]", good(5));
        test.add(Style::InOrder, Fault::DiesOnAll, 40);
        let end = test.sim.now + Duration::from_secs(30 * 60);
        test.run_until(|it| it.sim.now > end);
        test.workers[0].fault = Fault::None;
        test.finish();
        assert_eq!((test.handled.len(), test.parked()), (4, 1));
    });
}

#[test]
fn an_ack_lets_an_ordered_queue_be_unblocked_again_even_if_its_consumer_then_restarts() {
    let mut test = Scenario::new(0, "queues = [{ match = 'q', ordered = true }]", ["poison 0".into(), "good".into()]);
    test.add(Style::InOrder, Fault::DiesOnPoison, 1);
    test.finish();
    test.die(0);
    test.tick();
    test.publish(["poison 1".into()]);
    test.finish();
    assert_eq!(test.sim.history.blamed, ["poison 0", "poison 1"]);
}

#[test]
fn with_max_crashes_off_nothing_is_held_back_or_parked() {
    let mut test = Scenario::new(0, "max_crashes = 0", mixed(0, 9, 1));
    test.add(Style::Batch(0), Fault::DiesOnPoison, 1);
    test.run_until(|it| it.deaths == 20);
    assert_eq!((test.handled.len(), test.parked()), (0, 0));
}

#[test]
fn consumers_that_fail_everything_get_no_good_message_parked_and_work_again_once_mended() {
    crate::seeds::each(12, |seed| {
        let count = [1, 2, 30, 200][seed as usize / 2 % 4];
        let is_identical = seed % 5 == 0;
        let mut test = Scenario::new(seed, "", good(count).map(|body| if is_identical { "same".into() } else { body }));
        test.any_prefetch();
        for _ in 0..test.sim.rng.usize(1..4) {
            test.add(Style::Batch(0), Fault::FailsAll, 1);
        }
        let pace = test.sim.rng.choice([1, 10]).unwrap();
        test.add(Style::InOrder, Fault::None, pace);
        test.finish();
        assert_eq!((test.handled.len(), test.parked()), (count, 0));

        test.workers[0].fault = Fault::None;
        test.workers[0].style = Style::Batch(u32::MAX);
        test.workers.last_mut().unwrap().pace = u32::MAX;
        test.publish(good(300).map(|body| body + " again"));
        test.run_until(|it| it.handled.len() >= count + 50);
    });
}

#[test]
fn a_consumer_that_fails_everything_parks_nothing_while_a_healthy_one_restarts() {
    crate::seeds::each(12, |seed| {
        let mut test = Scenario::new(seed, "", good(80));
        test.add(Style::Batch(0), Fault::FailsAll, 1);
        test.add(Style::InOrder, Fault::None, 2);
        let (leaves, returns) = (test.sim.rng.usize(3..40), seed % 3 > 0);
        test.run_until(|it| it.handled.len() >= leaves);
        test.workers[1].style = Style::Batch(0);
        test.sim.plan(1, Step::Call(CANCEL));
        let end = test.sim.now + Duration::from_secs(if returns { 25 } else { 45 });
        test.run_until(|it| it.sim.now > end);
        test.sim.plan(1, Step::Call(CONSUME));
        test.finish();
        assert_eq!(test.parked() == 0, returns, "{} are parked", test.parked());
    });
}

#[test]
fn a_message_that_fails_with_every_consumer_is_still_parked() {
    crate::seeds::each(12, |seed| {
        let (count, poisons) = ([0, 20][seed as usize / 2 % 2], [1, 2, 15][seed as usize % 3]);
        let mut test = Scenario::new(seed, "", mixed(seed, count, poisons));
        test.any_prefetch();
        for _ in 0..test.sim.rng.usize(2..5) {
            test.add(Style::InOrder, Fault::FailsPoison, 1);
        }
        let began = test.sim.now;
        test.finish();
        assert_eq!((test.handled.len(), test.parked()), (count, poisons));
        // A suspended consumer is sent a message at least every 30 s.
        let limit = Duration::from_secs(120 + 30 * poisons as u64);
        assert!(test.sim.now - began < limit, "{:?}", test.sim.now - began);
    });
}
