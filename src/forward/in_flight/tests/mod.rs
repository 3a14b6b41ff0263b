mod simulation;

use std::iter;

use super::streak::PARK_EVERY;
use super::*;
use crate::amqp::Origin;
use crate::amqp::broker::QueueType;
use crate::amqp::parking::format;
use crate::amqp::retry::{QueueKind, Rules};
use crate::amqp::wire::{Header, Property};
use crate::config;

const MAX_HOLD: Duration = Duration::from_secs(20 * 60);
/// How many refusals in a row pause a forward.
const STREAK: usize = 5;
const SECOND: Duration = Duration::from_secs(1);
const PARKED: Outcome = Outcome::Parked { rejects: false };
const NOTHING: [&str; 0] = [];

fn in_flight(settings: &config::Amqp, queue: QueueInfo, concurrency: usize, seed: u64) -> InFlight {
    let policy = Rules::new(settings).policy(b"q", QueueKind::default()).unwrap();
    let mut in_flight = InFlight::new(String::new(), Arc::new(policy), concurrency, Rng::with_seed(seed));
    in_flight.connected(queue, Instant::now());
    in_flight
}

fn queue(kind: QueueType) -> QueueInfo {
    QueueInfo { kind: Some(kind), ..QueueInfo::default() }
}

fn message(header: &[u8], body: &[u8]) -> Message {
    let mut message = Message::new(Origin { exchange: b"", routing_key: b"q" }, header, body.len() as u64, None);
    message.extend(body);
    message
}

fn failed(cause: Cause) -> PostOutcome {
    PostOutcome::Failed(Failure { cause, is_invalid: false, retry_after: None, symptom: None })
}

fn invalid() -> PostOutcome {
    PostOutcome::Failed(Failure { cause: Cause::Rejected, is_invalid: true, retry_after: None, symptom: None })
}

/// Messages are numbered from 1, and so are their tags.
struct Test {
    in_flight: InFlight,
    conditions: Conditions,
    tag: u64,
}

impl Test {
    fn new(queue: QueueInfo, concurrency: usize) -> Self {
        let mut in_flight = in_flight(&config::Amqp::default(), queue, concurrency, 0);
        in_flight.next_id = 1;
        let conditions = Conditions { is_paused: false, consumer: None, now: Instant::now() };
        Self { in_flight, conditions, tag: 0 }
    }

    /// Message 1 is being posted, and 2 waits behind it.
    fn posting(kind: QueueType) -> Self {
        let mut test = Self::new(queue(kind), 8);
        test.deliver(2, Some(0));
        assert_eq!(test.actions(), ["post 1"]);
        test
    }

    fn deliver(&mut self, count: usize, key: Option<u8>) {
        (0..count).for_each(|_| self.receive(message(&Header::default().encode(), b""), key));
    }

    fn deliver_copy(&mut self, id: u64) {
        self.receive(copy_headers::for_return(&message(&Header::default().encode(), b""), Some(id)), Some(0));
    }

    fn receive(&mut self, message: Message, key: Option<u8>) {
        self.tag += 1;
        self.in_flight.delivered(self.tag, message, key.map(|key| [key].into()), self.conditions.now);
    }

    fn actions(&mut self) -> Vec<String> {
        let line = |action| match action {
            Action::Post { id, .. } => format!("post {id}"),
            Action::Park { id, .. } => format!("park {id}"),
            Action::Copy { id, .. } => format!("copy {id}"),
            Action::Settle(tag, settlement) => format!("{settlement:?} {tag}").to_lowercase(),
        };
        iter::from_fn(|| self.in_flight.next_action(self.conditions)).map(line).collect()
    }

    fn after(&mut self, time: Duration) -> Vec<String> {
        self.conditions.now += time;
        self.actions()
    }

    fn answer(&mut self, id: u64, outcome: PostOutcome) -> Vec<String> {
        self.in_flight.posted(id, outcome, self.conditions.now);
        self.actions()
    }

    fn report(&mut self, id: u64, outcome: Outcome) -> Vec<String> {
        self.in_flight.parking_reported(id, outcome, self.conditions.now);
        self.actions()
    }

    fn copied(&mut self, id: u64, is_confirmed: bool) -> Vec<String> {
        self.in_flight.copy_reported(id, is_confirmed, self.conditions.now);
        self.actions()
    }

    fn is_closed(&self) -> bool {
        self.in_flight.is_closed(self.conditions.now)
    }

    /// Waits for the next post, and gives its message and the wait.
    fn trial(&mut self) -> (u64, Duration) {
        let start = self.conditions.now;
        loop {
            self.conditions.now = self.in_flight.deadline(self.conditions.now).unwrap();
            if let [action] = &self.actions()[..] {
                return (action.strip_prefix("post ").unwrap().parse().unwrap(), self.conditions.now - start);
            }
        }
    }

    /// The endpoint has refused the first messages of `count`, one at a time.
    fn failing(count: usize) -> Self {
        let mut test = Self::new(queue(QueueType::Classic), 1);
        test.deliver(count, None);
        assert_eq!(test.actions(), ["post 1"]);
        for id in 1..STREAK as u64 {
            assert_eq!(test.answer(id, failed(Cause::Rejected)), [format!("park {id}"), format!("post {}", id + 1)]);
            test.report(id, PARKED);
        }
        assert_eq!(test.answer(STREAK as u64, failed(Cause::Rejected)), NOTHING);
        test
    }
}

#[test]
fn a_failure_past_max_hold_is_parked_before_a_classic_queue_gets_the_rest_back() {
    let mut test = Test::posting(QueueType::Classic);
    test.conditions.now += MAX_HOLD;
    assert_eq!(test.answer(1, failed(Cause::Patient)), ["park 1"]);
    assert!(!test.is_closed() && test.in_flight.is_closed(test.conditions.now + PARKING_GRACE));
    assert_eq!(test.report(1, PARKED), ["ack 1"]);
    assert!(test.is_closed());
}

#[test]
fn a_failure_past_max_hold_is_not_parked_if_a_breaker_or_a_probe_shows_an_outage() {
    for is_paused in [false, true] {
        let mut test = Test::posting(QueueType::Classic);
        (test.conditions.now, test.conditions.is_paused) = (test.conditions.now + MAX_HOLD, is_paused);
        let mut actions = test.answer(1, failed(Cause::Patient));
        if !is_paused {
            assert_eq!(actions, ["park 1"]);
            actions = test.report(1, Outcome::DependencyDown);
        }
        assert!(actions.is_empty() && test.is_closed());
    }
}

#[test]
fn a_copied_message_keeps_its_turn_across_a_reconnect_and_its_copy_is_not_posted() {
    let mut test = Test::posting(QueueType::Quorum);
    test.conditions.is_paused = true;
    test.answer(1, PostOutcome::DependencyDown);
    assert_eq!(test.after(MAX_HOLD), ["copy 1"]);
    assert_eq!(test.copied(1, true), ["ack 1", "copy 2"]);
    assert_eq!(test.copied(2, true), ["ack 2"]);

    test.in_flight.connected(queue(QueueType::Quorum), test.conditions.now);
    test.conditions.is_paused = false;
    test.deliver(1, Some(0));
    assert_eq!(test.actions(), ["post 1"]);
    assert_eq!(test.answer(1, PostOutcome::Done), ["post 2"]);
    (1..=2).for_each(|id| test.deliver_copy(id));
    assert_eq!(test.actions(), ["ack 4"]);
    assert_eq!(test.answer(2, PostOutcome::Done), ["ack 5", "post 3"]);
}

#[test]
fn a_message_that_cannot_be_copied_stays_unacked() {
    let mut test = Test::posting(QueueType::Quorum);
    assert_eq!(test.after(MAX_HOLD), ["copy 2"]);
    assert_eq!(test.copied(2, false), NOTHING);
    assert_eq!(test.after(COPY_RETRY), ["copy 2"]);
    assert!(test.in_flight.is_open());
}

#[test]
fn a_consumer_timeout_shortens_the_hold() {
    let mut test = Test::new(QueueInfo { consumer_timeout: Some(3 * SECOND), ..QueueInfo::default() }, 1);
    test.deliver(2, None);
    assert_eq!([test.after(SECOND), test.after(SECOND)], [["post 1"], ["copy 2"]]);
}

#[test]
fn a_close_waits_for_posts_and_begins_only_those_that_a_copy_would_put_out_of_order() {
    for (kind, expected) in [(QueueType::Classic, &["ack 1"][..]), (QueueType::Quorum, &["ack 1", "post 2"])] {
        let mut test = Test::posting(kind);
        test.deliver(1, Some(0));
        test.deliver(1, None);
        test.in_flight.close(test.conditions.now + SECOND);
        assert!(test.actions().is_empty() && !test.is_closed());
        assert_eq!(test.answer(1, PostOutcome::Done), expected);
        if kind == QueueType::Quorum {
            test.conditions.now += SECOND;
            assert_eq!(test.answer(2, PostOutcome::Done), ["ack 2"]);
        }
        assert!(test.is_closed());
    }
}

#[test]
fn retry_after_is_honoured_up_to_the_longest_pause() {
    for (asked, waited) in [(30, 30), (u64::MAX, 60)] {
        let mut test = Test::posting(QueueType::Classic);
        let retry_after = Some(Duration::from_secs(asked));
        test.answer(
            1,
            PostOutcome::Failed(Failure { cause: Cause::Patient, is_invalid: false, retry_after, symptom: None }),
        );
        assert_eq!(test.trial(), (1, Duration::from_secs(waited)));
    }
}

#[test]
fn a_waiting_message_goes_back_to_expire_at_the_lower_of_its_own_and_its_queues_ttl() {
    for (own, of_queue) in [("500", None), ("500", Some(MAX_HOLD)), ("9000", Some(SECOND / 2)), ("0", None)] {
        let mut test = Test::new(QueueInfo { message_ttl: of_queue, ..QueueInfo::default() }, 1);
        let mut header = Header::default();
        header.replace(Property::Expiration, Some(own.as_bytes()));
        test.receive(message(&header.encode(), b""), Some(0));
        assert_eq!(test.actions(), ["post 1"]);
        assert_eq!(test.after(SECOND / 2), NOTHING, "a running post is not interrupted");
        test.deliver(1, Some(0));
        assert_eq!(test.answer(1, failed(Cause::Quick)), ["requeue 1", "post 2"]);
    }
}

#[test]
fn an_endpoint_that_fails_everything_gets_trials_at_the_patient_pace_until_one_succeeds() {
    let mut test = Test::failing(20);
    for (expected, seconds) in (12..=20).rev().zip([1, 2, 4, 8, 16, 32, 60, 60, 60]) {
        let (id, waited) = test.trial();
        assert_eq!(id, expected);
        assert!((0.8..=1.2).contains(&(waited.as_secs_f64() / f64::from(seconds))), "{waited:?}");
        assert_eq!(test.answer(id, failed(Cause::Rejected)), NOTHING);
    }
    assert_eq!(test.trial().0, 11);
    assert_eq!(test.answer(11, PostOutcome::Done), ["ack 11", "post 5"]);
    // Those that fail again, now that the endpoint works, are at fault themselves.
    for id in (5..=10).chain(12..20) {
        let is_bad = !(6..=10).contains(&id);
        let actions = test.answer(id, if is_bad { failed(Cause::Rejected) } else { PostOutcome::Done });
        assert_eq!((actions.len(), actions[0] == format!("park {id}")), (2, is_bad));
    }
}

#[test]
fn transient_failures_of_every_message_park_only_a_few() {
    let mut test = Test::new(queue(QueueType::Quorum), 30);
    test.deliver(30, None);
    let (mut parked, mut actions) = (0, test.actions());
    while !test.in_flight.is_failing() {
        for action in mem::take(&mut actions) {
            match action.split_once(' ').unwrap() {
                ("post", id) => actions.extend(test.answer(id.parse().unwrap(), failed(Cause::Patient))),
                _ => parked += 1,
            }
        }
        actions.extend(test.after(SECOND));
    }
    assert_eq!(parked + actions.iter().filter(|action| action.starts_with("park")).count(), 9);
}

#[test]
fn bad_messages_cannot_block_a_queue_for_ever() {
    let mut test = Test::failing(STREAK);
    let start = test.conditions.now;
    while (test.trial(), test.answer(STREAK as u64, failed(Cause::Rejected))).1.is_empty() {}
    assert!((PARK_EVERY..PARK_EVERY + 72 * SECOND).contains(&(test.conditions.now - start)));
}

#[test]
fn invalid_messages_and_failures_among_successes_make_no_streak() {
    for outcomes in [[invalid(), invalid()], [failed(Cause::Rejected), PostOutcome::Done]] {
        let mut test = Test::new(queue(QueueType::Classic), 1);
        test.deliver(21, None);
        test.actions();
        for (id, outcome) in (1..=20).zip(outcomes.iter().cycle()) {
            assert_eq!(test.answer(id, outcome.clone()).len(), 2);
        }
    }
}

#[test]
fn replayed_messages_that_fail_again_are_parked_and_pause_nothing() {
    let mut test = Test::new(queue(QueueType::Classic), 1);
    let header = format::replayed(&message(&Header::default().encode(), b""), b"q").unwrap();
    for id in 1..=2 * STREAK as u64 {
        test.receive(message(&header, b""), Some(0));
        assert_eq!(test.actions(), [format!("post {id}")]);
        test.in_flight.posted(id, failed(Cause::Rejected), test.conditions.now);
        assert_eq!(test.actions().len(), 1);
        test.in_flight.parking_reported(id, PARKED, test.conditions.now);
        assert_eq!(test.actions(), [format!("ack {id}")]);
    }
    assert!(!test.in_flight.is_failing());
}
