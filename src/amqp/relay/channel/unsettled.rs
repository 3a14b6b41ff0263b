//! Moves a delivery from one state to the next, and keeps the consumers, the deliveries and the retry queue in step.

use std::mem;
use std::time::Instant;

use super::consumer::Consumer;
use super::consumers::Consumers;
use super::deliveries::Deliveries;
use super::delivery::{Delivery, DeliveryState, Mark};
use super::settlement::Settlement;
use super::windows::WindowId;
use super::{BrokerTag, ClientTag, Context, DeliveryId};
use crate::amqp::repeats::LateAcks;
use crate::amqp::retry::Schedule;
use crate::amqp::wire::{Frame, Method};

/// When each delivery that waits in riprap is next due.
type RetryQueue = Schedule<BrokerTag, ()>;

#[derive(Default)]
pub(super) struct Unsettled {
    channel: u16,
    /// Distinguishes channels that reuse a number.
    serial: u64,
    consumers: Consumers,
    deliveries: Deliveries,
    retry_queue: RetryQueue,
    /// On a transactional channel, the deliveries that a rollback would restore.
    uncommitted: Option<Vec<(ClientTag, Delivery)>>,
}

impl Unsettled {
    pub fn new(channel: u16, serial: u64) -> Self {
        Self { channel, serial, ..Self::default() }
    }

    pub fn id_of(&self, tag: BrokerTag) -> DeliveryId {
        DeliveryId { channel: self.channel, serial: self.serial, tag }
    }

    pub fn channel(&self) -> u16 {
        self.channel
    }

    #[inline]
    pub fn consumers(&self) -> &Consumers {
        &self.consumers
    }

    #[inline]
    pub fn consumers_mut(&mut self) -> &mut Consumers {
        &mut self.consumers
    }

    #[inline]
    pub fn deliveries(&self) -> &Deliveries {
        &self.deliveries
    }

    /// The consumer of a delivery, unless that has been cancelled.
    pub fn live_consumer(&self, delivery: &Delivery) -> Option<&Consumer> {
        self.consumers.of(delivery.window).filter(|consumer| !consumer.is_cancelled())
    }

    pub fn retry_queue(&self) -> &RetryQueue {
        &self.retry_queue
    }

    #[inline]
    pub fn take_tag(&mut self) -> ClientTag {
        self.deliveries.take_tag()
    }

    #[inline]
    pub fn extend_held(&mut self, tag: ClientTag, body: Frame<'_>) {
        self.deliveries.extend_held(tag, body);
    }

    #[inline]
    fn update<T>(&mut self, window: Option<WindowId>, change: impl FnOnce(&mut Consumer, u64) -> T) -> Option<T> {
        let WindowId { consumer, number } = window?;
        self.consumers.update(consumer, |consumer| change(consumer, number))
    }

    /// The broker has begun to send a message of this `size`.
    #[inline]
    pub fn arrived(&mut self, delivery: &Delivery, size: u64, header: &[u8], cx: &Context) {
        self.update(delivery.window, |consumer, window| consumer.arrived(window, size, header, cx));
    }

    #[inline]
    pub fn hold(&mut self, tag: ClientTag, delivery: Delivery) {
        self.update(delivery.window, |consumer, _| consumer.held());
        self.deliveries.hold(tag, delivery);
    }

    #[inline]
    pub fn take_held(&mut self, tag: ClientTag) -> Option<Delivery> {
        let delivery = self.deliveries.take_held(tag)?;
        self.update(delivery.window, |consumer, _| consumer.released());
        Some(delivery)
    }

    /// The same for a delivery that the client has acked.
    #[inline]
    pub fn take_acked(&mut self, tag: ClientTag, cx: &Context) -> Option<Delivery> {
        let mut delivery = self.deliveries.take_held(tag)?;
        self.update(delivery.window, |consumer, _| consumer.acked(cx));
        match delivery.mark.take().map(|mark| *mark) {
            Some(Mark::Suspect(digest, _)) => cx.end_block(cx.shared.repeats.crashes.acked(digest, cx.now)),
            Some(Mark::Stale(lost)) if !self.is_transactional() => lost.acked(cx.now),
            _ => {}
        }
        Some(delivery)
    }

    pub fn note_failure(&mut self, delivery: &mut Delivery) {
        if !mem::replace(&mut delivery.has_failed, true) {
            self.update(delivery.window, |consumer, window| consumer.failed(window));
        }
    }

    /// With no `until`, it is never due.
    pub fn wait(&mut self, mut delivery: Delivery, state: DeliveryState, until: Option<Instant>, cx: &Context) {
        delivery.state = state;
        self.update(delivery.window, |consumer, _| consumer.began_waiting(&delivery));
        self.retry_queue.insert(delivery.tag, (), until);
        self.deliveries.wait(delivery, cx);
    }

    /// Gives the delivery, and the state that it has left.
    pub fn take_waiting(&mut self, tag: BrokerTag) -> Option<(Delivery, DeliveryState)> {
        let mut delivery = self.deliveries.take_waiting(tag)?;
        self.retry_queue.remove(tag);
        self.update(delivery.window, |consumer, _| consumer.stopped_waiting(&delivery));
        let state = mem::replace(&mut delivery.state, DeliveryState::Held);
        Some((delivery, state))
    }

    /// Settles a delivery at the broker, or will once its consumer's windows are closed.
    #[inline]
    pub fn settle(&mut self, delivery: Delivery, settlement: Settlement, cx: &mut Context) {
        if self.is_withheld(&delivery) {
            return self.wait(Delivery { message: None, ..delivery }, DeliveryState::Withheld(settlement), None, cx);
        }
        self.settled(&delivery, cx);
        cx.upstream.send(self.channel, settlement.method(delivery.tag));
    }

    /// The same for the client's own settlement of the delivery with this `tag`, which a rollback can undo.
    #[inline]
    pub fn settle_for_client(&mut self, tag: ClientTag, delivery: Delivery, settlement: Settlement, cx: &mut Context) {
        let Some(uncommitted) = &mut self.uncommitted else { return self.settle(delivery, settlement, cx) };
        cx.upstream.send(self.channel, settlement.method(delivery.tag));
        uncommitted.push((tag, Delivery { message: None, ..delivery }));
    }

    /// Acks the deliveries that the client holds up to `last`, with one ack for as many as that can cover.
    pub fn ack_through(&mut self, last: ClientTag, cx: &mut Context) {
        let (mut is_contiguous, mut highest) = (self.deliveries.is_in_order() && !self.is_transactional(), None);
        let mut rest = Vec::new();
        while let Some(tag) = self.deliveries.oldest_held().filter(|&tag| tag <= last)
            && let Some(delivery) = self.take_acked(tag, cx)
        {
            is_contiguous &= !self.is_withheld(&delivery);
            if is_contiguous {
                self.settled(&delivery, cx);
                highest = Some(delivery.tag);
            } else {
                rest.push((tag, delivery));
            }
        }
        if let Some(BrokerTag(tag)) = highest {
            cx.upstream.send(self.channel, Method::Ack { tag, multiple: true });
        }
        rest.into_iter().for_each(|(tag, delivery)| self.settle_for_client(tag, delivery, Settlement::Ack, cx));
    }

    #[inline]
    fn is_withheld(&self, delivery: &Delivery) -> bool {
        self.consumers.of(delivery.window).is_some_and(Consumer::is_pausing) && !self.is_transactional()
    }

    #[inline]
    fn settled(&mut self, delivery: &Delivery, cx: &Context) {
        self.update(delivery.window, |consumer, window| consumer.settled(window, delivery.has_failed, cx.now));
    }

    /// Sends the settlements that were withheld among the deliveries with these `tags`.
    pub fn release(&mut self, tags: impl IntoIterator<Item = BrokerTag>, cx: &mut Context) {
        for tag in tags {
            if let Some(&Delivery { state: DeliveryState::Withheld(settlement), .. }) = self.deliveries.waiting(tag)
                && let Some((delivery, _)) = self.take_waiting(tag)
            {
                self.settled(&delivery, cx);
                cx.upstream.send(self.channel, settlement.method(tag));
            }
        }
    }

    pub fn all_waiting(&self) -> Vec<BrokerTag> {
        self.deliveries.all_waiting().map(|delivery| delivery.tag).collect()
    }

    pub fn begin_transactions(&mut self) {
        self.uncommitted.get_or_insert_default();
    }

    #[inline]
    pub fn is_transactional(&self) -> bool {
        self.uncommitted.is_some()
    }

    pub fn end_transaction(&mut self, commits: bool, cx: &Context) {
        for (tag, delivery) in self.uncommitted.as_mut().map(mem::take).unwrap_or_default() {
            if commits { self.settled(&delivery, cx) } else { self.hold(tag, delivery) }
        }
    }

    /// The broker requeues every delivery.
    pub fn clear(&mut self, now: Instant) -> impl Iterator<Item = (ClientTag, Delivery)> + use<> {
        self.retry_queue = RetryQueue::default();
        self.consumers.update_all(|consumer| consumer.emptied(now));
        self.deliveries.clear().into_iter()
    }

    /// The broker has requeued every delivery, but the client may still settle those that it holds.
    ///
    /// They stop counting against its prefetch, since it may wait for more before it acks. On an ordered queue they
    /// still count, or two messages could be handled at once.
    pub fn mark_stale(&mut self, cx: &Context) {
        for (tag, mut delivery) in self.clear(cx.now) {
            if delivery.message.as_ref().is_some_and(LateAcks::applies_to)
                && let Some(digest) = delivery.digest(cx)
            {
                delivery.mark = Some(Box::new(Mark::Stale(cx.shared.repeats.late_acks.lost(digest, cx.now))));
            }
            let window = delivery.window.filter(|&it| self.consumers.of(Some(it)).is_some_and(Consumer::is_ordered));
            // No window has this number.
            let window = window.map(|window| WindowId { number: u64::MAX, ..window });
            self.hold(tag, Delivery { window, policy: None, message: None, has_failed: false, ..delivery });
        }
    }
}
