//! One channel: dispatches each frame to the part that handles it.
//!
//! [`Inbound`] receives a delivery, and [`Unsettled`] keeps it until it is settled at the broker. [`Failures`] decides
//! about one that fails, and each [`Consumer`] keeps other messages coming meanwhile. [`Redeliveries`] decides about
//! one that comes back, and [`HandOff`] about those of a consumer that fails everything. [`AfterCrash`] takes those of
//! a client that has crashed.

mod after_crash;
mod consumer;
mod consumers;
mod crash;
mod declares;
mod deliveries;
mod delivery;
mod failures;
mod hand_off;
mod inbound;
mod load;
mod prefetch;
mod redeliveries;
mod settlement;
mod state;
mod suspension;
mod unsettled;
mod windows;

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use after_crash::AfterCrash;
use consumer::{Consumer, Subscription};
use crash::Crash;
use declares::Declares;
use delivery::{Delivery, DeliveryState};
use failures::Failures;
use hand_off::HandOff;
use inbound::{Destination, Inbound};
use prefetch::Prefetch;
use redeliveries::Redeliveries;
use settlement::Settlement;
use state::ChannelState;
use unsettled::Unsettled;
pub(super) use windows::ConsumerId;

use super::activity::Activity;
use super::isolation::Trial;
use super::tags::{BrokerTag, ClientTag, DeliveryId};
use super::{ConsumerCount, Context, Purpose, QueueConsumers, Shutdown};
use crate::amqp::parking::{Outcome, PARKING_GRACE};
use crate::amqp::resume::PartialPublish;
use crate::amqp::retry::QueueKind;
use crate::amqp::wire::{self, Frame, Malformed, Method, OwnedMethod, STREAM_OFFSET, Table, flag, random_name};

/// Sent in place of an invalid tag, so that the broker closes the channel as usual.
const NEVER_ISSUED: BrokerTag = BrokerTag(i64::MAX as u64);
/// How often a channel whose global prefetch should rise checks whether an outage is over.
const OUTAGE_RECHECK: Duration = Duration::from_millis(250);
/// From this many settlements at once, RabbitMQ may hold some back for a moment.
const BACKLOG: usize = 16;
const LINGER: Duration = Duration::from_millis(250);
/// How long a channel whose client has crashed waits for deliveries that are on their way.
const COLLECT: Duration = Duration::from_millis(100);
/// In the text with which RabbitMQ closes a channel at its consumer timeout.
const CONSUMER_TIMEOUT: &str = "delivery acknowledgement on channel";

/// Who sent a request to the broker, and so gets the reply.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Requester {
    Client,
    Riprap,
}

impl Requester {
    /// riprap clears `no_wait` to learn the result, and keeps that reply to itself.
    fn of(no_wait: bool) -> Self {
        if no_wait { Self::Riprap } else { Self::Client }
    }
}

#[derive(Default)]
pub(super) struct Channel {
    number: u16,
    state: ChannelState,
    /// A publish is sent upstream only once it is complete.
    publish: PartialPublish,
    inbound: Inbound,
    unsettled: Unsettled,
    prefetch: Prefetch,
    declares: Declares,
    /// The `no_ack` of each pending `basic.get`.
    gets: VecDeque<bool>,
    recovers: VecDeque<Requester>,
    /// The consumer of each pending `basic.cancel`, unless the client named none.
    cancels: VecDeque<(Option<ConsumerId>, Requester)>,
    /// An invalid delivery tag that the client settled.
    unknown_tag: Option<u64>,
    /// The client has crashed or been cut off.
    is_interrupted: bool,
}

impl Channel {
    /// `previous` is a channel whose number the client has reused without waiting for `close-ok`.
    pub fn new(number: u16, serial: u64, previous: Option<Self>, cx: &mut Context) -> Self {
        let inbound = previous.map(|mut previous| {
            previous.stop(cx);
            previous.inbound.orphaned()
        });
        Self {
            number,
            inbound: inbound.unwrap_or_default(),
            unsettled: Unsettled::new(number, serial),
            ..Self::default()
        }
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    pub fn issued(&self, id: DeliveryId) -> bool {
        id.serial == self.unsettled.id_of(id.tag).serial
    }

    pub fn describe<'a>(&'a self, activity: &mut Activity<'a>) {
        let (consumers, deliveries) = (self.unsettled.consumers(), self.unsettled.deliveries());
        activity.queues.extend(consumers.iter().filter(|it| !it.is_cancelled()).map(Consumer::queue));
        activity.unsettled += deliveries.all_held().count();
        activity.waiting += deliveries.all_waiting().count();
        activity.held_since = deliveries.all_held().map(|it| it.sent_at).chain(activity.held_since).min();
        let copies = deliveries.all_held().chain(deliveries.all_waiting()).filter_map(|it| it.message.as_ref());
        activity.bytes += copies.map(|copy| copy.header().len() + copy.body().len()).sum::<usize>();
    }

    /// Whether [`Self::advance`] has nothing to do, as when nothing fails.
    #[inline]
    pub fn is_idle(&self) -> bool {
        matches!(self.state, ChannelState::Open)
            && !self.unsettled.deliveries().has_waiting()
            && !self.unsettled.consumers().needs_review()
            && !self.prefetch.is_raised()
    }

    /// Whether a shutdown should wait: the client is handling or publishing a message, or a consumer is being cancelled.
    pub fn is_busy(&self) -> bool {
        let consumers = self.unsettled.consumers();
        self.unsettled.deliveries().oldest_held().is_some()
            || !self.publish.is_none()
            || (consumers.needs_review() && consumers.iter().any(Consumer::delays_shutdown))
    }

    pub fn is_draining(&self) -> bool {
        self.state.is_draining()
    }

    /// Whether it takes deliveries for a client that is gone.
    fn is_collecting(&self) -> bool {
        self.is_interrupted
            && matches!(self.state, ChannelState::Collecting { .. } | ChannelState::Draining { .. })
            && self.recovers.is_empty()
    }

    pub fn is_over(&self) -> bool {
        matches!(self.state, ChannelState::Closed)
    }

    /// Does the work that is due, and returns the next deadline.
    pub fn advance(&mut self, cx: &mut Context) -> Option<Instant> {
        match self.state {
            ChannelState::Open => {}
            ChannelState::Collecting { until, .. } if cx.now < until => return Some(until),
            ChannelState::Collecting { ref mut close, .. } => {
                let close = close.take();
                self.give_back(close, cx);
                return self.advance(cx);
            }
            ChannelState::Draining { until, .. } if self.unsettled.deliveries().has_leaving() && cx.now < until => {
                return Some(until);
            }
            ChannelState::Draining { ref mut close, must_linger: true, .. } => {
                self.state = ChannelState::Lingering { close: close.take(), until: cx.now + LINGER };
                return Some(cx.now + LINGER);
            }
            ChannelState::Lingering { until, .. } if cx.now < until => return Some(until),
            ChannelState::Draining { .. } | ChannelState::Lingering { .. } => {
                self.stop(cx);
                return None;
            }
            _ => return None,
        }
        self.failures(cx).advance();
        self.inbound.deliver_ready(&mut self.unsettled, &self.prefetch, cx);
        let overtakable = self.unsettled.consumers().overtakable();
        // During an outage more messages would fail too.
        let must_wait = self.prefetch.would_rise(overtakable) && cx.shared.health.has_outage();
        if !must_wait {
            self.prefetch.raise_by(overtakable, self.number, cx);
        }
        while let Some(id) = self.unsettled.consumers_mut().review_next(cx.now, |it| it.review(&mut self.prefetch, cx))
        {
            let withheld = self.unsettled.consumers().get(id).filter(|it| it.has_releasable()).map(Consumer::waiting);
            self.unsettled.release(withheld.unwrap_or_default(), cx);
            HandOff::new(&mut self.unsettled, cx).advance(id);
            self.inbound.deliver_ready(&mut self.unsettled, &self.prefetch, cx);
        }
        let recheck = must_wait.then(|| cx.now + OUTAGE_RECHECK);
        [self.unsettled.retry_queue().next_time(), self.unsettled.consumers().next_recheck(), recheck]
            .into_iter()
            .flatten()
            .min()
    }

    /// A dependency's breaker has opened or closed, or riprap has begun to shut down.
    pub fn follow_dependencies(&mut self, cx: &Context) {
        self.unsettled.consumers_mut().update_all(|consumer| consumer.follow_dependencies(cx));
    }

    pub fn review_consumers(&mut self) {
        self.unsettled.consumers_mut().update_all(|_| ());
    }

    pub fn refresh_policies(&mut self, cx: &Context) {
        self.unsettled.consumers_mut().update_all(|consumer| consumer.refresh_policy(cx));
    }

    pub fn mark_deliveries_stale(&mut self, cx: &Context) {
        self.unsettled.mark_stale(cx);
    }

    pub fn parker_reported(&mut self, id: DeliveryId, outcome: Outcome, cx: &mut Context) {
        if self.is_interrupted && outcome == Outcome::Requeue {
            // The close requeues it, and unlike a nack keeps the order.
            return drop(self.unsettled.take_waiting(id.tag));
        }
        // A consumer that has kept its place would be sent the next message, only for the close to requeue that.
        if self.is_interrupted
            && !matches!(outcome, Outcome::Delayed | Outcome::DependencyDown)
            && let Some(window) = self.unsettled.deliveries().waiting(id.tag).and_then(|it| it.window)
        {
            self.unsettled.consumers_mut().update(window.consumer, |consumer| consumer.close_before_last(cx));
        }
        self.failures(cx).parker_reported(id.tag, outcome);
    }

    pub fn consumers_counted(&mut self, count: &ConsumerCount, found: QueueConsumers, cx: &mut Context) {
        match count.purpose {
            Purpose::HandOff => HandOff::new(&mut self.unsettled, cx).counted(count.consumer, found),
            Purpose::Cancel => _ = self.unsettled.consumers_mut().update(count.consumer, |it| it.queue_read(found)),
        }
    }

    /// Notes what a client held on these `channels` when it died or hung.
    pub fn record_crash<'a>(channels: impl IntoIterator<Item = &'a Self>, cx: &Context) {
        let mut crash = Crash::default();
        let open = channels.into_iter().filter(|channel| matches!(channel.state, ChannelState::Open));
        open.for_each(|channel| crash.add(&channel.unsettled, cx));
        crash.record(cx);
    }

    /// The client has crashed or been cut off. Call [`Self::drain`] next.
    pub fn interrupt(&mut self) {
        self.is_interrupted |= matches!(self.state, ChannelState::Open) && !self.unsettled.is_transactional();
    }

    pub fn holds(&self, tag: ClientTag) -> bool {
        self.unsettled.deliveries().is_held(tag)
    }

    pub fn holds_any(&self) -> bool {
        self.unsettled.deliveries().oldest_held().is_some()
    }

    pub fn has_suspects(&self) -> bool {
        self.unsettled.consumers().iter().any(Consumer::has_suspects)
    }

    /// The suspect that could be sent now, with the number of crashes that it was blamed for.
    pub fn next_suspect(&self, cx: &Context) -> Option<(u32, BrokerTag)> {
        let has_room = self.prefetch.has_room(self.unsettled.deliveries().consumed()) && !cx.client_lags();
        let can_send = has_room && self.accepts_deliveries() && !self.inbound.is_streaming();
        self.unsettled.consumers().iter().filter_map(Consumer::next_suspect).min().filter(|_| can_send)
    }

    pub fn deliver_suspect(&mut self, tag: BrokerTag, cx: &mut Context) -> Option<Trial> {
        let (delivery, _) = self.unsettled.take_waiting(tag)?;
        let crashes = delivery.suspect().map_or(0, |suspect| suspect.crashes);
        let trial = Trial { channel: self.number, tag: self.unsettled.deliveries().next_tag(), crashes };
        inbound::deliver(delivery, &mut self.unsettled, cx);
        Some(trial)
    }

    pub fn peers_replied(&mut self, id: DeliveryId, had_trouble: bool, cx: &mut Context) {
        self.failures(cx).peers_replied(id.tag, had_trouble);
    }

    fn failures<'a>(&'a mut self, cx: &'a mut Context) -> Failures<'a> {
        Failures::new(&mut self.unsettled, cx)
    }

    /// Begins to close. The close requeues what waits for a retry, but first lets the parker finish.
    pub fn drain(&mut self, close: Option<OwnedMethod>, cx: &mut Context) {
        if !matches!(self.state, ChannelState::Opening | ChannelState::Open) {
            return;
        }
        self.unsettled.consumers().iter().for_each(|consumer| consumer.note_departure(cx));
        // Some libraries close cleanly as an exception unwinds.
        if !self.is_interrupted && self.failures(cx).has_repeated_closes() {
            if !cx.is_stopping() {
                Self::record_crash([&*self], cx);
            }
            self.interrupt();
        } else if cx.shutdown() == Shutdown::Immediate {
            self.interrupt();
        }
        let deliveries = self.unsettled.deliveries();
        let is_at_risk = |delivery: &Delivery| delivery.redelivered || delivery.is_near_limit();
        if self.is_interrupted && deliveries.all_held().chain(deliveries.all_waiting()).any(is_at_risk) {
            self.state = ChannelState::Collecting { close, until: cx.now + COLLECT };
        } else {
            self.give_back(close, cx);
            self.advance(cx);
        }
    }

    /// Gives back the messages that the close must not requeue.
    fn give_back(&mut self, close: Option<OwnedMethod>, cx: &mut Context) {
        if self.is_interrupted {
            AfterCrash::new(&mut self.unsettled, cx).all();
        }
        self.failures(cx).give_back_unseen();
        let is_due = |it: &&Delivery| it.state.is_leaving() || matches!(it.state, DeliveryState::Withheld(_));
        let has_backlog = self.unsettled.deliveries().all_waiting().filter(is_due).count() >= BACKLOG;
        // Workers often die together. A message would use up a delivery on each that is not cancelled yet.
        let has_crashed = self.is_interrupted && !cx.is_stopping();
        let must_linger =
            has_backlog || has_crashed && self.unsettled.consumers().iter().any(|it| it.shares_held_messages(cx));
        self.state = ChannelState::Draining { close, until: cx.now + PARKING_GRACE, must_linger };
        // A message that the broker sent meanwhile would only be requeued.
        let has_leaving = self.unsettled.deliveries().has_leaving();
        self.unsettled.consumers_mut().update_all(|consumer| {
            // The next single active consumer would overtake the messages that the close is to requeue.
            let requeues = consumer.policy().is_none_or(|policy| !policy.kind.forbids_requeue);
            let keeps_place = self.is_interrupted && consumer.is_sole() && requeues;
            if !keeps_place && (has_leaving || must_linger || consumer.is_pausing()) {
                consumer.close_windows(cx);
            }
        });
        self.unsettled.release(self.unsettled.all_waiting(), cx);
    }

    /// Sends any delayed close, and drops every message. The broker requeues them.
    fn stop(&mut self, cx: &mut Context) {
        if let Some(close) = mem::replace(&mut self.state, ChannelState::Closing).take_close() {
            cx.upstream.send(self.number, close.get());
        }
        drop(self.unsettled.clear(cx.now));
    }

    /// `method` is `None` for a content frame.
    pub fn client_frame(
        &mut self,
        frame: Frame<'_>,
        method: Option<Method<'_>>,
        cx: &mut Context,
    ) -> Result<(), Malformed> {
        if !matches!(self.state, ChannelState::Opening | ChannelState::Open) {
            // AMQP says to discard any other method after a close.
            if let Some(method @ (Method::ChannelClose { .. } | Method::ChannelCloseOk)) =
                method.filter(|_| !self.is_draining())
            {
                cx.upstream.send(self.number, method);
                self.state.on_reply(method);
            }
            return Ok(());
        }
        let Some(method) = method else {
            if let Some(publish) = self.publish.extend(frame, &cx.shared.memory, &cx.unfinished)? {
                cx.upstream.publish(self.number, publish);
            }
            return Ok(());
        };
        if !self.publish.is_none() {
            return Err(Malformed::Expected("the rest of a message, not a method"));
        }
        if let Some((settlement, tag, multiple)) = Settlement::of(method) {
            self.settle(settlement, tag, multiple, cx);
            return Ok(());
        }
        match method {
            Method::Publish { .. } => self.publish.begin(frame),
            Method::Consume { queue, consumer, flags, arguments, .. } => {
                arguments.check_depth()?;
                self.consume(queue, consumer, flags, arguments, cx);
            }
            Method::Cancel { consumer, no_wait } => self.cancel(consumer, no_wait, cx),
            Method::Recover { requeue: true } => self.recover(Requester::Client, cx),
            Method::RecoverAsync { requeue: true } => self.recover(Requester::Riprap, cx),
            Method::ChannelClose { .. } => self.drain(Some(method.into()), cx),
            _ => self.forward_request(method, cx)?,
        }
        Ok(())
    }

    #[inline]
    fn settle(&mut self, settlement: Settlement, tag: u64, multiple: bool, cx: &mut Context) {
        let last = if multiple && tag == 0 { ClientTag(u64::MAX) } else { ClientTag(tag) };
        if multiple && (tag == 0 || self.unsettled.deliveries().is_held(last)) {
            if settlement == Settlement::Ack {
                return self.unsettled.ack_through(last, cx);
            }
            while let Some(tag) = self.unsettled.deliveries().oldest_held().filter(|&tag| tag <= last) {
                self.settle(settlement, tag.0, false, cx);
            }
            return;
        }
        let is_ack = settlement == Settlement::Ack;
        let Some(delivery) =
            (if is_ack { self.unsettled.take_acked(last, cx) } else { self.unsettled.take_held(last) })
        else {
            self.unknown_tag.get_or_insert(tag);
            // The channel is about to close, and the acks before this one must count.
            self.unsettled.release(self.unsettled.all_waiting(), cx);
            return cx.upstream.send(self.number, settlement.method(NEVER_ISSUED));
        };
        if let Settlement::Nack { requeue } | Settlement::Reject { requeue } = settlement
            && let Some(policy) = delivery.policy.clone().filter(|_| !self.unsettled.is_transactional())
        {
            return self.failures(cx).fail(delivery, &policy, requeue);
        }
        self.unsettled.settle_for_client(last, delivery, settlement, cx);
    }

    fn consume(&mut self, queue: &[u8], tag: &[u8], flags: u8, arguments: Table<'_>, cx: &mut Context) {
        if let Some(taken) = self.unsettled.consumers().by_client_tag(tag) {
            // Let the broker refuse the duplicate tag, as it would without riprap.
            let consumer = &taken.broker_tag();
            return cx.upstream.send(self.number, Method::Consume { ticket: 0, queue, consumer, flags, arguments });
        }
        // Generate a missing tag here, in the broker's format, so that it is known at once.
        let tag = if tag.is_empty() { random_name(b"amq.ctag-", &mut cx.rng) } else { tag.into() };
        let name = self.declares.resolve(queue);
        let subscription = Subscription {
            channel: self.number,
            tag: tag[..].into(),
            queue: name.into(),
            kind: self.declares.kind_of(name, cx),
            flags,
            arguments: arguments.0.into(),
            is_passthrough: flags & flag::consume::NO_ACK != 0
                || self.unsettled.is_transactional()
                || arguments.get(STREAM_OFFSET).is_some(),
        };
        let request = Method::Consume { ticket: 0, queue, consumer: &tag, flags, arguments };
        self.unsettled.consumers_mut().insert(Consumer::start(subscription, request, &mut self.prefetch, cx));
    }

    fn cancel(&mut self, tag: &[u8], no_wait: bool, cx: &mut Context) {
        let id = self.unsettled.consumers().by_client_tag(tag).map(Consumer::id);
        self.cancels.push_back((id, Requester::of(no_wait)));
        let Some(id) = id else {
            return cx.upstream.send(self.number, Method::Cancel { consumer: tag, no_wait: false });
        };
        self.unsettled.consumers_mut().update(id, |consumer| consumer.cancel(cx));
        // After the cancel, so that the messages are not redelivered at once.
        self.abandon_waiting(id, cx);
    }

    fn abandon_waiting(&mut self, id: ConsumerId, cx: &mut Context) {
        let waiting = self.unsettled.consumers().get(id).map(Consumer::waiting);
        self.failures(cx).abandon_all(waiting.unwrap_or_default());
    }

    fn cancelled(&mut self, tag: &[u8], cx: &mut Context) {
        let (id, requester) = self.cancels.pop_front().unwrap_or((None, Requester::Client));
        let ended = id.and_then(|id| self.unsettled.consumers_mut().remove(id));
        if requester == Requester::Client {
            Method::CancelOk { consumer: ended.as_ref().map_or(tag, Consumer::tag) }
                .write(self.number, &mut cx.to_client);
        }
    }

    /// The consumer's queue was deleted, its node was lost or, from RabbitMQ 4.3 on, it timed out.
    fn broker_cancels(&mut self, tag: &[u8], cx: &mut Context) {
        let Some(window) = self.unsettled.consumers().window(tag) else { return };
        if self.unsettled.consumers_mut().update(window.consumer, |it| it.window_cancelled(window.number, cx))
            != Some(true)
        {
            return;
        }
        self.abandon_waiting(window.consumer, cx);
        let Some(consumer) = self.unsettled.consumers_mut().remove(window.consumer) else { return };
        if cx.info.capabilities.cancel {
            Method::Cancel { consumer: consumer.tag(), no_wait: true }.write(self.number, &mut cx.to_client);
        }
        // A new queue of this name may be of another kind.
        consumer.policy().inspect(|policy| cx.shared.catalog.record(cx.key(&policy.queue), QueueKind::default()));
    }

    /// The broker requeues everything. Deliveries are discarded until its reply.
    fn recover(&mut self, requester: Requester, cx: &mut Context) {
        self.unsettled.release(self.unsettled.all_waiting(), cx);
        drop(self.unsettled.clear(cx.now));
        self.recovers.push_back(requester);
        cx.upstream.send(self.number, Method::Recover { requeue: true });
    }

    /// Otherwise the broker has requeued what it sent, or is about to.
    #[inline]
    fn accepts_deliveries(&self) -> bool {
        matches!(self.state, ChannelState::Open) && self.recovers.is_empty()
    }

    fn forward_request(&mut self, mut method: Method<'_>, cx: &mut Context) -> Result<(), Malformed> {
        match &mut method {
            Method::Declare { queue, flags, arguments, .. } => {
                arguments.check_depth()?;
                self.declares.declare(queue, *flags, *arguments, cx);
                *flags &= !flag::declare::NO_WAIT;
            }
            Method::Delete { queue, flags, .. } => {
                self.declares.delete(queue, *flags);
                *flags &= !flag::delete::NO_WAIT;
            }
            Method::Qos { count, global, .. } => self.prefetch.set(*count, *global),
            Method::Get { no_ack, .. } => self.gets.push_back(*no_ack),
            Method::TxSelect => self.failures(cx).begin_transactions(),
            Method::TxCommit => self.unsettled.end_transaction(true, cx),
            Method::TxRollback => self.unsettled.end_transaction(false, cx),
            _ => {}
        }
        cx.upstream.send(self.number, method);
        Ok(())
    }

    pub fn broker_frame(
        &mut self,
        frame: Frame<'_>,
        method: Option<Method<'_>>,
        cx: &mut Context,
    ) -> Result<(), Malformed> {
        let Some(method) = method else {
            let is_collecting = self.is_collecting();
            let accepts_deliveries = self.accepts_deliveries() || is_collecting;
            let to = Destination {
                unsettled: &mut self.unsettled,
                prefetch: &self.prefetch,
                accepts_deliveries,
                is_collecting,
            };
            if let Some(delivery) = self.inbound.content(frame, to, cx)?.filter(|_| accepts_deliveries) {
                match self.state {
                    ChannelState::Draining { .. } => AfterCrash::new(&mut self.unsettled, cx).arrived(*delivery),
                    _ => Redeliveries::new(&mut self.unsettled, cx).arrived(*delivery),
                }
            }
            return Ok(());
        };
        if !self.inbound.is_idle() {
            return Err(Malformed::Expected("the rest of a message"));
        }
        let number = self.number;
        match method {
            Method::Deliver { .. } => self.inbound.begin_delivery(frame.payload),
            Method::GetOk { tag, redelivered, exchange, routing_key, messages } => {
                let (delivery, client_tag) = (Delivery::new(BrokerTag(tag), cx.now), self.unsettled.take_tag());
                if self.gets.pop_front() == Some(false) && self.accepts_deliveries() {
                    self.unsettled.hold(client_tag, delivery);
                }
                self.inbound.begin_forwarding();
                let tag = client_tag.0;
                Method::GetOk { tag, redelivered, exchange, routing_key, messages }.write(number, &mut cx.to_client);
            }
            Method::Cancel { consumer, .. } => self.broker_cancels(consumer, cx),
            Method::CancelOk { consumer } => self.cancelled(consumer, cx),
            Method::ChannelClose { code, text, class, id } => {
                if wire::text(text).contains(CONSUMER_TIMEOUT) {
                    Self::record_crash([&*self], cx);
                }
                // Before `open-ok`, a close is for the previous channel with this number.
                if !matches!(self.state, ChannelState::Opening) {
                    self.stop(cx);
                }
                let own =
                    self.unknown_tag.map(|tag| wire::text(text).replace(&NEVER_ISSUED.0.to_string(), &tag.to_string()));
                let text = own.as_ref().map_or(text, String::as_bytes);
                Method::ChannelClose { code, text, class, id }.write(number, &mut cx.to_client);
            }
            _ => match self.on_reply(method, cx) {
                Requester::Client => cx.to_client.push_frame(frame),
                Requester::Riprap => {}
            },
        }
        Ok(())
    }

    /// Records a method that needs no rewriting, and returns who it is for.
    fn on_reply(&mut self, method: Method<'_>, cx: &Context) -> Requester {
        match method {
            Method::QosOk => return self.prefetch.on_reply(),
            Method::DeclareOk { .. } | Method::DeleteOk { .. } => return self.declares.on_reply(cx),
            Method::RecoverOk => return self.recovers.pop_front().unwrap_or(Requester::Client),
            Method::GetEmpty { .. } => _ = self.gets.pop_front(),
            Method::Return { .. } => self.inbound.begin_forwarding(),
            _ => self.state.on_reply(method),
        }
        Requester::Client
    }
}
