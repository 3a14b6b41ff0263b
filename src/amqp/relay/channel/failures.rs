//! Decides what becomes of a delivery that has failed or that the client cannot take: a retry, parking or its queue.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::consumer::Consumer;
use super::delivery::{Delivery, DeliveryState, Failure, Mark};
use super::hand_off::HandOff;
use super::redeliveries::Redeliveries;
use super::settlement::Settlement;
use super::unsettled::Unsettled;
use super::{BrokerTag, Context};
use crate::amqp::message::Message;
use crate::amqp::parking::{Job, Outcome, PARKING_GRACE, ParkReason, Symptom, Task, format};
use crate::amqp::relay::PeerQuery;
use crate::amqp::retry::{Cause, History, Policy};
use crate::config::OnReject;

/// A clean close counts as a crash if a quorum queue has counted this many deliveries against a message already.
const REPEATED_CLOSES: u64 = 2;

pub(super) struct Failures<'a> {
    unsettled: &'a mut Unsettled,
    cx: &'a mut Context,
}

impl<'a> Failures<'a> {
    pub fn new(unsettled: &'a mut Unsettled, cx: &'a mut Context) -> Self {
        Self { unsettled, cx }
    }

    pub fn fail(&mut self, mut delivery: Delivery, policy: &Policy, requeue: bool) {
        if requeue && self.unsettled.live_consumer(&delivery).is_none() {
            return self.abandon(delivery);
        }
        delivery.message.take_if(|message| !message.is_complete());
        self.unsettled.note_failure(&mut delivery);
        if let Some(window) = delivery.window {
            self.unsettled.consumers_mut().update(window.consumer, |consumer| consumer.follow_dependencies(self.cx));
        }
        if self.unsettled.live_consumer(&delivery).is_some_and(Consumer::is_paused) {
            return self.defer(delivery);
        }
        let had_trouble = policy.had_trouble(&self.cx.shared.health, self.cx.info.address, delivery.sent_at);
        let cause = policy.classify(requeue, had_trouble);
        let codes = self.cx.shared.health.sql_errors.since(self.cx.info.address, delivery.sent_at);
        if let (None, Some(window)) = (&delivery.history, delivery.window) {
            self.unsettled.consumers_mut().update(window.consumer, Consumer::failed_another);
        }
        delivery.history.get_or_insert_with(|| Box::new(History::new(self.cx.now))).failed(cause, codes);
        let failure = Failure { cause, requeue };
        if let Some(delivery) = HandOff::new(self.unsettled, self.cx).await_count(delivery, failure, false) {
            self.retry(delivery, policy, failure);
        }
    }

    /// Goes on with a failure for which the consumer is not to blame.
    pub fn blame(&mut self, delivery: Delivery, failure: Failure, is_last: bool) {
        match delivery.policy.clone() {
            Some(policy) if is_last => self.park(delivery, policy, failure),
            Some(policy) => self.retry(delivery, &policy, failure),
            None => self.requeue(delivery),
        }
    }

    fn redeliveries(&mut self) -> Redeliveries<'_> {
        Redeliveries::new(self.unsettled, self.cx)
    }

    fn retry(&mut self, mut delivery: Delivery, policy: &Policy, failure: Failure) {
        match delivery.attempts.retry(failure.cause, &policy.retries, &mut self.cx.rng) {
            Some(pause) => self.pause(delivery, failure, pause),
            None if failure.cause != Cause::Patient && !self.cx.shared.health.peers().is_empty() => {
                let id = self.unsettled.id_of(delivery.tag);
                let query = self.cx.peer_query.get_or_insert(PeerQuery { ids: Vec::new(), since: delivery.sent_at });
                query.ids.push(id);
                query.since = query.since.min(delivery.sent_at);
                self.unsettled.wait(
                    delivery,
                    DeliveryState::AskingPeers(failure),
                    Some(self.cx.now + PARKING_GRACE),
                    self.cx,
                );
            }
            None => self.give_up(delivery, failure),
        }
    }

    pub fn peers_replied(&mut self, tag: BrokerTag, had_trouble: bool) {
        if let Some(&Delivery { state: DeliveryState::AskingPeers(failure), .. }) =
            self.unsettled.deliveries().waiting(tag)
            && let Some((delivery, _)) = self.unsettled.take_waiting(tag)
        {
            match delivery.policy.clone().filter(|_| had_trouble) {
                Some(policy) => self.retry(delivery, &policy, Failure { cause: Cause::Patient, ..failure }),
                None => self.give_up(delivery, failure),
            }
        }
    }

    /// Uses no attempt. The message is delivered when its consumer has room.
    pub fn defer(&mut self, delivery: Delivery) {
        if self.unsettled.live_consumer(&delivery).is_none() {
            return self.abandon(delivery);
        }
        self.wait(delivery, DeliveryState::Deferred, None);
    }

    fn pause(&mut self, delivery: Delivery, failure: Failure, pause: Duration) {
        if self.unsettled.live_consumer(&delivery).is_none() {
            return self.abandon(delivery);
        }
        self.wait(delivery, DeliveryState::Backoff(failure), Some(pause));
        // Past `max_hold`, start parking now, so that an immediate close waits for it.
        self.advance();
    }

    /// It waits for `pause`, but no longer than `max_hold` and its time to live allow.
    pub fn wait(&mut self, delivery: Delivery, state: DeliveryState, pause: Option<Duration>) {
        let limits = [pause.map(|pause| self.cx.now + pause), delivery.hold_until(), delivery.expires_at()];
        self.unsettled.wait(delivery, state, limits.into_iter().flatten().min(), self.cx);
    }

    pub fn give_up(&mut self, delivery: Delivery, failure: Failure) {
        let Some(policy) = delivery.policy.clone() else {
            return self.requeue(delivery);
        };
        // An outage can use up the retries before the breaker opens.
        if self.unsettled.live_consumer(&delivery).is_some_and(Consumer::is_paused)
            || policy.depends_on.iter().any(|name| self.cx.shared.health.is_failing(name))
        {
            return match delivery.hold_until() {
                Some(end) if end <= self.cx.now => self.give_back(delivery),
                _ => self.pause(delivery, failure, policy.retries.patient.max_pause),
            };
        }
        if let Some(delivery) = HandOff::new(self.unsettled, self.cx).await_count(delivery, failure, true) {
            self.park(delivery, policy, failure);
        }
    }

    fn park(&mut self, delivery: Delivery, policy: Arc<Policy>, failure: Failure) {
        let Some(mut delivery) = HandOff::new(self.unsettled, self.cx).await_other_consumer(delivery, failure) else {
            return;
        };
        let is =
            |test: fn(&Message, &[u8]) -> bool| delivery.message.as_ref().is_some_and(|it| test(it, &policy.queue));
        if !failure.requeue
            && (policy.retries.on_reject == OnReject::Forward || is(format::was_dead_lettered))
            && !is(format::has_lost_its_key)
        {
            return self.unsettled.settle(delivery, Settlement::REJECT, self.cx);
        }
        let Some(message) = delivery.message.take().map(Arc::new) else {
            // There was no memory for a copy. There may be when it is delivered again.
            return self.pause(delivery, failure, policy.retries.quick.first_pause);
        };
        let reason = self.reason(&delivery, failure.cause);
        self.submit(&delivery, &message, policy, Task::Park { reason, requeue: failure.requeue, may_be_outage: true });
        let until = delivery.hold_until().map(|end| end.max(self.cx.now + PARKING_GRACE));
        self.unsettled.wait(delivery, DeliveryState::Parking(failure, message), until, self.cx);
    }

    fn reason(&self, delivery: &Delivery, cause: Cause) -> ParkReason {
        let (suspect, now) = (delivery.suspect().filter(|_| cause == Cause::Crashed), self.cx.now);
        let history = suspect.map(|suspect| &suspect.history).or(delivery.history.as_deref());
        let tag = self.unsettled.consumers().of(delivery.window).map(Consumer::tag);
        ParkReason {
            cause,
            deliveries: suspect.map_or(delivery.attempts.deliveries(), |suspect| suspect.crashes),
            is_past_hold: delivery.hold_until().is_some_and(|end| end <= now),
            symptom: history.and_then(History::sqlstate).map(Symptom::SqlState),
            consumer: suspect
                .and_then(|suspect| suspect.park_for.clone())
                .unwrap_or_else(|| self.cx.info.describe(tag)),
            failing_for: now - history.map_or(now, History::first_failure),
        }
    }

    /// Lets go of a delivery whose consumer has ended. A requeue counts as a delivery, which only a message that the
    /// client has had may be charged, and not again and again: some libraries nack what they prefetched as they close.
    fn abandon(&mut self, delivery: Delivery) {
        let has_consumed = delivery.window.is_some();
        if delivery.is_unseen() || has_consumed && delivery.has_used(REPEATED_CLOSES) {
            self.give_back(delivery)
        } else {
            self.requeue(delivery)
        }
    }

    /// Abandons the deliveries with these `tags`, apart from those that are on their way out already.
    pub fn abandon_all(&mut self, tags: Vec<BrokerTag>) {
        self.unsettled.release(tags.iter().copied(), self.cx);
        for tag in tags {
            if self.unsettled.deliveries().waiting(tag).is_some_and(|delivery| !delivery.state.is_leaving())
                && let Some((delivery, _)) = self.unsettled.take_waiting(tag)
            {
                self.abandon(delivery);
            }
        }
    }

    /// Starts to give back the deliveries that the client has never had, since closing the channel would requeue them.
    pub fn give_back_unseen(&mut self) {
        let unseen = self.unsettled.deliveries().all_waiting().filter(|it| it.is_unseen() && it.state.awaits_client());
        let tags = unseen.filter(|delivery| delivery.policy.is_some()).map(|delivery| delivery.tag).collect();
        self.abandon_all(tags);
    }

    /// Whether clients keep closing over one of these messages: a delivery limit would soon take it, or it has been
    /// copied after a crash already.
    pub fn has_repeated_closes(&self) -> bool {
        let deliveries = self.unsettled.deliveries();
        let waiting = deliveries.all_waiting().filter(|it| !it.state.is_leaving() && !it.is_unseen());
        deliveries
            .all_held()
            .chain(waiting)
            .any(|delivery| delivery.has_used(REPEATED_CLOSES) || delivery.crash_count(self.cx).is_some())
    }

    /// From now on, riprap's own settlements would be a part of the client's transaction. The deliveries that the client
    /// has never had stay, and get no retries.
    pub fn begin_transactions(&mut self) {
        let tags = self.unsettled.all_waiting();
        self.unsettled.begin_transactions();
        self.unsettled.release(tags.iter().copied(), self.cx);
        for tag in tags {
            match self.unsettled.take_waiting(tag) {
                Some((delivery, state)) if delivery.is_unseen() && state.awaits_client() => {
                    self.unsettled.wait(Delivery { policy: None, ..delivery }, DeliveryState::Deferred, None, self.cx);
                }
                Some((delivery, _)) => self.requeue(delivery),
                None => {}
            }
        }
    }

    /// Returns a message to its queue without using up one of its deliveries, if the parker can.
    pub fn give_back(&mut self, delivery: Delivery) {
        let task = Task::Return { keeps_order: delivery.keeps_order() };
        self.hand_to_parker(delivery, task);
    }

    /// `task` is a way back to the queue.
    pub fn hand_to_parker(&mut self, mut delivery: Delivery, task: Task) {
        let is_redelivery = delivery.redelivered || !delivery.is_unseen();
        if let Some(message) = delivery.message.as_mut().filter(|_| is_redelivery)
            && let Ok(header) = format::redelivered(message)
        {
            message.set_header(&header);
        }
        let (Some(policy), Some(message)) = (delivery.policy.clone(), delivery.message.take().map(Arc::new)) else {
            return self.requeue_in_order(delivery);
        };
        self.submit(&delivery, &message, policy, task);
        self.unsettled.wait(delivery, DeliveryState::Returning(message), Some(self.cx.now + PARKING_GRACE), self.cx);
    }

    fn submit(&mut self, delivery: &Delivery, message: &Arc<Message>, policy: Arc<Policy>, task: Task) {
        let (id, login, received) = (self.unsettled.id_of(delivery.tag), self.cx.info.login.clone(), delivery.received);
        self.cx.jobs.push_back(Job { id, message: Arc::downgrade(message), policy, login, received, task });
    }

    fn requeue(&mut self, delivery: Delivery) {
        self.unsettled.settle(delivery, Settlement::REQUEUE, self.cx);
    }

    /// A quorum queue with no delivery limit puts a nacked message last, but keeps the order if the channel closes. So
    /// a channel that has nothing else to lose is reopened instead.
    fn requeue_in_order(&mut self, delivery: Delivery) {
        let (consumers, deliveries) = (self.unsettled.consumers(), self.unsettled.deliveries());
        let is_ordered = |delivery: &Delivery| self.unsettled.live_consumer(delivery).is_some_and(Consumer::is_ordered);
        let may_reopen = is_ordered(&delivery)
            && deliveries.oldest_held().is_none()
            && consumers.iter().all(|consumer| consumer.is_paused() && !consumer.is_pausing())
            && deliveries.all_waiting().all(|other| is_ordered(other) || !other.is_unseen());
        if !(may_reopen && self.cx.upstream.reopen(self.unsettled.channel())) {
            self.requeue(delivery);
        }
    }

    /// A delivery stays in the parker's states until it is settled or dropped, so the tag is still its own.
    pub fn parker_reported(&mut self, tag: BrokerTag, outcome: Outcome) {
        let Some(delivery) = self.unsettled.deliveries().waiting(tag) else { return };
        let is_parking = matches!(delivery.state, DeliveryState::Parking(..) | DeliveryState::Unparked(..));
        if !is_parking && matches!(outcome, Outcome::Delayed | Outcome::DependencyDown) {
            return;
        }
        if let (Outcome::Parked { .. }, Some(policy)) = (outcome, &delivery.policy) {
            self.cx.shared.stats.parked(&self.cx.key(&policy.queue));
        }
        if let (Outcome::Parked { .. } | Outcome::DeadLetter, Some(Mark::Suspect(digest, _))) =
            (outcome, delivery.mark.as_deref())
        {
            self.cx.end_block(self.cx.shared.repeats.crashes.forget(*digest));
        }
        let Some((mut delivery, state)) = self.unsettled.take_waiting(tag) else { return };
        let parking = match state {
            DeliveryState::Parking(failure, message) => Some((failure, Some(message))),
            DeliveryState::Unparked(failure, message) => Some((failure, message)),
            DeliveryState::Withheld(settlement) => return self.unsettled.settle(delivery, settlement, self.cx),
            _ => None,
        };
        match (outcome, parking, delivery.policy.clone()) {
            (Outcome::Parked { rejects: false } | Outcome::Republished, ..) => {
                self.unsettled.settle(delivery, Settlement::Ack, self.cx);
            }
            (Outcome::Parked { rejects: true } | Outcome::DeadLetter, ..) => {
                self.unsettled.settle(delivery, Settlement::REJECT, self.cx);
            }
            (Outcome::DependencyDown, Some((failure, message)), Some(policy)) => {
                delivery.message = message.and_then(Arc::into_inner);
                self.fail(delivery, &policy, failure.requeue);
            }
            (Outcome::Delayed, Some((failure, message)), _) => {
                // Messages that may never be parked leave half of the memory to those that can be retried.
                let memory = &self.cx.shared.memory;
                let message =
                    message.filter(|_| memory.used() <= memory.limit() / 2 || delivery.hold_until().is_none());
                let until = delivery.hold_until();
                self.unsettled.wait(delivery, DeliveryState::Unparked(failure, message), until, self.cx);
            }
            _ => self.requeue_in_order(delivery),
        }
    }

    /// Handles each delivery whose pause, `max_hold` or time to live has ended.
    pub fn advance(&mut self) {
        while let Some(tag) = self.unsettled.retry_queue().first_due(self.cx.now)
            && let Some((delivery, state)) = self.unsettled.take_waiting(tag)
        {
            let has_passed = |time: Option<Instant>| time.is_some_and(|time| time <= self.cx.now);
            match state {
                DeliveryState::AskingPeers(failure) | DeliveryState::AwaitingOtherConsumer(failure) => {
                    self.give_up(delivery, failure)
                }
                DeliveryState::AwaitingCount { failure, is_last } => self.blame(delivery, failure, is_last),
                // The broker expires it, and dead-letters it if its queue says so.
                _ if (state.awaits_client() || matches!(state, DeliveryState::Backoff(_)))
                    && has_passed(delivery.expires_at()) =>
                {
                    self.requeue(delivery);
                }
                DeliveryState::Deferred => self.give_back(delivery),
                _ if state.is_held_back() && has_passed(delivery.hold_until()) => self.give_back(delivery),
                DeliveryState::Duplicate(digest) => self.redeliveries().check_late_acks(delivery, digest),
                DeliveryState::Suspected { is_due: false } => self.redeliveries().await_turn(delivery),
                DeliveryState::Suspected { is_due: true } => self.defer(delivery),
                DeliveryState::Backoff(failure) if delivery.message.is_none() => {
                    self.cx.retried(delivery.policy.as_deref(), failure.cause);
                    self.requeue(delivery);
                }
                DeliveryState::Backoff(failure) if !has_passed(delivery.hold_until()) => {
                    self.wait(delivery, DeliveryState::Due(failure), None);
                }
                DeliveryState::Backoff(failure) | DeliveryState::Due(failure) => self.give_up(delivery, failure),
                _ => self.requeue_in_order(delivery),
            }
        }
    }
}
