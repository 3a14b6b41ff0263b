//! Replays a watched dead-letter queue for an operator, with the credentials with which it is watched.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::amqp::broker::{Connection, Login};
use crate::amqp::parking::services::disconnect;
use crate::amqp::parking::{Lock, Replay, ReplayError, ReplayOptions, Services};
use crate::amqp::retry::Policy;
use crate::amqp::wire::text;

const LOCK_PAUSE: Duration = Duration::from_millis(100);
/// How often the lock is tried while another reader has it.
const LOCK_TRIES: u32 = 20;

#[derive(Serialize)]
pub struct Replayed {
    /// The dead-letter queue.
    from: String,
    replayed: u32,
    /// Why the rest was not replayed.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

pub(super) async fn run(
    services: Services,
    login: Arc<Login>,
    source: Arc<Policy>,
    stop: CancellationToken,
) -> Replayed {
    let (mut slot, mut replayed, from) = (None, 0, source.dead_letter_queue());
    let options = ReplayOptions {
        from: &from,
        to: &source.queue,
        login: &login,
        selects: &|_| true,
        limit: u32::MAX,
        keep: false,
        has_room: false,
        rate: None,
        is_automatic: false,
    };
    let outcome = match services.connect(&mut slot, &login, "riprap replay", drop).await {
        Ok(connection) => replay(connection, options, &stop, &mut replayed).await,
        Err(error) => Err(error.into()),
    };
    disconnect(&mut slot).await;
    tracing::info!(queue = %text(&source.queue), count = replayed, "replayed parked messages");
    let error = outcome.map_or_else(|error| Some(error.to_string()), |obstacle| obstacle.map(Into::into));
    Replayed { from: text(&from).into(), replayed, error }
}

/// Returns what kept it from the end of the queue, if anything did.
async fn replay(
    connection: &mut Connection,
    options: ReplayOptions<'_>,
    stop: &CancellationToken,
    replayed: &mut u32,
) -> Result<Option<&'static str>, ReplayError> {
    let mut tries = 0;
    while Lock::try_read(connection, options.from).await?.is_none() {
        tries += 1;
        if tries == LOCK_TRIES {
            return Ok(Some("something else is reading the dead-letter queue; try again"));
        }
        sleep(LOCK_PAUSE * tries).await;
    }
    let (mut replay, mut outcome) = (Replay::new(connection, options).await?, Ok(()));
    while !replay.is_done() && outcome.is_ok() && !stop.is_cancelled() {
        outcome = replay.step(connection).await;
    }
    let obstacle = (!replay.is_done()).then_some("riprap is stopping");
    let outcome = replay.finish(connection, outcome, drop).await;
    *replayed = replay.replayed();
    outcome.map(|()| obstacle)
}
