//! The task that owns a client's socket and, while it has one, its server's. It moves bytes and executes the session's
//! actions, and decides nothing.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use tokio_util::task::task_tracker::TaskTrackerToken;

use super::registry::{Cancel, ClientPermit};
use super::shared::{Shared, ShutdownPhase};
use crate::net::{self, Buffer, Stream, Timer};
use crate::postgres::pool::{GrantMailbox, Lease, Pool, ServerSocket, serve_listeners};
use crate::postgres::session::{Action, CheckoutRequest, Event, RunState, Session};
use crate::postgres::signal::Fault;

pub(super) struct Driver {
    session: Session,
    client: Stream,
    /// Declared before `server`, so that it is dropped first.
    idle_guard: Option<TaskTrackerToken>,
    server: Option<Box<ServerSocket>>,
    /// When the client began to wait for its server connection, or got it.
    since: Instant,
    timer: Timer,
    would_block: WouldBlock,
    grants: GrantMailbox,
    /// An answer from the pool is on its way, so the driver must not ask again yet.
    awaits_grant: bool,
    /// The cancel that is on its way to the server.
    cancelling: Option<Pin<Box<dyn Future<Output = bool> + Send>>>,
    /// The client's request for that cancel.
    cancel: Option<Cancel>,
    is_pinned: bool,
    /// The version of the control state that this driver last read.
    control_version: u32,
    /// A reload has replaced `pool`.
    is_outdated: bool,
    address: IpAddr,
    permit: ClientPermit,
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
        address: IpAddr,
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
            since: Instant::now(),
            timer: Timer::default(),
            would_block: WouldBlock::default(),
            grants,
            awaits_grant: false,
            cancelling: None,
            cancel: None,
            is_pinned: false,
            control_version: 0,
            is_outdated: false,
            address,
            permit,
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
        self.would_block = WouldBlock::default();
        self.check_control(now);
        if self.session.resume(now) {
            self.run_actions(now);
        }
        loop {
            // Read the client before the mailboxes, so that a cancel finds the statement that was sent before it.
            let mut moved = self.read_client(cx, now);
            moved |= self.read_mailboxes(cx, now);
            moved |= self.read_server(cx, now);
            moved |= self.write(cx, now);
            if self.session.is_over() && !self.awaits_grant {
                return Poll::Ready(());
            }
            if moved || self.apply_control(now) {
                continue;
            }
            if !self.timer.poll(cx, self.session.deadline()) {
                return Poll::Pending;
            }
            self.session.tick(Instant::now());
            self.run_actions(now);
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
    }

    /// The client's socket, and the bytes that are still to be sent on it.
    pub fn finish(mut self: Box<Self>) -> (Stream, Buffer) {
        (self.client, std::mem::take(self.session.to_client()))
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
        !self.would_block.server
    }

    fn read_mailboxes(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let mut moved = false;
        if let Some(grant) = self.grants.take() {
            self.awaits_grant = false;
            self.granted(grant, now);
            moved = true;
        }
        if let Some(Poll::Ready(delivered)) = self.cancelling.as_mut().map(|cancel| cancel.as_mut().poll(cx)) {
            self.cancelling = None;
            self.session.cancel_ended(delivered, now);
            moved = true;
        } else if let Some(request) = self.permit.cancels.take() {
            self.cancel = Some(request);
            self.session.cancel(now);
            moved = true;
        }
        if moved {
            self.run_actions(now);
            self.cancel = self.cancel.take().filter(|_| self.cancelling.is_some());
        }
        moved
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
        match grant {
            Ok(lease) if !self.session.is_waiting() => self.pool.release(lease, now),
            Ok(Lease { socket, connection }) => {
                self.pool.pools.metrics.wait.record(now.saturating_duration_since(self.since));
                (self.server, self.since, self.would_block.server) = (Some(socket), now, false);
                self.session.granted(connection, now);
            }
            Err(fault) => {
                self.pool.pools.metrics.wait.record(now.saturating_duration_since(self.since));
                self.session.refused(*fault, now);
            }
        }
    }

    #[inline]
    fn run_actions(&mut self, now: Instant) {
        while self.session.has_actions() {
            self.run_next_action(now);
        }
    }

    #[inline(never)]
    fn run_next_action(&mut self, now: Instant) {
        let Some(action) = self.session.next_action() else { return };
        match action {
            // An earlier wait was withdrawn too late, and its answer will serve this one.
            Action::Acquire(_) if self.awaits_grant => {}
            Action::Acquire(checkout) => self.acquire(checkout, now),
            Action::Withdraw => self.awaits_grant &= !self.pool.withdraw(&self.grants),
            Action::Release(connection) => {
                if let Some(socket) = self.take_server(now) {
                    self.pool.release(Lease { socket, connection }, now);
                }
            }
            Action::Close(reason) => {
                if let Some(socket) = self.take_server(now) {
                    socket.close(reason);
                }
            }
            Action::Cancel => self.cancelling = self.server.as_ref().map(|socket| Box::pin(socket.cancel()) as _),
            Action::Notify(Event::CloseIdle(database)) => self.shared.clusters.close_connections(&database),
            Action::Notify(Event::Signalled(reason, began)) => self.shared.signalled(self.address, reason, began),
            Action::Notify(Event::Failed(code)) => self.shared.failed(self.address, code, now),
            Action::Notify(Event::Listening) => serve_listeners(&self.pool),
            Action::Notify(Event::Warning(message)) => self.pool.warn(&message),
            Action::Notify(Event::Pinned(pins)) if pins.is_empty() => self.unpin(),
            Action::Notify(Event::Pinned(pins)) => {
                self.is_pinned = true;
                self.pool.pin(self.permit.key.pid, self.address, pins, now);
            }
        }
    }

    #[inline]
    fn acquire(&mut self, checkout: CheckoutRequest, now: Instant) {
        if self.is_outdated {
            self.join_new_pool();
        }
        self.since = checkout.since;
        match self.pool.acquire(checkout, &self.grants, now) {
            Some(lease) => self.granted(Ok(lease), now),
            None => self.awaits_grant = true,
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
        match control.phase {
            ShutdownPhase::Serving => {
                self.session.set_run_state(if control.is_paused { RunState::Paused } else { RunState::Running }, now)
            }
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
        self.join_new_pool();
        if let Some(checkout) = self.session.checkout_request() {
            self.acquire(checkout, now);
            self.run_actions(now);
        }
        true
    }

    /// The client must have no server connection and no place in a queue.
    #[cold]
    fn join_new_pool(&mut self) {
        let pool = self.shared.clusters.pool(&self.pool.key);
        let _ = net::retune(self.client.tcp(), pool.route.keepalive.get());
        self.session.set_config(pool.session_config.clone());
        (self.pool, self.is_outdated) = (pool, false);
    }

    #[cold]
    fn apply_run_state(&mut self, now: Instant) -> bool {
        let has_ended = self.session.close_if_drained(now);
        self.run_actions(now);
        let idle_guard = self.idle_guard.take();
        self.idle_guard =
            self.session.holds_idle_connection().then(|| idle_guard.unwrap_or_else(|| self.pool.pools.idle_guard()));
        has_ended
    }

    fn take_server(&mut self, now: Instant) -> Option<Box<ServerSocket>> {
        self.pool.pools.metrics.transaction.record(now.saturating_duration_since(self.since));
        (self.cancelling, self.cancel, self.idle_guard) = (None, None, None);
        self.unpin();
        self.server.take()
    }

    fn unpin(&mut self) {
        if std::mem::take(&mut self.is_pinned) {
            self.pool.unpin(self.permit.key.pid);
        }
    }
}
