//! riprap's own broker connection. Deliveries have a channel to themselves, so that a refused publish or declare
//! requeues none of them. After any other error, only `close` may be called.

use std::mem;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::channels::{DeliveryChannels, REQUESTS};
use super::{Dialler, Error, FrameStream, Login, Tuning};
use crate::amqp::message::{Message, Origin};
use crate::amqp::wire::{Header, Kind, Malformed, Method, Table, TableBuf, Value, code, flag, frame, text};

const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// Messages that have expired never return.
const REQUEUE_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The most messages, and roughly the most bytes, to publish before awaiting confirms.
pub const BATCH: usize = 128;
pub const BATCH_BYTES: usize = 4 << 20;

pub struct Options {
    /// The `connection_name` that the broker shows.
    pub name: &'static str,
    /// How long to wait while the broker blocks publishers.
    pub blocked_timeout: Duration,
    pub on_blocked: Box<dyn Fn(Error) + Send + Sync>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Confirm {
    Acked,
    Nacked,
    /// This message, or one in the same batch, was unroutable.
    Returned,
}

/// What a declare says about a queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Depth {
    /// The messages that nobody holds.
    pub ready: u32,
    /// A quorum queue also counts each message that a `basic.get` holds, and a cancelled consumer that holds any.
    pub consumers: u32,
}

pub struct Connection {
    stream: FrameStream,
    options: Options,
    frame_limit: usize,
    version: u32,
    deliveries: DeliveryChannels,
    requests: Requests,
    /// The sequence numbers of the last publish, and of the last one reported.
    published: u64,
    reported: u64,
    blocked: Option<String>,
    incoming: Option<Incoming>,
}

/// The state of the channel for declares and publishes.
#[derive(Clone, Copy, PartialEq)]
enum Requests {
    Closed,
    Confirming,
    Transactional,
}

/// A delivery whose frames are still arriving.
enum Incoming {
    AwaitingHeader { tag: u64, exchange: Vec<u8>, routing_key: Vec<u8> },
    Body(u64, Message),
}

impl Connection {
    pub async fn open(dialler: &Dialler, login: &Login, options: Options) -> Result<Self, Error> {
        let ((_, mut stream), properties) = (dialler.dial().await?, properties(options.name));
        let version = major_version(stream.method()?).unwrap_or_default();
        // Every wait here has a timeout, so no heartbeats are needed.
        let log_in = login.log_in(&mut stream, properties.as_table(), |offer| Ok(Tuning { heartbeat: 0, ..offer }));
        let tuning = timeout(REPLY_TIMEOUT, log_in).await.unwrap_or(Err(Error::Timeout))?;
        let mut connection = Self {
            stream,
            options,
            frame_limit: frame::limit(tuning.frame_max),
            version,
            deliveries: DeliveryChannels::new(tuning.channel_max),
            requests: Requests::Closed,
            published: 0,
            reported: 0,
            blocked: None,
            incoming: None,
        };
        // A broker cannot split a header frame, so one may exceed `frame_max`.
        connection.stream.limit = frame::LARGEST;
        connection.reopen_deliveries().await?;
        Ok(connection)
    }

    /// The broker's major version, or 0 if it gives none.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// Declares a durable queue.
    pub async fn declare(&mut self, queue: &[u8], arguments: Table<'_>) -> Result<Depth, Error> {
        self.declare_as(queue, flag::declare::DURABLE, arguments).await
    }

    /// Declares an exclusive queue, and says whether no other connection has it. The close deletes it.
    pub async fn lock(&mut self, name: &[u8]) -> Result<bool, Error> {
        let classic = TableBuf::from_iter([("x-queue-type", Value::string(b"classic"))]);
        match self.declare_as(name, flag::declare::EXCLUSIVE, classic.as_table()).await {
            Err(Error::Refused { code: code::RESOURCE_LOCKED, .. }) => Ok(false),
            declared => declared.map(|_| true),
        }
    }

    pub async fn unlock(&mut self, name: &[u8]) -> Result<(), Error> {
        self.request(Method::Delete { ticket: 0, queue: name, flags: 0 }).await.map(drop)
    }

    /// How many messages are ready in a queue, which must exist.
    pub async fn count(&mut self, queue: &[u8]) -> Result<u32, Error> {
        Ok(self.depth(queue).await?.ready)
    }

    /// A passive declare, which also restarts the expiry timer of a classic queue.
    pub async fn depth(&mut self, queue: &[u8]) -> Result<Depth, Error> {
        let depth = self.declare_as(queue, flag::declare::PASSIVE, Table::default()).await?;
        // A quorum queue also reports zeros when its leader takes over 250 ms to answer.
        if depth == Depth::default() {
            return self.declare_as(queue, flag::declare::PASSIVE, Table::default()).await;
        }
        Ok(depth)
    }

    pub(super) async fn declare_as(&mut self, queue: &[u8], flags: u8, arguments: Table<'_>) -> Result<Depth, Error> {
        match self.request(Method::Declare { ticket: 0, queue, flags, arguments }).await? {
            Method::DeclareOk { messages, consumers, .. } => Ok(Depth { ready: messages, consumers }),
            _ => Err(Malformed::Expected("queue.declare-ok").into()),
        }
    }

    pub async fn purge(&mut self, queue: &[u8]) -> Result<u32, Error> {
        match self.request(Method::Purge { ticket: 0, queue, no_wait: false }).await? {
            Method::PurgeOk { messages } => Ok(messages),
            _ => Err(Malformed::Expected("queue.purge-ok").into()),
        }
    }

    /// A queue's next message and its tag. Unless acked, it is requeued on close.
    pub async fn get(&mut self, queue: &[u8]) -> Result<Option<(u64, Message)>, Error> {
        match self.call(Method::Get { ticket: 0, queue, no_ack: false }).await? {
            Method::GetOk { .. } => {}
            Method::GetEmpty { .. } => return Ok(None),
            _ => return Err(Malformed::Expected("basic.get-ok").into()),
        }
        loop {
            if let Some(delivery) = self.assemble()? {
                return Ok(Some(delivery));
            }
            self.advance().await?;
        }
    }

    /// RabbitMQ 3 has `x-credit` for its AMQP 1.0 plugin. Later versions ignore it.
    pub fn allows_consumer_without_credit(&self) -> bool {
        self.version == 3
    }

    /// Starts a consumer that gets no message if the broker allows that. Otherwise it gets one at most, and from then on
    /// only `close` may be called.
    pub async fn consume_idly(&mut self, queue: &[u8], consumer: &[u8]) -> Result<(), Error> {
        self.call_despite_cancels(Method::Qos { size: 0, count: 1, global: false }).await?;
        let credit = TableBuf::from_iter([("credit", Value::LONG_ZERO), ("drain", Value::FALSE)]);
        let arguments = TableBuf::from_iter([("x-credit", credit.as_table().into())]);
        let arguments = arguments.as_table();
        self.call_despite_cancels(Method::Consume { ticket: 0, queue, consumer, flags: 0, arguments }).await
    }

    pub async fn cancel_idle(&mut self, consumer: &[u8]) -> Result<(), Error> {
        self.call_despite_cancels(Method::Cancel { consumer, no_wait: false }).await
    }

    /// The broker cancels the consumers of a queue that is deleted.
    async fn call_despite_cancels(&mut self, method: Method<'_>) -> Result<(), Error> {
        self.send(method);
        self.advance().await?;
        while matches!(self.method(), Some(Method::Cancel { .. })) {
            self.advance().await?;
        }
        Ok(())
    }

    /// Adds the current frame to the incoming delivery, and returns that once it is complete.
    pub(super) fn assemble(&mut self) -> Result<Option<(u64, Message)>, Malformed> {
        let frame = self.stream.frame()?;
        let incoming = match (self.incoming.take(), frame.kind) {
            (None, Kind::Method) => match self.stream.method()? {
                Method::Deliver { tag, exchange, routing_key, .. }
                | Method::GetOk { tag, exchange, routing_key, .. } => {
                    let tag = self.deliveries.tag(tag);
                    Some(Incoming::AwaitingHeader { tag, exchange: exchange.into(), routing_key: routing_key.into() })
                }
                _ => None,
            },
            (Some(Incoming::AwaitingHeader { tag, exchange, routing_key }), Kind::Header) => {
                let origin = Origin { exchange: &exchange, routing_key: &routing_key };
                Some(Incoming::Body(tag, Message::new(origin, frame.payload, Header::body_size(frame.payload)?, None)))
            }
            (Some(Incoming::Body(tag, mut message)), Kind::Body) => {
                message.extend(frame.payload);
                Some(Incoming::Body(tag, message))
            }
            _ => return Err(Malformed::Expected("another kind of frame")),
        };
        match incoming {
            Some(Incoming::Body(tag, message)) if message.is_complete() => return Ok(Some((tag, message))),
            incoming => self.incoming = incoming,
        }
        Ok(None)
    }

    pub fn ack(&mut self, tag: u64) {
        let (channel, tag) = self.deliveries.settle(tag);
        self.stream.send(channel, Method::Ack { tag, multiple: false });
    }

    /// A quorum queue counts this as a delivery.
    pub fn requeue(&mut self, tag: u64) {
        let (channel, tag) = self.deliveries.settle(tag);
        self.stream.send(channel, Method::Reject { tag, requeue: true });
    }

    /// Makes the connection usable again after a refused `get`, which requeues every message that it held.
    pub async fn reopen_deliveries(&mut self) -> Result<(), Error> {
        self.call(Method::CHANNEL_OPEN).await.map(drop)
    }

    /// Takes messages on a new channel from now on, if the broker allows another.
    pub async fn next_delivery_channel(&mut self) -> Result<(), Error> {
        if self.deliveries.advance() { self.reopen_deliveries().await } else { Ok(()) }
    }

    /// Requeues the `count` unsettled messages of a classic queue. The queue takes them back in its own time, so this
    /// waits until it has, or has stopped growing.
    pub async fn requeue_all(&mut self, queue: &[u8], count: u32) -> Result<(), Error> {
        let Depth { ready: mut length, consumers } = self.depth(queue).await?;
        // Another consumer takes the messages as they return.
        let (goal, wait) = (length.saturating_add(count), if consumers > 0 { POLL_INTERVAL } else { REQUEUE_TIMEOUT });
        for channel in self.deliveries.reset() {
            self.stream.send(channel, Method::CHANNEL_CLOSE);
            self.advance().await?;
        }
        let mut end = Instant::now() + wait;
        while length < goal && Instant::now() < end {
            sleep(POLL_INTERVAL).await;
            let earlier = mem::replace(&mut length, self.count(queue).await?);
            if length > earlier {
                end = Instant::now() + wait;
            }
        }
        self.reopen_deliveries().await
    }

    /// Sends the buffered acks and requeues, and waits until the broker has read them.
    pub async fn sync(&mut self) -> Result<(), Error> {
        for channel in self.deliveries.take_unsynced() {
            self.stream.send(channel, Method::Qos { size: 0, count: 0, global: false });
            self.advance().await?;
        }
        Ok(())
    }

    /// Fails if the user may not publish, and waits while the broker blocks publishers. No queue gets a message.
    pub async fn check_publishing(&mut self) -> Result<(), Error> {
        // No queue has an empty name.
        self.publish(b"", &Header::default().encode(), b"").await?;
        self.confirms().await?;
        // During an alarm the broker still confirms a connection's first publish, and only then stops reading.
        self.sync().await
    }

    /// A quorum queue that has been over its length limit refuses a channel's publishes until a fifth of it has
    /// drained. It accepts a new channel's as soon as it is within the limit.
    pub async fn renew_publisher(&mut self) -> Result<(), Error> {
        if mem::replace(&mut self.requests, Requests::Closed) != Requests::Closed {
            self.stream.send(REQUESTS, Method::CHANNEL_CLOSE);
            self.advance().await?;
        }
        Ok(())
    }

    /// Makes a transaction of the publishes until the next [`Self::confirms`]. A quorum queue that is within its length
    /// limit takes all of them, since the channel hears that it is full only afterwards.
    pub async fn begin_transaction(&mut self) -> Result<(), Error> {
        self.renew_publisher().await?;
        self.open_requests_as(Requests::Transactional, Method::TxSelect).await
    }

    async fn commit(&mut self) -> Result<Confirm, Error> {
        self.stream.send(REQUESTS, Method::TxCommit);
        let mut outcome = Confirm::Acked;
        loop {
            match self.advance().await {
                Err(Error::Refused { code: code::PRECONDITION_FAILED, .. }) if self.requests == Requests::Closed => {
                    return Ok(Confirm::Nacked);
                }
                other => other?,
            }
            match Method::of(self.stream.frame()?)? {
                None => {}
                Some(Method::Return { .. }) => outcome = Confirm::Returned,
                Some(reply) if reply == Method::TxCommit.bare_reply() => {
                    return self.renew_publisher().await.map(|()| outcome);
                }
                _ => return Err(Malformed::Expected("tx.commit-ok").into()),
            }
        }
    }

    pub fn check_header(&self, header: &[u8]) -> Result<(), Error> {
        let fits = header.len() + frame::OVERHEAD <= self.frame_limit;
        fits.then_some(()).ok_or(Error::HeaderTooLarge(self.frame_limit))
    }

    /// Buffers a mandatory message for `queue`. [`Self::confirms`] sends it.
    pub async fn publish(&mut self, queue: &[u8], header: &[u8], body: &[u8]) -> Result<(), Error> {
        self.check_header(header)?;
        self.open_requests().await?;
        let flags = flag::publish::MANDATORY;
        self.stream.send(REQUESTS, Method::Publish { ticket: 0, exchange: b"", routing_key: queue, flags });
        frame::write_content(&mut self.stream.output, REQUESTS, header, body, self.frame_limit);
        self.published += 1;
        Ok(())
    }

    /// Waits for the confirm of each message published since the last call.
    pub async fn confirms(&mut self) -> Result<Vec<Confirm>, Error> {
        let numbers = self.reported + 1..=self.published;
        self.reported = self.published;
        if self.requests == Requests::Transactional {
            return Ok(vec![self.commit().await?; numbers.count()]);
        }
        let mut confirms: Vec<_> = numbers.map(|number| (number, None)).collect();
        // A `basic.return` precedes its message's ack, but has no sequence number.
        let mut acked = Confirm::Acked;
        while confirms.iter().any(|(_, confirm)| confirm.is_none()) {
            self.advance().await?;
            let (tag, multiple, outcome) = match Method::of(self.stream.frame()?)? {
                None => continue,
                Some(Method::Ack { tag, multiple }) => (tag, multiple, acked),
                Some(Method::Nack { tag, flags }) => (tag, flags & flag::nack::MULTIPLE != 0, Confirm::Nacked),
                Some(Method::Return { .. }) => {
                    acked = Confirm::Returned;
                    continue;
                }
                _ => return Err(Malformed::Expected("a confirm").into()),
            };
            for (number, confirm) in &mut confirms {
                if *number == tag || multiple && *number < tag {
                    confirm.get_or_insert(outcome);
                }
            }
        }
        Ok(confirms.into_iter().filter_map(|(_, confirm)| confirm).collect())
    }

    /// `Ok` means that the broker has processed everything sent before.
    pub async fn close(mut self) -> Result<(), Error> {
        self.stream.send(0, Method::close(code::SUCCESS, "done"));
        let reply = async {
            loop {
                self.stream.advance().await?;
                if let Ok(Method::CloseOk) = self.stream.method() {
                    return Ok(());
                }
            }
        };
        timeout(CLOSE_TIMEOUT, reply).await.unwrap_or(Err(Error::Timeout))
    }

    /// Buffers a method for the channel on which messages are taken.
    pub(super) fn send(&mut self, method: Method<'_>) {
        self.stream.send(self.deliveries.current(), method);
    }

    pub(super) async fn flush(&mut self) -> Result<(), Error> {
        Ok(self.stream.flush().await?)
    }

    /// The current frame, if it is a method.
    pub(super) fn method(&self) -> Option<Method<'_>> {
        self.stream.method().ok()
    }

    async fn call(&mut self, method: Method<'_>) -> Result<Method<'_>, Error> {
        self.send(method);
        self.advance().await?;
        Ok(self.stream.method()?)
    }

    /// Must not be called while confirms are outstanding.
    pub(super) async fn request(&mut self, method: Method<'_>) -> Result<Method<'_>, Error> {
        self.open_requests().await?;
        self.stream.send(REQUESTS, method);
        self.advance().await?;
        Ok(self.stream.method()?)
    }

    async fn open_requests(&mut self) -> Result<(), Error> {
        self.open_requests_as(Requests::Confirming, Method::ConfirmSelect { no_wait: false }).await
    }

    async fn open_requests_as(&mut self, state: Requests, select: Method<'_>) -> Result<(), Error> {
        if self.requests == Requests::Closed {
            for method in [Method::CHANNEL_OPEN, select] {
                self.stream.send(REQUESTS, method);
                self.advance().await?;
            }
            (self.requests, self.published, self.reported) = (state, 0, 0);
        }
        Ok(())
    }

    /// Waits for the next frame, and handles closes and blocked notices.
    pub(super) async fn advance(&mut self) -> Result<(), Error> {
        loop {
            let blocked_timeout = self.blocked.as_ref().map_or(REPLY_TIMEOUT, |_| self.options.blocked_timeout);
            let outcome = timeout(blocked_timeout, self.stream.advance()).await;
            outcome.map_err(|_| self.blocked.clone().map_or(Error::Timeout, Error::Blocked))??;
            let (code, why, channel, reply) = match self.stream.method() {
                Ok(Method::Close { code, text, .. }) => (code, text, 0, Method::CloseOk),
                Ok(Method::ChannelClose { code, text, .. }) => {
                    let channel = self.stream.frame()?.channel;
                    if channel == REQUESTS {
                        self.requests = Requests::Closed;
                    }
                    (code, text, channel, Method::ChannelCloseOk)
                }
                Ok(Method::Blocked { reason }) => {
                    let reason = self.blocked.insert(text(reason).into_owned());
                    (self.options.on_blocked)(Error::Blocked(reason.clone()));
                    continue;
                }
                Ok(Method::Unblocked) => {
                    self.blocked = None;
                    continue;
                }
                _ => return Ok(()),
            };
            let text = text(why).into_owned();
            self.stream.send(channel, reply);
            // Report the refusal even if `close-ok` cannot be sent.
            let _ = timeout(CLOSE_TIMEOUT, self.stream.flush()).await;
            return Err(Error::Refused { code, text });
        }
    }
}

fn major_version(start: Method<'_>) -> Option<u32> {
    let Method::Start { properties, .. } = start else { return None };
    text(properties.get("version")?.as_string()?).split('.').next()?.parse().ok()
}

fn properties(name: &str) -> TableBuf {
    let capabilities = ["authentication_failure_close", "connection.blocked", "consumer_cancel_notify"];
    let capabilities = TableBuf::from_iter(capabilities.map(|name| (name, Value::TRUE)));
    TableBuf::from_iter([
        ("product", Value::string(b"riprap")),
        ("version", Value::string(env!("CARGO_PKG_VERSION").as_bytes())),
        ("connection_name", Value::string(name.as_bytes())),
        ("capabilities", capabilities.as_table().into()),
    ])
}
