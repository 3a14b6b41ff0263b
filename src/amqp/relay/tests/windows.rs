//! Keeping a queue flowing past what waits, within the client's prefetch.

use super::*;

#[test]
fn good_messages_pass_a_waiting_one_and_the_client_never_holds_two() {
    let mut bench = Bench::consuming("", 1);
    bench.deliver("poison");
    bench.fail(1, true);
    assert_eq!(bench.broker_gets(), ["consume window 1", "cancel c"]);
    bench.deliver("good");
    bench.pass(5.0);
    assert_eq!(bench.client_gets(), ["deliver 1 poison", "deliver 2 good"]);
    bench.ack(2);
    bench.deliver("next");
    assert_eq!(bench.client_gets(), ["deliver 3 #2 poison"]);
    bench.fail(3, true);
    assert_eq!(bench.client_gets(), ["deliver 4 next"]);
    bench.ack(4);
    assert_eq!(bench.broker_gets(), ["ack 2", "ack 3"]);
}

#[test]
fn a_queue_flows_past_max_waiting_messages_and_no_more() {
    let mut bench = Bench::consuming("max_waiting = 2", 1);
    for (tag, expected) in [(1, 2), (2, 2), (3, 0)] {
        bench.deliver("poison");
        bench.fail(tag, true);
        assert_eq!(bench.broker_gets().len(), expected);
    }
}

#[test]
fn no_way_is_made_during_an_outage_but_it_is_afterwards() {
    let mut bench = Bench::consuming("patient.first_pause = '1m'", 1);
    bench.set_postgres(false);
    bench.deliver("m");
    bench.fail(1, true);
    bench.pass(10.0);
    assert_eq!(bench.broker_gets(), NOTHING);
    bench.set_postgres(true);
    bench.pass(1.0);
    assert_eq!(bench.broker_gets(), ["consume window 1", "cancel c"]);
}

#[test]
fn a_fresh_window_has_its_consumers_prefetch_and_the_client_hears_nothing_of_it() {
    let mut bench = Bench::consuming("", 1);
    bench.qos(50, false);
    bench.deliver("m");
    bench.forget();
    bench.fail(1, true);
    assert_eq!(bench.broker_gets(), ["qos 1", "consume window 1", "qos 50", "cancel c"]);
    assert_eq!(bench.client_gets(), NOTHING);
}

#[test]
fn a_global_prefetch_is_raised_by_what_waits_and_still_kept_for_the_client() {
    let mut bench = Bench::new("");
    bench.qos(1, true);
    bench.consume("q", 0);
    bench.deliver("poison");
    bench.forget();
    bench.fail(1, true);
    assert_eq!(bench.broker_gets(), ["global qos 2"]);
    bench.pass(1.0);
    bench.deliver("good");
    assert_eq!(bench.client_gets(), ["deliver 2 #2 poison"]);
    bench.ack(2);
    assert_eq!(bench.client_gets(), ["deliver 3 good"]);
    assert_eq!(bench.broker_gets(), ["global qos 1", "ack 1"]);
}

#[test]
fn an_ordered_queue_has_a_window_of_one_that_is_never_renewed() {
    let mut bench = Bench::new("queues = [{ match = 'q', ordered = true }]");
    bench.consume("q", 0);
    bench.deliver("m");
    bench.fail(1, true);
    assert_eq!(bench.broker_gets(), ["qos 1", "consume c", "qos 0"]);
}

#[test]
fn an_exclusive_consumer_keeps_its_window() {
    let mut bench = Bench::new("");
    bench.qos(1, false);
    bench.consume("q", flag::consume::EXCLUSIVE);
    bench.forget();
    bench.deliver("m");
    bench.fail(1, true);
    assert_eq!(bench.broker_gets(), NOTHING);
}

#[test]
fn a_cancel_requeues_what_waits_and_later_requeues_pass_through() {
    let mut bench = Bench::consuming("", 1);
    bench.deliver("waits");
    bench.fail(1, true);
    bench.forget();
    bench.deliver("is held");
    bench.client(Method::Cancel { consumer: b"c", no_wait: false });
    bench.deliver("is late");
    bench.fail(2, true);
    assert_eq!(bench.broker_gets(), ["cancel window 1", "requeue 1", "requeue 3", "requeue 2"]);
    assert_eq!(bench.client_gets(), ["deliver 2 is held", "cancel-ok c"]);
}

#[test]
fn a_deleted_queue_is_not_consumed_again() {
    let mut bench = Bench::consuming("", 1);
    bench.deliver("m");
    bench.broker(Method::Cancel { consumer: b"c", no_wait: true });
    bench.fail(1, true);
    assert_eq!(bench.client_gets(), ["deliver 1 m", "cancel c"]);
    assert_eq!(bench.broker_gets(), ["requeue 1"]);
}
