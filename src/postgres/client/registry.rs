//! The clients that are logged in, by the process ids with which they can be cancelled or terminated.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use metrics::Gauge;
use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::health::clients::{self, Act, ActError, ClientInfo, Filter, Listing};
use crate::net::Mailbox;
use crate::postgres::auth::random;
use crate::postgres::session::{Address, LOGIN_IDS, Location};
use crate::postgres::sql::Interrupt;
use crate::postgres::wire::backend::CancelKey;

/// How long a client's task may take to say where it is.
const LOCATE_TIMEOUT: Duration = Duration::from_secs(1);

/// The sender of a request waits until this is dropped.
pub type Done = oneshot::Sender<()>;

/// What others ask of a client's task.
pub enum Request {
    Cancel(Done),
    Terminate(Done),
    Locate(Interrupt, oneshot::Sender<Location>),
    Operator(clients::Request),
}

pub struct ClientRegistry {
    clients: Mutex<HashMap<i32, Client>>,
    gauge: Gauge,
}

struct Client {
    id: u64,
    secret: i32,
    /// Shutdown does not wait for a replication stream: it never ends, and a synchronous commit may need it.
    is_replication: bool,
    requests: Arc<Mailbox<Vec<Request>>>,
}

/// A client's entry in the registry, which counts against `max_clients` until it is dropped.
pub struct ClientPermit {
    registry: Arc<ClientRegistry>,
    /// What an operator calls it. A process id may be the same on two replicas.
    pub id: u64,
    pub since: Instant,
    pub key: CancelKey,
    pub requests: Arc<Mailbox<Vec<Request>>>,
}

impl ClientRegistry {
    pub(super) fn new() -> Self {
        Self { clients: Mutex::default(), gauge: metrics::gauge!("riprap_postgres_clients") }
    }

    /// Registers the calling task's client, unless there are `max_clients` already. 0 is no cap.
    pub async fn register(self: &Arc<Self>, max_clients: usize, is_replication: bool) -> Option<ClientPermit> {
        let (requests, secret) = (Mailbox::new().await, i32::from_ne_bytes(random()));
        let mut clients = self.clients.lock();
        while max_clients == 0 || clients.len() < max_clients {
            let pid = fastrand::i32(LOGIN_IDS);
            if let Entry::Vacant(entry) = clients.entry(pid) {
                let (id, since) = (clients::new_id(), Instant::now());
                entry.insert(Client { id, secret, is_replication, requests: requests.clone() });
                self.gauge.increment(1);
                return Some(ClientPermit {
                    registry: self.clone(),
                    id,
                    since,
                    key: CancelKey { pid, secret },
                    requests,
                });
            }
        }
        None
    }

    pub fn is_full(&self, max_clients: usize) -> bool {
        (1..=self.count()).contains(&max_clients)
    }

    pub fn count(&self) -> usize {
        self.clients.lock().len()
    }

    /// Whether no client is left that a shutdown waits for.
    pub fn is_drained(&self) -> bool {
        self.clients.lock().values().all(|client| client.is_replication)
    }

    pub(super) fn wake_all(&self) {
        self.clients.lock().values().for_each(|client| client.requests.wake());
    }

    /// Says whether the key is known. Returns only when the cancel can no longer hit a later statement.
    pub async fn cancel(&self, key: CancelKey) -> bool {
        let is_known = self.clients.lock().get(&key.pid).is_some_and(|it| it.secret.ct_eq(&key.secret).into());
        is_known && self.interrupt(Address { id: key.pid, interrupt: Interrupt::Cancel }).await
    }

    /// The same without a key, for a caller whose right the server has checked.
    pub async fn interrupt(&self, Address { id, interrupt }: Address) -> bool {
        let (done, ended) = oneshot::channel();
        let is_known = self
            .send(id, if interrupt == Interrupt::Cancel { Request::Cancel(done) } else { Request::Terminate(done) });
        let _ = ended.await;
        is_known
    }

    /// Where the client is, if it is here.
    pub async fn locate(&self, Address { id, interrupt }: Address) -> Option<Location> {
        let (request, answer) = oneshot::channel();
        self.send(id, Request::Locate(interrupt, request));
        timeout(LOCATE_TIMEOUT, answer).await.ok()?.ok()
    }

    pub async fn describe(&self, filter: &Filter) -> Listing {
        let pids = self.clients.lock().keys().copied().collect();
        clients::describe_all(pids, filter, |pid, request| _ = self.send(pid, Request::Operator(request))).await
    }

    pub async fn act(&self, id: u64, act: Act) -> Result<ClientInfo, ActError> {
        let pid = *self.clients.lock().iter().find(|(_, client)| client.id == id).ok_or(ActError::NoSuchClient)?.0;
        clients::act(act, |request| _ = self.send(pid, Request::Operator(request))).await
    }

    fn send(&self, pid: i32, request: Request) -> bool {
        self.clients.lock().get(&pid).map(|client| client.requests.push(request, Request::is_awaited)).is_some()
    }
}

impl Request {
    fn is_awaited(&self) -> bool {
        match self {
            Self::Cancel(done) => !done.is_closed(),
            Self::Terminate(_) => true,
            Self::Locate(_, answer) => !answer.is_closed(),
            Self::Operator(request) => request.is_awaited(),
        }
    }
}

impl Drop for ClientPermit {
    fn drop(&mut self) {
        self.registry.clients.lock().remove(&self.key.pid);
        self.registry.gauge.decrement(1);
    }
}
