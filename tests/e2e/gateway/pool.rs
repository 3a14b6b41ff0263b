//! Server connections are capped, shared in order, watched and retired.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use super::SHORT_WAIT;
use crate::harness::frontend::*;
use crate::harness::{BACKEND, Database, Riprap, wait_until};

#[tokio::test]
async fn with_the_pool_used_up_a_caller_fails_at_the_deadline() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "max_connections = 2").await;
    let login = db.via(&riprap);
    let (mut a, mut b) = (login.wire().await, login.wire().await);
    a.hold_connection().await;
    b.hold_connection().await;

    let mut late = login.wire().await;
    let timed = async { (Instant::now(), late.query("SELECT 1").await, Instant::now()) };
    let (sent, reply, answered) = riprap.with_setting(SHORT_WAIT, timed).await;
    reply.assert_signal("53300", "statement", "pool_timeout").assert_status('I');
    assert!(answered - sent >= Duration::from_millis(200));
    assert_eq!(db.backends().await, 2);
    a.run("COMMIT").await;
    late.assert_usable().await;
}

#[tokio::test]
async fn many_clients_share_no_more_backends_than_the_cap() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "max_connections = 4").await;
    db.via(&riprap).wire().await.assert_usable().await;
    let mut clients = JoinSet::new();
    for id in 0..100 {
        let login = db.via(&riprap);
        clients.spawn(async move {
            let mut client = login.wire().await;
            client.run("BEGIN").await;
            let backend = client.backend().await;
            let row = client.extended(format!("SELECT {BACKEND}, {id}")).await.rows();
            assert_eq!(row, [[backend.clone(), id.to_string()]]);
            client.run("COMMIT").await;
            backend
        });
    }
    let backends: HashSet<_> = clients.join_all().await.into_iter().collect();
    assert!(backends.len() <= 4, "{backends:?}");
}

#[tokio::test]
async fn waiters_are_served_first_come_first_served() {
    let db = Database::shared().await;
    db.run("CREATE SEQUENCE turn").await;
    let riprap = Riprap::start(&db, "max_connections = 1").await;
    let mut holder = db.via(&riprap).wire().await;
    holder.hold_connection().await;

    let mut waiters = Vec::new();
    for turn in 1..=6 {
        // Settings that match the free connection do not move a waiter up the queue.
        let name = if turn % 2 == 0 { "" } else { "other" };
        let mut waiter = db.via(&riprap).param("application_name", name).wire().await;
        waiter.start("SELECT nextval('turn')").await;
        riprap.wait_for_waiters(turn).await;
        waiters.push((turn, waiter));
    }
    holder.run("COMMIT").await;
    for (turn, mut waiter) in waiters {
        assert_eq!(waiter.reply().await.value(), turn.to_string());
    }
}

#[tokio::test]
async fn a_waiter_that_leaves_gives_up_its_place_and_its_statement() {
    let db = Database::shared().await;
    db.run("CREATE TABLE t (n int)").await;
    let riprap = Riprap::start(&db, "max_connections = 1\nconnect_timeout = '5m'").await;
    let (mut holder, mut waiter) = (db.via(&riprap).wire().await, db.via(&riprap).wire().await);
    holder.hold_connection().await;
    waiter.start("INSERT INTO t VALUES (1)").await;
    riprap.wait_for_waiters(1).await;

    drop(waiter);
    riprap.wait_for_waiters(0).await;
    holder.run("COMMIT").await;
    assert_eq!(holder.value("SELECT count(*) FROM t").await, "0");
}

#[tokio::test]
async fn the_total_cap_closes_an_idle_connection_of_one_pool_to_serve_another() {
    let (first, second) = (Database::shared().await, Database::shared().await);
    let riprap = Riprap::start(&first, "max_total_connections = 1").await;
    let (mut a, mut b) = (first.via(&riprap).wire().await, second.via(&riprap).wire().await);

    a.hold_connection().await;
    second.wait_for_backends(0, "true").await;
    b.start("SELECT current_database()").await;
    riprap.wait_for_waiters(1).await;
    riprap.wait_until_idle().await;
    assert_eq!(second.backends().await, 0);

    a.run("COMMIT").await;
    assert_eq!(b.reply().await.value(), second.name);
    first.wait_for_backends(0, "true").await;
    a.assert_usable().await;
}

#[tokio::test]
async fn pins_of_all_pools_together_leave_the_last_connection() {
    let (first, second) = (Database::shared().await, Database::shared().await);
    let riprap = Riprap::start(&first, "max_total_connections = 3").await;
    let (mut a, mut b) = (first.via(&riprap).wire().await, second.via(&riprap).wire().await);
    let (mut late, mut other) = (second.via(&riprap).wire().await, first.via(&riprap).wire().await);
    a.run("SELECT pg_advisory_lock(1)").await;
    b.run("SELECT pg_advisory_lock(1)").await;
    late.start("SELECT pg_advisory_lock(2)").await;
    riprap.wait_until_idle().await;
    other.assert_usable().await;
    late.assert_nothing_received().await;
    a.run("SELECT pg_advisory_unlock(1)").await;
    late.reply().await.ok();
}

#[tokio::test]
async fn a_client_that_hangs_up_with_a_large_statement_leaves_the_queue() {
    let db = Database::shared().await;
    db.run("CREATE TABLE t (body text)").await;
    let riprap = Riprap::start(&db, "max_connections = 1\nconnect_timeout = '10m'").await;
    let (mut holder, mut leaver) = (db.via(&riprap).wire().await, db.via(&riprap).wire().await);
    holder.hold_connection().await;
    leaver.start(format!("INSERT INTO t VALUES ('{}')", "x".repeat(200_000))).await;
    riprap.wait_for_waiters(1).await;
    drop(leaver);
    riprap.wait_for_waiters(0).await;
    holder.run("COMMIT").await;
    assert_eq!(holder.value("SELECT count(*) FROM t").await, "0");
}

#[tokio::test]
async fn a_terminated_idle_connection_is_dropped_unnoticed() {
    let db = Database::shared().await;
    db.run("CREATE TABLE t (n int)").await;
    let riprap = Riprap::start(&db, "max_connections = 1").await;
    let mut client = db.via(&riprap).wire().await;
    for _ in 0..3 {
        client.run("INSERT INTO t VALUES (1)").await;
        db.terminate_backends().await;
    }
    assert_eq!(client.value("SELECT count(*) FROM t").await, "3");
}

#[tokio::test]
async fn an_idle_connection_is_retired() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "server_idle_timeout = '500ms'").await;
    let mut client = db.via(&riprap).wire().await;
    client.assert_usable().await;
    db.wait_for_backends(0, "true").await;
    client.assert_usable().await;
}

#[tokio::test]
async fn an_old_connection_is_retired_but_not_inside_a_transaction() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "server_lifetime = '500ms'\nmax_connections = 1").await;
    let mut client = db.via(&riprap).wire().await;
    client.hold_connection().await;
    let old = client.backend().await;
    riprap.wait_out(Duration::from_millis(500)).await;
    assert_eq!(client.run("COMMIT").await.commands(), ["COMMIT"]);
    wait_until("a new backend", async || client.backend().await != old).await;
}

#[tokio::test]
async fn a_vanished_clients_statement_is_cancelled_and_its_transaction_rolled_back() {
    let db = Database::shared().await;
    db.run("CREATE TABLE t (n int)").await;
    let riprap = Riprap::start(&db, "max_connections = 1\nquery_timeout = 0").await;
    let mut a = db.via(&riprap).wire().await;
    a.run("BEGIN; INSERT INTO t VALUES (1)").await;
    a.start("SELECT pg_sleep(600)").await;
    db.wait_for_sleeper().await;

    drop(a);
    db.lock("t").await;
    let mut b = db.via(&riprap).wire().await;
    assert_eq!(b.run("SELECT count(*) FROM t").await.assert_status('I').value(), "0");
}

#[tokio::test]
async fn clients_that_vanish_mid_query_keep_the_server_within_the_cap() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "max_connections = 1\nquery_timeout = 0").await;
    for round in 0..5 {
        let mut client = db.via(&riprap).wire().await;
        client.start(format!("SELECT pg_sleep(600), {round}")).await;
        db.wait_for_backends(1, &format!("wait_event = 'PgSleep' AND query LIKE '%, {round}'")).await;
        assert_eq!(db.backends().await, 1);
    }
}

#[tokio::test]
async fn a_client_that_drops_after_parse_and_flush_leaves_no_lock() {
    let db = Database::shared().await;
    db.run("CREATE TABLE t (n int)").await;
    let riprap = Riprap::start(&db, "idle_in_transaction_timeout = 0").await;
    let mut client = db.via(&riprap).wire().await;
    client.send([parse("", "SELECT * FROM t"), flush()]).await;
    assert_eq!(client.until('1').await.tags(), "1");
    drop(client);
    db.lock("t").await;
}

#[tokio::test]
async fn a_client_that_drops_before_its_sync_commits_nothing() {
    let db = Database::shared().await;
    db.run("CREATE TABLE t (n int)").await;
    let riprap = Riprap::start(&db, "max_connections = 1").await;
    let mut next = db.via(&riprap).wire().await;
    for ending in [vec![], terminate()] {
        let mut client = db.via(&riprap).wire().await;
        client.send([statement("INSERT INTO t VALUES (1)"), flush()]).await;
        client.until('C').await;
        client.send([ending]).await;
        drop(client);
        assert_eq!(next.value("SELECT count(*) FROM t").await, "0");
    }
}

#[tokio::test]
async fn a_client_beyond_max_clients_is_refused_until_one_leaves() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "max_clients = 2").await;
    let login = db.via(&riprap);
    let (first, mut second) = (login.wire().await, login.wire().await);
    let refusal = login.refusal().await;
    assert!(format!("{:?}", refusal.assert_fatal("53300")).contains("max_clients"), "{refusal:?}");

    // The limit must not stop connected clients from cancelling.
    second.start("SELECT pg_sleep(600)").await;
    db.wait_for_sleeper().await;
    second.cancel().await;
    assert!(second.reply().await.error().message().contains("user request"));

    drop(first);
    wait_until("a free place", async || login.attempt().await.is_ok()).await;
}
