//! Relays a replication connection one to one, outside the pool and its timeouts.

use super::registry::{ClientPermit, Request};
use super::startup::LoginStream;
use crate::net::Buffer;
use crate::postgres::cluster::{Connection, Dialler};
use crate::postgres::session::Location;

const BUFFER: usize = 64 * 1024;

pub(super) async fn relay(
    mut client: LoginStream,
    mut reported: Buffer,
    connection: Connection,
    permit: &ClientPermit,
    dialler: &Dialler,
    location: Location,
) {
    let Connection { stream: mut server, handle: _handle, peer, key, .. } = connection;
    let relay = async {
        client.get_mut().send(&mut reported).await?;
        tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER, BUFFER).await
    };
    let cancels = async {
        loop {
            for request in permit.requests.next().await {
                match request {
                    Request::Cancel(_done) => _ = dialler.cancel(peer.clone(), key).await,
                    // The server has terminated the backend, and its error is on the way to the client.
                    Request::Terminate(_done) => {}
                    Request::Locate(_, answer) => _ = answer.send(location.clone()),
                }
            }
        }
    };
    tokio::select! {
        outcome = relay => tracing::debug!(?outcome, "a replication connection ended"),
        () = cancels => {}
    }
}
