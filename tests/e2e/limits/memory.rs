//! `postgres.max_memory`: clients that each stay within their own limits, and together ask for more than riprap may have.

use futures_util::future::join_all;

use super::capped;
use crate::harness::frontend::*;
use crate::harness::{Database, Reply, Riprap, Wire, eventually, wait_until};

const MIB: usize = 1 << 20;

async fn start(limit: &str, settings: &str) -> (Database, Riprap, Wire) {
    let db = Database::shared().await;
    let riprap = capped(Riprap::start(&db, &format!("max_memory = '{limit}'\n{settings}")).await);
    let other_client = db.via(&riprap).wire().await;
    (db, riprap, other_client)
}

async fn wait_for_use(riprap: &Riprap, bytes: std::ops::RangeInclusive<usize>) {
    let used = async || riprap.status().await["postgres"]["memory_bytes"].as_u64().unwrap() as usize;
    wait_until(&format!("{bytes:?} bytes in use"), async || bytes.contains(&used().await)).await;
}

fn assert_out_of_memory(reply: &Reply) {
    let error = reply.assert_fatal("53200").assert_signal("53200", "connection", "out_of_memory").error();
    assert!(error.message().contains("postgres.max_memory"), "{error:?}");
}

/// Reads the answer to a request, and says whether the client is still there.
async fn survives(client: &mut Wire) -> bool {
    let mut reply = Reply::default();
    while let Some(message) = client.next().await {
        if message.tag == 'Z' {
            reply.ok();
            return true;
        }
        reply.0.push(message);
    }
    assert_out_of_memory(&reply);
    false
}

/// Has the client prepare up to `count` statements of 1 MB, and says whether it is still there.
async fn prepare(client: &mut Wire, count: usize) -> bool {
    for n in 0..count {
        // A comment is the quickest text to scan.
        client.send([parse(&format!("s{n}"), format!("SELECT {n} --{}", "x".repeat(1_000_000))), sync()]).await;
        if !survives(client).await {
            return false;
        }
    }
    true
}

#[tokio::test]
async fn statements_of_many_clients_stay_under_a_cap_that_they_would_exceed() {
    let (db, riprap, mut other_client) = start("32MiB", "").await;
    let mut clients = db.via(&riprap).wires(21).await;
    // riprap parses this itself, which is quicker.
    let sql = format!("COMMIT --{}", "x".repeat(1_000_000));
    let hoard = Vec::from_iter((0..10).map(|n| parse(&format!("s{n}"), &sql)).chain([sync()]));
    for group in clients.chunks_mut(3) {
        let hoard = async |client: &mut Wire| {
            client.send(&hoard).await;
            survives(client).await
        };
        join_all(group.iter_mut().map(hoard)).await;
    }
    wait_for_use(&riprap, 10_000_000..=32 * MIB).await;
    other_client.assert_usable().await;
    drop(clients);
    wait_for_use(&riprap, 0..=0).await;
}

#[tokio::test]
async fn the_client_that_holds_most_is_ended_even_if_it_is_idle_and_operators_see_it() {
    let (db, riprap, mut growing) = start("8MiB", "").await;
    let mut idle = db.via(&riprap).wire().await;
    assert!(prepare(&mut idle, 6).await);
    wait_for_use(&riprap, 6_000_000..=6_100_000).await;
    riprap.wait_for_metric("riprap_postgres_max_memory_bytes", &[], (8 * MIB) as f64).await;
    let gauge = async || riprap.metrics().await.sum("riprap_postgres_memory_bytes", &[]);
    wait_until("the gauge", async || (6e6..6.1e6).contains(&gauge().await)).await;

    assert!(prepare(&mut growing, 3).await);
    let event = riprap.wait_for_event("error").await.to_string();
    assert!(event.contains("postgres.max_memory") && event.contains(&db.name), "{event}");
    riprap.wait_for_metric("riprap_postgres_memory_closes_total", &[], 1.0).await;
    wait_for_use(&riprap, 3_000_000..=3_100_000).await;
    idle.assert_nothing_received().await;
    idle.start("SELECT 1").await;
    assert_out_of_memory(&idle.until_closed().await);
    assert_eq!(growing.request([bind("", "s2", &[]), execute(""), sync()]).await.value(), "2");
}

#[tokio::test]
async fn a_reload_lowers_the_limit_at_once_and_the_open_transaction_is_rolled_back() {
    let (db, riprap, mut other_client) = start("8MiB", "max_connections = 1").await;
    db.run("CREATE TABLE t (n int)").await;
    let mut client = db.via(&riprap).wire().await;
    client.run("BEGIN; INSERT INTO t VALUES (1)").await;
    assert!(prepare(&mut client, 3).await);
    riprap.reload("max_memory = '2MiB'\nmax_connections = 1").await;
    assert_eq!(other_client.value("SELECT count(*) FROM t").await, "0");
    client.start("COMMIT").await;
    assert_out_of_memory(&client.until_closed().await);
}

#[tokio::test]
async fn settings_count_and_do_not_stay_behind_on_idle_connections() {
    let (db, riprap, mut other_client) = start("4MiB", "").await;
    let mut clients = db.via(&riprap).wires(20).await;
    for client in &mut clients {
        client.start("SELECT set_config('app.blob', repeat('x', 400000), false) IS NULL").await;
        survives(client).await;
    }
    wait_for_use(&riprap, 2 * MIB..=4 * MIB).await;
    assert!(riprap.metrics().await.sum("riprap_postgres_memory_closes_total", &[]) >= 10.0);
    drop(clients);
    wait_for_use(&riprap, 0..=0).await;
    other_client.assert_usable().await;
}

#[tokio::test]
async fn startup_parameters_count() {
    let (db, riprap, mut other_client) = start("512KiB", "").await;
    let (login, mut clients) = (db.via(&riprap).param("app.blob", &"x".repeat(9000)), Vec::new());
    for _ in 0..80 {
        clients.push(login.wire().await);
    }
    riprap.wait_for_event("error").await;
    wait_for_use(&riprap, MIB / 4..=MIB / 2).await;
    // At the limit, a running query's buffers would be more than any of these holds.
    drop(clients);
    wait_for_use(&riprap, 0..=MIB / 4).await;
    other_client.assert_usable().await;
}

#[tokio::test]
async fn waiting_requests_count_and_those_that_are_refused_do_not_run() {
    let (db, riprap, mut holder) = start("16MiB", "max_connections = 1\nconnect_timeout = '10m'").await;
    db.run("CREATE TABLE t (n int)").await;
    holder.hold_connection().await;
    let mut clients = db.via(&riprap).wires(220).await;
    let insert = format!("INSERT INTO t VALUES (1) --{}", "x".repeat(1_000_000));
    join_all(clients.iter_mut().map(|client| client.start(&insert))).await;
    riprap.wait_until_idle().await;
    wait_for_use(&riprap, 8 * MIB..=16 * MIB).await;
    holder.run("COMMIT").await;
    let served = join_all(clients.iter_mut().map(survives)).await.into_iter().filter(|served| *served).count();
    assert!((4..=16).contains(&served), "{served}");
    assert_eq!(holder.value("SELECT count(*) FROM t").await, served.to_string());
}

#[tokio::test]
async fn a_listener_that_does_not_read_is_ended_and_one_that_reads_hears_everything() {
    let (db, riprap, mut reader) = start("4MiB", "").await;
    let (mut stuck, mut notifier) = (db.via(&riprap).wire().await, db.direct().wire().await);
    reader.run("LISTEN c").await;
    stuck.run("LISTEN c").await;
    // A client gets no notification inside a transaction.
    stuck.hold_connection().await;
    for _ in 0..10 {
        notifier.run("SELECT pg_notify('c', n || repeat('x', 7000)) FROM generate_series(1, 100) n").await;
        for _ in 0..100 {
            reader.until('A').await;
        }
    }
    assert_out_of_memory(&stuck.until_closed().await);
    wait_for_use(&riprap, 0..=0).await;
}

#[tokio::test]
async fn listeners_that_end_their_transactions_together_do_not_each_get_a_copy_of_the_backlog() {
    let (db, riprap, mut reader) = start("16MiB", "").await;
    let mut listeners = db.via(&riprap).wires(6).await;
    reader.run("LISTEN c").await;
    for listener in &mut listeners {
        listener.run("LISTEN c").await;
        listener.hold_connection().await;
    }
    db.run("SELECT pg_notify('c', n || repeat('x', 7000)) FROM generate_series(1, 1000) n").await;
    let hear_all = async |listener: &mut Wire| {
        for _ in 0..1000 {
            listener.until('A').await;
        }
    };
    hear_all(&mut reader).await;
    wait_for_use(&riprap, 7_000_000..=8_000_000).await;
    join_all(listeners.iter_mut().map(|listener| listener.start("COMMIT"))).await;
    riprap.wait_until_idle().await;
    assert!(riprap.events("error").is_empty());
    join_all(listeners.iter_mut().map(hear_all)).await;
}

#[tokio::test]
async fn unread_replies_count() {
    let (db, riprap, mut other_client) = start("8MiB", "").await;
    let mut client = db.via(&riprap).wire().await;
    client.start("SELECT repeat('x', 1000) FROM generate_series(1, 100000)").await;
    riprap.wait_for_backpressure().await;
    wait_for_use(&riprap, 4096..=MIB).await;
    riprap.reload("max_memory = '2KiB'").await;
    riprap.wait_for_event("error").await;
    client.discard_until_closed().await;
    other_client.assert_usable().await;
}

#[tokio::test]
async fn large_passwords_of_pending_logins_keep_no_ordinary_login_out() {
    let (db, riprap, _) = start("4MiB", "connect_timeout = '10m'").await;
    let login = db.via(&riprap);
    let mut pending = Vec::new();
    for _ in 0..4 {
        let mut client = Wire::open(riprap.address).await;
        client.send([login.startup()]).await;
        client.until('R').await;
        client.send([&frame(b'p', vec![b'x'; 60_000])[..100]]).await;
        pending.push(client);
    }
    wait_for_use(&riprap, 240_000..=250_000).await;
    let large = db.via(&riprap).password(&"x".repeat(60_000));
    assert_out_of_memory(&large.refusal().await);
    login.wire().await.assert_usable().await;
    pending.clear();
    eventually("room", async || large.refusal().await.code().filter(|code| code != "53200")).await;
}
