//! Tags and confirm numbers.

use super::*;

#[test]
fn multiple_is_forwarded_only_when_it_covers_nothing_else() {
    let mut bench = Bench::consuming("", 0);
    for _ in 1..=5 {
        bench.deliver("m");
    }
    bench.client(Method::Ack { tag: 2, multiple: true });
    bench.fail(3, true);
    bench.client(Method::Ack { tag: 0, multiple: true });
    assert_eq!(bench.broker_gets(), ["ack ..2", "ack 4", "ack 5"]);

    // The retry now has a higher tag than this at the client, and a lower one at the broker.
    bench.deliver("m");
    bench.pass(1.0);
    bench.client(Method::Ack { tag: 6, multiple: true });
    assert_eq!(bench.broker_gets(), ["ack 6"]);
}

#[test]
fn a_tag_settled_twice_closes_the_channel_under_the_clients_number() {
    let mut bench = Bench::consuming("", 0);
    bench.deliver("m");
    bench.fail(1, true);
    bench.forget();
    bench.ack(1);
    assert_eq!(bench.broker_gets(), [format!("ack {}", i64::MAX)]);
    let why = format!("unknown delivery tag {}", i64::MAX);
    bench.broker(Method::ChannelClose { code: 406, text: why.as_bytes(), class: 60, id: 80 });
    bench.pass(5.0);
    assert_eq!(bench.client_gets(), ["channel.close unknown delivery tag 1"]);
}

#[test]
fn a_get_is_numbered_with_the_deliveries_and_never_retried() {
    let mut bench = Bench::consuming("", 0);
    bench.deliver("m");
    bench.fail(1, true);
    bench.pass(1.0);
    bench.client(Method::Get { ticket: 0, queue: b"q", no_ack: false });
    bench.forget();
    bench.broker(Method::GetOk { tag: 2, redelivered: false, exchange: b"", routing_key: b"", messages: 0 });
    bench.relay.broker_sent(&content("got"), bench.now);
    bench.fail(3, true);
    assert_eq!(bench.client_gets(), ["get-ok 3 got"]);
    assert_eq!(bench.broker_gets(), ["requeue 2"]);
}

#[test]
fn recover_forgets_what_waits_and_what_was_on_its_way() {
    let mut bench = Bench::consuming("", 0);
    bench.deliver("waits");
    bench.fail(1, true);
    bench.forget();
    bench.client(Method::RecoverAsync { requeue: true });
    bench.deliver("was on its way");
    bench.broker(Method::RecoverOk);
    bench.deliver("is back");
    bench.pass(5.0);
    bench.ack(2);
    assert_eq!(bench.client_gets(), ["deliver 2 is back"]);
    assert_eq!(bench.broker_gets(), ["recover", "ack 3"]);
}

#[test]
fn a_transaction_has_only_the_clients_settlements_and_a_rollback_restores_their_tags() {
    let mut bench = Bench::consuming("", 0);
    bench.deliver("waits");
    bench.deliver("is held");
    bench.fail(1, true);
    bench.client(Method::TxSelect);
    bench.fail(2, true);
    bench.client(Method::TxRollback);
    bench.ack(2);
    assert_eq!(bench.broker_gets(), ["requeue 1", "other", "requeue 2", "other", "ack 2"]);
}

#[test]
fn confirms_count_from_the_select_and_each_is_passed_on_once() {
    let mut bench = Bench::new("");
    bench.publish("before");
    bench.client(Method::ConfirmSelect { no_wait: true });
    (0..4).for_each(|_| bench.publish(""));
    bench.broker(Method::Nack { tag: 3, flags: 0 });
    for tag in [1, 4, 4, 5] {
        bench.broker(Method::Ack { tag, multiple: true });
    }
    assert_eq!(bench.client_gets(), ["reject 2", "ack ..3", "ack ..4"]);
}
