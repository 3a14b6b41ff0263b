//! Every way in which a statement can run code that it does not spell out. `routes.sql` lists most of them.

use super::fixture::{Fixture, database, mark_of};
use crate::harness::Database;
use crate::harness::frontend::{bind, copy_data, copy_done, execute, function_call, parse, sync};

/// PL/pgSQL by a name that riprap does not know, since no other language need be installed.
pub const OTHER_LANGUAGE: &str = "CREATE TRUSTED LANGUAGE other HANDLER plpgsql_call_handler";

pub struct Route {
    pub statement: &'static str,
    pub is_unreadable: bool,
}

/// A new database, and the routes in it.
pub async fn with_routes() -> (Database, Vec<Route>) {
    let db = database("").await;
    db.admin().await.run(OTHER_LANGUAGE).await;
    let (version, mut schema, mut routes) = (db.version, String::new(), Vec::new());
    for paragraph in include_str!("routes.sql").trim().split("\n\n").skip(1) {
        let least = paragraph.strip_prefix("-- From version ").map_or(0, |rest| rest[..2].parse().unwrap());
        if version >= least {
            let (setup, statement) = paragraph.rsplit_once('\n').unwrap_or(("", paragraph));
            schema.extend([setup, "\n"]);
            routes.push(Route { statement, is_unreadable: paragraph.starts_with("-- Unreadable") });
        }
    }
    db.run(&schema).await;
    (db, routes)
}

#[tokio::test]
async fn a_setting_follows_its_client_whichever_way_it_was_set() {
    let (db, routes) = with_routes().await;
    let fixture = Fixture::over(db, 1).await;
    let mut other = fixture.client().await;
    for Route { statement, .. } in routes {
        let mut client = fixture.client().await;
        client.run(statement).await;
        fixture.assert_mark_follows(&mut client, &mut other, statement).await;
    }
}

#[tokio::test]
async fn it_follows_whichever_messages_ran_the_code() {
    let schema = "CREATE TABLE t (id int); CREATE TRIGGER marks AFTER INSERT ON t EXECUTE FUNCTION marks()";
    let fixture = Fixture::new(1, schema).await;
    let mut other = fixture.client().await;

    let mut client = fixture.client().await;
    client.request([parse("s", "INSERT INTO t VALUES ($1)"), sync()]).await.ok();
    assert_eq!(mark_of(&mut other).await, "");
    client.request([bind("", "s", &["1"]), execute(""), sync()]).await.ok();
    fixture.assert_mark_follows(&mut client, &mut other, "a prepared statement").await;

    let mut client = fixture.client().await;
    client.start("COPY t FROM STDIN").await;
    client.until('G').await;
    client.request([copy_data("1\n"), copy_done()]).await.ok();
    fixture.assert_mark_follows(&mut client, &mut other, "COPY").await;

    let mut client = fixture.client().await;
    client.run(format!("SELECT '{}', mark()", "x".repeat(2 << 20))).await;
    fixture.assert_mark_follows(&mut client, &mut other, "a statement that is streamed").await;

    let mut client = fixture.client().await;
    let oid = fixture.db.value("SELECT 'mark'::regproc::oid").await;
    client.request([function_call(oid.parse().unwrap(), &[])]).await.ok();
    fixture.assert_mark_follows(&mut client, &mut other, "a FunctionCall").await;
}

#[tokio::test]
async fn it_follows_from_an_event_trigger_and_a_login_trigger_marks_everyone() {
    let db = database("CREATE FUNCTION on_ddl() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN PERFORM mark(); END'");
    let db = db.await;
    db.admin().await.run("CREATE EVENT TRIGGER marks ON ddl_command_end EXECUTE FUNCTION on_ddl()").await;
    let fixture = Fixture::over(db, 1).await;
    let mut other = fixture.client().await;
    for statement in ["CREATE TABLE t ()", "COMMENT ON TABLE t IS ''", "SELECT 1 AS id INTO u", "DROP TABLE t"] {
        let mut client = fixture.client().await;
        client.run(statement).await;
        fixture.assert_mark_follows(&mut client, &mut other, statement).await;
    }

    // Older servers have no login triggers.
    if fixture.db.version >= 17 {
        fixture.db.admin().await.run("CREATE EVENT TRIGGER greets ON login EXECUTE FUNCTION on_ddl()").await;
        let fixture = Fixture::over(fixture.db, 1).await;
        let mut other = fixture.client().await;
        for statement in [
            "SET app.mark = 'own'",
            "RESET app.mark",
            "RESET ALL",
            "DISCARD ALL",
            "SELECT ts_stat('SELECT ''a''::tsvector')",
        ] {
            fixture.client().await.run(statement).await;
            assert_eq!(mark_of(&mut other).await, "set", "after {statement}");
        }
        // The client's own value follows it to a second connection, which is then no good to others either.
        let mut client = fixture.client().await;
        client.run("SET app.mark = 'own'").await;
        for _ in 0..2 {
            assert_eq!(mark_of(&mut other).await, "set");
            assert_eq!(mark_of(&mut client).await, "own");
        }
        let fixture = Fixture::over(fixture.db, 2).await;
        let (mut client, mut other) = (fixture.client().await, fixture.client().await);
        client.run("RESET app.mark").await;
        assert_eq!((&*mark_of(&mut other).await, &*mark_of(&mut client).await), ("set", ""));
    }
}

#[tokio::test]
async fn a_rollback_undoes_it() {
    let fixture = Fixture::new(1, "").await;
    let (mut client, mut other) = (fixture.client().await, fixture.client().await);
    client.run("BEGIN").await;
    assert_eq!(client.value("SELECT mark()").await, "set");
    client.run("ROLLBACK").await;
    client.query("SELECT 1 / (length(mark()) - 3)").await.assert_error("22012");
    assert_eq!([mark_of(&mut other).await, mark_of(&mut client).await], ["", ""]);
}
