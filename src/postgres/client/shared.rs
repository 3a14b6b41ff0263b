//! What all clients of one listener share.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::roster::{self, Roster};
use crate::config;
use crate::health::Health;
use crate::postgres::auth::random;
use crate::postgres::auth::users_file::UsersFile;
use crate::postgres::cluster::Dialler;
use crate::postgres::pool::Clusters;
use crate::postgres::signal::Reason;
use crate::postgres::wire::backend::CancelKey;
use crate::resilience::Allowance;

/// Anyone can send a cancel, and each one passed on is a request to every peer. So those that no
/// peer knows either are limited to this many a second, after a burst.
const STRAY_CANCELS: u32 = 20;
const STRAY_CANCEL_BURST: u32 = 256;

pub struct Shared {
    pub roster: Arc<Roster>,
    pub clusters: Clusters,
    /// Makes the salts of users that do not exist.
    pub(super) mock_secret: [u8; 32],
    regime: watch::Sender<Regime>,
    /// Counts the changes of regime, so that a client can tell that there is none without a lock.
    edition: AtomicU32,
    stray_cancels: Mutex<Allowance>,
    health: Arc<Health>,
}

/// All that an operator can change.
#[derive(Clone)]
pub struct Regime {
    pub rules: Arc<Rules>,
    pub is_paused: bool,
    pub stage: Stage,
}

/// One set of settings, with the files that they name.
pub struct Rules {
    pub settings: Arc<config::Postgres>,
    pub acceptor: TlsAcceptor,
    pub users: Option<UsersFile>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Serving,
    /// Transactions may finish, and nobody may begin one.
    Draining,
    Closed,
}

impl Shared {
    pub fn new(rules: Rules, dialler: Dialler, health: Arc<Health>) -> Self {
        Self {
            roster: Arc::new(Roster::new()),
            clusters: Clusters::new(rules.settings.clone(), dialler, health.clone()),
            mock_secret: random(),
            regime: watch::Sender::new(Regime { rules: Arc::new(rules), is_paused: false, stage: Stage::Serving }),
            edition: AtomicU32::new(0),
            stray_cancels: Mutex::new(Allowance::new(STRAY_CANCELS, STRAY_CANCEL_BURST)),
            health,
        }
    }

    pub fn regime(&self) -> Regime {
        self.regime.borrow().clone()
    }

    pub(super) fn watch(&self) -> watch::Receiver<Regime> {
        self.regime.subscribe()
    }

    #[inline]
    pub(super) fn edition(&self) -> u32 {
        self.edition.load(Ordering::Acquire)
    }

    /// Changes the regime, and wakes every client to read of it.
    pub fn decree(&self, change: impl FnOnce(&mut Regime)) {
        self.regime.send_modify(change);
        self.edition.fetch_add(1, Ordering::Release);
        self.roster.wake_all();
    }

    pub async fn until_draining(&self) {
        let _ = self.watch().wait_for(|regime| regime.stage != Stage::Serving).await;
    }

    /// Carries out a client's cancel, here or through the peer that has its session.
    pub(super) async fn cancel(&self, key: CancelKey) {
        let peers = self.health.peers();
        let is_elsewhere = !self.roster.cancel(key).await && roster::PIDS.contains(&key.pid) && !peers.is_empty();
        if is_elsewhere && self.stray_cancels.lock().spend(Instant::now()) && peers.cancel(key.pid, key.secret).await {
            self.stray_cancels.lock().refund();
        }
    }

    pub(super) fn signalled(&self, address: IpAddr, reason: Reason) {
        metrics::counter!("riprap_postgres_signals_total", "reason" => reason.name()).increment(1);
        tracing::debug!(%address, reason = reason.name(), "sent a signal");
        self.health.signalled(address, Instant::now());
    }
}
