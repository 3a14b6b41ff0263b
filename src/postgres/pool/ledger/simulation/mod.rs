//! Many real sessions on the real ledger, against model servers, with anything happening at any moment.
//!
//! The model server checks that it runs only its holder's statements, under that client's settings, and that it
//! is clean when it changes hands. [`claims`] holds what each client was told against what really committed.

mod events;

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::{Ledger, Limits, Order, Orders, PoolId, Pooled};
use crate::config::Mode;
use crate::postgres::cluster::Outlook;
use crate::postgres::session::tests::{Author, Rig, Script, Server, claims};
use crate::postgres::session::{Backend, Gate, Want};
use crate::postgres::wire::frames;
use crate::resilience::Breaker;

const POOL: PoolId = 0;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(5);

struct Connection {
    backend: Box<Backend>,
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

    fn fit(&self, want: &Want) -> u8 {
        self.backend.fit(want)
    }
}

struct Client {
    rig: Rig,
    author: Author,
    requests: Vec<Script>,
    unsent: Vec<u8>,
    /// What the ledger knows it to wait for.
    queued: Option<Want>,
    /// When the connection that it holds was opened.
    holds: Option<Instant>,
}

impl Client {
    fn is_answered(&self) -> bool {
        let readies = frames(&self.rig.heard).filter(|frame| frame.tag == b'Z').count();
        self.rig.session.is_over() || (self.unsent.is_empty() && readies >= self.requests.len())
    }
}

struct World {
    rng: Rng,
    now: Instant,
    ledger: Ledger<Connection, usize>,
    /// Never sends anything. All clients share its model database.
    founder: Rig,
    clients: Vec<Client>,
    /// Those that have gone, whose writes may still commit.
    departed: Vec<Client>,
    outlook: Outlook,
    is_server_up: bool,
    /// Connections from before this lead to a server that has restarted or been replaced.
    restarted: Option<Instant>,
    doubted_before: Option<Instant>,
    cap: usize,
    /// Counted apart from the ledger: from the order to dial until the end of the close.
    alive: usize,
    dialling: usize,
    closing: usize,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let founder = Rig::in_mode(if seed.is_multiple_of(8) { Mode::Session } else { Mode::Auto });
        let outlook = Outlook::from(Breaker::Up { since: founder.now });
        let (cap, clients) = (rng.usize(1..4), rng.usize(2..7));
        let mut world = Self {
            rng,
            now: founder.now,
            ledger: Ledger::new(usize::MAX, outlook.clone()),
            founder,
            clients: Vec::new(),
            departed: Vec::new(),
            outlook,
            is_server_up: true,
            restarted: None,
            doubted_before: None,
            cap,
            alive: 0,
            dialling: 0,
            closing: 0,
        };
        world.set_cap(cap);
        world.clients = (0..clients).map(|_| world.newcomer()).collect();
        world
    }

    fn newcomer(&mut self) -> Client {
        let mut rig = self.founder.neighbour();
        rig.session.set_gate(self.gate(), self.now);
        let author = Author { rng: self.rng.fork(), number: rig.id * 1000 };
        Client { rig, author, requests: Vec::new(), unsent: Vec::new(), queued: None, holds: None }
    }

    fn gate(&self) -> Gate {
        if self.outlook.is_paused() { Gate::Paused } else { Gate::Open }
    }

    fn set_cap(&mut self, connections: usize) {
        self.cap = connections;
        let limits =
            Limits { connections, connect_timeout: Some(CONNECT_TIMEOUT), outage_timeout: Some(OUTAGE_TIMEOUT) };
        self.pool(|ledger, _, orders| ledger.limit(POOL, limits, orders));
    }

    /// Tells the ledger of something, and carries out its orders.
    fn pool(&mut self, event: impl FnOnce(&mut Ledger<Connection, usize>, Instant, &mut Orders<Connection, usize>)) {
        // No two events are at the same instant, so that their order is never in doubt.
        self.now += Duration::from_micros(1);
        let mut orders = Orders::new();
        self.ledger.observe(self.outlook.clone(), self.doubted_before);
        event(&mut self.ledger, self.now, &mut orders);
        let mut answers = Vec::new();
        for order in orders {
            match order {
                Order::Dial(_) => {
                    (self.alive, self.dialling) = (self.alive + 1, self.dialling + 1);
                    assert!(self.alive <= self.cap, "past the cap");
                }
                Order::Close(_) => self.closing += 1,
                Order::Grant(client, connection) => answers.push((client, Some(connection))),
                Order::Refuse(client, _) => answers.push((client, None)),
            }
        }
        for (client, connection) in answers {
            self.answer(client, connection);
        }
    }

    fn answer(&mut self, index: usize, connection: Option<Connection>) {
        let want = self.clients[index].queued.take().expect("a client is answered twice");
        assert!(!self.outlook.is_paused(), "a wait ended during a pause");
        let Some(Connection { backend, mut server, opened }) = connection else {
            return self.client(index, |client| client.rig.refuse());
        };
        assert!(Some(opened) >= self.doubted_before.max(want.opened_after), "an outdated connection was used");
        if Some(opened) < self.restarted {
            server.die("57P02");
        }
        self.client(index, |client| {
            client.holds = Some(opened);
            client.rig.give((backend, server));
        });
    }

    /// Lets something happen to a client, and does what its driver would.
    fn client(&mut self, index: usize, event: impl FnOnce(&mut Client)) {
        let client = &mut self.clients[index];
        client.rig.now = self.now;
        event(client);
        let (wanted, released) = (client.rig.waiting, client.rig.pool.borrow_mut().idle.pop());
        let parted = client.holds.take_if(|_| client.rig.server.is_none());
        if parted.is_some() {
            (client.rig.up, client.rig.down) = (usize::MAX, usize::MAX);
        }
        if client.queued.take_if(|queued| wanted.is_none_or(|want| want.since != queued.since)).is_some() {
            assert!(self.ledger.withdraw(POOL, |waiter| *waiter == index));
        }
        match (parted, released) {
            (Some(opened), Some((backend, server))) => {
                self.pool(|ledger, now, orders| {
                    ledger.release(POOL, Connection { backend, server, opened }, now, orders)
                });
            }
            (Some(_), None) => {
                self.closing += 1;
                self.ledger.closing(POOL);
            }
            (None, _) => {}
        }
        if let Some(want) = wanted.filter(|_| self.clients[index].queued.is_none()) {
            self.clients[index].queued = Some(want);
            self.pool(|ledger, now, orders| {
                let idle = ledger.acquire(POOL, want, || index, now, orders);
                orders.extend(idle.map(|connection| Order::Grant(index, connection)));
            });
        }
    }

    fn check(&self) {
        let census = self.ledger.census();
        let count = |is: fn(&Client) -> bool| self.clients.iter().filter(|client| is(client)).count();
        assert_eq!(census.active, count(|client| client.rig.server.is_some()));
        assert_eq!(census.waiters, count(|client| client.rig.session.is_waiting()));
        assert_eq!(census.idle + census.active + self.dialling + self.closing, self.alive, "a slot has leaked");
        let mut committed = self.founder.committed();
        committed.sort_unstable();
        assert!(committed.is_sorted_by(|one, next| one < next), "a write was applied twice: {committed:?}");
    }

    /// Nothing more goes wrong, though a silent link stays so, until `is_done`.
    fn calm_until(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) {
        let end = self.now + Duration::from_secs(3600);
        while !is_done(self) {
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
            world.anything(calm);
            world.check();
        }

        world.is_server_up = true;
        world.set_paused(false);
        world.clients.iter_mut().for_each(|client| client.rig.is_reading = true);
        world.calm_until("every answer", |world| world.clients.iter().all(Client::is_answered));
        (0..world.clients.len()).for_each(|index| world.leave(index));
        world.calm_until("every slot", |world| world.alive == 0);
        assert!(world.ledger.remove(POOL));
        for client in world.clients.iter().chain(&world.departed) {
            claims::check(&client.rig, &client.requests);
        }
    });
}
