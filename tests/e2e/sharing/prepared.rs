//! Prepared statements follow their client.

use super::fixture::{Fixture, setting};
use crate::harness::frontend::{bind, close_statement, describe_statement, execute, fetch, flush, frame, parse, sync};

#[tokio::test]
async fn clients_may_use_one_name_for_different_statements() {
    let fixture = Fixture::pool_of(1).await;
    let (mut a, mut b, mut c) =
        (fixture.compared_client().await, fixture.compared_client().await, fixture.compared_client().await);
    for name in ["s1", ""] {
        a.prepare(name, "SELECT 'a' || $1").await.ok();
        b.prepare(name, "SELECT 'b' || $1").await.ok();
        for _ in 0..2 {
            assert_eq!(a.execute(name, &["1"]).await.value(), "a1");
            c.execute(name, &["1"]).await.assert_error("26000");
            assert_eq!(b.execute(name, &["2"]).await.value(), "b2");
        }
    }
}

#[tokio::test]
async fn a_statement_moves_to_another_connection_with_its_parameter_types() {
    let fixture = Fixture::pool_of(2).await;
    let mut a = fixture.compared_client().await;
    let typed =
        |name: &str, oid: u8| frame(b'P', [name.as_bytes(), b"\0SELECT pg_typeof($1)\0\0\x01\0\0\0", &[oid]].concat());
    a.request(&[typed("long", 20), typed("short", 21), sync()]).await.ok();
    let _blocker = fixture.force_to_move(&mut a.pooled).await;
    assert_eq!(a.request(&[describe_statement("long"), sync()]).await.tags(), "tTZ");
    assert_eq!(a.execute("short", &["1"]).await.value(), "smallint");
    assert_eq!(a.execute("long", &["1"]).await.value(), "bigint");
}

#[tokio::test]
async fn a_name_is_free_again_once_its_statement_is_dropped() {
    let fixture = Fixture::pool_of(1).await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    b.prepare("s1", "SELECT 'first'").await.ok();
    for drop in ["DEALLOCATE s1", "DEALLOCATE PREPARE \"s1\"", "DEALLOCATE ALL", "DISCARD ALL"] {
        for extended in [false, true] {
            a.prepare("s1", "SELECT 'first'").await.ok();
            assert_eq!(a.execute("s1", &[]).await.value(), "first");
            a.prepare("s1", "SELECT 'second'").await.assert_error("42P05");
            match extended {
                true => a.extended(drop).await.ok(),
                false => a.query(drop).await.ok(),
            };
            a.execute("s1", &[]).await.assert_error("26000");
            assert_eq!(b.execute("s1", &[]).await.value(), "first", "after {drop}");
            a.prepare("s1", "SELECT 'second'").await.ok();
            assert_eq!(a.execute("s1", &[]).await.value(), "second");
            a.request(&[close_statement("s1"), sync()]).await.ok();
        }
    }
    a.query("DEALLOCATE s1").await.assert_error("26000");
}

#[tokio::test]
async fn a_deallocate_counts_exactly_when_the_server_reaches_it() {
    let fixture = Fixture::pool_of(1).await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    for (sql, survives) in [
        ("SELECT 1/0; DEALLOCATE s1", true),
        ("SELECT 1/0; DEALLOCATE ALL", true),
        ("BEGIN; DISCARD ALL", true),
        ("DEALLOCATE s1; SELECT 1/0", false),
        ("BEGIN; DEALLOCATE ALL", false),
    ] {
        a.request(&[close_statement("s1"), parse("s1", "SELECT 1"), sync()]).await.ok();
        b.run("DEALLOCATE ALL").await;
        a.query(sql).await;
        a.run("ROLLBACK").await;
        assert_eq!(a.execute("s1", &[]).await.code().is_none(), survives, "after {sql}");
    }
}

#[tokio::test]
async fn only_a_parse_that_succeeds_makes_a_statement() {
    let fixture = Fixture::pool_of(1).await;
    let mut a = fixture.compared_client().await;
    let parses = [parse("ok", "SELECT 1"), parse("bad", "SELEC"), parse("skipped", "SELECT 1"), sync()];
    assert_eq!(a.request(&parses).await.tags(), "1EZ");
    assert_eq!(a.execute("ok", &[]).await.value(), "1");
    a.execute("bad", &[]).await.assert_error("26000");
    a.execute("skipped", &[]).await.assert_error("26000");

    a.run("BEGIN").await;
    a.prepare("rolled_back", "SELECT 2").await.ok();
    a.query("SELECT 1/0").await;
    a.prepare("refused", "SELECT 1").await.assert_error("25P02");
    a.run("ROLLBACK").await;
    assert_eq!(a.execute("rolled_back", &[]).await.value(), "2");
    a.execute("refused", &[]).await.assert_error("26000");
}

#[tokio::test]
async fn the_unnamed_statement_lasts_until_the_clients_next_simple_query() {
    let fixture = Fixture::pool_of(1).await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    a.run("SET app.x = 1").await;
    a.prepare("", "SELECT 'a'").await.ok();
    b.run("SELECT 1").await;
    assert_eq!(a.execute("", &[]).await.value(), "a");
    a.run("SELECT 1").await;
    a.execute("", &[]).await.assert_error("26000");
}

#[tokio::test]
async fn a_fresh_parse_sees_the_table_as_it_is_now() {
    let fixture = Fixture::pool_of(1).await;
    fixture.setup("CREATE TABLE t AS SELECT 1 AS a").await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    a.prepare("s", "SELECT * FROM t").await.ok();
    assert_eq!(a.execute("s", &[]).await.rows(), [["1"]]);
    fixture.setup("ALTER TABLE t ADD b int DEFAULT 2").await;

    b.prepare("s", "SELECT * FROM t").await.ok();
    assert_eq!(b.execute("s", &[]).await.rows(), [["1", "2"]]);
    let stale = a.execute("s", &[]).await.assert_error("0A000").error();
    assert_eq!(stale.get('R'), "RevalidateCachedQuery");
    a.prepare("again", "SELECT * FROM t").await.ok();
    assert_eq!(a.execute("again", &[]).await.rows(), [["1", "2"]]);

    fixture.setup("DROP TABLE t").await;
    b.prepare("gone", "SELECT * FROM t").await.assert_error("42P01");
}

#[tokio::test]
async fn a_statement_that_moves_never_returns_rows_of_another_shape() {
    let fixture = Fixture::pool_of(2).await;
    fixture.setup("CREATE TABLE t AS SELECT 1 AS a").await;
    let mut a = fixture.compared_client().await;
    a.request(&[parse("s", "SELECT * FROM t"), describe_statement("s"), sync()]).await.ok();
    let _blocker = fixture.force_to_move(&mut a.pooled).await;
    fixture.setup("ALTER TABLE t ADD b int DEFAULT 2").await;
    let stale = a.execute("s", &[]).await.assert_error("0A000").error();
    assert_eq!(stale.get('R'), "RevalidateCachedQuery");
}

#[tokio::test]
async fn one_text_means_for_each_client_what_its_settings_made_of_it() {
    let fixture = Fixture::pool_of(1).await;
    fixture
        .setup(
            "CREATE SCHEMA a; CREATE TABLE a.t AS SELECT 1 AS n;
             CREATE SCHEMA b; CREATE TABLE b.t AS SELECT text 'two' AS word",
        )
        .await;
    let mut a = fixture.compared_client_with(&[("datestyle", "iso, dmy"), ("search_path", "a")]).await;
    let mut b = fixture.compared_client_with(&[("datestyle", "iso, mdy"), ("search_path", "b")]).await;
    for client in [&mut a, &mut b] {
        client.prepare("table", "TABLE t").await.ok();
    }
    assert_eq!(a.execute("table", &[]).await.value(), "1");
    assert_eq!(b.execute("table", &[]).await.value(), "two");
    for client in [&mut a, &mut b] {
        client.run("SET search_path = public").await;
        client.prepare("date", "SELECT date '01/02/2020'").await.ok();
    }
    assert_eq!(a.execute("date", &[]).await.value(), "2020-02-01");
    assert_eq!(b.execute("date", &[]).await.value(), "2020-01-02");
}

#[tokio::test]
async fn a_statement_parsed_again_under_new_settings_changes_for_no_other_client() {
    let fixture = Fixture::pool_of(2).await;
    let (mut a, mut b) = (fixture.client().await, fixture.compared_client().await);
    let sql = r"SELECT date '01/02/2020', length('\\')";
    a.request([parse("s", sql), sync()]).await.ok();
    b.prepare("s", sql).await.ok();
    a.run("SET datestyle = dmy; SET standard_conforming_strings = off").await;
    let _blocker = fixture.force_to_move(&mut a).await;
    a.request([bind("", "s", &[]), execute(""), sync()]).await.ok();
    assert_eq!(b.execute("s", &[]).await.rows(), [["2020-01-02", "2"]]);
}

#[tokio::test]
async fn a_statement_that_reads_differently_when_parsed_again_leaks_no_setting() {
    let fixture = Fixture::pool_of(2).await;
    let (mut a, mut b) = (fixture.client().await, fixture.client().await);
    // With standard strings the call is a part of the second string, and without them it is made.
    let sql = r"SELECT length('\' || ' || set_config($$app.x$$, $$a$$, false)) --')";
    a.request([parse("s", sql), sync()]).await.ok();
    a.run("SET standard_conforming_strings = off").await;
    let _blocker = fixture.force_to_move(&mut a).await;
    a.request([bind("", "s", &[]), execute(""), sync()]).await;
    assert_eq!(b.value(format!("SELECT {}", setting("app.x"))).await, "");
}

#[tokio::test]
async fn preparing_with_flush_alone_holds_no_connection() {
    let fixture = Fixture::pool_of(1).await;
    fixture.setup("CREATE TABLE t AS SELECT 1").await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    a.exchange(&[parse("s", "TABLE t"), describe_statement("s"), flush()], 'T').await;
    assert_eq!(b.value("SELECT 2").await, "2");
    assert_eq!(a.execute("s", &[]).await.value(), "1");

    a.exchange(&[close_statement("s"), flush()], '3').await;
    assert_eq!(b.value("SELECT 2").await, "2");

    a.exchange(&[parse("s", "SELEC"), flush()], 'E').await;
    assert_eq!(a.request(&[parse("s", "SELECT 1"), sync()]).await.tags(), "Z");
    assert_eq!(b.value("SELECT 2").await, "2");
}

#[tokio::test]
async fn sql_can_execute_a_statement_that_the_protocol_prepared() {
    let fixture = Fixture::pool_of(2).await;
    let mut a = fixture.compared_client().await;
    a.prepare("s", "SELECT $1::int + 1").await.ok();
    let _blocker = fixture.force_to_move(&mut a.pooled).await;
    assert_eq!(a.value("EXECUTE s(1)").await, "2");
}

#[tokio::test]
async fn a_connection_keeps_only_the_statements_used_last() {
    let fixture = Fixture::with("max_connections = 1\nmax_prepared_statements = 4").await;
    let (mut a, mut observer) = (fixture.compared_client().await, fixture.client().await);
    let kept = "SELECT count(*), min(prepare_time) FILTER (WHERE statement = 'SELECT ''hot''')
                FROM pg_prepared_statements";
    a.prepare("hot", "SELECT 'hot'").await.ok();
    a.execute("hot", &[]).await.ok();
    let (first, prepared_at) = (observer.backend().await, observer.run(kept).await.rows()[0][1].clone());
    assert_ne!(prepared_at, "NULL");
    for n in 0..20 {
        a.prepare(&format!("s{n}"), format!("SELECT {n}")).await.ok();
        assert_eq!(a.execute("hot", &[]).await.value(), "hot");
    }
    assert_eq!(observer.run(kept).await.rows(), [["4", &prepared_at]]);
    for n in 0..20 {
        assert_eq!(a.execute(&format!("s{n}"), &[]).await.value(), n.to_string());
    }
    assert_eq!(observer.run(kept).await.rows(), [["4", "NULL"]]);
    assert_eq!(observer.backend().await, first);
}

#[tokio::test]
async fn eviction_disturbs_neither_a_pipeline_nor_an_open_portal() {
    let fixture = Fixture::with("max_connections = 1\nmax_prepared_statements = 2").await;
    let mut a = fixture.compared_client().await;
    let names: Vec<_> = (0..8).map(|n| format!("s{n}")).collect();
    let parses = names.iter().map(|name| parse(name, format!("SELECT '{name}' FROM generate_series(1, 2)")));
    let runs = names.iter().flat_map(|name| [bind("", name, &[]), execute("")]);
    let runs: Vec<_> = runs.chain([sync()]).collect();
    a.request(&parses.chain([sync()]).collect::<Vec<_>>()).await.ok();

    a.run("BEGIN").await;
    a.request(&[bind("open", "s0", &[]), fetch("open", 1), sync()]).await.ok();
    assert_eq!(a.request(&runs).await.rows().len(), 16);
    assert_eq!(a.request(&[execute("open"), sync()]).await.value(), "s0");
    a.run("COMMIT").await;

    // The server skips whatever riprap adds after the error, too.
    let failing = [&[parse("", "SELEC")], &runs[..]].concat();
    a.request(&failing).await.assert_error("42601");
    assert_eq!(a.request(&runs).await.rows().len(), 16);
}

#[tokio::test]
async fn a_text_that_the_pool_knows_is_prepared_even_with_every_connection_busy() {
    let fixture = Fixture::pool_of(1).await;
    fixture.setup("CREATE TABLE t AS SELECT 1 AS a").await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    let sql = "SELECT * FROM t WHERE a = $1";
    a.prepare("s", sql).await.ok();
    fixture.setup("ALTER TABLE t ADD b int DEFAULT 2").await;

    // As in pgbench, one thread waits for this answer while its other client is in a transaction.
    a.run("BEGIN; SELECT 1").await;
    for name in ["s", "described", "executed", "dropped"] {
        assert_eq!(b.prepare(name, sql).await.tags(), "1Z");
    }
    a.run("COMMIT").await;

    b.prepare("s", sql).await.assert_error("42P05");
    assert_eq!(b.execute("s", &["1"]).await.rows(), [["1", "2"]]);
    assert_eq!(b.request(&[describe_statement("described"), sync()]).await.tags(), "tTZ");
    assert_eq!(b.run("EXECUTE executed(1)").await.rows(), [["1", "2"]]);
    b.run("DEALLOCATE dropped").await;
    b.execute("dropped", &["1"]).await.assert_error("26000");
}
