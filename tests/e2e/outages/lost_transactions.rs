//! After a lost transaction, riprap acts as Postgres does in a failed one.

use crate::harness::frontend::*;
use crate::harness::{Postgres, REPORTING, Reply, Riprap, wait_until};

use super::Fixture;

#[track_caller]
fn assert_lost(reply: &Reply, status: char) {
    reply.assert_signal("40001", "transaction", "transaction_lost").assert_status(status);
}

/// A fixture whose client has written in a transaction that an administrator then terminated.
async fn after_a_loss() -> Fixture {
    let mut fixture = Fixture::new("").await;
    fixture.client.run("BEGIN; INSERT INTO t VALUES (1); SAVEPOINT s").await;
    fixture.db.terminate_backends().await;
    fixture
}

#[tokio::test]
async fn every_statement_fails_until_the_transaction_ends() {
    let Fixture { mut client, riprap: _riprap, relay: _relay, db } = after_a_loss().await;
    let reply = client.query("INSERT INTO t VALUES (2)").await;
    assert_lost(&reply, 'E');
    assert!(reply.error().detail().contains("57P01"), "{reply:?}");

    for sql in ["INSERT INTO t VALUES (3)", "BEGIN", "SAVEPOINT x", "RELEASE s", "SELECT 1; COMMIT"] {
        client.query(sql).await.assert_error("25P02").assert_status('E');
    }
    assert_eq!(client.extended("SELECT 1").await.assert_error("25P02").assert_status('E').tags(), "EZ");
    client.request([function_call(177, &["1", "2"])]).await.assert_error("25P02").assert_status('E');
    assert_eq!(client.query("").await.assert_status('E').tags(), "IZ");
    assert_eq!(client.request([sync()]).await.assert_status('E').tags(), "Z");
    assert_lost(&client.query("COMMIT").await, 'I');
    client.assert_usable().await;
    assert_eq!(db.value("SELECT count(*) FROM t").await, "0");
}

#[tokio::test]
async fn no_savepoint_revives_it() {
    let mut fixture = after_a_loss().await;
    assert_lost(&fixture.client.query("ROLLBACK TO s").await, 'E');
    for sql in ["ROLLBACK TO s", "ROLLBACK WORK TO SAVEPOINT s; SELECT 1"] {
        let reply = fixture.client.query(sql).await;
        assert_eq!(reply.assert_status('E').tags(), "EZ");
    }
}

#[tokio::test]
async fn a_commit_that_comes_first_gets_the_error_and_ends_it() {
    for commit in [query("COMMIT"), query("end;"), [statement("COMMIT"), sync()].concat()] {
        let mut fixture = after_a_loss().await;
        // Only a COMMIT sent after riprap has seen the loss is known to have failed.
        fixture.riprap.wait_for_metric("riprap_postgres_server_connections", &[], 0.0).await;
        assert_lost(&fixture.client.request([commit]).await, 'I');
        assert_eq!(fixture.client.value("SELECT count(*) FROM t").await, "0");
    }
}

#[tokio::test]
async fn every_form_of_commit_repeats_the_error_that_the_client_ignored() {
    let Fixture { mut client, riprap: _riprap, relay: _relay, db } = Fixture::new("").await;
    for commit in [
        query("COMMIT"),
        query("END AND CHAIN"),
        query("PREPARE TRANSACTION 'x'"),
        query("COMMIT; INSERT INTO t VALUES (2)"),
        [statement("COMMIT"), statement("INSERT INTO t VALUES (2)"), sync()].concat(),
    ] {
        client.run("BEGIN; INSERT INTO t VALUES (1)").await;
        db.terminate_backends().await;
        assert_lost(&client.query("DEALLOCATE s1").await, 'E');
        assert_lost(&client.request([commit]).await, 'I');
        assert_eq!(client.value("SELECT count(*) FROM t").await, "0");
    }
}

#[tokio::test]
async fn the_commit_of_a_transaction_that_never_found_a_server_repeats_that_error() {
    let Fixture { mut client, riprap: _riprap, relay, .. } = Fixture::new("outage_timeout = '100ms'").await;
    relay.go_down();
    // Once a statement has found no server, no dead connection is left for the transaction to get.
    wait_until("the outage", async || client.query("SELECT 1").await.code().as_deref() == Some("08001")).await;
    client.run("BEGIN").await;
    client.query("INSERT INTO t VALUES (1)").await.assert_signal("08001", "statement", "unavailable");
    client.query("COMMIT").await.assert_signal("08001", "transaction", "unavailable").assert_status('I');
}

#[tokio::test]
async fn a_rollback_that_comes_first_just_succeeds() {
    for rollback in [query("ROLLBACK"), [statement("ABORT"), sync()].concat()] {
        let mut fixture = after_a_loss().await;
        let reply = fixture.client.request([rollback]).await;
        assert_eq!(reply.ok().assert_status('I').commands(), ["ROLLBACK"]);
        fixture.client.assert_usable().await;
    }
}

#[tokio::test]
async fn it_rolls_back_in_all_the_ways_that_a_failed_transaction_does() {
    let Fixture { mut client, riprap: _riprap, relay: _relay, db } = Fixture::new("").await;
    let mut direct = db.admin().await;
    let endings = [
        query("ROLLBACK; SELECT 7"),
        query("ROLLBACK AND CHAIN"),
        [bind("", "undo", &[]), describe_portal(""), execute(""), sync()].concat(),
        [statement("ROLLBACK"), statement("SELECT 7"), sync()].concat(),
    ];
    for wire in [&mut direct, &mut client] {
        wire.request([parse("undo", "ROLLBACK"), sync()]).await.ok();
    }
    for ending in endings {
        direct.query("BEGIN; SELECT 1 / 0").await;
        client.hold_connection().await;
        db.terminate_backends().await;
        assert_lost(&client.query("SELECT 1").await, 'E');
        assert_eq!(client.request([&ending]).await, direct.request([&ending]).await);
        assert_eq!(client.query("ROLLBACK").await.commands(), direct.query("ROLLBACK").await.commands());
    }
}

#[tokio::test]
async fn a_pipeline_gets_one_ready_for_each_sync_and_commits_nothing() {
    let Fixture { mut client, riprap: _riprap, relay, db } = Fixture::reporting("").await;
    client.hold_connection().await;
    relay.lose_answer_to("INSERT");
    let group = [statement("INSERT INTO t VALUES (1)"), statement("SELECT 1"), sync()].concat();
    client.send([&group, &group]).await;
    assert_lost(&client.reply().await, 'E');
    client.reply().await.assert_error("25P02").assert_status('E');
    assert_lost(&client.query("COMMIT").await, 'I');
    assert_eq!(db.value("SELECT count(*) FROM t").await, "0");
}

#[tokio::test]
async fn a_request_that_opened_the_transaction_is_not_reported_idle() {
    let mut fixture = Fixture::reporting("").await;
    fixture.relay.lose_answer_to("INSERT");
    assert_lost(&fixture.client.query("BEGIN; INSERT INTO t VALUES (1)").await, 'E');
    fixture.client.run("ROLLBACK").await;

    fixture.client.run("BEGIN").await;
    fixture.relay.lose_answer_to("INSERT");
    assert_lost(&fixture.client.query("INSERT INTO t VALUES (1)").await, 'E');
}

#[tokio::test]
async fn a_setting_made_in_it_is_undone() {
    let mut fixture = Fixture::new("").await;
    fixture.client.run("SET app.tenant = 'before'").await;
    fixture.client.run("BEGIN; SET app.tenant = 'inside'").await;
    fixture.db.terminate_backends().await;
    assert_lost(&fixture.client.query("SELECT 1").await, 'E');
    fixture.client.run("ROLLBACK").await;
    assert_eq!(fixture.client.value("SHOW app.tenant").await, "before");
}

#[tokio::test]
async fn a_copy_in_it_is_lost_too() {
    let Fixture { mut client, riprap: _riprap, relay, .. } = Fixture::reporting("").await;
    client.run("BEGIN").await;
    client.send([query("COPY t FROM STDIN"), copy_data("1\n")]).await;
    client.until('G').await;
    relay.cut();
    assert_lost(&client.request([copy_data("2\n"), copy_done()]).await, 'E');
    client.run("ROLLBACK").await;
    assert_eq!(client.value("SELECT count(*) FROM t").await, "0");
}

#[tokio::test]
async fn it_can_be_rolled_back_while_the_server_is_still_down() {
    let mut server = Postgres::new().await;
    let db = server.database().await;
    let riprap = Riprap::start(&db, &format!("{REPORTING}\nconnect_timeout = '5m'")).await;
    let mut client = db.via(&riprap).wire().await;
    client.run("BEGIN").await;
    client.start("SELECT pg_sleep(600)").await;
    db.wait_for_sleeper().await;

    server.stop().await;
    assert_lost(&client.reply().await, 'E');
    client.run("ROLLBACK").await.assert_status('I');
    server.start().await;
    client.assert_usable().await;
}

#[tokio::test]
async fn another_backends_crash_is_a_lost_transaction_with_no_alarming_notice() {
    let server = Postgres::new().await;
    let db = server.database().await;
    let riprap = Riprap::start(&db, REPORTING).await;
    let mut client = db.via(&riprap).wire().await;
    client.hold_connection().await;
    server.crash_a_backend().await;
    let reply = client.query("SELECT 1").await;
    assert_lost(&reply, 'E');
    assert_eq!(reply.tags(), "EZ");
}
