//! Closes and heartbeats.

use super::*;

const CHANNEL_CLOSE: Method<'_> = Method::ChannelClose { code: 200, text: b"bye", class: 0, id: 0 };

fn parking() -> (Bench, Job<Ticket>) {
    let mut bench = Bench::consuming("", 0);
    bench.deliver("m");
    bench.fail(1, false);
    bench.forget();
    let job = bench.job();
    (bench, job)
}

#[test]
fn each_way_of_closing_waits_for_parking_but_only_five_seconds() {
    type Close = fn(&mut Bench);
    let ways: [(Close, &str); 3] = [
        (|bench| bench.client(CHANNEL_CLOSE), "channel.close bye"),
        (|bench| bench.client(Method::close(200, "")), "close 200"),
        (|bench| bench.relay.client_left(bench.now), "close 200"),
    ];
    for (close, sent) in ways {
        let (mut bench, job) = parking();
        close(&mut bench);
        bench.pass(4.9);
        bench.report(&job, Outcome::Parked);
        assert_eq!(bench.broker_gets(), ["reject 1", sent]);

        let (mut bench, job) = parking();
        close(&mut bench);
        bench.pass(5.0);
        bench.report(&job, Outcome::Parked);
        assert_eq!(bench.broker_gets(), [sent]);
    }
}

#[test]
fn a_channel_is_closed_once_though_its_client_leaves_or_the_closes_cross() {
    let (mut bench, _job) = parking();
    bench.client(CHANNEL_CLOSE);
    bench.relay.client_left(bench.now);
    bench.pass(5.0);
    bench.broker(Method::ChannelCloseOk);
    assert_eq!(bench.broker_gets(), ["channel.close bye", "close 200"]);

    let (mut bench, _job) = parking();
    bench.client(CHANNEL_CLOSE);
    bench.broker(CHANNEL_CLOSE);
    bench.pass(5.0);
    assert_eq!(bench.broker_gets(), ["channel.close-ok"]);
    assert_eq!(bench.client_gets(), ["channel.close bye", "channel.close-ok"]);
}

#[test]
fn a_late_confirm_settles_nothing_on_a_reopened_channel() {
    let (mut bench, stale) = parking();
    bench.client(CHANNEL_CLOSE);
    bench.pass(5.0);
    bench.broker(Method::ChannelCloseOk);
    bench.open();
    bench.consume("q", 0);
    bench.deliver("another");
    bench.fail(1, false);
    bench.forget();
    bench.report(&stale, Outcome::Parked);
    assert_eq!(bench.broker_gets(), NOTHING);
}

#[test]
fn a_malformed_frame_ends_the_connection_after_the_acks_before_it() {
    let mut bench = Bench::consuming("", 0);
    bench.deliver("m");
    bench.forget();
    let mut input = bytes(Method::Ack { tag: 1, multiple: false });
    input.push(b"not a frame");
    bench.relay.client_sent(&input, bench.now);
    assert_eq!(bench.client_gets(), ["close 501"]);
    assert_eq!(bench.broker_gets(), ["ack 1", "close 200"]);
}

#[test]
fn each_side_has_its_own_heartbeats_and_any_frame_is_one() {
    let mut bench = Bench::with_heartbeat("", 2);
    for _ in 0..4 {
        bench.pass(1.0);
        assert_eq!([bench.client_gets(), bench.broker_gets()], [["heartbeat"]; 2]);
    }
    bench.broker(Method::QosOk);
    bench.pass(1.0);
    assert!(!bench.relay.has_client() && bench.relay.has_socket());
}

#[test]
fn a_side_that_is_not_being_read_does_not_time_out() {
    let mut bench = Bench::with_heartbeat("", 2);
    bench.consume("q", flag::consume::NO_ACK);
    bench.deliver(&"b".repeat(200_000));
    assert!(!bench.relay.wants_broker_bytes());
    for _ in 0..20 {
        bench.relay.client_sent(HEARTBEAT, bench.now);
        bench.pass(1.0);
    }
    assert!(bench.relay.has_socket());
}
