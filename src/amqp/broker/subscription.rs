//! riprap's own consumer, whose prefetch can be changed or taken away without costing a message a delivery.
//!
//! When a quorum queue's consumer is cancelled, the broker requeues what was on its way to that consumer and counts
//! the delivery. Nothing is on its way to a consumer whose prefetch is full, so that is when one is cancelled.

use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::{Connection, Error, QueueType};
use crate::amqp::Message;
use crate::amqp::wire::{Method, Table, code, flag};
use crate::net::until;

/// After this much silence the broker is pinged.
const PING_AFTER: Duration = Duration::from_secs(10);
/// Giving up costs every unacked message a delivery, so this is no shorter than RabbitMQ's default heartbeat timeout.
const MAX_SILENCE: Duration = Duration::from_secs(60);
/// How often a queue without a consumer is declared passively, which keeps a classic queue from expiring.
const RENEW_EVERY: Duration = Duration::from_millis(250);
/// If a consumer with credit gets nothing for this long, its queue is taken to be empty.
const QUIET_AFTER: Duration = Duration::from_millis(250);
const TAG: &str = "riprap.forward";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settlement {
    Ack,
    /// Without requeue.
    Reject,
    Requeue,
}

pub struct Subscription {
    connection: Connection,
    queue: Box<[u8]>,
    kind: Option<QueueType>,
    state: ConsumerState,
    consumers: u64,
    last_tag: u64,
    last_read: Instant,
    /// When a ping was sent, if the broker has been silent since.
    pinged: Option<Instant>,
    /// When the first of those pings was sent.
    unanswered: watch::Sender<Option<Instant>>,
}

enum ConsumerState {
    None,
    Active {
        prefetch: u16,
        /// How many of its deliveries are unsettled. Their tags are all above `after_tag`.
        unacked: usize,
        after_tag: u64,
        /// When it last gained or used credit.
        changed: Instant,
    },
    /// Messages that were already sent still arrive.
    Cancelling {
        prefetch: u16,
    },
}

/// Requests are buffered, and sent while [`Self::next`] is awaited.
impl Subscription {
    /// It starts without a consumer. A queue of unknown `kind` may be of either.
    pub fn new(connection: Connection, queue: &[u8], kind: Option<QueueType>) -> Self {
        let (queue, state, last_read) = (queue.into(), ConsumerState::None, Instant::now());
        Self {
            connection,
            queue,
            kind,
            state,
            consumers: 0,
            last_tag: 0,
            last_read,
            pinged: None,
            unanswered: Default::default(),
        }
    }

    /// Since when the broker has left a ping unanswered.
    pub fn watch_silence(&self) -> watch::Receiver<Option<Instant>> {
        self.unanswered.subscribe()
    }

    /// The consumer's prefetch, for as long as messages may arrive.
    pub fn consumer(&self) -> Option<u16> {
        match self.state {
            ConsumerState::None => None,
            ConsumerState::Active { prefetch, .. } | ConsumerState::Cancelling { prefetch } => Some(prefetch),
        }
    }

    /// Takes the next safe step toward a consumer with the `wanted` prefetch, or toward none for 0.
    pub fn request(&mut self, wanted: u16) {
        match self.state {
            ConsumerState::None if wanted > 0 => self.consume(wanted),
            ConsumerState::Active { prefetch, unacked, .. }
                if prefetch != wanted && (unacked >= prefetch.into() || self.kind == Some(QueueType::Classic)) =>
            {
                self.cancel();
            }
            _ => {}
        }
    }

    /// From when it is unlikely that a message is on its way to the consumer, if there is one to cancel.
    pub fn quiet_at(&self) -> Option<Instant> {
        if let ConsumerState::Active { changed, .. } = self.state { Some(changed + QUIET_AFTER) } else { None }
    }

    /// When to cancel a consumer whose prefetch does not fill: once it is quiet, or else right after its first
    /// delivery from `deadline` on, when a steady publisher's next message is furthest away.
    pub fn best_time_to_cancel(&self, deadline: Instant) -> Option<Instant> {
        match self.state {
            ConsumerState::Active { changed, .. } if changed >= deadline => Some(changed),
            _ => self.quiet_at(),
        }
    }

    /// Cancels the consumer even if it has credit. Its deliveries stay unacked.
    pub fn cancel(&mut self) {
        if let ConsumerState::Active { prefetch, .. } = self.state {
            self.state = ConsumerState::Cancelling { prefetch };
            let consumer = self.consumer_tag();
            self.connection.send(Method::Cancel { consumer: consumer.as_bytes(), no_wait: false });
        }
    }

    pub fn settle(&mut self, tag: u64, settlement: Settlement) {
        if let ConsumerState::Active { unacked, after_tag, changed, .. } = &mut self.state
            && tag > *after_tag
        {
            (*unacked, *changed) = (unacked.saturating_sub(1), Instant::now());
        }
        self.connection.send(match settlement {
            Settlement::Ack => Method::Ack { tag, multiple: false },
            Settlement::Reject => Method::Reject { tag, requeue: false },
            // From RabbitMQ 4.3 on, a nack is not counted as a failed delivery, and a reject is.
            Settlement::Requeue => Method::Nack { tag, flags: flag::nack::REQUEUE },
        });
    }

    /// The next message and its tag, or `None` when a cancel has taken effect. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<(u64, Message)>, Error> {
        loop {
            self.advance().await?;
            if let Some((tag, message)) = self.connection.assemble()? {
                self.last_tag = tag;
                if let ConsumerState::Active { unacked, changed, .. } = &mut self.state {
                    (*unacked, *changed) = (*unacked + 1, self.last_read);
                }
                return Ok(Some((tag, message)));
            }
            match self.connection.method() {
                Some(Method::CancelOk { .. }) => {
                    self.state = ConsumerState::None;
                    return Ok(None);
                }
                Some(Method::Cancel { .. }) => {
                    let text = "NOT_FOUND - the queue was deleted, its node was lost, or the consumer timed out".into();
                    return Err(Error::Refused { code: code::NOT_FOUND, text });
                }
                _ => {}
            }
        }
    }

    /// How many messages are ready in the queue. There must be no consumer.
    pub async fn count(&mut self) -> Result<u32, Error> {
        self.declare_passively();
        loop {
            self.advance().await?;
            if let Some(Method::DeclareOk { messages, .. }) = self.connection.method() {
                return Ok(messages);
            }
        }
    }

    pub async fn flush(&mut self) -> Result<(), Error> {
        until(Some(Instant::now() + PING_AFTER), self.connection.flush()).await.ok_or(Error::Timeout)?
    }

    /// The broker requeues all unacked messages, in order.
    pub async fn close(self) -> Result<(), Error> {
        self.connection.close().await
    }

    /// Waits for the next frame, and pings the broker meanwhile.
    async fn advance(&mut self) -> Result<(), Error> {
        loop {
            let renews = self.consumer().is_none() && self.kind != Some(QueueType::Quorum);
            let ping_at = match self.pinged {
                None if renews => self.last_read + RENEW_EVERY,
                last => last.unwrap_or(self.last_read) + PING_AFTER,
            };
            if let Some(outcome) = until(Some(ping_at), self.connection.advance()).await {
                self.last_read = Instant::now();
                if self.pinged.take().is_some() {
                    self.unanswered.send_replace(None);
                }
                return outcome;
            }
            self.unanswered.send_modify(|since| *since = since.or(Some(Instant::now())));
            if self.pinged.replace(Instant::now()).is_some() && self.last_read.elapsed() >= MAX_SILENCE {
                return Err(Error::Timeout);
            }
            if renews {
                self.declare_passively();
            } else {
                // This applies only to the next consumer, which sets its own.
                self.connection.send(Method::Qos { size: 0, count: 1, global: false });
            }
        }
    }

    fn consume(&mut self, prefetch: u16) {
        self.consumers += 1;
        self.state = ConsumerState::Active { prefetch, unacked: 0, after_tag: self.last_tag, changed: Instant::now() };
        self.connection.send(Method::Qos { size: 0, count: prefetch, global: false });
        let (consumer, flags, arguments) = (self.consumer_tag(), flag::consume::NO_WAIT, Table::default());
        let consume =
            Method::Consume { ticket: 0, queue: &self.queue, consumer: consumer.as_bytes(), flags, arguments };
        self.connection.send(consume);
    }

    fn consumer_tag(&self) -> String {
        format!("{TAG}-{}", self.consumers)
    }

    fn declare_passively(&mut self) {
        let (flags, arguments) = (flag::declare::PASSIVE, Table::default());
        self.connection.send(Method::Declare { ticket: 0, queue: &self.queue, flags, arguments });
    }
}
