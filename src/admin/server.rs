//! Accepts HTTP clients, bounded in number, size and time so that none can starve the proxy or a health check.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpStream;
use tokio::task::yield_now;
use tokio::time::sleep;
use tracing::debug;

use super::connection::Connection;
use super::state::Admin;
use super::{Metrics, routes};
use crate::net::{Incoming, Socket, holding};
use crate::replica::Replica;

/// The most connections without a permit. One more closes the oldest, which is too old to be a health check.
const MAX_SHORT: usize = 256;
const MAX_REQUEST_BYTES: usize = 32 * 1024;
/// Frees the permit of a subscriber that has vanished, or reads nothing.
const KEEPALIVE: Duration = Duration::from_secs(15);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// How long a riprap that has been taken over waits for a request, such as a health check, before it exits.
const SHORT_REQUEST: Duration = Duration::from_secs(1);

pub async fn serve(incoming: Incoming, metrics: Metrics, replica: Arc<Replica>) -> Infallible {
    let admin = Arc::new(Admin::new(replica, metrics));
    tokio::select! {
        never = accept(incoming, routes::router(admin.clone())) => never,
        never = admin.trends.keep_sampling(&admin.replica) => never,
    }
}

async fn accept(mut incoming: Incoming, router: Router) -> Infallible {
    let mut short = VecDeque::<Weak<Connection>>::new();
    while let Some(accepted) = incoming.next().await {
        let Ok((socket, address)) = accepted else {
            // As when there are no descriptors left.
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        short.retain(|it| it.upgrade().is_some_and(|it| !it.is_extended()));
        if short.len() >= MAX_SHORT
            && let Some(oldest) = short.pop_front().and_then(|it| it.upgrade())
        {
            oldest.close();
        }
        let Some(Ok(own)) = socket.tcp().map(TcpStream::local_addr) else { continue };
        let connection = Connection::new(address.host(), own.ip());
        short.push_back(Arc::downgrade(&connection));
        let exchange = answer(socket, connection, router.clone());
        tokio::spawn(holding(incoming.token(), SHORT_REQUEST, exchange));
        // So that a burst cannot push a client out before it has been read.
        yield_now().await;
    }
    drop(incoming);
    std::future::pending().await
}

async fn answer(socket: Socket, connection: Arc<Connection>, router: Router) {
    if let Err(error) = socket.tune(Some(KEEPALIVE)) {
        return debug!(%error, "an admin request failed");
    }
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request| {
        request.extensions_mut().insert(connection.clone());
        router.call(request)
    });
    let exchange = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(socket), service);
    tokio::select! {
        outcome = exchange => outcome.unwrap_or_else(|error| debug!(%error, "an admin request failed")),
        () = connection.closed() => {}
        () = connection.timed_out() => debug!("an admin client was too slow, and was dropped"),
    }
}
