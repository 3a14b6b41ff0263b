//! Opening a client's broker connection again, as the client itself opened it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::Shared;
use crate::amqp::broker::{Conversation, Error, Login, Tuning};
use crate::amqp::wire::TableBuf;

/// RabbitMQ's own `handshake_timeout`.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);

/// What the broker was told, beside the login.
#[derive(Default)]
pub(super) struct Introduction {
    pub properties: TableBuf,
    pub tuning: Tuning,
}

impl Introduction {
    pub async fn redial(self: Arc<Self>, shared: Arc<Shared>, login: Arc<Login>) -> Result<Conversation, Error> {
        let mut talk = shared.dial().await?;
        let log_in = login.perform(&mut talk, self.properties.as_table(), |offer| self.insist(offer));
        timeout(PATIENCE, log_in).await.unwrap_or(Err(Error::Silent))?;
        Ok(talk)
    }

    /// The client cannot be given other limits than it has.
    fn insist(&self, offer: Tuning) -> Result<Tuning, Error> {
        let allows = |offered: u32, agreed: u32| offered == 0 || (1..=offered).contains(&agreed);
        if !allows(offer.frame_max, self.tuning.frame_max) {
            Err(Error::Narrower("frame_max"))
        } else if !allows(offer.channel_max.into(), self.tuning.channel_max.into()) {
            Err(Error::Narrower("channel_max"))
        } else {
            Ok(self.tuning)
        }
    }
}
