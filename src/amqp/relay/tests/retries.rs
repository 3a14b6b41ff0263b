//! Tiers, limits and parking.

use super::*;
use crate::amqp::retry::Cause;
use crate::amqp::wire::{TableBuf, Value};

/// Fails one message at each delivery, and gives the seconds between them and the parking job.
fn fail_until_parked(bench: &mut Bench, requeue: bool) -> (Vec<u32>, Job<Ticket>) {
    bench.deliver("m");
    bench.forget();
    let mut pauses = Vec::new();
    for tag in 1.. {
        bench.fail(tag, requeue);
        if let Some(job) = bench.relay.next_job() {
            assert_eq!(bench.broker_gets(), NOTHING);
            return (pauses, job);
        }
        let pause = (1..100).find(|_| {
            bench.pass(1.0);
            !bench.relay.to_client().is_empty()
        });
        pauses.push(pause.unwrap());
        assert_eq!(bench.client_gets(), [format!("deliver {0} #{0} m", tag + 1)]);
    }
    unreachable!()
}

#[test]
fn a_bug_gets_four_deliveries_and_is_acked_only_once_parked() {
    let mut bench = Bench::consuming("", 0);
    let (pauses, job) = fail_until_parked(&mut bench, true);
    assert_eq!(pauses, [1, 2, 4]);
    assert_eq!((job.verdict.cause, job.verdict.deliveries), (Cause::Quick, 4));
    bench.report(&job, Outcome::Delayed);
    assert_eq!(bench.broker_gets(), NOTHING);
    bench.report(&job, Outcome::Parked);
    assert_eq!(bench.broker_gets(), ["ack 1"]);
    assert_eq!(bench.commons.memory.used(), 0);
}

#[test]
fn a_lasting_outage_gets_thirteen_deliveries_either_way() {
    for (requeue, settlement) in [(true, "ack 1"), (false, "reject 1")] {
        let mut bench = Bench::consuming("", 0);
        bench.set_postgres(false);
        let (pauses, job) = fail_until_parked(&mut bench, requeue);
        assert_eq!(pauses, [1, 2, 4, 8, 16, 32, 60, 60, 60, 60, 60, 60]);
        assert_eq!((job.verdict.cause, job.verdict.deliveries), (Cause::Patient, 13));
        bench.report(&job, Outcome::Parked);
        assert_eq!(bench.broker_gets(), [settlement]);
    }
}

#[test]
fn on_reject_chooses_what_a_reject_gets() {
    for (settings, cause, retries) in [("", Cause::Rejected, 0), ("on_reject = 'retry'", Cause::Quick, 3)] {
        let (pauses, job) = fail_until_parked(&mut Bench::consuming(settings, 0), false);
        assert_eq!((pauses.len(), job.verdict.cause), (retries, cause));
    }
    let mut bench = Bench::consuming("on_reject = 'forward'", 0);
    bench.deliver("m");
    bench.fail(1, false);
    assert_eq!(bench.broker_gets(), ["reject 1"]);
}

#[test]
fn only_trouble_while_the_client_held_the_message_counts() {
    let mut bench = Bench::consuming("", 0);
    bench.deliver("m");
    bench.commons.health.signalled(CLIENT, bench.now);
    bench.fail(1, false);
    assert!(bench.relay.next_job().is_none());
    bench.pass(0.5);
    bench.commons.health.signalled(CLIENT, bench.now);
    bench.pass(0.5);
    bench.fail(2, false);
    assert_eq!(bench.job().verdict.cause, Cause::Rejected);
}

#[test]
fn a_dead_letter_exchange_counts_only_if_the_broker_accepted_its_declare() {
    let mut arguments = TableBuf::default();
    arguments.push("x-dead-letter-exchange", Value::string(b""));
    let arguments = arguments.as_table();
    for is_accepted in [true, false] {
        let mut bench = Bench::new("");
        if is_accepted {
            bench.declare(0, arguments);
        } else {
            bench.client(Method::Declare { ticket: 0, queue: b"q", flags: 0, arguments });
            bench.broker(Method::ChannelClose { code: 406, text: b"", class: 0, id: 0 });
            bench.client(Method::ChannelCloseOk);
            bench.open();
        }
        bench.consume("q", 0);
        bench.deliver("m");
        bench.fail(1, false);
        assert_eq!(bench.relay.next_job().is_none(), is_accepted);
    }
}

#[test]
fn failures_in_untouched_queues_pass_through() {
    for (settings, queue, flags) in [
        ("", "q", flag::declare::AUTO_DELETE),
        ("", "q", flag::declare::EXCLUSIVE),
        ("", "amq.gen-1", 0),
        ("", "q.dlq", 0),
        ("queues = [{ match = 'q', dead_letter_suffix = '_error' }]", "q_error", 0),
        ("queues = [{ match = 'q', retry = false }]", "q", 0),
    ] {
        let mut bench = Bench::new(settings);
        bench.declare(flags, Table::default());
        bench.consume(queue, 0);
        bench.forget();
        bench.deliver("m");
        bench.fail(1, true);
        assert_eq!(bench.broker_gets(), ["requeue 1"], "{settings} {queue} {flags}");
    }
}

#[test]
fn max_hold_parks_what_waits_and_takes_nothing_from_the_client() {
    let mut bench = Bench::consuming("max_hold = '3s'\nquick.first_pause = '10s'", 0);
    bench.deliver("waits");
    bench.deliver("is held");
    bench.fail(1, true);
    bench.pass(3.0);
    let first = bench.job();
    bench.report(&first, Outcome::Parked);
    bench.pass(60.0);
    assert_eq!(bench.broker_gets(), ["ack 1"]);
    bench.fail(2, true);
    let second = bench.job();
    bench.pass(1.0);
    bench.report(&second, Outcome::Parked);
    assert_eq!(bench.broker_gets(), ["ack 2"]);
}

#[test]
fn what_cannot_be_parked_by_max_hold_is_requeued_and_its_job_withdrawn() {
    let mut bench = Bench::consuming("max_hold = '3s'", 0);
    let (_, job) = fail_until_parked(&mut bench, false);
    bench.report(&job, Outcome::Delayed);
    bench.pass(2.9);
    assert_eq!(bench.broker_gets(), NOTHING);
    bench.pass(0.2);
    assert!(job.message.upgrade().is_none());
    bench.report(&job, Outcome::Parked);
    assert_eq!(bench.broker_gets(), ["requeue 1"]);
}

#[test]
fn past_max_memory_a_failure_is_requeued_after_its_pause_and_then_kept() {
    for requeue in [true, false] {
        let mut bench = Bench::consuming("max_memory = '1B'", 0);
        bench.deliver("m");
        bench.fail(1, requeue);
        assert_eq!(bench.broker_gets(), NOTHING);
        bench.pass(1.0);
        assert_eq!(bench.broker_gets(), ["requeue 1"]);
        let again = bench.delivery("m", true);
        bench.relay.broker_sent(&again, bench.now);
        bench.fail(2, false);
        assert_eq!(bench.job().message.upgrade().unwrap().body(), b"m");
    }
}

#[test]
fn nothing_comes_between_the_frames_of_a_message_in_either_direction() {
    let mut bench = Bench::consuming("", 0);
    bench.deliver("retried");
    bench.deliver("parked");
    bench.fail(1, true);
    bench.fail(2, false);
    bench.forget();

    let body = "b".repeat(10_000);
    let (incoming, outgoing) = (bench.delivery(&body, false), content(&body));
    bench.client(PUBLISH);
    bench.relay.client_sent(&outgoing[..5000], bench.now);
    bench.relay.broker_sent(&incoming[..5000], bench.now);
    let job = bench.job();
    bench.report(&job, Outcome::Parked);
    bench.pass(2.0);
    bench.relay.client_sent(&outgoing[5000..], bench.now);
    bench.relay.broker_sent(&incoming[5000..], bench.now);
    assert_eq!(bench.broker_gets(), ["reject 2", "confirm.select", &format!("publish {body}")]);
    assert_eq!(bench.client_gets(), ["deliver 3 #2 retried", &format!("deliver 4 {body}")]);
}
