//! Makes the readers of a dead-letter queue take turns, in any number of processes. Two at once would hide messages
//! from each other, and leave a quorum queue out of order.
//!
//! The lock is an exclusive queue, so it ends with its connection. A user who may not declare it goes on without.

use crate::amqp::broker::{Connection, Error};
use crate::amqp::wire::MAX_NAME;

const SUFFIX: &[u8] = b".read-lock";

/// It is held until it is released, or its connection closes.
pub struct ReadLock(Option<Vec<u8>>);

impl ReadLock {
    /// `None` if another connection has it.
    pub async fn try_take(connection: &mut Connection, queue: &[u8]) -> Result<Option<Self>, Error> {
        let name = [queue, SUFFIX].concat();
        if name.len() > MAX_NAME {
            return Ok(Some(Self(None)));
        }
        match connection.lock(&name).await {
            Ok(is_taken) => Ok(is_taken.then_some(Self(Some(name)))),
            Err(error) if error.is_channel_error() => Ok(Some(Self(None))),
            Err(error) => Err(error),
        }
    }

    pub async fn release(self, connection: &mut Connection) -> Result<(), Error> {
        match self.0 {
            Some(name) => connection.unlock(&name).await,
            None => Ok(()),
        }
    }
}
