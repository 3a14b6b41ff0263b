//! Messages on their way to the client: streamed if its prefetch has room, and collected if not.

use std::mem;

use super::consumer::Consumer;
use super::delivery::{Delivery, DeliveryState};
use super::prefetch::Prefetch;
use super::redeliveries::{may_be_known, void_late_acks};
use super::settlement::Settlement;
use super::unsettled::Unsettled;
use super::{BrokerTag, ClientTag, Context};
use crate::amqp::message::{Message, Origin, Reservation};
use crate::amqp::parking::format;
use crate::amqp::wire::{Frame, Header, Kind, Malformed, Method, frame};

#[derive(Default)]
pub(super) struct Inbound {
    state: ContentState,
    /// The payload of the latest `basic.deliver`.
    deliver_payload: Vec<u8>,
}

/// Progress through a message's frames from the broker.
#[derive(Default)]
enum ContentState {
    #[default]
    Idle,
    /// After `basic.deliver`. The message is routed when its header arrives.
    AwaitingHeader,
    /// A `get-ok` or `return` was forwarded, and its header is next.
    Forwarding,
    /// The message is for a closed channel.
    Orphaned,
    Body {
        remaining: u64,
        sink: Sink,
    },
}

enum Sink {
    /// Forwarded, and copied into the delivery with this tag if that keeps a copy.
    Client(Option<ClientTag>),
    Collect(Box<Delivery>),
    Discard,
}

/// The parts of a channel that decide where a delivery goes.
pub(super) struct Destination<'a> {
    pub unsettled: &'a mut Unsettled,
    pub prefetch: &'a Prefetch,
    /// If not, the broker has requeued what it sent, or is about to.
    pub accepts_deliveries: bool,
    /// The client is gone, so they are only taken to be given back.
    pub is_collecting: bool,
}

impl Inbound {
    #[inline]
    pub fn is_idle(&self) -> bool {
        matches!(self.state, ContentState::Idle)
    }

    #[inline]
    pub fn begin_delivery(&mut self, deliver: &[u8]) {
        deliver.clone_into(&mut self.deliver_payload);
        self.state = ContentState::AwaitingHeader;
    }

    pub fn begin_forwarding(&mut self) {
        self.state = ContentState::Forwarding;
    }

    /// For a new channel that reuses this one's number, perhaps in mid-message.
    pub fn orphaned(self) -> Self {
        let state = match self.state {
            ContentState::AwaitingHeader => ContentState::Orphaned,
            ContentState::Body { remaining, sink } => {
                let sink = if let Sink::Client(_) = sink { Sink::Client(None) } else { Sink::Discard };
                ContentState::Body { remaining, sink }
            }
            other => other,
        };
        Self { state, ..self }
    }

    /// Takes a header or body frame. Gives a delivery that is now whole, and that was not streamed.
    #[inline]
    pub fn content(
        &mut self,
        frame: Frame<'_>,
        to: Destination<'_>,
        cx: &mut Context,
    ) -> Result<Option<Box<Delivery>>, Malformed> {
        let (remaining, sink) = match (mem::take(&mut self.state), frame.kind) {
            (ContentState::AwaitingHeader, Kind::Header) => {
                let size = Header::body_size(frame.payload)?;
                (size, route(Method::parse(&self.deliver_payload)?, frame.payload, size, to, cx))
            }
            (ContentState::Forwarding, Kind::Header) => (Header::body_size(frame.payload)?, Sink::Client(None)),
            (ContentState::Orphaned, Kind::Header) => (Header::body_size(frame.payload)?, Sink::Discard),
            (ContentState::Body { remaining, mut sink }, Kind::Body) => {
                match &mut sink {
                    Sink::Client(Some(tag)) => to.unsettled.extend_held(*tag, frame),
                    Sink::Collect(delivery) => delivery.message.iter_mut().for_each(|it| it.add_frame(frame)),
                    _ => {}
                }
                let remaining = remaining.checked_sub(frame.payload.len() as u64);
                (remaining.ok_or(Malformed::Expected("a shorter body"))?, sink)
            }
            _ => return Err(Malformed::Expected("another kind of frame")),
        };
        if let Sink::Client(_) = sink {
            cx.to_client.push_frame(frame);
        }
        match sink {
            _ if remaining > 0 => self.state = ContentState::Body { remaining, sink },
            Sink::Collect(delivery) => return Ok(Some(delivery)),
            _ => {}
        }
        Ok(None)
    }

    /// If so, no other message may be sent, since their frames must not be interleaved.
    pub fn is_streaming(&self) -> bool {
        matches!(self.state, ContentState::Forwarding | ContentState::Body { sink: Sink::Client(_), .. })
    }

    /// Sends waiting deliveries, oldest first, while the client has room.
    pub fn deliver_ready(&self, unsettled: &mut Unsettled, prefetch: &Prefetch, cx: &mut Context) {
        if self.is_streaming() || cx.isolation.holds_back() {
            return;
        }
        while let Some(tag) =
            unsettled.consumers().next_ready().filter(|_| prefetch.has_room(unsettled.deliveries().consumed()))
        {
            if cx.client_lags() {
                cx.awaits_client = true;
                return;
            }
            let Some((delivery, state)) = unsettled.take_waiting(tag) else { return };
            if let DeliveryState::Due(failure) = state {
                cx.retried(delivery.policy.as_deref(), failure.cause);
            }
            deliver(delivery, unsettled, cx);
        }
    }
}

/// Decides where a delivery goes. If to the client, sends `basic.deliver`.
#[inline]
fn route(deliver: Method<'_>, header: &[u8], size: u64, to: Destination<'_>, cx: &mut Context) -> Sink {
    let Method::Deliver { consumer: name, tag, redelivered, exchange, routing_key } = deliver else {
        return Sink::Discard;
    };
    let Destination { unsettled, prefetch, accepts_deliveries, is_collecting } = to;
    let window = unsettled.consumers().window(name);
    let consumer = unsettled.consumers().of(window);
    let acks = consumer.is_none_or(Consumer::acks);
    if acks && !accepts_deliveries {
        return Sink::Discard;
    }
    let mut delivery = Delivery::new(BrokerTag(tag), cx.now);
    let origin = Origin { exchange, routing_key };
    let (origin, was_delivered) = format::copied_from(origin, header).unwrap_or((origin, false));
    let redelivered = redelivered || was_delivered;
    (delivery.window, delivery.redelivered) = (window, redelivered);
    let policy = consumer.map_or_else(|| unsettled.consumers().policy_of_ended(window), Consumer::policy);
    delivery.policy = policy.filter(|_| !unsettled.is_transactional()).cloned();
    void_late_acks(&delivery, header, cx);

    // A quorum queue can deliver after `cancel-ok`. If the consumer tag is the client's own, the client gets the
    // message, as it would without riprap.
    let may_take = !is_collecting
        && prefetch.has_room(unsettled.deliveries().consumed())
        && consumer.is_some() == window.is_some();
    let must_wait = delivery.policy.is_some() && cx.isolation.holds_back() || may_be_known(&delivery, header, cx);
    let mut is_streamed = !acks || (may_take && !must_wait && consumer.is_none_or(Consumer::has_room));
    let cost = size.saturating_add(header.len() as u64);
    let mut reserved = (delivery.policy.is_some() || !is_streamed).then(|| reserve(&delivery, cost, cx)).flatten();
    if !is_streamed && reserved.is_none() {
        if is_collecting {
            return Sink::Discard;
        }
        // Rather than exceed `max_memory`, even a paused consumer gets what was on its way.
        is_streamed = may_take && consumer.is_some_and(Consumer::is_below_prefetch);
        reserved = (!is_streamed).then(|| cx.shared.memory.reserve(cost));
    }
    delivery.message = reserved.map(|reserved| Message::new(origin, header, size, Some(reserved)));
    if !is_streamed {
        unsettled.arrived(&delivery, cost, header, cx);
        return Sink::Collect(Box::new(delivery));
    }

    let client_tag = unsettled.deliveries().next_tag();
    deliver_method(consumer.map_or(name, Consumer::tag), client_tag, redelivered, origin)
        .write(unsettled.channel(), &mut cx.to_client);
    cx.shared.metrics.delivered(consumer.map(Consumer::metrics));
    unsettled.take_tag();
    if !acks {
        return Sink::Client(None);
    }
    delivery.attempts.delivered();
    unsettled.arrived(&delivery, cost, header, cx);
    unsettled.hold(client_tag, delivery);
    Sink::Client(Some(client_tag))
}

/// The memory for a copy, if there is any.
#[inline]
fn reserve(delivery: &Delivery, cost: u64, cx: &Context) -> Option<Reservation> {
    let memory = &cx.shared.memory;
    // One message may cross the limit, or a large one that is requeued for lack of memory could never be parked.
    let may_cross = delivery.redelivered && !memory.is_over_limit();
    // A requeue could change the order. Such a consumer has only one message at a time.
    let is_ordered = delivery.policy.as_ref().is_some_and(|policy| policy.ordered);
    if may_cross || is_ordered { Some(memory.reserve(cost)) } else { memory.try_reserve(cost) }
}

pub(super) fn deliver(mut delivery: Delivery, unsettled: &mut Unsettled, cx: &mut Context) {
    let (channel, limit, client_tag) = (unsettled.channel(), cx.info.frame_limit, unsettled.deliveries().next_tag());
    let (Some(consumer), Some(message)) = (unsettled.consumers().of(delivery.window), &delivery.message) else {
        return unsettled.settle(delivery, Settlement::REQUEUE, cx);
    };
    delivery.attempts.delivered();
    delivery.sent_at = cx.now;
    let is_retry = delivery.attempts.deliveries() > 1;
    let without_crash_count = delivery.redelivered.then(|| format::without_crash_count(message.header())).flatten();
    let header = without_crash_count.as_deref().unwrap_or(message.header());
    let with_attempt = if is_retry { delivery.attempts.add_header(header).ok() } else { None };
    let with_attempt = with_attempt.filter(|header| header.len() + frame::OVERHEAD <= limit);
    let header = with_attempt.as_deref().unwrap_or(header);

    deliver_method(consumer.tag(), client_tag, is_retry || delivery.redelivered, message.origin())
        .write(channel, &mut cx.to_client);
    frame::write_content(&mut cx.to_client, channel, header, message.body(), limit);
    cx.shared.metrics.delivered(Some(consumer.metrics()));
    unsettled.take_tag();
    unsettled.hold(client_tag, delivery);
}

fn deliver_method<'a>(consumer: &'a [u8], tag: ClientTag, redelivered: bool, origin: Origin<'a>) -> Method<'a> {
    Method::Deliver { consumer, tag: tag.0, redelivered, exchange: origin.exchange, routing_key: origin.routing_key }
}
