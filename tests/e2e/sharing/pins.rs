//! State that cannot move keeps its client on one connection, for as long as it exists.

use futures_util::future::join_all;

use super::fixture::{Fixture, setting};
use crate::harness::frontend::{statement, sync};
use crate::harness::wait_until;

/// How to make some state, a query that gives 1 while it exists, and how to drop it.
const STATE: [[&str; 3]; 7] = [
    ["DO 'BEGIN LISTEN news; END'", "SELECT count(*) FROM pg_listening_channels()", "UNLISTEN news"],
    ["SELECT pg_advisory_lock(1)", LOCKS, "SELECT pg_advisory_unlock(1)"],
    ["DO 'BEGIN PERFORM pg_try_advisory_lock_shared(1); END'", LOCKS, "SELECT pg_advisory_unlock_all()"],
    ["CREATE TEMP TABLE t ()", "SELECT count(to_regclass('pg_temp.t'))", "DROP TABLE t"],
    [
        "CREATE FUNCTION pg_temp.f() RETURNS int LANGUAGE sql AS 'SELECT 1'",
        "SELECT count(*) FROM pg_proc WHERE pronamespace = pg_my_temp_schema()",
        "DISCARD TEMP",
    ],
    ["DECLARE c CURSOR WITH HOLD FOR SELECT 1", "SELECT count(*) FROM pg_cursors", "CLOSE c"],
    ["PREPARE p AS SELECT 1", "SELECT count(*) FROM pg_prepared_statements WHERE from_sql", "DEALLOCATE p"],
];

const LOCK: &str = "SELECT pg_advisory_lock(2)";
/// Too short for a login on a busy machine, so it is set only once the connections are open.
const IMPATIENT: &str = "connect_timeout = '500ms'";
const LOCKS: &str = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()";

#[tokio::test]
async fn state_pins_its_client_until_it_is_gone() {
    let fixture = Fixture::pool_of(2).await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    for [make, count, unmake] in STATE {
        for unmake in [unmake, "DISCARD ALL"] {
            a.run(make).await;
            assert_eq!(b.value(count).await, "0", "after {make}");
            assert_eq!(a.value(count).await, "1", "after {make}");
            fixture.assert_pinned(make).await;
            a.extended(unmake).await.ok();
            fixture.wait_until_unpinned(unmake).await;
        }
    }
}

#[tokio::test]
async fn state_leaves_with_its_client() {
    let fixture = Fixture::pool_of(1).await;
    let mut b = fixture.client().await;
    for [make, count, _] in STATE {
        let mut a = fixture.client().await;
        a.extended(make).await.ok();
        b.start(count).await;
        assert_eq!(a.value(count).await, "1", "after {make}");
        drop(a);
        assert_eq!(b.reply().await.value(), "0", "after {make}");
    }
}

#[tokio::test]
async fn a_pin_lasts_until_the_last_of_its_state_is_gone() {
    let fixture = Fixture::pool_of(2).await;
    let mut a = fixture.compared_client().await;
    a.run("SELECT pg_advisory_lock(1), pg_advisory_lock(1); LISTEN news; CREATE TEMP TABLE t ()").await;
    for sql in [
        "UNLISTEN *",
        "SELECT pg_advisory_unlock(1)",
        "BEGIN; DROP TABLE t; ROLLBACK",
        "SELECT pg_advisory_unlock(1)",
        "RESET ALL",
    ] {
        a.run(sql).await;
        fixture.assert_pinned(sql).await;
    }
    a.run("DROP TABLE t").await;
    fixture.wait_until_unpinned("the last").await;
}

#[tokio::test]
async fn state_that_survives_a_rollback_pins() {
    let fixture = Fixture::pool_of(2).await;
    for sql in ["SELECT pg_advisory_lock(1)", "PREPARE p AS SELECT 1"] {
        let mut a = fixture.compared_client().await;
        a.query(format!("{sql}; SELECT 1/0")).await.assert_error("22012");
        fixture.assert_pinned(sql).await;
        drop(a);
        fixture.wait_until_unpinned("leaving").await;
    }
}

#[tokio::test]
async fn what_leaves_no_state_leaves_no_pin() {
    let fixture = Fixture::pool_of(1).await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    for sql in [
        "BEGIN; LISTEN news; CREATE TEMP TABLE t (); ROLLBACK",
        "BEGIN; DECLARE c CURSOR WITH HOLD FOR SELECT 1; ROLLBACK",
        "SELECT pg_advisory_lock(1) WHERE false",
        "SELECT pg_advisory_lock(1); SELECT pg_advisory_unlock(1)",
        "CREATE TEMP TABLE t (); DROP TABLE t",
    ] {
        a.run(sql).await;
        assert_eq!(b.value("SELECT 1").await, "1", "after {sql}");
    }
}

#[tokio::test]
async fn reset_statements_and_transaction_state_need_no_room_for_a_pin() {
    let fixture = Fixture::pool_of(2).await;
    let (mut a, mut pinned) = (fixture.compared_client().await, fixture.client().await);
    pinned.run(LOCK).await;
    for sql in [
        "DISCARD ALL",
        "RESET ALL",
        "UNLISTEN *",
        "CLOSE ALL",
        "SELECT pg_advisory_unlock_all()",
        "SELECT pg_advisory_unlock_all(); CLOSE ALL; UNLISTEN *; RESET ALL;",
        "SET SESSION AUTHORIZATION DEFAULT; RESET ALL; DISCARD SEQUENCES; DISCARD TEMP",
        "SELECT pg_advisory_xact_lock(1)",
        "CREATE TEMP TABLE t () ON COMMIT DROP",
        "BEGIN; DECLARE c CURSOR FOR SELECT 1; COMMIT",
        "SELECT 'LISTEN news' AS temp -- pg_advisory_lock(1)",
    ] {
        a.run(sql).await;
    }
}

#[tokio::test]
async fn an_advisory_lock_excludes_other_clients() {
    let fixture = Fixture::pool_of(3).await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    let take = "SELECT pg_try_advisory_lock(1)";
    assert_eq!(a.value(take).await, "t");
    assert_eq!(b.value(take).await, "f");
    assert_eq!(a.value("SELECT pg_advisory_unlock(1)").await, "t");
    assert_eq!(b.value(take).await, "t");
}

#[tokio::test]
async fn a_pin_that_would_take_the_last_connection_is_refused_before_it_runs() {
    let fixture = Fixture::pool_of(2).await;
    fixture.setup("CREATE SEQUENCE ran").await;
    let (mut a, mut b) = (fixture.client().await, fixture.client().await);
    a.run(LOCK).await;
    b.assert_usable().await;
    let sql = "SELECT nextval('ran'), pg_advisory_lock(1)";
    let pipeline = [statement(sql), statement("SELECT nextval('ran')"), sync()];
    let refused = async { [b.query(sql).await, b.request(pipeline).await] };
    for reply in fixture.riprap.with_setting(IMPATIENT, refused).await {
        reply.assert_signal("53300", "statement", "pin_limit").assert_status('I');
    }
    assert_eq!(b.value("SELECT nextval('ran')").await, "1");
    // A client that is pinned already needs no more room.
    a.run(sql).await;
}

#[tokio::test]
async fn clients_queue_for_pins_and_leave_a_connection_to_the_others() {
    let fixture = Fixture::with("max_connections = 10\nconnect_timeout = '1m'").await;
    let iterate = async |number: usize| {
        let mut client = fixture.client().await;
        client.run(format!("DECLARE c CURSOR WITH HOLD FOR SELECT {number}")).await;
        assert_eq!(fixture.client().await.value("SELECT 1").await, "1");
        assert_eq!(client.value("FETCH ALL FROM c").await, number.to_string());
        client.run("CLOSE c").await;
    };
    join_all((0..40).map(iterate)).await;
}

#[tokio::test]
async fn a_refused_pin_fails_its_transaction_like_any_error() {
    let fixture = Fixture::pool_of(2).await;
    fixture.setup("CREATE TABLE t ()").await;
    let (mut a, mut b) = (fixture.client().await, fixture.client().await);
    a.run(LOCK).await;
    b.assert_usable().await;
    fixture.riprap.reload(&format!("max_connections = 2\n{IMPATIENT}")).await;
    let insert = "INSERT INTO t DEFAULT VALUES";
    b.run(format!("BEGIN; {insert}")).await;
    b.query(LOCK).await.assert_error("53300").assert_status('E');
    assert_eq!(b.query("COMMIT").await.commands(), ["ROLLBACK"]);

    let reply = b.request([statement(insert), statement(LOCK), sync()]).await;
    reply.assert_error("53300").assert_status('I');
    assert_eq!(b.value("SELECT count(*) FROM t").await, "0");
}

#[tokio::test]
async fn pins_are_logged_with_their_reason_and_warn_at_half_a_pool() {
    let fixture = Fixture::pool_of(4).await;
    let (mut a, mut b) = (fixture.client().await, fixture.client().await);
    let warnings = || {
        let lines = fixture.riprap.log_lines().into_iter();
        lines.filter(|line| line.get("event").is_some() && line.to_string().contains("pinned clients")).count()
    };
    a.run("SELECT pg_advisory_lock(1)").await;
    fixture.riprap.wait_for_log(&["pin", "advisory_lock"]).await;
    fixture.riprap.wait_until_idle().await;
    assert_eq!(warnings(), 0);
    b.run("CREATE TEMP TABLE t ()").await;
    fixture.riprap.wait_for_log(&["pin", "temporary_object"]).await;
    wait_until("a warning", async || warnings() == 1).await;
}

#[tokio::test]
async fn state_that_cannot_be_tracked_pins_and_leaves_with_its_client() {
    let fixture = Fixture::with("max_connections = 2\npin_on = ['set_tenant']").await;
    fixture
        .setup(
            "CREATE FUNCTION set_tenant(text) RETURNS text LANGUAGE sql
             AS $$SELECT set_config('work_mem', $1, false)$$",
        )
        .await;
    let read = format!("SELECT {}", setting("work_mem"));
    for sql in [
        "SELECT public.set_tenant('7MB')",
        "SELECT set_config('work' || '_mem', '7MB', false)",
        "UPDATE pg_settings SET setting = '7MB' WHERE name = 'work_mem'",
    ] {
        let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
        a.run(sql).await;
        a.run("UNLISTEN *").await;
        fixture.assert_pinned(sql).await;
        assert_eq!(b.value(&read).await, "4MB", "after {sql}");
        assert_eq!(a.value(&read).await, "7MB", "after {sql}");
        drop(a);
        fixture.wait_until_unpinned("leaving").await;
        let mut blocker = fixture.force_to_move(&mut b.pooled).await;
        assert_eq!(blocker.value(&read).await, "4MB", "after {sql}");
        assert_eq!(b.value(&read).await, "4MB", "after {sql}");
    }
}

#[tokio::test]
async fn a_loaded_library_reaches_no_other_client() {
    let fixture = Fixture::pool_of(1).await;
    fixture.db.alter_role("SUPERUSER").await;
    let (mut a, mut b) = (fixture.client().await, fixture.client().await);
    let loaded = "SELECT count(*) FROM pg_settings WHERE name = 'auto_explain.log_analyze'";
    a.run("LOAD 'auto_explain'").await;
    a.run("DISCARD ALL").await;
    b.start(loaded).await;
    assert_eq!(a.value(loaded).await, "1");
    drop(a);
    assert_eq!(b.reply().await.value(), "0");
}

#[tokio::test]
async fn a_table_made_under_a_temporary_search_path_pins() {
    let fixture = Fixture::pool_of(2).await;
    let mut b = fixture.compared_client().await;
    for (startup, first) in [("pg_temp", "SELECT 1"), ("public", "SET search_path = pg_temp")] {
        let mut a = fixture.compared_client_with(&[("search_path", startup)]).await;
        a.run(first).await;
        a.run("CREATE TABLE t AS SELECT 1").await;
        fixture.assert_pinned(first).await;
        b.query("TABLE t").await.assert_error("42P01");
        assert_eq!(a.value("TABLE t").await, "1");
        drop(a);
        fixture.wait_until_unpinned("leaving").await;
    }
}

#[tokio::test]
async fn settings_made_while_pinned_follow_the_client_afterwards() {
    let fixture = Fixture::pool_of(1).await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    a.run("PREPARE p AS SELECT set_config('app.x', $1, false)").await;
    a.run("SET app.y = 2").await;
    a.run("EXECUTE p('1')").await;
    a.prepare("s", "SELECT 3").await.ok();
    a.run("DEALLOCATE p").await;
    assert_eq!([b.setting("app.x").await, b.setting("app.y").await], ["", ""]);
    assert_eq!([a.setting("app.x").await, a.setting("app.y").await], ["1", "2"]);
    assert_eq!(a.execute("s", &[]).await.value(), "3");
}
