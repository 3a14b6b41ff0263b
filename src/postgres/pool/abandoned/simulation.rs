//! The scheduler and the abandoned backends against a model of a server's processes, which outlive their sockets.
//! The server hangs, restarts and is replaced while it runs on, commits stall, sockets vanish, and logins hang.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::{AbandonedBackends, BackendId, Cancel};
use crate::postgres::cluster::{Activity, BackendSignal, Process};
use crate::postgres::pool::scheduler::{Command, Commands, Limits, PoolId, Pooled, Scheduler};
use crate::postgres::session::{CheckoutRequest, CloseReason, InFlight};
use crate::resilience::Breaker;

const POOLS: PoolId = 3;

struct Connection {
    pid: i32,
    opened: Instant,
}

impl Pooled for Connection {
    fn opened(&self) -> Instant {
        self.opened
    }

    fn expires(&self) -> Option<Instant> {
        None
    }

    fn idle_timeout(&self) -> Option<Duration> {
        None
    }

    fn fit(&self, _: &CheckoutRequest) -> u8 {
        0
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Doing {
    LoggingIn,
    WaitingForClient,
    Running { has_written: bool, commits: bool },
    WaitingForStandby,
}

#[derive(Clone, Copy, PartialEq)]
enum Socket {
    Open,
    /// The backend finds it closed at its next read.
    Closed,
    /// The backend never hears of it again.
    BlackHoled,
}

struct Backend {
    pid: i32,
    pool: PoolId,
    doing: Doing,
    socket: Socket,
    /// Set while riprap waits for the end of its socket.
    watched: Option<BackendId>,
}

struct Share {
    pool: PoolId,
    pid: i32,
}

struct World {
    rng: Rng,
    now: Instant,
    scheduler: Scheduler<Connection, PoolId>,
    abandoned: AbandonedBackends<Share>,
    cap: usize,
    max_total: usize,
    /// On the server in use. Those of earlier servers have process ids below `first_pid`.
    backends: Vec<Backend>,
    first_pid: i32,
    next_pid: i32,
    held: Vec<(PoolId, Connection, InFlight)>,
    closing: Vec<(PoolId, i32)>,
    grants: [usize; POOLS as usize],
    is_hanging: bool,
    is_synchronous: bool,
    is_standby_absent: bool,
    locked: Option<PoolId>,
}

impl World {
    fn new(seed: u64) -> Self {
        let (mut rng, now) = (Rng::with_seed(seed), Instant::now());
        let (cap, max_total, is_synchronous) = (rng.usize(1..5), rng.usize(1..9), rng.u8(..4) > 0);
        let mut scheduler = Scheduler::new(max_total, Breaker::Up { since: now }.into());
        let limits = Limits { connections: cap, connect_timeout: Some(Duration::from_secs(15)), outage_timeout: None };
        (0..POOLS).for_each(|pool| scheduler.set_limits(pool, limits, &mut Commands::new()));
        let (abandoned, backends, held, closing, grants, is_hanging, is_standby_absent, locked) = Default::default();
        Self {
            rng,
            now,
            scheduler,
            abandoned,
            cap,
            max_total,
            backends,
            first_pid: 0,
            next_pid: 0,
            held,
            closing,
            grants,
            is_hanging,
            is_synchronous,
            is_standby_absent,
            locked,
        }
    }

    fn apply(
        &mut self,
        event: impl FnOnce(&mut Scheduler<Connection, PoolId>, Instant, &mut Commands<Connection, PoolId>),
    ) {
        self.now += Duration::from_micros(1);
        let mut commands = Commands::new();
        event(&mut self.scheduler, self.now, &mut commands);
        for command in commands {
            match command {
                Command::Dial(pool) => self.dial(pool),
                Command::Grant(pool, connection) => self.run_statement(pool, connection),
                Command::Refuse(..) => {}
                Command::Close(Connection { pid, .. }) => self.closing.push((pid as PoolId % POOLS, pid)),
            }
        }
    }

    fn dial(&mut self, pool: PoolId) {
        let pid = self.next_pid + pool as i32;
        self.next_pid += POOLS as i32;
        self.backends.push(Backend { pid, pool, doing: Doing::LoggingIn, socket: Socket::Open, watched: None });
        assert!(self.backends.iter().filter(|it| it.pool == pool).count() <= self.cap, "past max_connections");
        let is_hung = |it: &&Backend| it.doing == Doing::LoggingIn && self.locked == Some(it.pool);
        let beyond_half = self.backends.iter().filter(is_hung).count().saturating_sub(self.max_total / 2);
        assert!(self.backends.len() - beyond_half <= self.max_total, "past max_total_connections");
    }

    fn run_statement(&mut self, pool: PoolId, connection: Connection) {
        let in_flight = self.rng.choice([InFlight::Uncommitted, InFlight::Read, InFlight::Commit]).unwrap();
        let has_written = in_flight == InFlight::Commit || self.rng.bool();
        if let Some(backend) = self.backends.iter_mut().find(|it| it.pid == connection.pid) {
            backend.doing = Doing::Running { has_written, commits: in_flight != InFlight::Uncommitted };
        }
        self.grants[pool as usize] += 1;
        self.held.push((pool, connection, in_flight));
    }

    fn acquire(&mut self, pool: PoolId) {
        self.apply(|scheduler, since, commands| {
            let checkout = CheckoutRequest { since, opened_after: None, client: 1, settings: 0 };
            let idle = scheduler.acquire(pool, checkout, || pool, since, commands);
            commands.extend(idle.map(|connection| Command::Grant(pool, connection)));
        });
    }

    /// Lets one backend take its next step.
    fn advance(&mut self, pid: i32) {
        let Some(backend) = self.backends.iter_mut().find(|it| it.pid == pid && !self.is_hanging) else { return };
        backend.doing = match backend.doing {
            Doing::LoggingIn if self.locked == Some(backend.pool) => return,
            Doing::LoggingIn => {
                let pool = backend.pool;
                backend.doing = Doing::WaitingForClient;
                return self
                    .apply(|it, opened, commands| it.dialled(pool, Ok(Connection { pid, opened }), opened, commands));
            }
            Doing::Running { has_written: true, commits: true } if self.is_synchronous => Doing::WaitingForStandby,
            Doing::WaitingForStandby if self.is_standby_absent => return,
            Doing::WaitingForClient if backend.socket == Socket::Closed => return self.exit(pid),
            _ => Doing::WaitingForClient,
        };
        let is_answered = backend.doing == Doing::WaitingForClient;
        if let Some(index) = self.held.iter().position(|(_, held, _)| held.pid == pid && is_answered) {
            let (pool, connection, _) = self.held.swap_remove(index);
            self.apply(|scheduler, now, commands| scheduler.release(pool, connection, now, commands));
        }
    }

    fn exit(&mut self, pid: i32) {
        for backend in self.backends.extract_if(.., |it| it.pid == pid) {
            backend.watched.into_iter().for_each(|id| self.abandoned.socket_closed(id, self.now));
        }
    }

    fn give_up(&mut self, index: usize) {
        let (pool, Connection { pid, .. }, in_flight) = self.held.swap_remove(index);
        let reasons = [CloseReason::Abandoned, CloseReason::Silent, CloseReason::Stalled, CloseReason::Lost(None)];
        let reason = self.rng.choice(reasons).unwrap();
        let cancel = Cancel::of(&reason, in_flight, false);
        self.scheduler.closing(pool);
        self.abandon(pool, pid, cancel);
        if cancel == Cancel::Always {
            self.cancel(pid);
        }
    }

    fn abandon(&mut self, pool: PoolId, pid: i32, cancel: Cancel) {
        self.scheduler.abandoned(pool);
        let mut id = 0;
        self.abandoned.add((pool, Some(Process { pid, alive_at: 0 })), cancel, false, self.now, |new| {
            id = new;
            Share { pool, pid }
        });
        let socket = self.rng.choice([Socket::Closed, Socket::BlackHoled]).unwrap();
        let is_closed_by_middlebox = self.rng.bool();
        if is_closed_by_middlebox {
            self.abandoned.socket_closed(id, self.now);
        }
        if let Some(backend) = self.backends.iter_mut().find(|it| it.pid == pid) {
            (backend.socket, backend.watched) = (socket, Some(id).filter(|_| socket == Socket::Closed));
        }
    }

    /// A cancel request may be slow, so the backend must not be on its way to a wait for a standby either.
    fn cancel(&mut self, pid: i32) {
        let Some(backend) = self.backends.iter_mut().find(|it| it.pid == pid) else { return };
        let may_wait = matches!(backend.doing, Doing::WaitingForStandby | Doing::Running { commits: true, .. });
        assert!(!(may_wait && self.is_synchronous), "a cancel is sent to {:?}", backend.doing);
        backend.doing = Doing::WaitingForClient;
    }

    fn inspect(&mut self, pool: PoolId) {
        let inquiry = self.abandoned.inquiry(pool, |_| true, self.now, self.now);
        let mut running = Vec::new();
        for (Process { pid, .. }, signal) in inquiry.backends.iter().copied() {
            let Some(backend) = self.backends.iter_mut().find(|it| it.pid == pid) else { continue };
            match (signal, backend.doing) {
                (Some(BackendSignal::TerminateIfItWaitsForClient), Doing::WaitingForClient) => self.exit(pid),
                (Some(BackendSignal::CancelIfItHasNotWritten), Doing::Running { has_written: false, .. }) => {
                    backend.doing = Doing::WaitingForClient;
                    running.push((pid, false));
                }
                (_, doing) => running.push((pid, doing == Doing::WaitingForClient)),
            }
        }
        let activity = Activity { is_asynchronous: !self.is_synchronous, running: Some(running) };
        let cancels: Vec<_> = self.abandoned.answered(&inquiry, &activity, self.now).iter().map(|it| it.pid).collect();
        cancels.into_iter().for_each(|pid| self.cancel(pid));
    }

    fn tick(&mut self, time: Duration) {
        self.now += time;
        for pool in self.abandoned.begin_inspections(false, self.now) {
            if !self.is_hanging && self.locked != Some(pool) {
                self.inspect(pool);
            }
            self.abandoned.end_inspection(pool, self.now, self.now);
        }
        for Share { pool, .. } in self.abandoned.take_ended(|share| share.pid < self.first_pid) {
            self.apply(|scheduler, now, commands| scheduler.abandoned_ended(pool, now, commands));
        }
        while let Some((pool, pid)) = self.closing.pop() {
            if self.is_hanging {
                self.abandon(pool, pid, Cancel::Never);
            } else {
                self.exit(pid);
                self.apply(|scheduler, now, commands| scheduler.closed(pool, now, commands));
            }
        }
        self.apply(|scheduler, now, commands| scheduler.tick(|_| true, now, commands));
    }

    /// A restart, or a promotion after which the old primary and its backends run on. Dials start again on the new one.
    fn replace_server(&mut self) {
        (self.first_pid, self.is_hanging) = (self.next_pid, false);
        self.backends.retain(|it| it.doing == Doing::LoggingIn);
        for backend in &mut self.backends {
            backend.pid = self.next_pid + backend.pool as i32;
            self.next_pid += POOLS as i32;
        }
        self.scheduler
            .set_availability(Breaker::Up { since: self.now }.into(), Some(self.now + Duration::from_nanos(1)));
        while !self.held.is_empty() {
            self.give_up(0);
        }
    }

    /// The logins that have hung end first, so that the cap is only checked while they are known to hang.
    fn lock(&mut self, locked: Option<PoolId>) {
        if let Some(pool) = self.locked {
            let hung = self.backends.extract_if(.., |it| it.pool == pool && it.doing == Doing::LoggingIn).count();
            self.scheduler.set_hung(pool, false);
            self.locked = None;
            (0..hung).for_each(|_| self.apply(|it, now, commands| it.dialled(pool, Err(None), now, commands)));
        }
        self.locked = locked;
        locked.into_iter().for_each(|pool| self.scheduler.set_hung(pool, true));
    }

    fn random_event(&mut self) {
        let pool = self.rng.u64(..POOLS);
        match self.rng.u8(..100) {
            0 => self.replace_server(),
            1 | 2 => self.is_hanging = self.rng.u8(..3) == 0,
            3 | 4 => self.is_standby_absent = self.rng.bool(),
            5 => self.lock(Some(pool).filter(|_| self.locked.is_none())),
            6..=20 if !self.held.is_empty() => {
                let index = self.rng.usize(..self.held.len());
                self.give_up(index);
            }
            21..=40 => self.acquire(pool),
            41..=55 => {
                let time = self.rng.choice([10, 300, 2000, 70_000]).unwrap();
                self.tick(Duration::from_millis(time));
            }
            _ => {
                let pid = self.rng.choice(&self.backends).map(|backend| backend.pid);
                pid.into_iter().for_each(|pid| self.advance(pid));
            }
        }
    }

    fn run_calmly(&mut self, seconds: u64) {
        for _ in 0..seconds * 10 {
            self.backends.iter().map(|it| it.pid).collect::<Vec<_>>().into_iter().for_each(|pid| self.advance(pid));
            self.tick(Duration::from_millis(100));
        }
    }
}

#[test]
fn backends_stay_within_the_caps_no_commit_is_cancelled_and_every_pool_recovers() {
    crate::seeds::each(300, |seed| {
        let mut world = World::new(seed);
        (0..600).for_each(|_| world.random_event());

        (world.is_hanging, world.is_standby_absent) = (false, false);
        world.lock(None);
        world.run_calmly(20);
        assert_eq!(world.scheduler.counts().abandoned, 0);

        // However many clients wait for a database whose logins hang, the others are served.
        world.lock(Some(0));
        (0..20).for_each(|_| world.acquire(0));
        let before = world.grants;
        (1..POOLS).for_each(|pool| world.acquire(pool));
        world.run_calmly(5);
        assert_eq!([world.grants[1], world.grants[2]], [before[1] + 1, before[2] + 1]);
    });
}
