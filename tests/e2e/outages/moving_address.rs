//! One address whose new connections go to a promoted server, while its old ones stay with the former primary.

use std::time::Duration;

use crate::harness::{Database, Postgres, Relay, Riprap, wait_until, within_limit};

use super::failover::{LONG_WAIT, assert_writes_reach, pair, wait_for_last_error};

const WRITE: &str = "INSERT INTO t VALUES ('') RETURNING inet_server_port()";

async fn start(primary: &Postgres) -> (Relay, Riprap) {
    let address = Relay::to(primary.address()).await;
    let riprap = Riprap::start(&address, LONG_WAIT).await;
    (address, riprap)
}

async fn promote(standby: &Postgres, address: &Relay) {
    standby.promote().await;
    address.retarget(standby.address());
}

#[tokio::test]
async fn every_connection_to_the_former_primary_ends_and_no_new_one_to_it_is_used() {
    let (old, new, db) = pair().await;
    db.alter_role("REPLICATION").await;
    let (address, riprap) = start(&old).await;
    let login = db.via(&riprap);
    let (mut pinned, mut in_transaction, mut later) = (login.wire().await, login.wire().await, login.wire().await);
    let mut replication = login.clone().param("replication", "database").wire().await;
    pinned.run("SELECT pg_advisory_lock(1)").await;
    in_transaction.run("BEGIN; INSERT INTO t VALUES ('replayed')").await;

    promote(&new, &address).await;
    riprap.wait_for_event("failover").await;
    pinned.until_closed().await.assert_fatal("08006");
    replication.until_closed().await;
    db.wait_for_backends(0, "true").await;
    in_transaction.run("COMMIT").await;
    assert_eq!(later.value("SELECT tenant FROM t").await, "replayed");

    // A balancer may still send some new connections there.
    address.retarget(old.address());
    address.cut();
    wait_for_last_error(&riprap, "another server was promoted in its place").await;
    later.start(WRITE).await;
    riprap.wait_for_waiters(1).await;
    address.retarget(new.address());
    assert_eq!(later.reply().await.value(), new.address().port().to_string());
    assert_eq!(db.value("SELECT count(*) FROM t").await, "0");
}

#[tokio::test]
async fn an_unused_pool_makes_no_logins_and_checks_before_its_next_write() {
    let (old, new, db) = pair().await;
    let (address, riprap) = start(&old).await;
    let mut client = db.via(&riprap).wire().await;
    assert_eq!(client.value(WRITE).await, old.address().port().to_string());
    riprap.wait_out(Duration::from_millis(200)).await;
    let logins = address.arrivals().len();

    promote(&new, &address).await;
    riprap.wait_out(Duration::from_secs(4)).await;
    assert_eq!(address.arrivals().len(), logins);
    assert_eq!(client.value(WRITE).await, new.address().port().to_string());
}

#[tokio::test]
async fn a_server_that_is_restored_behind_the_address_is_used_again() {
    let (mut backup, mut promoted, db) = pair().await;
    backup.stop().await;
    promoted.promote().await;
    let (address, riprap) = start(&promoted).await;
    assert_writes_reach(promoted.address(), &db, &riprap).await;

    promoted.stop().await;
    backup.start().await;
    address.retarget(backup.address());
    wait_for_last_error(&riprap, "another server was promoted in its place").await;
    let is_back = async {
        while !riprap.log().contains("restored from a backup") {
            riprap.wait_out(Duration::from_millis(250)).await;
        }
    };
    within_limit(Duration::from_secs(90), "the older timeline to be taken", is_back).await;
    assert_writes_reach(backup.address(), &db, &riprap).await;
}

#[tokio::test]
async fn checks_that_a_full_server_refuses_disturb_nobody() {
    let db = Database::shared().await;
    let address = Relay::to(&db).await;
    let riprap = Riprap::start(&address, "").await;
    let mut client = db.via(&riprap).wire().await;
    client.hold_connection().await;
    db.alter_role("CONNECTION LIMIT 1").await;
    let before = address.arrivals().len();
    wait_until("a check", async || address.arrivals().len() > before).await;
    riprap.wait_out(Duration::from_millis(500)).await;
    client.run("COMMIT").await;
    client.assert_usable().await;
    assert!(riprap.events("connection_failed").is_empty() && riprap.events("error").is_empty());
}
