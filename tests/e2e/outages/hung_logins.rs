//! Logins that hang in one database leave the others alone.

use crate::harness::{Database, Postgres, Riprap, Wire};

/// Until the connection returned is dropped, logins to `db` wait for a lock.
async fn lock_database(db: &Database) -> Wire {
    db.terminate_backends().await;
    let mut holder = Postgres::shared().await.admin().await;
    holder.run(format!("BEGIN; ALTER DATABASE {0} RENAME TO {0}_renamed", db.name)).await;
    holder
}

async fn hung_logins(db: &Database) -> usize {
    let oid = format!("(SELECT oid FROM pg_database WHERE datname = '{}')", db.name);
    let sql = format!("SELECT count(*) FROM pg_locks WHERE NOT granted AND objid = {oid}");
    Postgres::shared().await.admin().await.value(sql).await.parse().unwrap()
}

#[tokio::test]
async fn they_open_no_breaker_take_no_shared_cap_and_do_not_pile_up() {
    let (locked, other) = (Database::shared().await, Database::shared().await);
    let settings = "max_total_connections = 2\noutage_timeout = '100ms'\nserver_tls.mode = 'disable'";
    let riprap = Riprap::start(&locked, settings).await;
    let (mut clients, mut bystander) = (locked.via(&riprap).wires(4).await, other.via(&riprap).wire().await);
    let holder = lock_database(&locked).await;

    riprap.reload(&format!("{settings}\nconnect_timeout = '4s'")).await;
    for _ in 0..2 {
        for client in &mut clients {
            client.start("SELECT 1").await;
        }
        // Each has other startup parameters, and so needs a login of its own.
        let login = |size: usize| locked.via(&riprap).param("work_mem", &format!("{size}MB"));
        let logins = (1..5).map(async |size| login(size).refusal().await.assert_fatal("57P03").code());
        futures_util::future::join_all(logins).await;
        bystander.assert_usable().await;
        for client in &mut clients {
            client.reply().await.assert_signal("08001", "statement", "unavailable");
        }
    }
    assert!(riprap.events("connection_failed").is_empty());
    riprap.wait_for_log(&["logins hang", &locked.name]).await;
    // Two of the pool's, two that were given up, and one after the first pause.
    assert!((3..=5).contains(&hung_logins(&locked).await));

    drop(holder);
    clients[0].assert_usable().await;
}
