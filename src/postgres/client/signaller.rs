//! Locates and interrupts other clients for a session, on this replica or on a peer.

use std::sync::Arc;

use futures_util::future::join_all;

use super::shared::Shared;
use crate::postgres::pool::Pool;
use crate::postgres::session::{Address, Location, Target};
use crate::postgres::sql::Interrupt;

/// Those of the clients that can be found, for a caller in `pool`.
pub(super) async fn locate_all(shared: Arc<Shared>, pool: Arc<Pool>, addresses: Box<[Address]>) -> Vec<Target> {
    let cluster = &pool.pools.cluster.monitor.name;
    join_all(addresses.iter().map(|it| locate(&shared, *it, cluster))).await.into_iter().flatten().collect()
}

/// Says whether the client was there.
pub(super) async fn interrupt(shared: Arc<Shared>, address: Address, is_on_peer: bool) -> bool {
    match is_on_peer {
        true => shared.peers().interrupt(address.id, address.interrupt == Interrupt::Terminate).await,
        false => shared.registry.interrupt(address).await,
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
