//! Finds out whether a resource alarm is on. It publishes on a connection of its own, since an alarm blocks every
//! connection that has published.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::amqp::broker::Login;
use crate::amqp::parking::Services;
use crate::amqp::parking::rotation::{self, RotationError};
use crate::amqp::parking::services::disconnect;

/// A publish that takes longer is taken to be blocked.
const ALARM_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Alarm {
    /// A publish that was blocked. It is not given up, since the broker would keep its connection until the alarm ends.
    blocked: Mutex<Option<JoinHandle<Result<(), RotationError>>>>,
}

impl Alarm {
    /// Fails if the user may not publish.
    pub async fn is_on(&self, services: &Services, login: &Login) -> Result<bool, RotationError> {
        if self.blocked.lock().as_ref().is_some_and(|publish| !publish.is_finished()) {
            return Ok(true);
        }
        let mut connection = services.open(login, "riprap keep-alive", drop).await?;
        let mut publish = tokio::spawn(async move {
            let outcome = rotation::check_publishing(&mut connection).await;
            disconnect(&mut Some(connection)).await;
            outcome
        });
        let outcome = timeout(ALARM_WAIT, &mut publish).await;
        if outcome.is_err() {
            *self.blocked.lock() = Some(publish);
        }
        outcome.map_or(Ok(true), |joined| joined.unwrap_or(Ok(())).map(|()| false))
    }
}
