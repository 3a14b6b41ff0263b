//! The clients that are logged in, by the ids with which an operator names them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use crate::health::clients::{self, Act, ActError, ClientInfo, Filter, Listing, Request};
use crate::net::{ClientAddress, Mailbox};

type Requests = Arc<Mailbox<Vec<Request>>>;

#[derive(Clone, Default)]
pub struct Registry(Arc<Mutex<HashMap<u64, Requests>>>);

/// A client's entry, until it is dropped.
pub struct Registration {
    registry: Registry,
    pub id: u64,
    pub address: ClientAddress,
    pub since: Instant,
    pub requests: Requests,
}

impl Registry {
    /// Registers the calling task's client.
    pub async fn register(&self, address: ClientAddress) -> Registration {
        let (id, requests) = (clients::new_id(), Mailbox::new().await);
        self.0.lock().insert(id, requests.clone());
        Registration { registry: self.clone(), id, address, since: Instant::now(), requests }
    }

    pub async fn describe(&self, filter: &Filter) -> Listing {
        let ids = self.0.lock().keys().copied().collect();
        clients::describe_all(ids, filter, |id, request| self.send(id, request)).await
    }

    pub async fn act(&self, id: u64, act: Act) -> Result<ClientInfo, ActError> {
        clients::act(act, |request| self.send(id, request)).await
    }

    fn send(&self, id: u64, request: Request) {
        if let Some(requests) = self.0.lock().get(&id) {
            requests.push(request, Request::is_awaited);
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.registry.0.lock().remove(&self.id);
    }
}
