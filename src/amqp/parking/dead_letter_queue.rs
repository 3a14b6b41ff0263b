//! Declares a dead-letter queue that is as safe as its source, and works out how to add to one without loss.

use std::mem;
use std::time::{Duration, Instant};

use super::Services;
use crate::amqp::broker::{Arguments, Connection, Error, Login, QueueType};
use crate::amqp::wire::{TableBuf, Value, code};

/// A refused declare writes to the broker's log, so it is not repeated for this long.
const REFUSAL_PAUSE: Duration = Duration::from_secs(10 * 60);
const GROUP_SIZE: &str = "x-quorum-initial-group-size";

/// What parking has learnt about a dead-letter queue.
#[derive(Clone, Copy, Default)]
pub(super) struct DeadLetterQueue {
    /// When the broker last refused riprap's declare, because the queue has other arguments or the user may not.
    refused: Option<Instant>,
    has_been_used: bool,
}

/// A dead-letter queue, just before a publish.
#[derive(Clone, Copy, Default)]
pub(super) struct Prepared {
    /// A policy could make it drop the oldest message for a new one.
    pub may_drop_head: bool,
    /// Its type, if its oldest message can be copied first. On a quorum queue, a policy overrides `x-overflow`.
    pub copyable: Option<QueueType>,
    /// It is a quorum queue that was missing a moment ago.
    pub is_new: bool,
    pub is_empty_quorum: bool,
}

impl DeadLetterQueue {
    /// Declares the queue if it is missing. An existing queue of any type is used as it is.
    pub async fn prepare(
        &mut self,
        services: &Services,
        connection: &mut Connection,
        login: &Login,
        name: &[u8],
        source: &Arguments,
    ) -> Result<Prepared, Error> {
        let now = Instant::now();
        let mut refusal = None;
        let is_new = !mem::replace(&mut self.has_been_used, true)
            && source.queue_type() == Some(QueueType::Quorum)
            && match connection.depth(name).await {
                Err(error) if !error.is_channel_error() => return Err(error),
                found => found.is_err_and(|error| error.is_no_queue()),
            };
        loop {
            if self.refused.is_none_or(|at| at + REFUSAL_PAUSE < now) {
                match connection.declare(name, arguments(source).as_table()).await {
                    Ok(depth) => {
                        self.refused = None;
                        let may_be_quorum = source.queue_type() != Some(QueueType::Classic);
                        let is_empty_quorum = may_be_quorum && depth.ready == 0;
                        return Ok(Prepared {
                            may_drop_head: may_be_quorum,
                            copyable: source.queue_type().filter(|_| may_be_quorum).map(|_| QueueType::Quorum),
                            is_new,
                            is_empty_quorum,
                        });
                    }
                    Err(error @ Error::Refused { code: code::ACCESS_REFUSED | code::PRECONDITION_FAILED, .. }) => {
                        (self.refused, refusal) = (Some(now), Some(error));
                    }
                    Err(error) => return Err(error),
                }
            }
            let depth = match (connection.depth(name).await, refusal.take()) {
                (Ok(depth), _) => depth,
                (Err(error), Some(refusal)) if error.is_no_queue() => return Err(refusal),
                (Err(error), None) if error.is_no_queue() => {
                    self.refused = None;
                    continue;
                }
                // Newer brokers want some permission on the queue even for a passive declare.
                (Err(error), _) if error.is_forbidden() => return Ok(Prepared::default()),
                (Err(error), _) => return Err(error),
            };
            // The queue may have been declared again. Only a complete reading can be repeated without a line in the log.
            let mut own = services.arguments(connection, login, name, self.refused.unwrap_or(now)).await?;
            if own.is_complete() {
                own = services.arguments(connection, login, name, now).await?;
            }
            let is_quorum = own.queue_type() == Some(QueueType::Quorum);
            // A limit in the queue's own arguments is its owner's choice.
            let may_drop_head = !(own.never_drops_head() || own.has("x-max-length") || own.has("x-max-length-bytes"))
                && own.queue_type() != Some(QueueType::Stream);
            let is_empty_quorum = is_quorum && depth.ready == 0 && !own.is_single_active();
            let is_unreadable = is_quorum && own.is_single_active();
            let copyable = own.queue_type().filter(|_| !is_unreadable);
            return Ok(Prepared { may_drop_head, copyable, is_new: false, is_empty_quorum });
        }
    }
}

pub(super) fn arguments(source: &Arguments) -> TableBuf {
    // A policy for the source's prefix matches this queue too, and its `max-length` would drop the oldest message.
    let mut table = TableBuf::from_iter([("x-overflow", Value::string(b"reject-publish"))]);
    match source.queue_type() {
        Some(QueueType::Classic) => table.push("x-queue-type", Value::string(b"classic")),
        Some(QueueType::Quorum | QueueType::Stream) => {
            table.push("x-queue-type", Value::string(b"quorum"));
            // RabbitMQ 4 takes -1 for no limit, but then reorders. RabbitMQ 3 drops at -1.
            table.push_count("x-delivery-limit", u32::MAX);
            if let Some(size) = source.number(GROUP_SIZE).and_then(|size| size.try_into().ok()) {
                table.push_count(GROUP_SIZE, size);
            }
        }
        None => {}
    }
    table
}
