//! Accepting clients, with a bound on those that nobody knows yet.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Connections beyond `max_clients` that may be logging in, being refused or cancelling.
const MAX_STRANGERS: usize = 4096;
/// Accepting fails when descriptors run out, and would then fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Runs `serve` as a task for each client. It holds the permit until the client is logged in or gone.
pub async fn accept<Task: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    serve: impl Fn(TcpStream, IpAddr, OwnedSemaphorePermit) -> Task,
) -> Infallible {
    let strangers = Arc::new(Semaphore::new(MAX_STRANGERS));
    loop {
        let Ok(permit) = strangers.clone().acquire_owned().await else {
            continue;
        };
        match listener.accept().await {
            Ok((socket, address)) => drop(tokio::spawn(serve(socket, address.ip(), permit))),
            Err(error) => {
                tracing::warn!(%error, "could not accept a client");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}
