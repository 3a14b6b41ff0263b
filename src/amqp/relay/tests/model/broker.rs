//! A broker with one connection. The queue `q` is durable, and a restart loses everything else.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use super::queue::Stored;
use super::{History, Queue, SERIAL, routine_reply};
use crate::amqp::Origin;
use crate::amqp::parking::format;
use crate::amqp::relay::tests::FRAME_LIMIT;
use crate::amqp::wire::{Frame, Header, Kind, Method, Property, TableBuf, Value, frame, text};
use crate::net::Buffer;

type Name = Vec<u8>;

#[derive(Default)]
pub struct Broker {
    pub out: Buffer,
    pub queues: BTreeMap<Name, Queue>,
    /// How many returning consumers it will refuse next, as a starting node does.
    pub refusals: u32,
    /// It has been sent a message, which a script does only once its consumer has started.
    has_served: bool,
    exchanges: BTreeSet<Name>,
    bindings: BTreeMap<Name, Name>,
    channels: BTreeMap<u16, Channel>,
    /// The serial number of its latest delivery.
    pub deliveries: u64,
}

#[derive(Default)]
struct Channel {
    is_closing: bool,
    prefetch: usize,
    consumers: BTreeMap<Name, Consumer>,
    latest_tag: u64,
    unacked: BTreeMap<u64, Unacked>,
    /// The numbers of the latest publish and of the latest confirm.
    confirms: Option<(u64, u64)>,
    transaction: Option<Vec<(Name, String)>>,
    /// The queue, body and size of a message that is arriving.
    arriving: Option<(Name, String, usize)>,
}

struct Consumer {
    queue: Name,
    prefetch: usize,
    priority: i128,
}

impl Channel {
    fn has_room(&self, tag: &[u8]) -> bool {
        let load = self.unacked.values().filter(|it| it.consumer == tag).count();
        self.consumers.get(tag).is_some_and(|consumer| load < consumer.prefetch)
    }
}

struct Unacked {
    queue: Name,
    consumer: Name,
    message: Stored,
    serial: String,
}

impl Broker {
    pub fn restart(&mut self) {
        while let Some(&number) = self.channels.keys().next() {
            self.close(number);
        }
        self.queues.retain(|name, _| name == b"q");
        let (queues, deliveries, has_served) = (mem::take(&mut self.queues), self.deliveries, self.has_served);
        *self = Self { queues, deliveries, has_served, ..Self::default() };
    }

    pub fn has_unacked(&self) -> bool {
        self.channels.values().any(|channel| !channel.unacked.is_empty())
    }

    pub fn consumers(&self) -> usize {
        self.channels.values().map(|channel| channel.consumers.len()).sum()
    }

    fn close(&mut self, number: u16) {
        for Unacked { queue, message, .. } in self.channels.remove(&number).unwrap().unacked.into_values().rev() {
            self.queues.get_mut(&queue).unwrap().requeue(message);
        }
    }

    pub fn receive(&mut self, frame: Frame<'_>, history: &mut History) {
        match frame.kind {
            Kind::Method => return self.on_method(frame.channel, Method::parse(frame.payload).unwrap(), history),
            Kind::Heartbeat => return,
            Kind::Header | Kind::Body => {}
        }
        let channel = self.channels.get_mut(&frame.channel).unwrap();
        let (_, body, size) = channel.arriving.as_mut().expect("content follows no publish");
        match frame.kind {
            Kind::Header => *size = Header::body_size(frame.payload).unwrap() as usize,
            _ => body.push_str(&text(frame.payload)),
        }
        if let Some((queue, body, _)) = channel.arriving.take_if(|(_, body, size)| body.len() == *size) {
            channel.confirms.iter_mut().for_each(|(latest, _)| *latest += 1);
            match &mut channel.transaction {
                Some(transaction) => transaction.push((queue, body)),
                None => self.store(&queue, body, history),
            }
        }
    }

    fn store(&mut self, queue: &[u8], body: String, history: &mut History) {
        history.stored.insert(body.clone());
        self.has_served = true;
        self.queues.get_mut(queue).expect("a message was sent before its queue was restored").publish(body);
    }

    fn on_method(&mut self, number: u16, method: Method<'_>, history: &mut History) {
        match method {
            Method::Close { .. } => return Method::CloseOk.write(0, &mut self.out),
            Method::ChannelOpen { .. } => assert!(self.channels.insert(number, Channel::default()).is_none()),
            _ => {}
        }
        let channel = self.channels.get_mut(&number).expect("the channel is not open");
        assert!(channel.arriving.is_none(), "a method came in the middle of a message");
        if channel.is_closing && method.is_request() && !matches!(method, Method::ChannelClose { .. }) {
            // It was pipelined behind the request that was refused.
            return;
        }
        assert_eq!(channel.is_closing, method == Method::ChannelCloseOk);
        let mut reply = routine_reply(method);
        match method {
            Method::ChannelClose { .. } | Method::ChannelCloseOk => {
                reply = (!channel.is_closing).then_some(Method::ChannelCloseOk);
                self.close(number);
            }
            Method::ExchangeDeclare { exchange, .. } => drop(self.exchanges.insert(exchange.into())),
            Method::Declare { queue, .. } => {
                self.queues.entry(queue.into()).or_default();
                reply = Some(Method::DeclareOk { queue, messages: 0, consumers: 0 });
            }
            Method::Bind { queue, exchange, .. } => {
                assert!(self.exchanges.contains(exchange) && self.queues.contains_key(queue));
                self.bindings.insert(exchange.into(), queue.into());
            }
            Method::Qos { count, .. } => channel.prefetch = count.into(),
            Method::Consume { consumer: b"riprap.probe", .. } => channel.is_closing = true,
            Method::Consume { .. } if self.refusals > 0 && self.has_served => {
                (self.refusals, channel.is_closing) = (self.refusals - 1, true);
                reply = Some(Method::ChannelClose { code: 404, text: b"starting", class: 60, id: 20 });
            }
            Method::Consume { queue, consumer, arguments, .. } => {
                self.refusals = 0;
                assert!(self.queues.contains_key(queue) && channel.prefetch > 0);
                let priority = arguments.get("x-priority").and_then(Value::as_integer).unwrap_or(0);
                let new = Consumer { queue: queue.into(), prefetch: channel.prefetch, priority };
                assert!(channel.consumers.insert(consumer.into(), new).is_none());
            }
            Method::Cancel { consumer, .. } => {
                let has_room = channel.has_room(consumer);
                // A quorum queue takes back the message that was on its way, and counts that as a delivery.
                if let Some(queue) = channel.consumers.remove(consumer).and_then(|it| self.queues.get_mut(&it.queue))
                    && has_room
                    && queue.counts_deliveries()
                    && let Some(body) = queue.take()
                {
                    queue.requeue(body);
                }
            }
            Method::ConfirmSelect { .. } => {
                assert!(channel.transaction.is_none(), "a transactional channel can have no confirms");
                channel.confirms.get_or_insert_default();
            }
            Method::TxSelect => {
                assert!(channel.confirms.is_none(), "a channel with confirms can have no transactions");
                channel.transaction.get_or_insert_default();
            }
            Method::TxCommit => {
                for (queue, body) in mem::take(channel.transaction.as_mut().unwrap()) {
                    self.store(&queue, body, history);
                }
            }
            Method::Publish { exchange, routing_key, .. } => {
                let queue = if exchange.is_empty() { routing_key } else { &self.bindings[exchange] };
                channel.arriving = Some((queue.into(), String::new(), usize::MAX));
            }
            Method::Get { queue, .. } => return self.deliver(number, queue.into(), Vec::new()),
            Method::Ack { tag, multiple } => {
                assert!(channel.unacked.contains_key(&tag), "tag {tag} is unknown");
                for (_, it) in channel.unacked.extract_if(if multiple { 0 } else { tag }..=tag, |_, _| true) {
                    assert!(
                        history.match_ack(&it.serial, &it.message.body),
                        "an ack settled {}, which is not done",
                        it.message.body
                    );
                }
            }
            Method::Reject { tag, requeue: false } => {
                assert!(history.may_settle(&channel.unacked.remove(&tag).unwrap().serial), "a reject lost a message");
            }
            Method::Nack { tag, .. } => {
                let Unacked { queue, message, .. } = channel.unacked.remove(&tag).unwrap();
                self.queues.get_mut(&queue).unwrap().requeue(message);
            }
            _ => assert!(reply.is_some(), "the model does not know this method"),
        }
        reply.into_iter().for_each(|reply| reply.write(number, &mut self.out));
    }

    /// Confirms or delivers something, and says whether there was anything to.
    pub fn push(&mut self) -> bool {
        for (&number, channel) in self.channels.iter_mut().filter(|(_, channel)| !channel.is_closing) {
            if let Some((latest, confirmed)) =
                channel.confirms.as_mut().filter(|(latest, confirmed)| confirmed < latest)
            {
                let tag = (*confirmed + 2).min(*latest);
                Method::Ack { tag, multiple: tag > mem::replace(confirmed, tag) + 1 }.write(number, &mut self.out);
                return true;
            }
            let can_take = |(tag, it): &(&Name, &Consumer)| !self.queues[&it.queue].is_empty() && channel.has_room(tag);
            if let Some((tag, consumer)) = channel.consumers.iter().filter(can_take).max_by_key(|(_, it)| it.priority) {
                let (queue, tag) = (consumer.queue.clone(), tag.clone());
                self.deliver(number, queue, tag);
                return true;
            }
        }
        false
    }

    /// With no `consumer`, it answers a `basic.get`.
    fn deliver(&mut self, number: u16, queue: Name, consumer: Name) {
        let source = self.queues.get_mut(&queue).unwrap();
        let Some(message) = source.take() else {
            return Method::GetEmpty { reserved: b"" }.write(number, &mut self.out);
        };
        let channel = self.channels.get_mut(&number).unwrap();
        self.deliveries += 1;
        channel.latest_tag += 1;
        let (tag, serial) = (channel.latest_tag, self.deliveries.to_string());
        let (redelivered, exchange, routing_key) = (message.returns > 0, &b""[..], &b"q"[..]);
        let method = match consumer.as_slice() {
            [] => Method::GetOk { tag, redelivered, exchange, routing_key, messages: 0 },
            consumer => Method::Deliver { consumer, tag, redelivered, exchange, routing_key },
        };
        method.write(number, &mut self.out);
        let mut header = Header::default();
        header.body_size = message.body.len() as u64;
        if message.body.starts_with('m') {
            header.replace(Property::DeliveryMode, Some(&[2]));
            header.replace(Property::MessageId, message.body.split(' ').next().map(str::as_bytes));
        }
        let mut headers = TableBuf::from_iter([(SERIAL, Value::string(serial.as_bytes()))]);
        if source.counts_deliveries() {
            headers.push_count("x-delivery-count", message.returns);
        }
        if message.was_delivered {
            format::record_origin(&mut headers, &queue, Some(Origin { exchange, routing_key }));
            headers.push("x-riprap-redelivered", Value::TRUE);
        }
        if let Some(crash_count) = message.crash_count {
            headers.push("x-riprap-crashes", crash_count.to_table().as_table().into());
        }
        let header = header.encode_with(headers.as_table());
        frame::write_content(&mut self.out, number, &header, message.body.as_bytes(), FRAME_LIMIT);
        channel.unacked.insert(tag, Unacked { queue, consumer, message, serial });
    }
}
