//! Who may use the SQL console, and the queue through which the console gets its clients.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::sync::{Notify, mpsc, watch};

use super::shared::{Control, Shared, ShutdownPhase};
use crate::config::Secret;
use crate::net::{Buffer, ClientAddress, Stream};
use crate::postgres::auth::random;
use crate::postgres::session::LOGIN_IDS;
use crate::postgres::wire::backend::CancelKey;
use crate::postgres::wire::startup::Startup;
use crate::postgres::wire::{Notice, SqlState};

const DATABASES: [&[u8]; 2] = [b"riprap", b"pgbouncer"];
/// They do not count against `max_clients`.
const MAX_CLIENTS: usize = 64;

pub struct ConsoleGate {
    token: watch::Sender<Option<Secret>>,
    /// By process id: the secret of the cancel key, and where a cancel goes.
    clients: Mutex<HashMap<i32, (i32, Arc<Notify>)>>,
    /// It needs no bound, since each client in it has a permit.
    sender: mpsc::UnboundedSender<ConsoleClient>,
    receiver: tokio::sync::Mutex<mpsc::UnboundedReceiver<ConsoleClient>>,
}

/// A client that has given the token. It has not been told so yet.
pub struct ConsoleClient {
    pub stream: Stream,
    /// The end of the authentication exchange.
    pub unsent: Buffer,
    /// What the client sent behind its login.
    pub unread: Vec<u8>,
    pub address: ClientAddress,
    pub permit: ConsolePermit,
}

/// Counts a client of the console until it is dropped.
pub struct ConsolePermit {
    gate: Arc<ConsoleGate>,
    /// The token that the client gave.
    token: Secret,
    control: watch::Receiver<Control>,
    key: CancelKey,
    cancels: Arc<Notify>,
}

impl ConsoleGate {
    pub(super) fn new() -> Arc<Self> {
        let (sender, receiver) = mpsc::unbounded_channel();
        Arc::new(Self { token: watch::Sender::new(None), clients: Mutex::default(), sender, receiver: receiver.into() })
    }

    /// Without a token there is no console.
    pub fn set_token(&self, token: Option<Secret>) {
        self.token.send_replace(token);
    }

    /// The token, if a client of `database` may mean the console.
    pub(super) fn token_for(&self, database: &[u8]) -> Option<Secret> {
        DATABASES.contains(&database).then(|| self.token.borrow().clone()).flatten()
    }

    pub(super) fn hand_over(&self, client: ConsoleClient) {
        // The receiver lives as long as the sender.
        let _ = self.sender.send(client);
    }

    pub async fn accept(&self) -> Option<ConsoleClient> {
        self.receiver.lock().await.recv().await
    }

    pub(super) fn cancel(&self, key: CancelKey) {
        let clients = self.clients.lock();
        if let Some((_, cancels)) = clients.get(&key.pid).filter(|(secret, _)| secret.ct_eq(&key.secret).into()) {
            cancels.notify_waiters();
        }
    }
}

impl ConsolePermit {
    /// For a client that has proved that it knows `token`.
    pub(super) fn new(shared: &Shared, startup: &Startup, token: Secret) -> Result<Self, Notice> {
        if startup.replication.is_some() {
            return Err(Notice::fatal(SqlState::FEATURE_NOT_SUPPORTED, "riprap's console does not serve replication"));
        }
        let mut clients = shared.console.clients.lock();
        if clients.len() >= MAX_CLIENTS {
            let message = format!("riprap's console already has {MAX_CLIENTS} connections; close one of them");
            return Err(Notice::fatal(SqlState::TOO_MANY_CONNECTIONS, message));
        }
        // Below the ids of other clients, so that no peer is asked about a cancel for it.
        let pid = loop {
            let pid = fastrand::i32(LOGIN_IDS.start() / 2..*LOGIN_IDS.start());
            if !clients.contains_key(&pid) {
                break pid;
            }
        };
        let (key, cancels) = (CancelKey { pid, secret: i32::from_ne_bytes(random()) }, Arc::<Notify>::default());
        clients.insert(pid, (key.secret, cancels.clone()));
        Ok(Self { gate: shared.console.clone(), token, control: shared.watch(), key, cancels })
    }

    pub fn key(&self) -> CancelKey {
        self.key
    }

    /// Waits for the client's next cancel request.
    pub async fn cancelled(&self) {
        self.cancels.notified().await;
    }

    /// Waits until the client must go, and gives the reason.
    pub async fn revoked(&self) -> Notice {
        let (mut token, mut control) = (self.gate.token.subscribe(), self.control.clone());
        let is_other = |now: &Option<Secret>| !now.as_ref().is_some_and(|now| now.is(self.token.expose().as_bytes()));
        tokio::select! {
            _ = token.wait_for(is_other) => {
                Notice::fatal(SqlState::INVALID_AUTHORIZATION, "the admin token has changed; connect with the new one")
            }
            _ = control.wait_for(|control| control.phase == ShutdownPhase::Closed) => {
                Notice::fatal(SqlState::ADMIN_SHUTDOWN, "riprap is shutting down")
            }
        }
    }
}

impl Drop for ConsolePermit {
    fn drop(&mut self) {
        self.gate.clients.lock().remove(&self.key.pid);
    }
}
