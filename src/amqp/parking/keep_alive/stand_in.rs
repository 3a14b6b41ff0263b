//! Keeps a quorum queue alive while no copy can be published to it, as its consumer on a connection of its own.
//!
//! RabbitMQ 3 allows a consumer without credit, which gets no message. On later versions the stand-in has the queue's
//! first message, which costs that message one delivery unless it can be put back as a copy.

use crate::amqp::broker::{Connection, Error, Login};
use crate::amqp::parking::Services;
use crate::amqp::parking::rotation::{Reader, RotationError, Taken};
use crate::amqp::parking::services::disconnect;

/// What a stand-in may do on a broker where it must have a message.
#[derive(Clone, Copy)]
pub enum Fallback {
    Nothing,
    Consume,
    /// Unlike a consumer, this lets the message be put back. The queue must not be empty.
    Get,
}

pub struct StandIn {
    connection: Connection,
    taken: Vec<Taken>,
}

impl StandIn {
    pub async fn start(
        services: &Services,
        login: &Login,
        queue: &[u8],
        fallback: Fallback,
    ) -> Result<Option<Self>, Error> {
        let (mut connection, mut taken) = (services.open(login, "riprap keep-alive", drop).await?, Vec::new());
        match fallback {
            _ if connection.allows_consumer_without_credit() => connection.consume_idly(queue).await?,
            Fallback::Consume => connection.consume_idly(queue).await?,
            Fallback::Get => taken.extend(connection.get(queue).await?),
            Fallback::Nothing => {
                disconnect(&mut Some(connection)).await;
                return Ok(None);
            }
        }
        Ok(Some(Self { connection, taken }))
    }

    /// For when copies can be published again.
    pub async fn put_back(mut self, reader: Reader<'_>) -> Result<(), RotationError> {
        if !self.taken.is_empty() {
            reader.put_back_in_order(&mut self.connection, &self.taken).await?;
        }
        self.close().await;
        Ok(())
    }

    /// The broker returns any message to its place.
    pub async fn close(self) {
        disconnect(&mut Some(self.connection)).await;
    }
}
