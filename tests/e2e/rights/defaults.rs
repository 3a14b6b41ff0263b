//! `ALTER ROLE` and `ALTER DATABASE … SET` reach new clients on a warm pool, and old clients keep their values.

use super::{LOGIN_CACHE, warm_client, warm_up};
use crate::harness::{Database, Postgres, Relay, Riprap, Wire};

/// For a test of what follows a change, and not of how soon riprap notices it.
const UNCACHED: &str = "max_connections = 1\nauth.login_cache = 0";

async fn show(client: &mut Wire, names: &[&str]) -> String {
    let values: Vec<_> = names.iter().map(|name| format!("nullif(current_setting('{name}', true), '')")).collect();
    client.value(format!("SELECT concat_ws(' ', {})", values.join(", "))).await
}

#[tokio::test]
async fn new_clients_get_the_new_defaults_on_every_connection() {
    let names = ["default_transaction_read_only", "TimeZone", "work_mem", "app.region", "search_path"];
    let db = Database::shared().await;
    db.run("CREATE TABLE t (n int)").await;
    db.alter_role("SET work_mem = '7MB'").await;
    let riprap = Riprap::start(&db, "max_connections = 3").await;
    let mut old_clients = warm_up(&db, &riprap, 3).await;
    let before = show(&mut old_clients[0], &names).await;
    old_clients[0].hold_connection().await;

    db.alter_role("SET default_transaction_read_only = on").await;
    db.alter_role("RESET work_mem").await;
    db.alter_role(&format!("IN DATABASE {} SET app.region = 'both'", db.name)).await;
    for setting in ["app.region = 'database'", "TimeZone = 'Asia/Tokyo'", "search_path = 'A b', public"] {
        db.admin().await.run(format!("ALTER DATABASE {} SET {setting}", db.name)).await;
    }
    riprap.wait_out(LOGIN_CACHE).await;
    let mut new_clients = db.via(&riprap).wires(3).await;
    old_clients[0].run("COMMIT").await;

    let mut direct = db.direct().wire().await;
    for client in &mut new_clients {
        for name in ["default_transaction_read_only", "TimeZone"] {
            assert_eq!(client.greeting.parameter(name), direct.greeting.parameter(name));
        }
        client.hold_connection().await;
        assert_eq!(show(client, &names).await, show(&mut direct, &names).await);
    }
    for client in &mut new_clients {
        client.query("INSERT INTO t VALUES (1)").await.assert_error("25006");
        client.run("ROLLBACK").await;
    }
    for client in &mut old_clients {
        assert_eq!(client.run("INSERT INTO t VALUES (1)").await.tags(), "CZ", "it was told of a change");
        assert_eq!(show(client, &names).await, before);
    }
    new_clients[0].query("INSERT INTO t VALUES (1)").await.assert_error("25006");
}

#[tokio::test]
async fn each_client_resets_to_the_default_that_it_logged_in_with() {
    let names = ["work_mem", "app.region", "statement_timeout"];
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, UNCACHED).await;
    let mut clients = vec![(warm_client(&db, &riprap).await, "4MB 30s".to_owned())];
    for n in [5, 6] {
        for setting in
            [format!("work_mem = '{n}MB'"), format!("app.region = {n}"), format!("statement_timeout = '{n}s'")]
        {
            db.alter_role(&format!("SET {setting}")).await;
        }
        clients.push((warm_client(&db, &riprap).await, format!("{n}MB {n} {n}s")));
    }
    for reset in ["RESET work_mem; RESET app.region; SET statement_timeout TO DEFAULT", "RESET ALL", "DISCARD ALL"] {
        for (client, expected) in &mut clients {
            client.run("SET work_mem = '9MB'; SET app.region = 9; SET statement_timeout = '9s'").await;
            client.run(reset).await;
            assert_eq!(show(client, &names).await, *expected, "after {reset}");
        }
    }
}

#[tokio::test]
async fn an_old_client_gets_a_new_default_that_it_may_not_set() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, UNCACHED).await;
    let mut old_client = warm_client(&db, &riprap).await;
    db.alter_role("SET log_statement = 'ddl'").await;
    db.alter_role("SET work_mem = '5MB'").await;
    assert_eq!(show(&mut warm_client(&db, &riprap).await, &["log_statement", "work_mem"]).await, "ddl 5MB");
    assert_eq!(show(&mut old_client, &["log_statement", "work_mem"]).await, "ddl 4MB");
}

#[tokio::test]
async fn a_default_role_applies_to_the_clients_that_logged_in_with_it() {
    let db = Database::shared().await;
    let (user, tenant) = (&db.user, &format!("{}_tenant", db.user));
    db.admin().await.run(format!("CREATE ROLE {tenant}; GRANT {tenant} TO {user}")).await;
    let riprap = Riprap::start(&db, UNCACHED).await;
    let mut clients = vec![(warm_client(&db, &riprap).await, user)];
    for (change, expected) in [(format!("SET role = {tenant}"), tenant), ("RESET role".into(), user)] {
        db.alter_role(&change).await;
        clients.push((warm_client(&db, &riprap).await, expected));
        for sql in ["SELECT 1", "RESET ROLE", "DISCARD ALL"] {
            for (client, expected) in &mut clients {
                client.run(sql).await;
                assert_eq!(client.value("SELECT current_user").await, **expected, "after {change} and {sql}");
            }
        }
    }
}

#[tokio::test]
async fn an_administrators_timeout_takes_over_from_ripraps_and_gives_way_again() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, UNCACHED).await;
    let mut first = warm_client(&db, &riprap).await;
    db.alter_role("SET statement_timeout = '200ms'").await;
    let mut second = db.via(&riprap).wire().await;
    second.query("SELECT pg_sleep(10)").await.assert_error("57014");
    db.alter_role("RESET statement_timeout").await;
    let mut third = warm_client(&db, &riprap).await;
    for (client, expected) in [(&mut first, "30s"), (&mut second, "200ms"), (&mut third, "30s")] {
        assert_eq!(client.value("SHOW statement_timeout").await, expected);
    }
}

#[tokio::test]
async fn defaults_that_hinder_queries_do_not_hinder_a_login() {
    let db = Database::shared().await;
    let settings = [
        "statement_timeout = 1",
        "default_transaction_isolation = serializable",
        "default_transaction_deferrable = on",
        "client_encoding = 'LATIN1'",
        "app.name = '日本'",
        "search_path = public, pg_catalog",
        "client_min_messages = debug5",
    ];
    for setting in settings {
        db.alter_role(&format!("SET {setting}")).await;
    }
    db.run("CREATE TABLE pg_settings (); CREATE TABLE pg_roles ()").await;
    let riprap = Riprap::start(&db, "").await;
    let mut client = db.via(&riprap).param("statement_timeout", "0").wire().await;
    assert_eq!(client.greeting.parameter("client_encoding").unwrap(), "LATIN1");
    assert_eq!(client.value("SHOW default_transaction_isolation").await, "serializable");
}

#[tokio::test]
async fn a_change_is_noticed_while_the_pool_holds_all_of_the_roles_connections() {
    let db = Database::shared().await;
    db.alter_role("CONNECTION LIMIT 2").await;
    let riprap = Riprap::start(&db, "max_connections = 2").await;
    warm_up(&db, &riprap, 2).await;
    db.alter_role("SET work_mem = '5MB'").await;
    riprap.wait_out(LOGIN_CACHE).await;
    assert_eq!(db.via(&riprap).wire().await.value("SHOW work_mem").await, "5MB");
}

#[tokio::test]
async fn another_roles_defaults_cost_the_pool_no_connection() {
    let (db, other) = (Database::shared().await, Database::shared().await);
    let riprap = Riprap::start(&db, UNCACHED).await;
    let backend = async || db.via(&riprap).wire().await.backend().await;
    let before = backend().await;
    other.alter_role("SET work_mem = '5MB'").await;
    db.alter_role(&format!("IN DATABASE {} SET work_mem = '5MB'", other.name)).await;
    assert_eq!(backend().await, before);
}

#[tokio::test]
async fn a_database_that_no_client_is_using_gets_no_queries() {
    let server = Postgres::with("log_statement = all").await;
    let db = server.database().await;
    let relay = Relay::to(&db).await;
    let riprap = Riprap::start(&relay, "").await;
    let _idle_client = warm_client(&db, &riprap).await;
    riprap.wait_until_idle().await;
    let traffic = || (server.log(), relay.arrivals().len());
    let before = traffic();
    assert!(before.0.contains("pg_db_role_setting"));
    riprap.wait_out(2 * LOGIN_CACHE).await;
    assert_eq!(traffic(), before);
}
