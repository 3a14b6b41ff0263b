//! The survey's own SQL, run straight on a server.

use std::sync::Arc;

use bytes::Buf;
use riprap::postgres::catalog::{Catalog, Progress, Survey};
use riprap::postgres::sql::{Dialect, Effects, Pin, PinOn, SettingChange};

use super::fixture::{database, mark_of};
use super::routes::{Route, with_routes};
use crate::harness::{Postgres, Wire, wait_until};

async fn survey(client: &mut Wire, previous: Option<&Arc<Catalog>>) -> Arc<Catalog> {
    let mut survey = Survey::new(previous.cloned());
    loop {
        let reply = client.run(survey.sql()).await;
        assert_eq!(reply.assert_status('I').all('N').count(), 0, "{reply:?}");
        for row in reply.all('D') {
            let (count, mut body) = ((&row.body[..]).get_u16(), &row.body[2..]);
            let column = |_| usize::try_from(body.get_i32()).ok().map(|length| body.copy_to_bytes(length).to_vec());
            survey.row((0..count).map(column).collect());
        }
        match survey.finish() {
            Progress::Next(next) => survey = next,
            Progress::Done { catalog, .. } => {
                assert_eq!(catalog.failure(), None);
                return catalog;
            }
        }
    }
}

fn effects(catalog: &Catalog, sql: &str) -> Effects {
    let facts = catalog.scan(sql.as_bytes(), Dialect::default(), &PinOn::default());
    facts.effects.as_deref().cloned().unwrap_or_default()
}

fn marking() -> Effects {
    Effects { settings: vec![SettingChange::Set("app.mark".into())], ..Effects::default() }
}

#[tokio::test]
async fn each_route_is_found_to_do_exactly_what_it_does() {
    let (db, routes) = with_routes().await;
    let mut client = db.direct().wire().await;
    let catalog = survey(&mut client, None).await;
    for Route { statement, is_unreadable } in routes {
        let found = effects(&catalog, statement);
        assert!(if is_unreadable { found.runs_unreadable } else { found == marking() }, "{statement}: {found:?}");
        client.run("RESET ALL").await;
        client.run(statement).await;
        assert_eq!(mark_of(&mut client).await, "set", "{statement}");
    }
    for statement in ["SELECT * FROM people, inserted, with_check, with_default", "DELETE FROM updated"] {
        assert_eq!(effects(&catalog, statement), Effects::default(), "{statement}");
    }
}

/// The server restores settings after these statements, but it keeps locks.
#[tokio::test]
async fn maintenance_and_aliases_of_built_in_functions_are_followed() {
    let db = database(
        "CREATE FUNCTION locks(n int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT n FROM pg_advisory_lock(n)';
         CREATE TABLE t (id int); CREATE INDEX ON t (locks(id));
         CREATE MATERIALIZED VIEW m AS SELECT locks(1) WITH NO DATA;
         CREATE OPERATOR @@@@ (rightarg = bigint, function = pg_try_advisory_lock);
         CREATE VIEW v AS SELECT @@@@ 1",
    )
    .await;
    let alias = "CREATE FUNCTION alias(bigint) RETURNS void LANGUAGE internal AS 'pg_advisory_lock_int8'";
    db.admin().await.run(alias).await;
    let catalog = survey(&mut db.direct().wire().await, None).await;
    for statement in ["ANALYZE", "REINDEX TABLE t", "REFRESH MATERIALIZED VIEW m", "TABLE v", "SELECT alias(1)"] {
        assert!(effects(&catalog, statement).pins.contains(Pin::AdvisoryLock), "{statement}");
    }
    assert_eq!(effects(&catalog, "TABLE m"), Effects::default());
}

#[tokio::test]
async fn any_change_that_attaches_code_is_noticed() {
    let db = database(
        "CREATE DOMAIN checked AS int CHECK (pure(VALUE) = 1); CREATE DOMAIN plain AS int;
         CREATE TYPE holder AS (c checked); CREATE TYPE pair AS (a int);
         CREATE TABLE t (id int, p plain, q pair, h text, a int[]); CREATE TABLE other (id int UNIQUE);
         CREATE TABLE child (LIKE t); CREATE TRIGGER marks AFTER UPDATE ON child EXECUTE FUNCTION marks();
         CREATE FUNCTION harmless(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT 1';
         CREATE INDEX ON t (harmless(id))",
    )
    .await;
    let (mut client, update) = (db.direct().wire().await, "UPDATE t SET id = 1");
    let mut catalog = survey(&mut client, None).await;
    for (change, undo) in [
        ("CREATE TRIGGER g AFTER UPDATE ON t EXECUTE FUNCTION marks()", "DROP TRIGGER g ON t"),
        ("CREATE RULE r AS ON UPDATE TO t DO SELECT mark()", "DROP RULE r ON t"),
        ("CREATE POLICY p ON t USING (pure(id) = 1)", "DROP POLICY p ON t"),
        ("CREATE INDEX i ON t (id) WHERE pure(id) = 1", "DROP INDEX i"),
        ("ALTER TABLE t ALTER id SET DEFAULT pure(1)", "ALTER TABLE t ALTER id DROP DEFAULT"),
        ("ALTER TABLE t ADD CONSTRAINT c CHECK (pure(id) = 1)", "ALTER TABLE t DROP CONSTRAINT c"),
        ("ALTER TABLE t ALTER h TYPE checked USING 1", "ALTER TABLE t ALTER h TYPE text"),
        ("ALTER TABLE t ALTER h TYPE holder USING NULL", "ALTER TABLE t ALTER h TYPE text"),
        ("ALTER TABLE t ALTER a TYPE checked[]", "ALTER TABLE t ALTER a TYPE int[]"),
        ("ALTER TYPE pair ADD ATTRIBUTE b checked", "ALTER TYPE pair DROP ATTRIBUTE b"),
        ("ALTER DOMAIN plain ADD CONSTRAINT c CHECK (pure(VALUE) = 1)", "ALTER DOMAIN plain DROP CONSTRAINT c"),
        ("ALTER DOMAIN plain SET DEFAULT pure(1)", "ALTER DOMAIN plain DROP DEFAULT"),
        ("ALTER TABLE child INHERIT t", "ALTER TABLE child NO INHERIT t"),
        ("ALTER TABLE t RENAME TO u; ALTER TABLE child RENAME TO t", "DROP TABLE t; ALTER TABLE u RENAME TO t"),
        (
            "CREATE OR REPLACE FUNCTION harmless(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT pure(1)'",
            "DROP FUNCTION harmless CASCADE",
        ),
    ] {
        for (sql, expected) in [(change, marking()), (undo, Effects::default())] {
            client.run(sql).await;
            catalog = survey(&mut client, Some(&catalog)).await;
            assert_eq!(effects(&catalog, update), expected, "after {sql}");
        }
    }
}

#[tokio::test]
async fn any_change_in_what_a_search_path_finds_causes_a_new_reading() {
    let db = database("CREATE SCHEMA a; CREATE SCHEMA storage; CREATE TABLE a.t ()").await;
    let (mut client, mut admin, user) = (db.direct().wire().await, db.admin().await, &db.user);
    admin.run(format!("CREATE ROLE supabase_{user}")).await;
    let mut catalog = survey(&mut client, None).await;
    for sql in [
        "ALTER TABLE a.t SET SCHEMA storage",
        &format!("ALTER SCHEMA storage OWNER TO supabase_{user}"),
        &format!("ALTER SCHEMA a RENAME TO {user}"),
        &format!("ALTER SCHEMA {user} RENAME TO {user}_tenant"),
        &format!("CREATE ROLE {user}_tenant"),
    ] {
        admin.run(sql).await;
        let next = survey(&mut client, Some(&catalog)).await;
        assert!(!Arc::ptr_eq(&catalog, &next), "after {sql}");
        catalog = next;
    }
}

#[tokio::test]
async fn everyday_work_causes_no_new_reading() {
    let db = database("CREATE TABLE t (id serial PRIMARY KEY, v text DEFAULT 'a' CHECK (v <> ''))").await;
    let mut client = db.direct().wire().await;
    let catalog = survey(&mut client, None).await;
    for sql in [
        "INSERT INTO t DEFAULT VALUES",
        "TRUNCATE t",
        "VACUUM (FULL, FREEZE, ANALYZE) t",
        "CREATE TEMP TABLE scratch (id serial PRIMARY KEY, v text DEFAULT 'a' CHECK (v <> ''))",
        "DROP TABLE scratch",
    ] {
        client.run(sql).await;
        assert!(Arc::ptr_eq(&catalog, &survey(&mut client, Some(&catalog)).await), "after {sql}");
    }
}

#[tokio::test]
async fn neither_locks_nor_the_clients_settings_get_in_its_way() {
    let (db, routes) = with_routes().await;
    let mut holder = db.admin().await;
    let tables = "SELECT string_agg(relname, ',') FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'p', 'v')";
    let tables = holder.value(tables).await;
    holder.run(format!("BEGIN; LOCK TABLE {tables}")).await;

    let mut client = db.direct().wire().await;
    client
        .run(
            "CREATE TEMP TABLE pg_proc (); SET search_path = pg_temp, public, pg_catalog; SET client_encoding = 'SJIS';
             SET default_transaction_isolation = serializable; SET default_transaction_read_only = on;
             SET default_transaction_deferrable = on; SET transform_null_equals = on; SET array_nulls = off;
             SET enable_seqscan = off; SET enable_indexscan = off; SET work_mem = '64kB'; SET statement_timeout = '1h'",
        )
        .await;
    let settings = "SELECT string_agg(name || setting, ',') FROM pg_catalog.pg_settings";
    let before = client.value(settings).await;
    let catalog = survey(&mut client, None).await;
    assert!(Arc::ptr_eq(&catalog, &survey(&mut client, Some(&catalog)).await));
    assert_eq!(client.value(settings).await, before);
    for route in routes.iter().filter(|route| !route.is_unreadable) {
        assert_eq!(effects(&catalog, route.statement), marking(), "{}", route.statement);
    }
}

#[tokio::test]
async fn it_notices_a_change_on_a_standby() {
    let primary = Postgres::new().await;
    let db = primary.database().await;
    let standby = primary.standby().await;
    let mut client = db.at(standby.address()).param("transform_null_equals", "on").wire().await;
    let mut catalog = survey(&mut client, None).await;
    db.run("CREATE VIEW v AS SELECT set_config('app.mark', '', false)").await;
    wait_until("the view to be surveyed", async || {
        catalog = survey(&mut client, Some(&catalog)).await;
        effects(&catalog, "TABLE v") == marking()
    })
    .await;
}
