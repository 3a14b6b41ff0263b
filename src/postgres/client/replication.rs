//! Relays a replication connection one to one, outside the pool and its timeouts.

use std::time::Instant;

use super::registry::{ClientPermit, Request};
use super::startup::LoginStream;
use crate::health::clients::{Act, ClientInfo, Details, PostgresDetails, State, seconds};
use crate::net::{Buffer, ClientAddress};
use crate::postgres::cluster::{Connection, Dialler};
use crate::postgres::session::Location;
use crate::postgres::wire::startup::Startup;
use crate::postgres::wire::text;

const BUFFER: usize = 64 * 1024;

pub(super) async fn relay(
    mut client: LoginStream,
    mut reported: Buffer,
    connection: Connection,
    permit: &ClientPermit,
    dialler: &Dialler,
    location: Location,
    (address, startup): (ClientAddress, Startup),
) {
    let details = Details::Postgres(PostgresDetails {
        database: text(&startup.database).into(),
        application_name: text(connection.reported.get(b"application_name").unwrap_or_default()).into(),
        pid: permit.key.pid,
        server_pid: Some(connection.key.pid),
        pinned: Some("replication".into()),
        replication: Some(if startup.replication.as_deref() == Some(b"database") { "logical" } else { "physical" }),
        statement: None,
    });
    let info = ClientInfo::new(permit.id, address, client.get_ref().is_tls(), &startup.user, permit.since, details);
    // It holds no connection of a pool, so it is not listed as a holder.
    let describe = || ClientInfo {
        state: State::Active,
        state_seconds: Some(seconds(permit.since, Instant::now())),
        ..info.clone()
    };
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
                    Request::Operator(request) => {
                        let Some(act) = request.answer(describe()) else { continue };
                        dialler.cancel(peer.clone(), key).await;
                        if act == Act::Kill {
                            return;
                        }
                    }
                }
            }
        }
    };
    tokio::select! {
        outcome = relay => tracing::debug!(?outcome, "a replication connection ended"),
        () = cancels => {}
    }
}
