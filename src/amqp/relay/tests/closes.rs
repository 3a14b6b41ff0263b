//! Closes and heartbeats.

use super::*;

const CHANNEL_CLOSE: Method<'_> = Method::ChannelClose { code: 200, text: b"bye", class: 0, id: 0 };

fn parking() -> (Fixture, Job<DeliveryId>) {
    let mut test = Fixture::consuming("", 0);
    test.deliver("m");
    test.fail(1, false);
    test.clear_output();
    let job = test.job();
    (test, job)
}

#[test]
fn each_way_of_closing_waits_for_parking_but_only_five_seconds() {
    type Close = fn(&mut Fixture);
    let ways: [(Close, &str); 3] = [
        (|test| test.client(CHANNEL_CLOSE), "channel.close bye"),
        (|test| test.client(Method::close(200, "")), "close 200"),
        (|test| test.relay.client_left(test.now), "close 200"),
    ];
    for (close, sent) in ways {
        let (mut test, job) = parking();
        close(&mut test);
        test.pass(4.9);
        test.report(&job, parked(&job));
        assert_eq!(test.broker_gets(), ["cancel c", "reject 1", sent]);

        let (mut test, job) = parking();
        close(&mut test);
        test.pass(5.0);
        test.report(&job, parked(&job));
        assert_eq!(test.broker_gets(), ["cancel c", sent]);
    }
}

#[test]
fn a_close_gives_the_broker_a_moment_to_apply_many_settlements() {
    let mut test = Fixture::consuming("", 0);
    for tag in 1..=20 {
        test.deliver("m");
        test.fail(tag, false);
    }
    test.client(CHANNEL_CLOSE);
    while let Some(job) = test.relay.next_job() {
        test.report(&job, parked(&job));
    }
    assert_eq!(test.broker_gets().last().unwrap(), "reject 20");
    test.pass(0.25);
    assert_eq!(test.broker_gets(), ["channel.close bye"]);
}

#[test]
fn a_channel_is_closed_once_though_its_client_leaves_or_the_closes_cross() {
    let (mut test, _job) = parking();
    test.client(CHANNEL_CLOSE);
    test.relay.client_left(test.now);
    test.pass(5.0);
    test.broker(Method::ChannelCloseOk);
    assert_eq!(test.broker_gets(), ["cancel c", "channel.close bye", "close 200"]);

    let (mut test, _job) = parking();
    test.client(CHANNEL_CLOSE);
    test.broker(CHANNEL_CLOSE);
    test.pass(5.0);
    assert_eq!(test.broker_gets(), ["cancel c", "channel.close-ok"]);
    assert_eq!(test.client_gets(), ["channel.close bye", "channel.close-ok"]);
}

#[test]
fn a_late_confirm_settles_nothing_on_a_reopened_channel() {
    let (mut test, stale) = parking();
    test.client(CHANNEL_CLOSE);
    test.pass(5.0);
    test.broker(Method::ChannelCloseOk);
    test.open();
    test.consume("q", 0);
    test.deliver("another");
    test.fail(1, false);
    test.clear_output();
    let current = test.job();
    assert_eq!((stale.id.channel, stale.id.tag), (current.id.channel, current.id.tag));
    test.report(&stale, parked(&stale));
    assert_eq!(test.broker_gets(), NOTHING);
    test.report(&current, parked(&current));
    assert_eq!(test.broker_gets(), ["reject 1"]);
}

#[test]
fn a_malformed_frame_ends_the_connection_after_the_acks_before_it() {
    let mut test = Fixture::consuming("", 0);
    test.deliver("m");
    test.clear_output();
    let mut input = bytes(Method::Ack { tag: 1, multiple: false });
    input.push(b"not a frame");
    test.relay.client_sent(&input, test.now);
    assert_eq!(test.client_gets(), ["close 501"]);
    assert_eq!(test.broker_gets(), ["ack 1", "close 200"]);
}

#[test]
fn each_side_has_its_own_heartbeats_and_any_frame_is_one() {
    let mut test = Fixture::with_heartbeat("", 2);
    for _ in 0..4 {
        test.pass(1.0);
        assert_eq!([test.client_gets(), test.broker_gets()], [["heartbeat"]; 2]);
    }
    test.broker(Method::QosOk);
    test.pass(1.0);
    assert!(!test.relay.has_client() && test.relay.has_socket());
}

#[test]
fn a_side_that_is_not_being_read_does_not_time_out() {
    let mut test = Fixture::with_heartbeat("", 2);
    test.consume("q", flag::consume::NO_ACK);
    test.deliver(&"b".repeat(200_000));
    assert!(!test.relay.wants_broker_bytes());
    for _ in 0..20 {
        test.relay.client_sent(HEARTBEAT, test.now);
        test.pass(1.0);
    }
    assert!(test.relay.has_socket());

    // Once the broker is read again, the same silence ends its connection.
    test.clear_output();
    for _ in 0..6 {
        test.relay.client_sent(HEARTBEAT, test.now);
        test.pass(1.0);
    }
    assert!(test.relay.has_client() && !test.relay.has_socket());
}

#[test]
fn a_message_is_parked_if_its_consumer_is_cancelled_while_the_queues_consumers_are_counted() {
    let mut test = Fixture::new("quick.retries = 0");
    test.declare(0, Table::default());
    test.consume("q", 0);
    test.deliver("m");
    test.relay.client_sent(&bytes(Method::Reject { tag: 1, requeue: true }), test.now);
    let count = test.relay.next_consumer_count().unwrap();
    test.client(Method::Cancel { consumer: b"c", no_wait: false });
    assert!(test.relay.next_job().is_none());
    test.relay.consumers_counted(&count, QueueConsumers::default(), test.now);
    assert!(test.job().task.reason().is_some());
}
