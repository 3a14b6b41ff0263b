//! Adds messages to a dead-letter queue as they are, and notices if the queue drops older ones to make room.
//!
//! A message that the queue may drop is never only in memory. It is in the import's input, or in a [`Backup`].

use super::backup::{Backup, BackupError};
use super::dead_letter_queue;
use super::format;
use super::heads::{Heads, MAX_HEADS};
use super::rotation::{RotationError, Taken};
use super::scan::Scan;
use super::spool::Spool;
use crate::amqp::broker::{BATCH, Confirm, Connection, Depth, Error, Login};
use crate::amqp::message::Message;

/// The most of the queue's oldest messages that are copied, however small they are.
const MAX_COPIES: usize = 100_000;

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error(transparent)]
    Broker(#[from] Error),
    #[error(transparent)]
    Rotation(#[from] RotationError),
    #[error(transparent)]
    Backup(#[from] BackupError),
    #[error("the broker would not store a message; the queue may be full")]
    NotStored,
    #[error("the queue is at a length limit, and dropped {0} of its oldest messages")]
    Dropped(usize),
    #[error("the queue's messages are too small to check that it drops none for these; replay or purge some first")]
    CannotCheck,
}

pub struct Import<'a> {
    queue: &'a [u8],
    login: &'a Login,
    /// `None` if the queue refuses what it has no room for.
    heads: Option<Heads>,
    /// The numbers of the messages that were taken from the spool, and not confirmed.
    unconfirmed: Vec<u64>,
    imported: u32,
    /// The `heads` that were read from the queue, or the messages that it has dropped.
    backup: Option<Backup>,
    /// A publish has not been shown to have left every older message in the queue.
    may_have_dropped: bool,
}

impl<'a> Import<'a> {
    /// Declares the dead-letter queue of `source`, as parking would.
    pub async fn declare(connection: &mut Connection, queue: &[u8], source: &[u8]) -> Result<(), Error> {
        let arguments = dead_letter_queue::arguments(&connection.arguments(source, None).await?);
        connection.declare(queue, arguments.as_table()).await.map(drop)
    }

    /// The caller should have the queue's [read lock](super::Lock::try_read).
    pub async fn new(connection: &mut Connection, queue: &'a [u8], login: &'a Login) -> Result<Self, ImportError> {
        let arguments = connection.arguments(queue, None).await?;
        let mut import = Self {
            queue,
            login,
            heads: None,
            unconfirmed: Vec::new(),
            imported: 0,
            backup: None,
            may_have_dropped: false,
        };
        // The keep-alive task counts as a consumer. With any other, the length says nothing about drops.
        if !arguments.never_drops_head() && connection.depth(queue).await?.consumers <= 1 {
            import.heads = Some(Heads::new(arguments.may_have_priorities()));
            import.copy_heads(connection, 0).await?;
        }
        Ok(import)
    }

    pub fn imported(&self) -> u32 {
        self.imported
    }

    /// After a failure: the numbers of the messages that have left the spool, and that the broker has not confirmed.
    pub fn unconfirmed(&self) -> &[u64] {
        &self.unconfirmed
    }

    /// Returns the file that has the messages which the queue may have dropped, if there are any.
    pub fn finish(mut self) -> Option<Backup> {
        self.backup.take_if(|_| !self.may_have_dropped).into_iter().for_each(Backup::remove);
        self.backup
    }

    /// Imports one batch.
    pub async fn step(&mut self, connection: &mut Connection, spool: &mut Spool) -> Result<(), ImportError> {
        let most = self.heads.as_ref().map_or(BATCH, |heads| heads.batch_size() as usize);
        let batch = spool.take(most).map_err(RotationError::from)?;
        self.unconfirmed = batch.iter().map(|&(number, _)| number).collect();
        let mut before = self.length(connection).await?;
        // Under a limit on bytes, one message can displace many.
        let bytes = batch.iter().map(|(_, message)| message.body().len()).sum();
        if self.heads.as_ref().is_some_and(|it| !it.are_current(before.ready) || !it.cover(bytes, before.ready)) {
            self.copy_heads(connection, 2 * bytes).await?;
            before = self.length(connection).await?;
            if self.heads.as_ref().is_some_and(|it| !it.cover(bytes, before.ready)) {
                return Err(ImportError::CannotCheck);
            }
        }
        self.may_have_dropped = true;
        let stored = self.publish(connection, batch).await?;
        let after = self.length(connection).await?;
        if let Some(heads) = &mut self.heads {
            let dropped =
                Vec::from_iter(heads.published(stored, before, after).into_iter().chain(heads.take_doubtful()));
            if !dropped.is_empty() {
                self.back_up(dropped.iter().map(|head| &head.message))?;
                return Err(ImportError::Dropped(dropped.len()));
            }
        }
        self.may_have_dropped = false;
        self.unconfirmed.is_empty().then_some(()).ok_or(ImportError::NotStored)
    }

    /// Copies the oldest messages, with at least `least_bytes` in their bodies, and leaves the queue as it was.
    async fn copy_heads(&mut self, connection: &mut Connection, least_bytes: usize) -> Result<(), ImportError> {
        let (mut scan, mut oldest, mut bytes) = (Scan::open(connection, self.queue, self.login).await?, Vec::new(), 0);
        while !scan.is_done() && (oldest.is_empty() || bytes < least_bytes && oldest.len() < MAX_COPIES) {
            let taken = scan.next(connection, MAX_HEADS as u32).await?;
            scan.keep(connection, &taken).await?;
            bytes += taken.iter().map(|(_, message)| message.body().len()).sum::<usize>();
            oldest.extend(taken.into_iter().map(|(_, message)| message));
        }
        scan.finish(connection, drop).await?;
        if !oldest.is_empty() {
            self.back_up(&oldest)?;
        }
        if let Some(heads) = &mut self.heads {
            heads.replace(oldest, scan.progress().1);
        }
        Ok(())
    }

    fn back_up<'m>(&mut self, messages: impl IntoIterator<Item = &'m Message>) -> Result<(), BackupError> {
        self.backup.replace(Backup::write(self.queue, messages)?).into_iter().for_each(Backup::remove);
        Ok(())
    }

    async fn length(&self, connection: &mut Connection) -> Result<Depth, Error> {
        let ready = if self.heads.is_some() { connection.count(self.queue).await? } else { 0 };
        Ok(Depth { ready, consumers: 0 })
    }

    /// Returns the messages that the broker has confirmed.
    async fn publish(&mut self, connection: &mut Connection, batch: Vec<Taken>) -> Result<Vec<Taken>, Error> {
        for (_, message) in &batch {
            connection.publish(self.queue, &format::imported(message, self.login.user())?, message.body()).await?;
        }
        let confirms = connection.confirms().await?;
        let (stored, refused): (Vec<_>, Vec<_>) =
            batch.into_iter().zip(confirms).partition(|(_, confirm)| *confirm == Confirm::Acked);
        self.unconfirmed = refused.iter().map(|((number, _), _)| *number).collect();
        self.imported += stored.len() as u32;
        Ok(stored.into_iter().map(|(taken, _)| taken).collect())
    }
}
