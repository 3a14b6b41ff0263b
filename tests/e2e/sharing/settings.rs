//! Settings follow their client, and nobody else sees them.

use super::fixture::{Fixture, setting};
use crate::harness::frontend::{bind, execute, parse, query, statement, sync};
use crate::harness::{Database, Relay, Riprap};

#[tokio::test]
async fn a_setting_follows_its_client_however_it_was_made() {
    let fixture = Fixture::pool_of(1).await;
    let mut b = fixture.compared_client().await;
    for (sql, name, value) in [
        ("SET work_mem = '7MB'", "work_mem", "7MB"),
        ("SELECT set_config(name, '8MB', false) FROM pg_settings WHERE name = 'work_mem'", "work_mem", "8MB"),
        ("SET SESSION \"App\".Tenant TO 'a'", "app.tenant", "a"),
        ("SET TIME ZONE 'Asia/Tokyo'", "timezone", "Asia/Tokyo"),
        ("SET TIME ZONE -3", "timezone", "<-03>+03"),
        ("SET SCHEMA 'a b'", "search_path", "\"a b\""),
        ("SET search_path = \"$user\", \"A,b\", c", "search_path", "\"$user\", \"A,b\", c"),
        ("SET NAMES 'LATIN1'", "client_encoding", "LATIN1"),
        ("SET XML OPTION DOCUMENT", "xmloption", "document"),
        ("SET datestyle = german", "datestyle", "German, DMY"),
        ("SET statement_timeout = 0", "statement_timeout", "0"),
        ("SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY", "transaction_read_only", "on"),
        (
            "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL SERIALIZABLE",
            "transaction_isolation",
            "serializable",
        ),
        ("SELECT set_config('app.tenant', 'b' || 1, false)", "app.tenant", "b1"),
        (r"SET app.tenant = 'é''\; --$$'", "app.tenant", r"é'\; --$$"),
        ("/* a /* b */ */ SELECT $$;$$; SET app.tenant = 'c'; SELECT 1", "app.tenant", "c"),
        ("DO $$ BEGIN EXECUTE 'SET app.tenant = ' || 4; END $$", "app.tenant", "4"),
        ("BEGIN; SET LOCAL app.tenant = 'e'; SET app.tenant FROM CURRENT; END", "app.tenant", "e"),
    ] {
        let (mut a, untouched) = (fixture.compared_client().await, b.setting(name).await);
        a.run(sql).await;
        for _ in 0..2 {
            assert_eq!(b.setting(name).await, untouched, "after {sql}");
            assert_eq!(a.setting(name).await, value, "after {sql}");
        }
    }
}

#[tokio::test]
async fn settings_move_to_another_connection() {
    let fixture = Fixture::pool_of(2).await;
    let mut a = fixture.compared_client_with(&[("application_name", "a")]).await;
    a.run("SET app.tenant = 'a'; SET work_mem = '7MB'").await;
    let first = a.pooled.backend().await;
    let mut blocker = fixture.force_to_move(&mut a.pooled).await;

    assert_ne!(a.pooled.backend().await, first);
    assert_eq!(a.setting("app.tenant").await, "a");
    assert_eq!(a.setting("work_mem").await, "7MB");
    assert_eq!(a.setting("application_name").await, "a");
    assert_eq!(blocker.value(format!("SELECT {}", setting("app.tenant"))).await, "");
}

#[tokio::test]
async fn a_dumps_empty_search_path_is_its_own() {
    let fixture = Fixture::pool_of(1).await;
    fixture.setup("CREATE TABLE t AS SELECT 1").await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    a.run("SELECT pg_catalog.set_config('search_path', '', false)").await;
    assert_eq!(b.value("TABLE t").await, "1");
    a.query("TABLE t").await.assert_error("42P01");
    assert_eq!(a.setting("search_path").await, "");
}

#[tokio::test]
async fn a_name_given_as_a_parameter_is_followed_without_a_pin() {
    let fixture = Fixture::pool_of(1).await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    a.prepare("set", "SELECT set_config($2, $1, false)").await;
    for (name, value) in [("App.One", "1"), ("app.two", "2"), ("work_mem", "7MB")] {
        a.execute("set", &[value, name]).await.ok();
        assert_ne!(b.setting(name).await, value);
        assert_eq!(a.setting(name).await, value);
    }
    a.execute("set", &["1", "no_such';--"]).await.assert_error("42704");
    assert_eq!(b.setting("app.one").await, "");
    assert_eq!(a.setting("app.one").await, "1");
}

#[tokio::test]
async fn a_prepared_set_takes_effect_each_time_it_runs_and_only_then() {
    let fixture = Fixture::pool_of(1).await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    a.prepare("set", "SET app.tenant = 'a'").await;
    for _ in 0..2 {
        assert_eq!(a.setting("app.tenant").await, "");
        a.execute("set", &[]).await.ok();
        assert_eq!(b.setting("app.tenant").await, "");
        assert_eq!(a.setting("app.tenant").await, "a");
        a.run("RESET app.tenant").await;
    }
}

#[tokio::test]
async fn rollbacks_and_savepoints_undo_settings() {
    let fixture = Fixture::pool_of(1).await;
    let mut b = fixture.compared_client().await;
    for (requests, value) in [
        ("BEGIN|SET app.x = new|ROLLBACK", "old"),
        ("BEGIN|SET app.x = new|COMMIT", "new"),
        ("BEGIN|SET app.x = new|SELECT 1/0|COMMIT", "old"),
        ("BEGIN|SET app.x = new|SAVEPOINT s|SET app.x = newer|ROLLBACK TO s|COMMIT", "new"),
        ("BEGIN|SAVEPOINT s|SET app.x = new|RELEASE s|COMMIT", "new"),
        ("BEGIN|SET app.x = new|SET LOCAL app.x = brief|COMMIT", "new"),
        ("BEGIN|SET app.x = new|COMMIT AND CHAIN|SET app.x = newer|ROLLBACK", "new"),
        ("BEGIN|RESET app.x|ROLLBACK", "old"),
        ("BEGIN|RESET ALL|ROLLBACK", "old"),
        ("BEGIN|RESET ALL|COMMIT", ""),
        ("SET app.x = new; SELECT 1/0", "old"),
        ("SET app.x = new; COMMIT; SELECT 1/0", "new"),
        ("SELECT set_config('app.x', 'new', false) WHERE false", "old"),
        ("SELECT set_config('app.x', NULL, false) WHERE false", "old"),
    ] {
        let mut a = fixture.compared_client().await;
        a.run("SET app.x = old").await;
        for sql in requests.split('|') {
            a.query(sql).await;
        }
        assert_eq!(b.setting("app.x").await, "", "after {requests}");
        assert_eq!(a.setting("app.x").await, value, "after {requests}");
    }
}

#[tokio::test]
async fn a_failed_first_statement_does_not_bring_back_the_last_clients_tenant() {
    let fixture = Fixture::pool_of(1).await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    a.run("SET app.tenant = 'a'").await;
    b.run("SET app.tenant = 'b'").await;
    let show = statement("SHOW app.tenant");
    let failing = [statement("SELECT 1/0"), sync(), show, sync()];
    a.request(&failing).await.assert_error("22012");
    assert_eq!(a.request(&[]).await.value(), "a");
    b.run("BEGIN").await;
    b.query("SELECT 1/0").await.assert_error("22012");
    assert_eq!(b.value("ROLLBACK; SHOW app.tenant").await, "b");
}

#[tokio::test]
async fn a_reset_goes_back_to_the_startup_value() {
    let fixture = Fixture::pool_of(1).await;
    let startup = [("app.tenant", "start"), ("options", r"-c work_mem=5MB --search-path=a,\ b")];
    let (mut a, mut b) = (fixture.compared_client_with(&startup).await, fixture.compared_client().await);
    let read = format!(
        "SELECT concat_ws('|', {}, {}, {})",
        setting("app.tenant"),
        setting("work_mem"),
        setting("search_path")
    );
    for reset in [
        "RESET ALL",
        "DISCARD ALL",
        "RESET app.tenant; RESET work_mem",
        "SET app.tenant TO DEFAULT; SET work_mem = DEFAULT",
        "SELECT FROM set_config('app.tenant', NULL, false) a, set_config('work_mem', NULL, false) b",
    ] {
        a.run("SET app.tenant = 'later'; SET work_mem = '6MB'").await;
        a.run(reset).await;
        assert_eq!(a.value(&read).await, "start|5MB|a, b", "after {reset}");
        assert_eq!(b.value(&read).await, "|4MB|\"$user\", public");
        assert_eq!(a.value(&read).await, "start|5MB|a, b", "after {reset}");
    }
}

#[tokio::test]
async fn the_request_after_a_reset_sees_the_startup_value() {
    let fixture = Fixture::pool_of(1).await;
    let mut a = fixture.compared_client_with(&[("app.tenant", "start")]).await;
    a.run("SET app.tenant = 'later'").await;
    a.request(&[query("DISCARD ALL"), statement("SHOW app.tenant"), sync()]).await;
    assert_eq!(a.request(&[]).await.value(), "start");

    a.run("SET app.tenant = 'later'").await;
    a.run("BEGIN").await;
    a.run("RESET app.tenant").await;
    assert_eq!(a.setting("app.tenant").await, "start");
    a.run("ROLLBACK").await;
    assert_eq!(a.setting("app.tenant").await, "later");
}

#[tokio::test]
async fn a_pipelined_set_reaches_the_requests_behind_it_and_no_other_client() {
    let fixture = Fixture::pool_of(1).await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    let set = [statement("SET app.x = 1"), sync()].concat();
    let show = [parse("", "SHOW app.x"), sync(), bind("", "", &[]), execute(""), sync()].concat();
    a.request(&[set, show]).await.ok();
    a.request(&[]).await.ok();
    assert_eq!(a.request(&[]).await.value(), "1");
    assert_eq!(b.setting("app.x").await, "");
}

#[tokio::test]
async fn a_client_that_vanishes_leaves_no_setting() {
    let fixture = Fixture::pool_of(1).await;
    let mut b = fixture.compared_client().await;
    for (sql, state) in [
        ("SET app.x = 1; COMMIT; BEGIN", "state = 'idle in transaction'"),
        ("SET app.x = 1; COMMIT; SELECT pg_sleep(20)", "wait_event = 'PgSleep'"),
    ] {
        let mut a = fixture.client().await;
        a.start(sql).await;
        fixture.db.wait_for_backends(1, state).await;
        drop(a);
        assert_eq!(b.setting("app.x").await, "", "after {sql}");
    }
}

#[tokio::test]
async fn local_settings_end_with_their_transaction() {
    let fixture = Fixture::pool_of(1).await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    a.run("BEGIN; SET LOCAL app.x = 1; SELECT set_config('app.' || 'y', '2', true)").await;
    assert_eq!(a.setting("app.y").await, "2");
    a.run("COMMIT").await;
    for client in [&mut b, &mut a] {
        assert_eq!(client.setting("app.x").await, "");
        assert_eq!(client.setting("app.y").await, "");
    }
}

#[tokio::test]
async fn a_clients_own_functions_cannot_disturb_the_tracking_of_settings() {
    let fixture = Fixture::pool_of(1).await;
    fixture
        .setup(
            "CREATE FUNCTION set_config(text, text, bool) RETURNS text LANGUAGE sql AS 'SELECT $2';
             CREATE FUNCTION current_setting(text, bool) RETURNS text LANGUAGE sql AS 'SELECT $1'",
        )
        .await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    b.run("SET app.tenant = 'b'").await;
    a.run("SET search_path = public, pg_catalog; SET app.tenant = 'a'").await;
    assert_eq!(b.value("SHOW app.tenant").await, "b");
    assert_eq!(a.value("SHOW app.tenant").await, "a");
}

#[tokio::test]
async fn a_value_longer_than_any_buffer_follows_its_client() {
    let fixture = Fixture::pool_of(2).await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    let claims = "x".repeat(300_000);
    a.run(format!("SET app.claims = '{claims}'")).await;
    assert_eq!(b.setting("app.claims").await, "");
    assert!(a.setting("app.claims").await == claims);
}

#[tokio::test]
async fn awkward_settings_disturb_neither_riprap_nor_the_next_client() {
    let fixture = Fixture::pool_of(1).await;
    let mut b = fixture.compared_client_with(&[("app.x", "b")]).await;
    for awkward in [
        "SET backslash_quote = off; SET standard_conforming_strings = off",
        "SET array_nulls = off; SET transform_null_equals = on",
        "SET search_path = ''; SET quote_all_identifiers = on; SET bytea_output = escape",
        "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL SERIALIZABLE READ ONLY",
        "SET debug_print_parse = on; SET client_min_messages = log",
        "SET exit_on_error = on",
        "SET extra_float_digits = -15",
    ] {
        let mut a = fixture.client().await;
        a.run(format!(r"SET app.x = 'a''\'; {awkward}")).await;
        assert_eq!(b.setting("app.x").await, "b", "after {awkward}");
        b.query("SELECT 1/0").await.assert_error("22012");
        assert_eq!(a.value("SHOW app.x").await, r"a'\", "after {awkward}");
    }
}

#[tokio::test]
async fn a_reset_goes_back_to_the_roles_own_default() {
    let fixture = Fixture::pool_of(1).await;
    fixture.db.alter_role("SET work_mem = '9MB'").await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    for (sql, value) in [("SET work_mem = '4MB'", "4MB"), ("RESET work_mem", "9MB")] {
        a.run(sql).await;
        assert_eq!(b.setting("work_mem").await, "9MB");
        assert_eq!(a.setting("work_mem").await, value);
    }
}

#[tokio::test]
async fn a_session_that_cannot_be_asked_about_is_lost_rather_than_guessed() {
    let db = Database::shared().await;
    let relay = Relay::to(&db).await;
    let riprap = Riprap::start(&relay, "max_connections = 1\nreplay_transactions = false").await;
    let mut a = db.via(&riprap).wire().await;
    a.run("SELECT 1").await;
    relay.lose_request("current_setting");
    a.run("SELECT set_config('app.x', '1', false)").await;
    relay.wait_for_fault().await;
    a.start("SELECT 1").await;
    a.until_closed().await.assert_signal("08006", "connection", "session_lost");
}
