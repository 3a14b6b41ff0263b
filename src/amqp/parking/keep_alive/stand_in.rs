//! Keeps quorum queues alive while no copy can be published to them, as their consumer on connections that no alarm
//! blocks.
//!
//! RabbitMQ 3 allows a consumer without credit, which gets no message, so all of them share a connection. On later
//! versions a stand-in has its queue's first message. That costs one delivery, unless it is put back as a copy.

use std::collections::HashMap;

use super::registry::{Key, Purpose};
use crate::amqp::broker::{Arguments, Connection, Error, Login};
use crate::amqp::parking::Services;
use crate::amqp::parking::rotation::{Reader, Taken};
use crate::amqp::parking::services::disconnect;

pub struct StandIns {
    services: Services,
    shared: Option<Connection>,
    queues: HashMap<Key, StandIn>,
    last_tag: u64,
}

enum StandIn {
    WithoutCredit {
        tag: String,
    },
    /// The connection's close returns the message to its place. Only one that was `taken` can be copied instead.
    WithMessage {
        connection: Box<Connection>,
        taken: Option<Taken>,
    },
}

impl StandIns {
    pub fn new(services: Services) -> Self {
        Self { services, shared: None, queues: HashMap::new(), last_tag: 0 }
    }

    pub fn has(&self, key: &Key) -> bool {
        self.queues.contains_key(key)
    }

    /// Replaces the queue's stand-in, if it may have one. `is_temporary` says that copies will be possible again.
    pub async fn start(
        &mut self,
        login: &Login,
        key: &Key,
        arguments: &Arguments,
        is_temporary: bool,
    ) -> Result<(), Error> {
        self.end(|it| it == key).await;
        let (queue, purpose) = (&key.0, key.1);
        // It would keep every other consumer waiting.
        if purpose == Purpose::DeadLetters && arguments.is_single_active() {
            return Ok(());
        }
        let mut connection = match self.shared.take() {
            Some(shared) => shared,
            None => self.services.open(login, "riprap keep-alive", drop).await?,
        };
        self.last_tag += 1;
        let tag = self.last_tag.to_string();
        let stand_in = match purpose {
            _ if connection.allows_consumer_without_credit() => {
                // After a failure, the other queues are found to have no consumer.
                connection.consume_idly(queue, tag.as_bytes()).await?;
                self.shared = Some(connection);
                StandIn::WithoutCredit { tag }
            }
            // Readers miss the message meanwhile.
            Purpose::DeadLetters if is_temporary => {
                StandIn::WithMessage { taken: connection.get(queue).await?, connection: connection.into() }
            }
            // On any other queue, the consumer that resumes could overtake the message.
            Purpose::Source { keeps_order } if !keeps_order || arguments.is_single_active() => {
                connection.consume_idly(queue, tag.as_bytes()).await?;
                StandIn::WithMessage { connection: connection.into(), taken: None }
            }
            _ => return connection.close().await,
        };
        self.queues.insert(key.clone(), stand_in);
        Ok(())
    }

    /// Ends the queue's stand-in, now that copies can be published again.
    pub async fn put_back(&mut self, login: &Login, key: &Key) {
        if let Some(StandIn::WithMessage { connection, taken: Some(taken) }) = self.queues.get_mut(key) {
            // Parking compares lengths to notice a drop.
            let overflow = self.services.overflow(login, &key.0);
            let _no_parking = overflow.try_lock();
            let taken = std::slice::from_ref(taken);
            if let Err(error) = Reader::quorum(&key.0, login).put_back_in_order(connection, taken).await {
                tracing::debug!(%error, "cannot put back a stand-in's message");
            }
        }
        self.end(|it| it == key).await;
    }

    pub async fn end(&mut self, which: impl Fn(&Key) -> bool) {
        for (_, stand_in) in Vec::from_iter(self.queues.extract_if(|key, _| which(key))) {
            match (stand_in, &mut self.shared) {
                (StandIn::WithMessage { connection, .. }, _) => disconnect(&mut Some(*connection)).await,
                (StandIn::WithoutCredit { tag }, Some(shared)) => {
                    if shared.cancel_idle(tag.as_bytes()).await.is_err() || self.queues.is_empty() {
                        disconnect(&mut self.shared).await;
                    }
                }
                (StandIn::WithoutCredit { .. }, None) => {}
            }
        }
    }
}
