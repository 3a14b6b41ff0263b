//! Reconnects to a broker with the parameters of the client's own handshake.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::{GatewayState, loopback};
use crate::amqp::broker::{Error, FrameStream, Login, Tuning};
use crate::amqp::wire::TableBuf;

/// RabbitMQ's own `handshake_timeout`.
pub(super) const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);

/// What the handshake sent, apart from the credentials.
#[derive(Default)]
pub(super) struct Reconnect {
    pub properties: TableBuf,
    pub tuning: Tuning,
}

impl Reconnect {
    pub async fn dial(
        self: Arc<Self>,
        gateway: Arc<GatewayState>,
        login: Arc<Login>,
        client: IpAddr,
    ) -> Result<FrameStream, Error> {
        let mut stream = gateway.dial().await?;
        if loopback::looks_local(client, &stream) {
            gateway.loopback_users.check(&login, client)?;
        }
        let log_in = login.log_in(&mut stream, self.properties.as_table(), |offer| self.check_limits(offer));
        timeout(LOGIN_TIMEOUT, log_in).await.unwrap_or(Err(Error::Timeout))?;
        Ok(stream)
    }

    /// The client's limits cannot be renegotiated.
    fn check_limits(&self, offer: Tuning) -> Result<Tuning, Error> {
        let allows = |offered: u32, agreed: u32| offered == 0 || (1..=offered).contains(&agreed);
        if !allows(offer.frame_max, self.tuning.frame_max) {
            Err(Error::LimitLowered("frame_max"))
        } else if !allows(offer.channel_max.into(), self.tuning.channel_max.into()) {
            Err(Error::LimitLowered("channel_max"))
        } else {
            Ok(self.tuning)
        }
    }
}
