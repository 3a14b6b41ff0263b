//! A client's connection, from its first byte to its last.

mod driver;
mod handshake;
mod login;

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_rustls::TlsAcceptor;

use super::parking::Site;
use super::relay::Commons;

pub struct Shared {
    pub acceptor: Option<TlsAcceptor>,
    pub site: Site,
    pub commons: Arc<Commons>,
    /// One for each of `max_clients`.
    pub seats: Arc<Semaphore>,
    pub next_id: AtomicU64,
}

/// Serves one connection. `stranger` is held until it is logged in or gone.
pub async fn serve(shared: Arc<Shared>, socket: TcpStream, address: IpAddr, stranger: OwnedSemaphorePermit) {
    // Boxed, so that an idle client's task is no larger than its driver.
    let driver = Box::pin(login::log_in(&shared, socket, address)).await;
    drop(stranger);
    if let Some(mut driver) = driver {
        std::future::poll_fn(|cx| driver.poll(cx)).await;
    }
}
