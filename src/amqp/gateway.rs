//! The listener, and what all of its clients share.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::broker::Dialler;
use super::client::{self, Shared};
use super::parking::Site;
use super::relay::Commons;
use crate::config;
use crate::health::Health;
use crate::net;
use crate::net::tls::{self, TlsError};

/// Memory changes with every message, so its gauge is only sampled.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Gateway(Arc<Shared>);

impl Gateway {
    /// Reads the files that the settings name, and opens no socket.
    pub fn new(settings: &config::Amqp, health: Arc<Health>) -> Result<Self, TlsError> {
        let acceptor = (settings.tls.require).then(|| tls::acceptor(&settings.tls, b""));
        let commons = Arc::new(Commons::new(settings, health.clone()));
        let seats = match settings.max_clients {
            0 => Semaphore::MAX_PERMITS,
            seats => seats.min(Semaphore::MAX_PERMITS),
        };
        Ok(Self(Arc::new(Shared {
            acceptor: acceptor.transpose()?,
            site: Site {
                dialler: Arc::new(Dialler::new(settings.servers.clone(), &settings.server_tls)?),
                health,
                meters: commons.meters.clone(),
            },
            commons,
            seats: Arc::new(Semaphore::new(seats)),
            next_id: AtomicU64::new(0),
        })))
    }

    pub async fn serve(self, listener: TcpListener) -> Infallible {
        let serve = |socket, address, stranger| client::serve(self.0.clone(), socket, address, stranger);
        tokio::select! {
            never = net::accept(listener, serve) => never,
            never = self.sample() => never,
        }
    }

    async fn sample(&self) -> Infallible {
        let Commons { meters, memory, .. } = &*self.0.commons;
        loop {
            meters.kept_bytes.set(memory.used() as f64);
            tokio::time::sleep(SAMPLE_INTERVAL).await;
        }
    }
}
