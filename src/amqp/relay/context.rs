//! What a connection's channels share: the client's details, the output to both sides and the time.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::DeliveryId;
use super::channel::ConsumerId;
use super::isolation::Isolation;
use crate::amqp::QueueMetrics;
use crate::amqp::Shared;
use crate::amqp::broker::Login;
use crate::amqp::message::Memory;
use crate::amqp::parking::Job;
use crate::amqp::resume::{MAX_UNFINISHED, RecoveringConnection};
use crate::amqp::retry::{Cause, Key, Policy, QueueKind, Rules};
use crate::amqp::stats::{CountGuard, Field};
use crate::amqp::wire::text;
use crate::config;
use crate::health::Problem;
use crate::net::Buffer;

/// The client lags once this much waits to be written to it.
const HIGH_WATER: usize = 128 * 1024;

/// What a reload or a shutdown changes for every connection.
#[derive(Clone)]
pub struct Control {
    pub rules: Arc<Rules>,
    pub outage_timeout: Option<Duration>,
    pub shutdown: Shutdown,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shutdown {
    None,
    /// Stop delivering, and close once the client is idle.
    Graceful,
    Immediate,
}

impl Control {
    pub fn new(settings: &config::Amqp, shutdown: Shutdown) -> Self {
        Self { rules: Arc::new(Rules::new(settings)), outage_timeout: settings.outage_timeout.get(), shutdown }
    }
}

/// Asks the other replicas, before parking, whether they sent errors to the client's address.
pub struct PeerQuery {
    pub ids: Vec<DeliveryId>,
    pub since: Instant,
}

/// Asks the broker whether a queue has consumers besides one of the client's, or messages for that one.
pub struct ConsumerCount {
    pub purpose: Purpose,
    pub(super) channel: u16,
    pub(super) consumer: ConsumerId,
    pub queue: Box<[u8]>,
    /// How many windows that consumer has that are open or have unsettled deliveries.
    pub windows: usize,
    /// Some of those are closed.
    pub has_cancelled: bool,
    /// The last answer came too early.
    pub is_repeat: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// To leave a broken consumer's messages to others.
    HandOff,
    /// To cancel a window while no message is on its way.
    Cancel,
}

impl ConsumerCount {
    /// Without an answer good messages may be parked, so even an overloaded broker is waited for.
    pub const TIMEOUT: Duration = Duration::from_secs(30);
}

/// The answer to a [`ConsumerCount`]. The broker counts each window as a consumer.
#[derive(Clone, Copy, Default)]
pub struct QueueConsumers {
    pub count: usize,
    /// A quorum queue goes on counting a cancelled consumer while that has messages.
    pub includes_cancelled: bool,
    /// How many messages are ready.
    pub ready: u32,
}

/// Who a client is, and what was agreed at login.
pub struct ClientInfo {
    /// Never reused.
    pub id: u64,
    pub address: IpAddr,
    /// Its `connection_name`.
    pub name: Option<Box<str>>,
    pub login: Arc<Login>,
    pub capabilities: Capabilities,
    pub frame_limit: usize,
    /// In seconds; 0 is off.
    pub client_heartbeat: u16,
    pub broker_heartbeat: u16,
}

impl ClientInfo {
    /// What a parked message calls the client's consumer with this `tag`.
    pub(super) fn describe(&self, tag: Option<&[u8]>) -> String {
        let name = self.name.as_ref().map(|name| format!("{name} at ")).unwrap_or_default();
        let tag = tag.map(|tag| format!(", consumer tag {}", text(tag))).unwrap_or_default();
        format!("{name}{}{tag}", self.address.to_canonical())
    }
}

/// The notifications that the client supports. riprap always asks the broker for them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capabilities {
    pub blocked: bool,
    pub cancel: bool,
}

pub(super) struct Context {
    pub to_client: Buffer,
    pub upstream: RecoveringConnection,
    /// The budget for large messages that the client is still publishing.
    pub unfinished: Arc<Memory>,
    pub jobs: VecDeque<Job<DeliveryId>>,
    pub peer_query: Option<PeerQuery>,
    pub counts: Vec<ConsumerCount>,
    pub isolation: Isolation,
    /// A delivery waits for `to_client` to drain.
    pub awaits_client: bool,
    /// An operator has ended the connection.
    pub is_killed: bool,
    pub info: ClientInfo,
    pub control: Control,
    pub shared: Arc<Shared>,
    pub rng: Rng,
    pub now: Instant,
}

impl Context {
    pub fn new(info: ClientInfo, control: Control, shared: Arc<Shared>, mut rng: Rng, now: Instant) -> Self {
        Self {
            to_client: Buffer::default(),
            upstream: RecoveringConnection::new(shared.clone(), control.outage_timeout, rng.fork()),
            unfinished: Memory::new(MAX_UNFINISHED),
            jobs: VecDeque::new(),
            peer_query: None,
            counts: Vec::new(),
            isolation: Isolation::default(),
            awaits_client: false,
            is_killed: false,
            info,
            control,
            shared,
            rng,
            now,
        }
    }

    pub fn client_lags(&self) -> bool {
        self.to_client.len() >= HIGH_WATER
    }

    /// A kill is an immediate shutdown of one connection.
    pub fn shutdown(&self) -> Shutdown {
        if self.is_killed { Shutdown::Immediate } else { self.control.shutdown }
    }

    pub fn is_stopping(&self) -> bool {
        self.shutdown() != Shutdown::None
    }

    pub fn key(&self, queue: &[u8]) -> Key {
        (self.info.login.vhost.as_slice().into(), queue.into())
    }

    pub fn count(&self, queue: &[u8], field: Field) -> CountGuard {
        self.shared.stats.count(self.key(queue), field)
    }

    pub fn queue_metrics(&self, queue: &[u8]) -> Arc<QueueMetrics> {
        QueueMetrics::of(&self.info.login.vhost, queue)
    }

    /// Counts the retry of a delivery that has `policy`.
    pub fn retried(&self, policy: Option<&Policy>, tier: Cause) {
        self.shared.metrics.retried(policy.map(|policy| self.queue_metrics(&policy.queue)).as_deref(), tier);
    }

    /// The message that blocked this `queue`, if there is one, has left it.
    pub fn end_block(&self, queue: Option<Key>) {
        if let Some((vhost, queue)) = queue {
            self.shared.health.problems.forget(&Problem::queue_blocked(&text(&vhost), &text(&queue)));
        }
    }

    pub fn kind_of(&self, queue: &[u8]) -> QueueKind {
        self.shared.catalog.kind(&self.key(queue), self.info.id)
    }
}
