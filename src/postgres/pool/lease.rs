//! A pooled server connection, and the ways in which it ends.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::abandoned::{AbandonedBackend, Cancel};
use super::report::ServerInfo;
use super::revocation::{Backend, Revocations};
use super::scheduler::{PoolId, Pooled, Scheduler};
use super::statistics::PoolStats;
use super::{Account, Pool, Pools};
use crate::net::{Buffer, Stream, Timer};
use crate::postgres::cluster::{Connection, Peer, Process, SocketHandle};
use crate::postgres::defaults::Defaults;
use crate::postgres::session::{CheckoutRequest, CloseReason, InFlight, ServerConnection};
use crate::postgres::wire::backend::{CancelKey, ERROR, NOTICE};
use crate::postgres::wire::frontend::TERMINATE;
use crate::postgres::wire::{Notice, SqlState, frames};
use crate::resilience::jitter;

/// How long an idle backend gets to hang up, before it counts as abandoned.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// How much output of an abandoned backend is discarded. Closing the socket then stops the server at its next write.
const MAX_CLOSE_BYTES: usize = 4 * 1024 * 1024;
/// Jitter that spreads lifetimes and idle timeouts over their last fifth.
const JITTER: f64 = 0.1;

/// While a client has a lease, its driver holds the socket and its session holds the connection.
pub struct Lease {
    pub socket: Box<ServerSocket>,
    pub connection: Box<ServerConnection>,
}

pub struct ServerSocket {
    pub stream: Stream,
    /// For the deadlines of whichever client has the connection, so that idle clients need none.
    pub timer: Timer,
    /// When that client got it.
    pub granted_at: Instant,
    handle: SocketHandle,
    peer: Peer,
    key: CancelKey,
    process: Option<Process>,
    is_standby: bool,
    opened: Instant,
    expires: Option<Instant>,
    idle_timeout: Option<Duration>,
    slot: Slot,
}

/// A connection's share of the caps. Dropping it frees the share, however the connection ends.
pub(super) struct Slot {
    owner: Arc<Pools>,
    pool: PoolId,
    account: Arc<Account>,
    /// Until the account has been told how it ended.
    backend: Option<Backend>,
    /// When riprap began to close it. Its backend ended no later, even if the server's error is read after another dial.
    closing_since: Option<Instant>,
    is_abandoned: bool,
    /// Its entry among its pool's connections, until it begins to close.
    listing: Option<(Arc<PoolStats>, Arc<ServerInfo>)>,
}

impl Lease {
    pub(super) fn new(connection: Connection, defaults: Arc<Defaults>, pool: &Pool) -> Self {
        let config = &pool.settings;
        let Connection { stream, handle, peer, key, reported, identity, process, is_standby, opened, profile, .. } =
            connection;
        let spread =
            |longest: Duration| jitter(longest.mul_f64(1.0 / (1.0 + JITTER)), JITTER, &mut fastrand::Rng::new());
        let expires = config.server_lifetime.get().map(|lifetime| opened + spread(lifetime));
        let idle_timeout = config.server_idle_timeout.get().map(spread);
        let server = identity.started.unwrap_or_default();
        let backend = Backend { pid: key.pid, server: server.clone(), since: Instant::now() };
        pool.account.revocations().opened(backend.clone());
        let (owner, account) = (pool.pools.clone(), pool.account.clone());
        pool.stats.logged_in(&pool.key.database, &owner.metrics);
        let listing = Some((pool.stats.clone(), pool.stats.list(ServerInfo::new(&stream, &peer, key.pid, opened))));
        let slot = Slot {
            owner,
            pool: pool.id,
            account,
            backend: Some(backend),
            closing_since: None,
            is_abandoned: false,
            listing,
        };
        let mut connection = ServerConnection::new(key.pid, &server, reported, defaults, opened);
        connection.set_usage_log(pool.stats.log.clone());
        profile.run.inspect(|reading| connection.set_backend(pool.pools.runs.backend(reading)));
        Self {
            connection,
            socket: Box::new(ServerSocket {
                stream,
                timer: Timer::default(),
                granted_at: opened,
                handle,
                peer,
                key,
                process,
                is_standby,
                opened,
                expires,
                idle_timeout,
                slot,
            }),
        }
    }

    /// Closes a connection that the scheduler already counts as closing.
    pub(super) fn close_counted(mut self) {
        self.socket.slot.closing_since = Some(Instant::now());
        self.socket.close(CloseReason::Unusable);
    }
}

impl Pooled for Lease {
    fn opened(&self) -> Instant {
        self.socket.opened
    }

    fn expires(&self) -> Option<Instant> {
        if self.connection.is_abandoned() { Some(self.socket.opened) } else { self.socket.expires }
    }

    fn idle_timeout(&self) -> Option<Duration> {
        self.socket.idle_timeout
    }

    fn fit(&self, checkout: &CheckoutRequest) -> u8 {
        self.connection.fit(checkout)
    }

    fn is_reserved(&self, checkout: &CheckoutRequest) -> bool {
        self.connection.is_reserved(checkout)
    }

    #[inline]
    fn is_retired(&self) -> bool {
        self.socket.handle.is_retired()
    }

    fn is_owned(&self) -> bool {
        self.connection.excludes(0)
    }

    fn server(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one(&self.socket.handle.server().started)
    }
}

impl ServerSocket {
    /// An idle server sends something only when it ends the session. Until then, this costs no system call.
    #[inline]
    pub(super) fn is_quiet(&self) -> bool {
        self.stream.socket().is_quiet()
    }

    pub(super) fn pid(&self) -> i32 {
        self.key.pid
    }

    /// Says whether the server has acted on the cancel.
    pub fn cancel(&self) -> impl Future<Output = bool> + use<> {
        let (dialler, peer, key) = (self.slot.owner.cluster.dialler(), self.peer.clone(), self.key);
        async move { dialler.cancel(peer, key).await }
    }

    /// Gives this socket's share of the caps to `other`, which is left with this socket's backend and must be closed.
    pub(super) fn swap(&mut self, other: &mut Connection) {
        mem::swap(&mut self.stream, &mut other.stream);
        mem::swap(&mut self.handle, &mut other.handle);
        mem::swap(&mut self.peer, &mut other.peer);
        mem::swap(&mut self.key, &mut other.key);
        mem::swap(&mut self.process, &mut other.process);
        let server = other.identity.started.clone().unwrap_or_default();
        let backend = Backend { pid: self.key.pid, server, since: other.opened };
        self.slot.account.revocations().opened(backend.clone());
        self.slot.end_backend(false);
        self.slot.backend = Some(backend);
        if let Some((stats, listing)) = &mut self.slot.listing {
            *listing = stats.list(ServerInfo::new(&self.stream, &self.peer, self.key.pid, other.opened));
        }
    }

    /// Logs out, and waits until the server no longer counts the connection. The pool counts it until it is dropped.
    pub(super) async fn log_out(&mut self) {
        self.slot.begin_closing();
        self.slot.end_backend(false);
        let mut buffer = Buffer::default();
        buffer.push(TERMINATE);
        if self.stream.send(&mut buffer).await.is_ok() {
            let _ = self.stream.receive(&mut buffer).await;
        }
    }

    /// For a connection on which no client has anything in flight.
    pub fn close(self: Box<Self>, reason: CloseReason) {
        self.close_with(reason, InFlight::Nothing);
    }

    pub fn close_with(mut self: Box<Self>, reason: CloseReason, in_flight: InFlight) {
        self.slot.begin_closing();
        let cancel = Cancel::of(&reason, in_flight, self.is_standby);
        match reason {
            CloseReason::Lost(Some(last_error)) => {
                if last_error.code() == SqlState::ADMIN_SHUTDOWN {
                    self.slot.owner.cluster.note_termination(self.handle.server());
                }
                self.slot.hung_up(Some(&last_error));
            }
            CloseReason::Lost(None) => {
                self.slot.hung_up(None);
                self.abandon(cancel, false);
            }
            CloseReason::Silent => {
                self.slot.owner.went_silent();
                self.abandon(cancel, false);
            }
            _ if in_flight != InFlight::Nothing => self.abandon(cancel, true),
            // The server has said something, which will tell how the backend ended.
            CloseReason::Unusable if !self.is_quiet() => drop(tokio::spawn(self.read_last_error())),
            CloseReason::Unusable | CloseReason::Abandoned | CloseReason::Killed | CloseReason::Stalled => {
                self.slot.end_backend(false);
                tokio::spawn(self.close_idle());
            }
        }
    }

    async fn read_last_error(mut self: Box<Self>) {
        let mut received = Buffer::default();
        let outcome = timeout(CLOSE_TIMEOUT, self.stream.receive(&mut received)).await;
        let last_error = frames(&received).filter(|frame| matches!(frame.tag, ERROR | NOTICE)).last();
        if last_error.is_none() && !received.is_empty() {
            self.slot.end_backend(false);
        }
        self.slot.hung_up(last_error.map(|frame| Notice::parse(frame.body())).as_ref());
        // If keep-alive or a middlebox ended the connection, the backend has heard nothing of it.
        if !matches!(outcome, Ok(Ok(()))) {
            self.abandon(Cancel::Never, false);
        }
    }

    async fn close_idle(mut self: Box<Self>) {
        let mut buffer = Buffer::default();
        buffer.push(TERMINATE);
        let close = async {
            if self.stream.send(&mut buffer).await.is_ok() {
                self.stream.linger(MAX_CLOSE_BYTES).await;
            }
        };
        if timeout(CLOSE_TIMEOUT, close).await.is_err() {
            self.abandon(Cancel::Never, false);
        }
    }

    /// Closes the socket for writing, and keeps the share of the caps until the backend has ended.
    fn abandon(mut self: Box<Self>, cancel: Cancel, is_finishing: bool) {
        if cancel.is_immediate() && is_finishing {
            tokio::spawn(self.cancel());
        }
        self.slot.end_backend(false);
        self.slot.is_abandoned = true;
        let Self { mut stream, handle, peer, key, process, slot, .. } = *self;
        let (pools, server) = (slot.owner.clone(), handle.server().clone());
        pools.update(|scheduler, _| scheduler.abandoned(slot.pool));
        let backend = AbandonedBackend { slot, server, process, peer, key, cancel, is_finishing };
        pools.abandoned.add(backend, |id| {
            let pools = pools.clone();
            async move {
                stream.linger(MAX_CLOSE_BYTES).await;
                pools.abandoned.socket_closed(id);
                pools.wake();
            }
        });
        pools.wake();
    }
}

impl Slot {
    pub fn pool(&self) -> PoolId {
        self.pool
    }

    fn hung_up(&mut self, last_error: Option<&Notice>) {
        // A backend that is terminated while it writes sends no error.
        let codes = [SqlState::ADMIN_SHUTDOWN, SqlState::CRASH_SHUTDOWN];
        self.end_backend(last_error.is_none_or(|error| codes.contains(&error.code())));
        self.owner.hung_up(last_error, self.closing_since.unwrap_or_else(Instant::now));
    }

    fn end_backend(&mut self, was_terminated: bool) {
        let Some(backend) = self.backend.take() else { return };
        let end = if was_terminated { Revocations::terminated } else { Revocations::closed };
        end(&mut self.account.revocations(), &backend, self.closing_since.unwrap_or_else(Instant::now));
        self.owner.enforce_revocation(self.pool, &self.account);
    }

    fn begin_closing(&mut self) {
        self.listing = None;
        if self.closing_since.is_none() {
            self.closing_since = Some(Instant::now());
            self.owner.update(|scheduler, _| scheduler.closing(self.pool));
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.begin_closing();
        self.end_backend(false);
        let end = if self.is_abandoned { Scheduler::abandoned_ended } else { Scheduler::closed };
        self.owner.update(|scheduler, commands| end(scheduler, self.pool, Instant::now(), commands));
    }
}
