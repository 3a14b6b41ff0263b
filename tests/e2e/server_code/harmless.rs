//! Code that leaves the session alone pins nobody, and costs no query.

use super::fixture::Fixture;
use crate::harness::BACKEND;
use crate::harness::Postgres;

/// `set_tenant` is there to show that code which is not run does not count.
const SCHEMA: &str = "
    CREATE TABLE accounts (id int, changed_at timestamptz); INSERT INTO accounts VALUES (1);
    CREATE TABLE accounts_log (LIKE accounts); CREATE TABLE totals AS SELECT 0 AS n;
    CREATE TABLE audit (id bigserial, who text DEFAULT current_setting('app.user', true), what jsonb);
    CREATE FUNCTION set_tenant(t text) RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.tenant', t, false) $$;
    CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.changed_at := now(); RETURN NEW; END';
    CREATE FUNCTION audit() RETURNS trigger SECURITY DEFINER SET search_path = public, pg_temp LANGUAGE plpgsql AS $$
    BEGIN
        PERFORM set_config('app.auditing', 'on', true), pg_advisory_xact_lock(1);
        INSERT INTO audit (what) VALUES (to_jsonb(NEW));
        EXECUTE format('INSERT INTO %I.%I SELECT ($1).*', TG_TABLE_SCHEMA, TG_TABLE_NAME || '_log') USING NEW;
        EXECUTE format('UPDATE %I SET %I = %2$I + 1', TG_ARGV[0], TG_ARGV[1]);
        RETURN NULL;
    END $$;
    CREATE TRIGGER touch BEFORE UPDATE ON accounts FOR EACH ROW EXECUTE FUNCTION touch();
    CREATE TRIGGER audit AFTER UPDATE ON accounts FOR EACH ROW EXECUTE FUNCTION audit('totals', 'n')";

#[tokio::test]
async fn ordinary_triggers_add_no_query_and_no_pin() {
    let server = Postgres::with("log_statement = all").await;
    let db = server.database().await;
    db.run(SCHEMA).await;
    let fixture = Fixture::over(db, 1).await;
    let mut clients = [fixture.client().await, fixture.client().await];
    let mut rounds = async |count| {
        for turn in 0..count {
            clients[turn % 2].run("UPDATE accounts SET id = 1").await;
        }
    };
    rounds(2).await;
    let start = server.log().len();
    rounds(20).await;

    let log = server.log().split_off(start);
    let queries = log.lines().filter(|line| line.contains("LOG:  statement: ") || line.contains("LOG:  execute "));
    // The survey is renewed as time passes, whatever the clients run.
    let queries = queries.filter(|line| !line.contains("SELECT 'version'"));
    // Every lone write gets these, with or without a trigger.
    let wraps =
        |line: &str| [": BEGIN", ": COMMIT", "pg_current_xact_id_if_assigned"].iter().any(|it| line.contains(it));
    let queries: Vec<_> = queries.filter(|line| !wraps(line)).collect();
    assert!(queries.iter().all(|line| line.contains("UPDATE accounts")) && queries.len() == 20, "{queries:#?}");
    assert_eq!(fixture.db.value("SELECT n FROM totals").await, "22");
}

#[tokio::test]
async fn unreadable_code_that_leaves_nothing_pins_nobody() {
    let schema = "CREATE TABLE t AS SELECT 1 AS id; CREATE FUNCTION count_of(filter text, OUT n int) LANGUAGE plpgsql
        AS $$ BEGIN EXECUTE 'SELECT count(*) FROM t WHERE ' || filter INTO n; END $$";
    let fixture = Fixture::new(1, schema).await;
    let mut clients = [fixture.client().await, fixture.client().await];
    let backend = clients[0].backend().await;
    for turn in 0..4 {
        let reply = clients[turn % 2].run(format!("SELECT count_of('id = 1'), {BACKEND}")).await;
        assert_eq!(reply.rows(), [["1", &backend]]);
    }
}
