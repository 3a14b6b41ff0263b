//! The Postgres and AMQP gateways as one, whichever of them the settings turn on.

use std::sync::Arc;

use futures_util::future::{OptionFuture, join_all};
use tokio::task::JoinSet;

use crate::health::Health;
use crate::health::clients::{Act, ActError, ClientInfo, Filter, Listing, Protocol};
use crate::net::Incoming;
use crate::{amqp, postgres};

pub(super) struct Gateways {
    postgres: Option<postgres::Gateway>,
    amqp: Option<amqp::Gateway>,
}

impl Gateways {
    pub fn new(postgres: Option<postgres::Prepared>, amqp: Option<amqp::Prepared>, health: &Arc<Health>) -> Self {
        Self {
            postgres: postgres.map(|prepared| postgres::Gateway::new(prepared, health.clone())),
            amqp: amqp.map(|prepared| amqp::Gateway::new(prepared, health.clone())),
        }
    }

    pub fn postgres(&self) -> Option<&postgres::Gateway> {
        self.postgres.as_ref()
    }

    pub fn amqp(&self) -> Option<&amqp::Gateway> {
        self.amqp.as_ref()
    }

    pub fn apply(&self, postgres: Option<postgres::Prepared>, amqp: Option<amqp::Prepared>) {
        if let Some((gateway, prepared)) = self.postgres().zip(postgres) {
            gateway.apply(prepared);
        }
        if let Some((gateway, prepared)) = self.amqp().zip(amqp) {
            gateway.apply(prepared);
        }
    }

    pub async fn clients(&self, filter: &Filter) -> Listing {
        let postgres = self.postgres().filter(|_| filter.includes(Protocol::Postgres));
        let amqp = self.amqp().filter(|_| filter.includes(Protocol::Amqp));
        let mut all = OptionFuture::from(postgres.map(|it| it.clients(filter))).await.unwrap_or_default();
        let more = OptionFuture::from(amqp.map(|it| it.clients(filter))).await.unwrap_or_default();
        all.clients.extend(more.clients);
        all.timed_out += more.timed_out;
        all
    }

    pub async fn act(&self, id: u64, act: Act) -> Result<ClientInfo, ActError> {
        let outcome = OptionFuture::from(self.postgres().map(|gateway| gateway.act(id, act))).await;
        match (outcome.unwrap_or(Err(ActError::NoSuchClient)), self.amqp()) {
            (Err(ActError::NoSuchClient), Some(gateway)) => gateway.act(id, act).await,
            (outcome, _) => outcome,
        }
    }

    /// Adds each gateway's accept loop to `tasks`.
    pub fn serve(&self, postgres: Incoming, amqp: Incoming, tasks: &mut JoinSet<()>) {
        if let Some(gateway) = self.postgres.clone() {
            tasks.spawn(gateway.serve(postgres));
        }
        if let Some(gateway) = self.amqp.clone() {
            tasks.spawn(gateway.serve(amqp));
        }
    }

    pub async fn until_no_clients(&self) {
        join_all(self.postgres().map(postgres::Gateway::until_no_clients)).await;
        join_all(self.amqp().map(amqp::Gateway::until_no_clients)).await;
    }

    /// Closes each client once it has no work in progress. `tasks` end when all clients are gone.
    pub fn drain(&self, tasks: &mut JoinSet<()>) {
        self.amqp.iter().for_each(amqp::Gateway::drain);
        if let Some(gateway) = self.postgres.clone() {
            tasks.spawn(gateway.drain());
        }
    }

    /// Logs out of the servers.
    pub async fn close(&self) {
        join_all(self.postgres().map(postgres::Gateway::close)).await;
        join_all(self.amqp().map(amqp::Gateway::closed)).await;
    }
}
