//! Guards a dead-letter queue that a policy may have given a length limit, at which it drops its oldest message and
//! still confirms the new one. Only the lengths before and after a publish show that.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::Lock;
use super::rotation::{MAX_ROTATION, Reader, RotationError};
use crate::amqp::broker::{Connection, Error};
use crate::amqp::message::Message;

/// A length that is the same after this long shows that no replay is running.
const QUIET: Duration = Duration::from_secs(2);
/// The largest body that is kept between publishes.
const MAX_KEPT: usize = 1 << 20;
/// Another replica that only checks the length has the lock for less than this.
const LOCK_WAIT: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Overflow {
    /// A length, and how many publishes in a row have left the queue at it.
    stalls: (u32, u32),
    may_not_read: bool,
    /// A quorum queue's oldest message, which takes a rotation to read, and the queue's length when last seen.
    head: Option<(Arc<Message>, u32)>,
}

impl Overflow {
    /// One stall is not enough: somebody may have removed a message at that moment.
    pub fn is_full(&self, length: u32) -> bool {
        matches!(self.stalls, (at, 2..) if at == length)
    }

    /// A copy of the oldest message in a queue of this length, which keeps its order.
    pub async fn copy_head(
        &mut self,
        connection: &mut Connection,
        reader: Reader<'_>,
        length: u32,
    ) -> Result<Option<Arc<Message>>, Error> {
        self.head.take_if(|(_, at)| length < *at);
        if let Some((head, at)) = &mut self.head {
            *at = length;
            return Ok(Some(head.clone()));
        } else if self.may_not_read || length == 0 || reader.rotates() && length > MAX_ROTATION {
            return Ok(None);
        }
        match reader.check(connection).await {
            Err(RotationError::Broker(error) | RotationError::MayNotPublish(error)) => return Err(error),
            Ok(()) | Err(RotationError::Refused(_) | RotationError::Spool(_)) => {}
        }
        // While another reader rotates the queue, its first message keeps changing.
        let lock = if reader.rotates() { lock(connection, reader.queue()).await? } else { None };
        if reader.rotates() && lock.is_none() {
            return Ok(None);
        }
        let oldest = reader.look(connection, 1, 0, length).await;
        if let Some(lock) = lock {
            lock.release(connection).await?;
        }
        let head = match oldest {
            Ok(heads) => heads.into_iter().next().map(Arc::new),
            Err(RotationError::Broker(error)) if error.is_forbidden() => {
                self.may_not_read = true;
                return connection.reopen_deliveries().await.map(|()| None);
            }
            Err(RotationError::Broker(error)) => return Err(error),
            Err(_) => None,
        };
        self.head = head.clone().filter(|it| reader.rotates() && it.body().len() <= MAX_KEPT).map(|it| (it, length));
        Ok(head)
    }

    /// Whether the one message just confirmed has pushed another out of a queue that had `before` messages.
    pub async fn has_dropped(&mut self, connection: &mut Connection, queue: &[u8], before: u32) -> Result<bool, Error> {
        let mut is_stalled = before > 0 && connection.count(queue).await? == before;
        if is_stalled {
            sleep(QUIET).await;
            is_stalled = connection.count(queue).await? == before;
        }
        if is_stalled {
            self.stalls = (before, if self.stalls.0 == before { self.stalls.1 + 1 } else { 1 });
            self.head = None;
            return Ok(true);
        }
        self.stalls = (0, 0);
        Ok(false)
    }
}

async fn lock(connection: &mut Connection, queue: &[u8]) -> Result<Option<Lock>, Error> {
    if let Some(lock) = Lock::try_read(connection, queue).await? {
        return Ok(Some(lock));
    }
    sleep(LOCK_WAIT).await;
    Lock::try_read(connection, queue).await
}
