//! Locates and interrupts other clients for a session, on this replica or on a peer.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tokio::task::JoinHandle;

use super::shared::Shared;
use crate::postgres::pool::Pool;
use crate::postgres::session::{Address, Location, Target};
use crate::postgres::sql::Interrupt;

#[derive(Default)]
pub(super) struct Signaller {
    lookup: Option<BoxFuture<'static, Vec<Target>>>,
    /// They are tasks, so that they go on if the caller leaves.
    deliveries: Vec<JoinHandle<()>>,
}

impl Signaller {
    /// Gives up any earlier look-up.
    pub fn locate(&mut self, shared: &Arc<Shared>, pool: &Arc<Pool>, addresses: Box<[Address]>) {
        let (shared, pool) = (shared.clone(), pool.clone());
        self.lookup = Some(Box::pin(async move {
            let cluster = &pool.pools.cluster.monitor.name;
            join_all(addresses.iter().map(|it| locate(&shared, *it, cluster))).await.into_iter().flatten().collect()
        }));
    }

    pub fn interrupt(&mut self, shared: &Arc<Shared>, address: Address, is_on_peer: bool) {
        let shared = shared.clone();
        self.deliveries.push(tokio::spawn(async move {
            match is_on_peer {
                true => shared.peers().interrupt(address.id, address.interrupt == Interrupt::Terminate).await,
                false => shared.registry.interrupt(address).await,
            };
        }));
    }

    /// The clients that the look-up has found, once it has ended.
    pub fn poll_targets(&mut self, cx: &mut Context<'_>) -> Option<Vec<Target>> {
        let Poll::Ready(targets) = self.lookup.as_mut()?.poll_unpin(cx) else { return None };
        self.lookup = None;
        Some(targets)
    }

    /// The caller must not have its answer while this holds: its signal could still hit what it makes the target do next.
    pub fn is_delivering(&mut self, cx: &mut Context<'_>) -> bool {
        self.deliveries.retain_mut(|delivery| delivery.poll_unpin(cx).is_pending());
        !self.deliveries.is_empty()
    }
}

async fn locate(shared: &Shared, address: Address, cluster: &str) -> Option<Target> {
    let (location, is_on_peer): (Location, _) = match shared.registry.locate(address).await {
        Some(location) => (location, false),
        None => {
            let answer = shared.peers().locate(address.id, address.interrupt == Interrupt::Terminate).await?;
            (serde_json::from_value(answer).ok()?, true)
        }
    };
    Some(Target { id: address.id, is_in_same_cluster: location.cluster == cluster, location, is_on_peer })
}

/// Where a client of `pool` is, that has this `backend` on the server with this start time, or none.
pub(super) fn location(pool: &Pool, backend: Option<(i32, Box<[u8]>)>) -> Location {
    let (cluster, (backend, server)) = (&pool.pools.cluster, backend.unzip());
    let server = server.or_else(|| cluster.server_start()).unwrap_or_default();
    Location { user: pool.destination.user().into(), cluster: cluster.monitor.name.clone(), server, backend }
}
