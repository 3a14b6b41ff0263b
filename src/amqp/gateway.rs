//! The listener, and reloading and shutting down its clients.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;

use super::broker::Dialler;
use super::client::{self, GatewayState};
use super::parking::{DeadLetterStatus, PARKING_GRACE, Replayed, Services};
use super::relay::{Control, Shutdown};
use super::{Shared, Status};
use crate::config;
use crate::health::clients::{Act, ActError, ClientInfo, Filter, Listing};
use crate::health::{Health, Unreachable};
use crate::net::tls::{self, TlsError};
use crate::net::{self, Incoming};

/// Memory changes with every message, so its gauge is only sampled.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// How often brokers that are down are dialled, even if no client is waiting.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Enough for a client that never answers its close, and then for the parker.
const CLOSE_TIMEOUT: Duration = PARKING_GRACE.saturating_add(Duration::from_secs(2));

#[derive(Clone)]
pub struct Gateway(Arc<GatewayState>);

/// Settings, with their TLS files loaded.
pub struct Prepared {
    settings: config::Amqp,
    acceptor: Option<TlsAcceptor>,
    dialler: Dialler,
}

impl Prepared {
    pub fn new(settings: &config::Amqp) -> Result<Self, TlsError> {
        Ok(Self {
            settings: settings.clone(),
            acceptor: settings.tls.require.then(|| tls::acceptor(&settings.tls, b"")).transpose()?,
            dialler: Dialler::new(settings.servers.clone(), &settings.server_tls)?,
        })
    }
}

impl Gateway {
    /// Opens no socket.
    pub fn new(Prepared { settings, acceptor, dialler }: Prepared, health: Arc<Health>) -> Self {
        let shared = Arc::new(Shared::new(&settings, health.clone()));
        let gateway = GatewayState {
            acceptor: acceptor.into(),
            services: Services::new(dialler, health, shared.metrics.clone()),
            shared,
            control: tokio::sync::watch::Sender::new(Control::new(&settings, Shutdown::None)),
            balancers: Default::default(),
            permits: Default::default(),
            registry: Default::default(),
            loopback_users: Default::default(),
            temporaries: Default::default(),
            next_id: 0.into(),
        };
        gateway.apply(&settings);
        Self(Arc::new(gateway))
    }

    /// A client keeps its broker connection, and a delivered message its retry policy.
    pub fn apply(&self, Prepared { settings, acceptor, dialler }: Prepared) {
        *self.0.acceptor.lock() = acceptor;
        self.0.services.dialler.replace(dialler);
        self.0.apply(&settings);
        self.0.shared.memory.set_limit(settings.max_memory.0);
        self.0.control.send_modify(|control| *control = Control::new(&settings, control.shutdown));
    }

    /// Stops accepting and delivering. Each client is closed once it is idle.
    pub fn drain(&self) {
        self.0.control.send_modify(|control| control.shutdown = Shutdown::Graceful);
    }

    /// Closes each client, even a busy one.
    pub fn close_all(&self) {
        self.0.control.send_modify(|control| control.shutdown = Shutdown::Immediate);
    }

    pub async fn until_no_clients(&self) {
        self.0.permits.all_returned().await;
    }

    /// After [`Self::close_all`], waits for the clients' messages to be back in their queues.
    pub async fn closed(&self) {
        net::within(Some(CLOSE_TIMEOUT), self.until_no_clients()).await;
    }

    pub fn status(&self) -> Status {
        Status::of(&self.0)
    }

    pub async fn clients(&self, filter: &Filter) -> Listing {
        self.0.registry.describe(filter).await
    }

    /// Acts on a client for an operator. Returns the client as it was.
    pub async fn act(&self, id: u64, act: Act) -> Result<ClientInfo, ActError> {
        self.0.registry.act(id, act).await
    }

    /// Replays the dead-letter queue of `queue`, if it watches that.
    pub async fn replay(&self, vhost: &str, queue: &str) -> Option<Replayed> {
        self.0.shared.keep_alive.replay(&self.0.services, vhost, queue).await
    }

    /// Has the message that blocks `queue` parked, and returns how many crashes it has had.
    pub fn unblock(&self, vhost: &str, queue: &str) -> Option<u32> {
        self.0.shared.repeats.crashes.unblock(&(vhost.as_bytes().into(), queue.as_bytes().into()))
    }

    pub fn dead_letter_queues(&self) -> Vec<DeadLetterStatus> {
        self.0.shared.keep_alive.dead_letter_queues()
    }

    /// Ends after [`Self::drain`], when the last client has gone.
    pub async fn serve(self, incoming: Incoming) {
        let mut control = self.0.control.subscribe();
        let serve = |socket, address, pending| client::serve(self.0.clone(), socket, address, pending);
        let serving = async {
            tokio::select! {
                never = net::accept(incoming, 1, serve) => match never {},
                _ = control.wait_for(|control| control.shutdown != Shutdown::None) => {}
            }
            self.0.permits.all_returned().await;
        };
        tokio::select! {
            () = serving => {}
            never = self.sample() => match never {},
            never = self.probe() => match never {},
            never = self.0.shared.monitor.reachability().keep_checking(|was_up| self.ping(was_up)) => match never {},
            never = self.0.shared.keep_alive.run(&self.0.services) => match never {},
        }
        self.0.shared.keep_alive.stop().await;
    }

    async fn sample(&self) -> Infallible {
        let Shared { metrics, memory, .. } = &*self.0.shared;
        loop {
            metrics.kept_bytes.set(memory.used() as f64);
            sleep(SAMPLE_INTERVAL).await;
        }
    }

    /// While clients are connected, the broker in use must answer, and otherwise any.
    async fn ping(&self, was_up: bool) -> Result<(), Unreachable> {
        let in_use = self.0.shared.monitor.state().current.filter(|_| self.0.permits.taken() > 0);
        self.0.services.dialler.ping(in_use, was_up).await
    }

    async fn probe(&self) -> Infallible {
        loop {
            sleep(PROBE_INTERVAL).await;
            if self.0.shared.monitor.state().breaker.is_down() {
                // The monitor records the result.
                let _ = self.0.dial().await;
            }
        }
    }
}
