//! `server_database`, `require_route` and a route's `parameters`.

use crate::harness::frontend::{bind, execute, parse, sync};
use crate::harness::{Database, Folder, Relay, Riprap};

fn alias(name: &str, database: &str) -> String {
    format!("[[postgres.routes]]\ndatabase = '{name}'\nserver_database = '{database}'\n")
}

/// Another database of the same owner.
async fn sibling(db: &Database) -> String {
    let name = format!("{}_next", db.name);
    db.admin().await.run(format!("CREATE DATABASE {name} OWNER {} TEMPLATE template0", db.user)).await;
    name
}

#[tokio::test]
async fn two_aliases_share_a_database_with_its_defaults_notifications_and_process_ids() {
    let db = Database::shared().await;
    db.admin().await.run(format!("ALTER DATABASE {} SET work_mem = '7MB'", db.name)).await;
    let riprap = Riprap::start(&db, &(alias("one", &db.name) + &alias("two", &db.name))).await;
    let mut one = db.via(&riprap).database("one").wire().await;
    let mut two = db.via(&riprap).database("two").wire().await;
    for client in [&mut one, &mut two] {
        let show = "SELECT current_database() || ' ' || current_setting('work_mem')";
        assert_eq!(client.value(show).await, format!("{} 7MB", db.name));
    }

    one.run("LISTEN news").await;
    two.run("NOTIFY news").await;
    one.until('A').await;

    one.start("SELECT pg_sleep(600)").await;
    db.wait_for_sleeper().await;
    assert_eq!(two.value(format!("SELECT pg_cancel_backend({})", one.pid())).await, "t");
    one.reply().await.assert_error("57014");

    db.alter_role("REPLICATION").await;
    let mut replication = db.via(&riprap).database("one").param("replication", "database").wire().await;
    assert_eq!(replication.run("IDENTIFY_SYSTEM").await.rows()[0][3], db.name);
}

#[tokio::test]
async fn auth_query_and_the_look_up_of_a_lost_commit_use_the_servers_name() {
    let (db, lookup) = (Database::shared().await, Database::shared().await);
    lookup.alter_role("SUPERUSER").await;
    db.run("CREATE TABLE orders (id int)").await;
    let relay = Relay::to(&db).await;
    let auth = format!(
        "auth = {{ method = 'scram', auth_user = '{}', auth_password = '{}' }}\n",
        lookup.user, lookup.password
    );
    let riprap = Riprap::start(&relay, &(auth + &alias("shop", &db.name))).await;
    let mut client = db.via(&riprap).database("shop").wire().await;
    client.run("BEGIN; INSERT INTO orders VALUES (1)").await;
    relay.lose_answer_to("COMMIT");
    client.run("COMMIT").await;
    relay.wait_for_fault().await;
    assert_eq!(db.value("SELECT count(*) FROM orders").await, "1");
}

#[tokio::test]
async fn dropping_a_database_closes_the_connections_of_its_warm_alias() {
    let db = Database::shared().await;
    let other = sibling(&db).await;
    let riprap = Riprap::start(&db, &(alias("old", &other) + "min_connections = 2")).await;
    db.via(&riprap).database("old").wire().await.assert_usable().await;
    riprap.wait_for_metric("riprap_postgres_server_connections", &[("state", "idle")], 2.0).await;
    db.via(&riprap).wire().await.run(format!("DROP DATABASE {other}")).await;
}

#[tokio::test]
async fn after_a_reload_no_transaction_begins_in_the_old_database() {
    let db = Database::shared().await;
    let next = sibling(&db).await;
    let riprap = Riprap::start(&db, &alias("app", &db.name)).await;
    let login = db.via(&riprap).database("app");
    let [mut idle, mut busy, mut pinned] = [login.wire().await, login.wire().await, login.wire().await];
    idle.request([parse("here", "SELECT current_database()"), sync()]).await.ok();
    let here = || [bind("", "here", &[]), execute(""), sync()];
    pinned.run("CREATE TEMP TABLE scratch ()").await;
    busy.run("BEGIN; SELECT 1").await;
    assert_eq!(idle.request(here()).await.value(), db.name);

    riprap.reload(&alias("app", &next)).await;
    assert_eq!(idle.request(here()).await.value(), next);
    assert_eq!(login.wire().await.value("SELECT current_database()").await, next);
    pinned.until_closed().await.assert_fatal("57P01");
    assert_eq!(busy.value("SELECT current_database()").await, db.name);
    // The next transaction is queued behind the commit.
    busy.start("COMMIT").await;
    busy.start("SELECT current_database()").await;
    busy.reply().await.ok();
    assert_eq!(busy.reply().await.value(), next);
    db.wait_for_backends(0, &format!("datname = '{}'", db.name)).await;
}

#[tokio::test]
async fn a_transaction_that_is_lost_in_the_old_database_is_looked_up_but_not_replayed_in_the_new() {
    let db = Database::shared().await;
    db.run("CREATE TABLE orders (id int)").await;
    let next = sibling(&db).await;
    let mut in_next = db.direct().database(&next).wire().await;
    in_next.run("CREATE TABLE orders (id int)").await;
    let relay = Relay::to(&db).await;
    let riprap = Riprap::start(&relay, &alias("app", &db.name)).await;
    let login = db.via(&riprap).database("app");
    let [mut committed, mut lost] = [login.wire().await, login.wire().await];
    committed.run("BEGIN; INSERT INTO orders VALUES (1)").await;
    lost.run("BEGIN; INSERT INTO orders VALUES (2)").await;
    riprap.reload(&alias("app", &next)).await;

    relay.lose_answer_to("COMMIT");
    committed.run("COMMIT").await;
    relay.wait_for_fault().await;
    relay.cut();
    riprap.wait_for_metric("riprap_postgres_recoveries_total", &[("reason", "redirected")], 1.0).await;
    lost.query("COMMIT").await.assert_signal("40001", "transaction", "transaction_lost");
    assert_eq!(db.value("SELECT sum(id) FROM orders").await, "1");
    assert_eq!(in_next.value("SELECT count(*) FROM orders").await, "0");
}

#[tokio::test]
async fn under_require_route_a_client_without_a_route_is_refused_also_after_a_reload() {
    let db = Database::shared().await;
    let folder = Folder::new();
    let users = folder.write("users", format!("\"{}\" \"{}\"", db.user, db.password));
    for auth in [String::new(), format!("auth = {{ method = 'scram', users_file = {users:?} }}\n")] {
        let listed = format!("[[postgres.routes]]\ndatabase = '{}'\n", db.name);
        let strict = format!("{auth}require_route = true\n{}", alias("app", &db.name));
        let riprap = Riprap::start(&db, &format!("{strict}{listed}")).await;
        db.via(&riprap).database("postgres").refusal().await.assert_fatal("3D000");
        let mut client = db.via(&riprap).wire().await;
        client.assert_usable().await;

        riprap.reload(&strict).await;
        client.start("SELECT 1").await;
        client.until_closed().await.assert_fatal("3D000");
        db.via(&riprap).refusal().await.assert_fatal("3D000");
        db.via(&riprap).database("app").wire().await.assert_usable().await;
    }
}

#[tokio::test]
async fn a_routes_parameters_hold_unless_the_client_gives_its_own() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "routes = [{ parameters = { TimeZone = 'Asia/Tokyo' } }]").await;
    let mut client = db.via(&riprap).wire().await;
    assert_eq!(client.greeting.parameter("TimeZone").unwrap(), "Asia/Tokyo");
    client.run("SET timezone = 'UTC'").await;
    client.run("RESET timezone").await;
    assert_eq!(client.value("SHOW timezone").await, "Asia/Tokyo");
    assert_eq!(
        db.via(&riprap).param("timezone", "Europe/Oslo").wire().await.value("SHOW timezone").await,
        "Europe/Oslo"
    );
}
