//! Decides when each of a forward's messages is posted, parked, copied or settled. It has no I/O.
//!
//! A message may stay unacked only until `max_hold`. A classic queue then gets all its messages back, which costs
//! nothing. On any other queue a requeue uses up a delivery, so the message is copied to the tail and acked. If its
//! order matters, it also stays here and is posted in its turn, and the copy is acked when it arrives.

mod copies;
mod entries;
mod entry;
mod streak;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) use copies::Copies;
pub(super) use entries::Counts;
use entries::Entries;
use entry::{BrokerState, Entry, Hold, PostState};
use fastrand::Rng;
use streak::{Decision, Evidence, Streak};

use super::copy_headers;
use super::queue::QueueInfo;
use crate::amqp::Message;
use crate::amqp::broker::Settlement;
use crate::amqp::parking::{Outcome, PARKING_GRACE, ParkReason, Symptom};
use crate::amqp::retry::{Attempts, Cause, Policy, expiry, max_hold_within};

/// The most messages, beyond two prefetch windows, that keep their turn after they were copied.
const MAX_COPIED: usize = 1000;
/// The pause after a copy could not be made.
const COPY_RETRY: Duration = Duration::from_secs(30);

/// The `order_by` value. Messages that share one are posted one at a time, in order.
pub(super) type Key = Option<Box<[u8]>>;

#[derive(Clone, Debug)]
pub(super) enum PostOutcome {
    Done,
    Failed(Failure),
    /// No retry is used.
    DependencyDown,
    /// The token was refused, so this does not count as an attempt.
    Unauthorized,
}

#[derive(Clone, Debug)]
pub(super) struct Failure {
    pub cause: Cause,
    /// The endpoint has read the message and found it invalid.
    pub is_invalid: bool,
    pub retry_after: Option<Duration>,
    pub symptom: Option<Symptom>,
}

pub(super) enum Action {
    Post { id: u64, message: Arc<Message>, attempt: u32 },
    Park { id: u64, message: Arc<Message>, received: Instant, reason: ParkReason },
    Copy { id: u64, message: Arc<Message>, received: Instant },
    Settle(u64, Settlement),
}

/// What holds outside, at the time of a call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Conditions {
    /// Nothing may be posted or parked.
    pub is_paused: bool,
    /// The prefetch of the consumer, while the broker may still send it messages.
    pub consumer: Option<u16>,
    pub now: Instant,
}

/// A message that was neither posted nor parked when its forward stopped.
pub(super) struct Leftover {
    pub id: u64,
    /// `None` if it is only a copy in the queue.
    pub tag: Option<u64>,
    pub message: Arc<Message>,
    pub received: Instant,
    pub has_key: bool,
}

/// It outlives a broker connection.
pub(super) struct InFlight {
    /// What a parked message calls its consumer.
    name: String,
    policy: Arc<Policy>,
    concurrency: usize,
    queue: QueueInfo,
    entries: Entries,
    /// It starts at random, so that another forward's copy names no message here.
    next_id: u64,
    copies: Copies,
    actions: VecDeque<Action>,
    streak: Streak,
    run_state: RunState,
    rng: Rng,
}

#[derive(Clone, Copy, PartialEq)]
enum RunState {
    Open,
    /// Running posts finish. Until `drain_until`, so do messages that a copy would put out of order.
    Closing {
        drain_until: Instant,
    },
    /// All posts have ended, and the parker may go on until this time.
    AwaitingParker(Instant),
}

impl InFlight {
    pub fn new(name: String, policy: Arc<Policy>, concurrency: usize, mut rng: Rng) -> Self {
        let (queue, entries, copies, actions) = Default::default();
        let (next_id, streak) = (rng.u64(..1 << 62), Streak::new(policy.retries.patient));
        let (concurrency, run_state) = (if policy.ordered { 1 } else { concurrency }, RunState::Open);
        Self { name, policy, concurrency, queue, entries, next_id, copies, actions, streak, run_state, rng }
    }

    /// Starts on a new connection. The broker has requeued what the last one held, and no post may be running.
    pub fn connected(&mut self, queue: QueueInfo, now: Instant) {
        for id in self.entries.ids_where(|entry| !entry.has_copy()) {
            self.entries.remove(id);
        }
        for id in self.entries.ids_where(|_| true) {
            self.entries.update(id, |entry| entry.at_broker = BrokerState::Copied);
            if self.entries.get(id).is_some_and(|entry| !entry.is_idle()) {
                self.defer(id, now);
            }
        }
        self.actions.clear();
        self.copies.parker_ended();
        (self.queue, self.run_state) = (queue, RunState::Open);
    }

    pub fn delivered(&mut self, tag: u64, message: Message, key: Key, now: Instant) {
        let before_timeout = self.queue.consumer_timeout.map(|timeout| now + max_hold_within(timeout));
        let until = self.policy.hold_until(now).into_iter().chain(before_timeout).min();
        if let Some(id) = copy_headers::copy_id(&message)
            && self.copy_arrived(id, Hold { tag, until, is_copy: true })
        {
            return;
        }
        let entry = Entry {
            expiry: expiry(Some(&message), self.queue.message_ttl, now),
            attempts: Attempts::default(),
            was_replayed: copy_headers::was_replayed(&message),
            message: Arc::new(message),
            key: if self.policy.ordered { Some(Box::default()) } else { key },
            received: now,
            is_suspect: false,
            first_failure: None,
            last_symptom: None,
            state: PostState::New,
            at_broker: BrokerState::Held(Hold { tag, until, is_copy: false }),
        };
        self.entries.add(self.next_id, entry);
        self.next_id += 1;
    }

    /// Records the result of an [`Action::Post`]. Returns the retry tier, if it uses a retry.
    pub fn posted(&mut self, id: u64, outcome: PostOutcome, now: Instant) -> Option<Cause> {
        if !matches!(outcome, PostOutcome::Unauthorized) {
            self.entries.update(id, |entry| entry.attempts.delivered());
        }
        match outcome {
            PostOutcome::Done => {
                self.streak.reset();
                self.finish(id, Settlement::Ack);
            }
            PostOutcome::Unauthorized => self.set(id, PostState::Backoff { cause: None, until: now }),
            PostOutcome::DependencyDown => self.defer(id, now),
            PostOutcome::Failed(failure) => return self.failed(id, failure, now),
        }
        None
    }

    /// Records the result of an [`Action::Park`].
    pub fn parking_reported(&mut self, id: u64, outcome: Outcome, now: Instant) {
        match outcome {
            Outcome::Delayed => {}
            Outcome::Parked { rejects: false } => self.finish(id, Settlement::Ack),
            Outcome::Parked { rejects: true } | Outcome::DeadLetter => self.finish(id, Settlement::Reject),
            _ => self.defer(id, now),
        }
    }

    /// Records the result of an [`Action::Copy`]. If no copy was made, the original stays unacked.
    pub fn copy_reported(&mut self, id: u64, is_confirmed: bool, now: Instant) {
        self.copies.reported(id, is_confirmed);
        let Some(entry) = self.entries.get(id) else { return };
        let BrokerState::Copying { original, arrived, .. } = entry.at_broker else { return };
        if !is_confirmed && arrived.is_none() {
            let at_broker = BrokerState::Held(Hold { until: Some(now + COPY_RETRY), ..original });
            self.entries.update(id, |entry| entry.at_broker = at_broker);
            return;
        }
        self.actions.push_back(Action::Settle(original.tag, Settlement::Ack));
        let keeps_turn = entry.key.is_some() && self.counts().held <= 2 * usize::from(self.window()) + MAX_COPIED;
        if keeps_turn || arrived.is_some() || !entry.is_idle() {
            self.entries.update(id, |entry| entry.at_broker = arrived.map_or(BrokerState::Copied, BrokerState::Held));
        } else {
            self.entries.remove(id);
        }
    }

    pub fn close(&mut self, drain_until: Instant) {
        if self.is_open() {
            self.run_state = RunState::Closing { drain_until };
        }
    }

    pub fn next_action(&mut self, conditions: Conditions) -> Option<Action> {
        let Conditions { is_paused, consumer, now } = conditions;
        while let Some(id) = self.entries.first_due(now) {
            self.advance(id, is_paused, now);
        }
        let action = self.actions.pop_front().or_else(|| self.copy()).or_else(|| self.post(conditions));
        let may_get_more = consumer.is_some() && self.queue.counts_deliveries();
        if let (None, RunState::Closing { .. }, 0, false) =
            (&action, self.run_state, self.counts().posting, may_get_more)
        {
            self.run_state = RunState::AwaitingParker(now + PARKING_GRACE);
        }
        action
    }

    /// The prefetch that the consumer should have, or 0 for no consumer.
    pub fn prefetch(&self, Conditions { is_paused, consumer, .. }: Conditions) -> u16 {
        let (counts, window) = (self.counts(), self.window());
        // A new consumer starts with an empty window, whatever is held already.
        let in_window = if consumer == Some(window) { window.into() } else { 0 };
        if !self.is_open() {
            0
        } else if !is_paused && counts.held <= self.max_waiting().saturating_add(in_window) {
            window
        } else {
            // A quorum queue expires unless it has a consumer or an unacked message.
            // Before RabbitMQ 4.3, a lost node strands the messages of a channel that has only cancelled consumers.
            u16::from(self.queue.counts_deliveries() && (is_paused || counts.unacked == 0))
        }
    }

    /// When [`Self::next_action`] is next needed, once it has returned `None` at `now`.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let end = if let RunState::AwaitingParker(end) = self.run_state { Some(end) } else { None };
        let trial = self.streak.next_trial().filter(|&trial| trial > now);
        [self.entries.next_time(), end, trial].into_iter().flatten().min()
    }

    pub fn counts(&self) -> Counts {
        self.entries.counts()
    }

    /// Whether the endpoint seems to fail every message, so that only trials are posted.
    pub fn is_failing(&self) -> bool {
        self.streak.next_trial().is_some()
    }

    /// Whether a requeue may use up one of a message's deliveries.
    pub fn counts_deliveries(&self) -> bool {
        self.queue.counts_deliveries()
    }

    pub fn has(&self, id: u64) -> bool {
        self.entries.get(id).is_some()
    }

    pub fn is_open(&self) -> bool {
        self.run_state == RunState::Open
    }

    /// Whether the remaining messages must now go back to the queue.
    pub fn is_closed(&self, now: Instant) -> bool {
        matches!(self.run_state, RunState::AwaitingParker(end) if self.counts().with_parker == 0 || end <= now)
    }

    /// Gives up all messages, oldest first.
    pub fn take_leftovers(&mut self) -> (Vec<Leftover>, Copies) {
        let ids = self.entries.ids_where(|_| true);
        let leftover = |id| {
            let entry = self.entries.remove(id)?;
            let (tag, has_key) = (entry.tags().next(), entry.key.is_some());
            Some(Leftover { id, tag, has_key, message: entry.message, received: entry.received })
        };
        (ids.into_iter().filter_map(leftover).collect(), mem::take(&mut self.copies))
    }

    /// How many failed messages later ones may overtake.
    fn max_waiting(&self) -> usize {
        if self.policy.ordered { 0 } else { self.policy.retries.max_waiting }
    }

    /// Messages that await a retry must not use up the prefetch.
    fn window(&self) -> u16 {
        self.concurrency.saturating_add(self.max_waiting()).try_into().unwrap_or(u16::MAX)
    }

    /// Says whether the copy was awaited. Any other copy is a message like the rest.
    fn copy_arrived(&mut self, id: u64, hold: Hold) -> bool {
        if let Some(settlement) = self.copies.take_finished(id) {
            self.actions.push_back(Action::Settle(hold.tag, settlement));
            return true;
        }
        let attach = |entry: &mut Entry| {
            match &mut entry.at_broker {
                BrokerState::Copied => entry.at_broker = BrokerState::Held(hold),
                BrokerState::Copying { arrived: arrived @ None, .. } => *arrived = Some(hold),
                _ => return false,
            }
            true
        };
        self.entries.update(id, attach) == Some(true)
    }

    fn failed(&mut self, id: u64, failure: Failure, now: Instant) -> Option<Cause> {
        let Failure { cause, is_invalid, retry_after, symptom } = failure;
        let (streak, rng, retries) = (&mut self.streak, &mut self.rng, &self.policy.retries);
        if is_invalid {
            streak.reset();
        }
        self.entries.update(id, |entry| {
            let mut attempts = entry.attempts;
            let pause = attempts.retry(cause, retries, rng);
            let evidence = match cause {
                Cause::Patient if pause.is_none() => entry.count_as(Evidence::OutOfRetries),
                Cause::Quick | Cause::Rejected if !is_invalid => entry.count_as(Evidence::Response),
                _ => Evidence::None,
            };
            let decision = if entry.was_replayed { Decision::Count } else { streak.failed(evidence, now, rng) };
            let (tier, pause) = match decision {
                Decision::Count => {
                    entry.attempts = attempts;
                    (Some(cause), pause)
                }
                Decision::Keep => (None, Some(Duration::ZERO)),
                Decision::Park => (None, None),
            };
            let asked = retry_after.unwrap_or_default().min(retries.patient.max_pause);
            entry.first_failure.get_or_insert(now);
            entry.last_symptom = symptom;
            entry.state = match pause {
                Some(pause) => PostState::Backoff { cause: tier, until: now + pause.max(asked) },
                None => PostState::GivenUp { cause, at: now },
            };
            pause.and(tier)
        })?
    }

    /// Does what is due for one message.
    fn advance(&mut self, id: u64, is_paused: bool, now: Instant) {
        let Some(entry) = self.entries.get(id) else { return };
        let may_park = !is_paused && !self.is_failing();
        match entry.state {
            // The broker finds it expired, and dead-letters or drops it as it would have in the queue.
            _ if entry.is_expired(now) => self.requeue(id),
            PostState::GivenUp { .. } if is_paused => self.defer(id, now),
            PostState::GivenUp { cause, .. } => self.park(id, cause, now),
            PostState::Backoff { cause: Some(cause), .. } if may_park && entry.is_past_hold(now) => {
                let evidence = self.entries.update(id, |entry| entry.count_as(Evidence::OutOfRetries));
                match self.streak.failed(evidence.unwrap_or(Evidence::None), now, &mut self.rng) {
                    Decision::Keep => self.defer(id, now),
                    Decision::Count | Decision::Park => self.park(id, cause, now),
                }
            }
            PostState::Backoff { until, .. } if until <= now => self.set(id, PostState::Due),
            _ => self.end_hold(id, now),
        }
    }

    fn end_hold(&mut self, id: u64, now: Instant) {
        let makes_copy = self.queue.counts_deliveries();
        if !makes_copy {
            // Closing the connection requeues all messages together, which keeps their order.
            self.close(now);
        }
        self.entries.update(id, |entry| {
            let BrokerState::Held(original) = entry.at_broker else { return };
            entry.at_broker = if makes_copy {
                self.copies.request(id);
                BrokerState::Copying {
                    original,
                    arrived: None,
                    copy: Arc::new(copy_headers::for_return(&entry.message, Some(id))),
                }
            } else {
                BrokerState::Held(Hold { until: None, ..original })
            };
        });
    }

    fn copy(&mut self) -> Option<Action> {
        loop {
            let id = self.copies.next_to_send()?;
            if let Some(Entry { at_broker: BrokerState::Copying { copy, .. }, received, .. }) = self.entries.get(id) {
                return Some(Action::Copy { id, message: copy.clone(), received: *received });
            }
            self.copies.reported(id, false);
        }
    }

    fn post(&mut self, Conditions { is_paused, consumer, now }: Conditions) -> Option<Action> {
        let posting = self.counts().posting;
        if is_paused || posting >= self.concurrency {
            return None;
        }
        let (id, _) = match (self.run_state, self.streak.next_trial()) {
            (RunState::Open, None) => self.entries.ready().next(),
            // If a run of bad messages began the streak, the newest untried message is the likeliest to end it.
            (RunState::Open, Some(trial)) if trial <= now && posting == 0 => {
                self.entries.ready().rev().min_by_key(|(_, entry)| entry.attempts.deliveries())
            }
            (RunState::Closing { drain_until }, None)
                if now < drain_until && consumer.is_none() && self.queue.counts_deliveries() =>
            {
                self.entries.ready().find(|(_, entry)| entry.key.is_some())
            }
            _ => None,
        }?;
        self.streak.trial_began();
        self.entries.update(id, |entry| {
            entry.state = PostState::Posting;
            Action::Post { id, message: entry.message.clone(), attempt: entry.attempts.deliveries() + 1 }
        })
    }

    fn park(&mut self, id: u64, cause: Cause, now: Instant) {
        self.entries.update(id, |entry| {
            let reason = ParkReason {
                cause,
                deliveries: entry.attempts.deliveries(),
                is_past_hold: !matches!(entry.state, PostState::GivenUp { .. }),
                symptom: entry.last_symptom.clone(),
                consumer: self.name.clone(),
                failing_for: now - entry.first_failure.unwrap_or(now),
            };
            let is_original = matches!(entry.at_broker, BrokerState::Held(Hold { is_copy: false, .. }));
            let copied_to = (!is_original).then_some(&*self.policy.queue);
            let message = Arc::new(copy_headers::for_parking(&entry.message, copied_to));
            entry.state = PostState::Parking { since: now, _copy: message.clone() };
            self.actions.push_back(Action::Park { id, message, received: entry.received, reason });
        });
    }

    /// Settles a message that needs no more posts, and remembers to settle a copy that is still to arrive.
    fn finish(&mut self, id: u64, settlement: Settlement) {
        let Some(entry) = self.entries.remove(id) else { return };
        let mut tags = entry.tags();
        // Only one of a message and its copy may be dead-lettered.
        self.actions.extend(tags.next().map(|tag| Action::Settle(tag, settlement)));
        self.actions.extend(tags.map(|tag| Action::Settle(tag, Settlement::Ack)));
        match entry.at_broker {
            BrokerState::Copied => self.copies.finish(id, settlement),
            BrokerState::Copying { arrived: None, .. } => self.copies.finish(id, Settlement::Ack),
            _ => {}
        }
    }

    fn requeue(&mut self, id: u64) {
        let tags = self.entries.remove(id).into_iter().flat_map(|entry| entry.tags());
        self.actions.extend(tags.map(|tag| Action::Settle(tag, Settlement::Requeue)));
    }

    fn defer(&mut self, id: u64, now: Instant) {
        self.set(id, PostState::Backoff { cause: None, until: now + self.policy.retries.patient.first_pause });
    }

    fn set(&mut self, id: u64, state: PostState) {
        self.entries.update(id, |entry| entry.state = state);
    }
}
