//! Waits for locks, queries and idle transactions all end.

use std::time::{Duration, Instant};

use futures_util::future::join_all;

use crate::harness::frontend::*;
use crate::harness::{Database, Postgres, REPORTING, Relay, Riprap};

const ROW: &str = "CREATE TABLE t AS SELECT 0 AS n";

#[tokio::test]
async fn a_waiter_behind_a_row_lock_gives_up() {
    let db = Database::shared().await;
    db.run(ROW).await;
    let riprap = Riprap::start(&db, "lock_timeout = '300ms'").await;
    let mut holder = db.direct().wire().await;
    holder.run("BEGIN; UPDATE t SET n = 1").await;

    let mut waiter = db.via(&riprap).wire().await;
    let reply = waiter.query("UPDATE t SET n = 2").await;
    reply.assert_signal("55P03", "transaction", "lock_not_available");
    waiter.assert_usable().await;
}

#[tokio::test]
async fn a_waiter_behind_a_row_lock_hangs_with_the_bound_off() {
    let db = Database::shared().await;
    db.run(ROW).await;
    let riprap = Riprap::start(&db, "lock_timeout = 0").await;
    let mut holder = db.direct().wire().await;
    holder.run("BEGIN; UPDATE t SET n = 1").await;

    let mut waiter = db.via(&riprap).wire().await;
    assert_eq!(waiter.value("SHOW lock_timeout").await, "0");
    waiter.start("UPDATE t SET n = 2").await;
    db.wait_for_blocked().await;
    // A later waiter that does have a bound gives up first.
    let mut bounded = db.via(&riprap).param("lock_timeout", "300ms").wire().await;
    bounded.query("UPDATE t SET n = 3").await.assert_signal("55P03", "transaction", "lock_not_available");
    holder.run("COMMIT").await;
    assert_eq!(waiter.reply().await.commands(), ["UPDATE 1"]);
}

#[tokio::test]
async fn an_idle_transaction_loses_its_locks() {
    let db = Database::shared().await;
    db.run(ROW).await;
    let riprap = Riprap::start(&db, "idle_in_transaction_timeout = '500ms'").await;
    let mut idler = db.via(&riprap).wire().await;
    idler.run("BEGIN; UPDATE t SET n = 1").await;

    assert_eq!(db.value("SELECT n FROM t FOR UPDATE").await, "0");
    let reply = idler.query("SELECT 1").await;
    reply.assert_signal("40001", "transaction", "transaction_lost").assert_status('E');
    assert!(reply.error().detail().contains("25P03"), "{reply:?}");
    idler.run("ROLLBACK").await;
    idler.assert_usable().await;
}

#[tokio::test]
async fn a_runaway_query_is_cancelled_and_its_connection_stays_usable() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "query_timeout = '1s'\nmax_connections = 1").await;
    let mut client = db.via(&riprap).wire().await;
    let backend = client.backend().await;

    for reply in [client.query("SELECT pg_sleep(60)").await, client.extended("SELECT pg_sleep(60)").await] {
        reply.assert_signal("57014", "transaction", "query_timeout").assert_status('I');
        assert!(reply.error().hint().contains("statement_timeout"), "no way out in {reply:?}");
    }
    assert_eq!(client.backend().await, backend);
}

#[tokio::test]
async fn quiet_between_statements_is_not_charged_to_the_query_deadline() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "query_timeout = '1s'").await;
    let mut client = db.via(&riprap).wire().await;
    client.hold_connection().await;
    // The deadline, and the 5 s that the silence rule adds.
    riprap.wait_out(Duration::from_secs(6)).await;
    client.run("SELECT 1").await.assert_status('T');
}

#[tokio::test]
async fn a_busy_transaction_is_not_idle() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "idle_in_transaction_timeout = '1s'").await;
    let mut client = db.via(&riprap).wire().await;
    client.run("BEGIN").await;
    client.run("SELECT pg_sleep(2)").await;
    client.extended("SELECT pg_sleep(2)").await.ok();
    assert_eq!(client.run("COMMIT").await.commands(), ["COMMIT"]);
}

#[tokio::test]
async fn each_statement_of_a_request_has_its_own_deadline() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "query_timeout = '2s'").await;
    let mut client = db.via(&riprap).wire().await;
    // The server says nothing until all have run, which takes longer than one deadline plus 5 s.
    let reply = client.run("SELECT pg_sleep(0.5);".repeat(15)).await;
    assert_eq!(reply.commands().len(), 15);
}

#[tokio::test]
async fn a_silent_network_gives_an_answer_after_the_query_deadline_and_its_grace() {
    let db = Database::shared().await;
    db.run(ROW).await;
    let relay = Relay::to(&db).await;
    let riprap = Riprap::start(&relay, &format!("{REPORTING}\nquery_timeout = '1s'")).await;
    let mut client = db.via(&riprap).wire().await;
    client.hold_connection().await;

    relay.go_silent();
    let sent = Instant::now();
    let reply = client.query("UPDATE t SET n = 1").await;
    reply.assert_signal("40001", "transaction", "transaction_lost").assert_status('E');
    assert!(sent.elapsed() >= Duration::from_secs(6), "gave up after {:?}", sent.elapsed());
    relay.heal();
    client.run("ROLLBACK").await;
    client.assert_usable().await;
}

#[tokio::test]
async fn a_client_with_its_own_deadline_is_exempt_from_the_silence_rule() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "query_timeout = '1s'").await;
    let login = db.via(&riprap);
    let mut by_set = login.wire().await;
    by_set.run("SET statement_timeout = 0").await;
    let mut by_set_local = login.wire().await;
    by_set_local.run("BEGIN").await;
    by_set_local.run("SET LOCAL statement_timeout = '1min'").await;
    let by_parameter = login.clone().param("statement_timeout", "0").wire().await;
    let by_option = login.param("options", "-c statement_timeout=60000").wire().await;

    let mut clients = [by_set, by_set_local, by_parameter, by_option];
    for client in &mut clients {
        client.start("SELECT pg_sleep(7)").await;
    }
    for client in &mut clients {
        client.reply().await.ok();
    }
    assert!(!riprap.log().contains("connection_failed"));
}

#[tokio::test]
async fn a_commit_that_awaits_a_standby_is_never_cancelled_into_a_success() {
    let server = Postgres::with("synchronous_standby_names = 'absent'\nsynchronous_commit = local").await;
    let db = server.database().await;
    db.run(ROW).await;
    db.alter_role("SET synchronous_commit = on").await;
    let riprap = Riprap::start(&db, "query_timeout = '1s'\noutage_timeout = '1s'").await;
    let mut client = db.via(&riprap).wire().await;
    client.run("BEGIN; UPDATE t SET n = 1").await;

    client.query("COMMIT").await.assert_signal("08R07", "unknown", "outcome_unknown");
    assert!(!server.log().contains("canceling wait for synchronous replication"));
}

#[tokio::test]
async fn the_silence_rule_returns_with_a_reset() {
    let db = Database::shared().await;
    db.run(ROW).await;
    let relay = Relay::to(&db).await;
    let riprap = Riprap::start(&relay, &format!("{REPORTING}\nquery_timeout = '1s'")).await;
    let mut client = db.via(&riprap).wire().await;
    client.run("SET statement_timeout = 0").await;
    client.run("RESET statement_timeout").await;
    client.run("BEGIN; SET LOCAL statement_timeout = 0; COMMIT").await;
    relay.go_silent_at("UPDATE");
    client.query("UPDATE t SET n = 1").await.assert_signal("08R07", "unknown", "outcome_unknown");
}

#[tokio::test]
async fn a_hung_server_is_given_up_after_the_clients_own_timeout_and_the_grace() {
    let db = Database::shared().await;
    let relay = Relay::to(&db).await;
    // Only the client's own timeout can end a wait before the test's patience does.
    let riprap = Riprap::start(&relay, "query_timeout = '10m'\noutage_timeout = '10m'").await;
    let cases = [
        (&["SET statement_timeout = '2s'", "BEGIN", "SELECT 1"][..], "SELECT 2"),
        (&["BEGIN", "SET LOCAL statement_timeout = '2s'", "SELECT 1"], "SELECT 2"),
        (&["BEGIN", "SELECT set_config('statement_timeout', '2s', true)", "SELECT 1"], "SELECT 2"),
        (&["BEGIN", "SELECT 1"], "SET LOCAL statement_timeout = '2s'; SELECT 2"),
        (&["BEGIN", "SELECT 1"], "SET statement_timeout = 2000; SELECT 2"),
    ];
    let mut clients = db.via(&riprap).wires(cases.len()).await;
    for (client, (before, _)) in clients.iter_mut().zip(cases) {
        for sql in before {
            client.run(sql).await;
        }
    }

    relay.go_silent();
    let sent = Instant::now();
    let waits = clients.iter_mut().zip(cases).map(async |(client, (_, sql))| {
        let reply = client.query(sql).await;
        reply.assert_signal("40001", "transaction", "transaction_lost").assert_status('E');
        assert!(reply.error().detail().ends_with("(timed_out)"), "{reply:?}");
        assert!(sent.elapsed() >= Duration::from_secs(7), "{sql} was given up after {:?}", sent.elapsed());
    });
    join_all(waits).await;
}

#[tokio::test]
async fn a_commit_gets_the_query_deadline_even_if_the_clients_own_is_shorter() {
    let db = Database::shared().await;
    db.run(
        "CREATE TABLE t (n int);
         CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(7); RETURN NULL; END';
         CREATE CONSTRAINT TRIGGER slow AFTER INSERT ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION slow()",
    )
    .await;
    let riprap = Riprap::start(&db, REPORTING).await;
    let mut client = db.via(&riprap).wire().await;
    client.run("BEGIN; INSERT INTO t VALUES (1); SET statement_timeout = '1s'").await;
    assert_eq!(client.run("COMMIT").await.commands(), ["COMMIT"]);
}

#[tokio::test]
async fn a_timeout_that_is_raised_by_bound_parameters_is_kept() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "query_timeout = '1s'").await;
    let raise =
        [parse("", "SELECT set_config($1, $2, true)"), bind("", "", &["statement_timeout", "5min"]), execute("")];
    let (raise, sleep) = (raise.concat(), statement("SELECT pg_sleep(7)"));
    let mut clients = db.via(&riprap).wires(3).await;
    for client in &mut clients {
        client.run("BEGIN").await;
    }
    for client in &mut clients[..2] {
        client.request([&raise, &sync()]).await.ok();
    }
    clients[0].start("SELECT pg_sleep(7)").await;
    clients[1].send([&sleep, &sync()]).await;
    clients[2].send([&raise, &sleep, &sync()]).await;
    for client in &mut clients {
        client.reply().await.ok().assert_status('T');
    }
    assert!(!riprap.log().contains("connection_failed"));
}
