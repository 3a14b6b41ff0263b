//! What a forward knows about its queue.

use std::time::Duration;

use crate::amqp::broker::{Arguments, Connection, Error, QueueType};

/// Read from the queue's arguments. A policy cannot be read, so any queue may expire, and any queue that is not
/// known to be classic may have a delivery limit of 0.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct QueueInfo {
    /// `None` if the broker does not say.
    pub kind: Option<QueueType>,
    pub message_ttl: Option<Duration>,
    pub consumer_timeout: Option<Duration>,
}

impl QueueInfo {
    /// It keeps the `earlier` reading up to date, since a right first guess writes nothing to the broker's log.
    pub async fn read(connection: &mut Connection, queue: &[u8], earlier: &mut Arguments) -> Result<Self, Error> {
        *earlier = connection.arguments(queue, Some(earlier)).await?;
        let millis = earlier.number("x-consumer-timeout").and_then(|millis| u32::try_from(millis).ok());
        Ok(Self { kind: earlier.queue_type(), message_ttl: earlier.message_ttl(), consumer_timeout: timeout(millis) })
    }

    /// Whether a requeue may use up one of a message's deliveries.
    pub fn counts_deliveries(self) -> bool {
        self.kind != Some(QueueType::Classic)
    }
}

/// The limit in the text of the 406 with which RabbitMQ closes a channel at its consumer timeout.
pub(super) fn consumer_timeout_in(refusal: &str) -> Option<Duration> {
    let (millis, _) = refusal.split_once("Timeout value used: ")?.1.split_once(" ms")?;
    timeout(millis.parse().ok())
}

fn timeout(millis: Option<u32>) -> Option<Duration> {
    millis.filter(|&millis| millis > 0).map(|millis| Duration::from_millis(millis.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_consumer_timeout_is_read_from_the_brokers_refusal() {
        let refusal = "PRECONDITION_FAILED - delivery acknowledgement on channel 1 timed out. \
                       Timeout value used: 60000 ms. This timeout value can be configured";
        assert_eq!(consumer_timeout_in(refusal), Some(Duration::from_secs(60)));
        assert_eq!(consumer_timeout_in("PRECONDITION_FAILED - unknown delivery tag 7"), None);
    }
}
