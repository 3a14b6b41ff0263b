//! Reloads, shutdowns, and asking the other replicas.

use super::*;

#[test]
fn a_shutdown_stops_deliveries_and_waits_for_the_one_in_hand() {
    let mut bench = Bench::consuming("", 0);
    bench.deliver("is in hand");
    bench.forget();
    bench.obey("", Course::Finish);
    bench.deliver("was on its way");
    bench.pass(20.0);
    assert_eq!(bench.client_gets(), NOTHING);
    bench.ack(1);
    assert_eq!(bench.client_gets(), ["close 320"]);
    bench.client(Method::CloseOk);
    assert_eq!(bench.broker_gets(), ["cancel c", "ack 1", "close 200"]);
    bench.broker(Method::CloseOk);
    assert!(bench.relay.is_over());
}

#[test]
fn what_a_client_published_before_it_heard_of_the_shutdown_is_stored() {
    let mut bench = Bench::new("");
    bench.obey("", Course::Finish);
    assert_eq!(bench.client_gets(), ["close 320"]);
    bench.publish("crossed the close");
    bench.client(Method::CloseOk);
    assert_eq!(bench.broker_gets(), ["confirm.select", "publish crossed the close"]);
    bench.broker(Method::Ack { tag: 1, multiple: false });
    assert_eq!(bench.broker_gets(), ["close 200"]);
}

#[test]
fn a_shutdown_waits_for_a_commit_but_only_a_second_for_a_confirm() {
    let mut bench = Bench::new("");
    bench.client(Method::TxSelect);
    bench.publish("m");
    bench.obey("", Course::Finish);
    bench.pass(20.0);
    bench.client(Method::TxCommit);
    assert_eq!(bench.client_gets(), ["other", "other", "close 320"]);

    let mut bench = Bench::new("");
    bench.publish("m");
    bench.obey("", Course::Finish);
    bench.pass(0.9);
    assert_eq!(bench.client_gets(), NOTHING);
    bench.pass(0.1);
    assert_eq!(bench.client_gets(), ["close 320"]);
}

#[test]
fn replies_still_flow_during_a_shutdown_until_its_time_is_up() {
    let mut bench = Bench::new("");
    bench.declare(flag::declare::EXCLUSIVE, Table::default());
    bench.consume("q", 0);
    bench.deliver("first");
    bench.forget();
    bench.obey("", Course::Finish);
    bench.deliver("reply");
    bench.obey("", Course::Leave);
    assert_eq!(bench.client_gets(), ["deliver 2 reply", "close 320"]);
    assert_eq!(bench.broker_gets(), NOTHING);
}

#[test]
fn a_reload_reaches_a_consumer_that_is_at_work() {
    let mut bench = Bench::consuming("queues = [{ match = 'q', retry = false }]", 0);
    bench.obey("quick.first_pause = '3s'", Course::Serve);
    bench.deliver("m");
    bench.fail(1, true);
    bench.pass(2.9);
    assert_eq!(bench.client_gets(), ["deliver 1 m"]);
    bench.pass(0.1);
    assert_eq!(bench.client_gets(), ["deliver 2 #2 m"]);
}

#[test]
fn a_consumer_flows_again_when_a_reload_takes_away_what_paused_it() {
    let mut bench = Bench::consuming("queues = [{ match = 'q', depends_on = ['postgres'] }]\n[postgres]", 1);
    bench.set_postgres(false);
    bench.relay.health_changed(bench.now);
    assert_eq!(bench.commons.tally.sheet().queues.values().map(|it| it.paused_consumers).sum::<u64>(), 1);
    bench.obey("queues = [{ match = 'q', retry = false }]", Course::Serve);
    assert_eq!(bench.broker_gets(), ["cancel c", "consume window 1"]);
    assert!(bench.commons.tally.sheet().queues.is_empty());
}

#[test]
fn peers_are_asked_once_for_many_messages_and_their_trouble_makes_retries_patient() {
    for had_trouble in [true, false] {
        let mut bench = Bench::consuming("", 0);
        let admin = config::Admin { peers: vec![std::net::SocketAddr::new(CLIENT, 1).into()], ..Default::default() };
        bench.commons.health.peers().configure(Some(&admin));
        let first_handed = bench.now;
        for (tag, body) in [(1, "a"), (2, "b")] {
            bench.deliver(body);
            bench.pass(0.5);
            bench.fail(tag, false);
        }
        bench.forget();
        assert!(bench.relay.next_job().is_none());
        let inquiry = bench.relay.take_inquiry().unwrap();
        assert_eq!(inquiry.since, first_handed);
        bench.relay.peers_answered(inquiry, had_trouble, bench.now);
        bench.pass(1.0);
        let (retried, parked) = (bench.client_gets().len(), std::iter::from_fn(|| bench.relay.next_job()).count());
        assert_eq!((retried, parked), if had_trouble { (2, 0) } else { (0, 2) });
    }
}
