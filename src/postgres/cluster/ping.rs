//! Asks whether a Postgres server is there, without logging in and without a line in its log.

use std::io;

use futures_util::future::select_ok;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::connection::NOT_POSTGRES;
use crate::config::Address;
use crate::net::{Buffer, ServerAddress, Socket};
use crate::postgres::wire::startup;

/// Succeeds if any of the server's addresses answers.
pub(super) async fn ping_server(server: Address) -> Result<(), String> {
    let addresses = ServerAddress::resolve(server).await.map_err(|error| error.to_string())?;
    if addresses.is_empty() {
        return Err("its name has no address".into());
    }
    select_ok(addresses.into_iter().map(|address| Box::pin(ping(address)))).await.map(drop)
}

/// A server logs a hang-up after it has agreed to TLS, but not after it has agreed to GSS encryption. Some proxies know
/// only the request for TLS.
pub(super) async fn ping(address: ServerAddress) -> Result<(), String> {
    let mut failure = NOT_POSTGRES.to_owned();
    for (request, answers) in [(startup::gss_request as fn(&mut Buffer), b"GNE"), (startup::ssl_request, b"SNE")] {
        let socket = Socket::connect(address).await.map_err(|error| error.to_string())?;
        match ask(socket, request).await {
            Ok(answer) if answers.contains(&answer) => return Ok(()),
            Ok(_) => failure = NOT_POSTGRES.into(),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => failure = "it hung up".into(),
            Err(error) => failure = error.to_string(),
        }
    }
    Err(failure)
}

async fn ask(mut socket: Socket, request: fn(&mut Buffer)) -> io::Result<u8> {
    let mut packet = Buffer::default();
    request(&mut packet);
    socket.write_all(&packet).await?;
    socket.read_u8().await
}
