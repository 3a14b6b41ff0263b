//! The first route that matches a client's database and user overrides servers, mode and bounds.

use crate::harness::{Database, Postgres, Riprap};

#[tokio::test]
async fn the_first_matching_route_sets_the_bounds() {
    let (reports, jobs, other) = (Database::shared().await, Database::shared().await, Database::shared().await);
    let settings = format!(
        "lock_timeout = '4s'
         routes = [
             {{ database = '{}', user = '*', query_timeout = '10m' }},
             {{ user = '{}', query_timeout = 0, lock_timeout = '5s' }},
         ]",
        reports.name, jobs.user
    );
    let riprap = Riprap::start(&reports, &settings).await;
    for (login, expected) in [
        (reports.via(&riprap), "10min 4s"),
        (jobs.via(&riprap).database(&reports.name), "10min 4s"),
        (jobs.via(&riprap), "0 5s"),
        (other.via(&riprap), "30s 4s"),
    ] {
        let show = "SELECT current_setting('statement_timeout') || ' ' || current_setting('lock_timeout')";
        assert_eq!(login.wire().await.value(show).await, expected);
    }
}

#[tokio::test]
async fn a_route_sets_the_mode_and_the_pools_size() {
    let db = Database::shared().await;
    let route = format!("[[postgres.routes]]\ndatabase = '{}'\nmode = 'session'\nmax_connections = 2", db.name);
    let riprap = Riprap::start(&db, &format!("max_connections = 1\n{route}")).await;
    let (mut a, mut b) = (db.via(&riprap).wire().await, db.via(&riprap).wire().await);
    assert_ne!(a.backend().await, b.backend().await);
}

#[tokio::test]
async fn a_routes_cluster_has_its_own_outages() {
    let mut server = Postgres::new().await;
    let (near, far) = (Database::shared().await, server.database().await);
    let route = format!(
        "[[postgres.routes]]\ndatabase = '{}'\nservers = ['{}']\noutage_timeout = '100ms'",
        far.name, far.address
    );
    let riprap = Riprap::start(&near, &route).await;
    let (mut a, mut b) = (near.via(&riprap).wire().await, far.via(&riprap).wire().await);
    assert_eq!(b.value("SHOW port").await, far.address.port().to_string());

    server.stop().await;
    b.query("SELECT 1").await.assert_signal("08001", "statement", "unavailable");
    assert_eq!(a.value("SHOW port").await, near.address.port().to_string());
}
