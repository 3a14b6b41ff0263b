//! One consumer of the client. It pauses while a dependency is down, and keeps messages coming while failed ones wait.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::delivery::Delivery;
use super::load::Load;
use super::prefetch::{Limit, Prefetch};
use super::suspension::{self, Suspension};
use super::windows::{ConsumerId, WindowId, Windows};
use super::{BrokerTag, Context};
use crate::amqp::parking::Guard;
use crate::amqp::relay::{ConsumerCount, Purpose, QueueConsumers};
use crate::amqp::retry::{Policy, QueueKind, is_temporary};
use crate::amqp::stats::CountGuard;
use crate::amqp::wire::{Header, Method, STREAM_OFFSET, Table, Value, flag, text};
use crate::amqp::{QueueGuard, QueueMetrics};
use crate::health::EventKind;

/// How often a stalled consumer checks whether there is still an outage, or still no memory.
const RECHECK: Duration = Duration::from_millis(250);
/// How many messages that cannot be parked later ones may overtake, beyond `max_waiting`.
const MAX_UNPARKED: usize = 50_000;
const PRIORITY: &str = "x-priority";

/// A client's `basic.consume`.
pub(super) struct Subscription {
    pub channel: u16,
    pub tag: Box<[u8]>,
    pub queue: Box<[u8]>,
    pub kind: QueueKind,
    pub flags: u8,
    pub arguments: Box<[u8]>,
    /// Its nacks and rejects go straight to the broker, whatever the settings.
    pub is_passthrough: bool,
}

pub(super) struct Consumer {
    id: ConsumerId,
    subscription: Subscription,
    started_at: Instant,
    limit: Limit,
    /// Fixed at the start, since it set the limit.
    is_ordered: bool,
    /// A new window would repeat or skip messages. Only a delivery shows this of a queue that was declared elsewhere.
    reads_stream: Option<bool>,
    policy: Option<Arc<Policy>>,
    /// They count the consumer in `/status`, and keep queues from expiring.
    _while_consuming: Option<(CountGuard, Guard)>,
    counted: QueueGuard,
    while_paused: Option<CountGuard>,
    /// From a pause until it has a window again.
    while_absent: Option<Guard>,
    while_suspended: Option<CountGuard>,
    state: ConsumerState,
    suspension: Suspension,
    windows: Windows,
    load: Load,
    /// The size of its largest message so far.
    largest: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ConsumerState {
    Active,
    /// A dependency is down, or riprap is shutting down. Its windows are closed as soon as that is safe.
    Paused,
    /// It has no window. It gets its waiting deliveries first.
    CatchingUp,
    Cancelled,
}

impl Consumer {
    /// Sends `request` to the broker. Even a consumer that must pause is started, since only the broker can refuse it.
    pub fn start(subscription: Subscription, request: Method<'_>, prefetch: &mut Prefetch, cx: &mut Context) -> Self {
        let (channel, limit) = (subscription.channel, prefetch.limit());
        // The broker lets nobody read a stream without a prefetch.
        let reads_stream = (subscription.kind.is_declared || limit.each == 0).then_some(false);
        let mut consumer = Self {
            id: ConsumerId(cx.rng.u64(..)),
            counted: cx.queue_metrics(&subscription.queue).count(|queue| &queue.consumers),
            subscription,
            started_at: cx.now,
            limit,
            is_ordered: false,
            reads_stream,
            policy: None,
            _while_consuming: None,
            while_paused: None,
            while_absent: None,
            while_suspended: None,
            state: ConsumerState::Active,
            suspension: Suspension::default(),
            windows: Windows::new(limit.size(), cx.now),
            load: Load::default(),
            largest: 0,
        };
        consumer.refresh_policy(cx);
        // Later messages then wait in the queue, where they cost nothing and keep their order.
        consumer.is_ordered = consumer.policy.as_ref().is_some_and(|policy| policy.ordered);
        if consumer.is_ordered {
            consumer.limit = Limit::ONE;
        }
        consumer.load = Load::new(consumer.is_sole());
        consumer.follow_dependencies(cx);
        if consumer.is_ordered || (consumer.while_paused.is_some() && reads_stream.is_some()) {
            consumer.windows = Windows::new(1, cx.now);
            prefetch.consume(request, Limit::ONE, channel, cx);
        } else {
            cx.upstream.send(channel, request);
        }
        consumer
    }

    pub fn id(&self) -> ConsumerId {
        self.id
    }

    /// The client's consumer tag.
    pub fn tag(&self) -> &[u8] {
        &self.subscription.tag
    }

    pub fn queue(&self) -> &[u8] {
        &self.subscription.queue
    }

    #[inline]
    pub fn metrics(&self) -> &QueueMetrics {
        &self.counted.metrics
    }

    pub fn suspension(&self) -> &Suspension {
        &self.suspension
    }

    pub fn open_windows(&self) -> impl Iterator<Item = u64> {
        self.windows.numbers()
    }

    pub fn may_be_overcounted(&self, now: Instant) -> bool {
        self.windows.may_be_overcounted(now)
    }

    pub fn policy(&self) -> Option<&Arc<Policy>> {
        self.policy.as_ref()
    }

    pub fn acks(&self) -> bool {
        self.subscription.flags & flag::consume::NO_ACK == 0
    }

    pub fn is_ordered(&self) -> bool {
        self.is_ordered
    }

    pub fn is_paused(&self) -> bool {
        self.state == ConsumerState::Paused
    }

    pub fn is_cancelled(&self) -> bool {
        self.state == ConsumerState::Cancelled
    }

    /// Whether [`Self::review`] has nothing to do, as when nothing fails.
    #[inline]
    pub fn is_steady(&self) -> bool {
        self.state == ConsumerState::Active
            && self.load.failed() == 0
            && self.windows.count() == 1
            && !self.load.has_withheld()
            && self.suspension.is_active()
    }

    /// Whether its windows are still to be closed for a pause. Its settlements must wait for that.
    #[inline]
    pub fn is_pausing(&self) -> bool {
        self.is_paused() && self.windows.count() > 0
    }

    /// Whether a shutdown should wait for its windows to close.
    pub fn delays_shutdown(&self) -> bool {
        self.is_pausing() && !self.guards_order()
    }

    /// Whether another consumer could overtake its messages if it were cancelled now.
    fn guards_order(&self) -> bool {
        self.is_sole() && !self.load.is_empty()
    }

    /// Whether the client's prefetch allows one more delivery. The broker enforces that on a single window.
    #[inline]
    pub fn is_below_prefetch(&self) -> bool {
        let broker_enforces = self.policy.is_none() && self.windows.is_original();
        broker_enforces || self.limit.each == 0 || self.load.held() < self.limit.each.into()
    }

    /// Whether a new delivery can go straight to the client.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.may_deliver() && !self.load.has_backlog()
    }

    /// The waiting delivery that the client has room for.
    #[inline]
    pub fn next_ready(&self) -> Option<BrokerTag> {
        self.load.next_ready().filter(|_| self.may_deliver())
    }

    pub fn has_suspects(&self) -> bool {
        self.load.has_suspects()
    }

    /// The suspect that the client has room for.
    pub fn next_suspect(&self) -> Option<(u32, BrokerTag)> {
        self.load.next_suspect().filter(|_| self.may_deliver())
    }

    #[inline]
    fn may_deliver(&self) -> bool {
        !self.is_paused() && self.is_below_prefetch()
    }

    pub fn lets_overtake(&self) -> bool {
        self.max_failed() > 0
    }

    pub fn waiting(&self) -> Vec<BrokerTag> {
        self.load.waiting()
    }

    pub fn has_releasable(&self) -> bool {
        self.load.has_withheld() && !self.is_pausing()
    }

    /// How many failed messages later ones are to overtake.
    #[inline]
    pub fn overtakable(&self) -> usize {
        if self.load.failed() == 0 { 0 } else { self.load.failed().min(self.max_failed()) }
    }

    fn max_failed(&self) -> usize {
        let may_overtake = !(self.is_sole() || self.reads_stream == Some(true) || self.is_cancelled());
        let max_waiting = self.policy.as_ref().filter(|_| may_overtake).map_or(0, |policy| policy.retries.max_waiting);
        if max_waiting == 0 { 0 } else { max_waiting + self.load.unparked().min(MAX_UNPARKED) }
    }

    /// Whether it must be its queue's only active consumer, so may not have a second window.
    pub fn is_sole(&self) -> bool {
        self.is_ordered || self.subscription.kind.is_single_active || self.is_exclusive()
    }

    fn is_exclusive(&self) -> bool {
        self.subscription.flags & flag::consume::EXCLUSIVE != 0
    }

    #[inline]
    pub fn arrived(&mut self, window: u64, size: u64, header: &[u8], cx: &Context) {
        self.windows.delivered(window, cx.now);
        self.largest = self.largest.max(size);
        if self.reads_stream.is_none() {
            self.reads_stream = Some(Header::parse(header).is_ok_and(|it| it.headers().get(STREAM_OFFSET).is_some()));
            self.follow_dependencies(cx);
        }
    }

    #[inline]
    pub fn held(&mut self) {
        self.load.add_held();
    }

    #[inline]
    pub fn released(&mut self) {
        self.load.remove_held();
    }

    #[inline]
    pub fn acked(&mut self, cx: &Context) {
        self.released();
        if !self.suspension.has_acked() && self.policy.is_some() && !self.is_cancelled() && !self.lets_overtake() {
            cx.shared.repeats.crashes.unblocked(&cx.key(self.queue()));
        }
        self.suspension.acked(cx.now);
    }

    pub fn failed_another(&mut self) {
        self.suspension.failed_another();
    }

    /// Handing its messages to other consumers must not break their order.
    pub fn may_be_suspended(&self) -> bool {
        !self.is_sole() && !self.is_cancelled() && self.reads_stream == Some(false)
    }

    /// The client is ending it.
    pub fn note_departure(&self, cx: &Context) {
        if self.policy.is_some() && self.suspension.has_acked() && self.may_be_suspended() {
            cx.shared.repeats.departures.record(cx.key(self.queue()), self.id.0, cx.now);
        }
    }

    /// Whether another consumer of this replica would be sent the messages that it holds.
    pub fn shares_held_messages(&self, cx: &Context) -> bool {
        self.load.held() > 0 && !self.is_sole() && cx.shared.stats.consumers(&cx.key(self.queue())) > 1
    }

    /// Whether a consumer that worked beside it has just left, and may yet return.
    pub fn expects_other_consumer(&self, cx: &Context) -> bool {
        cx.shared.repeats.departures.expects_return(&cx.key(self.queue()), self.id.0, self.started_at, cx.now)
    }

    pub fn begin_count(&mut self, has_failed: bool) {
        self.suspension.begin_count(has_failed);
    }

    pub fn must_count(&self, now: Instant) -> bool {
        self.suspension.next_count().is_some_and(|at| at <= now) && !self.is_paused() && !self.is_cancelled()
    }

    /// Returns whether it is suspended.
    pub fn counted(&mut self, has_others: bool, cx: &mut Context) -> bool {
        let is_suspended = self.suspension.counted(has_others && !self.is_cancelled(), cx.now, &mut cx.rng);
        if is_suspended && self.while_suspended.is_none() {
            let (queue, name) = (self.queue(), cx.info.describe(Some(self.tag())));
            let message = format!(
                "a consumer ({name}) fails its messages and acks none, so riprap leaves them to the queue's other \
                 consumers, and tries it with one message now and then"
            );
            cx.shared.health.raise(EventKind::Error, &text(queue), message);
            self.while_suspended = Some(cx.count(queue, |counts| &mut counts.paused_consumers));
        }
        is_suspended
    }

    /// Whether it is suspended, and the broker would no longer send its waiting messages straight back.
    pub fn must_hand_back(&self) -> bool {
        self.suspension.must_hand_back() && self.windows.count() == 0
    }

    pub fn handed_back(&mut self) {
        self.suspension.handed_back();
    }

    /// A delivery is to wait for the first time, after a failure or as a suspect.
    pub fn failed(&mut self, window: u64) {
        self.load.add_failed();
        self.windows.failed(window);
    }

    pub fn began_waiting(&mut self, delivery: &Delivery) {
        self.load.add_waiting(delivery);
    }

    pub fn stopped_waiting(&mut self, delivery: &Delivery) {
        self.load.remove_waiting(delivery);
    }

    #[inline]
    pub fn settled(&mut self, window: u64, had_failed: bool, now: Instant) {
        self.load.settled(had_failed);
        self.windows.settled(window, had_failed, now);
    }

    /// The broker has requeued all its deliveries.
    pub fn emptied(&mut self, now: Instant) {
        self.load = Load::new(self.is_sole());
        self.windows.emptied(now);
    }

    pub fn refresh_policy(&mut self, cx: &Context) {
        let Subscription { queue, kind, is_passthrough, .. } = &self.subscription;
        self.policy = cx.control.rules.policy(queue, *kind).filter(|_| !is_passthrough).map(Arc::new);
        self._while_consuming = self.policy.as_ref().map(|policy| {
            let keep_alive = cx.shared.keep_alive.dead_letter_queue(&cx.info.login, policy, cx.info.address);
            (cx.count(queue, |counts| &mut counts.consumers), keep_alive)
        });
    }

    /// Pauses it while its `depends_on` is down or during a shutdown, and resumes it after.
    pub fn follow_dependencies(&mut self, cx: &Context) {
        let must_pause = !self.is_cancelled() && self.must_pause(cx);
        self.state = match self.state {
            _ if must_pause => ConsumerState::Paused,
            ConsumerState::Paused if self.windows.count() == 0 => ConsumerState::CatchingUp,
            ConsumerState::Paused if self.reads_stream != Some(false) => ConsumerState::Active,
            state => state,
        };
        let (queue, is_counted) = (&self.subscription.queue, must_pause && self.policy.is_some());
        if is_counted != self.while_paused.is_some() {
            self.while_paused = is_counted.then(|| cx.count(queue, |counts| &mut counts.paused_consumers));
        }
        if self.state == ConsumerState::Active {
            self.while_absent = None;
        } else if is_counted && self.while_absent.is_none() {
            self.while_absent = Some(cx.shared.keep_alive.source(&cx.info.login, queue, self.is_ordered));
        }
    }

    /// A cancel could cost a consumer its place in a stream or as the only one, or let its queue expire.
    fn must_pause(&self, cx: &Context) -> bool {
        if cx.is_stopping() {
            // A temporary queue may carry an RPC reply that a handler is waiting for.
            return !is_temporary(&self.subscription.queue, self.subscription.kind);
        }
        self.policy.as_ref().is_some_and(|policy| {
            policy.depends_on.iter().any(|name| cx.shared.health.is_open(name))
                && !policy.kind.expires
                && !policy.kind.is_single_active
                && !self.is_exclusive()
                && self.reads_stream != Some(true)
        })
    }

    /// Opens and closes windows as its state and its load require. Returns when to do so again, if nothing changes.
    pub fn review(&mut self, prefetch: &mut Prefetch, cx: &mut Context) -> Option<Instant> {
        if self.suspension.state() == suspension::State::Resuming {
            self.suspension.restored();
            self.while_suspended = None;
            // Ending a pause replaces any window with one of the right size.
            if !self.is_cancelled() {
                self.state = ConsumerState::Paused;
                self.follow_dependencies(cx);
            }
        }
        let may_cancel = if cx.is_stopping() { !self.guards_order() } else { self.reads_stream.is_some() };
        if self.is_pausing() && may_cancel {
            if !self.windows.are_closable()
                && let Some(recheck) = self.await_empty_queue(cx)
            {
                return Some(recheck);
            }
            self.close_windows(cx);
            self.follow_dependencies(cx);
        }
        if self.suspension.is_counting() || self.is_paused() || self.is_cancelled() {
            return None;
        } else if self.suspension.is_suspended() {
            return self.review_suspension(prefetch, cx);
        }
        if self.state == ConsumerState::CatchingUp && self.has_caught_up() {
            (self.state, self.while_absent) = (ConsumerState::Active, None);
            self.open_window(self.limit, prefetch, cx);
        }
        if self.state != ConsumerState::Active {
            return None;
        }
        // A client that holds a suspect for long may be waiting for a whole batch.
        let prefetch_size = self.limit.size();
        let low = if cx.isolation.awaits_batch() { prefetch_size.saturating_sub(1) } else { prefetch_size / 2 };
        let mut recheck = None;
        if let Some(size) =
            self.windows.shortfall(prefetch_size, low).filter(|_| self.load.failed() <= self.max_failed())
        {
            // During an outage more messages would fail too. Those that the client has no room for must fit in memory,
            // so without memory only one at a time overtakes.
            let fitting = u16::try_from(cx.shared.memory.free() / self.largest.max(1)).unwrap_or(u16::MAX);
            let size = if fitting >= size { size } else { u16::from(self.windows.capacity() == 0) };
            if size == 0 || cx.shared.health.has_outage() {
                recheck = Some(cx.now + RECHECK);
            } else {
                self.open_window(self.limit.resized(size), prefetch, cx);
            }
        }
        while let Some((number, is_full)) = self.windows.surplus(low) {
            if !is_full && let Some(at) = self.await_empty_queue(cx) {
                return recheck.into_iter().chain([at]).min();
            }
            self.windows.close(number);
            self.send_cancel(number, true, cx);
        }
        recheck
    }

    /// `None` once a window that has room can be closed, and until then when to look again.
    fn await_empty_queue(&mut self, cx: &mut Context) -> Option<Instant> {
        // These may get nothing from a long queue, and no cancel costs their messages a delivery.
        let is_exempt = !self.acks() || self.subscription.kind.is_stream || self.reads_stream == Some(true);
        if is_exempt || !cx.upstream.has_socket() {
            return Some(self.windows.quiet_at()).filter(|&at| cx.now < at);
        }
        let closable_at = Some(self.windows.closable_at()).filter(|&at| cx.now < at)?;
        if self.windows.next_question().is_some_and(|at| at <= cx.now) {
            self.windows.asked(cx.now);
            cx.counts.push(ConsumerCount {
                purpose: Purpose::Cancel,
                channel: self.subscription.channel,
                consumer: self.id,
                queue: self.queue().into(),
                windows: self.windows.count(),
                has_cancelled: false,
                is_repeat: false,
            });
        }
        self.windows.next_question().into_iter().chain([closable_at]).min()
    }

    /// An answer that misses this very consumer says nothing.
    pub fn queue_read(&mut self, found: QueueConsumers) {
        self.windows.answered(found.ready == 0 && found.count > 0);
    }

    fn review_suspension(&mut self, prefetch: &mut Prefetch, cx: &mut Context) -> Option<Instant> {
        if self.suspension.state() == suspension::State::Trial && self.windows.are_full() {
            self.suspension.pause(cx.now, &mut cx.rng);
        }
        let suspension::State::Suspended { until } = self.suspension.state() else { return None };
        if !self.windows.are_closable()
            && let Some(recheck) = self.await_empty_queue(cx)
        {
            return Some(recheck);
        }
        self.close_windows(cx);
        if cx.now < until || self.suspension.must_hand_back() {
            return self.suspension.next_count().into_iter().chain([until]).min();
        }
        // A client that still holds its last trial may be waiting for a batch, so the trials grow.
        let room = if self.limit.size() == 0 { usize::MAX } else { usize::from(self.limit.size()) };
        let size = self.load.held().max(1).min(room.saturating_sub(self.load.held()));
        if size == 0 {
            return self.suspension.next_count();
        }
        self.suspension.begin_trial();
        self.open_window(self.limit.resized(u16::try_from(size).unwrap_or(u16::MAX)), prefetch, cx);
        None
    }

    /// Whether a new window would neither reorder its messages nor add to a backlog.
    fn has_caught_up(&self) -> bool {
        let (load, max_failed) = (&self.load, self.max_failed());
        !load.has_ready() && load.failed() <= max_failed && (load.held() == 0 || max_failed > 0)
    }

    fn open_window(&mut self, limit: Limit, prefetch: &mut Prefetch, cx: &mut Context) {
        let Subscription { channel, queue, flags, arguments, .. } = &self.subscription;
        let (arguments, is_main) = (Table(arguments), self.windows.count() == 0);
        let lowered = arguments.without(&[PRIORITY]).ok().filter(|_| !is_main).map(|mut lowered| {
            let priority = arguments.get(PRIORITY).and_then(Value::as_integer).unwrap_or(0);
            let priority = i64::try_from(priority - 1).unwrap_or(i64::MIN);
            lowered.push(PRIORITY, Value { kind: b'l', bytes: &priority.to_be_bytes() });
            lowered
        });
        let number = self.windows.open(limit.size(), cx.now);
        let consume = Method::Consume {
            ticket: 0,
            queue,
            consumer: &self.tag_of(number),
            flags: flags | flag::consume::NO_WAIT,
            arguments: lowered.as_ref().map_or(arguments, |lowered| lowered.as_table()),
        };
        prefetch.consume(consume, limit, *channel, cx);
    }

    pub fn close_windows(&mut self, cx: &mut Context) {
        self.windows.close_all().into_iter().for_each(|number| self.send_cancel(number, true, cx));
    }

    /// Closes its windows if the delivery that is about to be settled is its last, so that no order is left to guard.
    /// A window with room may have others on their way.
    pub fn close_before_last(&mut self, cx: &mut Context) {
        if self.windows.unsettled() == 1 && self.windows.are_full() {
            self.close_windows(cx);
        }
    }

    /// Closes its windows for good, and asks for one `cancel-ok`.
    pub fn cancel(&mut self, cx: &mut Context) {
        self.note_departure(cx);
        let main = self.windows.main().unwrap_or(0);
        self.windows.close(main);
        self.close_windows(cx);
        self.send_cancel(main, false, cx);
        (self.state, self.while_paused, self.while_absent) = (ConsumerState::Cancelled, None, None);
    }

    /// The broker has cancelled a window. Says whether that ends the consumer.
    pub fn window_cancelled(&mut self, number: u64, cx: &mut Context) -> bool {
        let is_main = self.windows.main() == Some(number);
        self.windows.close(number);
        if is_main {
            self.close_windows(cx);
            self.state = ConsumerState::Cancelled;
        }
        is_main
    }

    /// A tag that the broker knows it by, if it has a window.
    pub fn broker_tag(&self) -> Vec<u8> {
        self.tag_of(self.windows.main().unwrap_or(0))
    }

    fn tag_of(&self, number: u64) -> Vec<u8> {
        WindowId { consumer: self.id, number }.tag(self.tag())
    }

    fn send_cancel(&self, number: u64, no_wait: bool, cx: &mut Context) {
        cx.upstream.send(self.subscription.channel, Method::Cancel { consumer: &self.tag_of(number), no_wait });
    }
}
