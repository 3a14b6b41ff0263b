//! What may have committed is never called a failure, and never runs twice.

use crate::harness::frontend::*;
use crate::harness::{Postgres, REPORTING, Reply, Riprap};

use super::Fixture;

const INSERT: &str = "INSERT INTO t VALUES (1)";

#[track_caller]
fn assert_unknown(reply: &Reply) {
    reply.assert_signal("08R07", "unknown", "outcome_unknown").assert_status('I');
}

#[tokio::test]
async fn lost_commit_is_reported_as_unknown() {
    let Fixture { mut client, riprap: _riprap, relay, .. } = Fixture::reporting("").await;
    for (commit, rows) in [(query("COMMIT"), "1"), ([statement("COMMIT"), sync()].concat(), "2")] {
        client.run("BEGIN").await;
        client.run(INSERT).await;
        relay.lose_answer_to("COMMIT");
        assert_unknown(&client.request([commit]).await);
        client.wait_for("SELECT count(*) FROM t", rows).await;
    }
}

#[tokio::test]
async fn a_lone_write_whose_answer_is_lost_ran_once() {
    let Fixture { mut client, riprap: _riprap, relay, db } = Fixture::reporting("").await;
    db.run("CREATE PROCEDURE p() LANGUAGE sql AS 'INSERT INTO t VALUES (1)'").await;
    for (marker, request) in [
        ("INSERT", query(INSERT)),
        ("INSERT", [statement(INSERT), sync()].concat()),
        ("INSERT", query(format!("SELECT 1; {INSERT}"))),
        ("INSERT", query(format!("BEGIN; {INSERT}; COMMIT"))),
        ("INSERT", query(format!("WITH w AS ({INSERT} RETURNING n) SELECT * FROM w"))),
        ("INSERT", query(format!("EXPLAIN ANALYZE {INSERT}"))),
        ("CALL", query("CALL p()")),
    ] {
        relay.lose_answer_to(marker);
        assert_unknown(&client.request([&request]).await);
        let deleted = client.run("DELETE FROM t").await.commands();
        assert_eq!(deleted, ["DELETE 1"], "{}", String::from_utf8_lossy(&request));
    }
}

#[tokio::test]
async fn a_write_that_was_sent_but_never_arrived_is_unknown_too() {
    let Fixture { mut client, riprap: _riprap, relay, .. } = Fixture::reporting("").await;
    relay.lose_request("INSERT");
    assert_unknown(&client.query(INSERT).await);
    assert_eq!(client.value("SELECT count(*) FROM t").await, "0");
}

#[tokio::test]
async fn a_commit_before_the_last_statement_makes_the_request_unknown() {
    let Fixture { mut client, riprap: _riprap, relay, db } = Fixture::new("").await;
    client.run(format!("BEGIN; {INSERT}")).await;
    client.start("COMMIT; BEGIN; SELECT pg_sleep(600)").await;
    db.wait_for_sleeper().await;
    relay.cut();
    client.reply().await.assert_signal("08R07", "unknown", "outcome_unknown");
    client.run("ROLLBACK").await;
    assert_eq!(client.value("SELECT count(*) FROM t").await, "1");
}

#[tokio::test]
async fn a_terminated_block_that_had_committed_is_unknown() {
    let Fixture { mut client, riprap: _riprap, relay: _relay, db } = Fixture::new("").await;
    client.start(format!("DO $$BEGIN {INSERT}; COMMIT; PERFORM pg_sleep(600); END$$")).await;
    db.wait_for_sleeper().await;
    db.terminate_backends().await;
    assert_unknown(&client.reply().await);
    assert_eq!(client.value("SELECT count(*) FROM t").await, "1");
}

#[tokio::test]
async fn each_group_of_a_pipeline_is_told_its_own_outcome() {
    let Fixture { mut client, riprap: _riprap, relay, db } = Fixture::reporting("").await;
    let group = |sql| [statement(sql), sync()].concat();
    client
        .send([group(INSERT), group("INSERT INTO t SELECT 2 FROM pg_sleep(600)"), group("INSERT INTO t VALUES (3)")])
        .await;
    assert_eq!(client.reply().await.commands(), ["INSERT 0 1"]);
    db.wait_for_sleeper().await;
    relay.cut();
    assert_unknown(&client.reply().await);
    assert_unknown(&client.reply().await);
    client.assert_usable().await;
}

#[tokio::test]
async fn a_write_whose_sync_was_not_yet_sent_is_known_to_be_lost() {
    let Fixture { mut client, riprap: _riprap, relay, .. } = Fixture::reporting("").await;
    client.send([statement(INSERT), flush()]).await;
    client.until('C').await;
    relay.cut();
    client.until('E').await.assert_signal("40001", "transaction", "transaction_lost");
    assert_eq!(client.request([statement(INSERT), sync()]).await.tags(), "Z");
    assert_eq!(client.value("SELECT count(*) FROM t").await, "0");
}

#[tokio::test]
async fn a_loss_while_settings_are_applied_goes_unnoticed() {
    let Fixture { mut client, riprap, relay, db } = Fixture::new("max_connections = 1").await;
    client.run("SET work_mem = '7MB'").await;
    db.via(&riprap).wire().await.assert_usable().await;
    relay.lose_answer_to("work_mem");
    client.run(INSERT).await;
    relay.wait_for_fault().await;
    assert_eq!(client.value("SELECT count(*) || current_setting('work_mem') FROM t").await, "17MB");
}

#[tokio::test]
async fn a_commit_terminated_while_it_awaits_a_standby_is_unknown() {
    let server = Postgres::with("synchronous_standby_names = 'absent'\nsynchronous_commit = local").await;
    let db = server.database().await;
    db.run("CREATE TABLE t (n int)").await;
    db.alter_role("SET synchronous_commit = on").await;
    let riprap = Riprap::start(&db, REPORTING).await;
    let mut client = db.via(&riprap).wire().await;
    for (request, rows) in [(query(INSERT), "1"), ([statement(INSERT), sync()].concat(), "2")] {
        client.send([request]).await;
        db.wait_for_backends(1, "wait_event = 'SyncRep'").await;
        db.terminate_backends().await;
        assert_unknown(&client.reply().await);
        assert_eq!(db.value("SELECT count(*) FROM t").await, rows);
    }
}

#[tokio::test]
async fn a_commit_inside_a_pipeline_is_unknown_even_before_its_sync() {
    let Fixture { mut client, riprap: _riprap, relay, .. } = Fixture::new("").await;
    client.run(format!("BEGIN; {INSERT}")).await;
    relay.lose_answer_to("COMMIT");
    client.send([statement("COMMIT"), flush()]).await;
    client.until('E').await.assert_signal("08R07", "unknown", "outcome_unknown");
    client.request([sync()]).await.assert_status('I');
    assert_eq!(client.value("SELECT count(*) FROM t").await, "1");
}

#[tokio::test]
async fn a_function_call_and_an_ended_copy_are_writes() {
    const LO_CREATE: u32 = 715;
    let Fixture { mut client, riprap: _riprap, relay, .. } = Fixture::reporting("").await;
    relay.lose_answer_to("424242");
    assert_unknown(&client.request([function_call(LO_CREATE, &["424242"])]).await);

    client.start("COPY t FROM STDIN").await;
    client.until('G').await;
    relay.lose_answer_to("424242");
    assert_unknown(&client.request([copy_data("424242\n"), copy_done()]).await);
    assert_eq!(client.value("SELECT count(*) FROM t").await, "1");
}
