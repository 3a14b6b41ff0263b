//! What all clients of one listener share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

use super::console::ConsoleGate;
use super::registry::ClientRegistry;
use crate::config;
use crate::health::peers::Peers;
use crate::health::{Health, Paused, Problem};
use crate::net::takeover::CancelSockets;
use crate::net::{ClientAddress, tls};
use crate::postgres::auth::hba::Hba;
use crate::postgres::auth::random;
use crate::postgres::auth::users_file::UsersFile;
use crate::postgres::cluster::{Dialler, LocalTrust};
use crate::postgres::memory::Budget;
use crate::postgres::pool::{Clusters, Pool};
use crate::postgres::session::LOGIN_IDS;
use crate::postgres::signal::Reason;
use crate::postgres::wire::backend::CancelKey;
use crate::postgres::wire::startup::ALPN;
use crate::postgres::wire::{SqlState, text};
use crate::resilience::RateLimiter;

/// Anyone can send a cancel, and an unknown key costs a request to every peer. So keys that no peer knows either are
/// limited to one in this interval, after a burst.
const CANCEL_INTERVAL: Duration = Duration::from_millis(50);
const CANCEL_BURST: u32 = 256;
/// A client that gives up on a lock sooner, as with `NOWAIT`, means to.
const LONG_LOCK_WAIT: Duration = Duration::from_secs(1);

pub struct Shared {
    pub registry: Arc<ClientRegistry>,
    pub clusters: Clusters,
    pub memory: Arc<Budget>,
    /// The processes that this one took over from, while they still have clients.
    pub predecessors: CancelSockets,
    pub console: Arc<ConsoleGate>,
    /// Counts the clients that are logging in.
    pub logins: TaskTracker,
    /// Seeds the mock salts of users that do not exist.
    pub(super) mock_secret: [u8; 32],
    control: watch::Sender<Control>,
    /// Counts the updates of `control`, so that a client can check for one without a lock.
    version: AtomicU32,
    unknown_cancels: Mutex<RateLimiter>,
    health: Arc<Health>,
}

/// What an operator controls: the settings, pausing and shutdown.
#[derive(Clone)]
pub struct Control {
    pub prepared: Arc<Prepared>,
    pub paused: Arc<Paused>,
    pub phase: ShutdownPhase,
}

/// One version of the settings, with the contents of the files that they name. Applying it cannot fail.
pub struct Prepared {
    pub settings: Arc<config::Postgres>,
    /// `None` if TLS is not offered.
    pub tls: Option<tls::Listener>,
    pub users: UsersFile,
    pub hba: Option<Hba>,
    pub dialler: Arc<Dialler>,
    pub local_trust: LocalTrust,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ShutdownPhase {
    Serving,
    /// Open transactions may finish, but no new one may begin.
    Draining,
    Closed,
}

pub type SetupError = Box<dyn std::error::Error + Send + Sync>;

impl Prepared {
    /// Reads the files that the settings name, and changes nothing.
    pub fn new(settings: &config::Postgres) -> Result<Self, SetupError> {
        let tls = (!settings.tls.is_disabled).then(|| tls::Listener::new(&settings.tls, ALPN)).transpose()?;
        let dialler = Dialler::new(tls::connector(&settings.server_tls, ALPN)?, settings.server_tls.clone());
        let users = settings.auth.users_file.as_deref().map(UsersFile::load).transpose()?.unwrap_or_default();
        let hba = Hba::configured(settings)?;
        Ok(Self {
            settings: Arc::new(settings.clone()),
            tls,
            users,
            hba,
            dialler: Arc::new(dialler),
            local_trust: LocalTrust::default(),
        })
    }

    pub fn max_memory(&self) -> usize {
        usize::try_from(self.settings.max_memory.0).unwrap_or(usize::MAX)
    }
}

impl Shared {
    pub fn new(prepared: Prepared, health: Arc<Health>) -> Self {
        let clusters = Clusters::new(prepared.settings.clone(), prepared.dialler.clone(), health.clone());
        let memory = Budget::new(prepared.max_memory());
        let control = Control { prepared: Arc::new(prepared), paused: Arc::default(), phase: ShutdownPhase::Serving };
        Self {
            registry: Arc::new(ClientRegistry::new()),
            clusters,
            memory,
            predecessors: CancelSockets::default(),
            console: ConsoleGate::new(),
            logins: TaskTracker::new(),
            mock_secret: random(),
            control: watch::Sender::new(control),
            version: AtomicU32::new(0),
            unknown_cancels: Mutex::new(RateLimiter::new(CANCEL_INTERVAL, CANCEL_BURST)),
            health,
        }
    }

    pub fn control(&self) -> Control {
        self.control.borrow().clone()
    }

    pub(super) fn watch(&self) -> watch::Receiver<Control> {
        self.control.subscribe()
    }

    #[inline]
    pub(super) fn control_version(&self) -> u32 {
        self.version.load(Ordering::Acquire)
    }

    /// Updates the control state, and wakes every client to read it.
    pub fn update(&self, change: impl FnOnce(&mut Control)) {
        self.control.send_modify(change);
        self.version.fetch_add(1, Ordering::Release);
        self.registry.wake_all();
    }

    pub async fn until_draining(&self) {
        let _ = self.watch().wait_for(|control| control.phase != ShutdownPhase::Serving).await;
    }

    pub(super) fn peers(&self) -> &Peers {
        self.health.peers()
    }

    /// Says whether the client is connected to this process or to a predecessor.
    pub async fn cancel_here(&self, key: CancelKey) -> bool {
        self.registry.cancel(key).await || self.predecessors.cancel(key.pid, key.secret).await
    }

    /// Executes a client's cancel, here or on the peer that has its session.
    pub(super) async fn cancel(&self, key: CancelKey) {
        self.console.cancel(key);
        let peers = self.health.peers();
        let is_elsewhere = !self.cancel_here(key).await && LOGIN_IDS.contains(&key.pid) && !peers.is_empty();
        if is_elsewhere && self.unknown_cancels.lock().spend(Instant::now()) && peers.cancel(key.pid, key.secret).await
        {
            self.unknown_cancels.lock().refund();
        }
    }

    pub(super) fn ended_for_memory(&self, pool: &Pool, address: ClientAddress, bytes: usize) {
        metrics::counter!("riprap_postgres_memory_closes_total").increment(1);
        let (held, limit) = (bytes / 1024, self.memory.limit() / 1024);
        pool.warn(&format!(
            "postgres.max_memory ({limit} KiB) was reached, so riprap ended the session of the client at {address}, \
             which held the most: {held} KiB"
        ));
    }

    pub(super) fn failed(&self, address: ClientAddress, code: SqlState, now: Instant) {
        self.health.sql_errors.record(address.host(), code.0, now);
    }

    pub(super) fn signalled(&self, address: ClientAddress, reason: Reason, began: Instant) {
        metrics::counter!("riprap_postgres_signals_total", "reason" => reason.name()).increment(1);
        tracing::debug!(%address, reason = reason.name(), "sent a signal");
        self.health.signalled(address.host(), began);
    }

    /// Records a signal for the status page.
    pub(super) fn note_problem(&self, pool: Option<&Pool>, reason: Reason, began: Instant) {
        let pool = pool.map(|pool| [&pool.key.user, &pool.key.database].map(|name| text(name).into_owned()));
        let now = Instant::now();
        if reason != Reason::LOCK_NOT_AVAILABLE || began + LONG_LOCK_WAIT <= now {
            self.health.problems.note(Problem::Signal { reason: reason.name(), pool }, "", now);
        }
    }
}
