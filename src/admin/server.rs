//! Accepts HTTP clients, bounded in number, size and time so that none can starve the proxy or a health check.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet, yield_now};
use tracing::debug;

use super::Metrics;
use super::routes::{self, Admin};
use super::visit::Visit;
use crate::net;
use crate::replica::Replica;

/// Clients that have no seat. One more drops the oldest, since a health check is over long before it is that.
const MAX_STANDING: usize = 256;
const MAX_REQUEST_BYTES: usize = 32 * 1024;
/// Frees the seat of a subscriber that has vanished, or reads nothing.
const KEEPALIVE: Duration = Duration::from_secs(15);

pub async fn serve(listener: TcpListener, metrics: Metrics, replica: Arc<Replica>) -> Infallible {
    let admin = Arc::new(Admin::new(replica, metrics));
    tokio::select! {
        never = accept(listener, routes::router(admin.clone())) => never,
        never = admin.trends.keep_sampling(&admin.replica) => never,
    }
}

async fn accept(mut listener: TcpListener, router: Router) -> Infallible {
    let mut clients = JoinSet::new();
    let mut standing = VecDeque::<(Weak<Visit>, AbortHandle)>::new();
    loop {
        // axum's `accept` waits out errors such as running out of descriptors.
        let (socket, address) = Listener::accept(&mut listener).await;
        while clients.try_join_next().is_some() {}
        standing.retain(|(visit, _)| visit.upgrade().is_some_and(|visit| !visit.has_seat()));
        if standing.len() >= MAX_STANDING
            && let Some((_, oldest)) = standing.pop_front()
        {
            oldest.abort();
        }
        let visit = Visit::new(address.ip());
        standing.push_back((Arc::downgrade(&visit), clients.spawn(answer(socket, visit, router.clone()))));
        // So that a burst cannot push a client out before it has been read.
        yield_now().await;
    }
}

async fn answer(socket: TcpStream, visit: Arc<Visit>, router: Router) {
    if let Err(error) = net::tune(&socket, Some(KEEPALIVE)) {
        return debug!(%error, "an admin request failed");
    }
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request| {
        request.extensions_mut().insert(visit.clone());
        router.call(request)
    });
    let exchange = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(socket), service);
    tokio::select! {
        outcome = exchange => outcome.unwrap_or_else(|error| debug!(%error, "an admin request failed")),
        () = visit.overstayed() => debug!("an admin client was too slow, and was dropped"),
    }
}
