//! Many real sessions on the real scheduler, against model servers, with random faults at any moment.
//!
//! The model server checks that it runs only its holder's statements, under that client's settings, and that it
//! is clean when it changes hands. [`claims`] holds what each client was told against what really committed.

mod events;

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::{Command, Commands, Limits, PoolId, Pooled, Scheduler};
use crate::config::Mode;
use crate::postgres::cluster::Availability;
use crate::postgres::session::tests::{Generator, Harness, Script, Server, claims};
use crate::postgres::session::{CheckoutRequest, RunState, ServerConnection};
use crate::postgres::wire::frames;
use crate::resilience::Breaker;

const POOL: PoolId = 0;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(5);

struct Connection {
    state: Box<ServerConnection>,
    server: Server,
    opened: Instant,
}

impl Pooled for Connection {
    fn opened(&self) -> Instant {
        self.opened
    }

    fn expires(&self) -> Option<Instant> {
        Some(self.opened + Duration::from_secs(120))
    }

    fn idle_timeout(&self) -> Option<Duration> {
        Some(Duration::from_secs(60))
    }

    fn fit(&self, checkout: &CheckoutRequest) -> u8 {
        self.state.fit(checkout)
    }
}

struct Client {
    harness: Harness,
    generator: Generator,
    requests: Vec<Script>,
    unsent: Vec<u8>,
    /// The request with which it is queued in the scheduler.
    queued: Option<CheckoutRequest>,
    /// When the connection that it holds was opened.
    holds: Option<Instant>,
}

impl Client {
    fn is_answered(&self) -> bool {
        let readies = frames(&self.harness.heard).filter(|frame| frame.tag == b'Z').count();
        self.harness.session.is_over() || (self.unsent.is_empty() && readies >= self.requests.len())
    }
}

struct World {
    rng: Rng,
    now: Instant,
    scheduler: Scheduler<Connection, usize>,
    /// Never sends anything. All clients share its model database.
    shared: Harness,
    clients: Vec<Client>,
    /// Those that have gone, whose writes may still commit.
    departed: Vec<Client>,
    availability: Availability,
    is_server_up: bool,
    is_draining: bool,
    /// Connections from before this lead to a server that has restarted or been replaced.
    restarted: Option<Instant>,
    stale_before: Option<Instant>,
    cap: usize,
    /// Counted independently of the scheduler, from the command to dial until the end of the close.
    alive: usize,
    dialling: usize,
    closing: usize,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let shared = Harness::surveying(if seed.is_multiple_of(8) { Mode::Session } else { Mode::Auto });
        let shared = if seed.is_multiple_of(3) { shared } else { shared.with_evidence() };
        let availability = Availability::from(Breaker::Up { since: shared.now });
        let (cap, clients) = (rng.usize(1..4), rng.usize(2..7));
        let mut world = Self {
            rng,
            now: shared.now,
            scheduler: Scheduler::new(usize::MAX, availability.clone()),
            shared,
            clients: Vec::new(),
            departed: Vec::new(),
            availability,
            is_server_up: true,
            is_draining: false,
            restarted: None,
            stale_before: None,
            cap,
            alive: 0,
            dialling: 0,
            closing: 0,
        };
        world.set_cap(cap);
        world.clients = (0..clients).map(|_| world.new_client()).collect();
        world
    }

    fn new_client(&mut self) -> Client {
        let mut harness = self.shared.neighbour();
        harness.session.set_run_state(self.run_state(), self.now);
        let generator = Generator { rng: self.rng.fork(), number: harness.id * 1000 };
        Client { harness, generator, requests: Vec::new(), unsent: Vec::new(), queued: None, holds: None }
    }

    fn run_state(&self) -> RunState {
        match (self.is_draining, self.availability.is_paused()) {
            (true, _) => RunState::Draining,
            (_, true) => RunState::Paused,
            _ => RunState::Running,
        }
    }

    fn set_cap(&mut self, connections: usize) {
        self.cap = connections;
        let limits =
            Limits { connections, connect_timeout: Some(CONNECT_TIMEOUT), outage_timeout: Some(OUTAGE_TIMEOUT) };
        self.pool(|scheduler, _, commands| scheduler.set_limits(POOL, limits, commands));
    }

    /// Passes an event to the scheduler, and executes its commands.
    fn pool(
        &mut self,
        event: impl FnOnce(&mut Scheduler<Connection, usize>, Instant, &mut Commands<Connection, usize>),
    ) {
        // No two events are at the same instant, so that their order is never in doubt.
        self.now += Duration::from_micros(1);
        let mut commands = Commands::new();
        self.scheduler.set_availability(self.availability.clone(), self.stale_before);
        event(&mut self.scheduler, self.now, &mut commands);
        let mut answers = Vec::new();
        for command in commands {
            match command {
                Command::Dial(_) => {
                    (self.alive, self.dialling) = (self.alive + 1, self.dialling + 1);
                    assert!(self.alive <= self.cap, "past the cap");
                }
                Command::Close(_) => self.closing += 1,
                Command::Grant(client, connection) => answers.push((client, Some(connection))),
                Command::Refuse(client, _) => answers.push((client, None)),
            }
        }
        for (client, connection) in answers {
            self.answer(client, connection);
        }
    }

    fn answer(&mut self, index: usize, connection: Option<Connection>) {
        let checkout = self.clients[index].queued.take().expect("a client is answered twice");
        assert!(!self.availability.is_paused(), "a wait ended during a pause");
        let Some(Connection { state, mut server, opened }) = connection else {
            return self.client(index, |client| client.harness.refuse());
        };
        assert!(Some(opened) >= self.stale_before.max(checkout.opened_after), "an outdated connection was used");
        if Some(opened) < self.restarted {
            server.die("57P02");
        }
        self.client(index, |client| {
            client.holds = Some(opened);
            client.harness.give((state, server));
        });
    }

    /// Lets something happen to a client, and does what its driver would.
    fn client(&mut self, index: usize, event: impl FnOnce(&mut Client)) {
        let client = &mut self.clients[index];
        client.harness.now = self.now;
        event(client);
        let (wanted, released) = (client.harness.waiting, client.harness.pool.borrow_mut().idle.pop());
        let parted = client.holds.take_if(|_| client.harness.server.is_none());
        if parted.is_some() {
            (client.harness.up, client.harness.down) = (usize::MAX, usize::MAX);
        }
        if client.queued.take_if(|queued| wanted.is_none_or(|checkout| checkout.since != queued.since)).is_some() {
            assert!(self.scheduler.withdraw(POOL, |waiter| *waiter == index));
        }
        match (parted, released) {
            (Some(opened), Some((state, server))) => {
                self.pool(|scheduler, now, commands| {
                    scheduler.release(POOL, Connection { state, server, opened }, now, commands)
                });
            }
            (Some(_), None) => {
                self.closing += 1;
                self.scheduler.closing(POOL);
            }
            (None, _) => {}
        }
        if let Some(checkout) = wanted.filter(|_| self.clients[index].queued.is_none()) {
            self.clients[index].queued = Some(checkout);
            self.pool(|scheduler, now, commands| {
                let idle = scheduler.acquire(POOL, checkout, || index, now, commands);
                commands.extend(idle.map(|connection| Command::Grant(index, connection)));
            });
        }
    }

    fn check(&self) {
        let counts = self.scheduler.counts();
        let count = |is: fn(&Client) -> bool| self.clients.iter().filter(|client| is(client)).count();
        assert_eq!(counts.active, count(|client| client.harness.server.is_some()));
        assert_eq!(counts.waiters, count(|client| client.harness.session.is_waiting()));
        assert_eq!(counts.idle + counts.active + self.dialling + self.closing, self.alive, "a slot has leaked");
        let mut committed = self.shared.committed();
        committed.sort_unstable();
        assert!(committed.is_sorted_by(|one, next| one < next), "a write was applied twice: {committed:?}");
    }

    /// Nothing more goes wrong, though a silent link stays so, until `is_done`.
    fn calm_until(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) {
        let (end, mut rounds) = (self.now + Duration::from_secs(3600), 0..100_000);
        while !is_done(self) {
            rounds.next().unwrap_or_else(|| panic!("bytes keep moving, and yet it waits for {what}"));
            assert!(self.now < end, "waited an hour for {what}");
            let mut has_moved = self.end_dial() | self.end_close();
            for index in 0..self.clients.len() {
                has_moved |=
                    (0..events::MOVES).fold(false, |moved, which| self.advance(index, which, usize::MAX) | moved);
            }
            if !has_moved {
                self.pass(Duration::from_secs(5));
            }
            self.check();
        }
    }
}

#[test]
fn no_lie_no_leak_and_no_endless_wait() {
    crate::seeds::each(300, |seed| {
        let mut world = World::new(seed);
        let calm = world.rng.choice([30, 100, 400]).unwrap();
        for _ in 0..1500 {
            world.random_event(calm);
            world.check();
        }

        world.is_server_up = true;
        world.set_paused(false);
        world.clients.iter_mut().for_each(|client| client.harness.is_reading = true);
        world.calm_until("every answer", |world| world.clients.iter().all(Client::is_answered));
        (0..world.clients.len()).for_each(|index| world.leave(index));
        world.calm_until("every slot", |world| world.alive == 0);
        assert!(world.scheduler.remove(POOL));
        for client in world.clients.iter().chain(&world.departed) {
            claims::check(&client.harness, &client.requests);
        }
    });
}
