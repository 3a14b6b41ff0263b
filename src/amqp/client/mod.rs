//! A client's connection: its login, and the task that serves it.

mod consumer_counter;
mod driver;
mod handshake;
mod login;
mod loopback;
mod permits;
mod reconnect;
mod registry;
mod socket;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use loopback::LoopbackUsers;
use parking_lot::Mutex;
use permits::Permits;
use registry::Registry;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::Shared;
use super::broker::{Error, FrameStream};
use super::parking::Services;
use super::relay::Control;
use super::resume::Temporaries;
use crate::config;
use crate::net::{ClientAddress, PendingLogin, Socket};

pub struct GatewayState {
    pub acceptor: Mutex<Option<TlsAcceptor>>,
    pub services: Services,
    pub shared: Arc<Shared>,
    pub control: watch::Sender<Control>,
    pub balancers: Mutex<config::Ranges>,
    pub permits: Permits,
    pub registry: Registry,
    pub loopback_users: LoopbackUsers,
    pub temporaries: Temporaries,
    pub next_id: AtomicU64,
}

impl GatewayState {
    /// Applies the settings that decide who may log in.
    pub fn apply(&self, settings: &config::Amqp) {
        *self.balancers.lock() = settings.proxy_protocol_from.clone();
        self.permits.set_limit(settings.max_clients);
        self.loopback_users.replace(settings.loopback_users.clone());
    }

    pub async fn dial(&self) -> Result<FrameStream, Error> {
        self.shared.monitor.dial(&self.services.dialler).await
    }
}

/// Serves one connection. `pending` is held until the login ends.
pub async fn serve(gateway: Arc<GatewayState>, socket: Socket, address: ClientAddress, pending: PendingLogin) {
    // Boxed, so that an idle client's task is no larger than its driver.
    if let Some(mut driver) = Box::pin(login::log_in(&gateway, socket, address, pending)).await {
        std::future::poll_fn(|cx| driver.poll(cx)).await;
    }
}
