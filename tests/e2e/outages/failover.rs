//! riprap finds the primary, stays with it, and follows a promotion.

use std::net::SocketAddr;

use crate::harness::frontend::*;
use crate::harness::{Database, Port, Postgres, Relay, Riprap, Wire, wait_until};

use crate::harness::Load;

pub const LONG_WAIT: &str = "connect_timeout = '1m'";

/// A primary, its standby, and their database with a table `t`.
pub async fn pair() -> (Postgres, Postgres, Database) {
    let primary = Postgres::new().await;
    let db = primary.database().await;
    db.run("CREATE TABLE t (tenant text)").await;
    let standby = primary.standby().await;
    (primary, standby, db)
}

/// Waits until riprap has tried its servers, and turned them down for a reason that holds `words`.
pub async fn wait_for_last_error(riprap: &Riprap, words: &str) {
    let last_error = async || riprap.status().await["postgres"]["clusters"][0]["last_error"].to_string();
    wait_until(words, async || last_error().await.contains(words)).await;
}

/// Asserts that several new server connections all write to `server`.
pub async fn assert_writes_reach(server: SocketAddr, db: &Database, riprap: &Riprap) {
    let mut clients = Vec::new();
    for _ in 0..4 {
        let mut client = db.via(riprap).wire().await;
        let port = client.value("BEGIN; INSERT INTO t VALUES ('') RETURNING inet_server_port()").await;
        assert_eq!(port, server.port().to_string());
        clients.push(client);
    }
}

#[tokio::test]
async fn the_same_clients_write_on_with_their_settings_and_statements_after_a_promotion() {
    let (mut primary, standby, db) = pair().await;
    let riprap =
        Riprap::cluster(&[primary.address(), standby.address()], &format!("{LONG_WAIT}\nmax_connections = 4")).await;
    let mut clients: Vec<Wire> = Vec::new();
    for n in 0..8 {
        let mut client = db.via(&riprap).wire().await;
        client.run(format!("SET app.tenant = '{n}'")).await;
        let write = "INSERT INTO t VALUES (current_setting('app.tenant')) RETURNING tenant";
        client.request([parse("write", write), sync()]).await.ok();
        clients.push(client);
    }
    let mut load = Load::start(clients, async |n, mut client, progress| {
        let mut successes = 0;
        while progress.is_running() {
            let reply = client.request([bind("", "write", &[]), execute(""), sync()]).await;
            if !matches!(reply.code().as_deref(), Some("40001" | "08R07")) {
                assert_eq!(reply.value(), n.to_string());
                progress.succeeded();
                successes += 1;
            }
        }
        successes
    });
    load.wait_for_progress().await;
    // A clean stop sends the standby all that was committed.
    primary.stop().await;
    standby.promote().await;
    load.wait_for_progress().await;

    let successes: u32 = load.finish().await.into_iter().sum();
    let stored = db.at(standby.address()).wire().await.value("SELECT count(*) FROM t").await;
    assert!(stored.parse::<u32>().unwrap() >= successes);
    let event = riprap.wait_for_event("failover").await;
    assert!(event.to_string().contains(&standby.address().to_string()), "{event}");
}

#[tokio::test]
async fn an_old_primary_that_comes_back_writable_gets_no_writes() {
    let (mut old, mut new, db) = pair().await;
    let servers = [old.address(), new.address()];
    let riprap = Riprap::cluster(&servers, LONG_WAIT).await;
    assert_writes_reach(old.address(), &db, &riprap).await;
    old.crash().await;
    new.promote().await;
    assert_writes_reach(new.address(), &db, &riprap).await;

    old.start().await;
    assert_writes_reach(new.address(), &db, &riprap).await;
    // A replica of riprap that saw none of this has only the timelines to go by.
    assert_writes_reach(new.address(), &db, &Riprap::cluster(&servers, LONG_WAIT).await).await;

    // Even while it is the only server up.
    new.stop().await;
    let mut client = db.via(&riprap).wire().await;
    client.start("INSERT INTO t VALUES ('') RETURNING inet_server_port()").await;
    riprap.wait_for_waiters(1).await;
    wait_for_last_error(&riprap, "another server was promoted in its place").await;
    new.start().await;
    assert_eq!(client.reply().await.value(), new.address().port().to_string());
}

#[tokio::test]
async fn an_old_primary_that_comes_back_as_a_standby_gets_no_writes() {
    let (mut old, new, db) = pair().await;
    let riprap = Riprap::cluster(&[old.address(), new.address()], LONG_WAIT).await;
    assert_writes_reach(old.address(), &db, &riprap).await;
    old.stop().await;
    new.promote().await;
    old.follow(&new);
    old.start().await;
    assert_writes_reach(new.address(), &db, &riprap).await;
}

#[tokio::test]
async fn a_promotion_ends_every_connection_to_an_old_primary_that_still_works() {
    let (old, new, db) = pair().await;
    let settings = format!("{LONG_WAIT}\nreplay_transactions = false");
    let riprap = Riprap::cluster(&[old.address(), new.address()], &settings).await;
    let (mut pinned, mut in_transaction) = (db.via(&riprap).wire().await, db.via(&riprap).wire().await);
    pinned.run("SELECT pg_advisory_lock(1)").await;
    in_transaction.run("BEGIN; INSERT INTO t VALUES ('lost')").await;
    new.promote().await;
    riprap.wait_for_event("failover").await;
    // A COMMIT that came before its session had seen the loss would rightly have an unknown outcome.
    let active = async || riprap.status().await["postgres"]["clusters"][0]["pools"][0]["active"].as_u64().unwrap();
    wait_until("both sessions to lose their connections", async || active().await == 0).await;
    assert_eq!(in_transaction.query("COMMIT").await.code().as_deref(), Some("40001"));
    pinned.start("INSERT INTO t VALUES ('lost')").await;
    assert!(pinned.until_closed().await.code().is_some());
    db.wait_for_backends(0, "true").await;
    assert_eq!(db.value("SELECT count(*) FROM t").await, "0");
    assert_writes_reach(new.address(), &db, &riprap).await;
}

/// The functions that give the timeline, in the order in which riprap tries them.
const TIMELINE_FUNCTIONS: [&str; 3] = ["pg_walfile_name", "pg_walfile_name_offset", "pg_control_checkpoint"];

#[tokio::test]
async fn a_promotion_is_noticed_although_the_servers_deny_their_timelines() {
    let mut old = Postgres::new().await;
    let mut databases = Vec::new();
    for denied in 1..=TIMELINE_FUNCTIONS.len() {
        let db = old.database().await;
        db.run("CREATE TABLE t (tenant text)").await;
        let functions = TIMELINE_FUNCTIONS[..denied].join(", ");
        db.admin().await.run(format!("REVOKE EXECUTE ON FUNCTION {functions} FROM PUBLIC")).await;
        databases.push(db);
    }
    let mut new = old.standby().await;
    let addresses = [old.address(), new.address()];
    let start = async || Riprap::cluster(&addresses, LONG_WAIT).await;
    let (without_any, riprap) = (databases.pop().unwrap(), start().await);
    assert_writes_reach(old.address(), &without_any, &riprap).await;
    // A search for the primary does not wait for a slow standby, but a check does.
    let denials = || new.log().matches("permission denied for function pg_walfile_name").count();
    wait_until("a check of the standby", async || denials() > 1 && riprap.connections_to(new.address()) == 0).await;

    new.promote().await;
    for db in &databases {
        assert_writes_reach(new.address(), db, &start().await).await;
    }
    riprap.wait_for_event("failover").await;
    assert_writes_reach(new.address(), &without_any, &riprap).await;

    riprap.reload("outage_timeout = '1s'").await;
    let mut client = without_any.via(&riprap).wire().await;
    new.stop().await;
    old.stop().await;
    old.start().await;
    client.query("INSERT INTO t VALUES ('lost')").await.assert_error("08001");
}

#[tokio::test]
async fn a_replaced_primary_is_not_used_by_a_new_route_or_after_the_servers_are_edited() {
    let ((old, mut new, db), spare) = (pair().await, Port::reserve());
    let riprap = Riprap::cluster(&[old.address(), new.address()], LONG_WAIT).await;
    assert_writes_reach(old.address(), &db, &riprap).await;
    let mut client = db.via(&riprap).wire().await;
    new.promote().await;
    riprap.wait_for_event("failover").await;
    new.stop().await;

    let route = format!("outage_timeout = '1s'\n[[postgres.routes]]\ndatabase = '{}'", db.name);
    let edited = format!("servers = ['{}', '{}', '{}']", spare.address(), old.address(), new.address());
    let renamed = edited.replace("127.0.0.1", "localhost");
    for change in ["target = 'prefer-standby'", &edited, &renamed] {
        riprap.reload(&format!("{route}\n{change}")).await;
        client.query("INSERT INTO t VALUES ('lost')").await.assert_error("08001");
    }
    // An operator who takes the promoted server off the list means to go back.
    riprap.reload(&format!("{route}\nservers = ['{}']", old.address())).await;
    assert_writes_reach(old.address(), &db, &riprap).await;
}

#[tokio::test]
async fn dead_and_silent_servers_do_not_hide_the_primary() {
    let (db, dead) = (Database::shared().await, Port::reserve());
    db.run("CREATE TABLE t (tenant text)").await;
    let silent = Relay::to(dead.address()).await;
    silent.go_silent();
    let riprap = Riprap::cluster(&[dead.address(), silent.address, db.address], "").await;
    assert_writes_reach(db.address, &db, &riprap).await;
}

#[tokio::test]
async fn a_standby_serves_only_target_any() {
    let (_primary, standby, db) = pair().await;
    db.alter_role("REPLICATION").await;
    standby
        .admin()
        .await
        .wait_for(&format!("SELECT rolreplication FROM pg_roles WHERE rolname = '{}'", db.user), "t")
        .await;
    let strict = Riprap::start(standby.address(), "outage_timeout = '100ms'").await;
    for login in [db.via(&strict), db.via(&strict).param("replication", "true")] {
        login.refusal().await.assert_signal("57P03", "statement", "unavailable");
    }

    let riprap = Riprap::start(standby.address(), "target = 'any'").await;
    let mut client = db.via(&riprap).wire().await;
    assert_eq!(client.value("SELECT pg_is_in_recovery()").await, "t");
    client.query("INSERT INTO t VALUES ('')").await.assert_error("25006");
}

#[tokio::test]
async fn a_first_statement_does_not_run_when_its_begin_fails() {
    let (_primary, standby, db) = pair().await;
    let riprap = Riprap::start(standby.address(), "target = 'any'").await;
    let mut client = db.via(&riprap).wire().await;
    for first in [query("SELECT 'ran'"), [statement("SELECT 'ran'"), sync()].concat()] {
        client.run("BEGIN READ WRITE").await;
        assert_eq!(client.request([first]).await.assert_error("0A000").assert_status('E').tags(), "EZ");
        client.query("SELECT 1").await.assert_error("25P02");
        client.run("ROLLBACK").await;
        client.assert_usable().await;
    }
}

#[tokio::test]
async fn an_address_that_moves_to_the_new_primary_is_followed() {
    let (mut primary, standby, db) = pair().await;
    let address = Relay::to(&db).await;
    let riprap = Riprap::start(&address, LONG_WAIT).await;
    let mut client = db.via(&riprap).wire().await;
    client.assert_usable().await;

    primary.stop().await;
    address.retarget(standby.address());
    riprap.wait_for_metric("riprap_postgres_server_connections", &[], 0.0).await;
    client.start("INSERT INTO t VALUES ('') RETURNING inet_server_port()").await;
    riprap.wait_for_event("connection_failed").await;
    standby.promote().await;
    assert_eq!(client.reply().await.value(), standby.address().port().to_string());
}

#[tokio::test]
async fn a_failover_that_riprap_did_not_see_is_found_by_the_timelines() {
    let (mut old, new, db) = pair().await;
    let (to_old, to_new) = (Relay::to(old.address()).await, Relay::to(new.address()).await);
    let riprap = Riprap::cluster(&[to_old.address, to_new.address], LONG_WAIT).await;
    assert_writes_reach(old.address(), &db, &riprap).await;
    to_old.go_down();
    to_new.go_down();
    riprap.wait_for_event("connection_failed").await;
    old.crash().await;
    new.promote().await;
    old.start().await;
    // Both must come back within one search. A search that reached only the old primary would rightly keep it.
    to_old.hold_new_connections();
    to_new.hold_new_connections();
    wait_until("a search of both", async || [&to_old, &to_new].map(|relay| riprap.connections_to(relay)) == [1, 1])
        .await;
    to_new.heal();
    to_old.heal();
    assert_writes_reach(new.address(), &db, &riprap).await;
}

#[tokio::test]
async fn target_any_moves_on_to_another_server() {
    let (primary, mut standby, db) = pair().await;
    let riprap = Riprap::cluster(&[standby.address(), primary.address()], "target = 'any'").await;
    let mut client = db.via(&riprap).wire().await;
    assert_eq!(client.value("SELECT pg_is_in_recovery()").await, "t");
    standby.crash().await;
    assert_eq!(client.value("SELECT pg_is_in_recovery()").await, "f");
}

#[tokio::test]
async fn a_standbys_refusal_does_not_fail_a_client_that_waits_for_the_primary() {
    let (mut primary, standby, db) = pair().await;
    standby.set_hba("host all all 127.0.0.1/32 reject").await;
    let riprap = Riprap::cluster(&[primary.address(), standby.address()], LONG_WAIT).await;
    let mut client = db.via(&riprap).wire().await;
    client.assert_usable().await;

    primary.stop().await;
    client.start("SELECT count(*) FROM t").await;
    riprap.wait_for_waiters(1).await;
    wait_for_last_error(&riprap, "pg_hba.conf rejects").await;
    primary.start().await;
    assert_eq!(client.reply().await.value(), "0");
}
