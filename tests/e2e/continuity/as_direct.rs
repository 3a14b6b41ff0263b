//! While nothing fails, reading a transaction's id shows in no reply, and costs at most one round trip.

use super::fixture::{Fixture, INSERT};
use super::script::{Script, finish, in_both_protocols, play};
use crate::harness::frontend::*;
use crate::harness::{Database, REPORTING};

const SCHEMA: &str = "
    CREATE FUNCTION chatty(n int) RETURNS int LANGUAGE plpgsql AS $$BEGIN RAISE NOTICE 'row %', n; RETURN put(n); END$$;
    CREATE FUNCTION at_commit() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE NOTICE 'at commit'; RETURN NULL; END$$;
    CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON keyed INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION at_commit();
    CREATE PROCEDURE stepwise() LANGUAGE plpgsql AS $$BEGIN PERFORM put(1); COMMIT; PERFORM put(2); END$$;";

async fn assert_as_direct(scripts: impl IntoIterator<Item = Script>) {
    let mut fixture = Fixture::on(Database::shared().await, SCHEMA, "").await;
    for (index, script) in scripts.into_iter().enumerate() {
        let expected = finish(script.steps(), &mut fixture.direct).await;
        assert_eq!(finish(script.steps(), &mut fixture.client).await, expected, "in script {index}");
    }
}

fn each_in_both_protocols(statements: &[&str]) -> impl Iterator<Item = Script> {
    statements.iter().flat_map(|sql| in_both_protocols(&[sql]))
}

#[tokio::test]
async fn a_lone_write_gives_its_rows_and_notices() {
    assert_as_direct(each_in_both_protocols(&[
        INSERT,
        "INSERT INTO t VALUES (1), (2) RETURNING *",
        "UPDATE t SET n = 0 RETURNING n",
        "INSERT INTO t SELECT generate_series(1, 3000) RETURNING n, repeat('x', 99)",
        "INSERT INTO t VALUES (1) RETURNING repeat('x', 2000000)",
        "SELECT chatty(generate_series(1, 3))",
        "INSERT INTO keyed VALUES (chatty(1)) RETURNING n",
        "WITH w AS (INSERT INTO t VALUES (1) RETURNING n) SELECT * FROM w",
        "COPY (INSERT INTO t VALUES (1) RETURNING n) TO STDOUT",
        "SELECT put(1), current_query(), current_setting('transaction_isolation')",
    ]))
    .await;
}

#[tokio::test]
async fn a_lone_write_gives_its_errors_and_their_positions() {
    assert_as_direct(each_in_both_protocols(&[
        "INSERT INTO once VALUES (1), (1)",
        "INSERT INTO once VALUES (put(1)), (1) RETURNING n",
        "INSERT INTO keyed VALUES (1), (1)",
        "INSERT INTO t (missing) VALUES (1)",
        "INSERT INTO t VALUES (1) oops",
        "INSERT INTO t VALUES ('unterminated",
        "SELECT put(n) / n FROM generate_series(-2, 2) n",
    ]))
    .await;
}

#[tokio::test]
async fn a_query_with_several_statements_commits_them_together() {
    assert_as_direct(
        [
            "INSERT INTO t VALUES (1); SELECT n FROM t; DELETE FROM t RETURNING n",
            ";; INSERT INTO t VALUES (1);; /* ; */ ; -- ;",
            "INSERT INTO t VALUES (1); SELECT 1 / 0; INSERT INTO t VALUES (2)",
            "INSERT INTO t VALUES (1); SELECT missing",
            "INSERT INTO once VALUES (1), (1); SELECT put(1)",
            "INSERT INTO once VALUES (1), (1); SET app.tenant = 'a'",
            "SET app.tenant = 'a'; SET LOCAL work_mem = '7MB'; INSERT INTO t VALUES (1, current_setting('work_mem'))",
            "INSERT INTO t VALUES (1); SET application_name = 'renamed'",
            "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; INSERT INTO t VALUES (1)",
            "SET TRANSACTION READ ONLY; INSERT INTO t VALUES (1)",
            "SET CONSTRAINTS ALL IMMEDIATE; INSERT INTO once VALUES (1), (1)",
            "INSERT INTO t VALUES (1); SAVEPOINT a",
            "INSERT INTO t VALUES (1); COMMIT; SELECT 1 / 0",
            "INSERT INTO t VALUES (1); ROLLBACK; INSERT INTO t VALUES (2)",
            "INSERT INTO t VALUES (1); DISCARD ALL",
        ]
        .map(|sql| Script::simple(&[sql])),
    )
    .await;
}

#[tokio::test]
async fn what_cannot_run_in_a_block_is_not_put_in_one() {
    assert_as_direct(each_in_both_protocols(&[
        "CALL stepwise()",
        "DO $$BEGIN PERFORM put(1); COMMIT; END$$",
        "VACUUM t",
        "REINDEX TABLE CONCURRENTLY keyed",
        "LOCK TABLE t",
        "DECLARE c CURSOR FOR SELECT put(1)",
    ]))
    .await;
}

#[tokio::test]
async fn a_lone_copy_succeeds_and_fails_as_it_does_direct() {
    let endings = [
        [copy_data("1\n2\n"), copy_done()],
        [copy_data("1\n1\n"), copy_done()],
        [copy_data("not a number\n"), copy_done()],
        [copy_data("1\n"), copy_fail("no more")],
    ];
    assert_as_direct(endings.iter().flat_map(|ending| {
        let start = |parts: &[Vec<u8>]| Script::default().exchange(parts, "G");
        [
            start(&[query("COPY once FROM STDIN")]).request(ending),
            start(&[query("SELECT put(1); COPY once FROM STDIN; SELECT put(2)")]).request(ending),
            start(&[statement("COPY once FROM STDIN"), sync()]).request(&[ending.concat(), sync()]),
        ]
    }))
    .await;
}

#[tokio::test]
async fn pipelined_lone_writes_commit_one_by_one() {
    let twice = "INSERT INTO once VALUES (1), (1)";
    let extended = [INSERT, twice, INSERT].map(|sql| [statement(sql), sync()].concat());
    let suspended = [parse("", "SELECT put(generate_series(1, 3))"), bind("", "", &[]), fetch("", 1), sync()];
    assert_as_direct([
        Script::default().exchange(&[INSERT, twice, INSERT].map(query), "ZZZ"),
        Script::default().exchange(&extended, "ZZZ"),
        Script::default().exchange(&[query("SELECT 1"), query(INSERT)], "ZZ"),
        Script::default().exchange(&[query("BEGIN; oops"), query(INSERT)], "ZZ"),
        Script::default().request(&suspended),
        Script::extended(&[INSERT]).request(&[bind("", "", &[]), execute(""), sync()]),
    ])
    .await;
}

#[tokio::test]
async fn a_statement_that_takes_no_snapshot_is_followed_by_none() {
    let level = "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE";
    let statements = ["LOCK TABLE t", "SET CONSTRAINTS ALL DEFERRED", "NOTIFY news"];
    assert_as_direct(
        statements.into_iter().flat_map(|sql| in_both_protocols(&["BEGIN", sql, level, INSERT, "COMMIT"])),
    )
    .await;
}

#[tokio::test]
async fn a_lone_write_notifies_once_and_only_if_it_commits() {
    let mut fixture = Fixture::new("").await;
    fixture.client.run("LISTEN news").await;
    let failed = fixture.client.query("INSERT INTO once VALUES (1), (1); NOTIFY news, 'failed'").await;
    assert_eq!(failed.assert_error("23505").tags(), "CEZ");
    let (simple, extended) = ("NOTIFY news, 'simple'", "SELECT pg_notify('news', 'extended'), put(1)");
    assert_eq!(fixture.client.query(simple).await.tags(), "CAZ");
    assert_eq!(fixture.client.extended(extended).await.tags(), "12DCAZ");
}

#[tokio::test]
async fn a_cancelled_lone_write_is_rolled_back() {
    let mut fixture = Fixture::new("").await;
    let slow = "SELECT put(1), pg_sleep(600)";
    for (request, tags) in [(query(slow), "TEZ"), ([statement(slow), sync()].concat(), "12EZ")] {
        fixture.client.send([request]).await;
        fixture.db.wait_for_sleeper().await;
        fixture.client.cancel().await;
        assert_eq!(fixture.client.reply().await.assert_error("57014").assert_status('I').tags(), tags);
        fixture.client.assert_usable().await;
    }
    assert_eq!(fixture.rows().await, "");
}

/// The fewest in several runs, because riprap now and then sends a query of its own.
async fn round_trips(fixture: &mut Fixture, script: &Script) -> usize {
    let mut fewest = usize::MAX;
    for _ in 0..5 {
        let before = fixture.relay.round_trips();
        play(script.steps(), &mut fixture.client).await;
        fewest = fewest.min(fixture.relay.round_trips() - before);
    }
    fewest
}

#[tokio::test]
async fn only_a_lone_write_costs_a_round_trip() {
    let (mut on, mut off) = tokio::join!(Fixture::new(""), Fixture::new(REPORTING));
    for (statements, without, extra) in [
        (&["SELECT count(*) FROM keyed"][..], 1, 0),
        (&["BEGIN", "SELECT count(*) FROM keyed", "COMMIT"], 2, 0),
        (&["BEGIN", INSERT, INSERT, "SELECT 1", "COMMIT"], 4, 0),
        (&["BEGIN", INSERT, "COMMIT"], 2, 0),
        (&[INSERT], 1, 1),
        (&["SELECT put(1)"], 1, 1),
    ] {
        for script in in_both_protocols(statements) {
            let counts = (round_trips(&mut off, &script).await, round_trips(&mut on, &script).await);
            assert_eq!(counts, (without, without + extra), "{statements:?}");
        }
    }
}

#[tokio::test]
async fn the_isolation_level_can_be_set_until_the_client_takes_its_snapshot() {
    let isolate = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ";
    let blocks = ["LOCK t", "NOTIFY c", "LISTEN c"].map(|first| ["BEGIN", first, isolate, INSERT, "ROLLBACK"]);
    assert_as_direct(blocks.iter().flat_map(|block| in_both_protocols(block))).await;
}

#[tokio::test]
async fn another_clients_draw_from_a_sequence_takes_no_snapshot_for_this_one() {
    let mut fixture = Fixture::on(Database::shared().await, "CREATE SEQUENCE s", "max_connections = 1").await;
    fixture.db.via(&fixture.riprap).wire().await.run("SELECT nextval('s')").await;
    fixture.begin(&["SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"]).await;
    fixture.client.query("SELECT lastval()").await.assert_error("55000");
}

#[tokio::test]
async fn a_write_may_share_its_query_with_deallocate_all() {
    let both = "INSERT INTO t VALUES (1); DEALLOCATE ALL";
    let mut fixture = Fixture::new("").await;
    for sql in [INSERT, both, "BEGIN", INSERT, both, "COMMIT"] {
        fixture.client.run(sql).await;
    }
    assert_eq!(fixture.rows().await, "1 1 1 1");
}
