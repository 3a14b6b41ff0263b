//! What every channel of a connection works with: its terms, its two outboxes and the time.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use fastrand::Rng;

use super::Ticket;
use crate::amqp::broker::Login;
use crate::amqp::message::Memory;
use crate::amqp::meters::Meters;
use crate::amqp::parking::Job;
use crate::amqp::retry::{Catalog, QueueKind, Rules};
use crate::config;
use crate::health::Health;
use crate::net::Buffer;

/// A side lags once this much waits to be written to it.
const HIGH_WATER: usize = 128 * 1024;

/// What all connections share.
pub struct Commons {
    pub rules: Rules,
    pub catalog: Catalog,
    pub memory: Arc<Memory>,
    pub meters: Arc<Meters>,
    pub health: Arc<Health>,
}

impl Commons {
    pub fn new(settings: &config::Amqp, health: Arc<Health>) -> Self {
        Self {
            rules: Rules::new(settings),
            catalog: Catalog::default(),
            memory: Memory::new(settings.max_memory.0),
            meters: Arc::default(),
            health,
        }
    }
}

/// Who a client is, and what was agreed at login.
pub struct Terms {
    /// Never used again for another client.
    pub id: u64,
    pub address: IpAddr,
    pub login: Arc<Login>,
    pub capabilities: Capabilities,
    pub frame_limit: usize,
    /// In seconds; 0 is off.
    pub client_heartbeat: u16,
    pub broker_heartbeat: u16,
}

/// The notices that the client understands. riprap asks the broker for them in any case.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    pub blocked: bool,
    pub cancel: bool,
}

pub(super) struct Context {
    pub to_client: Buffer,
    pub to_broker: Buffer,
    pub jobs: VecDeque<Job<Ticket>>,
    /// A delivery was put off until the client has caught up.
    pub awaits_client: bool,
    pub terms: Terms,
    pub commons: Arc<Commons>,
    pub rng: Rng,
    pub now: Instant,
}

impl Context {
    pub fn new(terms: Terms, commons: Arc<Commons>, rng: Rng, now: Instant) -> Self {
        Self {
            to_client: Buffer::default(),
            to_broker: Buffer::default(),
            jobs: VecDeque::new(),
            awaits_client: false,
            terms,
            commons,
            rng,
            now,
        }
    }

    pub fn client_lags(&self) -> bool {
        self.to_client.len() >= HIGH_WATER
    }

    pub fn broker_lags(&self) -> bool {
        self.to_broker.len() >= HIGH_WATER
    }

    pub fn kind_of(&self, queue: &[u8]) -> QueueKind {
        (self.commons.catalog).kind(&self.terms.login.vhost, queue, self.terms.id)
    }
}
