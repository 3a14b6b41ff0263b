//! Replays the messages that were parked while a dependency was in trouble, once it is healthy.
//!
//! Replicas need not agree: they take turns under the [`Lock`], and each message counts its own replays.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::services::disconnect;
use super::{Lock, Record, Replay, ReplayError, ReplayOptions, Services};
use crate::amqp::broker::{Connection, Login};
use crate::amqp::message::Message;
use crate::amqp::retry::{Cause, Policy};
use crate::amqp::wire::text;
use crate::config::AutomaticReplay;
use crate::health::{EventKind, Health};

/// How long the dependencies must have gone without a failure.
const QUIET: Duration = Duration::from_secs(3);
/// A pass replays for this long at most, and then lets `riprap dlq` have its turn.
const MAX_PASS: Duration = Duration::from_secs(30);
const LEAST_PAUSE: Duration = Duration::from_secs(3);
const FAILURE_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(10 * 60);
/// The pause after a pass is this many times what it spent on messages that stay.
const PAUSE_FACTOR: u32 = 5;

/// When a dead-letter queue gets its next pass.
pub(super) struct Schedule {
    /// The queue may have gained a message to replay since the last pass began.
    has_work: bool,
    /// `None` during a pass.
    not_before: Option<Instant>,
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        Self { has_work: true, not_before: Some(now) }
    }

    pub fn add_work(&mut self) {
        self.has_work = true;
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.has_work && self.not_before.is_some_and(|at| at <= now)
    }

    fn begin(&mut self) {
        (self.has_work, self.not_before) = (false, None);
    }

    fn end(&mut self, is_complete: bool, not_before: Instant) {
        (self.has_work, self.not_before) = (self.has_work || !is_complete, Some(not_before));
    }
}

/// One pass over a dead-letter queue.
pub(super) struct Pass {
    pub settings: AutomaticReplay,
    pub policy: Arc<Policy>,
    pub login: Arc<Login>,
    /// The address of the queue's latest consumer.
    pub address: IpAddr,
    /// Alive while the queue has a consumer through this process.
    pub consumers: Weak<()>,
    pub schedule: Arc<Mutex<Schedule>>,
}

impl Pass {
    pub fn may_replay(&self, health: &Health) -> bool {
        let now = Instant::now();
        self.consumers.strong_count() > 0
            && !self.policy.had_trouble(health, self.address, now.checked_sub(QUIET).unwrap_or(now))
    }

    pub fn run(self, services: Services, stop: CancellationToken) -> impl Future<Output = ()> {
        self.schedule.lock().begin();
        async move {
            let (began, mut slot, mut replayed) = (Instant::now(), None, 0);
            let outcome = self.replay(&services, &mut slot, &stop, &mut replayed).await;
            disconnect(&mut slot).await;
            let queue = text(&self.policy.queue);
            if replayed > 0 {
                services.metrics.replayed.increment(replayed.into());
                tracing::info!(%queue, count = replayed, "replayed parked messages");
            }
            let overhead = began.elapsed().saturating_sub(Duration::from_secs(1) * replayed / self.settings.rate);
            let mut pause = (overhead * PAUSE_FACTOR).clamp(LEAST_PAUSE, LONGEST_PAUSE);
            if let Err(error) = &outcome {
                pause = pause.max(FAILURE_PAUSE);
                let message = format!("replay_when_healthy stopped, and will try again: {error}");
                services.health.raise(EventKind::Error, &queue, message);
            }
            self.schedule.lock().end(matches!(outcome, Ok(true)), Instant::now() + pause);
        }
    }

    /// Says whether it reached the end of the queue.
    async fn replay(
        &self,
        services: &Services,
        slot: &mut Option<Connection>,
        stop: &CancellationToken,
        replayed: &mut u32,
    ) -> Result<bool, ReplayError> {
        if services.health.finds_outage(&self.policy.depends_on).await {
            return Ok(false);
        }
        let connection = services.connect(slot, &self.login, "riprap replay", drop).await?;
        let name = self.policy.dead_letter_queue();
        let Some(_lock) = Lock::try_read(connection, &name).await? else { return Ok(false) };
        let selects = |message: &Message| {
            let record = Record::of(message);
            record.reason() == Some(Cause::Patient.name().as_bytes()) && record.replays() < self.settings.max_replays
        };
        let options = ReplayOptions {
            from: &name,
            to: &self.policy.queue,
            login: &self.login,
            selects: &selects,
            limit: u32::MAX,
            keep: false,
            has_room: false,
            rate: NonZeroU32::new(self.settings.rate),
            is_automatic: true,
        };
        let (mut replay, mut outcome, mut end) = (Replay::new(connection, options).await?, Ok(()), None);
        while !replay.is_done() && outcome.is_ok() && !stop.is_cancelled() && self.may_replay(&services.health) {
            outcome = replay.step(connection).await;
            // From the first message on, or a long run of others would end every pass before it.
            if replay.replayed() > 0 && Instant::now() >= *end.get_or_insert(Instant::now() + MAX_PASS) {
                break;
            }
        }
        let is_done = replay.is_done();
        let outcome = replay.finish(connection, outcome, drop).await;
        *replayed = replay.replayed();
        outcome.map(|()| is_done)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_is_repeated_only_if_it_stopped_early_or_more_was_parked() {
        let now = Instant::now();
        for (is_complete, is_parked, is_due) in [(true, false, false), (false, false, true), (true, true, true)] {
            let mut schedule = Schedule::new(now);
            schedule.begin();
            is_parked.then(|| schedule.add_work());
            assert!(!schedule.is_due(now + LONGEST_PAUSE));
            schedule.end(is_complete, now + LEAST_PAUSE);
            assert_eq!([now, now + LEAST_PAUSE].map(|at| schedule.is_due(at)), [false, is_due]);
        }
    }
}
