//! Sixteen busy clients, and a server that is killed twice, loses a backend and is restarted.

use crate::harness::frontend::*;
use crate::harness::{Load, Postgres, Riprap, halves};

const SETTINGS: &str = "max_connections = 8\nconnect_timeout = '1m'";

async fn torment<T: Send + 'static>(server: &mut Postgres, mut load: Load<T>) -> Vec<T> {
    for _ in 0..2 {
        load.progress().await;
        server.crash().await;
        server.start().await;
    }
    load.progress().await;
    server.crash_a_backend().await;
    load.progress().await;
    server.restart().await;
    load.progress().await;
    load.finish().await
}

#[tokio::test]
async fn readers_see_no_error_at_all() {
    let mut server = Postgres::new().await;
    let db = server.database().await;
    db.run("CREATE TABLE squares AS SELECT n, n * n AS square FROM generate_series(0, 15) n").await;
    let riprap = Riprap::start(&db, SETTINGS).await;
    let load = Load::start(db.via(&riprap).wires(16).await, async |n, mut client, pace| {
        let read = format!("SELECT square FROM squares, pg_sleep(0.005) WHERE n = {n}");
        client.request([parse("read", &read), sync()]).await.ok();
        let request = match n % 3 {
            0 => query(read),
            1 => [statement(read), sync()].concat(),
            _ => [bind("", "read", &[]), execute(""), sync()].concat(),
        };
        let expected = client.request([&request]).await;
        assert_eq!(expected.value(), (n * n).to_string());
        while pace.goes_on() {
            assert_eq!(client.request([&request]).await, expected);
            pace.succeeded();
        }
    });
    torment(&mut server, load).await;
}

#[tokio::test]
async fn writers_are_told_the_truth_and_stay_connected() {
    let mut server = Postgres::new().await;
    let db = server.database().await;
    halves::create(&db).await;
    let riprap = Riprap::start(&db, SETTINGS).await;
    let load = halves::writers(db.via(&riprap).wires(16).await);
    let outcomes = torment(&mut server, load).await.concat();
    assert_ne!(halves::audit(&db, &outcomes).await, 0, "the crashes hit no write");
}
