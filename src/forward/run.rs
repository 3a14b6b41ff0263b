//! Consumes and posts for the life of one broker connection.

use std::future::poll_fn;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::hand_back::HandBack;
use super::in_flight::{Action, Conditions, Counts, InFlight, Key, PostOutcome};
use super::shutdown::Deadlines;
use super::{Shared, State};
use crate::amqp::broker::{Error, Subscription};
use crate::amqp::parking::{Outcome, Parker, Task, format};
use crate::amqp::retry::Cause;
use crate::amqp::wire::Header;
use crate::amqp::{Message, QueueGuard, QueueMetrics};
use crate::health::EventKind;
use crate::net::until;

/// How often the token is checked for a change after a 401.
const RECHECK: Duration = Duration::from_millis(250);

pub(super) struct ConsumerRun<'a> {
    shared: &'a Arc<Shared>,
    subscription: Subscription,
    in_flight: &'a mut InFlight,
    posts: JoinSet<(u64, PostOutcome)>,
    parker: Parker<JobId>,
    /// Set once the forward has been told to stop.
    deadlines: Option<Deadlines>,
    was_failing: bool,
    status: StatusGuard,
}

/// A message may be parked and copied at the same time.
#[derive(Clone, Copy)]
enum JobId {
    Park(u64),
    Copy(u64),
}

impl<'a> ConsumerRun<'a> {
    pub fn new(shared: &'a Arc<Shared>, subscription: Subscription, in_flight: &'a mut InFlight) -> Self {
        let (parker, status) = (Parker::spawn(shared.services.clone()), StatusGuard::new(shared));
        *shared.silence.lock() = Some(subscription.watch_silence());
        let was_failing = in_flight.is_failing();
        Self { shared, subscription, in_flight, posts: JoinSet::new(), parker, deadlines: None, was_failing, status }
    }

    /// Returns `Ok` after `stop`, or when a classic queue must get its messages back at `max_hold`.
    pub async fn run(mut self, stop: &CancellationToken) -> Result<(), Error> {
        if let Err(error) = self.forward(stop).await {
            drop((self.subscription, self.parker, self.status));
            // These will be redelivered, and posts with the same key must not overlap.
            while let Some(Ok((id, outcome))) = self.posts.join_next().await {
                self.in_flight.posted(id, outcome, Instant::now());
            }
            return Err(error);
        }
        drop((self.posts, self.parker));
        if let Some(deadlines) = self.deadlines.filter(|_| self.in_flight.counts_deliveries()) {
            let (leftovers, copies) = self.in_flight.take_leftovers();
            HandBack::new(self.shared, &mut self.subscription, copies, deadlines).run(leftovers).await?;
        }
        self.subscription.close().await
    }

    async fn forward(&mut self, stop: &CancellationToken) -> Result<(), Error> {
        let mut changes = self.shared.services.health.changes();
        loop {
            let (state, now) = (self.shared.state(), Instant::now());
            if stop.is_cancelled() {
                let deadlines = self.deadlines.get_or_insert_with(|| Deadlines::new(now, self.shared.shutdown_timeout));
                self.in_flight.close(deadlines.drain());
            }
            if self.cancel_at().is_some_and(|at| at <= now) {
                self.subscription.cancel();
            }
            self.step(state, now);
            let abandon_at = self.deadlines.and_then(Deadlines::posts).filter(|_| self.in_flight.counts_deliveries());
            if self.in_flight.is_closed(now) || abandon_at.is_some_and(|at| at <= now) {
                return Ok(());
            }
            let recheck = (state == State::Unauthorized).then(|| now + RECHECK);
            let deadline = [self.in_flight.deadline(now), recheck, self.cancel_at(), abandon_at];
            tokio::select! {
                delivery = self.subscription.next() => {
                    if let Some((tag, message)) = delivery? {
                        let key = self.shared.settings.order_by.as_deref().and_then(|name| key(&message, name));
                        self.in_flight.delivered(tag, message, key, Instant::now());
                    }
                }
                Some(Ok((id, outcome))) = self.posts.join_next() => self.posted(id, outcome),
                Some((job, outcome)) = poll_fn(|cx| self.parker.poll_outcome(cx)) => self.reported(job, outcome),
                () = stop.cancelled(), if self.deadlines.is_none() => {}
                _ = until(deadline.into_iter().flatten().min(), changes.changed()) => {}
            }
        }
    }

    /// Does everything that can be done now.
    fn step(&mut self, state: State, now: Instant) {
        let is_paused = state != State::Forwarding;
        loop {
            let conditions = Conditions { is_paused, consumer: self.subscription.consumer(), now };
            let action = self.in_flight.next_action(conditions);
            // An ack gives the consumer credit, after which it could no longer be cancelled safely.
            self.subscription.request(self.in_flight.prefetch(conditions));
            match action {
                Some(action) => self.execute(action),
                None => break,
            }
        }
        self.report_streak();
        let state = if !is_paused && self.in_flight.is_failing() { State::Paused } else { state };
        self.status.update(state, self.in_flight.counts());
    }

    /// When a stop cancels a consumer that still has credit.
    fn cancel_at(&self) -> Option<Instant> {
        self.subscription.best_time_to_cancel(self.deadlines?.cancel())
    }

    fn execute(&mut self, action: Action) {
        match action {
            Action::Settle(tag, settlement) => self.subscription.settle(tag, settlement),
            Action::Post { id, message, attempt } => {
                let shared = self.shared.clone();
                shared.services.metrics.delivered(Some(self.status.metrics()));
                self.posts.spawn(async move { (id, shared.post(id, &message, attempt).await) });
            }
            Action::Park { id, message, received, reason } => {
                // An endpoint that refuses a message is evidently up.
                let task = Task::Park { may_be_outage: reason.cause != Cause::Rejected, reason, requeue: true };
                self.parker.park(self.shared.job(JobId::Park(id), &message, received, task));
            }
            Action::Copy { id, message, received } => {
                let task = Task::Return { keeps_order: false };
                self.parker.park(self.shared.job(JobId::Copy(id), &message, received, task));
            }
        }
    }

    fn posted(&mut self, id: u64, outcome: PostOutcome) {
        if let Some(tier) = self.in_flight.posted(id, outcome, Instant::now()) {
            self.shared.services.metrics.retried(Some(self.status.metrics()), tier);
        }
    }

    /// Raises an event when the endpoint begins or ceases to fail every message.
    fn report_streak(&mut self) {
        let is_failing = self.in_flight.is_failing();
        match (mem::replace(&mut self.was_failing, is_failing), is_failing) {
            (false, true) => {
                let why = self.shared.status.lock().last_error.clone().unwrap_or_default();
                let message = format!(
                    "the endpoint has failed several different messages in a row ({why}), so forwarding pauses \
                     and tries one message at a time until the endpoint accepts one"
                );
                self.shared.raise(EventKind::Error, message);
            }
            (true, false) => self.shared.raise(EventKind::ConnectionRestored, "the endpoint works again".into()),
            _ => {}
        }
    }

    fn reported(&mut self, job: JobId, outcome: Outcome) {
        match (job, outcome) {
            (JobId::Park(id), _) => {
                self.shared.status.lock().parked += u64::from(matches!(outcome, Outcome::Parked { .. }));
                self.in_flight.parking_reported(id, outcome, Instant::now());
            }
            (JobId::Copy(_), Outcome::Delayed) => {}
            (JobId::Copy(id), Outcome::Republished) => self.in_flight.copy_reported(id, true, Instant::now()),
            (JobId::Copy(id), _) => {
                let message = "a message has reached max_hold and cannot be copied to the tail of its queue, so it stays \
                               unacknowledged: a requeue could use up its delivery limit";
                let is_news =
                    || self.shared.status.lock().last_error.replace(message.into()).as_deref() != Some(message);
                if self.in_flight.has(id) && is_news() {
                    self.shared.raise(EventKind::Error, message.into());
                }
                self.in_flight.copy_reported(id, false, Instant::now());
            }
        }
    }
}

/// Updates the status and the gauges, and resets them when dropped.
struct StatusGuard(Arc<Shared>, QueueGuard);

impl StatusGuard {
    fn new(shared: &Arc<Shared>) -> Self {
        let metrics = QueueMetrics::of(&shared.login.vhost, &shared.policy.queue);
        Self(shared.clone(), metrics.count(|queue| &queue.consumers))
    }

    fn metrics(&self) -> &QueueMetrics {
        &self.1.metrics
    }

    fn update(&self, state: State, Counts { held, posting, waiting, .. }: Counts) {
        let status = &mut *self.0.status.lock();
        if waiting != status.waiting {
            self.0.services.metrics.waiting_changed(self.metrics(), status.waiting, waiting);
        }
        (status.state, status.held, status.in_flight, status.waiting) = (state, held, posting, waiting);
    }
}

impl Drop for StatusGuard {
    fn drop(&mut self) {
        self.update(State::Disconnected, Counts::default());
    }
}

/// The message's `order_by` value. A message without one is unordered.
fn key(message: &Message, name: &str) -> Key {
    if name == "routing_key" {
        return Some(format::first_origin(message.origin(), message.header()).routing_key.into());
    }
    let value = Header::parse(message.header()).ok()?.headers().get(name)?;
    // Client libraries encode the same integer in different widths.
    Some(value.as_integer().map_or_else(|| value.bytes.into(), |number| number.to_string().as_bytes().into()))
}
