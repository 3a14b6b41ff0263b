//! The targets `standby` and `prefer-standby`, and `max_lag`.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::admin::command::at;
use crate::harness::{Database, Load, Postgres, Riprap, Wire, eventually, wait_until};
use crate::outages::failover::pair;

const PORT: &str = "SELECT inet_server_port()";

struct Servers {
    primary: Postgres,
    standbys: [Postgres; 2],
    db: Database,
}

impl Servers {
    async fn new() -> Self {
        let primary = Postgres::new().await;
        let db = primary.database().await;
        db.run("CREATE TABLE items AS SELECT 1 AS id; CREATE TABLE writes (id int)").await;
        db.run("CREATE FUNCTION volatile_one() RETURNS int LANGUAGE plpgsql AS 'BEGIN IF false THEN DELETE FROM writes; END IF; RETURN 1; END'").await;
        Self { standbys: tokio::join!(primary.standby(), primary.standby()).into(), primary, db }
    }

    async fn riprap(&self, settings: &str) -> Riprap {
        let [a, b] = &self.standbys;
        Riprap::cluster(&[self.primary.address(), a.address(), b.address()], settings).await
    }

    async fn write(&self) {
        self.db.run("INSERT INTO writes VALUES (1)").await;
    }
}

fn ports<const N: usize>(servers: [&Postgres; N]) -> BTreeSet<String> {
    servers.map(|server| server.address().port().to_string()).into()
}

async fn ports_used(client: &mut Wire) -> BTreeSet<String> {
    let mut used = BTreeSet::new();
    for _ in 0..8 {
        used.insert(client.value(PORT).await);
    }
    used
}

async fn wait_for_reads_on<const N: usize>(client: &mut Wire, servers: [&Postgres; N]) {
    let wanted = ports(servers);
    wait_until(&format!("reads on {wanted:?}"), async || ports_used(client).await == wanted).await;
}

async fn left_out(riprap: &Riprap, server: &Postgres) -> String {
    eventually("a standby to be left out", async || {
        let status = riprap.status().await;
        let mut standbys = status["postgres"]["clusters"][0]["standbys"].as_array()?.iter();
        standbys.find(|it| it["address"] == server.address().to_string())?["left_out"].as_str().map(String::from)
    })
    .await
}

#[tokio::test]
async fn reads_spread_over_the_standbys_that_are_fresh_and_still_standbys() {
    let servers = Servers::new().await;
    let [a, b] = &servers.standbys;
    let settings = "target = 'standby'\nmax_lag = '500ms'";
    let riprap = servers.riprap(settings).await;
    let mut client = servers.db.via(&riprap).wire().await;
    wait_for_reads_on(&mut client, [a, b]).await;
    client.query("INSERT INTO writes VALUES (1)").await.assert_error("25006");
    // The primary is idle for longer than `max_lag`.
    riprap.wait_out(Duration::from_millis(750)).await;
    wait_for_reads_on(&mut client, [a, b]).await;

    a.admin().await.run("SELECT pg_wal_replay_pause()").await;
    servers.write().await;
    assert!(left_out(&riprap, a).await.contains("replay is paused"));
    for command in ["status", "top"] {
        let printed = at(riprap.admin, &[command]).exits(0).await;
        let (trouble, table) = printed.split_once("Standbys").unwrap();
        assert!(trouble.starts_with("A standby gets no reads\n"), "{printed}");
        assert!(table.contains("replay is paused") && table.contains(&b.address().to_string()), "{printed}");
    }
    assert_eq!(ports_used(&mut client).await, ports([b]));
    let started_late = servers.riprap(settings).await;
    assert_eq!(ports_used(&mut servers.db.via(&started_late).wire().await).await, ports([b]));
    drop(started_late);
    a.admin().await.run("SELECT pg_wal_replay_resume()").await;
    wait_for_reads_on(&mut client, [a, b]).await;

    b.admin().await.run("ALTER SYSTEM SET primary_conninfo = ''").await;
    b.reload().await;
    b.admin().await.wait_for("SELECT count(*) FROM pg_stat_wal_receiver", "0").await;
    servers.write().await;
    wait_for_reads_on(&mut client, [a]).await;
    assert!(left_out(&riprap, b).await.contains("not streaming"));

    riprap.reload(&format!("{settings}\noutage_timeout = '100ms'")).await;
    a.promote().await;
    assert_eq!(left_out(&riprap, a).await, "it has been promoted");
    client.query(PORT).await.assert_signal("08001", "statement", "unavailable");
}

#[tokio::test]
async fn readers_fall_back_to_the_primary_and_return_without_an_error() {
    let mut servers = Servers::new().await;
    let riprap = servers.riprap("target = 'prefer-standby'").await;
    let login = servers.db.via(&riprap);
    let mut watcher = login.wire().await;
    wait_for_reads_on(&mut watcher, [&servers.standbys[0], &servers.standbys[1]]).await;
    let mut load = Load::start(login.wires(4).await, |number, mut client, progress| async move {
        while progress.is_running() {
            let read = if number < 2 { "SELECT id FROM items" } else { "SELECT volatile_one()" };
            let statements: &[_] = if number % 2 == 0 { &[read] } else { &["BEGIN", read, read, "COMMIT"] };
            for sql in statements {
                client.run(sql).await;
            }
            progress.succeeded();
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    });
    let mut open = login.wires(2).await;
    for client in &mut open {
        client.run("BEGIN").await;
        client.run("SELECT id FROM items").await;
    }

    load.wait_for_progress().await;
    servers.standbys[0].crash().await;
    load.wait_for_progress().await;
    servers.standbys[1].stop().await;
    load.wait_for_progress().await;
    assert_eq!(ports_used(&mut watcher).await, ports([&servers.primary]));
    for client in &mut open {
        assert_eq!(client.value(PORT).await, servers.primary.address().port().to_string());
        client.run("COMMIT").await;
    }

    servers.standbys[0].start().await;
    wait_for_reads_on(&mut watcher, [&servers.standbys[0]]).await;
    servers.standbys[1].start().await;
    wait_for_reads_on(&mut watcher, [&servers.standbys[0], &servers.standbys[1]]).await;
    load.wait_for_progress().await;
    load.finish().await;
    assert_eq!(riprap.events("failover").len(), 2);
}

#[tokio::test]
async fn a_promoted_standby_gets_no_reads_while_the_commits_go_to_the_old_primary() {
    let (old, promoted, db) = pair().await;
    let settings = "target = 'prefer-standby'\nmax_lag = '500ms'";
    let riprap = Riprap::cluster(&[old.address(), promoted.address()], settings).await;
    let mut client = db.via(&riprap).wire().await;
    wait_for_reads_on(&mut client, [&promoted]).await;

    promoted.promote().await;
    let mut writer = db.direct().wire().await;
    let reason = format!("commits still go to {}", old.address());
    let is_refused = async || {
        writer.run("INSERT INTO t VALUES ('old')").await;
        client.query(PORT).await.code().is_some() && riprap.status().await.to_string().contains(&reason)
    };
    riprap.with_setting("outage_timeout = '100ms'", wait_until("a read to be refused", is_refused)).await;

    db.at(promoted.address()).wire().await.run("INSERT INTO t VALUES ('new')").await;
    riprap.wait_for_event("connection_restored").await;
    assert_eq!(client.value("SELECT string_agg(tenant, ',') FROM t").await, "new");
}

#[tokio::test]
async fn a_terminated_read_stays_ended_and_standbys_outlast_a_stopped_primary() {
    let mut servers = Servers::new().await;
    let riprap = servers.riprap("target = 'standby'\nmax_lag = '500ms'").await;
    let mut client = servers.db.via(&riprap).wire().await;
    wait_for_reads_on(&mut client, [&servers.standbys[0], &servers.standbys[1]]).await;

    riprap.reload("target = 'standby'\nmax_lag = 0").await;
    wait_for_reads_on(&mut client, [&servers.standbys[0], &servers.standbys[1]]).await;
    for sql in ["SELECT pg_sleep(600)", "BEGIN; SELECT pg_sleep(600)"] {
        client.start(sql).await;
        let terminate = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
        let mut admins = [servers.standbys[0].admin().await, servers.standbys[1].admin().await];
        wait_until("the read", async || {
            admins[0].value(terminate).await == "1" || admins[1].value(terminate).await == "1"
        })
        .await;
        client.reply().await.assert_error("40001");
        client.run("ROLLBACK").await;
    }

    riprap.reload("target = 'standby'\nmax_lag = '500ms'").await;
    client.assert_usable().await;
    servers.primary.stop().await;
    riprap.wait_out(Duration::from_millis(2000)).await;
    wait_for_reads_on(&mut client, [&servers.standbys[0], &servers.standbys[1]]).await;
}
