//! The rotation that starts a [hold](super::hold), in which one original stays unacked.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::time::SystemTime;

use super::causes::Causes;
use crate::amqp::broker::{BATCH_BYTES, Connection};
use crate::amqp::parking::Record;
use crate::amqp::parking::rotation::{Reader, RotationError, Taken};

const MAX_ROTATION_BYTES: usize = 4 * BATCH_BYTES;
/// How many times a rotation is repeated because publishers got in between its copies.
const MAX_ROUNDS: usize = 8;

/// Rotates up to `count` messages. Unless the queue was empty, returns the tag of an original that is still held, when
/// the oldest was parked, and why they were.
pub async fn rotate(
    connection: &mut Connection,
    reader: Reader<'_>,
    queue: &[u8],
    count: u32,
) -> Result<Option<(u64, Option<SystemTime>, Causes)>, RotationError> {
    let hasher = RandomState::new();
    let (mut held, mut oldest, mut earlier) = (None, None, HashMap::<u64, u32>::new());
    let mut causes = Causes::default();
    for _ in 0..MAX_ROUNDS {
        let taken = reader.take_up_to(connection, count as usize, MAX_ROTATION_BYTES).await?;
        let rest = if count > 1 && !taken.is_empty() { connection.count(queue).await? } else { 0 };
        let is_whole =
            taken.iter().map(|(_, it)| it.header().len() + it.body().len()).sum::<usize>() < MAX_ROTATION_BYTES;
        // The last round's messages go first, ahead of any that were published in between.
        let (mut taken, newer): (Vec<Taken>, Vec<Taken>) = taken.into_iter().partition(|(_, message)| {
            let left = earlier.entry(hasher.hash_one(message.body())).or_default();
            mem::replace(left, left.saturating_sub(1)) > 0
        });
        taken.extend(newer);
        let Some(&(first, _)) = taken.first() else { break };
        reader.ack(connection, held.take().as_slice()).await?;
        if taken.len() > 1 {
            // The queue may have grown past a length limit that was set later.
            connection.begin_transaction().await?;
        }
        reader.replace(connection, taken.iter().collect(), Some(first)).await?;
        oldest = taken.iter().filter_map(|(_, message)| Record::of(message).failed_at()).min();
        (held, causes) = (Some(first), Causes::of(taken.iter().map(|(_, message)| message)));
        if !is_whole && let Err(error) = reader.rotate(connection, rest).await {
            reader.ack(connection, &[first]).await?;
            return Err(error);
        }
        if count == 1 || !is_whole || connection.count(queue).await? as usize <= taken.len() {
            break;
        }
        earlier.clear();
        taken.iter().for_each(|(_, message)| *earlier.entry(hasher.hash_one(message.body())).or_default() += 1);
    }
    Ok(held.map(|tag| (tag, oldest, causes)))
}
