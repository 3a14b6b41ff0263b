//! Only the clients that need it pay for having their session followed.

use std::time::Instant;

use super::fixture::Fixture;
use crate::harness::{Postgres, Riprap};

#[tokio::test]
async fn the_server_runs_nothing_extra_for_clients_that_change_no_session() {
    let server = Postgres::with("log_statement = all").await;
    let db = server.database().await;
    let riprap = Riprap::start(&db, "max_connections = 1").await;
    let login = db.via(&riprap).param("application_name", "same");
    let mut clients = [login.wire().await, login.wire().await];
    let count = |text| server.log().matches(text).count();
    let surveys = || count("statement: SET LOCAL statement_timeout = '4s'");
    let logged = || count("LOG:  statement:") + count("LOG:  execute") - surveys();
    let start = Instant::now();
    clients[0].run("SELECT 1").await;
    let (before, surveys_before) = (logged(), surveys());
    let statements = [
        "SELECT 1",
        "BEGIN",
        "SET LOCAL app.tenant = 'a'",
        "SET TRANSACTION READ ONLY",
        "SELECT set_config('app.' || 'user', 'u', true)",
        "COMMIT",
    ];
    for client in &mut clients {
        for sql in statements {
            client.run(sql).await;
        }
        for sql in statements {
            client.extended(sql).await.ok();
        }
    }
    clients[0].run("SELECT 1").await;
    assert_eq!(logged() - before, 4 * statements.len() + 1, "{}", server.log());
    // A survey is current for a second, and takes up to two queries.
    assert!(surveys() - surveys_before <= 2 * start.elapsed().as_secs() as usize, "{}", server.log());
}

#[tokio::test]
async fn a_client_gets_the_connection_that_already_has_its_settings() {
    let fixture = Fixture::pool_of(2).await;
    let (mut a, mut b) = (fixture.client().await, fixture.client().await);
    a.run("BEGIN; SET app.tenant = 'a'").await;
    b.run("BEGIN; SET app.tenant = 'b'").await;
    let own = [a.backend().await, b.backend().await];
    a.run("COMMIT").await;
    b.run("COMMIT").await;
    for _ in 0..5 {
        assert_eq!([a.backend().await, b.backend().await], own);
    }
}
