//! What a connection's channels share: the client's details, the output to both sides and the time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use fastrand::Rng;

use super::isolation::Isolation;
use super::{ClientInfo, ConsumerCount, Control, DeliveryId, PeerQuery, Shutdown};
use crate::amqp::message::Memory;
use crate::amqp::parking::Job;
use crate::amqp::resume::{MAX_UNFINISHED, RecoveringConnection};
use crate::amqp::retry::{Cause, Key, Policy, QueueKind};
use crate::amqp::stats::{CountGuard, Field};
use crate::amqp::wire::{Output, text};
use crate::amqp::{QueueMetrics, Shared};
use crate::health::Problem;

/// The client lags once this much waits to be written to it.
const HIGH_WATER: usize = 128 * 1024;

pub(super) struct Context {
    pub to_client: Output,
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
            to_client: Output::default(),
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
