//! Tries to publish on a connection of its own, since an alarm blocks a connection that has published until it ends.

use std::time::Duration;

use tokio::time::timeout;

use crate::amqp::broker::Login;
use crate::amqp::parking::Services;
use crate::amqp::parking::rotation::{Reader, RotationError};
use crate::amqp::parking::services::disconnect;

/// A publish that takes longer is taken to be blocked.
const ALARM_WAIT: Duration = Duration::from_secs(1);

/// Whether the broker is blocking publishers. Fails if the user could not put back what `reader` takes.
pub async fn is_blocking(services: &Services, login: &Login, reader: Reader<'_>) -> Result<bool, RotationError> {
    let mut slot = None;
    let connection = services.connect(&mut slot, login, "riprap keep-alive", drop).await?;
    let Ok(outcome) = timeout(ALARM_WAIT, reader.check(connection)).await else { return Ok(true) };
    disconnect(&mut slot).await;
    outcome.map(|()| false)
}
