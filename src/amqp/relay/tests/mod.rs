//! The relay on a simulated clock. A test acts as both peers, and reads what each is sent as short lines.

mod closes;
mod losses;
mod model;
mod outages;
mod random_failures;
mod reloads_and_shutdowns;
mod retries;
mod settling;
mod simulation;
mod windows;

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::{Capabilities, ClientInfo, Control, DeliveryId, Purpose, QueueConsumers, Relay, Shutdown};
use crate::amqp::Shared;
use crate::amqp::parking::{Job, Outcome, Task};
use crate::amqp::retry::ATTEMPT_HEADER;
use crate::amqp::wire::{Header, Kind, Method, Table, flag, frame, text};
use crate::config::{self, Inputs, Settings};
use crate::health::Health;
use crate::net::Buffer;
use crate::resilience::Breaker;

const CLIENT: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);
const FRAME_LIMIT: usize = 4096;
const PUBLISH: Method<'_> = Method::Publish { ticket: 0, exchange: b"", routing_key: b"q", flags: 0 };
const HEARTBEAT: &[u8] = &[8, 0, 0, 0, 0, 0, 0, 0xCE];
const NOTHING: [&str; 0] = [];

/// Pauses have no jitter.
fn settings(more: &str) -> config::Amqp {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("[amqp]\npatient.jitter = 0\nquick.jitter = 0\n{more}")).unwrap();
    let inputs = Inputs { file: Some(file.path().into()), environment: Default::default(), flags: Vec::new() };
    Settings::load(&inputs).unwrap().amqp.unwrap()
}

fn relay(settings: &config::Amqp, heartbeat: u16, now: Instant) -> (Relay, Arc<Shared>) {
    let shared = Arc::new(Shared::new(settings, Health::new()));
    (relay_with(&shared, settings, heartbeat, now), shared)
}

fn relay_with(shared: &Arc<Shared>, settings: &config::Amqp, heartbeat: u16, now: Instant) -> Relay {
    let info = ClientInfo {
        id: 1,
        address: CLIENT,
        name: None,
        login: Arc::default(),
        capabilities: Capabilities { blocked: true, cancel: true },
        frame_limit: FRAME_LIMIT,
        client_heartbeat: heartbeat,
        broker_heartbeat: heartbeat,
    };
    Relay::new(info, Control::new(settings, Shutdown::None), shared.clone(), Rng::with_seed(1), now)
}

/// A relay with channel 1 open. Its broker replies to routine requests at once, and a test sends the other frames.
struct Fixture {
    relay: Relay,
    shared: Arc<Shared>,
    now: Instant,
    /// The broker's latest delivery tag, and its latest tag for the consumer.
    delivered: u64,
    window: Vec<u8>,
    /// The prefetch of each consumer at the broker, and of the next.
    windows: BTreeMap<Vec<u8>, usize>,
    prefetch: usize,
    /// What the broker has read, and no test has looked at.
    at_broker: Buffer,
    auto_replies: bool,
    auto_counts: bool,
    /// What the broker says of the queue's depth.
    ready: u32,
}

impl Fixture {
    fn new(settings: &str) -> Self {
        Self::with_heartbeat(settings, 0)
    }

    fn with_heartbeat(more: &str, seconds: u16) -> Self {
        let now = Instant::now();
        let (relay, shared) = relay(&settings(more), seconds, now);
        let mut test = Self {
            relay,
            shared,
            now,
            delivered: 0,
            window: Vec::new(),
            windows: BTreeMap::new(),
            prefetch: 0,
            at_broker: Buffer::default(),
            auto_replies: true,
            auto_counts: true,
            ready: 0,
        };
        test.open();
        test
    }

    /// With a consumer `c` on the queue `q`.
    fn consuming(settings: &str, prefetch: u16) -> Self {
        let mut test = Self::new(settings);
        test.qos(prefetch, false);
        test.consume("q", 0);
        test.clear_output();
        test
    }

    fn open(&mut self) {
        self.client(Method::ChannelOpen { reserved: b"" });
        self.delivered = 0;
        self.clear_output();
    }

    fn qos(&mut self, count: u16, global: bool) {
        self.client(Method::Qos { size: 0, count, global });
    }

    fn declare(&mut self, flags: u8, arguments: Table<'_>) {
        self.client(Method::Declare { ticket: 0, queue: b"q", flags, arguments });
        self.broker(Method::DeclareOk { queue: b"q", messages: 0, consumers: 0 });
    }

    fn consume(&mut self, queue: &str, flags: u8) {
        let (queue, arguments) = (queue.as_bytes(), Table::default());
        self.client(Method::Consume { ticket: 0, queue, consumer: b"c", flags, arguments });
    }

    fn client(&mut self, method: Method<'_>) {
        self.relay.client_sent(&bytes(method), self.now);
        self.run_broker();
    }

    fn broker(&mut self, method: Method<'_>) {
        self.relay.broker_sent(&bytes(method), self.now);
        self.run_broker();
    }

    fn run_broker(&mut self) {
        while self.auto_counts
            && let Some(count) = self.relay.next_consumer_count()
        {
            let consumers = if count.purpose == Purpose::Cancel { count.windows } else { 0 };
            let found = QueueConsumers { count: consumers, ready: self.ready, includes_cancelled: false };
            self.relay.consumers_counted(&count, found, self.now);
        }
        while !self.relay.to_broker().is_empty() {
            let sent = std::mem::take(self.relay.to_broker().contiguous());
            self.at_broker.push(&sent);
            self.relay.broker_read(self.now);
            for frame in frame::each(&sent).filter(|frame| frame.kind == Kind::Method) {
                let request = Method::parse(frame.payload).unwrap();
                match request {
                    Method::Qos { count, .. } => self.prefetch = count.into(),
                    Method::Consume { consumer, .. } => {
                        self.window = consumer.to_vec();
                        self.windows.insert(consumer.to_vec(), self.prefetch);
                    }
                    Method::Cancel { consumer, .. } => drop(self.windows.remove(consumer)),
                    _ => {}
                }
                if let Some(reply) = model::routine_reply(request).filter(|_| self.auto_replies) {
                    self.relay.broker_sent(&bytes(reply), self.now);
                }
            }
        }
    }

    fn publish(&mut self, body: &str) {
        self.client(PUBLISH);
        self.relay.client_sent(&content(body), self.now);
        self.run_broker();
    }

    fn apply(&mut self, more: &str, shutdown: Shutdown) {
        self.relay.apply(Control::new(&settings(more), shutdown), self.now);
        self.run_broker();
    }

    /// The frames of the broker's next delivery.
    fn delivery(&mut self, body: &str, redelivered: bool) -> Buffer {
        self.delivered += 1;
        let mut frames = bytes(Method::Deliver {
            consumer: &self.window,
            tag: self.delivered,
            redelivered,
            exchange: b"x",
            routing_key: b"k",
        });
        frames.push(&content(body));
        frames
    }

    fn deliver(&mut self, body: &str) {
        let frames = self.delivery(body, false);
        self.relay.broker_sent(&frames, self.now);
        self.run_broker();
    }

    fn ack(&mut self, tag: u64) {
        self.client(Method::Ack { tag, multiple: false });
    }

    fn fail(&mut self, tag: u64, requeue: bool) {
        self.client(Method::Reject { tag, requeue });
    }

    /// Ticks only when the relay asks to be, so that a missed deadline shows.
    fn pass(&mut self, seconds: f64) {
        let end = self.now + Duration::from_secs_f64(seconds);
        while let Some(deadline) = self.relay.deadline().filter(|&deadline| deadline <= end) {
            self.now = self.now.max(deadline);
            self.relay.tick(self.now);
            self.run_broker();
        }
        self.now = end;
    }

    fn set_postgres(&mut self, is_up: bool) {
        let since = self.now;
        let breaker = if is_up { Breaker::Up { since } } else { Breaker::Down { since } };
        self.shared.health.cluster_changed("db", breaker, since);
    }

    fn job(&mut self) -> Job<DeliveryId> {
        self.relay.next_job().expect("nothing is being parked")
    }

    fn report(&mut self, job: &Job<DeliveryId>, outcome: Outcome) {
        self.relay.parking_reported(job.id, outcome, self.now);
    }

    fn client_gets(&mut self) -> Vec<String> {
        let sent = std::mem::take(self.relay.to_client().contiguous());
        self.relay.client_read(self.now);
        lines(&sent)
    }

    fn broker_gets(&mut self) -> Vec<String> {
        self.run_broker();
        lines(&std::mem::take(&mut self.at_broker))
    }

    fn clear_output(&mut self) {
        self.client_gets();
        self.broker_gets();
    }
}

fn bytes(method: Method<'_>) -> Buffer {
    let is_connections =
        matches!(method, Method::Close { .. } | Method::CloseOk | Method::Blocked { .. } | Method::Unblocked);
    let mut bytes = Buffer::default();
    method.write((!is_connections).into(), &mut bytes);
    bytes
}

fn first_frame(frames: &mut Buffer) -> Option<Vec<u8>> {
    let bytes = frame::each(frames).next()?.bytes.to_vec();
    frames.consume(bytes.len());
    Some(bytes)
}

fn content(body: &str) -> Buffer {
    let (mut header, mut bytes) = (Header::default(), Buffer::default());
    header.body_size = body.len() as u64;
    frame::write_content(&mut bytes, 1, &header.encode(), body.as_bytes(), FRAME_LIMIT);
    bytes
}

/// A line for each method, with its content: `deliver 3 #2 body` is a second attempt under tag 3.
fn lines(bytes: &[u8]) -> Vec<String> {
    let mut lines = Vec::new();
    for frame in frame::each(bytes) {
        let more = match frame.kind {
            Kind::Method => {
                lines.push(line(Method::parse(frame.payload).unwrap()));
                continue;
            }
            Kind::Heartbeat => {
                lines.push("heartbeat".to_owned());
                continue;
            }
            Kind::Header => match Header::parse(frame.payload).unwrap().headers().get(ATTEMPT_HEADER) {
                Some(attempt) => format!(" #{} ", attempt.as_integer().unwrap()),
                None => " ".to_owned(),
            },
            Kind::Body => text(frame.payload).into_owned(),
        };
        lines.last_mut().unwrap().push_str(&more);
    }
    lines
}

fn line(method: Method<'_>) -> String {
    let name = |tag: &[u8]| match text(tag).rsplit_once('-') {
        Some((_, window)) => format!("window {window}"),
        None => text(tag).into_owned(),
    };
    let up_to = |multiple| if multiple { ".." } else { "" };
    match method {
        Method::Deliver { consumer: b"c", tag, .. } => format!("deliver {tag}"),
        Method::GetOk { tag, .. } => format!("get-ok {tag}"),
        Method::Ack { tag, multiple } => format!("ack {}{tag}", up_to(multiple)),
        Method::Reject { tag, requeue: true } | Method::Nack { tag, flags: flag::nack::REQUEUE } => {
            format!("requeue {tag}")
        }
        Method::Reject { tag, .. } | Method::Nack { tag, flags: 0 } => format!("reject {tag}"),
        Method::Consume { consumer, .. } => format!("consume {}", name(consumer)),
        Method::Cancel { consumer, .. } => format!("cancel {}", name(consumer)),
        Method::CancelOk { consumer } => format!("cancel-ok {}", name(consumer)),
        Method::Qos { count, global: true, .. } => format!("global qos {count}"),
        Method::Qos { count, .. } => format!("qos {count}"),
        Method::Close { code, .. } => format!("close {code}"),
        Method::ChannelClose { text: why, .. } => format!("channel.close {}", text(why)),
        Method::CloseOk => "close-ok".into(),
        Method::ChannelOpen { .. } => "channel.open".into(),
        Method::ChannelCloseOk => "channel.close-ok".into(),
        Method::ConfirmSelect { .. } => "confirm.select".into(),
        Method::Blocked { .. } => "blocked".into(),
        Method::Unblocked => "unblocked".into(),
        Method::Publish { .. } => "publish".into(),
        Method::Recover { .. } => "recover".into(),
        _ => "other".into(),
    }
}

/// What the parker answers for a queue with no arguments.
fn parked(job: &Job<DeliveryId>) -> Outcome {
    Outcome::Parked { rejects: matches!(job.task, Task::Park { requeue: false, .. }) }
}
