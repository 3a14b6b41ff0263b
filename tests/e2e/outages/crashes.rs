//! Sixteen busy clients, and a server that is killed twice, loses a backend and is restarted.

use crate::harness::frontend::*;
use crate::harness::{Load, Postgres, Riprap, writers};

const SETTINGS: &str = "max_connections = 8\nconnect_timeout = '1m'";

async fn crash_and_restart<T: Send + 'static>(server: &mut Postgres, mut load: Load<T>) -> Vec<T> {
    for _ in 0..2 {
        load.wait_for_progress().await;
        server.crash().await;
        server.start().await;
    }
    load.wait_for_progress().await;
    server.crash_a_backend().await;
    load.wait_for_progress().await;
    server.restart().await;
    load.wait_for_progress().await;
    load.finish().await
}

#[tokio::test]
async fn readers_see_no_error_at_all() {
    let mut server = Postgres::new().await;
    let db = server.database().await;
    db.run("CREATE TABLE squares AS SELECT n, n * n AS square FROM generate_series(0, 15) n").await;
    let riprap = Riprap::start(&db, SETTINGS).await;
    let load = Load::start(db.via(&riprap).wires(16).await, async |n, mut client, progress| {
        let read = format!("SELECT square FROM squares, pg_sleep(0.005) WHERE n = {n}");
        client.request([parse("read", &read), sync()]).await.ok();
        let request = match n % 3 {
            0 => query(read),
            1 => [statement(read), sync()].concat(),
            _ => [bind("", "read", &[]), execute(""), sync()].concat(),
        };
        let expected = client.request([&request]).await;
        assert_eq!(expected.value(), (n * n).to_string());
        while progress.is_running() {
            assert_eq!(client.request([&request]).await, expected);
            progress.succeeded();
        }
    });
    crash_and_restart(&mut server, load).await;
}

#[tokio::test]
async fn writers_see_no_error_at_all() {
    let mut server = Postgres::new().await;
    let db = server.database().await;
    writers::create_table(&db).await;
    let riprap = Riprap::start(&db, SETTINGS).await;
    let mut load = writers::start(db.via(&riprap).wires(16).await);
    for _ in 0..2 {
        load.wait_for_progress().await;
        server.crash().await;
        server.start().await;
    }
    load.wait_for_progress().await;
    let outcomes = load.finish().await.concat();
    let failures = writers::verify(&db, &outcomes).await;
    assert_eq!(failures, riprap.unprovable_commits(&db).await, "{}", riprap.status().await);
    assert!(riprap.metrics().await.sum("riprap_postgres_recoveries_total", &[("outcome", "replayed")]) > 0.0);
}

#[tokio::test]
async fn writers_that_are_not_replayed_are_told_the_truth_and_stay_connected() {
    let mut server = Postgres::new().await;
    let db = server.database().await;
    writers::create_table(&db).await;
    let riprap = Riprap::start(&db, &format!("{SETTINGS}\nreplay_transactions = false")).await;
    let load = writers::start(db.via(&riprap).wires(16).await);
    let outcomes = crash_and_restart(&mut server, load).await.concat();
    assert_ne!(writers::verify(&db, &outcomes).await, 0, "the crashes hit no write");
}
