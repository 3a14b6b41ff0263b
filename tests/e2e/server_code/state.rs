//! Each kind of state that code can leave.

use super::fixture::{Fixture, database};
use super::routes::OTHER_LANGUAGE;
use crate::harness::Database;

/// `runs` is code that riprap cannot read.
const RUNS: &str = "CREATE FUNCTION runs(sql text) RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE sql; END';";

fn function(name: &str, body: &str) -> String {
    format!("CREATE FUNCTION {name}() RETURNS void LANGUAGE plpgsql AS $body$ BEGIN {body}; END $body$;")
}

/// Two statements that run `sql`: through a function of its own, and as a string that only the server puts together.
async fn callers(db: &Database, name: &str, sql: &str) -> [String; 2] {
    db.run(&function(name, &sql.replacen("SELECT", "PERFORM", 1))).await;
    let reversed: String = sql.chars().rev().collect();
    [format!("SELECT {name}()"), format!("SELECT runs(reverse($sql${reversed}$sql$))")]
}

#[tokio::test]
async fn settings_and_roles_follow_their_client() {
    let fixture = Fixture::new(1, RUNS).await;
    let (user, role) = (&fixture.db.user, format!("{}_tenant", fixture.db.user));
    fixture.db.admin().await.run(format!("CREATE ROLE {role}; GRANT {role} TO {user}")).await;
    let mut other = fixture.client().await;
    for (name, sql, probe, value) in [
        ("sets_role", &format!("SET ROLE {role}")[..], "SELECT current_user", &role[..]),
        ("sets_path", "SET search_path = mine, public", "SHOW search_path", "mine, public"),
        ("sets_zone", "SET TIME ZONE 'Asia/Tokyo'", "SHOW timezone", "Asia/Tokyo"),
        ("sets_bound", "SET statement_timeout = '7min'", "SHOW statement_timeout", "7min"),
    ] {
        let before = other.value(probe).await;
        for call in callers(&fixture.db, name, sql).await {
            let mut client = fixture.client().await;
            client.run(&call).await;
            assert_eq!(other.value(probe).await, before, "after {call}");
            assert_eq!(client.value(probe).await, value, "after {call}");
        }
    }
}

#[tokio::test]
async fn state_that_cannot_move_pins_its_client_until_it_is_gone() {
    let fixture = Fixture::new(2, RUNS).await;
    let mut other = fixture.client().await;
    let locks = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()";
    let tables = "SELECT count(*) FROM pg_class WHERE relnamespace = pg_my_temp_schema()";
    // A call of pg_listening_channels() would itself pin.
    for (name, sql, probe, undo) in [
        ("locks", "SELECT pg_advisory_lock(1)", Some(locks), "SELECT pg_advisory_unlock(1)"),
        ("creates", "CREATE TEMP TABLE scratch ()", Some(tables), "DROP TABLE scratch"),
        ("listens", "LISTEN news", None, "UNLISTEN news"),
    ] {
        let undoing = callers(&fixture.db, &format!("undo_{name}"), undo).await;
        for (call, undo) in callers(&fixture.db, name, sql).await.into_iter().zip(undoing) {
            let mut client = fixture.client().await;
            client.run(&call).await;
            fixture.wait_for_pins(1).await;
            if let Some(probe) = probe {
                assert_eq!([other.value(probe).await, client.value(probe).await], ["0", "1"], "after {call}");
            } else {
                fixture.db.run("NOTIFY news").await;
                client.until('A').await;
                assert_eq!(other.run("SELECT 1").await.tags(), "TDCZ");
            }
            client.run(undo).await;
            fixture.wait_for_pins(0).await;
        }
    }
}

#[tokio::test]
async fn a_setting_whose_name_is_computed_pins_its_client() {
    let schema = "CREATE FUNCTION put(key text, v text) RETURNS text LANGUAGE sql
        AS $$ SELECT set_config('app.' || key, v, false) $$";
    let fixture = Fixture::new(2, schema).await;
    let (mut client, mut other) = (fixture.client().await, fixture.client().await);
    let probe = "SELECT coalesce(current_setting('app.color', true), '')";
    client.run("SELECT put('color', 'red')").await;
    assert_eq!([other.value(probe).await, client.value(probe).await], ["", "red"]);
    fixture.wait_for_pins(1).await;
}

#[tokio::test]
async fn a_setting_that_the_user_may_not_set_again_pins_its_client() {
    let db = database("").await;
    let definer = "CREATE FUNCTION quiet() RETURNS void SECURITY DEFINER LANGUAGE sql AS 'SET log_temp_files = 123'";
    db.admin().await.run(definer).await;
    let fixture = Fixture::over(db, 2).await;
    let (mut client, mut other) = (fixture.client().await, fixture.client().await);
    client.run("SELECT quiet()").await;
    assert_eq!([other.value("SHOW log_temp_files").await, client.value("SHOW log_temp_files").await], ["-1", "123kB"]);
    fixture.wait_for_pins(1).await;
}

#[tokio::test]
async fn a_setting_that_riprap_cannot_name_is_reset_before_another_client_comes() {
    let fixture = Fixture::new(1, RUNS).await;
    let (mut client, mut other) = (fixture.client().await, fixture.client().await);
    let probe = "SELECT coalesce(current_setting(reverse('terces.ppa'), true), '')";
    let set = "SELECT runs(reverse('1 = terces.ppa TES'))";
    assert_eq!(client.run(format!("{set}; {probe}")).await.rows()[1], ["1"]);
    assert_eq!(other.value(probe).await, "");
}

#[tokio::test]
async fn a_setting_from_a_c_function_follows_its_client() {
    let fixture = Fixture::new(1, "CREATE EXTENSION pg_trgm").await;
    let (mut client, mut other) = (fixture.client().await, fixture.client().await);
    client.run("SELECT set_limit(0.5)").await;
    assert_eq!([other.value("SELECT show_limit()").await, client.value("SELECT show_limit()").await], ["0.3", "0.5"]);
}

#[tokio::test]
async fn a_dblink_connection_stays_with_its_client_and_ends_with_it() {
    let db = database("").await;
    db.admin().await.run("CREATE EXTENSION dblink").await;
    let fixture = Fixture::over(db, 2).await;
    let Database { name, user, password, address, .. } = &fixture.db;
    let target = format!("host={} port={} dbname={name} user={user} password={password}", address.ip(), address.port());
    let (mut client, mut other) = (fixture.client().await, fixture.client().await);
    let probe = "SELECT dblink_get_connections()";
    client.run(format!("SELECT dblink_connect('remote', '{target} application_name=remote')")).await;
    assert_eq!([other.value(probe).await, client.value(probe).await], ["NULL", "{remote}"]);
    fixture.db.wait_for_backends(1, "application_name = 'remote'").await;
    drop(client);
    fixture.db.wait_for_backends(0, "application_name = 'remote'").await;
}

#[tokio::test]
async fn a_connection_that_ran_another_language_serves_no_other_client() {
    let db = database("").await;
    db.admin().await.run(OTHER_LANGUAGE).await;
    db.run("CREATE FUNCTION backend() RETURNS int LANGUAGE other AS 'BEGIN RETURN pg_backend_pid(); END'").await;
    let fixture = Fixture::over(db, 1).await;
    let (mut client, mut other) = (fixture.client().await, fixture.client().await);
    let used = client.value("SELECT backend()").await;
    assert_eq!(client.value("SELECT backend()").await, used);
    assert_ne!(other.backend().await, used);
}

#[tokio::test]
async fn code_never_reads_another_clients_sequence_values() {
    let schema = "CREATE SEQUENCE s; CREATE FUNCTION latest() RETURNS bigint LANGUAGE sql AS 'SELECT lastval()';";
    let fixture = Fixture::new(1, &format!("{RUNS} {schema}")).await;
    for call in ["SELECT latest()", "SELECT runs(reverse(')(lavtsal TCELES'))"] {
        let (mut client, mut other) = (fixture.client().await, fixture.client().await);
        client.run(format!("SELECT nextval('s'); {call}")).await;
        other.query(call).await.assert_error("55000");
    }
}
