//! Delivering more messages while failed ones wait, within the client's prefetch.

use super::*;

#[test]
fn good_messages_pass_a_waiting_one_and_the_client_never_holds_two() {
    let mut test = Fixture::consuming("", 1);
    test.deliver("poison");
    test.fail(1, true);
    assert_eq!(test.broker_gets(), ["consume window 1"]);
    test.deliver("good");
    test.pass(5.0);
    assert_eq!(test.client_gets(), ["deliver 1 poison", "deliver 2 good"]);
    test.ack(2);
    test.deliver("next");
    assert_eq!(test.client_gets(), ["deliver 3 #2 poison"]);
    test.fail(3, true);
    assert_eq!(test.client_gets(), ["deliver 4 next"]);
    test.ack(4);
    assert_eq!(test.broker_gets(), ["ack 2", "ack 3"]);
}

#[test]
fn at_most_max_waiting_messages_are_overtaken() {
    let mut test = Fixture::consuming("max_waiting = 2", 1);
    for tag in 1..=3 {
        test.deliver("poison");
        test.fail(tag, true);
    }
    assert_eq!(test.broker_gets(), ["consume window 1", "consume window 2", "cancel window 1", "cancel window 2"]);
}

#[test]
fn a_further_window_is_closed_once_the_broker_has_had_nothing_for_it() {
    let mut test = Fixture::consuming("", 1);
    test.deliver("flaky");
    test.fail(1, true);
    test.pass(1.0);
    test.clear_output();
    test.ack(2);
    assert_eq!(test.broker_gets(), ["ack 1"]);
    test.pass(0.1);
    assert_eq!(test.broker_gets(), ["cancel window 1"]);
}

#[test]
fn a_window_with_room_stays_open_while_a_slow_broker_has_messages_for_it() {
    for (ready_later, wait) in [(0, 1.5), (1, 4.0)] {
        let mut test = Fixture::consuming("", 1);
        test.deliver("flaky");
        test.fail(1, true);
        test.pass(1.0);
        test.ack(2);
        test.clear_output();
        test.ready = 1;
        test.pass(1.5);
        assert_eq!(test.broker_gets(), NOTHING);
        test.ready = ready_later;
        test.pass(wait);
        assert_eq!(test.broker_gets(), ["cancel window 1"]);
    }
}

#[test]
fn a_window_is_added_only_after_an_outage_ends() {
    let mut test = Fixture::consuming("patient.first_pause = '1m'", 1);
    test.set_postgres(false);
    test.deliver("m");
    test.fail(1, true);
    test.pass(10.0);
    assert_eq!(test.broker_gets(), NOTHING);
    test.set_postgres(true);
    test.pass(1.0);
    assert_eq!(test.broker_gets(), ["consume window 1"]);
}

#[test]
fn a_further_window_has_its_consumers_prefetch_and_is_hidden_from_the_client() {
    let mut test = Fixture::consuming("", 1);
    test.qos(50, false);
    test.deliver("m");
    test.clear_output();
    test.fail(1, true);
    assert_eq!(test.broker_gets(), ["qos 1", "consume window 1", "qos 50"]);
    assert_eq!(test.client_gets(), NOTHING);
}

#[test]
fn a_global_prefetch_is_raised_by_what_waits_and_still_kept_for_the_client() {
    let mut test = Fixture::new("");
    test.qos(1, true);
    test.consume("q", 0);
    test.deliver("poison");
    test.clear_output();
    test.fail(1, true);
    assert_eq!(test.broker_gets(), ["global qos 2", "global qos 1", "consume window 1", "global qos 2"]);
    test.pass(1.0);
    test.deliver("good");
    assert_eq!(test.client_gets(), ["deliver 2 #2 poison"]);
    test.ack(2);
    assert_eq!(test.client_gets(), ["deliver 3 good"]);
    assert_eq!(test.broker_gets(), ["ack 1", "global qos 1", "cancel window 1"]);
}

#[test]
fn an_ordered_queue_has_one_window_of_one() {
    let mut test = Fixture::new("queues = [{ match = 'q', ordered = true }]");
    test.consume("q", 0);
    test.deliver("m");
    test.fail(1, true);
    assert_eq!(test.broker_gets(), ["qos 1", "consume c", "qos 0"]);
    test.pass(1.0);
    assert_eq!(test.client_gets(), ["other", "deliver 1 m", "deliver 2 #2 m"]);
}

#[test]
fn an_exclusive_consumer_gets_no_further_window() {
    for (flags, sent) in [(0, &["consume window 1"][..]), (flag::consume::EXCLUSIVE, &[])] {
        let mut test = Fixture::new("");
        test.qos(1, false);
        test.consume("q", flags);
        test.clear_output();
        test.deliver("m");
        test.fail(1, true);
        assert_eq!(test.broker_gets(), sent);
    }
}

#[test]
fn a_cancel_requeues_what_has_failed_and_has_the_parker_return_what_the_client_never_had() {
    let mut test = Fixture::consuming("", 1);
    test.deliver("waits");
    test.fail(1, true);
    test.clear_output();
    test.deliver("is held");
    test.client(Method::Cancel { consumer: b"c", no_wait: false });
    test.deliver("is late");
    test.fail(2, true);
    assert_eq!(test.broker_gets(), ["cancel window 1", "cancel c", "requeue 1", "requeue 2"]);
    let job = test.job();
    assert!(matches!(job.task, Task::Return { keeps_order: false }));
    test.report(&job, Outcome::Republished);
    assert_eq!(test.broker_gets(), ["ack 3"]);
    assert_eq!(test.client_gets(), ["deliver 2 is held", "cancel-ok c"]);
}

#[test]
fn what_is_on_its_way_to_a_client_that_crashed_over_a_redelivery_is_given_back() {
    let mut test = Fixture::consuming("", 2);
    let held = test.delivery("is held", true);
    test.relay.broker_sent(&held, test.now);
    test.relay.client_left(test.now);
    test.clear_output();
    test.deliver("is late");
    test.pass(0.2);
    let job = test.job();
    test.report(&job, Outcome::Republished);
    assert_eq!(test.broker_gets()[..2], ["cancel c", "ack 2"]);
    assert!(test.client_gets().is_empty());
}

#[test]
fn an_ordered_consumer_that_is_gone_is_cancelled_before_its_message_is_acked_and_no_sooner() {
    let mut test = Fixture::consuming("queues = [{ match = 'q', ordered = true }]", 1);
    test.deliver("is held");
    test.clear_output();
    test.relay.kill(test.now);
    test.pass(1.5);
    let job = test.job();
    assert_eq!(test.broker_gets(), NOTHING);
    test.report(&job, Outcome::Republished);
    assert_eq!(test.broker_gets()[..2], ["cancel c", "ack 1"]);
}

#[test]
fn a_deleted_queue_is_not_consumed_again() {
    let mut test = Fixture::consuming("", 1);
    test.deliver("m");
    test.broker(Method::Cancel { consumer: b"c", no_wait: true });
    test.fail(1, true);
    assert_eq!(test.client_gets(), ["deliver 1 m", "cancel c"]);
    assert_eq!(test.broker_gets(), ["requeue 1"]);
}

/// A message fails for the last time just after the only message of a closed window was parked. For `seconds`, a
/// quorum queue then counts one consumer too many. Gives whether the consumer is suspended.
fn is_suspended_by_a_count_that_stays_high_for(seconds: u32) -> bool {
    let mut test = Fixture::consuming("", 1);
    test.deliver("poison");
    test.fail(1, true);
    test.deliver("invalid");
    test.fail(2, false);
    let job = test.job();
    for (tag, pause) in [(3, 1.0), (4, 2.0)] {
        test.pass(pause);
        test.fail(tag, true);
    }
    test.pass(4.0);
    test.report(&job, parked(&job));
    assert!(test.broker_gets().contains(&"cancel window 1".into()));

    test.auto_counts = false;
    test.fail(5, true);
    for second in 0.. {
        let Some(question) = test.relay.next_consumer_count() else { break };
        let count = test.windows.len() + usize::from(second < seconds);
        let found = QueueConsumers { count, includes_cancelled: question.has_cancelled, ready: 0 };
        test.relay.consumers_counted(&question, found, test.now);
        test.pass(1.0);
        if test.shared.stats.snapshot().queues.values().any(|it| it.paused_consumers > 0) {
            return true;
        }
    }
    assert!(test.job().task.reason().is_some());
    false
}

#[test]
fn a_closed_window_that_a_slow_broker_still_counts_is_not_taken_for_another_consumer() {
    assert_eq!([0, 1, 4, 10].map(is_suspended_by_a_count_that_stays_high_for), [false, false, false, true]);
}
