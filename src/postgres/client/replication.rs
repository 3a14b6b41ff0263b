//! A replication connection, relayed one to one outside the pool and the bounds.

use super::opening::Newcomer;
use super::roster::Seat;
use crate::net::Buffer;
use crate::postgres::cluster::{Connection, Dialler};

const BUFFER: usize = 64 * 1024;

pub(super) async fn relay(
    mut client: Newcomer,
    mut greeting: Buffer,
    connection: Connection,
    seat: &Seat,
    dialler: &Dialler,
) {
    let Connection { stream: mut server, peer, key, .. } = connection;
    let relay = async {
        client.get_mut().send(&mut greeting).await?;
        tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER, BUFFER).await
    };
    let cancels = async {
        loop {
            let _request = seat.cancels.next().await;
            dialler.cancel(peer.clone(), key).await;
        }
    };
    tokio::select! {
        outcome = relay => tracing::debug!(?outcome, "a replication connection ended"),
        () = cancels => {}
    }
}
