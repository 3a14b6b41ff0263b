//! How a pool gets its shared listening connection, and gives it back.

use std::time::Duration;

use super::{Fixture, SHARED_CONNECTION, hear};
use crate::harness::{Postgres, Riprap, Wire, wait_until};

#[tokio::test]
async fn the_connection_is_given_back_when_the_last_listener_leaves() {
    let fixture = Fixture::new("max_connections = 2").await;
    let (mut first, second) = (fixture.listener("a").await, fixture.listener("b").await);
    fixture.db.wait_for_backends(1, SHARED_CONNECTION).await;
    first.run("UNLISTEN a").await;
    drop(second);
    fixture.db.wait_for_backends(0, SHARED_CONNECTION).await;
    let mut clients = [first, fixture.client().await];
    for client in &mut clients {
        client.hold_connection().await;
        assert_eq!(client.value("SELECT count(*) FROM pg_listening_channels()").await, "0");
    }
}

/// Two clients that hold both connections of the pool in transactions.
async fn exhaust(fixture: &Fixture) -> [Wire; 2] {
    let mut clients = [fixture.client().await, fixture.client().await];
    for client in &mut clients {
        client.hold_connection().await;
    }
    clients
}

#[tokio::test]
async fn transactions_that_hold_every_connection_can_listen_and_the_pool_returns_to_its_cap() {
    let mut fixture = Fixture::new("max_connections = 2").await;
    let mut clients = exhaust(&fixture).await;
    for sql in ["LISTEN a", "COMMIT"] {
        for client in &mut clients {
            client.run(sql).await;
        }
    }
    fixture.db.wait_for_backends(2, "true").await;
    fixture.notifier.run("NOTIFY a, 'heard'").await;
    for client in &mut clients {
        assert_eq!(hear(client).await, "a:heard");
        client.assert_usable().await;
    }
    assert_eq!(fixture.db.backends().await, 2);
}

#[tokio::test]
async fn a_transaction_that_a_pause_waits_for_can_listen() {
    let mut fixture = Fixture::new("").await;
    let mut client = fixture.client().await;
    client.hold_connection().await;
    let mut idle = fixture.client().await;
    idle.assert_usable().await;
    let finish = async {
        // The pause closes the idle connection.
        wait_until("the pause", async || fixture.db.backends().await == 1).await;
        client.run("LISTEN a").await;
        client.run("COMMIT").await;
    };
    tokio::join!(fixture.riprap.command("/pause"), finish);
    fixture.notifier.run("NOTIFY a, 'paused'").await;
    assert_eq!(hear(&mut client).await, "a:paused");
    fixture.riprap.command("/resume").await;
    assert_eq!(fixture.channels_heard(&mut client).await, "a");
}

#[tokio::test]
async fn a_roles_timeouts_do_not_end_the_connection() {
    let mut fixture = Fixture::new("").await;
    // Postgres 13 cannot end an idle session.
    let ends_sessions = fixture.db.version >= 14;
    let timeout = if ends_sessions { "idle_session_timeout" } else { "idle_in_transaction_session_timeout" };
    fixture.db.alter_role(&format!("SET {timeout} = '500ms'")).await;
    let mut client = fixture.listener("a").await;
    if ends_sessions {
        fixture.db.wait_for_backends(0, &format!("NOT {SHARED_CONNECTION}")).await;
    }
    fixture.riprap.wait_out(Duration::from_millis(500)).await;
    assert_eq!(fixture.channels_heard(&mut client).await, "a");
}

#[tokio::test]
async fn a_standby_refuses_to_listen_with_its_own_error() {
    let primary = Postgres::new().await;
    let db = primary.database().await;
    let standby = primary.standby().await;
    let riprap = Riprap::start(standby.address(), "target = 'any'").await;
    let (mut client, mut direct) = (db.via(&riprap).wire().await, db.at(standby.address()).wire().await);
    assert_eq!(client.query("LISTEN a").await.assert_error("25006"), &direct.query("LISTEN a").await);
    client.assert_usable().await;
}

#[tokio::test]
async fn a_shutdown_does_not_wait_for_listeners() {
    let mut fixture = Fixture::new("[runtime]\nshutdown_timeout = '10m'").await;
    let mut client = fixture.listener("a").await;
    fixture.riprap.terminate().await;
    assert_eq!(client.until_closed().await.error().severity(), "FATAL");
    fixture.riprap.exits_cleanly().await;
}
