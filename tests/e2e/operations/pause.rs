//! A pause lets transactions finish, holds new ones, and is charged to no deadline.

use std::time::Duration;

use crate::harness::frontend::query;
use crate::harness::{Database, Postgres, Riprap, wait_until, writers};

#[tokio::test]
async fn writers_see_no_error_over_a_restart() {
    let mut server = Postgres::new().await;
    let db = server.database().await;
    writers::create_table(&db).await;
    let riprap = Riprap::start(&db, "max_connections = 4").await;
    let mut load = writers::start(db.via(&riprap).wires(16).await);
    for _ in 0..2 {
        load.wait_for_progress().await;
        riprap.command("/pause").await;
        assert_eq!(db.backends().await, 0);
        server.restart().await;
        riprap.command("/resume").await;
    }
    load.wait_for_progress().await;
    assert_eq!(writers::verify(&db, &load.finish().await.concat()).await, 0);
}

#[tokio::test]
async fn writers_see_no_error_over_a_switchover() {
    let mut old = Postgres::new().await;
    let mut db = old.database().await;
    writers::create_table(&db).await;
    let new = old.standby().await;
    let riprap = Riprap::cluster(&[old.address(), new.address()], "max_connections = 4").await;
    let mut load = writers::start(db.via(&riprap).wires(8).await);
    load.wait_for_progress().await;
    riprap.command("/pause").await;
    old.stop().await;
    new.promote().await;
    riprap.command("/resume").await;
    load.wait_for_progress().await;
    db.address = new.address();
    assert_eq!(writers::verify(&db, &load.finish().await.concat()).await, 0);
}

#[tokio::test]
async fn a_statement_sent_behind_a_login_is_held_too() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "").await;
    db.via(&riprap).wire().await.assert_usable().await;
    riprap.command("/pause").await;
    let mut client = db.via(&riprap).pipeline(&[query("SELECT 1")]).await;
    client.reply().await.ok();
    riprap.wait_for_waiters(1).await;
    // Outside a pause, a waiter would have made the pool connect.
    assert_eq!(riprap.connections_to(&db), 0);
    client.assert_nothing_received().await;
    riprap.command("/resume").await;
    assert_eq!(client.reply().await.value(), "1");
}

#[tokio::test]
async fn held_statements_and_logins_outlast_their_deadlines() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "").await;
    let mut client = db.via(&riprap).wire().await;
    riprap.command("/pause").await;
    // It must also be enough for the connects that follow the pause.
    let deadline = Duration::from_secs(4);
    riprap.reload(&format!("connect_timeout = '{deadline:?}'\noutage_timeout = '100ms'")).await;
    client.start("SELECT 1").await;
    // A new startup parameter must be checked by the server.
    let mut new_client = db.via(&riprap).param("work_mem", "5MB").pipeline(&[]).await;
    riprap.wait_out(deadline).await;
    client.assert_nothing_received().await;
    riprap.command("/resume").await;
    assert_eq!(client.reply().await.value(), "1");
    new_client.reply().await.ok();
    assert_eq!(new_client.value("SHOW work_mem").await, "5MB");
}

#[tokio::test]
async fn a_pause_ends_by_itself() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "").await;
    let mut client = db.via(&riprap).wire().await;
    riprap.command("/pause?for=2s").await;
    assert_eq!(client.value("SELECT 1").await, "1");
    riprap.wait_for_log(&["the pause ran out"]).await;
}

#[tokio::test]
async fn a_pinned_client_is_held_too_and_keeps_its_session() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "").await;
    let mut client = db.via(&riprap).wire().await;
    db.run("CREATE TABLE resumed ()").await;
    client.run("CREATE TEMP TABLE mine AS SELECT 7 AS n").await;
    client.run("BEGIN; TABLE mine").await;
    tokio::join!(riprap.command("/pause"), async {
        wait_until("the pause", async || riprap.status().await["state"] == "paused").await;
        client.run("TABLE mine").await;
        client.run("COMMIT").await;
    });
    client.start("SELECT n FROM mine WHERE EXISTS (TABLE resumed)").await;
    riprap.wait_until_idle().await;
    db.run("INSERT INTO resumed DEFAULT VALUES").await;
    riprap.command("/resume").await;
    assert_eq!(client.reply().await.value(), "7");
}

#[tokio::test]
async fn a_held_statement_can_be_cancelled_and_never_runs() {
    let db = Database::shared().await;
    db.run("CREATE TABLE t (n int)").await;
    let riprap = Riprap::start(&db, "").await;
    let mut client = db.via(&riprap).wire().await;
    riprap.command("/pause").await;
    client.start("INSERT INTO t VALUES (1)").await;
    riprap.wait_for_waiters(1).await;
    client.cancel().await;
    client.reply().await.assert_error("57014");
    riprap.command("/resume").await;
    assert_eq!(client.value("SELECT count(*) FROM t").await, "0");
}

#[tokio::test]
async fn a_pause_of_one_database_holds_no_other_and_outlasts_a_restart() {
    let mut server = Postgres::new().await;
    let (paused, other) = (server.database().await, server.database().await);
    writers::create_table(&paused).await;
    let riprap = Riprap::start(&paused, "max_connections = 4").await;
    let mut load = writers::start(paused.via(&riprap).wires(8).await);
    let mut holder = other.via(&riprap).wire().await;
    holder.hold_connection().await;
    load.wait_for_progress().await;

    let report = riprap.command(&format!("/pause?database={}", paused.name)).await;
    assert_eq!(
        (&report["state"], &report["paused_databases"][0]["database"]),
        (&"serving".into(), &paused.name.clone().into())
    );
    assert_eq!(paused.backends().await, 0);
    holder.run("COMMIT").await;
    server.restart().await;
    other.via(&riprap).wire().await.assert_usable().await;
    holder.assert_usable().await;
    riprap.command(&format!("/resume?database={}", other.name)).await;
    riprap.wait_for_waiters(8).await;
    assert_eq!(paused.backends().await, 0);

    riprap.command(&format!("/resume?database={}", paused.name)).await;
    load.wait_for_progress().await;
    assert_eq!(writers::verify(&paused, &load.finish().await.concat()).await, 0);
}

#[tokio::test]
async fn a_paused_database_can_be_renamed_and_its_clients_outlast_their_deadlines() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "").await;
    let mut client = db.via(&riprap).wire().await;
    client.assert_usable().await;
    riprap.command(&format!("/pause?database={}", db.name)).await;
    let deadline = Duration::from_secs(4);
    riprap.reload(&format!("connect_timeout = '{deadline:?}'\noutage_timeout = '100ms'")).await;
    let mut admin = Database::shared().await.admin().await;
    admin.run(format!("ALTER DATABASE {0} RENAME TO {0}_away", db.name)).await;
    client.start("SELECT 1").await;
    let mut new_client = db.via(&riprap).param("work_mem", "5MB").pipeline(&[]).await;
    riprap.wait_out(deadline).await;
    client.assert_nothing_received().await;
    admin.run(format!("ALTER DATABASE {0}_away RENAME TO {0}", db.name)).await;
    // It ends every pause.
    riprap.command("/resume").await;
    assert_eq!(client.reply().await.value(), "1");
    new_client.reply().await.ok();
    assert_eq!(riprap.request("POST", "/pause?database=").await.0, 400);
}
