//! A lone read that was in flight runs again once, if the catalog shows that it cannot have written.

use crate::harness::frontend::*;
use crate::harness::{Postgres, Reply, Riprap};

use super::Fixture;

impl Fixture {
    /// The reply to `sql`, which reaches the server but whose first answer is lost.
    async fn interrupted(&mut self, sql: &str) -> Reply {
        self.relay.lose_answer_to("/* marked */");
        let reply = self.client.query(format!("{sql} /* marked */")).await;
        self.relay.wait_for_fault().await;
        reply
    }
}

#[tokio::test]
async fn a_replayed_read_looks_like_any_other() {
    let mut fixture = Fixture::new("").await;
    fixture.db.run("INSERT INTO t VALUES (1), (2); CREATE VIEW v AS SELECT lower(n::text) FROM t").await;
    for sql in [
        "SELECT * FROM t",
        "TABLE v",
        "WITH w AS (SELECT n FROM t) SELECT sum(n) FROM w",
        "SELECT random() < 2, pg_sleep(0), clock_timestamp() >= now()",
        "SELECT 'nextval(1); INSERT'",
    ] {
        let expected = fixture.client.run(sql).await;
        assert_eq!(fixture.interrupted(sql).await, expected, "{sql}");
    }
    fixture.client.run("INSERT INTO t VALUES (3)").await.assert_status('I');
}

#[tokio::test]
async fn a_prepared_read_is_replayed_with_its_parameters_and_settings() {
    let Fixture { mut client, riprap: _riprap, relay, .. } = Fixture::new("").await;
    client.run("SET app.tenant = 'acme'").await;
    let prepare = parse("s", "SELECT $1 || current_setting('app.tenant') || current_setting('transaction_read_only')");
    let call = [bind("", "s", &["marked"]), describe_portal(""), execute(""), sync()].concat();
    for (request, tags) in [([prepare, call.clone()].concat(), "12TDCZ"), (call, "2TDCZ")] {
        relay.lose_answer_to("marked");
        let reply = client.request([request]).await;
        assert_eq!(reply.assert_status('I').value(), "markedacmeon");
        assert_eq!(reply.tags(), tags);
    }
}

#[tokio::test]
async fn a_read_that_may_have_written_is_unknown_and_ran_once() {
    let mut fixture = Fixture::reporting("").await;
    fixture
        .db
        .run(
            r#"CREATE FUNCTION "Bump"() RETURNS int LANGUAGE sql AS 'INSERT INTO t VALUES (1) RETURNING n';
        CREATE FUNCTION liar() RETURNS int STABLE LANGUAGE plpgsql AS $$BEGIN RETURN U&"B\0075mp"(); END$$;
        CREATE SCHEMA own;
        CREATE FUNCTION lazy() RETURNS int LANGUAGE plpgsql AS
            'BEGIN IF NOT EXISTS (TABLE t) THEN INSERT INTO t VALUES (1); END IF; RETURN 1; END';
        CREATE VIEW lazy_view AS SELECT lazy();
        CREATE VIEW over_lazy_view AS TABLE lazy_view;
        CREATE FUNCTION own.clock_timestamp() RETURNS int LANGUAGE sql AS 'SELECT lazy()'"#,
        )
        .await;
    // A second `lazy()` would pass the read-only transaction, so only the catalog can stop it.
    for sql in [
        r#"SELECT "Bump"()"#,
        "SELECT liar()",
        "SELECT * FROM public.LAZY ()",
        "SELECT * FROM over_lazy_view",
        "SELECT own.clock_timestamp()",
    ] {
        let reply = fixture.interrupted(sql).await;
        assert_eq!(reply.code().as_deref(), Some("08R07"), "{sql} gave {reply:?}");
        reply.assert_signal("08R07", "unknown", "outcome_unknown").assert_status('I');
        assert_eq!(fixture.client.run("DELETE FROM t").await.commands(), ["DELETE 1"], "{sql}");
    }
}

/// Functions that notify, which a read-only transaction allows, behind everything that calls without naming.
const HIDDEN: &str = "
    CREATE TABLE one (n int); INSERT INTO one VALUES (1);
    CREATE FUNCTION ping(one) RETURNS int LANGUAGE sql AS $$SELECT pg_notify('c', ''); SELECT 1$$;
    CREATE FUNCTION pong(int, int) RETURNS int LANGUAGE sql AS $$SELECT pg_notify('c', ''); SELECT 1$$;
    CREATE OPERATOR <+> (LEFTARG = int, RIGHTARG = int, FUNCTION = pong);
    CREATE OPERATOR ~~ (LEFTARG = int, RIGHTARG = int, FUNCTION = pong);
    CREATE CAST (one AS int) WITH FUNCTION ping(one);
    CREATE TYPE two AS (n int);
    CREATE FUNCTION peng(two) RETURNS text LANGUAGE sql AS $$SELECT pg_notify('c', ''); SELECT 'x'$$;
    CREATE CAST (two AS text) WITH FUNCTION peng(two) AS IMPLICIT;
    CREATE TABLE twos AS SELECT ROW(1)::two AS pair;
    CREATE DOMAIN loud AS int CHECK (pong(VALUE, 0) = 1);
    CREATE DOMAIN louder AS loud;
    CREATE FUNCTION takes(loud) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN 1; END';
    CREATE FUNCTION defaults(n int = pong(1, 1)) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN n; END';
    CREATE FUNCTION stable() RETURNS void STABLE LANGUAGE plpgsql AS $$BEGIN PERFORM pg_notify('c', ''); END$$;
    CREATE FUNCTION by_field() RETURNS int STABLE LANGUAGE sql AS 'SELECT one.ping FROM one';
    CREATE FUNCTION by_operator() RETURNS int STABLE LANGUAGE sql AS 'SELECT 1 <+> 1';
    CREATE FUNCTION by_cast() RETURNS int STABLE LANGUAGE sql AS 'SELECT one::int FROM one';
    CREATE FUNCTION by_domain() RETURNS int STABLE LANGUAGE plpgsql AS 'DECLARE x loud := 1; BEGIN RETURN 1; END';
    CREATE FUNCTION by_text(text) RETURNS void STABLE LANGUAGE plpgsql AS 'BEGIN EXECUTE $1; END';
    CREATE FUNCTION by_spaces() RETURNS int STABLE LANGUAGE sql AS 'SELECT one . ping FROM one';
    CREATE FUNCTION by_comment() RETURNS int STABLE LANGUAGE sql AS 'SELECT PONG /* c */ (1, 1)';
    CREATE VIEW \"my view\" AS SELECT pong(1, 1);
    CREATE FUNCTION by_quotes() RETURNS int STABLE LANGUAGE sql AS 'TABLE \"my view\"';
    CREATE AGGREGATE total (int) (SFUNC = pong, STYPE = int, INITCOND = 0);
    CREATE VIEW checked AS SELECT n::loud::int FROM one;
    CREATE VIEW totalled AS SELECT total(n) FROM one";

#[tokio::test]
async fn a_function_that_is_not_named_as_one_runs_once() {
    let mut fixture = Fixture::reporting("").await;
    fixture.db.run(HIDDEN).await;
    let mut listener = fixture.db.direct().wire().await;
    listener.run("LISTEN c").await;
    for sql in [
        "SELECT one.ping FROM one",
        "SELECT (o).ping FROM one AS o",
        "SELECT 1 <+> 2",
        "SELECT 1 OPERATOR(public.<+>) 2",
        "SELECT 1 LIKE 2",
        "SELECT one::integer FROM one",
        "SELECT CAST(one AS integer) FROM one",
        "SELECT upper(pair) FROM twos",
        "SELECT 1::loud",
        "SELECT louder '1'",
        "SELECT takes(1)",
        "SELECT defaults()",
        "SELECT stable()",
        "SELECT total(1)",
        "SELECT by_field()",
        "SELECT by_operator()",
        "SELECT by_cast()",
        "SELECT by_domain()",
        "SELECT table_to_xml('checked', true, true, '')",
        "SELECT by_text('SELECT pong(1, 1)')",
        "SELECT by_spaces()",
        "SELECT by_comment()",
        "SELECT by_quotes()",
        "TABLE checked",
        "TABLE totalled",
    ] {
        assert_eq!(fixture.interrupted(sql).await.code().as_deref(), Some("08R07"), "{sql}");
        listener.until('A').await;
        assert_eq!(listener.run("").await.tags(), "IZ", "{sql}");
    }
    for harmless in ["SELECT one.n FROM one", "SELECT n + 1 FROM one WHERE n = 1", "SELECT count(*)::int FROM t"] {
        fixture.interrupted(harmless).await.ok();
    }
}

#[tokio::test]
async fn a_parameter_of_a_domain_with_a_volatile_check_is_not_bound_twice() {
    let Fixture { mut client, riprap: _riprap, relay, db } = Fixture::reporting("").await;
    db.run(HIDDEN).await;
    let domain: u32 = db.value("SELECT 'loud'::regtype::oid").await.parse().unwrap();
    let parse = frame(b'P', [&b"\0SELECT $1\0\0\x01"[..], &domain.to_be_bytes()].concat());
    relay.lose_answer_to("SELECT $1");
    client.request([parse, bind("", "", &["1"]), execute(""), sync()]).await.assert_error("08R07");
}

#[tokio::test]
async fn a_read_of_a_foreign_table_is_unknown() {
    let mut fixture = Fixture::new("").await;
    let setup = "CREATE EXTENSION file_fdw; CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;
        CREATE FOREIGN TABLE far (n int) SERVER files OPTIONS (filename '/dev/null');
        CREATE VIEW near AS TABLE far; CREATE TABLE parent (n int); ALTER TABLE far INHERIT parent;
        GRANT SELECT ON far, near, parent TO PUBLIC";
    fixture.db.admin().await.run(setup).await;
    for sql in ["SELECT * FROM far", "SELECT * FROM near", "TABLE parent"] {
        fixture.interrupted(sql).await.assert_signal("08R07", "unknown", "outcome_unknown");
    }
}

#[tokio::test]
async fn the_catalog_is_asked_at_the_moment_of_the_loss() {
    let mut fixture = Fixture::new("").await;
    fixture.db.run("CREATE FUNCTION f() RETURNS int STABLE LANGUAGE sql AS 'SELECT 1'").await;
    assert_eq!(fixture.interrupted("SELECT f()").await.value(), "1");
    fixture.db.run("ALTER FUNCTION f() VOLATILE").await;
    fixture.interrupted("SELECT f()").await.assert_error("08R07");
}

#[tokio::test]
async fn a_read_is_not_replayed_with_replay_reads_off() {
    let mut fixture = Fixture::new("replay_reads = false").await;
    let reply = fixture.interrupted("SELECT 1").await;
    reply.assert_signal("08R07", "unknown", "outcome_unknown");
    fixture.client.assert_usable().await;
}

#[tokio::test]
async fn a_read_is_replayed_only_once() {
    let Fixture { mut client, riprap: _riprap, relay, db } = Fixture::new("").await;
    client.start("SELECT pg_sleep(600)").await;
    db.wait_for_sleeper().await;
    let since = db.value("SELECT now()").await;
    relay.cut();
    db.wait_for_backends(1, &format!("wait_event = 'PgSleep' AND backend_start > '{since}'")).await;
    relay.cut();
    let reply = client.reply().await;
    reply.assert_signal("08R07", "unknown", "outcome_unknown");
    client.assert_usable().await;
}

#[tokio::test]
async fn a_read_whose_rows_have_started_to_arrive_is_not_replayed() {
    let Fixture { mut client, riprap: _riprap, relay, db } = Fixture::new("").await;
    client.start("SELECT n, pg_sleep(n / 50000 * 600) FROM generate_series(1, 50000) n").await;
    client.until('D').await;
    db.wait_for_sleeper().await;
    relay.cut();
    let rest = client.reply().await;
    rest.assert_signal("08R07", "unknown", "outcome_unknown");
    assert!(rest.all('D').zip(2..).all(|(row, n)| row.columns()[0] == n.to_string()));
    client.assert_usable().await;
}

#[tokio::test]
async fn a_read_that_an_administrator_terminated_is_not_replayed() {
    let Fixture { mut client, riprap: _riprap, relay: _relay, db } = Fixture::new("").await;
    client.start("SELECT pg_sleep(600)").await;
    db.wait_for_sleeper().await;
    db.terminate_backends().await;
    let reply = client.reply().await;
    reply.assert_signal("40001", "transaction", "transaction_lost").assert_status('I');
    assert!(reply.error().detail().contains("57P01"), "{reply:?}");
    client.assert_usable().await;
}

#[tokio::test]
async fn a_read_that_a_restart_terminated_is_replayed() {
    let mut server = Postgres::new().await;
    let db = server.database().await;
    let riprap = Riprap::start(&db, "connect_timeout = '1m'").await;
    let mut client = db.via(&riprap).wire().await;
    let started = client.value("SELECT pg_postmaster_start_time()").await;
    let sleep = format!("pg_sleep(600 * (pg_postmaster_start_time() = '{started}')::int)");
    client.start(format!("SELECT 'done' FROM {sleep}")).await;
    db.wait_for_sleeper().await;
    server.restart().await;
    let reply = client.reply().await;
    assert_eq!((reply.value().as_str(), reply.tags().as_str()), ("done", "TDCZ"));
}

#[tokio::test]
async fn a_select_with_a_built_in_side_effect_is_unknown() {
    let mut fixture = Fixture::reporting("").await;
    fixture.db.run("CREATE SEQUENCE s").await;
    for sql in ["SELECT nextval('s')", "SELECT pg_notify('news', '')", "SELECT 1 AS n INTO copy", "SELECT lo_create(0)"]
    {
        fixture.interrupted(sql).await.assert_signal("08R07", "unknown", "outcome_unknown");
    }
    assert_eq!(fixture.client.value("SELECT nextval('s')").await, "2");
}

#[tokio::test]
async fn a_lost_prepare_goes_unnoticed() {
    let Fixture { mut client, riprap: _riprap, relay, .. } = Fixture::new("").await;
    relay.lose_answer_to("INSERT");
    let prepare = [parse("s", "INSERT INTO t VALUES ($1)"), describe_statement("s"), sync()];
    assert_eq!(client.request(prepare).await.tags(), "1tnZ");
    relay.wait_for_fault().await;
    let reply = client.request([bind("", "s", &["1"]), execute(""), sync()]).await;
    assert_eq!(reply.commands(), ["INSERT 0 1"]);
}

#[tokio::test]
async fn the_read_only_transaction_does_not_cover_a_write_that_follows_the_replayed_read() {
    let Fixture { mut client, riprap, relay, db } = Fixture::new("connect_timeout = '1m'").await;
    let holder = db.lock("t").await;
    client.start("SELECT count(*) FROM t").await;
    db.wait_for_blocked().await;
    relay.go_down();
    riprap.wait_for_waiters(1).await;
    client.start("INSERT INTO t VALUES (1)").await;
    drop(holder);
    relay.heal();
    assert_eq!(client.reply().await.value(), "0");
    assert_eq!(client.reply().await.commands(), ["INSERT 0 1"]);
}
