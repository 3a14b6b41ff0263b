//! The commands that change something, here and on the peers.

use super::{Fixture, TOKEN, login, show};
use crate::harness::{Database, Port, Riprap, wait_until};

async fn replicas(db: &Database, ports: &[Port; 2]) -> (Riprap, Riprap) {
    let start = async |own| Riprap::start(db, &format!("{}token = '{TOKEN}'", Riprap::among(own, ports))).await;
    tokio::join!(start(&ports[0]), start(&ports[1]))
}

#[tokio::test]
async fn a_holder_on_a_peer_is_found_and_ended_and_its_transaction_rolled_back() {
    let (db, ports) = (Database::shared().await, [Port::reserve(), Port::reserve()]);
    let (here, there) = replicas(&db, &ports).await;
    db.run("CREATE TABLE t (n int)").await;
    let (mut console, mut holder) = (login(&here).wire().await, db.via(&there).wire().await);
    holder.run("BEGIN; INSERT INTO t VALUES (1)").await;
    assert_eq!(show(&mut console, "CLIENTS", "id").await, [""; 0], "an exporter would count the peer's clients twice");
    let id = show(&mut console, "HOLDERS", "id").await.remove(0);
    assert_eq!(console.run(format!("KILL_CLIENT {id}")).await.commands(), ["KILL_CLIENT"]);
    holder.until_closed().await.assert_fatal("57P01");
    there.wait_for_event("client_killed").await;
    db.wait_for_backends(0, "state <> 'idle'").await;
    assert_eq!(db.value("SELECT count(*) FROM t").await, "0");
    console.query("KILL_CLIENT 1").await.assert_error("42704");
}

#[tokio::test]
async fn every_act_reaches_the_peers_and_fails_if_one_is_gone() {
    let (db, other, ports) = (Database::shared().await, Database::shared().await, [Port::reserve(), Port::reserve()]);
    let (here, there) = replicas(&db, &ports).await;
    let (mut console, mut remote) = (login(&here).wire().await, login(&there).wire().await);
    let (mut paused, mut served) = (db.via(&there).wire().await, other.via(&there).wire().await);
    assert_eq!(console.run(format!("pause \"{}\" for '10m';", db.name)).await.tags(), "NCZ");
    assert!(show(&mut remote, "DATABASES", "name paused").await.contains(&format!("{} 1", db.name)));
    paused.start("SELECT 1").await;
    there.wait_for_waiters(1).await;
    let before = served.backend().await;
    console.run(format!("RESUME {}", db.name)).await;
    assert_eq!(paused.reply().await.value(), "1");

    console.run("RECONNECT").await;
    assert_ne!(served.backend().await, before);
    console.run("RELOAD").await;
    there.wait_for_metric("riprap_reloads_total", &[("result", "ok")], 1.0).await;
    assert_eq!((here.events("maintenance").len(), there.events("maintenance").len()), (4, 3));
    assert!(console.run("RECONNECT misspelt").await.one('N').fields().message().contains("misspelt"));

    drop(there);
    let failure = console.query("RECONNECT").await;
    assert!(failure.assert_error("55000").error().message().contains(&ports[1].address().to_string()));
}

#[tokio::test]
async fn reconnect_replaces_one_databases_connections_and_lets_a_transaction_finish() {
    let (fixture, other) = (Fixture::new("").await, Database::shared().await);
    let (mut console, mut holder) = (fixture.console().await, fixture.client("holder").await);
    holder.run("BEGIN").await;
    let held = holder.backend().await;
    fixture.client("idle").await.assert_usable().await;
    let mut bystander = other.via(&fixture.riprap).wire().await;
    let kept = bystander.backend().await;
    wait_until("three connections", async || show(&mut console, "SERVERS", "state").await.len() == 3).await;

    console.run(format!("RECONNECT {}", fixture.db.name)).await;
    let mut servers = show(&mut console, "SERVERS", "state remote_pid close_needed").await;
    servers.sort();
    assert_eq!(servers, [format!("active {held} 1"), format!("idle {kept} 0")]);
    assert_eq!(holder.backend().await, held);
    holder.run("COMMIT").await;
    assert_ne!(holder.backend().await, held);
    assert_eq!(bystander.backend().await, kept);
}

#[tokio::test]
async fn a_pause_waits_for_open_transactions_and_can_be_cancelled() {
    let fixture = Fixture::new("").await;
    let (mut console, mut watcher, mut holder) =
        (fixture.console().await, fixture.console().await, fixture.client("a").await);
    holder.hold_connection().await;
    console.query("PAUSE FOR 20ms").await.assert_error("55000");
    console.start("PAUSE").await;
    wait_until("the pause", async || show(&mut watcher, "DATABASES", "paused").await == ["1"]).await;
    console.cancel().await;
    console.reply().await.assert_error("57014");

    console.start("PAUSE").await;
    fixture.riprap.wait_until_idle().await;
    console.assert_nothing_received().await;
    holder.run("COMMIT").await;
    assert_eq!(console.reply().await.commands(), ["PAUSE"]);
    console.run("RESUME").await;
    holder.assert_usable().await;
}

#[tokio::test]
async fn a_reload_of_invalid_settings_fails_and_names_the_key() {
    let fixture = Fixture::new("").await;
    fixture.riprap.rewrite("max_conections = 1");
    let failure = fixture.console().await.query("RELOAD").await;
    assert!(failure.assert_error("55000").error().message().contains("max_conections"));
}
