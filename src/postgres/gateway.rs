//! The listener, and what an operator can do to all of its clients.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use metrics::gauge;
use serde::Serialize;
use tokio::time::{sleep, timeout};

use super::client::{self, ConsoleGate, Shared, ShutdownPhase};
pub use super::client::{Prepared, SetupError};
use super::pool::{ClusterReport, ClusterStatus};
use super::session::{Address, Location};
use super::wire::backend::CancelKey;
use crate::health::clients::{Act, ActError, ClientInfo, Filter, Listing};
use crate::health::{Health, Paused};
use crate::net::takeover::CancelSockets;
use crate::net::{self, Incoming};

/// A pause and a shutdown poll this often, so that no transaction has to announce its end.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How long the servers get to receive riprap's Terminate messages and cancels, at exit.
const SERVER_CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long clients get to read their final error. Exiting resets a connection that has unread bytes.
const LINGER: Duration = Duration::from_millis(100);
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Gateway(Arc<Shared>);

#[derive(Serialize)]
pub struct Status {
    clients: usize,
    max_clients: usize,
    memory_bytes: usize,
    max_memory: usize,
    clusters: Vec<ClusterStatus>,
}

impl Gateway {
    /// Opens no socket.
    pub fn new(prepared: Prepared, health: Arc<Health>) -> Self {
        Self(Arc::new(Shared::new(prepared, health)))
    }

    /// A connected client takes the new settings as soon as it holds no server connection.
    pub fn apply(&self, prepared: Prepared) {
        self.0.memory.set_limit(prepared.max_memory());
        self.0.clusters.apply(prepared.settings.clone(), prepared.dialler.clone());
        client::own_logins::renew(&self.0, &prepared);
        self.0.update(|control| control.prepared = Arc::new(prepared));
    }

    /// Accepts clients until [`Self::drain`].
    pub fn serve(self, incoming: Incoming) -> impl Future<Output = ()> {
        self.0.clusters.start();
        // This only saves system calls: each login checks its socket against its route.
        let _ = incoming.tune(self.0.control().prepared.settings.base.keepalive.get());
        async move {
            let serve = |socket, address, pending| client::serve(self.0.clone(), socket, address, pending);
            tokio::select! {
                never = net::accept(incoming, 0, serve) => match never {},
                never = self.sample_memory() => match never {},
                never = client::own_logins::warm_named_pools(&self.0) => match never {},
                () = self.0.until_draining() => {}
            }
        }
    }

    /// About the files that the settings name.
    pub fn warnings(&self) -> Vec<String> {
        self.0.control().prepared.users.warnings().into()
    }

    pub fn status(&self) -> Status {
        let max_clients = self.0.control().prepared.settings.max_clients;
        let (memory_bytes, max_memory) = (self.0.memory.used(), self.0.memory.limit());
        Status {
            clients: self.0.registry.count(),
            max_clients,
            memory_bytes,
            max_memory,
            clusters: self.0.clusters.status(),
        }
    }

    pub fn pools(&self) -> Vec<ClusterReport> {
        self.0.clusters.reports()
    }

    /// Replaces the server connections to `database`, or to all, as soon as no client has them.
    pub fn reconnect(&self, database: Option<&[u8]>) {
        self.0.clusters.reconnect(database);
    }

    pub fn logging_in(&self) -> usize {
        self.0.logins.len()
    }

    pub fn console(&self) -> &ConsoleGate {
        &self.0.console
    }

    async fn sample_memory(&self) -> Infallible {
        let (used, limit) = (gauge!("riprap_postgres_memory_bytes"), gauge!("riprap_postgres_max_memory_bytes"));
        loop {
            used.set(self.0.memory.used() as f64);
            limit.set(self.0.memory.limit() as f64);
            sleep(SAMPLE_INTERVAL).await;
        }
    }

    /// Cancels a client's statement, and says whether the client is connected to this replica.
    pub async fn cancel(&self, key: CancelKey) -> bool {
        self.0.cancel_here(key).await
    }

    /// The same for a successor, which asks this replica's predecessors itself.
    pub async fn cancel_own(&self, key: CancelKey) -> bool {
        self.0.registry.cancel(key).await
    }

    pub fn predecessors(&self) -> &CancelSockets {
        &self.0.predecessors
    }

    pub async fn until_no_clients(&self) {
        until(|| self.0.registry.is_drained()).await;
    }

    /// Where a client is, if it is connected to this replica. A peer's client is about to signal it.
    pub async fn locate(&self, address: Address) -> Option<Location> {
        self.0.registry.locate(address).await
    }

    /// Interrupts a client for a peer, and says whether the client is connected to this replica.
    pub async fn interrupt(&self, address: Address) -> bool {
        self.0.registry.interrupt(address).await
    }

    pub async fn clients(&self, filter: &Filter) -> Listing {
        self.0.registry.describe(filter).await
    }

    /// Acts on a client for an operator. Returns the client as it was.
    pub async fn act(&self, id: u64, act: Act) -> Result<ClientInfo, ActError> {
        self.0.registry.act(id, act).await
    }

    pub fn set_paused(&self, paused: &Paused) {
        self.0.clusters.set_paused(paused);
        self.0.update(|control| control.paused = Arc::new(paused.clone()));
    }

    /// Whether a client has lately used `database`.
    pub fn has_database(&self, database: &str) -> bool {
        self.0.clusters.has_database(database.as_bytes())
    }

    /// During a pause, waits until no server is doing anything for riprap in `database`, or else in any.
    pub async fn quiet(&self, database: Option<&str>) {
        until(|| self.0.clusters.are_quiet(database.map(str::as_bytes))).await;
    }

    /// Stops accepting, disconnects each client once it is between transactions, and waits until all are gone.
    pub async fn drain(self) {
        self.0.update(|control| control.phase = ShutdownPhase::Draining);
        self.until_no_clients().await;
    }

    /// Disconnects the remaining clients, and logs out of the servers.
    pub async fn close(&self) {
        self.0.update(|control| control.phase = ShutdownPhase::Closed);
        self.0.clusters.set_paused(&Paused::ALL);
        let _ = tokio::join!(timeout(SERVER_CLOSE_TIMEOUT, self.quiet(None)), sleep(LINGER));
    }
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        sleep(POLL_INTERVAL).await;
    }
}
