//! Seeded tests of the scheduler's caps, queue order and deadlines, on a simulated clock.

use fastrand::Rng;

use super::*;
use crate::postgres::wire::SqlState;
use crate::resilience::Breaker;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(5);

struct Connection {
    pool: PoolId,
    opened: Instant,
    lifetime: Duration,
}

impl Pooled for Connection {
    fn opened(&self) -> Instant {
        self.opened
    }

    fn expires(&self) -> Option<Instant> {
        Some(self.opened + self.lifetime)
    }

    fn idle_timeout(&self) -> Option<Duration> {
        Some(self.lifetime / 2)
    }

    fn fit(&self, checkout: &CheckoutRequest) -> u8 {
        (checkout.client % 4) as u8
    }
}

/// Executes the scheduler's commands, and checks each against counts of its own.
struct World {
    scheduler: Scheduler<Connection, u64>,
    rng: Rng,
    now: Instant,
    breaker: Breaker,
    caps: Vec<usize>,
    max_total: usize,
    /// Connections of each pool, from the command to dial until the end of the close.
    alive: Vec<usize>,
    dialling: Vec<PoolId>,
    held: Vec<Connection>,
    /// Held, and never released.
    pinned: Vec<Connection>,
    closing: Vec<PoolId>,
    /// In the order of asking.
    waiting: Vec<(PoolId, CheckoutRequest)>,
    clients: u64,
    refused: usize,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let caps = (0..rng.usize(1..5)).map(|_| rng.usize(1..7)).collect();
        Self::with_caps(caps, rng.usize(1..12), rng)
    }

    fn with_caps(caps: Vec<usize>, max_total: usize, rng: Rng) -> Self {
        let now = Instant::now();
        let breaker = Breaker::Up { since: now };
        let mut scheduler = Scheduler::new(max_total, breaker.into());
        for (pool, &connections) in (0..).zip(&caps) {
            let (connect_timeout, outage_timeout) = (Some(CONNECT_TIMEOUT), Some(OUTAGE_TIMEOUT));
            scheduler.set_limits(pool, Limits { connections, connect_timeout, outage_timeout }, &mut Commands::new());
        }
        Self {
            scheduler,
            rng,
            now,
            breaker,
            alive: vec![0; caps.len()],
            caps,
            max_total,
            dialling: Vec::new(),
            held: Vec::new(),
            pinned: Vec::new(),
            closing: Vec::new(),
            waiting: Vec::new(),
            clients: 0,
            refused: 0,
        }
    }

    fn pools(&self) -> std::ops::Range<PoolId> {
        0..self.caps.len() as u64
    }

    fn apply(&mut self, event: impl FnOnce(&mut Scheduler<Connection, u64>, Instant, &mut Commands<Connection, u64>)) {
        // No two events are at the same instant, so that their order is never in doubt.
        self.now += Duration::from_micros(1);
        let mut commands = Commands::new();
        event(&mut self.scheduler, self.now, &mut commands);
        for command in commands {
            match command {
                Command::Grant(client, connection) => self.grant(client, connection),
                Command::Refuse(client, refusal) => {
                    let waited = self.now - self.stop_waiting(client).1.since;
                    assert!(refusal != Refusal::PoolTimeout || waited >= CONNECT_TIMEOUT);
                    self.refused += 1;
                }
                Command::Dial(pool) => {
                    self.alive[pool as usize] += 1;
                    self.dialling.push(pool);
                }
                Command::Close(connection) => self.closing.push(connection.pool),
            }
        }
        let total = self.alive.iter().sum::<usize>();
        assert!(total <= self.max_total, "past max_total_connections");
        assert!(self.alive.iter().zip(&self.caps).all(|(alive, cap)| alive <= cap), "past max_connections");
        let active = self.held.len() + self.pinned.len();
        let counts = Counts {
            idle: total - self.dialling.len() - active - self.closing.len(),
            active,
            waiters: self.waiting.len(),
            abandoned: 0,
        };
        assert_eq!(self.scheduler.counts(), counts);
    }

    fn stop_waiting(&mut self, client: u64) -> (PoolId, CheckoutRequest) {
        let index = self.waiting.iter().position(|(_, checkout)| checkout.client == client);
        self.waiting.remove(index.expect("a client is answered twice"))
    }

    fn grant(&mut self, client: u64, connection: Connection) {
        let (pool, checkout) = self.stop_waiting(client);
        let suits = |of: PoolId, checkout: &CheckoutRequest| {
            of == connection.pool && Some(connection.opened) >= checkout.opened_after
        };
        assert!(suits(pool, &checkout));
        let mut others = self.waiting.iter().filter(|(of, other)| suits(*of, other));
        assert!(others.all(|(_, other)| other.since >= checkout.since), "a waiter is overtaken");
        self.held.push(connection);
    }

    /// A client that `lost` a connection has waited for a while already, and wants a new one.
    fn acquire(&mut self, pool: PoolId, lost: bool) {
        self.clients += 1;
        let checkout = CheckoutRequest {
            since: self.now - Duration::from_millis(if lost { self.rng.u64(..500) } else { 0 }),
            opened_after: lost.then_some(self.now),
            client: self.clients,
            settings: 0,
        };
        self.waiting.push((pool, checkout));
        self.apply(|scheduler, now, commands| {
            let idle = scheduler.acquire(pool, checkout, || checkout.client, now, commands);
            commands.extend(idle.map(|connection| Command::Grant(checkout.client, connection)));
        });
    }

    fn release(&mut self) {
        if let Some(connection) = take_random(&mut self.held, &mut self.rng) {
            self.apply(|scheduler, now, commands| scheduler.release(connection.pool, connection, now, commands));
        }
    }

    fn end_dial(&mut self, outcome: Result<Duration, Option<Refusal>>) {
        if let Some(pool) = take_random(&mut self.dialling, &mut self.rng) {
            self.alive[pool as usize] -= usize::from(outcome.is_err());
            self.apply(|scheduler, opened, commands| {
                let outcome = outcome.map(|lifetime| Connection { pool, opened, lifetime });
                scheduler.dialled(pool, outcome, opened, commands)
            });
        }
    }

    fn end_close(&mut self) {
        if let Some(pool) = take_random(&mut self.closing, &mut self.rng) {
            self.alive[pool as usize] -= 1;
            self.apply(|scheduler, now, commands| scheduler.closed(pool, now, commands));
        }
    }

    fn tick(&mut self, time: Duration) {
        self.now += time;
        self.apply(|scheduler, now, commands| scheduler.tick(|_| true, now, commands));
        let is_in_time = |checkout: &CheckoutRequest| {
            self.now < checkout.since + CONNECT_TIMEOUT + OUTAGE_TIMEOUT
                || matches!(self.breaker, Breaker::Down { since } if self.now < since + OUTAGE_TIMEOUT)
        };
        assert!(self.waiting.iter().all(|(_, checkout)| is_in_time(checkout)), "a wait outlasts its deadline");
    }

    fn random_event(&mut self) {
        let (pool, notice) = (self.rng.u64(self.pools()), Notice::error(SqlState::INTERNAL_ERROR, "no"));
        let lifetime = Duration::from_secs(self.rng.u64(..100));
        match self.rng.u8(..40) {
            0..=9 => self.acquire(pool, false),
            10 | 11 => self.acquire(pool, true),
            12..=19 => self.release(),
            20..=25 => self.end_dial(Ok(lifetime)),
            26 => {
                let refusals = [None, Some(Refusal::ServerFull(notice.clone())), Some(Refusal::Denied(notice))];
                let refusal = self.rng.choice(refusals).unwrap();
                self.end_dial(Err(refusal));
            }
            27..=31 => self.end_close(),
            32 => {
                if let Some(connection) = take_random(&mut self.held, &mut self.rng) {
                    self.closing.push(connection.pool);
                    self.apply(|scheduler, _, _| scheduler.closing(connection.pool));
                }
            }
            33 => {
                if let Some(&(pool, checkout)) = self.rng.choice(&self.waiting) {
                    self.stop_waiting(checkout.client);
                    self.apply(|scheduler, _, _| {
                        assert!(scheduler.withdraw(pool, |client| *client == checkout.client))
                    });
                }
            }
            34 => {
                let denial = (self.rng.u8(..4) == 0).then_some(notice);
                self.apply(|scheduler, now, commands| scheduler.set_denial(pool, denial, now, commands));
            }
            35 => {
                match self.rng.u8(..4) {
                    0 => _ = self.breaker.failed(self.now),
                    _ => _ = self.breaker.succeeded(self.now),
                }
                self.scheduler.set_availability(self.breaker.into(), self.rng.bool().then_some(self.now));
            }
            _ => self.tick(lifetime / 20),
        }
    }

    /// Completes every checkout, dial and close, without calling `tick`.
    fn finish_all(&mut self) {
        for _ in 0..10_000 {
            if self.held.is_empty() && self.dialling.is_empty() && self.closing.is_empty() {
                return;
            }
            self.release();
            self.end_dial(Ok(Duration::from_secs(3600)));
            self.end_close();
        }
        panic!("connections are opened and closed for ever");
    }
}

#[test]
fn a_minimum_is_kept_within_the_caps_and_yields_to_every_waiter() {
    for seed in 0..100 {
        let mut world = World::with_caps(vec![4, 4], 4, Rng::with_seed(seed));
        let settle = |world: &mut World| {
            for _ in 0..40 {
                world.tick(Duration::from_millis(50));
                world.end_dial(Ok(Duration::from_secs(100)));
                world.end_close();
            }
        };
        world.scheduler.set_minimum(0, 3);
        settle(&mut world);
        assert_eq!(world.alive, [3, 0]);

        (0..4).for_each(|_| world.acquire(1, false));
        settle(&mut world);
        assert_eq!((&world.alive[..], world.held.len()), (&[0, 4][..], 4));

        (0..4).for_each(|_| world.release());
        // Past the idle timeout, and then past the lifetime.
        for _ in 0..3 {
            world.tick(Duration::from_secs(60));
            settle(&mut world);
            assert_eq!(world.alive, [3, 0]);
        }
    }
}

fn take_random<T>(from: &mut Vec<T>, rng: &mut Rng) -> Option<T> {
    (!from.is_empty()).then(|| from.swap_remove(rng.usize(..from.len())))
}

#[test]
fn caps_order_and_deadlines_hold_and_no_slot_or_waiter_is_forgotten() {
    for seed in 0..500 {
        println!("seed {seed}");
        let mut world = World::new(seed);
        (0..400).for_each(|_| world.random_event());

        world.breaker.succeeded(world.now);
        world.scheduler.set_availability(world.breaker.into(), None);
        for pool in world.pools() {
            world.apply(|scheduler, now, commands| scheduler.set_denial(pool, None, now, commands));
        }
        world.finish_all();
        assert!(world.waiting.is_empty(), "a waiter is forgotten");

        world.apply(|scheduler, now, commands| scheduler.tick(|_| false, now, commands));
        world.finish_all();
        assert!(world.pools().all(|pool| world.scheduler.remove(pool)));
        let Scheduler { total, recent_dials, hung, closing, .. } = world.scheduler;
        assert_eq!([total, recent_dials, hung, closing], [0; 4]);
    }
}

/// Keeps clients waiting in every pool for a minute, and returns how many timed out.
fn timeouts_under_load(mut world: World) -> usize {
    for _ in 0..1200 {
        for pool in world.pools() {
            if world.waiting.iter().filter(|(of, _)| *of == pool).count() < 3 {
                world.acquire(pool, false);
            }
        }
        world.release();
        world.end_close();
        world.end_dial(Ok(Duration::from_secs(3600)));
        world.tick(Duration::from_millis(50));
    }
    world.refused
}

#[test]
fn busy_pools_under_one_total_cap_do_not_starve_each_other() {
    for seed in 0..60 {
        assert_eq!(timeouts_under_load(World::new(seed)), 0, "seed {seed}");
    }
}

#[test]
fn a_pool_whose_one_connection_is_pinned_is_not_starved_by_a_busy_one() {
    let mut world = World::with_caps(vec![3, 3], 3, Rng::with_seed(0));
    world.acquire(1, false);
    world.end_dial(Ok(Duration::from_secs(3600)));
    world.pinned.append(&mut world.held);
    for _ in 0..2 {
        world.acquire(0, false);
        world.end_dial(Ok(Duration::from_secs(3600)));
    }
    assert_eq!(timeouts_under_load(world), 0);
}

#[test]
fn a_pool_with_few_waiters_gets_its_share_beside_one_with_many() {
    let mut world = World::with_caps(vec![10, 10], 10, Rng::with_seed(0));
    (0..200).for_each(|_| world.acquire(0, false));
    (0..10).for_each(|_| world.end_dial(Ok(Duration::from_secs(3600))));
    assert_eq!(world.alive, [10, 0]);
    for _ in 0..50 {
        world.acquire(1, false);
        world.acquire(1, false);
        world.release();
        world.end_close();
        world.end_dial(Ok(Duration::from_secs(3600)));
    }
    assert_eq!(world.alive, [5, 5]);
}

#[test]
fn a_hold_keeps_idle_connections_back_but_times_nobody_out() {
    let mut world = World::with_caps(vec![5], 5, Rng::with_seed(0));
    world.acquire(0, false);
    world.end_dial(Ok(Duration::from_secs(3600)));
    for is_lifted in [true, false] {
        world.release();
        world.apply(|scheduler, now, commands| scheduler.set_held(true, now, commands));
        world.acquire(0, false);
        world.tick(Duration::from_secs(1));
        assert!(world.held.is_empty() && world.dialling.is_empty());
        match is_lifted {
            true => world.apply(|scheduler, now, commands| scheduler.set_held(false, now, commands)),
            false => world.tick(CONNECT_TIMEOUT),
        }
        assert_eq!((world.held.len(), world.refused), (1, 0));
    }
}

#[test]
fn dials_that_hang_do_not_keep_another_pool_from_dialling() {
    let mut world = World::with_caps(vec![4; 4], 100, Rng::with_seed(0));
    (0..12).for_each(|client| world.acquire(client % 3, false));
    world.acquire(3, false);
    assert_eq!(world.alive, [4, 4, 4, 0]);
    world.tick(SLOW_DIAL);
    assert_eq!(world.alive, [4, 4, 4, 1]);
}
