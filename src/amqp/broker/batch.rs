//! Takes several messages with one short-lived consumer. Each `basic.get` would wait for a round trip, and on a quorum
//! queue for a write to its log.
//!
//! A quorum queue requeues what is on its way to a cancelled consumer, and counts the delivery. So the consumer is
//! cancelled only when its prefetch is full or the queue is empty.

use std::time::{Duration, Instant};

use super::{Connection, Error};
use crate::amqp::Message;
use crate::amqp::wire::{Method, Table, code, flag, random_name};
use crate::net::until;

/// After this much silence, the broker is asked whether the queue is empty.
const QUIET: Duration = Duration::from_secs(1);
/// How many times in a row it is asked.
const MAX_SILENCES: u32 = 30;
const TAG: &[u8] = b"riprap.batch";

impl Connection {
    /// Hands up to `count` messages, with their tags, to `receive`.
    pub async fn get_many(
        &mut self,
        queue: &[u8],
        count: u16,
        mut receive: impl FnMut(u64, Message),
    ) -> Result<(), Error> {
        // A cancelled consumer lives on while it holds messages, so its tag cannot be used again.
        let consumer = &random_name(TAG, &mut fastrand::Rng::new());
        let arguments = Table::default();
        self.send(Method::Qos { size: 0, count, global: false });
        self.send(Method::Consume { ticket: 0, queue, consumer, flags: 0, arguments });
        let (mut received, mut silences, mut is_cancelled) = (0, 0, false);
        loop {
            if until(Some(Instant::now() + QUIET), self.advance()).await.transpose()?.is_none() {
                silences += 1;
                if silences > MAX_SILENCES {
                    return Err(Error::Timeout);
                } else if !is_cancelled {
                    self.send(Method::Declare { ticket: 0, queue, flags: flag::declare::PASSIVE, arguments });
                }
                continue;
            }
            let is_over = if let Some((tag, message)) = self.assemble()? {
                receive(tag, message);
                (received, silences) = (received + 1, 0);
                received >= u32::from(count)
            } else {
                match self.method() {
                    // A leader that is slow to answer reports no consumer either.
                    Some(Method::DeclareOk { messages: 0, consumers: 1.., .. }) => silences > 0,
                    Some(Method::CancelOk { .. }) => return Ok(()),
                    Some(Method::Cancel { .. }) => {
                        let text = "NOT_FOUND - the queue was deleted, or its node was lost".into();
                        return Err(Error::Refused { code: code::NOT_FOUND, text });
                    }
                    _ => false,
                }
            };
            if is_over && !is_cancelled {
                is_cancelled = true;
                self.send(Method::Cancel { consumer, no_wait: false });
            }
        }
    }
}
