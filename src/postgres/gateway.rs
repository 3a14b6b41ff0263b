//! The listener, and what an operator can do to all of its clients.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use super::auth::users_file::{UsersFile, UsersFileError};
use super::client::{self, Rules, Shared, Stage};
use super::cluster::Dialler;
use super::pool::ClusterStatus;
use super::wire::backend::CancelKey;
use super::wire::startup::ALPN;
use crate::config::{self, TlsMode};
use crate::health::Health;
use crate::net;
use crate::net::tls::{self, TlsError};

/// A pause and a shutdown look this often, so that no transaction has to announce its end.
const GLANCE: Duration = Duration::from_millis(10);
/// How long the servers get to take riprap's goodbyes and cancels, at the end.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// How long clients get to read theirs. An exit resets a connection on which something is unread.
const LINGER: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    UsersFile(#[from] UsersFileError),
}

#[derive(Clone)]
pub struct Gateway(Arc<Shared>);

/// Settings that can no longer fail to apply.
pub struct Prepared {
    rules: Rules,
    dialler: Dialler,
}

#[derive(Serialize)]
pub struct Status {
    clients: usize,
    max_clients: usize,
    clusters: Vec<ClusterStatus>,
}

impl Prepared {
    /// Reads the files that the settings name, and changes nothing.
    pub fn new(settings: &config::Postgres) -> Result<Self, SetupError> {
        let acceptor = tls::acceptor(&settings.tls, ALPN)?;
        let allows_plain = matches!(settings.server_tls.mode, TlsMode::Disable | TlsMode::Prefer);
        let dialler = Dialler::new(tls::connector(&settings.server_tls, ALPN)?, allows_plain);
        let users = settings.auth.users_file.as_deref().map(UsersFile::load).transpose()?;
        Ok(Self { rules: Rules { settings: Arc::new(settings.clone()), acceptor, users }, dialler })
    }
}

impl Gateway {
    /// Opens no socket.
    pub fn new(Prepared { rules, dialler }: Prepared, health: Arc<Health>) -> Self {
        Self(Arc::new(Shared::new(rules, dialler, health)))
    }

    /// A client that is connected follows as soon as it holds no server connection.
    pub fn apply(&self, Prepared { rules, dialler }: Prepared) {
        self.0.clusters.apply(rules.settings.clone(), dialler);
        self.0.decree(|regime| regime.rules = Arc::new(rules));
    }

    /// Accepts clients until [`Self::drain`].
    pub fn serve(self, listener: TcpListener) -> impl Future<Output = ()> {
        self.0.clusters.start();
        // Only a short cut: each login checks its socket against its route.
        let _ = net::tune(&listener, self.0.regime().rules.settings.keepalive.get());
        async move {
            let serve = |socket, address, stranger| client::serve(self.0.clone(), socket, address, stranger);
            tokio::select! {
                never = net::accept(listener, 0, serve) => match never {},
                () = self.0.until_draining() => {}
            }
        }
    }

    pub fn status(&self) -> Status {
        let max_clients = self.0.regime().rules.settings.max_clients;
        Status { clients: self.0.roster.count(), max_clients, clusters: self.0.clusters.status() }
    }

    /// Says whether the client is one of this replica's.
    pub async fn cancel(&self, key: CancelKey) -> bool {
        self.0.roster.cancel(key).await
    }

    pub fn set_paused(&self, is_paused: bool) {
        self.0.clusters.set_paused(is_paused);
        self.0.decree(|regime| regime.is_paused = is_paused);
    }

    /// During a pause, ends when no server is doing anything for riprap.
    pub async fn quiet(&self) {
        until(|| self.0.clusters.are_quiet()).await;
    }

    /// Stops accepting, sends each client away once it is between transactions, and ends when all are gone.
    pub async fn drain(self) {
        self.0.decree(|regime| regime.stage = Stage::Draining);
        until(|| self.0.roster.is_drained()).await;
    }

    /// Cuts off the clients that are left, and logs out of the servers.
    pub async fn close(&self) {
        self.0.decree(|regime| regime.stage = Stage::Closed);
        self.0.clusters.set_paused(true);
        let _ = tokio::join!(timeout(LAST_WORDS, self.quiet()), sleep(LINGER));
    }
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        sleep(GLANCE).await;
    }
}
