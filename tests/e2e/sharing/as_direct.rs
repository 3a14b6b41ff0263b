//! Sessions in which one client's state could meet another's, or riprap's own queries could show.

use super::fixture::{Fixture, setting};
use crate::harness::frontend::{bind, execute, frame, parse, query, statement, sync};

#[tokio::test]
async fn giving_up_a_default_role_affects_no_other_client() {
    let fixture = Fixture::pool_of(1).await;
    let (user, tenant) = (&fixture.db.user, &fixture.other_role);
    fixture.db.alter_role(&format!("SET role = {tenant}")).await;
    let mut b = fixture.compared_client().await;
    let authorize = format!("SET SESSION AUTHORIZATION {user}");
    for sql in [
        "SET ROLE NONE",
        "SELECT set_config('role', 'none', false)",
        &authorize,
        "BEGIN; RESET SESSION AUTHORIZATION; COMMIT",
    ] {
        for leaves_pinned in [false, true] {
            let mut a = fixture.compared_client().await;
            a.run(sql).await;
            assert_eq!(b.value("SELECT user").await, *tenant, "after {sql}");
            a.value("SELECT user").await;
            if leaves_pinned {
                a.run("SELECT pg_advisory_lock_shared(1)").await;
            }
            drop(a);
            assert_eq!(b.value("SELECT user").await, *tenant, "after {sql}");
        }
    }
}

#[tokio::test]
async fn a_reset_goes_back_to_the_startup_value_rather_than_the_databases() {
    let fixture = Fixture::pool_of(1).await;
    fixture.db.alter_role("SET app.region = 'x'").await;
    let (mut a, mut b) = (fixture.compared_client_with(&[("app.region", "y")]).await, fixture.compared_client().await);
    for (sql, region) in
        [("SET app.region = z", "z"), ("RESET app.region", "y"), ("SET app.region = x", "x"), ("RESET ALL", "y")]
    {
        a.run(format!("{sql}; SELECT 1")).await;
        assert_eq!([b.setting("app.region").await, a.setting("app.region").await], ["x", region], "after {sql}");
    }
}

#[tokio::test]
async fn the_statement_after_a_reset_sees_the_startup_value() {
    let fixture = Fixture::pool_of(1).await;
    fixture.setup("CREATE FUNCTION forget() RETURNS void LANGUAGE plpgsql AS 'BEGIN RESET search_path; END'").await;
    let mut a = fixture.compared_client_with(&[("search_path", "mine, public"), ("application_name", "é")]).await;
    for reset in [
        "RESET ALL",
        "RESET search_path",
        "SET search_path TO DEFAULT",
        "SET LOCAL search_path TO DEFAULT",
        "SELECT forget()",
    ] {
        a.run("SET search_path = public").await;
        assert_eq!(a.run(format!("{reset}; SHOW search_path")).await.rows().last().unwrap(), &["mine, public"]);
        a.run("BEGIN; SET search_path = public").await;
        a.request(&[statement(reset), statement("SELECT current_schemas(false), 1"), sync()]).await.ok();
        a.query(format!("/* é */ {reset}; SELECT nothing")).await.assert_error("42703");
        a.run("ROLLBACK").await;
    }
}

#[tokio::test]
async fn a_reset_takes_no_snapshot() {
    let fixture = Fixture::pool_of(1).await;
    let mut a = fixture.compared_client_with(&[("work_mem", "5MB"), ("search_path", "mine")]).await;
    for sql in
        ["BEGIN", "RESET work_mem", "RESET ALL", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", "COMMIT"].repeat(2)
    {
        a.run(sql).await;
    }
    let steps = ["BEGIN", "RESET ALL", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", "SHOW work_mem"].map(statement);
    assert_eq!(a.request(&[steps.concat(), sync()]).await.value(), "5MB");
}

#[tokio::test]
async fn a_setting_that_took_another_roles_rights_stays_with_its_client() {
    let fixture = Fixture::pool_of(2).await;
    let (user, tenant) = (&fixture.db.user, &fixture.other_role);
    fixture.db.admin().await.run(format!("CREATE ROLE {user}_root SUPERUSER; GRANT {user}_root TO {user}")).await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    for sql in [format!("SET ROLE {user}_root"), "SET log_statement = ddl".into(), format!("SET ROLE {tenant}")] {
        a.run(sql).await;
    }
    fixture.assert_pinned("log_statement").await;
    assert_eq!([b.setting("log_statement").await, a.setting("log_statement").await], ["none", "ddl"]);
    a.run(format!("SET ROLE {user}_root; RESET log_statement")).await;
    fixture.wait_until_unpinned("the reset").await;
}

#[tokio::test]
async fn another_clients_temporary_table_does_not_fix_temp_buffers() {
    let fixture = Fixture::pool_of(1).await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    for sql in ["SET temp_buffers = '16MB'", "SHOW temp_buffers"] {
        b.run("CREATE TEMP TABLE t ON COMMIT DROP AS SELECT 1").await;
        a.run(sql).await;
    }
}

#[tokio::test]
async fn replication_state_pins() {
    let fixture = Fixture::pool_of(2).await;
    fixture.db.alter_role("SUPERUSER").await;
    let name = &fixture.db.name;
    for sql in [
        format!("SELECT pg_create_physical_replication_slot('{name}', false, true)"),
        format!("SELECT pg_replication_origin_create('{name}'), pg_replication_origin_session_setup('{name}')"),
    ] {
        let mut a = fixture.client().await;
        a.run(&sql).await;
        fixture.assert_pinned(&sql).await;
        drop(a);
        fixture.wait_until_unpinned("leaving").await;
    }
    let slots = format!("SELECT count(*) FROM pg_replication_slots WHERE slot_name = '{name}'");
    let mut b = fixture.client().await;
    b.wait_for(&slots, "0").await;
    assert_eq!(b.value("SELECT pg_replication_origin_session_is_setup()").await, "f");
}

#[tokio::test]
async fn a_statement_never_gets_a_time_from_before_its_parse() {
    let fixture = Fixture::pool_of(2).await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    let sql = "SELECT 'now'::timestamptz > $1";
    a.prepare("s", sql).await.ok();
    let before = a.pooled.value("SELECT clock_timestamp()").await;
    let mut blocker = fixture.force_to_move(&mut a.pooled).await;
    b.prepare("s", sql).await.ok();
    b.run("SELECT 1").await;
    blocker.run("COMMIT").await;
    let _blocker = fixture.force_to_move(&mut b.pooled).await;
    assert_eq!(b.execute("s", &[&before]).await.value(), "t");
}

#[tokio::test]
async fn a_statement_keeps_the_meaning_that_it_had_when_it_was_prepared() {
    let fixture = Fixture::pool_of(2).await;
    let mut a = fixture.compared_client().await;
    a.run("SET TimeZone = 'Asia/Tokyo'; SET DateStyle = 'ISO, DMY'").await;
    a.prepare("s", r"SELECT '01/02/2020 00:00'::timestamptz, 'a\b'").await.ok();
    a.run("SET TimeZone = 'UTC'; SET DateStyle = 'ISO, MDY'; SET standard_conforming_strings = off").await;
    let _blocker = fixture.force_to_move(&mut a.pooled).await;
    assert_eq!(a.execute("s", &[]).await.rows(), [["2020-01-31 15:00:00+00", r"a\b"]]);
    assert_eq!(a.setting("TimeZone").await, "UTC");
}

#[tokio::test]
async fn one_query_can_deallocate_hundreds_of_statements() {
    let fixture = Fixture::pool_of(1).await;
    let mut a = fixture.compared_client().await;
    let parses = (0..300).map(|number| parse(&format!("s{number}"), "SELECT 1"));
    a.request(&[parses.collect::<Vec<_>>().concat(), sync()]).await.ok();
    a.request(&[query((0..300).map(|number| format!("DEALLOCATE s{number};")).collect::<String>())]).await.ok();
    a.execute("s299", &[]).await.assert_error("26000");
}

#[tokio::test]
async fn a_random_seed_does_not_survive_a_reset_into_another_session() {
    let fixture = Fixture::pool_of(1).await;
    let (mut a, mut b) = (fixture.client().await, fixture.client().await);
    let seeded = a.query("SELECT setseed(0.5); SELECT random()").await.rows().pop().unwrap().concat();
    a.run("SELECT setseed(0.5)").await;
    a.run("DISCARD ALL").await;
    assert_ne!(b.value("SELECT random()").await, seeded);
}

#[tokio::test]
async fn a_domain_check_that_no_sql_names_sets_state_for_its_own_client() {
    let fixture = Fixture::pool_of(1).await;
    let domain = "CREATE DOMAIN d AS text CHECK (set_config('app.tenant', VALUE, false) IS NOT NULL)";
    fixture.setup(&format!("{domain}; CREATE TABLE t (x d)")).await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    a.run(r#"SELECT json_populate_record(NULL::t, '{"x": "acme"}') IS NULL"#).await;
    assert_eq!([b.setting("app.tenant").await, a.setting("app.tenant").await], ["", "acme"]);

    let oid: u32 = a.pooled.value("SELECT 'd'::regtype::oid").await.parse().unwrap();
    let parse = frame(b'P', [&b"\0SELECT $1 IS NULL\0\0\x01"[..], &oid.to_be_bytes()].concat());
    a.pooled.request([parse, bind("", "", &["zeta"]), execute(""), sync()]).await.ok();
    assert_eq!(b.setting("app.tenant").await, "");
    assert_eq!(a.pooled.value("SHOW app.tenant").await, "zeta");
}

#[tokio::test]
async fn a_migration_after_a_password_change_costs_the_pool_no_connection() {
    let fixture = Fixture::pool_of(1).await;
    let (mut a, mut b) = (fixture.client().await, fixture.client().await);
    let mut owner = fixture.db.direct().wire().await;
    a.run("SELECT 1").await;
    fixture.db.alter_role("PASSWORD 'another'").await;
    owner.run("CREATE FUNCTION f() RETURNS text LANGUAGE sql AS $$SELECT set_config('app.x', '1', false)$$").await;
    b.run("SELECT f()").await;
    assert_eq!(a.value(format!("SELECT {}", setting("app.x"))).await, "");
}

#[tokio::test]
async fn state_that_the_server_will_not_list_pins_its_client() {
    let fixture = Fixture::pool_of(2).await;
    fixture.db.alter_role("SUPERUSER").await;
    fixture.setup("REVOKE SELECT ON pg_settings, pg_locks FROM public").await;
    fixture.db.alter_role("NOSUPERUSER").await;
    let (mut a, mut b) = (fixture.compared_client().await, fixture.compared_client().await);
    a.run("SET work_mem = '9MB'").await;
    a.run("SELECT pg_advisory_lock(1)").await;
    fixture.assert_pinned("SET").await;
    assert_eq!([b.setting("work_mem").await, a.setting("work_mem").await], ["4MB", "9MB"]);
}
