//! Sixteen busy clients, and a server that is killed twice, loses a backend and is restarted.

use std::collections::HashMap;

use crate::harness::frontend::*;
use crate::harness::{Database, Postgres, Riprap, Wire};

use super::load::Load;

const SETTINGS: &str = "max_connections = 8\nconnect_timeout = '1m'";

async fn sixteen_clients(db: &Database, riprap: &Riprap) -> Vec<Wire> {
    let mut clients = Vec::new();
    for _ in 0..16 {
        clients.push(db.via(riprap).wire().await);
    }
    clients
}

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
    let load = Load::start(sixteen_clients(&db, &riprap).await, async |n, mut client, pace| {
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

/// Writes both halves of `id` in one of four styles, and returns the SQLSTATE if that fails.
async fn write(client: &mut Wire, style: u32, id: &str) -> Option<String> {
    let half = |half| format!("INSERT INTO halves SELECT '{id}', {half} FROM pg_sleep(0.002)");
    let requests = match style % 4 {
        0 => vec![query(format!("{}; {}", half(1), half(2)))],
        1 => vec![[statement(half(1)), statement(half(2)), sync()].concat()],
        2 => ["BEGIN", &half(1), &half(2), "COMMIT"].map(query).into(),
        _ => ["BEGIN", &half(1), &half(2), "COMMIT"].map(|sql| [statement(sql), sync()].concat()).into(),
    };
    for request in requests {
        let reply = client.request([request]).await;
        if let Some(code) = reply.code() {
            if reply.status() != 'I' {
                client.run("ROLLBACK").await;
            }
            return Some(code);
        }
    }
    None
}

#[tokio::test]
async fn writers_are_told_the_truth_and_stay_connected() {
    let mut server = Postgres::new().await;
    let db = server.database().await;
    db.run("CREATE TABLE halves (id text, half int)").await;
    let riprap = Riprap::start(&db, SETTINGS).await;
    let load = Load::start(sixteen_clients(&db, &riprap).await, async |n, mut client, pace| {
        let mut outcomes = Vec::new();
        while pace.goes_on() {
            let id = format!("{n}-{}", outcomes.len());
            let failure = write(&mut client, n, &id).await;
            if failure.is_none() {
                pace.succeeded();
            }
            outcomes.push((id, failure));
        }
        outcomes
    });
    let outcomes = torment(&mut server, load).await.concat();

    let table = db.admin().await.run("SELECT id, array_agg(half ORDER BY half) FROM halves GROUP BY id").await.rows();
    let table: HashMap<_, _> = table.iter().map(|row| (&row[0], row[1].as_str())).collect();
    for (id, failure) in &outcomes {
        match (failure.as_deref(), table.get(id).copied()) {
            (None | Some("08R07"), Some("{1,2}")) | (Some("40001" | "08R07"), None) => {}
            (told, stored) => panic!("{id} was told {told:?}, and the table holds {stored:?}"),
        }
    }
    assert!(outcomes.iter().any(|(_, failure)| failure.is_some()), "the crashes hit no write");
}
