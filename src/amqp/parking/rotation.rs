//! Takes messages from a queue to look at them, and puts them back at no cost.
//!
//! A classic queue takes a requeued message back in its old place. A quorum queue counts the requeue toward a
//! delivery limit, which a policy can set unseen. So there a copy goes to the tail, and the original is acked. The
//! order is as before once the whole queue has been *rotated* in this way.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::format;
use super::spool::SpoolError;
use crate::amqp::broker::{Arguments, BATCH, BATCH_BYTES, Confirm, Connection, Error, Login, QueueType};
use crate::amqp::message::Message;
use crate::amqp::wire::Malformed;

/// How many new channels try a copy that the queue refuses.
const ATTEMPTS: usize = 3;
/// Another reader of the queue can hide that acks have been applied.
const ACK_TIMEOUT: Duration = Duration::from_secs(1);
/// The longest quorum queue that riprap rotates as a whole without being asked to.
pub(super) const MAX_ROTATION: u32 = 2000;
/// The most messages that a look holds.
const MAX_LOOK: usize = 10_000;
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// An unsettled message, and its delivery tag.
pub type Taken = (u64, Message);

#[derive(Debug, thiserror::Error)]
pub enum RotationError {
    #[error(transparent)]
    Broker(#[from] Error),
    #[error(
        "it may be a quorum queue, where looking at a message uses up one of its deliveries unless a copy is \
         published in its place; grant write permission on amq.default ({0})"
    )]
    MayNotPublish(Error),
    #[error("it refused {0} copies, so their originals were requeued, which counts toward a delivery limit")]
    Refused(usize),
    #[error(transparent)]
    Spool(#[from] SpoolError),
}

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    queue: &'a [u8],
    user: Option<&'a [u8]>,
    counts_deliveries: bool,
    /// The queue has consumers, which must still see where a message came from.
    is_source: bool,
    waits_for_acks: bool,
    /// The queue was classic a while ago, and has no consumer.
    is_type_old: bool,
}

impl<'a> Reader<'a> {
    /// A reader of a dead-letter queue. Fails, before any message is taken, if none could be put back.
    pub async fn open(connection: &mut Connection, queue: &'a [u8], login: &'a Login) -> Result<Self, RotationError> {
        let arguments = connection.arguments(queue, None).await?;
        Self::with(connection, queue, login, &arguments).await
    }

    /// The same, for a queue whose `arguments` have been read.
    pub(super) async fn with(
        connection: &mut Connection,
        queue: &'a [u8],
        login: &'a Login,
        arguments: &Arguments,
    ) -> Result<Self, RotationError> {
        let reader = Self { counts_deliveries: arguments.may_count_deliveries(), ..Self::quorum(queue, login) };
        reader.check(connection).await?;
        Ok(reader)
    }

    pub(super) fn quorum(queue: &'a [u8], login: &'a Login) -> Self {
        let user = login.user();
        Self { queue, user, counts_deliveries: true, is_source: false, waits_for_acks: true, is_type_old: false }
    }

    /// For a queue that has no consumer, and was classic when its type was last read.
    pub(super) fn classic(queue: &'a [u8], login: &'a Login) -> Self {
        Self { counts_deliveries: false, is_type_old: true, ..Self::quorum(queue, login) }
    }

    /// The reader to put back what this one has taken. Somebody may have declared the queue again as a quorum queue,
    /// which counts a taken message as a consumer. Asking for the type writes to the broker's log, so that comes last.
    pub(super) async fn checked(self, connection: &mut Connection) -> Result<Self, Error> {
        let is_quorum = self.is_type_old
            && self.consumers(connection).await? > 0
            && connection.queue_type(self.queue).await? != Some(QueueType::Classic);
        Ok(Self { counts_deliveries: self.counts_deliveries || is_quorum, is_type_old: false, ..self })
    }

    /// Its owner must call [`Self::await_consumers`] before the connection closes.
    pub(super) fn without_waiting_for_acks(self) -> Self {
        Self { waits_for_acks: false, ..self }
    }

    pub(super) fn queue(&self) -> &'a [u8] {
        self.queue
    }

    pub(super) fn of_source(self) -> Self {
        Self { is_source: true, ..self }
    }

    /// Whether a message that is put back goes to the tail.
    pub fn rotates(&self) -> bool {
        self.counts_deliveries
    }

    pub(super) async fn check(&self, connection: &mut Connection) -> Result<(), RotationError> {
        if self.counts_deliveries { check_publishing(connection).await } else { Ok(()) }
    }

    /// Takes up to `most` messages, and no more than a batch.
    pub async fn take(&self, connection: &mut Connection, most: u32) -> Result<Vec<Taken>, Error> {
        self.take_up_to(connection, (most as usize).min(BATCH), BATCH_BYTES).await
    }

    pub(super) async fn take_up_to(
        &self,
        connection: &mut Connection,
        most: usize,
        most_bytes: usize,
    ) -> Result<Vec<Taken>, Error> {
        let (mut taken, mut bytes) = (Vec::new(), 0);
        while taken.len() < most
            && bytes < most_bytes
            && let Some(next) = connection.get(self.queue).await?
        {
            bytes += next.1.header().len() + next.1.body().len();
            taken.push(next);
        }
        Ok(taken)
    }

    /// A classic queue's messages stay unsettled, so that the next ones can be taken. They return to their places
    /// when the connection closes.
    pub async fn put_back(&self, connection: &mut Connection, taken: &[Taken]) -> Result<(), RotationError> {
        if self.counts_deliveries {
            self.replace(connection, taken.iter().collect(), None).await?;
        }
        Ok(())
    }

    /// Publishes copies, and acks each original but the one to `hold`. After an error, nothing is held.
    pub(super) async fn replace(
        &self,
        connection: &mut Connection,
        taken: Vec<&Taken>,
        hold: Option<u64>,
    ) -> Result<(), RotationError> {
        let stored = self.append(connection, &Vec::from_iter(taken.iter().map(|(_, message)| message))).await?;
        let hold = hold.filter(|_| !stored.contains(&false));
        let mut acks = Vec::new();
        for (&(tag, _), &is_stored) in taken.into_iter().zip(&stored) {
            if !is_stored {
                connection.requeue(tag);
            } else if Some(tag) != hold {
                acks.push(tag);
            }
        }
        self.ack(connection, &acks).await?;
        match stored.iter().filter(|&&is_stored| !is_stored).count() {
            0 => Ok(()),
            refused => Err(RotationError::Refused(refused)),
        }
    }

    /// Acks, and waits until a quorum queue has applied the acks. A channel holds acks back from a busy quorum queue,
    /// and a close would discard them.
    pub(super) async fn ack(&self, connection: &mut Connection, tags: &[u64]) -> Result<(), Error> {
        let must_wait = self.waits_for_acks && self.counts_deliveries && !tags.is_empty();
        let before = if must_wait { self.consumers(connection).await? } else { 0 };
        tags.iter().for_each(|&tag| connection.ack(tag));
        connection.sync().await?;
        if before > 0 {
            self.await_consumers(connection, before.saturating_sub(tags.len()), ACK_TIMEOUT).await?;
        }
        Ok(())
    }

    /// Waits until the queue has no more consumers than `goal`, or has lost none for `timeout`.
    pub(super) async fn await_consumers(
        &self,
        connection: &mut Connection,
        goal: usize,
        timeout: Duration,
    ) -> Result<(), Error> {
        let (mut lowest, mut end) = (usize::MAX, Instant::now() + timeout);
        while lowest > goal && Instant::now() < end {
            match self.consumers(connection).await? {
                now if now < lowest => (lowest, end) = (now, Instant::now() + timeout),
                _ => sleep(POLL_INTERVAL).await,
            }
        }
        Ok(())
    }

    /// In a quorum queue, each message that a `basic.get` holds counts as a consumer.
    async fn consumers(&self, connection: &mut Connection) -> Result<usize, Error> {
        match connection.depth(self.queue).await {
            Err(error) if error.is_channel_error() => Ok(0),
            other => other.map(|depth| depth.consumers as usize),
        }
    }

    /// Publishes copies to the tail, and says of each whether the broker stored it.
    pub(super) async fn append(&self, connection: &mut Connection, messages: &[&Message]) -> Result<Vec<bool>, Error> {
        let mut stored = vec![false; messages.len()];
        for _ in 0..ATTEMPTS {
            let mut sent = Vec::new();
            for (message, is_stored) in messages.iter().zip(&mut stored).filter(|(_, is_stored)| !**is_stored) {
                let Ok(header) = self.copy(message) else { continue };
                match connection.publish(self.queue, &header, message.body()).await {
                    Ok(()) => sent.push(is_stored),
                    Err(Error::HeaderTooLarge(_)) => {}
                    Err(error) => return Err(error),
                }
            }
            let confirms = connection.confirms().await?;
            sent.into_iter().zip(&confirms).for_each(|(is_stored, &confirm)| *is_stored = confirm == Confirm::Acked);
            if !confirms.contains(&Confirm::Nacked) {
                break;
            }
            connection.renew_publisher().await?;
        }
        Ok(stored)
    }

    fn copy(&self, message: &Message) -> Result<Vec<u8>, Malformed> {
        if self.is_source {
            format::returned(message, self.queue, self.user, Duration::ZERO, None)
        } else {
            format::rotated(message, self.user)
        }
    }

    /// Copies up to `most` of the oldest messages in a queue of this length, or more to make up `least_bytes`, and
    /// leaves the queue as it was.
    pub(super) async fn look(
        &self,
        connection: &mut Connection,
        most: u32,
        least_bytes: usize,
        length: u32,
    ) -> Result<Vec<Message>, RotationError> {
        let mut taken = self.take(connection, most.min(length)).await?;
        let mut bytes: usize = taken.iter().map(|(_, message)| message.body().len()).sum();
        while bytes < least_bytes
            && taken.len() < MAX_LOOK.min(length as usize)
            && let Some(next) = connection.get(self.queue).await?
        {
            bytes += next.1.body().len();
            taken.push(next);
        }
        let reader = self.checked(connection).await?;
        if reader.counts_deliveries {
            reader.put_back(connection, &taken).await?;
            reader.rotate(connection, length - taken.len() as u32).await?;
        } else {
            taken.iter().for_each(|&(tag, _)| connection.requeue(tag));
            connection.sync().await?;
            // The queue applies requeues in its own time, and a length read before that would hide a drop.
            let end = Instant::now() + ACK_TIMEOUT;
            while connection.count(self.queue).await? < length && Instant::now() < end {
                sleep(POLL_INTERVAL).await;
            }
        }
        Ok(taken.into_iter().map(|(_, message)| message).collect())
    }

    /// Rotates `count` messages, a batch at a time.
    pub(super) async fn rotate(&self, connection: &mut Connection, mut count: u32) -> Result<(), RotationError> {
        while self.counts_deliveries && count > 0 {
            let taken = self.take(connection, count).await?;
            self.put_back(connection, &taken).await?;
            count = if taken.is_empty() { 0 } else { count - taken.len() as u32 };
        }
        Ok(())
    }

    /// Restarts the expiry timer of a quorum queue that was empty a moment ago. Says whether it had to publish.
    pub(super) async fn poll(&self, connection: &mut Connection) -> Result<bool, RotationError> {
        let taken = self.take(connection, 1).await?;
        if taken.is_empty() { Ok(false) } else { self.put_back_in_order(connection, &taken).await.map(|()| true) }
    }

    /// Puts back a quorum queue's first messages, and rotates the others unless there are too many.
    pub(super) async fn put_back_in_order(
        &self,
        connection: &mut Connection,
        taken: &[Taken],
    ) -> Result<(), RotationError> {
        let others = connection.count(self.queue).await?;
        self.put_back(connection, taken).await?;
        if others <= MAX_ROTATION { self.rotate(connection, others).await } else { Ok(()) }
    }
}

/// Fails if the user could not put a quorum queue's messages back.
pub(super) async fn check_publishing(connection: &mut Connection) -> Result<(), RotationError> {
    let explain = |error: Error| if error.is_forbidden() { RotationError::MayNotPublish(error) } else { error.into() };
    connection.check_publishing().await.map_err(explain)
}
