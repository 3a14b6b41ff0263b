//! Moves parked messages back to their queue, no faster than the queue has room for them.
//!
//! A message that the queue may drop is never only in memory. If the replay sent it, its original stays unsettled in
//! the dead-letter queue. Otherwise it is in a [`Backup`].

use std::collections::BTreeSet;
use std::mem;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use tokio::time::{sleep, sleep_until};

use super::backup::{Backup, BackupError};
use super::heads::{Head, Heads, MAX_HEADS};
use super::pace::Pace;
use super::room::{Room, Step};
use super::rotation::{Reader, RotationError, Taken};
use super::scan::Scan;
use super::{Lock, format};
use crate::amqp::broker::{BATCH, BATCH_BYTES, Confirm, Connection, Depth, Error, Login, QueueType};
use crate::amqp::message::Message;

const POLL_INTERVAL: Duration = Duration::from_millis(5);
const LOCK_INTERVAL: Duration = Duration::from_millis(500);

pub struct ReplayOptions<'a> {
    pub from: &'a [u8],
    pub to: &'a [u8],
    pub login: &'a Login,
    /// Which messages to move.
    pub selects: &'a (dyn Fn(&Message) -> bool + Sync),
    /// The most to move.
    pub limit: u32,
    /// Leaves the copies where they are.
    pub keep: bool,
    /// The operator knows that the queue has room.
    pub has_room: bool,
    /// The most messages a second.
    pub rate: Option<NonZeroU32>,
    /// Counts the replay in each message's headers.
    pub is_automatic: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error(transparent)]
    Broker(#[from] Error),
    #[error(transparent)]
    Rotation(#[from] RotationError),
    #[error(transparent)]
    Backup(#[from] BackupError),
    #[error("that queue does not exist; declare it first")]
    NoQueue,
    #[error("the queue is full; replay again once it has drained")]
    Full,
    #[error("a message is larger than the queue's x-max-length-bytes of {0}, so the queue would drop it")]
    TooLarge(usize),
    #[error("the queue is not draining, and may have a length limit; replay again later, or pass --has-room")]
    NotDraining,
    #[error("cannot tell whether the queue has room ({0}); if it has, pass --has-room")]
    Unknown(Error),
    #[error("cannot tell whether the queue has room without {0}; start its consumers, or pass --has-room")]
    CannotProbe(&'static str),
    #[error("the queue dropped {0} messages, and the dead-letter queue would not take them back")]
    NotParked(usize),
    #[error("{0}; the messages that the queue may have dropped are in {1}, which `riprap dlq import` can park")]
    BackedUp(Box<Self>, Backup),
}

impl ReplayError {
    /// Whether the connection can no longer be used.
    fn is_fatal(&self) -> bool {
        matches!(self, Self::Broker(error) if !error.is_recoverable())
            || matches!(self, Self::Rotation(RotationError::Broker(_)))
    }
}

/// A message from the dead-letter queue, and whether it is to be replayed.
type Candidate = (Taken, bool);

pub struct Replay<'a> {
    options: ReplayOptions<'a>,
    parked: Scan<'a>,
    pace: Pace,
    room: Option<Room>,
    needs_lock: bool,
    heads: Heads,
    /// The tags of the parked messages that have been replayed, and have yet to be removed.
    originals: BTreeSet<u64>,
    /// The `heads` that were read from the queue.
    backup: Option<Backup>,
    /// How many of those it has dropped that are not parked.
    unparked: usize,
    /// A copy of one of the queue's messages would be dead-lettered under another key.
    dead_letters_by_key: bool,
    /// How many messages have been taken to be replayed.
    selected: u32,
    /// How many of those are still parked, and will be read again.
    to_skip: u32,
    replayed: u32,
    displaced: u32,
}

impl<'a> Replay<'a> {
    /// The caller should have the dead-letter queue's [read lock](Lock::try_read).
    pub async fn new(connection: &mut Connection, options: ReplayOptions<'a>) -> Result<Self, ReplayError> {
        let parked = Scan::open(connection, options.from, options.login).await?;
        let (mut room, mut dead_letters_by_key, mut has_priorities) = (None, false, false);
        if !options.has_room {
            depth(connection, options.to).await?;
            let queue = connection.arguments(options.to, None).await?;
            let limit = queue.number("x-max-length").and_then(|limit| limit.try_into().ok());
            let is_safe = queue.never_drops_head() || queue.queue_type() == Some(QueueType::Stream);
            (dead_letters_by_key, has_priorities) = (queue.dead_letters_by_key(), queue.may_have_priorities());
            let byte_limit = queue.number("x-max-length-bytes").and_then(|limit| limit.try_into().ok());
            room = Some(Room::new(limit, is_safe, Instant::now()).with_byte_limit(byte_limit));
        }
        Ok(Self {
            needs_lock: room.is_some(),
            pace: Pace::new(options.rate, Instant::now()),
            options,
            parked,
            room,
            heads: Heads::new(has_priorities),
            originals: BTreeSet::new(),
            backup: None,
            unparked: 0,
            dead_letters_by_key,
            selected: 0,
            to_skip: 0,
            replayed: 0,
            displaced: 0,
        })
    }

    pub fn is_done(&self) -> bool {
        self.selected >= self.options.limit || self.parked.is_done()
    }

    /// How many parked messages have been read, and how many there are in all.
    pub fn progress(&self) -> (u32, u32) {
        self.parked.progress()
    }

    /// How many messages have reached the queue, and have not been dropped from it.
    pub fn replayed(&self) -> u32 {
        self.replayed
    }

    /// How many of the queue's own messages it dropped to make room. They are now parked.
    pub fn displaced(&self) -> u32 {
        self.displaced
    }

    /// Moves a batch, or waits a moment for room. Between steps, each message is in one queue or in both.
    pub async fn step(&mut self, connection: &mut Connection) -> Result<(), ReplayError> {
        if self.needs_lock {
            match Lock::try_replay(connection, self.options.to).await? {
                Some(_held_until_the_close) => self.needs_lock = false,
                None => sleep(LOCK_INTERVAL).await,
            }
            return Ok(());
        }
        let (began, before) = (Instant::now(), self.selected);
        if began < self.pace.next() {
            sleep_until(self.pace.next().into()).await;
            return Ok(());
        }
        if self.parked.is_overdue() {
            self.forget_heads(connection).await?;
            if self.parked.rewind(connection).await? && self.options.keep {
                self.to_skip = self.selected;
            }
        }
        let outcome = self.fill(connection).await;
        self.pace.sent(self.selected - before, began);
        outcome
    }

    async fn fill(&mut self, connection: &mut Connection) -> Result<(), ReplayError> {
        let Some(room) = &mut self.room else { return self.move_batch(connection, BATCH as u32).await };
        let depth = depth(connection, self.options.to).await?;
        match room.next(depth, Instant::now()) {
            Step::Publish(count) => {
                self.forget_heads(connection).await?;
                self.move_batch(connection, count).await?;
            }
            Step::Probe(most) => self.probe(connection, depth, most).await?,
            Step::Watch => sleep(POLL_INTERVAL).await,
            Step::Wait => {
                self.forget_heads(connection).await?;
                sleep(POLL_INTERVAL).await;
            }
            Step::Full => return Err(ReplayError::Full),
            Step::NotDraining => return Err(ReplayError::NotDraining),
        }
        Ok(())
    }

    /// Whether [`Self::finish`] must read the rest of the dead-letter queue.
    pub fn is_out_of_order(&self) -> bool {
        self.parked.is_out_of_order()
    }

    /// Must be given the `outcome` of the last step. Parks what the queue may have dropped, and leaves the dead-letter
    /// queue in order. `report` is given the progress of a rotation.
    pub async fn finish(
        &mut self,
        connection: &mut Connection,
        mut outcome: Result<(), ReplayError>,
        report: impl FnMut((u32, u32)),
    ) -> Result<(), ReplayError> {
        if !outcome.as_ref().is_err_and(ReplayError::is_fatal) {
            outcome = self.forget_heads(connection).await.and(outcome);
            outcome = outcome.and(self.parked.finish(connection, report).await.map_err(Into::into));
        }
        outcome.map_err(|error| match self.backup.take() {
            Some(backup) => ReplayError::BackedUp(error.into(), backup),
            None => error,
        })
    }

    /// Takes up to `most` messages to replay, with the others that lie between them, and no more than a batch.
    async fn take(&mut self, connection: &mut Connection, most: u32) -> Result<Vec<Candidate>, RotationError> {
        let goal = self.selected + most.min(self.options.limit - self.selected).min(self.pace.batch_size());
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while self.selected < goal && batch.len() < BATCH && bytes < BATCH_BYTES && !self.parked.is_done() {
            let most = (goal - self.selected).min((BATCH - batch.len()) as u32);
            for (tag, message) in self.parked.next(connection, most).await? {
                let matches = (self.options.selects)(&message);
                let is_selected = matches && self.to_skip == 0;
                self.to_skip -= u32::from(matches && !is_selected);
                self.selected += u32::from(is_selected);
                bytes += message.header().len() + message.body().len();
                batch.push(((tag, message), is_selected));
            }
        }
        Ok(batch)
    }

    async fn put_back(&mut self, connection: &mut Connection, batch: Vec<Candidate>) -> Result<(), RotationError> {
        self.parked.keep(connection, &Vec::from_iter(batch.into_iter().map(|(taken, _)| taken))).await
    }

    /// Publishes into room that is known.
    async fn move_batch(&mut self, connection: &mut Connection, most: u32) -> Result<(), ReplayError> {
        let batch = self.take(connection, most).await?;
        let largest = selected(&batch).map(|message| message.body().len()).max().unwrap_or(0);
        if let Some(limit) = self.room.as_ref().and_then(|room| room.limit_below(largest)) {
            self.put_back(connection, batch).await?;
            return Err(ReplayError::TooLarge(limit));
        }
        let (_, obstacle) = self.publish(connection, batch).await?;
        self.remove_originals(connection).await?;
        obstacle.map_or(Ok(()), Err)
    }

    /// Returns the parked messages whose copies the queue has confirmed, and why the replay cannot go on, if it cannot.
    /// It fails only if the connection has.
    async fn publish(
        &mut self,
        connection: &mut Connection,
        batch: Vec<Candidate>,
    ) -> Result<(Vec<Taken>, Option<ReplayError>), ReplayError> {
        let (confirms, failure) = send(connection, &self.options, &batch).await;
        let (mut stored, mut staying, mut each) = (Vec::new(), Vec::new(), confirms.iter());
        for ((tag, message), is_selected) in batch {
            let is_stored = is_selected && each.next() == Some(&Confirm::Acked);
            if is_stored && !self.options.keep {
                self.originals.insert(tag);
                stored.push((tag, message));
            } else {
                stored.extend(is_stored.then(|| (tag, message.with_header(message.header()))));
                staying.push((tag, message));
            }
        }
        self.replayed += stored.len() as u32;
        self.room.iter_mut().for_each(|room| room.published(stored.len() as u32));
        let obstacle = match failure {
            Some(error) if !error.is_recoverable() => return Err(error.into()),
            Some(error) => Some(error.into()),
            None if confirms.contains(&Confirm::Returned) => Some(ReplayError::NoQueue),
            None => confirms.contains(&Confirm::Nacked).then_some(ReplayError::Full),
        };
        match self.parked.keep(connection, &staying).await.map_err(ReplayError::from) {
            Err(error) if error.is_fatal() => Err(error),
            kept => Ok((stored, kept.err().or(obstacle))),
        }
    }

    /// Removes the originals of the replayed messages, except of those that the queue may yet drop.
    async fn remove_originals(&mut self, connection: &mut Connection) -> Result<(), Error> {
        let mut safe = mem::take(&mut self.originals);
        self.originals = self.heads.at_risk().filter(|tag| safe.remove(tag)).collect();
        self.parked.remove(connection, &Vec::from_iter(safe)).await
    }

    /// Publishes into room that is not known, and parks whatever the queue drops.
    async fn probe(&mut self, connection: &mut Connection, before: Depth, most: u32) -> Result<(), ReplayError> {
        if !self.heads.are_current(before.ready) {
            self.copy_heads(connection, before.ready, 0).await?;
            // The next step looks at the length again.
            return Ok(());
        }
        let batch = self.take(connection, most.min(self.heads.batch_size())).await?;
        let covered = self.cover(connection, &batch, before.ready).await;
        if covered.is_err() || selected(&batch).next().is_none() {
            self.put_back(connection, batch).await?;
            return covered;
        }
        let (sent, obstacle) = self.publish(connection, batch).await?;
        let (after, obstacle) = match depth(connection, self.options.to).await {
            Ok(after) => (after, obstacle),
            Err(error) if error.is_fatal() => return Err(error),
            // It may have dropped any of them.
            Err(error) => (Depth::default(), Some(error)),
        };
        self.room.iter_mut().for_each(|room| room.probed(after.ready, Instant::now()));
        let dropped = self.heads.published(sent, before, after);
        let obstacle = obstacle.or((!dropped.is_empty()).then_some(ReplayError::Full));
        self.park_again(connection, dropped).await?;
        self.remove_originals(connection).await?;
        obstacle.map_or(Ok(()), Err)
    }

    /// Under a limit on bytes, one message can displace many.
    async fn cover(&mut self, connection: &mut Connection, batch: &[Candidate], ready: u32) -> Result<(), ReplayError> {
        let bytes = selected(batch).map(|message| message.body().len()).sum();
        if !self.heads.cover(bytes, ready) {
            self.copy_heads(connection, ready, 2 * bytes).await?;
        }
        let cause = "copying too many of its messages, which are much smaller than the parked ones";
        self.heads.cover(bytes, ready).then_some(()).ok_or(ReplayError::CannotProbe(cause))
    }

    async fn forget_heads(&mut self, connection: &mut Connection) -> Result<(), ReplayError> {
        let doubtful = self.heads.take_doubtful();
        self.heads.replace(Vec::new(), 0);
        self.park_again(connection, doubtful).await?;
        self.backup.take_if(|_| self.unparked == 0).into_iter().for_each(Backup::remove);
        Ok(self.remove_originals(connection).await?)
    }

    /// Looks at the queue's oldest messages, and leaves the queue as it was.
    async fn copy_heads(&mut self, connection: &mut Connection, ready: u32, bytes: usize) -> Result<(), ReplayError> {
        self.forget_heads(connection).await?;
        let ReplayOptions { from, to, login, .. } = self.options;
        let reader = Reader::open(connection, to, login).await?.of_source();
        if reader.rotates() && self.dead_letters_by_key && self.replayed < ready {
            return Err(ReplayError::CannotProbe("changing the key under which its messages are dead-lettered"));
        }
        match reader.look(connection, MAX_HEADS as u32, bytes, ready).await {
            Ok(oldest) => {
                if !oldest.is_empty() {
                    let copies = oldest.iter().map(|message| displaced(message, to)).collect::<Result<Vec<_>, _>>()?;
                    self.backup = Some(Backup::write(from, &copies)?);
                }
                self.heads.replace(oldest, ready);
                Ok(())
            }
            Err(RotationError::Broker(error)) => {
                // A refused `get` has closed the channel.
                if error.is_channel_error() {
                    connection.reopen_deliveries().await?;
                }
                Err(ReplayError::Unknown(error))
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn park_again(&mut self, connection: &mut Connection, dropped: Vec<Head>) -> Result<(), ReplayError> {
        let (mut originals, mut others) = (Vec::new(), Vec::new());
        for Head { message, number, .. } in dropped {
            if let Some(tag) = number {
                self.replayed -= 1;
                originals.extend(self.originals.take(&tag).map(|tag| (tag, message)));
            } else {
                others.push(message);
            }
        }
        self.unparked += others.len();
        let copies = others.iter().map(|it| displaced(it, self.options.to)).collect::<Result<Vec<_>, _>>()?;
        let stored = if copies.is_empty() { Vec::new() } else { self.parked.append(connection, &copies).await? };
        let parked = stored.iter().filter(|&&is_stored| is_stored).count();
        self.unparked -= parked;
        self.displaced += parked as u32;
        self.parked.keep(connection, &originals).await?;
        match copies.len() - parked {
            0 => Ok(()),
            refused => Err(ReplayError::NotParked(refused)),
        }
    }
}

/// The copy to park of a message that has been pushed out of `queue`.
fn displaced(message: &Message, queue: &[u8]) -> Result<Message, Error> {
    Ok(message.with_header(&format::displaced(message, queue)?))
}

fn selected(batch: &[Candidate]) -> impl Iterator<Item = &Message> {
    batch.iter().filter_map(|((_, message), is_selected)| is_selected.then_some(message))
}

async fn depth(connection: &mut Connection, queue: &[u8]) -> Result<Depth, ReplayError> {
    connection.depth(queue).await.map_err(|error| match error {
        _ if error.is_no_queue() => ReplayError::NoQueue,
        _ if error.is_forbidden() => ReplayError::Unknown(error),
        _ => error.into(),
    })
}

/// Publishes the selected messages up to its first failure, and returns the confirms in order.
async fn send(
    connection: &mut Connection,
    options: &ReplayOptions<'_>,
    batch: &[Candidate],
) -> (Vec<Confirm>, Option<Error>) {
    let (queue, mut failure) = (options.to, None);
    let rewrite = if options.is_automatic { format::replayed_automatically } else { format::replayed };
    for message in selected(batch) {
        failure = match rewrite(message, queue) {
            Ok(header) => connection.publish(queue, &header, message.body()).await.err(),
            Err(malformed) => Some(malformed.into()),
        };
        if failure.is_some() {
            break;
        }
    }
    match connection.confirms().await {
        Ok(confirms) => (confirms, failure),
        Err(error) => (Vec::new(), Some(error)),
    }
}
