//! A backend that riprap has given up on counts toward the cap until it has ended, and its commit is never cancelled.

use crate::harness::{Database, Postgres, Relay, Riprap};

const STALLED: &str = "wait_event = 'SyncRep'";
const ABANDONED: &str = "riprap_postgres_abandoned_backends";

/// A server on which only the commits of the database's owner wait for a standby, once there is one to wait for.
async fn server() -> (Postgres, Database) {
    let server = Postgres::with("synchronous_commit = local").await;
    let db = server.database().await;
    db.run("CREATE TABLE t (n int); CREATE FUNCTION put() RETURNS void LANGUAGE sql AS 'INSERT INTO t VALUES (1)'")
        .await;
    db.alter_role("SET synchronous_commit = on").await;
    (server, db)
}

async fn wait_for_standbys(server: &Postgres, names: &str) {
    server.configure(&format!("synchronous_standby_names = '{names}'"));
    server.reload().await;
    // The checkpointer tells the other processes, and has read the setting by the time that it has done this.
    server.admin().await.run("CHECKPOINT").await;
}

#[tokio::test]
async fn stalled_commits_never_take_the_server_past_the_cap() {
    let (server, db) = server().await;
    wait_for_standbys(&server, "absent").await;
    let riprap = Riprap::start(&db, "max_connections = 2\nquery_timeout = '1s'").await;
    let mut clients = db.via(&riprap).wires(2).await;
    for client in &mut clients {
        client.start("INSERT INTO t VALUES (1)").await;
    }
    db.wait_for_backends(2, STALLED).await;
    riprap.reload("max_connections = 2\nquery_timeout = '1s'\nconnect_timeout = '3s'").await;
    for client in &mut clients {
        client.reply().await.assert_signal("08R07", "unknown", "outcome_unknown");
    }
    clients[0].query("INSERT INTO t VALUES (2)").await.assert_signal("53300", "statement", "pool_timeout");
    assert_eq!(db.backends().await, 2);

    wait_for_standbys(&server, "").await;
    riprap.wait_for_metric(ABANDONED, &[], 0.0).await;
    assert_eq!(clients[1].value("SELECT count(*) FROM t").await, "2");
    assert!(!server.log().contains("canceling"));
}

#[tokio::test]
async fn a_client_that_hangs_up_has_its_statement_cancelled_unless_that_may_be_committing() {
    let (server, db) = server().await;
    // The relay closes both sockets when riprap has closed one, so only the server can tell what still runs.
    let relay = Relay::to(&db).await;
    let riprap = Riprap::start(&relay, "max_connections = 4\nquery_timeout = 0").await;
    let mut clients = db.via(&riprap).wires(6).await;
    clients[0].assert_usable().await;
    wait_for_standbys(&server, "absent").await;

    let commits = ["INSERT INTO t VALUES (1)", "SELECT put()", "BEGIN; INSERT INTO t VALUES (1); COMMIT"];
    for (stalled, sql) in (1..).zip(commits) {
        let mut client = clients.remove(0);
        client.start(sql).await;
        db.wait_for_backends(stalled, STALLED).await;
    }
    for sql in ["SELECT pg_sleep(600)", "BEGIN; INSERT INTO t VALUES (2); SELECT pg_sleep(600)"] {
        let mut client = clients.remove(0);
        client.start(sql).await;
        db.wait_for_sleeper().await;
        drop(client);
        db.wait_for_backends(0, "wait_event = 'PgSleep'").await;
    }
    clients[0].assert_usable().await;
    riprap.wait_for_metric(ABANDONED, &[], 3.0).await;
    db.wait_for_backends(3, STALLED).await;
    assert_eq!(db.value("SELECT count(*) FROM t").await, "0");

    wait_for_standbys(&server, "").await;
    riprap.wait_for_metric(ABANDONED, &[], 0.0).await;
    assert_eq!(db.value("SELECT count(*) FROM t").await, "3");
    assert!(!server.log().contains("canceling wait for synchronous replication"));
}

#[tokio::test]
async fn a_backend_whose_socket_never_ends_is_terminated_once_the_server_can_be_reached() {
    let db = Database::shared().await;
    db.run("CREATE TABLE t (n int)").await;
    let relay = Relay::to(&db).await;
    let settings = "max_connections = 1\nquery_timeout = '1s'\nidle_in_transaction_timeout = 0";
    let riprap = Riprap::start(&relay, settings).await;
    let mut client = db.via(&riprap).wire().await;
    client.run("BEGIN; LOCK TABLE t").await;

    relay.drop_open_connections_silently();
    client.query("SELECT 1").await.assert_signal("40001", "transaction", "transaction_lost");
    client.run("ROLLBACK").await;
    assert_eq!(client.value("SELECT count(*) FROM t").await, "0");
    assert_eq!(db.backends().await, 1);
}

#[tokio::test]
async fn a_restart_frees_the_shares_of_stalled_commits() {
    let (mut server, db) = server().await;
    wait_for_standbys(&server, "absent").await;
    let relay = Relay::to(&db).await;
    let riprap = Riprap::start(&relay, "max_connections = 1\nconnect_timeout = '1m'").await;
    let (mut writer, mut reader) = (db.via(&riprap).wire().await, db.via(&riprap).wire().await);
    writer.start("INSERT INTO t VALUES (1)").await;
    db.wait_for_backends(1, STALLED).await;
    relay.drop_open_connections_silently();
    drop(writer);
    riprap.wait_for_metric(ABANDONED, &[], 1.0).await;
    server.crash().await;
    server.start().await;
    reader.assert_usable().await;
}
