//! In `session` mode a client has one server connection for life, and leaves nothing on it.

use super::SHORT_WAIT;
use crate::harness::{Database, Riprap};

const ONE_SESSION: &str = "mode = 'session'\nmax_connections = 1\n";

#[tokio::test]
async fn a_client_keeps_its_connection_until_it_leaves() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, ONE_SESSION).await;
    let mut a = db.via(&riprap).wire().await;
    let backend = a.backend().await;
    let login = db.via(&riprap);
    let b = tokio::spawn(async move { login.wire().await.backend().await });
    riprap.wait_for_waiters(1).await;

    a.run("DISCARD ALL").await;
    assert_eq!(a.backend().await, backend);
    assert!(!b.is_finished());
    drop(a);
    assert_eq!(b.await.unwrap(), backend);
}

#[tokio::test]
async fn the_next_client_finds_nothing_of_the_last() {
    let (db, other) = (Database::shared().await, Database::shared().await);
    db.admin().await.run(format!("GRANT {} TO {}", other.user, db.user)).await;
    db.run("CREATE FUNCTION hidden() RETURNS text LANGUAGE sql AS $$SELECT set_config('work_mem', '7MB', false)$$")
        .await;
    let riprap = Riprap::start(&db, ONE_SESSION).await;
    let state = "SELECT user, current_setting('work_mem'), current_setting('application_name'),
        current_setting('lock_timeout'), to_regclass('pg_temp.scratch'),
        (SELECT count(*) FROM pg_prepared_statements), (SELECT count(*) FROM pg_listening_channels()),
        (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())";
    let fresh = db.via(&riprap).wire().await.run(state).await;

    for ending in ["SELECT 1", "BEGIN; SELECT 1", "BEGIN; SELECT 1 / 0"] {
        let mut a = db.via(&riprap).param("application_name", "first").wire().await;
        a.run("SELECT hidden(), pg_advisory_lock(1); CREATE TEMP TABLE scratch (); LISTEN news").await;
        a.run(format!("PREPARE p AS SELECT 1; SET lock_timeout = 0; SET ROLE {}", other.user)).await;
        a.query(ending).await;
        drop(a);
        assert_eq!(db.via(&riprap).wire().await.run(state).await, fresh, "after {ending}");
    }
}

#[tokio::test]
async fn the_bounds_still_apply() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, &format!("{ONE_SESSION}query_timeout = '1s'")).await;
    let mut client = db.via(&riprap).wire().await;
    client.query("SELECT pg_sleep(60)").await.assert_signal("57014", "transaction", "query_timeout");
    client.assert_usable().await;
}

#[tokio::test]
async fn a_client_beyond_the_pool_fails_at_the_deadline() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, ONE_SESSION).await;
    let (mut first, mut late) = (db.via(&riprap).wire().await, db.via(&riprap).wire().await);
    first.assert_usable().await;
    riprap.with_setting(SHORT_WAIT, late.query("SELECT 1")).await.assert_signal("53300", "statement", "pool_timeout");
    drop(first);
    late.assert_usable().await;
}
