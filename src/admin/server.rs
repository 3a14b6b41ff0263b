//! Accepts HTTP clients, bounded in number, size and time so that none can starve the proxy.

use std::convert::Infallible;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::debug;

use super::{Metrics, routes};

const MAX_CLIENTS: usize = 256;
const MAX_REQUEST_BYTES: usize = 32 * 1024;
/// For a client to send its request and read the answer.
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn serve(mut listener: TcpListener, metrics: Metrics) -> Infallible {
    let router = routes::router(metrics);
    let mut clients = JoinSet::new();
    loop {
        tokio::select! {
            // axum's `accept` waits out errors such as running out of descriptors.
            (socket, _) = Listener::accept(&mut listener), if clients.len() < MAX_CLIENTS => {
                clients.spawn(answer(socket, router.clone()));
            }
            Some(_) = clients.join_next() => {}
        }
    }
}

async fn answer(socket: TcpStream, router: Router) {
    let exchange = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(socket), TowerToHyperService::new(router));
    match timeout(EXCHANGE_TIMEOUT, exchange).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => debug!(%error, "an admin request failed"),
        Err(_) => debug!("an admin client was too slow, and was dropped"),
    }
}
