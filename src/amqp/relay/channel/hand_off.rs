//! Takes failed messages from a consumer that seems to be broken, if their queue has other consumers.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use super::consumer::Consumer;
use super::delivery::{Delivery, DeliveryState, Failure};
use super::failures::Failures;
use super::suspension::ALONE_FOR;
use super::unsettled::Unsettled;
use super::windows::{ConsumerId, WindowId};
use super::{BrokerTag, Context};
use crate::amqp::parking::PARKING_GRACE;
use crate::amqp::relay::{ConsumerCount, Purpose, QueueConsumers};
use crate::amqp::retry::Cause;

pub(super) struct HandOff<'a> {
    unsettled: &'a mut Unsettled,
    cx: &'a mut Context,
}

impl<'a> HandOff<'a> {
    pub fn new(unsettled: &'a mut Unsettled, cx: &'a mut Context) -> Self {
        Self { unsettled, cx }
    }

    fn failures(&mut self) -> Failures<'_> {
        Failures::new(self.unsettled, self.cx)
    }

    /// Keeps the delivery until the queue's consumers are counted, if its consumer may be broken. Otherwise returns it.
    /// `is_last` says that it has no retry left.
    pub fn await_count(&mut self, delivery: Delivery, failure: Failure, is_last: bool) -> Option<Delivery> {
        let consumer = self.unsettled.consumers().of(delivery.window);
        let Some(consumer) = consumer.filter(|consumer| self.needs_count(consumer, &delivery, failure, is_last)) else {
            return Some(delivery);
        };
        self.count(consumer.id(), delivery.window);
        let latest = delivery.hold_until().map(|end| end.max(self.cx.now + PARKING_GRACE));
        let until = latest.into_iter().chain([self.cx.now + ConsumerCount::TIMEOUT]).min();
        self.unsettled.wait(delivery, DeliveryState::AwaitingCount { failure, is_last }, until, self.cx);
        None
    }

    /// Keeps a delivery that is about to be parked, if its consumer may be to blame and another is expected back.
    /// Otherwise returns it.
    pub fn await_other_consumer(&mut self, delivery: Delivery, failure: Failure) -> Option<Delivery> {
        let until = self.cx.now + ALONE_FOR;
        let may_wait = |consumer: &Consumer| {
            may_hand_off(consumer, failure)
                && consumer.suspension().seems_broken(self.first_failure(&delivery))
                && delivery.hold_until().is_none_or(|end| until < end)
                && consumer.expects_other_consumer(self.cx)
        };
        if !self.unsettled.consumers().of(delivery.window).is_some_and(may_wait) {
            return Some(delivery);
        }
        self.unsettled.wait(delivery, DeliveryState::AwaitingOtherConsumer(failure), Some(until), self.cx);
        None
    }

    fn first_failure(&self, delivery: &Delivery) -> Instant {
        delivery.history.as_ref().map_or(self.cx.now, |history| history.first_failure())
    }

    fn needs_count(&self, consumer: &Consumer, delivery: &Delivery, failure: Failure, is_last: bool) -> bool {
        let (suspension, hand_offs) = (consumer.suspension(), &self.cx.shared.repeats.hand_offs);
        let is_suspended = suspension.is_suspended();
        let since = self.first_failure(delivery);
        // A message that comes back to the consumer that it was taken from has fared no better elsewhere.
        let has_circled = |digest| {
            hand_offs.is_exhausted(digest)
                || !suspension.may_get_own_back() && hand_offs.was_taken_from(digest, consumer.id().0)
        };
        may_hand_off(consumer, failure)
            && (is_suspended || is_last && suspension.needs_count(since, self.cx.now))
            && !(delivery.redelivered && delivery.digest(self.cx).is_some_and(has_circled))
    }

    /// Asks for the queue's consumers. `in_hand` is the window of a delivery that is neither held nor waiting.
    fn count(&mut self, id: ConsumerId, in_hand: Option<WindowId>) {
        let Some(consumer) = self.unsettled.consumers().get(id) else { return };
        if !consumer.suspension().is_counting() {
            self.cx.counts.push(self.question(consumer, in_hand));
        }
        self.unsettled.consumers_mut().update(id, |consumer| consumer.begin_count(in_hand.is_some()));
    }

    fn question(&self, consumer: &Consumer, in_hand: Option<WindowId>) -> ConsumerCount {
        let windows = self.busy_windows(consumer, in_hand);
        ConsumerCount {
            purpose: Purpose::HandOff,
            channel: self.unsettled.channel(),
            consumer: consumer.id(),
            queue: consumer.queue().into(),
            windows,
            is_repeat: consumer.suspension().is_counting(),
            has_cancelled: windows > consumer.open_windows().count() || consumer.may_be_overcounted(self.cx.now),
        }
    }

    /// How many of its windows are open or have unsettled deliveries.
    fn busy_windows(&self, consumer: &Consumer, in_hand: Option<WindowId>) -> usize {
        let deliveries = self.unsettled.deliveries();
        let used = deliveries.all_held().chain(deliveries.all_waiting()).filter_map(|it| it.window).chain(in_hand);
        let used = used.filter(|window| window.consumer == consumer.id()).map(|window| window.number);
        BTreeSet::from_iter(used.chain(consumer.open_windows())).len()
    }

    /// Does what is due for a consumer that may be suspended.
    pub fn advance(&mut self, id: ConsumerId) {
        self.hand_back(id);
        if self.unsettled.consumers().get(id).is_some_and(|consumer| consumer.must_count(self.cx.now)) {
            self.count(id, None);
        }
    }

    pub fn counted(&mut self, id: ConsumerId, found: QueueConsumers) {
        let Some(consumer) = self.unsettled.consumers().get(id) else {
            // It was cancelled meanwhile, and a close may be waiting for its messages.
            let waiting = self.unsettled.deliveries().all_waiting();
            let own = waiting.filter(|delivery| delivery.window.is_some_and(|window| window.consumer == id));
            return self.blame_messages(own.map(|delivery| delivery.tag).collect());
        };
        if found.count > 0 && self.cx.upstream.is_changing_consumers(self.unsettled.channel()) {
            // A slow broker counted other windows than those that are open here.
            return self.cx.counts.push(self.question(consumer, None));
        }
        let own =
            if found.includes_cancelled { self.busy_windows(consumer, None) } else { consumer.open_windows().count() };
        let has_others = found.count > own;
        let may_be_own = found.includes_cancelled && consumer.may_be_overcounted(self.cx.now);
        if has_others && may_be_own && !consumer.suspension().has_seen_others() {
            // Until the answer, its failed messages wait, so it soon settles no more.
            return self.cx.counts.push(self.question(consumer, None));
        }
        if self.unsettled.consumers_mut().update(id, |consumer| consumer.counted(has_others, self.cx)) == Some(true) {
            return self.hand_back(id);
        }
        self.blame_messages(self.unsettled.consumers().get(id).map(Consumer::waiting).unwrap_or_default());
    }

    /// Goes on with the failures of those deliveries with these `tags` that waited for a count.
    fn blame_messages(&mut self, tags: Vec<BrokerTag>) {
        for tag in tags {
            if let Some(&Delivery { state: DeliveryState::AwaitingCount { failure, is_last }, .. }) =
                self.unsettled.deliveries().waiting(tag)
                && let Some((delivery, _)) = self.unsettled.take_waiting(tag)
            {
                self.failures().blame(delivery, failure, is_last);
            }
        }
    }

    /// Returns a suspended consumer's waiting messages to their queue, once its windows are closed. Those that it
    /// rejected stay.
    fn hand_back(&mut self, id: ConsumerId) {
        if !self.unsettled.consumers().get(id).is_some_and(Consumer::must_hand_back) {
            return;
        }
        self.unsettled.consumers_mut().update(id, Consumer::handed_back);
        let shared = self.cx.shared.clone();
        let (hand_offs, mut failed) = (&shared.repeats.hand_offs, HashMap::new());
        for tag in self.unsettled.consumers().get(id).map(Consumer::waiting).unwrap_or_default() {
            let Some(delivery) = self.unsettled.deliveries().waiting(tag) else { continue };
            match delivery.state {
                DeliveryState::Backoff(failure)
                | DeliveryState::Due(failure)
                | DeliveryState::AwaitingOtherConsumer(failure)
                | DeliveryState::AwaitingCount { failure, .. }
                    if failure.requeue =>
                {
                    match delivery.digest(self.cx) {
                        Some(digest) if delivery.redelivered && hand_offs.is_exhausted(digest) => continue,
                        Some(digest) => {
                            let (identical, are_redelivered) = failed.entry(digest).or_insert((0, true));
                            *identical += 1;
                            *are_redelivered &= delivery.redelivered;
                        }
                        None => {}
                    }
                }
                _ if delivery.is_unseen() && delivery.state.awaits_client() => {}
                _ => continue,
            }
            if let Some((delivery, _)) = self.unsettled.take_waiting(tag) {
                self.failures().give_back(delivery);
            }
        }
        for (digest, (identical, are_redelivered)) in failed {
            hand_offs.record(digest, id.0, identical, are_redelivered);
        }
    }
}

fn may_hand_off(consumer: &Consumer, failure: Failure) -> bool {
    failure.requeue && failure.cause == Cause::Quick && consumer.may_be_suspended()
}
