//! Makes the users of a queue take turns, in any number of processes.
//!
//! The lock is an exclusive queue, so it ends with its connection. A user who may not declare it goes on without.

use crate::amqp::broker::{Connection, Error};
use crate::amqp::wire::MAX_NAME;

/// It is held until it is released, or its connection closes.
pub struct Lock(Option<Vec<u8>>);

impl Lock {
    /// For a dead-letter queue. Two readers at once would hide messages from each other, and leave a quorum queue out of
    /// order. `None` if another connection has the lock.
    pub async fn try_read(connection: &mut Connection, queue: &[u8]) -> Result<Option<Self>, Error> {
        Self::try_take(connection, [queue, b".read-lock"].concat()).await
    }

    /// For the queue that a replay fills. Two replays at once would hide its drops from each other.
    pub(super) async fn try_replay(connection: &mut Connection, queue: &[u8]) -> Result<Option<Self>, Error> {
        Self::try_take(connection, [queue, b".replay-lock"].concat()).await
    }

    pub async fn release(self, connection: &mut Connection) -> Result<(), Error> {
        match self.0 {
            Some(name) => connection.unlock(&name).await,
            None => Ok(()),
        }
    }

    async fn try_take(connection: &mut Connection, name: Vec<u8>) -> Result<Option<Self>, Error> {
        if name.len() > MAX_NAME {
            return Ok(Some(Self(None)));
        }
        match connection.lock(&name).await {
            Ok(is_taken) => Ok(is_taken.then_some(Self(Some(name)))),
            Err(error) if error.is_channel_error() => Ok(Some(Self(None))),
            Err(error) => Err(error),
        }
    }
}
