//! `min_connections`.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::harness::{Database, Folder, Postgres, Riprap, eventually};

/// Waits until the pool has `count` idle connections, none of which is among `gone`, and gives their process ids.
async fn warm(db: &Database, riprap: &Riprap, count: usize, gone: &BTreeSet<String>) -> BTreeSet<String> {
    let sql = format!("SELECT pid FROM pg_stat_activity WHERE usename = '{}' AND application_name = ''", db.user);
    let mut admin = db.admin().await;
    eventually("a warm pool", async || {
        let is_idle =
            riprap.metrics().await.sum("riprap_postgres_server_connections", &[("state", "idle")]) == count as f64;
        let pids: BTreeSet<_> = admin.run(&sql).await.rows().concat().into_iter().collect();
        (is_idle && pids.len() == count && pids.is_disjoint(gone)).then_some(pids)
    })
    .await
}

#[tokio::test]
async fn a_pool_stays_warm_through_idle_timeouts_restarts_reloads_and_lifetimes_but_not_a_pause() {
    let mut server = Postgres::new().await;
    let db = server.database().await;
    let riprap = Riprap::start(&db, "min_connections = 3\nserver_idle_timeout = '100ms'").await;
    drop(db.via(&riprap).wire().await);
    let first = warm(&db, &riprap, 3, &BTreeSet::new()).await;
    riprap.wait_out(Duration::from_millis(100)).await;
    assert_eq!(warm(&db, &riprap, 3, &BTreeSet::new()).await, first);

    server.restart().await;
    let second = warm(&db, &riprap, 3, &first).await;

    riprap.command("/pause").await;
    riprap.wait_out(Duration::from_millis(100)).await;
    db.wait_for_backends(0, "true").await;
    riprap.command("/resume").await;
    warm(&db, &riprap, 3, &second).await;

    riprap.reload("min_connections = 1\nserver_lifetime = '1s'").await;
    let third = warm(&db, &riprap, 1, &BTreeSet::new()).await;
    warm(&db, &riprap, 1, &third).await;
}

#[tokio::test]
async fn a_pool_whose_password_riprap_knows_is_warm_before_its_first_client() {
    let (db, folder) = (Database::shared().await, Folder::new());
    let users = folder.write("users", format!("\"{}\" \"{}\"", db.user, db.password));
    let settings = format!(
        "auth = {{ method = 'scram', users_file = {users:?} }}
         routes = [{{ database = '{}', user = '{}', min_connections = 2 }}]",
        db.name, db.user
    );
    let riprap = Riprap::start(&db, &settings).await;
    let pids = warm(&db, &riprap, 2, &BTreeSet::new()).await;
    db.via(&riprap).password("wrong").refusal().await.assert_fatal("28P01");
    assert!(pids.contains(&db.via(&riprap).wire().await.backend().await));
}

#[tokio::test]
async fn a_warm_pool_gives_way_under_riprap_s_cap_and_under_the_servers() {
    for is_servers_cap in [false, true] {
        let db = Database::shared().await;
        let cap = if is_servers_cap { "" } else { "max_total_connections = 3" };
        let routes =
            format!("routes = [{{ database = 'warm', server_database = '{}', min_connections = 3 }}]", db.name);
        let riprap = Riprap::start(&db, &format!("{cap}\n{routes}")).await;
        drop(db.via(&riprap).database("warm").wire().await);
        warm(&db, &riprap, 3, &BTreeSet::new()).await;
        if is_servers_cap {
            db.alter_role("CONNECTION LIMIT 3").await;
        }
        let mut clients = db.via(&riprap).wires(3).await;
        for client in &mut clients {
            client.hold_connection().await;
        }
    }
}
