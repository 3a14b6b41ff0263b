//! A new password and the end of every backend put a role's clients out together. Neither does so alone.

use futures_util::future::join_all;

use super::{Fixture, assert_out, warm_client, warm_up};
use crate::harness::{Database, Postgres, Riprap, within};

#[tokio::test]
async fn a_client_is_out_although_the_pool_has_the_new_password() {
    Fixture::each(async |fixture| {
        let Fixture { db, riprap, .. } = &fixture;
        let mut old_clients = warm_up(db, riprap, 2).await;
        let changed = fixture.change_password("second").await;
        db.terminate_backends().await;
        let mut second = warm_client(&changed, riprap).await;
        for client in &mut old_clients {
            assert_out(client, &["57P01"]).await;
        }

        // This time the pool learns the password first.
        let mut third = warm_client(&fixture.change_password("third").await, riprap).await;
        second.assert_usable().await;
        db.terminate_backends().await;
        assert_out(&mut second, &["57P01"]).await;
        third.assert_usable().await;
    })
    .await;
}

#[tokio::test]
async fn a_client_stays_while_riprap_replaces_the_backends_itself() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "").await;
    let mut old_client = warm_client(&db, &riprap).await;
    db.alter_role("PASSWORD 'other'").await;
    db.via(&riprap).password("other").wire().await;
    riprap
        .with_setting("server_idle_timeout = '50ms'", async {
            old_client.assert_usable().await;
            db.wait_for_backends(0, "true").await;
        })
        .await;
    old_client.assert_usable().await;
}

#[tokio::test]
async fn a_client_stays_if_only_some_backends_are_terminated() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "").await;
    let mut old_client = warm_up(&db, &riprap, 2).await.remove(0);
    db.alter_role("PASSWORD 'other'").await;
    db.via(&riprap).password("other").wire().await;
    let pid = old_client.backend().await;
    db.admin().await.run(format!("SELECT pg_terminate_backend({pid})")).await;
    db.wait_for_backends(0, &format!("pid = {pid}")).await;
    old_client.assert_usable().await;
}

#[tokio::test]
async fn a_client_stays_if_the_password_changes_after_the_pool_has_recovered() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "").await;
    let mut old_client = warm_client(&db, &riprap).await;
    db.terminate_backends().await;
    old_client.assert_usable().await;
    db.alter_role("PASSWORD 'other'").await;
    db.via(&riprap).password("other").wire().await.assert_usable().await;
    old_client.assert_usable().await;
}

#[tokio::test]
async fn the_change_may_commit_after_the_backends_have_gone() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "").await;
    let mut old_client = warm_client(&db, &riprap).await;
    let mut admin = db.admin().await;
    admin.run(format!("BEGIN; ALTER ROLE {} PASSWORD 'other'", db.user)).await;
    db.terminate_backends().await;
    // riprap probes the server with the old password, which is still good.
    riprap.wait_out(std::time::Duration::from_millis(200)).await;
    admin.run("COMMIT").await;
    db.via(&riprap).password("other").wire().await.assert_usable().await;
    assert_out(&mut old_client, &["57P01"]).await;
}

#[tokio::test]
async fn a_read_that_was_terminated_is_not_run_again_for_a_client_that_is_out() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "").await;
    let mut old_client = db.via(&riprap).wire().await;
    old_client.start("SELECT pg_sleep(600)").await;
    db.wait_for_sleeper().await;
    db.alter_role("PASSWORD 'other'").await;
    db.via(&riprap).password("other").wire().await.assert_usable().await;
    db.terminate_backends().await;
    old_client.until('E').await;
    // The error for the lost read may come first.
    old_client.start("SELECT 1").await;
    assert!(!old_client.until_closed().await.tags().contains('D'));
}

#[tokio::test]
async fn busy_clients_and_listeners_are_out_too() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "max_connections = 4").await;
    let mut listener = db.via(&riprap).wire().await;
    listener.run("LISTEN a").await;
    // Each backend is then older than the list of those to terminate.
    let mut old_clients = warm_up(&db, &riprap, 3).await;
    old_clients.extend(db.via(&riprap).wires(5).await);
    db.alter_role("PASSWORD 'other'").await;
    let mut new_client = db.via(&riprap).password("other").wire().await;
    let work = old_clients.iter_mut().map(async |client| {
        loop {
            client.start("SELECT 1").await;
            while client.next().await?.tag != 'Z' {}
        }
    });
    let (_, ()): (Vec<Option<()>>, _) =
        tokio::join!(within("the clients to end", join_all(work)), db.terminate_backends());
    listener.until_closed().await.assert_fatal("08006");
    new_client.assert_usable().await;
}

#[tokio::test]
async fn a_restart_ends_only_the_clients_with_an_old_password() {
    let mut server = Postgres::new().await;
    let db = server.database().await;
    let riprap = Riprap::start(&db, "").await;
    let mut old_client = warm_client(&db, &riprap).await;
    db.alter_role("PASSWORD 'other'").await;
    let mut new_client = db.via(&riprap).password("other").wire().await;
    server.restart().await;
    new_client.assert_usable().await;
    assert_out(&mut old_client, &["57P01"]).await;
}
