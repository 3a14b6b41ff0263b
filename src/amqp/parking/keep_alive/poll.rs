//! Keeps empty quorum dead-letter queues alive, with a `basic.get` now and then.
//!
//! Such a queue has nothing to lose now. But if it expired while a node was down, and parking declared it again, that
//! node's member of the old queue could come back as the leader of the new one, whose messages would then be lost.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::alarm::Alarm;
use super::hold::Targets;
use crate::amqp::broker::{Connection, Depth, Login};
use crate::amqp::parking::Services;
use crate::amqp::parking::rotation::{Reader, RotationError};
use crate::amqp::parking::services::disconnect;

/// Each poll is a write to the queue's log.
const INTERVAL: Duration = Duration::from_secs(5);
/// Each refusal writes to the broker's log.
const REFUSED_PAUSE: Duration = Duration::from_secs(10 * 60);
/// How long a check of write permission stands.
const RECHECK: Duration = Duration::from_secs(5 * 60);

pub struct Poller {
    services: Services,
    connection: Option<Connection>,
    alarm: Arc<Alarm>,
    /// Until when the user is taken to have write permission.
    checked_until: Option<Instant>,
    /// The queues that have been polled lately, and when each is next due.
    due: HashMap<Box<[u8]>, Instant>,
}

impl Poller {
    pub fn new(services: Services, alarm: Arc<Alarm>) -> Self {
        Self { services, connection: None, alarm, checked_until: None, due: HashMap::new() }
    }

    /// Ends when the sender is dropped.
    pub async fn run(mut self, mut targets: watch::Receiver<Targets>) {
        while targets.changed().await.is_ok() {
            let (Targets { login, empty, .. }, now) = (targets.borrow_and_update().clone(), Instant::now());
            self.due.retain(|_, due| now < *due);
            if empty.is_empty() {
                disconnect(&mut self.connection).await;
            }
            for queue in empty.iter().take_while(|_| targets.has_changed().is_ok()) {
                if self.due.contains_key(queue) {
                    continue;
                }
                let pause = match self.poll(&login, queue).await {
                    Ok(()) => INTERVAL,
                    Err(error) => self.failed(error).await,
                };
                self.due.insert(queue.clone(), Instant::now() + pause);
            }
        }
        disconnect(&mut self.connection).await;
    }

    async fn poll(&mut self, login: &Login, queue: &[u8]) -> Result<(), RotationError> {
        let reader = Reader::quorum(queue, login);
        // The poll may get a message that has just been parked, which must then be put back.
        if self.checked_until < Some(Instant::now()) {
            // No message arrives during an alarm, so the poll is safe then too.
            self.alarm.is_on(&self.services, login).await?;
            self.checked_until = Some(Instant::now() + RECHECK);
        }
        // Parking compares lengths to notice a drop. An alarm keeps it waiting, with the lock.
        let overflow = self.services.overflow(login, queue);
        let no_parking = overflow.try_lock();
        if no_parking.is_err() && !self.alarm.is_on(&self.services, login).await? {
            return Ok(());
        }
        poll(&self.services, &mut self.connection, login, reader).await
    }

    /// Gives how long to leave the queue alone.
    async fn failed(&mut self, error: RotationError) -> Duration {
        tracing::debug!(%error, "cannot keep an empty quorum queue alive");
        disconnect(&mut self.connection).await;
        match error {
            RotationError::MayNotPublish(_) => REFUSED_PAUSE,
            RotationError::Broker(error) if error.is_forbidden() => REFUSED_PAUSE,
            _ => INTERVAL,
        }
    }
}

/// Polls a queue if it is still empty and unused. The connection in `slot` is closed if it publishes, so that no alarm
/// blocks it.
pub async fn poll(
    services: &Services,
    slot: &mut Option<Connection>,
    login: &Login,
    reader: Reader<'_>,
) -> Result<(), RotationError> {
    let connection = services.connect(slot, login, "riprap keep-alive", drop).await?;
    if connection.depth(reader.queue()).await? == Depth::default() && reader.poll(connection).await? {
        disconnect(slot).await;
    }
    Ok(())
}
