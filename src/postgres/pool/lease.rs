//! A pooled server connection, and the ways in which it ends.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use tokio::io::Interest;
use tokio::time::{sleep, timeout};

use super::revocation::{Backend, Revocations};
use super::scheduler::{PoolId, Pooled};
use super::{Account, Pool};
use crate::net::{Buffer, Stream};
use crate::postgres::cluster::{Connection, Dialler, Peer, SocketHandle, terminate};
use crate::postgres::defaults::Defaults;
use crate::postgres::session::{CheckoutRequest, CloseReason, ServerConnection};
use crate::postgres::wire::backend::{CancelKey, ERROR, NOTICE};
use crate::postgres::wire::frontend::TERMINATE;
use crate::postgres::wire::{Notice, SqlState, frames};
use crate::resilience::jitter;

/// A closing connection counts against the cap until the server hangs up, for up to this long and this much output.
/// Closing the socket then stops the server at its next write.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CLOSE_BYTES: usize = 4 * 1024 * 1024;
/// A cancel stops one statement, and a pipeline may hold more.
const CANCEL_AGAIN: Duration = Duration::from_millis(250);
/// Jitter that spreads lifetimes and idle timeouts over their last fifth.
const JITTER: f64 = 0.1;

/// The pools that a connection counts against.
pub(super) trait Owner: Send + Sync {
    fn dialler(&self) -> Arc<Dialler>;
    fn hung_up(&self, last_error: Option<&Notice>);
    fn went_silent(&self);
    fn backend_ended(self: Arc<Self>, pool: PoolId, account: &Account);
    fn closing(&self, pool: PoolId);
    fn closed(self: Arc<Self>, pool: PoolId);
}

/// While a client has a lease, its driver holds the socket and its session holds the connection.
pub struct Lease {
    pub socket: Box<ServerSocket>,
    pub connection: Box<ServerConnection>,
}

pub struct ServerSocket {
    pub stream: Stream,
    handle: SocketHandle,
    peer: Peer,
    key: CancelKey,
    opened: Instant,
    expires: Option<Instant>,
    idle_timeout: Option<Duration>,
    slot: Slot,
}

/// A connection's share of the caps. Dropping it frees the share, however the connection ends.
struct Slot {
    owner: Arc<dyn Owner>,
    pool: PoolId,
    account: Arc<Account>,
    /// Until the account has been told how it ended.
    backend: Option<Backend>,
    /// When riprap began to close it. Its backend ended no later, even if the server's error is read after another dial.
    closing_since: Option<Instant>,
}

impl Lease {
    pub(super) fn new(connection: Connection, defaults: Arc<Defaults>, pool: &Pool) -> Self {
        let config = &pool.settings;
        let Connection { stream, handle, peer, key, reported, identity, opened, profile, .. } = connection;
        let spread =
            |longest: Duration| jitter(longest.mul_f64(1.0 / (1.0 + JITTER)), JITTER, &mut fastrand::Rng::new());
        let expires = config.server_lifetime.get().map(|lifetime| opened + spread(lifetime));
        let idle_timeout = config.server_idle_timeout.get().map(spread);
        let server = identity.started.unwrap_or_default();
        let backend = Backend { pid: key.pid, server: server.clone(), since: Instant::now() };
        pool.account.revocations().opened(backend.clone());
        let (owner, account) = (pool.pools.clone(), pool.account.clone());
        let slot = Slot { owner, pool: pool.id, account, backend: Some(backend), closing_since: None };
        let mut connection = ServerConnection::new(key.pid, &server, reported, defaults, opened);
        profile.run.inspect(|reading| connection.set_backend(pool.pools.runs.backend(reading)));
        Self {
            connection,
            socket: Box::new(ServerSocket { stream, handle, peer, key, opened, expires, idle_timeout, slot }),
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
}

impl ServerSocket {
    /// An idle server sends something only when it ends the session. Until then, this costs no system call.
    #[inline]
    pub(super) fn is_quiet(&self) -> bool {
        let tcp = self.stream.tcp();
        let peek = || socket2::SockRef::from(tcp).peek(&mut [mem::MaybeUninit::uninit()]);
        tcp.try_io(Interest::READABLE, peek).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// Says whether the server has acted on the cancel.
    pub fn cancel(&self) -> impl Future<Output = bool> + use<> {
        let (dialler, peer, key) = (self.slot.owner.dialler(), self.peer.clone(), self.key);
        async move { dialler.cancel(peer, key).await }
    }

    /// Gives this socket's share of the caps to `other`, which is left with this socket's backend and must be closed.
    pub(super) fn swap(&mut self, other: &mut Connection) {
        mem::swap(&mut self.stream, &mut other.stream);
        mem::swap(&mut self.handle, &mut other.handle);
        mem::swap(&mut self.peer, &mut other.peer);
        mem::swap(&mut self.key, &mut other.key);
        let server = other.identity.started.clone().unwrap_or_default();
        let backend = Backend { pid: self.key.pid, server, since: other.opened };
        self.slot.account.revocations().opened(backend.clone());
        self.slot.end_backend(false);
        self.slot.backend = Some(backend);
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

    pub fn close(mut self: Box<Self>, reason: CloseReason) {
        self.slot.begin_closing();
        // The server has said something, which will tell how the backend ended.
        let has_last_words = matches!(reason, CloseReason::Unusable) && !self.is_quiet();
        match reason {
            CloseReason::Lost(last_error) => self.slot.hung_up(last_error.as_ref()),
            CloseReason::Silent => self.slot.owner.went_silent(),
            _ if has_last_words => drop(tokio::spawn(timeout(CLOSE_TIMEOUT, self.read_last_words()))),
            reason => {
                self.slot.end_backend(false);
                tokio::spawn(timeout(CLOSE_TIMEOUT, self.close_gracefully(reason)));
            }
        }
    }

    async fn read_last_words(mut self: Box<Self>) {
        let mut received = Buffer::default();
        let _ = self.stream.receive(&mut received).await;
        let last_error = frames(&received).filter(|frame| matches!(frame.tag, ERROR | NOTICE)).last();
        if last_error.is_none() && !received.is_empty() {
            self.slot.end_backend(false);
        }
        self.slot.hung_up(last_error.map(|frame| Notice::parse(frame.body())).as_ref());
    }

    async fn close_gracefully(mut self: Box<Self>, reason: CloseReason) {
        match reason {
            CloseReason::Unusable => terminate(self.stream).await,
            CloseReason::Abandoned => {
                let (dialler, peer, key) = (self.slot.owner.dialler(), self.peer.clone(), self.key);
                let cancel = async {
                    while dialler.cancel(peer.clone(), key).await {
                        sleep(CANCEL_AGAIN).await;
                    }
                    std::future::pending().await
                };
                tokio::select! {
                    () = self.stream.linger(MAX_CLOSE_BYTES) => {}
                    () = cancel => {}
                }
            }
            _ => self.stream.linger(MAX_CLOSE_BYTES).await,
        }
    }
}

impl Slot {
    fn hung_up(&mut self, last_error: Option<&Notice>) {
        // A backend that is terminated while it writes sends no error.
        let codes = [SqlState::ADMIN_SHUTDOWN, SqlState::CRASH_SHUTDOWN];
        self.end_backend(last_error.is_none_or(|error| codes.contains(&error.code())));
        self.owner.hung_up(last_error);
    }

    fn end_backend(&mut self, was_terminated: bool) {
        let Some(backend) = self.backend.take() else { return };
        let end = if was_terminated { Revocations::terminated } else { Revocations::closed };
        end(&mut self.account.revocations(), &backend, self.closing_since.unwrap_or_else(Instant::now));
        self.owner.clone().backend_ended(self.pool, &self.account);
    }

    fn begin_closing(&mut self) {
        if self.closing_since.is_none() {
            self.closing_since = Some(Instant::now());
            self.owner.closing(self.pool);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.begin_closing();
        self.end_backend(false);
        self.owner.clone().closed(self.pool);
    }
}
