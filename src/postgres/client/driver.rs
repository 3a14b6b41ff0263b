//! The task that owns a client's socket and, while it has one, its server's. It moves bytes and executes the session's
//! actions, and decides nothing.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use tokio_util::task::task_tracker::TaskTrackerToken;

use super::background::{Background, Finished};
use super::registry::{ClientPermit, Request};
use super::shared::{Shared, ShutdownPhase};
use super::{own_logins, signaller};
use crate::health::clients::{Act, ClientInfo, Details, PostgresDetails, seconds};
use crate::net::{ClientAddress, Stream, Timer};
use crate::postgres::memory::{Reservation, Use};
use crate::postgres::pool::{
    Destination, GrantMailbox, Lease, Membership, Pool, ServerSocket, overflow, serve_listeners,
};
use crate::postgres::session::{Action, Activity, Event, RunState, Session};
use crate::postgres::signal::{Fault, Reason};
use crate::postgres::usage::Usage;
use crate::postgres::wire::text;

/// A client that keeps its driver busy can add this many reads to its memory before they are counted.
const TURNS_PER_MEMORY_CHECK: u32 = 8;

pub(super) struct Driver {
    session: Session,
    client: Stream,
    /// Declared before `server`, so that it is dropped first.
    idle_guard: Option<TaskTrackerToken>,
    server: Option<Box<ServerSocket>>,
    /// For the few deadlines of a client that has no server connection.
    timer: Timer,
    would_block: WouldBlock,
    grants: GrantMailbox,
    /// An answer from the pool is on its way, so the driver must not ask again yet.
    awaits_grant: bool,
    background: Background,
    is_pinned: bool,
    /// The version of the control state that this driver last read.
    control_version: u32,
    /// A reload has replaced `pool`.
    is_outdated: bool,
    address: ClientAddress,
    permit: ClientPermit,
    membership: Membership,
    pool: Arc<Pool>,
    shared: Arc<Shared>,
}

/// The sockets that had nothing to read during this poll, and will wake the task when they do.
#[derive(Default)]
struct WouldBlock {
    client: bool,
    server: bool,
}

impl Driver {
    pub fn new(
        session: Session,
        client: Stream,
        address: ClientAddress,
        permit: ClientPermit,
        pool: Arc<Pool>,
        grants: GrantMailbox,
        shared: Arc<Shared>,
    ) -> Box<Self> {
        Box::new(Self {
            session,
            client,
            idle_guard: None,
            server: None,
            timer: Timer::default(),
            would_block: WouldBlock::default(),
            grants,
            awaits_grant: false,
            background: Background::default(),
            is_pinned: false,
            control_version: 0,
            is_outdated: false,
            address,
            permit,
            membership: pool.join(),
            pool,
            shared,
        })
    }

    /// Takes the bytes that the client sent behind its login, without waiting for the answer.
    pub fn take_early_bytes(&mut self, early: &[u8]) {
        let now = Instant::now();
        self.check_control(now);
        self.session.client_sent(early, now);
        self.run_actions(now);
    }

    /// Ready when the session is over.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let now = Instant::now();
        if self.shared.memory.is_overdrawn() && !self.check_memory(now) {
            return yield_now(cx);
        }
        self.would_block = WouldBlock::default();
        // This comes before anything that could end the client's wait.
        if self.session.probe_client(|| self.pool.is_full(), now) {
            self.check_hang_up(cx, now);
        }
        self.check_control(now);
        if self.session.resume(now) {
            self.run_actions(now);
        }
        let mut turns = 0_u32;
        loop {
            turns = turns.wrapping_add(1);
            // Read the client before the mailboxes, so that a cancel finds the statement that was sent before it.
            let mut moved = self.read_client(cx, now);
            moved |= self.read_mailboxes(cx, now);
            moved |= self.read_server(cx, now);
            moved |= self.write(cx, now);
            if self.session.is_over() && !self.awaits_grant {
                return Poll::Ready(());
            }
            if !moved || turns.is_multiple_of(TURNS_PER_MEMORY_CHECK) {
                moved |= self.check_memory(now);
            }
            if moved || self.apply_control(now) {
                continue;
            }
            let timer = self.server.as_mut().map_or(&mut self.timer, |socket| &mut socket.timer);
            if !timer.poll(cx, self.session.deadline()) {
                return Poll::Pending;
            }
            self.session.tick(Instant::now());
            self.run_actions(now);
            return yield_now(cx);
        }
    }

    /// Ends the session. The future sends the client its last bytes, if there is room to keep them, and hangs up.
    pub fn finish(mut self: Box<Self>) -> impl Future<Output = ()> {
        let mut unsent = std::mem::take(self.session.to_client());
        unsent.trim();
        let (mut memory, client) = (Reservation::new(&self.shared.memory, Use::Closing), self.client);
        async move {
            if memory.grow(unsent.len() + client.unsent_size()) {
                client.close(unsent).await;
            }
        }
    }

    /// Says whether there is more to do.
    #[inline]
    fn check_memory(&mut self, now: Instant) -> bool {
        let has_changed = self.session.check_memory(self.client.unsent_size(), now);
        self.run_actions(now);
        has_changed
    }

    #[cold]
    fn check_hang_up(&mut self, cx: &mut Context<'_>, now: Instant) {
        self.write_client(cx, now);
        if self.client.socket().has_hung_up() {
            self.session.client_left(now);
            self.run_actions(now);
        }
    }

    fn read_client(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        if self.would_block.client || !self.session.wants_client_bytes() {
            return false;
        }
        match self.client.poll_receive(cx, |bytes| self.session.client_sent(bytes, now)) {
            Poll::Pending => self.would_block.client = true,
            Poll::Ready(Ok(())) => {}
            Poll::Ready(Err(_)) => self.session.client_left(now),
        }
        self.run_actions(now);
        !self.would_block.client
    }

    fn read_server(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let Some(socket) =
            self.server.as_mut().filter(|_| !self.would_block.server && self.session.wants_server_bytes())
        else {
            return false;
        };
        match socket.stream.poll_receive(cx, |bytes| self.session.server_sent(bytes, now)) {
            Poll::Pending => self.would_block.server = true,
            Poll::Ready(Ok(())) => {}
            Poll::Ready(Err(_)) => self.session.server_left(now),
        }
        self.run_actions(now);
        if let Some(usage) = self.session.take_usage() {
            self.pool.stats.log.add(usage);
        }
        !self.would_block.server
    }

    fn read_mailboxes(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let mut moved = false;
        // A hang-up may be among the bytes that are yet to be read.
        let is_client_read = || self.would_block.client || !self.session.wants_client_bytes();
        if let Some(grant) = (self.awaits_grant && is_client_read()).then(|| self.grants.take()).flatten() {
            self.awaits_grant = false;
            self.granted(grant, now);
            self.run_actions(now);
            moved = true;
        }
        if !self.background.is_idle() {
            moved |= self.poll_background(cx, now);
        }
        if let Some(requests) = self.permit.requests.take() {
            requests.into_iter().for_each(|request| self.serve(request, now));
            moved = true;
        }
        moved
    }

    #[cold]
    fn poll_background(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        if !self.session.is_looking_up() {
            self.background.drop_look_up();
        }
        match self.background.poll(cx) {
            None => return false,
            Some(Finished::Cancel { was_delivered }) => self.session.cancel_ended(was_delivered, now),
            Some(Finished::LookUp(finding)) => self.session.looked_up(finding, now),
            Some(Finished::Locate(targets)) => self.session.located(targets, now),
        }
        self.run_actions(now);
        true
    }

    #[cold]
    fn serve(&mut self, request: Request, now: Instant) {
        match request {
            Request::Cancel(done) => {
                self.session.cancel(now);
                self.run_actions(now);
                self.background.hold_until_cancelled(done);
            }
            Request::Terminate(_done) => self.session.terminate(now),
            Request::Locate(interrupt, answer) => {
                _ = answer.send(signaller::location(&self.pool, self.session.locate(interrupt, now)));
            }
            // A client that has left is not listed, although its connection may still be being cleaned up.
            Request::Operator(_) if self.session.is_closed() => {}
            Request::Operator(request) => match request.answer(self.describe(now)) {
                Some(Act::Kill) => self.session.kill(now),
                Some(Act::Cancel) => self.session.cancel(now),
                None => {}
            },
        }
        self.run_actions(now);
    }

    fn describe(&self, now: Instant) -> ClientInfo {
        let Activity { state, since, application_name, server_pid, pinned, statement, memory } =
            self.session.activity();
        let (permit, key) = (&self.permit, &self.pool.key);
        let (database, pid) = (text(&key.database).into(), permit.key.pid);
        let details = Details::Postgres(PostgresDetails {
            database,
            application_name,
            pid,
            server_pid,
            pinned,
            statement,
            replication: None,
        });
        ClientInfo {
            state,
            state_seconds: Some(seconds(since, now)),
            held_seconds: self.server.as_ref().map(|socket| seconds(socket.granted_at, now)),
            memory_bytes: memory + self.client.unsent_size(),
            ..ClientInfo::new(permit.id, self.address, self.client.is_tls(), &key.user, permit.since, details)
        }
    }

    fn write(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let mut moved = false;
        if let Some((socket, pending)) = self.server.as_mut().zip(self.session.to_server()) {
            let before = pending.len();
            if let Poll::Ready(Err(_)) = socket.stream.poll_send(cx, pending) {
                // The next read finds the loss too, after any error that the server sent.
                pending.clear();
            }
            if pending.len() < before {
                self.session.server_read(now);
                moved = true;
            }
        }
        moved | self.write_client(cx, now)
    }

    #[inline(always)]
    fn write_client(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let mut moved = false;
        if self.background.is_signalling() {
            return moved;
        }
        let pending = self.session.to_client();
        let before = pending.len();
        let has_failed = matches!(self.client.poll_send(cx, pending), Poll::Ready(Err(_)));
        if has_failed {
            pending.clear();
        }
        if pending.len() < before {
            self.session.client_read(now);
            self.run_actions(now);
            moved = true;
        }
        if has_failed {
            self.session.client_left(now);
            self.run_actions(now);
        }
        moved
    }

    fn granted(&mut self, grant: Result<Lease, Box<Fault>>, now: Instant) {
        let wait = self.session.checkout_request().map(|checkout| now.saturating_duration_since(checkout.since));
        match (grant, wait) {
            (Ok(Lease { mut socket, connection }), Some(wait)) => {
                socket.timer.release();
                socket.granted_at = now;
                self.pool.stats.log.granted(wait);
                (self.server, self.would_block.server) = (Some(socket), false);
                self.session.granted(connection, now);
            }
            (Err(fault), Some(wait)) => {
                self.pool.stats.log.refused(wait);
                self.session.refused(*fault, now);
            }
            (Ok(lease), None) => self.pool.release(lease, now),
            (Err(_), None) => {}
        }
    }

    /// Reports the session's events, and carries out its actions.
    #[inline]
    fn run_actions(&mut self, now: Instant) {
        while self.session.has_output() {
            self.run_next_action(now);
        }
    }

    #[inline(never)]
    fn run_next_action(&mut self, now: Instant) {
        if let Some(event) = self.session.next_event() {
            return self.report(event, now);
        }
        let Some(action) = self.session.next_action() else { return };
        match action {
            // An earlier wait was withdrawn too late, and its answer will serve this one.
            Action::Acquire if self.awaits_grant => {}
            Action::Acquire => self.acquire(now),
            Action::Withdraw => self.awaits_grant &= !self.pool.withdraw(&self.grants),
            Action::Release(mut connection) => {
                if let Some(socket) = self.take_server(connection.take_usage(), now) {
                    self.pool.release(Lease { socket, connection }, now);
                }
            }
            Action::Close(reason, in_flight) => {
                if let Some(socket) = self.take_server(Usage::default(), now) {
                    socket.close_with(reason, in_flight);
                }
            }
            Action::Cancel => self.server.iter().for_each(|socket| self.background.cancel(socket.cancel())),
            Action::LookUp(inquiry) => self.background.look_up(self.pool.look_up(*inquiry)),
        }
    }

    #[cold]
    fn report(&mut self, event: Event, now: Instant) {
        let Self { shared, pool, address, .. } = &*self;
        match event {
            Event::Recovered(outcome) => pool.recovered(outcome),
            Event::CloseIdle(database) => shared.clusters.close_connections(&database),
            Event::Signalled { reason, began, is_expected: true } => shared.signalled(*address, reason, began),
            Event::Signalled { reason, began, is_expected: false } => {
                if matches!(reason, Reason::PoolTimeout | Reason::PinLimit) {
                    pool.stats.log.timed_out();
                }
                shared.signalled(*address, reason, began);
                shared.note_problem(Some(pool), reason, began);
            }
            Event::Failed(code) => shared.failed(*address, code, now),
            Event::Listening => serve_listeners(pool),
            Event::Locate(targets) => {
                self.background.locate(signaller::locate_all(shared.clone(), pool.clone(), targets))
            }
            Event::Interrupt { address, is_on_peer } => {
                self.background.signal(signaller::interrupt(shared.clone(), address, is_on_peer));
            }
            Event::Warning(message) => pool.warn(&message),
            Event::OutOfMemory(bytes) => shared.ended_for_memory(pool, *address, bytes),
            Event::Pinned(pins) if pins.is_empty() => self.unpin(),
            Event::Pinned(pins) => {
                pool.pin(self.permit.key.pid, *address, pins, now);
                self.is_pinned = true;
            }
        }
    }

    #[inline]
    fn acquire(&mut self, now: Instant) {
        let Some(checkout) = self.session.checkout_request() else { return };
        if self.is_outdated && !self.join_new_pool(now) {
            return;
        }
        match self.pool.acquire(checkout, &self.grants, now) {
            Some(lease) => self.granted(Ok(lease), now),
            None => self.awaits_grant = true,
        }
        if self.awaits_grant && self.session.waits_to_signal() {
            tokio::spawn(overflow(self.pool.clone(), self.grants.clone(), checkout.since));
        }
    }

    /// Notices a pause, reload or shutdown. Until there is one, this costs one atomic read.
    #[inline]
    fn check_control(&mut self, now: Instant) {
        let version = self.shared.control_version();
        if version != self.control_version {
            self.control_version = version;
            self.read_control(now);
        }
    }

    #[cold]
    fn read_control(&mut self, now: Instant) {
        // Drop this first, so that a pause that this client has not seen cannot count it as idle.
        self.idle_guard = None;
        let control = self.shared.control();
        self.is_outdated = !Arc::ptr_eq(&control.prepared.settings, &self.pool.settings);
        let is_redirected = self.is_outdated && self.server.is_some() && {
            let key = &self.pool.key;
            Destination::new(key, control.prepared.settings.route(&key.user, &key.database)) != self.pool.destination
        };
        match control.phase {
            ShutdownPhase::Serving if is_redirected => self.session.set_run_state(RunState::Redirected, now),
            ShutdownPhase::Serving if control.paused.covers(&self.pool.key.database) => {
                self.session.set_run_state(RunState::Paused, now);
            }
            ShutdownPhase::Serving => self.session.set_run_state(RunState::Running, now),
            ShutdownPhase::Draining => self.session.set_run_state(RunState::Draining, now),
            ShutdownPhase::Closed => self.session.shut_down(now),
        }
        self.run_actions(now);
    }

    /// Applies a reload, pause or shutdown once no bytes are moving. Says whether there is more to do.
    #[inline]
    fn apply_control(&mut self, now: Instant) -> bool {
        (self.is_outdated && self.leave_old_pool(now))
            || (self.session.run_state() != RunState::Running && self.apply_run_state(now))
    }

    #[cold]
    fn leave_old_pool(&mut self, now: Instant) -> bool {
        if self.server.is_some() || (self.awaits_grant && !self.pool.withdraw(&self.grants)) {
            return false;
        }
        self.awaits_grant = false;
        if !self.join_new_pool(now) {
            self.run_actions(now);
            return true;
        }
        self.session.inquiry().into_iter().for_each(|inquiry| self.background.look_up(self.pool.look_up(inquiry)));
        self.acquire(now);
        self.run_actions(now);
        true
    }

    /// The client must have no server connection and no place in a queue. False if it must log in again instead.
    #[cold]
    fn join_new_pool(&mut self, now: Instant) -> bool {
        let pool = self.shared.clusters.pool(&self.pool.key);
        if !pool.takes_clients_of(&self.pool) {
            self.is_outdated = false;
            self.session.end_for_new_route(now);
            return false;
        } else if !pool.has_login() {
            // The pool that the reload gave a password may have been removed as unused.
            own_logins::renew_pool(&self.shared.control().prepared, &pool);
        }
        if pool.destination != self.pool.destination {
            self.session.note_redirect();
        }
        let _ = self.client.socket().retune(pool.route.keepalive.get());
        self.session.set_config(pool.session_config.clone());
        (self.membership, self.pool, self.is_outdated) = (pool.join(), pool, false);
        true
    }

    #[cold]
    fn apply_run_state(&mut self, now: Instant) -> bool {
        match self.session.run_state() {
            // It has let go of the connection, and joined the new pool.
            RunState::Redirected if !self.is_outdated => self.read_control(now),
            RunState::Redirected if self.session.holds_idle_connection() && !self.session.is_closed() => {
                self.session.end_for_new_route(now);
                self.run_actions(now);
            }
            _ => return self.close_if_drained(now),
        }
        true
    }

    /// Also tells a pause not to wait for a connection that the client keeps idle.
    fn close_if_drained(&mut self, now: Instant) -> bool {
        let has_ended = self.session.close_if_drained(now);
        self.run_actions(now);
        let idle_guard = self.idle_guard.take();
        self.idle_guard =
            self.session.holds_idle_connection().then(|| idle_guard.unwrap_or_else(|| self.pool.idle_guard()));
        has_ended
    }

    fn take_server(&mut self, usage: Usage, now: Instant) -> Option<Box<ServerSocket>> {
        self.idle_guard = None;
        self.background.drop_cancel();
        self.unpin();
        let socket = self.server.take()?;
        self.pool.stats.log.released(now.saturating_duration_since(socket.granted_at), usage);
        Some(socket)
    }

    fn unpin(&mut self) {
        if std::mem::take(&mut self.is_pinned) {
            self.pool.unpin(self.permit.key.pid);
        }
    }
}

/// Lets the other tasks run first.
fn yield_now(cx: &mut Context<'_>) -> Poll<()> {
    cx.waker().wake_by_ref();
    Poll::Pending
}
