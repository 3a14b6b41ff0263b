//! Starts one consumer run after another, and raises events for lost and restored connections.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Shared;
use super::in_flight::InFlight;
use super::queue::{QueueInfo, consumer_timeout_in};
use super::run::ConsumerRun;
use crate::amqp::broker::{Arguments, Connection, Error, Options, Subscription};
use crate::amqp::wire::code;
use crate::health::EventKind;
use crate::resilience::Backoff;

/// No pause is over a second, jitter included.
const BACKOFF: Backoff =
    Backoff { first: Duration::from_millis(100), max: Duration::from_millis(800), multiplier: 2.0, jitter: 0.25 };
/// The broker refuses a consumer only after its run starts, so a run must last this long to count as restored.
const STABLE_AFTER: Duration = Duration::from_secs(1);

struct Reconnector<'a> {
    shared: &'a Arc<Shared>,
    stop: &'a CancellationToken,
    /// The event raised for the current failure.
    last_event: Option<EventKind>,
    failures: u32,
    /// The broker reveals a timeout that a policy or its own settings give only by enforcing it.
    consumer_timeout: Option<Duration>,
}

pub(super) async fn run(shared: &Arc<Shared>, stop: &CancellationToken) {
    let mut reconnector = Reconnector { shared, stop, last_event: None, failures: 0, consumer_timeout: None };
    let mut in_flight = InFlight::new(shared.name(), shared.policy.clone(), shared.settings.concurrency, Rng::new());
    let (mut pause, mut arguments) = (Duration::ZERO, Arguments::default());
    while let Some(subscription) = stop.run_until_cancelled(subscribe(shared, pause, &mut arguments)).await {
        pause = match async { reconnector.consume(subscription?, &mut in_flight).await }.await {
            Ok(()) => Duration::ZERO,
            Err(error) => reconnector.failed(&error),
        };
    }
}

impl Reconnector<'_> {
    async fn consume(
        &mut self,
        (subscription, queue): (Subscription, QueueInfo),
        in_flight: &mut InFlight,
    ) -> Result<(), Error> {
        let consumer_timeout = queue.consumer_timeout.into_iter().chain(self.consumer_timeout).min();
        in_flight.connected(QueueInfo { consumer_timeout, ..queue }, Instant::now());
        let mut run = pin!(ConsumerRun::new(self.shared, subscription, in_flight).run(self.stop));
        if self.last_event == Some(EventKind::Error)
            && let Ok(outcome) = timeout(STABLE_AFTER, &mut run).await
        {
            return outcome;
        }
        self.failures = 0;
        if self.last_event.take().is_some() {
            self.shared.raise(EventKind::ConnectionRestored, "forwarding again".into());
        }
        run.await
    }

    /// Returns the pause before the next run.
    fn failed(&mut self, error: &Error) -> Duration {
        let kind = match error {
            Error::Refused { code: 403..=540, .. } => EventKind::Error,
            _ => EventKind::ConnectionFailed,
        };
        if matches!(error, Error::Refused { code: code::CONNECTION_FORCED, text } if text.contains("shutdown")) {
            self.shared.raise(EventKind::Maintenance, "the broker announced a shutdown".into());
        }
        if let Error::Refused { text, .. } = error {
            self.consumer_timeout = consumer_timeout_in(text).or(self.consumer_timeout);
        }
        let message = format!("cannot consume, and will keep trying: {error}");
        self.shared.status.lock().last_error = Some(message.clone());
        self.failures = self.failures.saturating_add(1);
        if self.last_event.replace(kind) != Some(kind) {
            self.shared.raise(kind, message);
        }
        BACKOFF.pause(self.failures - 1, &mut Rng::new())
    }
}

async fn subscribe(
    shared: &Shared,
    after: Duration,
    arguments: &mut Arguments,
) -> Result<(Subscription, QueueInfo), Error> {
    sleep(after).await;
    let options = Options { name: "riprap forward", blocked_timeout: Duration::ZERO, on_blocked: Box::new(drop) };
    let mut connection = Connection::open(&shared.services.dialler, &shared.login, options).await?;
    connection.count(&shared.policy.queue).await?;
    let queue = QueueInfo::read(&mut connection, &shared.policy.queue, arguments).await?;
    Ok((Subscription::new(connection, &shared.policy.queue, queue.kind), queue))
}
