//! What ends an outage, and what a client is told during one.

use super::*;
use crate::amqp::broker::Error;

impl Bench {
    fn lose_broker(&mut self) {
        self.relay.broker_left("it hung up", self.now);
        self.forget();
    }

    fn reconnect(&mut self) {
        self.pass(1.0);
        assert!(self.relay.is_dialling());
        self.delivered = 0;
        self.relay.dialled(Ok(()), self.now);
        self.grant();
    }
}

#[test]
fn only_a_close_that_is_about_the_broker_is_ridden_out() {
    for (code, why, is_ridden_out) in [
        (320, "CONNECTION_FORCED - broker forced connection closure with reason 'shutdown'", true),
        (320, "CONNECTION_FORCED - Node was put into maintenance mode", true),
        (541, "INTERNAL_ERROR", true),
        (320, "CONNECTION_FORCED - Closed via management plugin", false),
        (530, "NOT_ALLOWED", false),
    ] {
        let mut bench = Bench::new("");
        bench.broker(Method::close(code, why));
        assert_eq!(bench.broker_gets(), ["close-ok"]);
        assert_eq!(bench.client_gets(), Vec::from_iter((!is_ridden_out).then(|| format!("close {code}"))));
    }
}

#[test]
fn a_refused_login_passes_through_and_is_not_tried_again() {
    let mut bench = Bench::new("");
    bench.lose_broker();
    bench.pass(1.0);
    bench.relay.dialled(Err(Error::Refused { code: 403, text: "ACCESS_REFUSED".into() }), bench.now);
    assert_eq!(bench.client_gets(), ["close 403"]);
    bench.pass(1.0);
    assert!(bench.relay.is_over());
}

#[test]
fn dials_are_at_most_a_second_apart_until_outage_timeout_ends_the_connection() {
    let mut bench = Bench::new("outage_timeout = '30s'");
    bench.lose_broker();
    for _ in 0..29 {
        bench.pass(1.0);
        assert!(bench.relay.is_dialling());
        bench.relay.dialled(Err(Error::Silent), bench.now);
    }
    assert_eq!(bench.client_gets(), NOTHING);
    bench.pass(1.0);
    assert_eq!(bench.client_gets(), ["close 320"]);
}

#[test]
fn a_close_with_publishes_unconfirmed_is_never_called_clean() {
    let mut bench = Bench::new("");
    bench.publish("m");
    bench.client(Method::close(200, ""));
    bench.lose_broker();
    bench.pass(60.0);
    assert_eq!(bench.client_gets(), ["close 320", "close-ok"]);
}

#[test]
fn what_was_nacked_or_lost_its_channel_is_never_sent_again() {
    let mut bench = Bench::new("");
    bench.publish("dies with its channel");
    bench.broker(Method::ChannelClose { code: 404, text: b"", class: 60, id: 40 });
    bench.client(Method::ChannelCloseOk);
    bench.open();
    ["nacked", "unconfirmed", "confirmed"].into_iter().for_each(|body| bench.publish(body));
    bench.broker(Method::Nack { tag: 1, flags: 0 });
    bench.broker(Method::Ack { tag: 3, multiple: false });
    bench.lose_broker();
    bench.reconnect();
    assert_eq!(bench.broker_gets(), ["channel.open", "confirm.select", "publish unconfirmed"]);
}

#[test]
fn a_publisher_that_is_short_of_memory_is_blocked_and_kept_alive_until_its_own_confirms_come() {
    let mut bench = Bench::with_heartbeat("max_memory = '1kB'", 2);
    let _others = bench.commons.memory.demand(1 << 20);
    assert!(bench.relay.wants_client_bytes());
    bench.publish("m");
    assert!(!bench.relay.wants_client_bytes());
    let mut told = Vec::new();
    for _ in 0..20 {
        bench.broker(Method::Unblocked);
        bench.pass(1.0);
        told.extend(bench.client_gets());
    }
    assert_eq!(told.iter().filter(|line| *line == "blocked").count(), 1);
    assert!(told.len() >= 20 && bench.relay.has_client());
    bench.broker(Method::Ack { tag: 1, multiple: false });
    assert_eq!(bench.client_gets(), ["unblocked"]);
    assert!(bench.relay.wants_client_bytes());
}

#[test]
fn a_broker_that_misses_its_heartbeats_is_dialled_again() {
    let mut bench = Bench::with_heartbeat("", 2);
    for _ in 0..6 {
        bench.relay.client_sent(HEARTBEAT, bench.now);
        bench.pass(1.0);
    }
    assert!(bench.relay.is_dialling() && bench.relay.has_client());
}

#[test]
fn restoring_is_tried_again_only_where_that_can_help() {
    for (code, text, may_pass) in [
        (404, "NOT_FOUND", true),
        (405, "RESOURCE_LOCKED", true),
        (403, "ACCESS_REFUSED - queue 'q' in vhost '/' in exclusive use", true),
        (403, "ACCESS_REFUSED - access to queue 'q' refused", false),
        (406, "PRECONDITION_FAILED", false),
    ] {
        let mut bench = Bench::consuming("", 0);
        bench.lose_broker();
        bench.grants = false;
        bench.reconnect();
        bench.broker(Method::ChannelOpenOk { reserved: b"" });
        bench.broker_gets();
        bench.grants = true;
        bench.broker(Method::ChannelClose { code, text: text.as_bytes(), class: 60, id: 20 });
        bench.pass(0.9);
        let (broker, client): (&[_], &[_]) = match may_pass {
            true => (&["channel.close-ok", "channel.open", "consume c"], &[]),
            false => (&["channel.close-ok", "close 200"], &["close 320"]),
        };
        assert_eq!(bench.broker_gets(), broker);
        assert_eq!(bench.client_gets(), client);
    }
}

#[test]
fn what_waited_is_left_to_the_broker_and_failing_a_stale_delivery_does_nothing() {
    let mut bench = Bench::consuming("", 0);
    bench.deliver("waits");
    bench.deliver("is held");
    bench.fail(1, true);
    bench.lose_broker();
    bench.reconnect();
    bench.forget();
    bench.deliver("is back");
    bench.fail(2, false);
    bench.pass(10.0);
    bench.ack(3);
    assert_eq!(bench.client_gets(), ["deliver 3 is back"]);
    assert_eq!(bench.broker_gets(), ["ack 1"]);
    assert!(bench.relay.next_job().is_none());
}

#[test]
fn an_ordered_consumer_gets_nothing_more_until_it_has_settled_a_stale_delivery() {
    let mut bench = Bench::consuming("queues = [{ match = 'q', ordered = true }]", 0);
    bench.deliver("m");
    bench.lose_broker();
    bench.reconnect();
    assert_eq!(bench.broker_gets(), ["channel.open", "qos 1", "consume c", "qos 0"]);
    bench.deliver("m");
    assert_eq!(bench.client_gets(), NOTHING);
    bench.ack(1);
    assert_eq!(bench.client_gets(), ["deliver 2 m"]);
}
