//! SIGTERM lets open transactions finish, and tells every client the truth.

use tokio::net::TcpStream;

use crate::harness::{Database, Riprap, wait_until};

async fn start(settings: &str) -> (Database, Riprap) {
    let db = Database::shared().await;
    db.run("CREATE TABLE t (n int)").await;
    let riprap = Riprap::start(&db, settings).await;
    (db, riprap)
}

#[tokio::test]
async fn a_transaction_finishes_and_idle_clients_get_57p01() {
    let (db, mut riprap) = start("").await;
    let [mut idle, mut pinned, mut busy] = db.via(&riprap).wires(3).await.try_into().ok().unwrap();
    pinned.run("LISTEN news").await;
    busy.run("BEGIN; INSERT INTO t VALUES (1)").await;
    riprap.terminate().await;
    for client in [&mut idle, &mut pinned] {
        client.until_closed().await.assert_fatal("57P01").assert_signal("57P01", "connection", "shutdown");
    }
    wait_until("the port to close", async || TcpStream::connect(riprap.address).await.is_err()).await;
    assert_eq!((riprap.get("/readyz").await.0, riprap.get("/healthz").await.0), (503, 200));

    busy.run("INSERT INTO t VALUES (2)").await;
    assert_eq!(busy.run("COMMIT").await.commands(), ["COMMIT"]);
    busy.until_closed().await.assert_fatal("57P01");
    riprap.exits_cleanly().await;
    assert_eq!(db.value("SELECT count(*) FROM t").await, "2");
}

#[tokio::test]
async fn a_statement_that_waits_in_the_pool_is_served() {
    let (db, mut riprap) = start("max_connections = 1").await;
    let [mut holder, mut waiter] = db.via(&riprap).wires(2).await.try_into().ok().unwrap();
    holder.hold_connection().await;
    waiter.start("INSERT INTO t VALUES (1)").await;
    riprap.wait_for_waiters(1).await;
    riprap.terminate().await;
    holder.run("COMMIT").await;
    assert_eq!(waiter.reply().await.commands(), ["INSERT 0 1"]);
    riprap.exits_cleanly().await;
}

#[tokio::test]
async fn it_serves_on_for_shutdown_delay_while_it_is_not_ready() {
    let (db, mut riprap) = start("[runtime]\nshutdown_delay = '10m'").await;
    riprap.terminate().await;
    wait_until("/readyz to fail", async || riprap.get("/readyz").await.0 == 503).await;
    db.via(&riprap).wire().await.assert_usable().await;
}

#[tokio::test]
async fn at_shutdown_timeout_each_client_is_told_what_is_known() {
    let (db, mut riprap) = start("[runtime]\nshutdown_timeout = '200ms'").await;
    let [mut open, mut running] = db.via(&riprap).wires(2).await.try_into().ok().unwrap();
    open.run("BEGIN; INSERT INTO t VALUES (1)").await;
    running.start("BEGIN; INSERT INTO t SELECT 2 FROM pg_sleep(600); COMMIT").await;
    db.wait_for_sleeper().await;
    riprap.terminate().await;
    open.until_closed().await.assert_signal("57P01", "connection", "shutdown");
    running.until_closed().await.assert_signal("08R07", "unknown", "shutdown");
    riprap.exits_cleanly().await;
    db.wait_for_backends(0, "true").await;
    assert_eq!(db.value("SELECT count(*) FROM t").await, "0");
}
