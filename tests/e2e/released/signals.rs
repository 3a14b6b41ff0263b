//! The SQLSTATE and hint of each row in the release's table of signals.

use crate::harness::{Database, Relay, Riprap};

const LOCK: &str = "SELECT pg_advisory_lock(1)";

#[tokio::test]
async fn limits_give_its_signals() {
    let db = Database::shared().await;
    let mut riprap = Riprap::start(&db, "max_connections = 2\nmax_clients = 3").await;
    let login = db.via(&riprap);
    let (mut pinned, mut busy, mut client) = (login.wire().await, login.wire().await, login.wire().await);
    login.refusal().await.assert_fatal("53300").assert_signal("53300", "connection", "too_many_connections");

    pinned.run(LOCK).await;
    client.assert_usable().await;
    let reply = riprap.with_setting("connect_timeout = '500ms'", client.query("SELECT pg_advisory_lock(2)")).await;
    reply.assert_signal("53300", "statement", "pin_limit");
    busy.hold_connection().await;
    let reply = riprap.with_setting("connect_timeout = '100ms'", client.query("SELECT 1")).await;
    reply.assert_signal("53300", "statement", "pool_timeout");
    busy.run("ROLLBACK").await;
    let reply = riprap.with_setting("query_timeout = '500ms'", client.query("SELECT pg_sleep(60)")).await;
    reply.assert_signal("57014", "transaction", "query_timeout");

    riprap.terminate().await;
    client.until_closed().await.assert_fatal("57P01").assert_signal("57P01", "connection", "shutdown");
}

#[tokio::test]
async fn the_servers_transient_errors_get_its_hints() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "").await;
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
        client.run("BEGIN").await;
        client.query(format!("DO $$ BEGIN RAISE {reason}; END $$")).await.assert_signal(code, "transaction", reason);
        client.run("ROLLBACK").await;
    }
}

/// As CHANGELOG.md says, most losses are now hidden. These are the ones that cannot be.
#[tokio::test]
async fn losses_give_its_signals_and_events() {
    let db = Database::shared().await;
    db.run("CREATE TABLE t (n int)").await;
    let relay = Relay::to(&db).await;
    let riprap = Riprap::start(&relay, "outage_timeout = '500ms'").await;
    let login = db.via(&riprap);
    let (mut client, mut pinned) = (login.wire().await, login.wire().await);
    pinned.run(LOCK).await;
    pinned.assert_usable().await;
    client.hold_connection().await;
    db.terminate_backends().await;
    pinned.until_closed().await.assert_fatal("08006").assert_signal("08006", "connection", "session_lost");
    client.query("SELECT 1").await.assert_signal("40001", "transaction", "transaction_lost");
    client.run("ROLLBACK").await;

    client.run("BEGIN; INSERT INTO t VALUES (1)").await;
    relay.go_silent_at("COMMIT");
    client.start("COMMIT").await;
    relay.wait_for_fault().await;
    relay.go_down();
    client.reply().await.assert_signal("08R07", "unknown", "outcome_unknown");
    client.query("SELECT 1").await.assert_signal("08001", "statement", "unavailable");
    login.clone().password("new").refusal().await.assert_fatal("57P03").assert_signal(
        "57P03",
        "statement",
        "unavailable",
    );

    relay.heal();
    for event in ["connection_failed", "connection_restored"] {
        let line = riprap.wait_for_event(event).await;
        assert!(line["subject"].is_string() && line["detail"].is_string(), "{line}");
    }
    riprap.command("/pause").await;
    riprap.wait_for_event("maintenance").await;
}
