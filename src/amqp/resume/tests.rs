//! Recovery on a simulated clock, against a broker that grants every request unless a test has it refuse.

use std::collections::BTreeSet;

use super::*;
use crate::amqp::message::Memory;
use crate::amqp::wire::{Header, Table, TableBuf, Value, flag, frame, text};
use crate::config;
use crate::health::Health;

const NONE: Table<'_> = Table(&[]);
const DURABLE: u8 = flag::declare::DURABLE;
const NOTHING: [&str; 0] = [];
const NO_QUEUE: (u16, &str) = (404, "NOT_FOUND - no queue 'q' in vhost '/'");
const NO_EXCHANGE: (u16, &str) = (404, "NOT_FOUND - no exchange 'x' in vhost '/'");

struct Test {
    upstream: RecoveringConnection,
    shared: Arc<Shared>,
    now: Instant,
    /// The line of a request, and the broker's error.
    refusals: Vec<(&'static str, (u16, &'static str))>,
    closing: BTreeSet<u16>,
    at_broker: Vec<String>,
    at_relay: Vec<String>,
    round_trips: usize,
}

impl Test {
    fn new(handshake: Handshake) -> Self {
        let shared = Arc::new(Shared::new(&config::Amqp::default(), Health::new()));
        let mut upstream = RecoveringConnection::new(shared.clone(), Some(Duration::from_secs(60)), Rng::with_seed(1));
        upstream.set_handshake(Handshake { channel_max: 9, ..handshake });
        let (refusals, closing, at_broker, at_relay) = Default::default();
        let now = Instant::now();
        let mut test = Self { upstream, shared, now, refusals, closing, at_broker, at_relay, round_trips: 0 };
        test.send(Method::CHANNEL_OPEN);
        test
    }

    fn send(&mut self, method: Method<'_>) {
        self.upstream.send(1, method);
        self.run();
    }

    fn declare(&mut self, queue: &str, flags: u8) {
        self.send(Method::Declare { ticket: 0, queue: queue.as_bytes(), flags, arguments: NONE });
    }

    fn declare_exchange(&mut self, flags: u8) {
        self.send(Method::ExchangeDeclare { ticket: 0, exchange: b"x", kind: b"fanout", flags, arguments: NONE });
    }

    fn bind(&mut self, queue: &str) {
        let queue = queue.as_bytes();
        self.send(Method::Bind { ticket: 0, queue, exchange: b"x", routing_key: b"", no_wait: false, arguments: NONE });
    }

    /// The consumer's tag is its queue's name.
    fn consume(&mut self, queue: &str, flags: u8, arguments: Table<'_>) {
        let queue = queue.as_bytes();
        self.send(Method::Consume { ticket: 0, queue, consumer: queue, flags, arguments });
    }

    fn publish(&mut self, queue: &str, body: &[u8]) {
        let mut bytes = Buffer::default();
        Method::Publish { ticket: 0, exchange: b"", routing_key: queue.as_bytes(), flags: 0 }.write(1, &mut bytes);
        content(body, NONE, &mut bytes);
        let (mut frames, mut partial) = (frame::each(&bytes), PartialPublish::default());
        partial.begin(frames.next().unwrap());
        let extend = |frame| partial.extend(frame, &self.shared.memory, &Memory::new(MAX_UNFINISHED)).unwrap();
        self.upstream.publish(1, frames.filter_map(extend).last().unwrap());
        self.run();
    }

    fn broker(&mut self, method: Method<'_>, headers: Table<'_>) {
        let mut bytes = Buffer::default();
        method.write(1, &mut bytes);
        if let Method::Deliver { .. } = method {
            content(b"m", headers, &mut bytes);
        }
        self.receive(&bytes);
        self.run();
    }

    fn deliver(&mut self, headers: Table<'_>) {
        self.broker(
            Method::Deliver { consumer: b"q", tag: 1, redelivered: false, exchange: b"", routing_key: b"" },
            headers,
        );
    }

    fn receive(&mut self, bytes: &[u8]) {
        for frame in frame::each(bytes) {
            let passes = self.upstream.receive(frame, self.now).unwrap();
            self.read_frames();
            self.at_relay.extend(line(frame).filter(|_| passes));
        }
    }

    fn read_frames(&mut self) {
        let frames = self.upstream.take_frames().unwrap_or_default();
        self.at_relay.extend(frame::each(&frames).filter_map(line));
    }

    /// Until neither side has more to say.
    fn run(&mut self) {
        loop {
            self.upstream.advance(self.now);
            self.read_frames();
            let (requests, mut replies) = (mem::take(self.upstream.outbound().contiguous()), Buffer::default());
            if requests.is_empty() {
                return;
            }
            frame::each(&requests).for_each(|frame| self.serve(frame, &mut replies));
            self.round_trips += 1;
            self.receive(&replies);
        }
    }

    fn serve(&mut self, frame: Frame<'_>, replies: &mut Buffer) {
        let (Some(method), Some(line)) = (Method::of(frame).unwrap(), line(frame)) else { return };
        if self.closing.contains(&frame.channel) {
            return self.closing.retain(|channel| *channel != frame.channel || method != Method::ChannelCloseOk);
        }
        let reply = match (self.refusals.iter().find(|(request, _)| *request == line), method) {
            (Some(&(_, (code, why))), _) => {
                self.closing.insert(frame.channel);
                Some(Method::ChannelClose { code, text: why.as_bytes(), class: 0, id: 0 })
            }
            (_, Method::ChannelOpen { .. }) => Some(Method::ChannelOpenOk { reserved: b"" }),
            (_, Method::Declare { queue, .. }) => Some(Method::DeclareOk { queue, messages: 0, consumers: 0 }),
            (_, Method::Consume { consumer, .. }) => Some(Method::ConsumeOk { consumer }),
            (_, Method::ConfirmSelect { no_wait: true }) => None,
            _ => method.is_request().then(|| method.bare_reply()),
        };
        reply.inspect(|reply| reply.write(frame.channel, replies));
        self.at_broker.push(line);
    }

    fn pass(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        while let Some(deadline) = self.upstream.deadline().filter(|&deadline| deadline <= end) {
            self.now = self.now.max(deadline);
            self.run();
        }
        self.now = end;
    }

    fn lose(&mut self) {
        self.clear();
        self.upstream.lose("it hung up", self.now);
        self.pass(1);
    }

    fn cut(&mut self) {
        self.lose();
        self.upstream.connected(self.now);
        self.run();
    }

    fn clear(&mut self) {
        (self.at_broker, self.at_relay, self.round_trips) = Default::default();
    }

    /// Without the opening and closing of channels.
    fn broker_gets(&mut self) -> Vec<String> {
        self.at_broker.drain(..).filter(|line| !line.starts_with("channel.")).collect()
    }

    fn relay_gets(&mut self) -> Vec<String> {
        mem::take(&mut self.at_relay)
    }

    #[track_caller]
    fn assert_closed(&mut self, words: &str) {
        let lines = self.relay_gets();
        assert!(matches!(&lines[..], [line] if line.starts_with("close 320") && line.contains(words)), "{lines:?}");
    }
}

fn content(body: &[u8], headers: Table<'_>, out: &mut Buffer) {
    let mut header = Header::default();
    header.body_size = body.len() as u64;
    frame::write_content(out, 1, &header.encode_with(headers), body, frame::DEFAULT_MAX);
}

fn line(frame: Frame<'_>) -> Option<String> {
    let line = match Method::of(frame).unwrap()? {
        Method::Declare { queue: name, flags, .. } | Method::ExchangeDeclare { exchange: name, flags, .. } => {
            format!("{} {}", if flags & 1 == 1 { "check" } else { "declare" }, text(name))
        }
        Method::Bind { queue, .. } => format!("bind {}", text(queue)),
        Method::Consume { queue, consumer: b"riprap.probe", .. } => format!("probe {}", text(queue)),
        Method::Consume { queue, arguments, .. } => match arguments.get("x-stream-offset") {
            None => format!("consume {}", text(queue)),
            Some(at) => format!("consume from {}", at.as_integer().map_or(text(at.bytes).into(), |it| it.to_string())),
        },
        Method::Cancel { consumer, .. } => format!("cancel {}", text(consumer)),
        Method::Publish { routing_key, .. } => format!("publish {}", text(routing_key)),
        Method::Ack { tag, .. } => format!("ack {tag}"),
        Method::Close { code, text: why, .. } => format!("close {code} {}", text(why)),
        Method::ChannelClose { code, .. } => format!("channel.close {code}"),
        Method::ChannelOpen { .. } => "channel.open".into(),
        Method::ChannelCloseOk => "channel.close-ok".into(),
        Method::ConfirmSelect { .. } => "confirm.select".into(),
        Method::Qos { .. } => "qos".into(),
        Method::TxSelect => "tx.select".into(),
        Method::TxCommit => "tx.commit".into(),
        _ => "ok".into(),
    };
    Some(if frame.channel > 1 { format!("{line} on {}", frame.channel) } else { line })
}

fn test() -> Test {
    Test::new(Handshake::default())
}

#[test]
fn only_temporary_objects_and_their_bindings_are_declared_again() {
    let mut test = test();
    test.declare_exchange(flag::exchange::DURABLE);
    for (queue, flags) in [("durable", DURABLE), ("exclusive", DURABLE | flag::declare::EXCLUSIVE), ("transient", 0)] {
        test.declare(queue, flags);
        test.bind(queue);
    }
    test.cut();
    let restored = ["declare exclusive", "declare transient", "bind exclusive", "bind transient"];
    assert_eq!(test.broker_gets(), [&["check x", "check durable"][..], &restored].concat());
}

#[test]
fn a_binding_is_restored_if_another_client_declared_its_exchange_as_temporary() {
    for (flags, vhost, is_restored) in [(0, b"a", true), (0, b"b", false), (flag::exchange::DURABLE, b"a", false)] {
        let all = Temporaries::default();
        Test::new(Handshake { temporaries: all.in_vhost(vhost), ..Default::default() }).declare_exchange(flags);
        let mut test = Test::new(Handshake { temporaries: all.in_vhost(b"a"), ..Default::default() });
        test.bind("q");
        test.cut();
        assert_eq!(test.broker_gets().contains(&"bind q".into()), is_restored);
    }
}

#[test]
fn an_exchange_that_is_auto_deleted_while_it_is_restored_is_declared_once_more() {
    let mut test = test();
    test.declare_exchange(flag::exchange::AUTO_DELETE);
    test.declare("q", flag::declare::EXCLUSIVE);
    test.bind("q");
    test.refusals = vec![("bind q", NO_EXCHANGE)];
    test.cut();
    test.refusals.clear();
    test.pass(1);
    assert_eq!(test.broker_gets(), ["declare x", "declare q", "bind q", "declare x", "bind q"]);
}

#[test]
fn a_deleted_queue_costs_only_its_own_consumer_and_no_other_starts_twice() {
    for queues in [["q", "a", "b"], ["a", "q", "b"], ["a", "b", "q"]] {
        let mut test = test();
        queues.into_iter().for_each(|queue| test.consume(queue, 0, NONE));
        test.refusals = vec![("check q", NO_QUEUE), ("consume q", NO_QUEUE)];
        test.cut();
        assert_eq!(test.relay_gets(), ["cancel q"]);
        let started = test.broker_gets().into_iter().filter(|line| line.starts_with("consume") && line != "consume q");
        assert_eq!(Vec::from_iter(started), ["consume a", "consume b"]);
        assert_eq!(test.shared.monitor.resuming(), 0);
    }
}

#[test]
fn a_client_that_cannot_be_sent_a_cancel_loses_the_channel() {
    let mut test = Test::new(Handshake { lacks_cancel_notify: true, ..Default::default() });
    test.consume("q", 0, NONE);
    test.refusals = vec![("consume q", NO_QUEUE)];
    test.cut();
    assert_eq!(test.relay_gets().last().unwrap(), "channel.close 404");
}

#[test]
fn no_consumer_of_a_channel_starts_while_the_node_of_one_queue_is_down() {
    let mut test = test();
    ["a", "q"].into_iter().for_each(|queue| test.consume(queue, 0, NONE));
    test.refusals = vec![("check q", (404, "NOT_FOUND - home node 'n' of durable queue 'q' is down"))];
    test.cut();
    test.pass(10);
    assert!(test.broker_gets().iter().all(|line| line == "check q"));
    test.refusals.clear();
    test.pass(1);
    assert_eq!(test.broker_gets(), ["check q", "consume a", "consume q"]);
}

#[test]
fn a_binding_waits_for_its_exchange_until_outage_timeout_and_holds_nothing_up() {
    for (seconds, is_bound) in [(30, true), (70, false)] {
        let mut test = test();
        test.declare("q", 0);
        test.bind("q");
        test.consume("q", 0, NONE);
        test.refusals = ["check x", "bind q", "bind q on 9"].map(|request| (request, NO_EXCHANGE)).into();
        test.cut();
        assert_eq!(test.broker_gets().last().unwrap(), "consume q");
        test.pass(seconds);
        assert_eq!(test.relay_gets(), NOTHING);
        test.refusals.clear();
        test.clear();
        test.pass(60);
        assert_eq!(test.broker_gets(), Vec::from_iter(is_bound.then_some("bind q on 9")));
    }
}

#[test]
fn a_publisher_is_closed_before_it_sends_to_a_broker_that_came_back_empty() {
    for has_survivor in [false, true] {
        let mut test = test();
        ["other", "q"].into_iter().for_each(|queue| test.declare(queue, DURABLE));
        test.refusals = vec![("check q", NO_QUEUE)];
        test.refusals.extend((!has_survivor).then_some(("check other", NO_QUEUE)));
        test.cut();
        test.clear();
        test.publish("q", b"m");
        assert_eq!(test.broker_gets().contains(&"publish q".into()), has_survivor);
        if !has_survivor {
            test.assert_closed("1 published messages may be lost");
        }
    }
}

#[test]
fn a_subscriber_is_closed_if_a_broker_that_came_back_empty_never_gets_its_exchange() {
    let mut test = test();
    test.declare_exchange(flag::exchange::DURABLE);
    test.declare("q", 0);
    test.bind("q");
    test.refusals = ["check x", "bind q", "bind q on 9"].map(|request| (request, NO_EXCHANGE)).into();
    test.cut();
    test.pass(60);
    test.assert_closed("came back without exchange");
}

#[test]
fn the_owner_of_an_exclusive_queue_or_consumer_is_told_after_three_heartbeats() {
    for (is_queue, reconnects) in [(true, true), (true, false), (false, true), (false, false)] {
        let mut test = Test::new(Handshake { heartbeat: 2, ..Default::default() });
        if is_queue {
            test.declare("q", flag::declare::EXCLUSIVE)
        } else {
            test.consume("q", flag::consume::EXCLUSIVE, NONE)
        }
        test.refusals = vec![("declare q", (405, "RESOURCE_LOCKED")), ("consume q", (403, "in exclusive use"))];
        if reconnects {
            test.cut()
        } else {
            test.lose()
        }
        test.pass(5);
        assert_eq!(test.relay_gets(), NOTHING);
        test.pass(1);
        test.assert_closed("three heartbeats");
    }
}

#[test]
fn a_server_named_queue_or_an_announced_restart_gets_all_of_outage_timeout() {
    for (queue, why) in [("", "crash"), ("q", "shutdown")] {
        let mut test = Test::new(Handshake { heartbeat: 2, ..Default::default() });
        test.declare(queue, flag::declare::EXCLUSIVE);
        test.clear();
        test.upstream.refused(if queue.is_empty() { 541 } else { 320 }, why.as_bytes(), (0, 0), test.now);
        test.pass(60);
        test.assert_closed("outage_timeout");
    }
}

#[test]
fn an_unread_stream_goes_on_from_where_it_began_or_is_cancelled() {
    for (offset, idle, expected) in [
        (Some("first"), 0, Some("consume from first")),
        (Some("1m"), 0, Some("consume from 63s")),
        (Some("next"), 10, Some("consume from 12s")),
        (Some("last"), 10, Some("consume from 12s")),
        (None, 10, Some("consume from 12s")),
        (Some("next"), 0, None),
        (Some("last"), 0, None),
        (None, 0, None),
    ] {
        let mut test = test();
        test.send(Method::Qos { size: 0, count: 1, global: false });
        let arguments = TableBuf::from_iter(offset.map(|it| ("x-stream-offset", Value::string(it.as_bytes()))));
        test.consume("q", 0, arguments.as_table());
        test.pass(idle);
        test.receive(&[8, 0, 0, 0, 0, 0, 0, 0xCE]);
        test.refusals = vec![("probe q", (406, "consumer prefetch count is not set for stream"))];
        test.cut();
        assert_eq!(test.broker_gets().iter().find(|line| line.starts_with("consume")).map(|it| &**it), expected);
        assert_eq!(test.relay_gets(), Vec::from_iter(expected.is_none().then_some("cancel q")));
    }
}

#[test]
fn a_queue_is_probed_only_once_and_only_if_it_may_be_a_stream() {
    let offset = TableBuf::from_iter([("x-stream-offset", Value { kind: b'l', bytes: &7_i64.to_be_bytes() })]);
    let (stream, classic) = ((406, "consumer prefetch count is not set"), (406, "invalid arg 'x-stream-offset'"));
    for (headers, refusal, expected) in [
        (None, classic, &["probe q", "qos", "consume q"][..]),
        (Some(NONE), classic, &["qos", "consume q"]),
        (Some(offset.as_table()), classic, &["probe q", "qos", "consume q"]),
        (Some(offset.as_table()), stream, &["probe q", "qos", "consume from 8"]),
    ] {
        let mut test = test();
        test.send(Method::Qos { size: 0, count: 1, global: false });
        test.consume("q", 0, NONE);
        headers.inspect(|headers| test.deliver(*headers));
        test.refusals = vec![("probe q", refusal)];
        test.cut();
        assert_eq!(test.broker_gets(), expected);
        test.cut();
        assert_eq!(test.broker_gets(), expected[expected.len() - 2..]);
    }
}

#[test]
fn queues_are_checked_in_few_round_trips_and_nothing_is_sent_behind_a_consume() {
    let mut test = test();
    (0..4000).for_each(|number| test.consume(&format!("q{number}"), 0, NONE));
    test.cut();
    assert_eq!(test.broker_gets().iter().filter(|line| line.starts_with("consume")).count(), 4000);
    assert!((4000..4200).contains(&test.round_trips), "{}", test.round_trips);
}

/// It holds delivery 1, and has selected transactions after a plain publish.
fn late_transaction() -> Test {
    let mut test = test();
    test.consume("q", 0, NONE);
    test.deliver(NONE);
    test.publish("plain", b"m");
    test.broker(Method::Ack { tag: 1, multiple: false }, NONE);
    test.clear();
    test.send(Method::TxSelect);
    assert_eq!((mem::take(&mut test.at_broker).len(), test.relay_gets()), (0, vec!["ok".to_owned()]));
    test.publish("a", b"m");
    test.send(Method::Ack { tag: 1, multiple: false });
    test
}

#[test]
fn a_held_transaction_settles_only_after_its_publishes_have_committed() {
    let mut test = late_transaction();
    test.send(Method::TxCommit);
    assert_eq!(test.broker_gets(), ["tx.select on 9", "publish a on 9", "tx.commit on 9", "ack 1", "confirm.select"]);
    assert_eq!(test.relay_gets(), ["ok"]);
    assert!(test.upstream.is_idle() && !test.upstream.is_in_transaction());

    let mut test = late_transaction();
    test.refusals = vec![("publish a on 9", NO_EXCHANGE)];
    test.send(Method::TxCommit);
    assert_eq!(test.broker_gets(), ["tx.select on 9", "publish a on 9"]);
    assert_eq!(test.relay_gets(), ["channel.close 404"]);
}

#[test]
fn a_commit_that_follows_an_unknown_tag_goes_to_the_channel_that_the_broker_is_closing() {
    let mut test = late_transaction();
    test.send(Method::Ack { tag: 7, multiple: false });
    test.send(Method::TxCommit);
    assert_eq!(test.broker_gets(), ["ack 7", "tx.commit"]);
}

#[test]
fn a_client_that_opens_a_borrowed_number_waits_for_it() {
    let mut test = late_transaction();
    test.upstream.send(1, Method::TxCommit);
    test.upstream.send(9, Method::CHANNEL_OPEN);
    test.run();
    test.at_broker.retain(|line| line.starts_with("channel."));
    assert_eq!(test.at_broker, ["channel.open on 9", "channel.close 200 on 9", "channel.open on 9"]);
    assert_eq!(test.relay_gets(), ["ok", "ok on 9"]);
}

#[test]
fn with_no_channel_to_borrow_only_a_single_publish_is_committed() {
    let crowded = || {
        let mut test = late_transaction();
        (2..=9).for_each(|number| test.upstream.send(number, Method::CHANNEL_OPEN));
        test.run();
        test.clear();
        test
    };
    for (confirm, answer) in
        [(Method::Ack { tag: 2, multiple: false }, "ok"), (Method::Nack { tag: 2, flags: 0 }, "channel.close 406")]
    {
        let mut test = crowded();
        test.send(Method::TxCommit);
        assert_eq!((test.broker_gets(), test.relay_gets().len()), (vec!["publish a".to_owned()], 0));
        test.broker(confirm, NONE);
        assert_eq!(test.relay_gets(), [answer]);
        assert_eq!(test.broker_gets().contains(&"ack 1".into()), answer == "ok");
    }
    let mut test = crowded();
    test.publish("b", b"m");
    test.send(Method::TxCommit);
    assert_eq!((test.broker_gets().len(), test.relay_gets()), (0, vec!["channel.close 406".to_owned()]));
}

#[test]
fn a_held_transaction_ends_with_its_channel_at_a_cut_or_past_max_memory() {
    let mut test = late_transaction();
    test.cut();
    assert_eq!((test.broker_gets().len(), test.relay_gets()), (0, vec!["channel.close 406".to_owned()]));

    let mut test = late_transaction();
    test.shared.memory.set_limit(1 << 20);
    test.publish("b", &vec![0; 2 << 20]);
    assert_eq!((test.shared.memory.used(), test.relay_gets()), (0, vec!["channel.close 406".to_owned()]));
}
