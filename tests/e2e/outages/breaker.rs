//! A long outage fails fast, and one probe at a time looks for its end.

use std::time::{Duration, Instant};

use crate::harness::{Database, Relay, Riprap, eventually, wait_until, within};

use super::Fixture;

#[tokio::test]
async fn once_the_outage_is_old_statements_and_logins_fail_at_once_until_a_probe_succeeds() {
    let Fixture { mut client, riprap, relay, db } = Fixture::new("").await;
    let lost = Instant::now();
    relay.go_down();
    riprap.reload("connect_timeout = '2s'").await;
    let reply = client.query("SELECT 1").await;
    reply.assert_signal("08001", "statement", "unavailable").assert_status('I');
    assert!(lost.elapsed() >= Duration::from_secs(2));

    // Waiting 2 s for each of these would outlast the harness's timeout.
    within("failures that do not wait", async {
        for _ in 0..20 {
            let reply = client.extended("INSERT INTO t VALUES (1)").await;
            reply.assert_signal("08001", "statement", "unavailable");
            let refusal = db.via(&riprap).database("postgres").refusal().await;
            refusal.assert_fatal("57P03").assert_signal("57P03", "statement", "unavailable");
        }
    })
    .await;
    client.run("BEGIN").await.assert_status('T');
    client.query("SELECT 1").await.assert_signal("08001", "statement", "unavailable").assert_status('E');
    client.run("ROLLBACK").await;

    riprap.reload("").await;
    relay.heal();
    riprap.wait_for_event("connection_restored").await;
    assert_eq!(client.value("SELECT count(*) FROM t").await, "0");
}

#[tokio::test]
async fn a_server_that_accepts_and_says_nothing_is_unavailable() {
    let Fixture { mut client, riprap, relay, db } = Fixture::new("").await;
    riprap.reload("connect_timeout = '2s'").await;
    relay.hold_new_connections();
    relay.cut();
    riprap.wait_for_event("connection_failed").await;
    client.query("SELECT 1").await.assert_signal("08001", "statement", "unavailable");
    db.via(&riprap).database("postgres").refusal().await.assert_fatal("57P03");
    riprap.reload("").await;
    relay.heal();
    riprap.wait_for_event("connection_restored").await;
    client.assert_usable().await;
}

#[tokio::test]
async fn a_warm_pool_whose_network_goes_silent_answers_within_the_bound() {
    let settings = "query_timeout = '1s'";
    let Fixture { client: mut reader, riprap, relay, db } = Fixture::new(settings).await;
    let mut writer = db.via(&riprap).wire().await;
    for client in [&mut reader, &mut writer] {
        client.hold_connection().await;
    }
    for client in [&mut reader, &mut writer] {
        client.run("COMMIT").await;
    }

    riprap.reload(&format!("{settings}\nconnect_timeout = '2s'")).await;
    // Any earlier, the silence might meet a survey that goes ahead of the insert.
    relay.go_silent_at("INSERT INTO t");
    writer.start("INSERT INTO t VALUES (1)").await;
    relay.wait_for_fault().await;
    reader.start("SELECT 1").await;
    // Its commit was never sent.
    writer.reply().await.assert_signal("40001", "transaction", "transaction_lost");
    // The read is safe to run again, and finds no server for that.
    reader.reply().await.assert_signal("08001", "statement", "unavailable").assert_status('I');
    riprap.reload(settings).await;
    relay.heal();
    riprap.wait_for_event("connection_restored").await;
    reader.assert_usable().await;
}

/// With its network down, checks that riprap dials one at a time however many clients wait.
async fn assert_one_probe_at_a_time(riprap: &Riprap, relay: &Relay) {
    riprap.wait_until_idle().await;
    let before = relay.arrivals().len();
    wait_until("probes to repeat", async || relay.arrivals().len() > before + 3).await;
    relay.hold_new_connections();
    let before = relay.arrivals().len();
    // The first hangs. By the time that the next starts, riprap must have given the first up.
    wait_until("two more probes", async || relay.arrivals().len() >= before + 2).await;
    let open = eventually("an open probe", async || Some(riprap.connections_to(relay)).filter(|&open| open > 0));
    assert_eq!(open.await, 1);
}

#[tokio::test]
async fn many_waiting_statements_make_one_probe_at_a_time() {
    let Fixture { mut client, riprap, relay, db } = Fixture::new("connect_timeout = '1m'").await;
    relay.go_down();
    client.start("SELECT 1").await;
    riprap.wait_for_event("connection_failed").await;
    let mut waiters = vec![client];
    for _ in 0..15 {
        let mut waiter = db.via(&riprap).wire().await;
        waiter.start("SELECT 1").await;
        waiters.push(waiter);
    }
    riprap.wait_for_waiters(16).await;
    assert_one_probe_at_a_time(&riprap, &relay).await;
    relay.heal();
    for mut waiter in waiters {
        assert_eq!(waiter.reply().await.value(), "1");
    }
}

#[tokio::test]
async fn with_no_password_to_probe_with_logins_try_one_at_a_time() {
    let db = Database::shared().await;
    let relay = Relay::to(&db).await;
    relay.go_down();
    let riprap = Riprap::start(&relay, "connect_timeout = '1m'").await;
    let mut logins = Vec::new();
    for database in [db.name.as_str(), "postgres"].repeat(4) {
        logins.push(db.via(&riprap).database(database).pipeline(&[]).await);
    }
    riprap.wait_for_event("connection_failed").await;
    assert_one_probe_at_a_time(&riprap, &relay).await;
    relay.heal();
    for mut client in logins {
        client.reply().await.ok();
        client.assert_usable().await;
    }
}

#[tokio::test]
async fn with_no_password_to_probe_with_an_open_breaker_still_closes() {
    let db = Database::shared().await;
    let relay = Relay::to(&db).await;
    relay.go_down();
    let riprap = Riprap::start(&relay, "outage_timeout = '100ms'").await;
    let login = db.via(&riprap);
    for _ in 0..2 {
        login.refusal().await.assert_signal("57P03", "statement", "unavailable");
    }
    relay.heal();
    wait_until("a login to succeed", async || login.attempt().await.is_ok()).await;
}
