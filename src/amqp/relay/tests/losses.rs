//! Losing the broker after every frame of representative exchanges. The [`model`] checks each frame on both sides.

use std::collections::BTreeSet;

use super::model::Step::{AwaitConfirms, Call, Publish, Work};
use super::model::{Broker, Client, History, Step};
use super::*;
use crate::amqp::wire::Frame;

const OPEN: Step = Call(Method::ChannelOpen { reserved: b"" });
const CONFIRM: Step = Call(Method::ConfirmSelect { no_wait: false });
const CLOSE_CHANNEL: Step = Call(Method::ChannelClose { code: 200, text: b"", class: 0, id: 0 });
const PREFETCH: Step = Call(Method::Qos { size: 0, count: 2, global: false });
const NONE: Table<'_> = Table(&[]);

struct Scenario {
    relay: Relay,
    shared: Arc<Shared>,
    broker: Broker,
    client: Client,
    history: History,
    now: Instant,
    /// How many frames have crossed between the relay and the broker, either way.
    crossed: usize,
    cuts_made: usize,
    rng: Rng,
}

impl Scenario {
    /// Runs `script` and a close, with the broker connection cut after each of these numbers of frames.
    fn run(settings: &config::Amqp, script: &[Step], cuts: &[usize], seed: u64) -> Self {
        let now = Instant::now();
        let (relay, shared) = relay(settings, 0, now);
        let (mut broker, mut client) = (Broker::default(), Client::default());
        broker.queues.entry(b"q".into()).or_default();
        client.script = script.iter().cloned().chain([Call(Method::close(200, ""))]).collect();
        let (history, rng) = (History::default(), Rng::with_seed(seed));
        let mut scenario = Self { relay, shared, broker, client, history, now, crossed: 0, cuts_made: 0, rng };
        let mut cuts = BTreeSet::from_iter(cuts);
        while !scenario.client.is_done() {
            if scenario.relay.has_socket() && cuts.remove(&scenario.crossed) {
                scenario.cut();
            } else {
                scenario.step();
            }
        }
        assert!(scenario.relay.is_over());
        assert_eq!(scenario.shared.memory.used(), 0);
        scenario
    }

    fn cut(&mut self) {
        self.cuts_made += 1;
        self.broker.restart();
        self.broker.refusals = self.rng.u32(..4) / 2 * self.rng.u32(..3);
        self.relay.broker_left("it hung up", self.now);
        self.read_output();
        assert!(self.client.is_complete(), "the client was left with half a message");
    }

    /// Lets one party move, or time pass if none can.
    fn step(&mut self) {
        let mut moves = [Self::client_moves, Self::broker_reads, Self::broker_writes];
        self.rng.shuffle(&mut moves);
        if !moves.iter().any(|act| act(self)) {
            if self.relay.is_dialling() {
                let outcome = if self.rng.bool() { Ok(()) } else { Err(crate::amqp::broker::Error::Timeout) };
                self.relay.dialled(outcome, self.now);
            } else {
                self.now = self.now.max(self.relay.deadline().expect("everyone waits for ever"));
                self.relay.tick(self.now);
            }
        }
        self.read_output();
    }

    fn read_output(&mut self) {
        let sent = std::mem::take(self.relay.to_client().contiguous());
        frame::each(&sent).for_each(|frame| self.client.receive(frame, &mut self.history));
        self.relay.client_read(self.now);
    }

    fn client_moves(&mut self) -> bool {
        let has_acted = self.client.act(&mut self.history);
        self.relay.client_sent(&std::mem::take(&mut self.client.out), self.now);
        has_acted
    }

    fn broker_reads(&mut self) -> bool {
        let Some(bytes) = self.relay.has_socket().then(|| first_frame(self.relay.to_broker().contiguous())).flatten()
        else {
            return false;
        };
        self.broker.receive(Frame::parse(&bytes, FRAME_LIMIT).unwrap().unwrap(), &mut self.history);
        self.relay.broker_read(self.now);
        self.crossed += 1;
        true
    }

    fn broker_writes(&mut self) -> bool {
        let has_pushed = self.broker.push();
        let Some(bytes) = first_frame(&mut self.broker.out) else {
            return has_pushed;
        };
        self.relay.broker_sent(&bytes, self.now);
        self.crossed += 1;
        true
    }
}

/// Cuts once after each frame, and then three times at random, so that restoring is itself cut short.
fn after_every_frame(script: &[Step], mut check: impl FnMut(&Scenario)) {
    let settings = settings("");
    let frames = Scenario::run(&settings, script, &[], 0).crossed;
    assert!(frames > 0);
    for (cut, seed) in (0..frames).flat_map(|cut| (0..6).map(move |seed| (cut, seed))) {
        let rng = &mut Rng::with_seed(cut as u64 * 6 + seed);
        let more = [cut + rng.usize(1..8), cut + rng.usize(8..30)];
        let cuts = if seed < 2 { vec![cut] } else { vec![cut, more[0], more[1]] };
        println!("cuts {cuts:?}, seed {seed}");
        let scenario = Scenario::run(&settings, script, &cuts, seed);
        // Another seed may end the exchange in fewer frames than were counted.
        assert!(seed != 0 || scenario.cuts_made == 1, "the connection was never cut");
        check(&scenario);
    }
}

/// The second takes three body frames.
fn publishes(exchange: &'static str, prefix: &str) -> Vec<Step> {
    let bodies = [format!("{prefix}1"), format!("{prefix}2").repeat(FRAME_LIMIT), format!("{prefix}3")];
    bodies.map(|body| Publish(exchange, body)).into()
}

fn believes_safe(count: usize) -> impl Fn(&Scenario) {
    move |scenario| assert_eq!((scenario.client.believed_safe.len(), &scenario.client.channel_error), (count, &None))
}

#[test]
fn each_publish_is_confirmed_once_under_its_own_number_and_only_when_stored() {
    let script = [vec![OPEN, CONFIRM], publishes("", "a"), publishes("", "b"), vec![AwaitConfirms, CLOSE_CHANNEL]];
    after_every_frame(&script.concat(), believes_safe(6));
}

#[test]
fn a_clean_close_means_that_plain_publishes_were_stored() {
    after_every_frame(&[vec![OPEN], publishes("", "a")].concat(), believes_safe(3));
}

#[test]
fn a_late_confirm_select_numbers_from_one() {
    let script = [vec![OPEN], publishes("", "a"), vec![CONFIRM], publishes("", "b"), vec![AwaitConfirms]];
    after_every_frame(&script.concat(), believes_safe(6));
}

#[test]
fn a_transaction_is_committed_whole_or_its_channel_is_closed_with_the_true_outcome() {
    let (select, commit) = (Call(Method::TxSelect), Call(Method::TxCommit));
    let script = [vec![OPEN], publishes("", "a"), vec![select], publishes("", "b"), vec![commit]];
    let mut outcomes = BTreeSet::new();
    after_every_frame(&script.concat(), |scenario| {
        let stored = scenario.history.stored.len();
        let outcome = match scenario.client.channel_error.as_deref() {
            None => ("committed", stored == 6),
            Some(why) if why.contains("rolled back") => ("rolled back", stored == 3),
            Some(why) => ("unknown", why.contains("may or may not") && [3, 6].contains(&stored)),
        };
        outcomes.insert(outcome);
    });
    assert_eq!(outcomes, [("committed", true), ("rolled back", true), ("unknown", true)].into());
}

#[test]
fn tags_go_on_and_no_stale_ack_settles_a_new_delivery() {
    let consume = Call(Method::Consume { ticket: 0, queue: b"q", consumer: b"c", flags: 0, arguments: NONE });
    let flaky = Publish("", "flaky".into());
    let script = [vec![OPEN, PREFETCH, consume, flaky], publishes("", "a"), publishes("", "b"), vec![Work(7)]];
    after_every_frame(&script.concat(), believes_safe(7));
}

#[test]
fn a_get_is_answered_once() {
    let get = Call(Method::Get { ticket: 0, queue: b"q", no_ack: false });
    let script = [vec![OPEN, CONFIRM], publishes("", "a"), vec![AwaitConfirms, get.clone(), Work(1), get.clone(), get]];
    after_every_frame(&script.concat(), believes_safe(3));
}

#[test]
fn a_server_named_queue_comes_back_with_its_exchange_binding_and_consumer() {
    let (ticket, arguments) = (0, NONE);
    let setup = vec![
        OPEN,
        Call(Method::ExchangeDeclare { ticket, exchange: b"x", kind: b"fanout", flags: 0, arguments }),
        Call(Method::Declare { ticket, queue: b"", flags: flag::declare::EXCLUSIVE, arguments }),
        Call(Method::Bind { ticket, queue: b"", exchange: b"x", routing_key: b"", no_wait: false, arguments }),
        PREFETCH,
        Call(Method::Consume { ticket, queue: b"", consumer: b"c", flags: 0, arguments }),
    ];
    after_every_frame(&[setup, publishes("x", "a")].concat(), believes_safe(3));
}
