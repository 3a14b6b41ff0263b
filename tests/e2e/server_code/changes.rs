//! Code that is added or changed while riprap runs, and a catalog that it may not read.

use std::time::Duration;

use super::fixture::{Fixture, database, mark_of};
use super::routes::OTHER_LANGUAGE;
use crate::harness::frontend::{bind, execute, parse, query, sync};

const SCHEMA: &str = "CREATE TABLE t (id int); CREATE FUNCTION f() RETURNS text LANGUAGE sql AS $$ SELECT '' $$";
const TRIGGER: &str = "CREATE TRIGGER marks AFTER INSERT ON t EXECUTE FUNCTION marks()";
const INSERT: &str = "INSERT INTO t VALUES (1)";
/// How long a survey of a small database counts as current.
const PERIOD: Duration = Duration::from_secs(1);

#[tokio::test]
async fn ddl_through_riprap_counts_at_once() {
    let fixture = Fixture::new(1, SCHEMA).await;
    let (mut migration, mut other) = (fixture.client().await, fixture.client().await);
    for (ddl, statement) in [
        (TRIGGER, INSERT),
        ("CREATE OR REPLACE FUNCTION f() RETURNS text LANGUAGE sql AS 'SELECT mark()'", "SELECT f()"),
    ] {
        let mut client = fixture.client().await;
        client.request([parse("s", statement), bind("", "s", &[]), execute(""), sync()]).await.ok();
        assert_eq!(mark_of(&mut client).await, "");
        migration.run(ddl).await;
        client.request([bind("", "s", &[]), execute(""), sync()]).await.ok();
        fixture.assert_mark_follows(&mut client, &mut other, ddl).await;
    }
}

#[tokio::test]
async fn ddl_that_unreadable_code_is_given_counts_at_once() {
    let runs = "CREATE FUNCTION runs(sql text) RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE sql; END'";
    let fixture = Fixture::new(1, &format!("{SCHEMA}; {runs}")).await;
    let (mut migration, mut other) = (fixture.client().await, fixture.client().await);
    let replace = "CREATE OR REPLACE FUNCTION f() RETURNS text LANGUAGE sql AS 'SELECT mark()'";
    let with_literal = query(format!("SELECT runs('{TRIGGER}')"));
    let with_parameter = [parse("", "SELECT runs($1)"), bind("", "", &[replace]), execute(""), sync()].concat();
    for (ddl, statement) in [(with_literal, INSERT), (with_parameter, "SELECT f()")] {
        let mut client = fixture.client().await;
        migration.request([ddl]).await.ok();
        client.run(statement).await;
        fixture.assert_mark_follows(&mut client, &mut other, statement).await;
    }
}

#[tokio::test]
async fn code_counts_in_the_transaction_that_defines_it() {
    let fixture = Fixture::new(1, SCHEMA).await;
    let mut other = fixture.client().await;
    let define = "CREATE FUNCTION g() RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.mark', 'set', false) $$";
    for statements in [
        &["BEGIN", define, "SELECT g()", "DROP FUNCTION g", "COMMIT"][..],
        &["BEGIN", TRIGGER, INSERT, "DROP TRIGGER marks ON t", "COMMIT"],
        &[&format!("{TRIGGER}; {INSERT}")],
    ] {
        let mut client = fixture.client().await;
        for statement in statements {
            client.run(statement).await;
        }
        fixture.assert_mark_follows(&mut client, &mut other, &statements.join("; ")).await;
    }
}

#[tokio::test]
async fn a_new_function_or_view_behind_ripraps_back_counts_at_once() {
    let fixture = Fixture::new(1, "").await;
    let mut other = fixture.client().await;
    for (ddl, statement) in [
        ("CREATE FUNCTION g() RETURNS text LANGUAGE sql AS 'SELECT mark()'", "SELECT g()"),
        ("CREATE VIEW v AS SELECT mark()", "SELECT * FROM v"),
    ] {
        let mut client = fixture.client().await;
        assert_eq!(mark_of(&mut client).await, "");
        fixture.db.run(ddl).await;
        client.run(statement).await;
        fixture.assert_mark_follows(&mut client, &mut other, ddl).await;
    }
}

#[tokio::test]
async fn a_trigger_behind_ripraps_back_counts_after_a_second_and_leaves_nothing_behind() {
    let fixture = Fixture::new(1, SCHEMA).await;
    let (mut early, mut client, mut other) = (fixture.client().await, fixture.client().await, fixture.client().await);
    early.run(INSERT).await;
    fixture.db.run(TRIGGER).await;
    early.run(INSERT).await;
    fixture.riprap.wait_out(PERIOD).await;
    assert_eq!(mark_of(&mut other).await, "");
    client.run(INSERT).await;
    fixture.assert_mark_follows(&mut client, &mut other, TRIGGER).await;
}

#[tokio::test]
async fn clients_stay_apart_when_the_catalog_may_not_be_read() {
    let db = database("").await;
    db.admin().await.run("REVOKE SELECT ON pg_trigger FROM PUBLIC").await;
    let fixture = Fixture::over(db, 1).await;
    let (mut client, mut other) = (fixture.client().await, fixture.client().await);
    assert_eq!(client.value("SELECT mark()").await, "set");
    assert_eq!(mark_of(&mut other).await, "");
    fixture.riprap.wait_for_log(&["permission denied for table pg_trigger"]).await;
    assert_eq!(client.backend().await, other.backend().await);

    // Any statement may now set a global variable of that language.
    fixture.db.admin().await.run(OTHER_LANGUAGE).await;
    let fixture = Fixture::over(fixture.db, 1).await;
    let (mut client, mut other) = (fixture.client().await, fixture.client().await);
    assert_ne!(client.backend().await, other.backend().await);
}
