//! A transient error says what is safe to retry.

use super::SHORT_WAIT;
use crate::harness::frontend::*;
use crate::harness::{Database, Relay, Riprap, wait_until};

#[tokio::test]
async fn a_transient_error_gains_a_hint_and_loses_nothing() {
    let db = Database::shared().await;
    db.run(
        "CREATE FUNCTION fail(code text) RETURNS void LANGUAGE plpgsql AS
        $$BEGIN RAISE 'café' USING ERRCODE = code, DETAIL = 'why', HINT = 'Try this.'; END$$",
    )
    .await;
    let riprap = Riprap::start(&db, "").await;
    let mut direct = db.direct().wire().await;
    let mut client = db.via(&riprap).wire().await;
    for (code, reason) in [
        ("55P03", "lock_not_available"),
        ("40P01", "deadlock_detected"),
        ("40001", "serialization_failure"),
        ("53000", "insufficient_resources"),
        ("53100", "disk_full"),
        ("53200", "out_of_memory"),
        ("53300", "too_many_connections"),
        ("53400", "configuration_limit_exceeded"),
    ] {
        let sql = format!("SELECT fail('{code}')");
        let mut error = client.query(&sql).await.assert_signal(code, "transaction", reason).error();
        assert!(error.hint().starts_with("Try this."), "{error:?}");
        error.0.insert('H', "Try this.".into());
        assert_eq!(error, direct.query(&sql).await.error());
    }
    for code in ["23505", "55000", "57014", "57P01", "08006", "25P03", "P0001"] {
        let sql = format!("SELECT fail('{code}')");
        assert_eq!(client.query(&sql).await, direct.query(&sql).await);
    }
}

#[tokio::test]
async fn a_real_serialization_failure_is_signalled_at_commit() {
    let db = Database::shared().await;
    db.run("CREATE TABLE t (n bigint)").await;
    let riprap = Riprap::start(&db, "").await;
    let (mut a, mut b) = (db.via(&riprap).wire().await, db.via(&riprap).wire().await);
    for client in [&mut a, &mut b] {
        client.run("BEGIN ISOLATION LEVEL SERIALIZABLE").await;
        client.run("INSERT INTO t SELECT count(*) FROM t").await;
    }
    a.run("COMMIT").await;
    let reply = b.query("COMMIT").await;
    reply.assert_signal("40001", "transaction", "serialization_failure").assert_status('I');
}

#[tokio::test]
async fn a_request_that_can_commit_part_way_is_not_called_safe_to_retry() {
    let db = Database::shared().await;
    db.run("CREATE TABLE t (n int); CREATE PROCEDURE p() LANGUAGE sql AS 'INSERT INTO t VALUES (1)'").await;
    let riprap = Riprap::start(&db, "lock_timeout = '100ms'").await;
    let mut client = db.via(&riprap).wire().await;
    let _holder = db.lock("t").await;
    for (sql, retry) in [
        ("CALL p()", "unknown"),
        ("DO $$BEGIN COMMIT; INSERT INTO t VALUES (1); END$$", "unknown"),
        ("VACUUM t", "unknown"),
        ("BEGIN; SELECT 1; COMMIT; INSERT INTO t VALUES (1)", "unknown"),
        ("SELECT 1; INSERT INTO t VALUES (1)", "transaction"),
        ("BEGIN; INSERT INTO t VALUES (1); COMMIT", "transaction"),
    ] {
        client.query(sql).await.assert_signal("55P03", retry, "lock_not_available");
        client.run("ROLLBACK").await;
    }
    let pipeline = [
        statement("BEGIN"),
        statement("CREATE TABLE committed ()"),
        statement("COMMIT"),
        statement("INSERT INTO t VALUES (1)"),
        sync(),
    ];
    client.request(pipeline).await.assert_signal("55P03", "unknown", "lock_not_available");
    client.run("BEGIN").await;
    client.query("CALL p()").await.assert_signal("55P03", "transaction", "lock_not_available");
}

#[tokio::test]
async fn a_lone_begin_succeeds_with_the_pool_used_up_and_its_first_statement_fails_it() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "max_connections = 1").await;
    let (mut holder, mut late) = (db.via(&riprap).wire().await, db.via(&riprap).wire().await);
    holder.hold_connection().await;

    for begin in [query("BEGIN"), query("/* x */ start transaction read only;"), [statement("BEGIN"), sync()].concat()]
    {
        late.request([begin]).await.ok().assert_status('T');
        late.run("ROLLBACK").await.assert_status('I');
    }
    late.run("BEGIN").await;
    let reply = riprap.with_setting(SHORT_WAIT, late.query("SELECT 1")).await;
    reply.assert_signal("53300", "statement", "pool_timeout").assert_status('E');
    holder.run("COMMIT").await;
    late.query("SELECT 1").await.assert_error("25P02").assert_status('E');
    late.query("COMMIT").await.assert_signal("53300", "transaction", "pool_timeout").assert_status('I');
    late.assert_usable().await;
}

#[tokio::test]
async fn a_server_that_is_full_is_signalled_and_is_no_outage() {
    let db = Database::shared().await;
    let relay = Relay::to(&db).await;
    let riprap = Riprap::start(&relay, "").await;
    let (mut holder, mut late) = (db.via(&riprap).wire().await, db.via(&riprap).wire().await);
    holder.hold_connection().await;
    db.alter_role("CONNECTION LIMIT 1").await;

    let before = relay.arrivals().len();
    late.start("SELECT 1").await;
    wait_until("the server to refuse several connections", async || relay.arrivals().len() > before + 3).await;
    let reply = riprap.with_setting("connect_timeout = '1s'", late.reply()).await;
    reply.assert_signal("53300", "transaction", "too_many_connections");
    holder.run("COMMIT").await;
    late.assert_usable().await;
    assert!(riprap.events("connection_failed").is_empty());
}

#[tokio::test]
async fn any_code_can_be_changed_by_reason() {
    let db = Database::shared().await;
    db.run("CREATE TABLE t (n int)").await;
    let relay = Relay::to(&db).await;
    let settings = "query_timeout = '1s'\nlock_timeout = '100ms'
        [postgres.signals]
        outcome_unknown = '08007'
        query_timeout = '40001'
        lock_not_available = '40P01'";
    let riprap = Riprap::start(&relay, settings).await;
    let mut client = db.via(&riprap).wire().await;

    let reply = client.query("SELECT pg_sleep(60)").await;
    reply.assert_signal("40001", "transaction", "query_timeout");
    assert!(reply.error().detail().contains("57014"), "{reply:?}");
    relay.lose_answer_to("INSERT");
    client.query("BEGIN; INSERT INTO t VALUES (1); COMMIT").await.assert_signal("08007", "unknown", "outcome_unknown");
    let _holder = db.lock("t").await;
    client.query("TABLE t").await.assert_signal("40P01", "transaction", "lock_not_available");
}
