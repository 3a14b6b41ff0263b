//! A pooled server connection, and the ways in which it ends.

use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::io::Interest;
use tokio::time::{sleep, timeout};

use super::ledger::{PoolId, Pooled};
use super::{Pool, Pools};
use crate::net::{Buffer, Stream};
use crate::postgres::cluster::{Connection, Peer, say_goodbye};
use crate::postgres::session::{Backend, Closing, Want};
use crate::postgres::wire::backend::{CancelKey, ERROR, NOTICE};
use crate::postgres::wire::{Notice, frames};
use crate::resilience::jitter;

/// A server that is told to stop is counted against the cap until it has hung up, for up to this
/// long and this much further output. Closing the socket then stops it at its next write.
const WIND_DOWN: Duration = Duration::from_secs(10);
const WIND_DOWN_BYTES: usize = 4 * 1024 * 1024;
/// A cancel stops one statement, and a pipeline may hold more.
const CANCEL_AGAIN: Duration = Duration::from_millis(250);
/// Lifetimes and idle timeouts are spread over their last fifth.
const SPREAD: f64 = 0.1;

/// A connection that no client holds.
pub struct Lease {
    pub link: Box<Link>,
    pub backend: Box<Backend>,
}

pub struct Link {
    pub stream: Stream,
    peer: Peer,
    key: CancelKey,
    opened: Instant,
    expires: Option<Instant>,
    idle_timeout: Option<Duration>,
    slot: Slot,
}

/// A connection's place within the caps, which is given up however the connection ends.
struct Slot {
    pools: Weak<Pools>,
    pool: PoolId,
    is_closing: bool,
}

impl Lease {
    pub(super) fn new(connection: Connection, pool: &Pool) -> Self {
        let Connection { stream, peer, key, reported, identity, opened, .. } = connection;
        let spread =
            |longest: Duration| jitter(longest.mul_f64(1.0 / (1.0 + SPREAD)), SPREAD, &mut fastrand::Rng::new());
        let expires = pool.settings.server_lifetime.get().map(|lifetime| opened + spread(lifetime));
        let idle_timeout = pool.settings.server_idle_timeout.get().map(spread);
        let slot = Slot { pools: Arc::downgrade(&pool.pools), pool: pool.id, is_closing: false };
        Self {
            backend: Backend::new(key.pid, &identity.started.unwrap_or_default(), reported, opened),
            link: Box::new(Link { stream, peer, key, opened, expires, idle_timeout, slot }),
        }
    }

    /// Closes a connection that the ledger already counts as closing.
    pub(super) fn retire(mut self) {
        self.link.slot.is_closing = true;
        self.link.close(Closing::Unfit);
    }
}

impl Pooled for Lease {
    fn opened(&self) -> Instant {
        self.link.opened
    }

    fn expires(&self) -> Option<Instant> {
        self.link.expires
    }

    fn idle_timeout(&self) -> Option<Duration> {
        self.link.idle_timeout
    }

    fn fit(&self, want: &Want) -> u8 {
        self.backend.fit(want)
    }
}

impl Link {
    /// An idle server speaks only to say goodbye. This costs no system call while it does not.
    #[inline]
    pub(super) fn is_quiet(&self) -> bool {
        let tcp = self.stream.tcp();
        let peek = || socket2::SockRef::from(tcp).peek(&mut [std::mem::MaybeUninit::uninit()]);
        tcp.try_io(Interest::READABLE, peek).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// Says whether the server has acted on the cancel.
    pub fn cancel(&self) -> impl Future<Output = bool> + use<> {
        let (pools, peer, key) = (self.slot.pools.upgrade(), self.peer.clone(), self.key);
        async move {
            let Some(pools) = pools else { return false };
            pools.cluster.dialler().cancel(peer, key).await
        }
    }

    pub fn close(mut self: Box<Self>, closing: Closing) {
        let Some(pools) = self.slot.pools.upgrade() else {
            return;
        };
        self.slot.begin_closing(&pools);
        match closing {
            Closing::Lost(last_words) => pools.hung_up(last_words.as_ref()),
            Closing::Silent => pools.went_silent(),
            closing => drop(tokio::spawn(async move { timeout(WIND_DOWN, self.wind_down(closing, &pools)).await })),
        }
    }

    async fn wind_down(&mut self, closing: Closing, pools: &Arc<Pools>) {
        match closing {
            Closing::Unfit if self.is_quiet() => say_goodbye(&mut self.stream).await,
            Closing::Unfit => {
                let mut said = Buffer::default();
                let _ = self.stream.receive(&mut said).await;
                let last_words = frames(&said).filter(|frame| matches!(frame.tag, ERROR | NOTICE)).last();
                pools.hung_up(last_words.map(|frame| Notice::parse(frame.body())).as_ref());
            }
            Closing::Abandoned => {
                let (dialler, peer, key) = (pools.cluster.dialler(), self.peer.clone(), self.key);
                let cancel = async {
                    while dialler.cancel(peer.clone(), key).await {
                        sleep(CANCEL_AGAIN).await;
                    }
                    std::future::pending().await
                };
                tokio::select! {
                    () = self.stream.linger(WIND_DOWN_BYTES) => {}
                    () = cancel => {}
                }
            }
            _ => self.stream.linger(WIND_DOWN_BYTES).await,
        }
    }
}

impl Slot {
    fn begin_closing(&mut self, pools: &Pools) {
        if !std::mem::replace(&mut self.is_closing, true) {
            pools.ledger.lock().closing(self.pool);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(pools) = self.pools.upgrade() {
            self.begin_closing(&pools);
            pools.update(|ledger, orders| ledger.closed(self.pool, Instant::now(), orders));
        }
    }
}
