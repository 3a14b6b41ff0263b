//! What a backend has cached for one client does not change another client's results.

use super::fixture::Fixture;
use crate::harness::Wire;
use crate::harness::frontend::{bind, execute, parse, sync};

#[tokio::test]
async fn a_cached_plan_does_not_carry_one_clients_setting_to_another() {
    for definition in [
        "CREATE FUNCTION tenant() RETURNS text IMMUTABLE LANGUAGE sql AS $$SELECT current_setting('app.tenant')$$",
        "CREATE FUNCTION raw() RETURNS text STABLE LANGUAGE sql AS $$SELECT Current_Setting('app.tenant')$$;
         CREATE FUNCTION tenant() RETURNS text IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN raw(); END'",
        "CREATE VIEW raw AS SELECT current_setting('app.tenant') AS name;
         CREATE FUNCTION read() RETURNS text STABLE LANGUAGE sql AS 'SELECT name FROM raw';
         CREATE FUNCTION pass() RETURNS text STABLE LANGUAGE sql AS 'SELECT read()';
         CREATE FUNCTION tenant() RETURNS text IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN pass(); END'",
    ] {
        let fixture = Fixture::pool_of(1).await;
        fixture.setup(&format!("{definition}; CREATE FUNCTION f() RETURNS text LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT tenant()); END'")).await;
        let mut clients = [fixture.compared_client().await, fixture.compared_client().await];
        for (client, (tenant, digits)) in clients.iter_mut().zip([("a", -10), ("b", 1)]) {
            client.run(format!("SET app.tenant = {tenant}; SET extra_float_digits = {digits}")).await;
            client.prepare("s", "SELECT tenant(), f(), pi()::text").await.ok();
        }
        for turn in 0..4 {
            assert_eq!(clients[turn % 2].execute("s", &[]).await.rows()[0][..2], [["a", "b"][turn % 2]; 2]);
        }
    }
}

/// Defines `f()`, whose cached plan holds the result of an immutable function with this `body`.
fn folding(body: &str) -> String {
    format!(
        "CREATE OR REPLACE FUNCTION folded() RETURNS text IMMUTABLE LANGUAGE plpgsql AS $$DECLARE x text; BEGIN {body}; END$$;
         CREATE OR REPLACE FUNCTION f() RETURNS text LANGUAGE plpgsql AS 'BEGIN RETURN folded(); END'"
    )
}

#[tokio::test]
async fn a_cached_plan_does_not_carry_what_one_clients_role_sees_to_another() {
    let fixture = Fixture::pool_of(1).await;
    let (user, role) = (&fixture.db.user, &fixture.other_role);
    fixture.setup("CREATE TABLE secrets AS SELECT 'secret' AS word").await;
    let (mut owner, mut other) = (fixture.compared_client().await, fixture.compared_client().await);
    let mut visitor = fixture.compared_client().await;
    other.run(format!("SET ROLE {role}")).await;
    for body in ["RETURN user", &format!("RETURN pg_has_role('{user}', 'usage')"), "RETURN min(word) FROM secrets"] {
        owner.run(folding(body)).await;
        owner.run("SELECT f()").await;
        other.query("SELECT f()").await;
        owner.run("SELECT f()").await;
    }
    owner.run(folding("RETURN user")).await;
    owner.run("SELECT f()").await;
    visitor.prepare("set", "SELECT set_config($1, $2, true)").await.ok();
    visitor.prepare("get", "SELECT f()").await.ok();
    visitor.run(format!("SET LOCAL ROLE {role}; SELECT f()")).await;
    assert_eq!(owner.value("SELECT f()").await, *user);
    for sql in [
        "BEGIN",
        &format!("SET LOCAL ROLE {role}"),
        "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE",
        "SELECT f()",
        "COMMIT",
    ] {
        visitor.run(sql).await;
    }
    assert_eq!(owner.value("SELECT f()").await, *user);
    visitor.run("BEGIN").await;
    visitor.execute("set", &["role", role]).await.ok();
    assert_eq!(visitor.execute("get", &[]).await.value(), *role);
    visitor.run("COMMIT").await;
    assert_eq!(owner.value("SELECT f()").await, *user);
}

#[tokio::test]
async fn a_cached_plan_does_not_carry_one_clients_time_zone_or_other_setting_to_another() {
    let fixture = Fixture::pool_of(1).await;
    let mut clients = [
        fixture.compared_client_with(&[("timezone", "Asia/Tokyo"), ("work_mem", "1MB")]).await,
        fixture.compared_client_with(&[("timezone", "America/Lima"), ("work_mem", "2MB")]).await,
    ];
    // Its constant keeps its meaning, however often the connection's plans are discarded.
    clients[0].run("SET timezone = 'UTC'").await;
    clients[0].prepare("s", "SELECT extract(epoch FROM timestamptz '2020-01-01')::int").await.ok();
    clients[0].run("RESET timezone").await;
    for definition in [
        "CREATE FUNCTION f() RETURNS text LANGUAGE plpgsql
         AS $$BEGIN RETURN extract(epoch FROM timestamptz '2020-01-01'); END$$"
            .into(),
        folding("RETURN to_char(to_timestamp(0), 'HH24')"),
        folding("RETURN setting FROM pg_settings WHERE name = 'work_mem'"),
        folding("EXECUTE 'SELECT current_' || 'setting(''work_mem'')' INTO x; RETURN x"),
    ] {
        clients[0].run(definition).await;
        for turn in 0..3 {
            clients[turn % 2].run("SELECT f()").await;
            assert_eq!(clients[0].execute("s", &[]).await.value(), "1577836800");
        }
    }
}

#[tokio::test]
async fn clients_that_agree_in_role_and_time_zone_share_cached_plans() {
    let fixture = Fixture::pool_of(1).await;
    fixture
        .setup(&format!("CREATE TABLE t (); {}", folding("RETURN clock_timestamp() || count(*)::text FROM t")))
        .await;
    let (mut a, mut b) = (fixture.client().await, fixture.client().await);
    b.run("SET app.tenant = b").await;
    assert_eq!(a.value("SELECT f()").await, b.value("SET LOCAL work_mem = '9MB'; SELECT f()").await);
}

#[tokio::test]
async fn a_cached_plan_does_not_carry_what_a_security_definer_sees_to_another_client() {
    let fixture = Fixture::pool_of(1).await;
    let definer = "CREATE FUNCTION job() RETURNS text SECURITY DEFINER LANGUAGE sql AS 'SELECT f()'";
    fixture.setup(&format!("{}; {definer}", folding("RETURN user"))).await;
    let mut clients = [fixture.compared_client().await, fixture.compared_client().await];
    for client in &mut clients {
        client.run(format!("SET ROLE {}", fixture.other_role)).await;
    }
    for _ in 0..2 {
        assert_eq!(clients[0].value("SELECT job()").await, fixture.db.user);
        assert_eq!(clients[1].value("SELECT f()").await, fixture.other_role);
    }
}

#[tokio::test]
async fn a_time_zone_that_is_set_for_a_moment_neither_meets_nor_leaves_another_zones_plan() {
    let fixture = Fixture::pool_of(1).await;
    fixture
        .setup(
            "CREATE FUNCTION f() RETURNS int LANGUAGE plpgsql AS $$BEGIN RETURN extract(epoch FROM timestamptz '2020-01-01'); END$$;
             CREATE FUNCTION in_tokyo() RETURNS int LANGUAGE sql SET timezone = 'Asia/Tokyo' AS 'SELECT f()';
             CREATE FUNCTION run(sql text) RETURNS int LANGUAGE plpgsql AS 'BEGIN EXECUTE sql; RETURN f(); END'",
        )
        .await;
    let local = "SET LOCAL timezone = 'Asia/Tokyo'";
    let isolated = format!("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; {local}; SELECT f()");
    let mut other = fixture.compared_client().await;
    for steps in [
        &["BEGIN", local, "SELECT f()", "COMMIT"][..],
        &["BEGIN", "SELECT 1", local, "SELECT f()", "COMMIT"],
        &["BEGIN", &isolated, "COMMIT"],
        &["SET timezone = 'Asia/Tokyo'; SELECT f()"],
        &["SELECT in_tokyo()"],
        &["SELECT run($$SET LOCAL TIME ZONE 'Asia/Tokyo'$$)"],
    ] {
        let mut client = fixture.compared_client().await;
        other.run("SELECT f()").await;
        for sql in steps {
            client.run(*sql).await;
        }
        other.run("SELECT f()").await;
    }
}

/// Two schemas have a table of one name, and share a function that declares a variable of its type.
const TENANT_SCHEMAS: &str = "
    CREATE SCHEMA a; CREATE TABLE a.orders AS SELECT 20::numeric(4, 0) AS total;
    CREATE SCHEMA b; CREATE TABLE b.orders AS SELECT 19.99::numeric(4, 2) AS total;
    SET check_function_bodies = off;
    CREATE FUNCTION public.total() RETURNS text LANGUAGE plpgsql
        AS 'DECLARE found_total orders.total%TYPE; BEGIN SELECT total INTO found_total FROM orders; RETURN found_total; END'";
const BACKEND: &str = "SELECT backend_start FROM pg_stat_activity WHERE query = current_query()";

/// [`TENANT_SCHEMAS`], with `public` for `a` and `schema` for `b`.
fn in_public_and(schema: &str) -> String {
    let sql = TENANT_SCHEMAS.replace("CREATE SCHEMA a;", "").replace("a.orders", "public.orders");
    sql.replace("SCHEMA b", &format!("SCHEMA {schema}")).replace("b.orders", &format!("{schema}.orders"))
}

#[tokio::test]
async fn a_functions_variables_have_the_types_of_each_clients_search_path() {
    let fixture = Fixture::pool_of(1).await;
    fixture.setup(TENANT_SCHEMAS).await;
    let mut a = fixture.compared_client_with(&[("search_path", "a, public")]).await;
    let mut b = fixture.compared_client_with(&[("search_path", "b, public")]).await;
    let mut local = fixture.compared_client_with(&[("search_path", "a, public")]).await;
    for _ in 0..2 {
        assert_eq!([b.value("SELECT total()").await, a.value("SELECT total()").await], ["19.99", "20"]);
        for sql in ["BEGIN", "SET LOCAL search_path = b, public", "SELECT total()", "COMMIT"] {
            local.run(sql).await;
        }
        assert_eq!(a.value("SELECT total()").await, "20");
    }
    for sql in ["SET search_path = b, public; SELECT total()", "SELECT total()"] {
        local.run(sql).await;
        assert_eq!(a.value("SELECT total()").await, "20");
    }
}

/// A pool of one connection, on which a client of schema `a` has called `total()`, and another such client.
async fn after_another_clients_call(setup: &str) -> (Fixture, Wire) {
    let fixture = Fixture::pool_of(1).await;
    fixture.setup(&format!("{TENANT_SCHEMAS}; CREATE TABLE log (id serial); {setup}")).await;
    let login = fixture.login().param("search_path", "a, public");
    assert_eq!(login.wire().await.value("SELECT total()").await, "20");
    (fixture, login.wire().await)
}

#[tokio::test]
async fn a_transaction_that_sets_its_search_path_late_moves_off_a_connection_with_another_clients_types() {
    for (set, is_extended) in [("SET LOCAL", false), ("SET LOCAL", true), ("SET", false)] {
        let (fixture, mut client) = after_another_clients_call("").await;
        let mut other = fixture.login().param("search_path", "a, public").wire().await;
        for id in ["1", "2"] {
            client.run("BEGIN").await;
            assert_eq!(client.value("INSERT INTO log DEFAULT VALUES RETURNING id").await, id);
            client.run(format!("{set} search_path = b, public")).await;
            let reply = match is_extended {
                true => client.extended("SELECT total()").await,
                false => client.query("SELECT total()").await,
            };
            assert_eq!(reply.ok().rows(), [["19.99"]]);
            client.run("COMMIT; RESET search_path").await;
            assert_eq!(other.value("SELECT total()").await, "20");
            fixture.db.run("SELECT setval('log_id_seq', 1)").await;
        }
        assert_eq!(fixture.db.value("SELECT array_agg(id ORDER BY id) FROM log").await, "{1,2}");
    }
}

#[tokio::test]
async fn code_that_runs_after_the_statement_that_names_it_has_the_types_of_the_path_at_that_time() {
    let trigger = "CREATE TABLE totals (total text);
        CREATE FUNCTION add() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO totals SELECT total(); RETURN new; END';
        CREATE CONSTRAINT TRIGGER add AFTER INSERT ON log INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION add()";
    for (before, after) in [
        ("DECLARE c CURSOR FOR SELECT total()", "FETCH c"),
        ("DO $$DECLARE c refcursor := 'c'; BEGIN OPEN c FOR SELECT total(); END$$", "FETCH c"),
        ("INSERT INTO log DEFAULT VALUES", "COMMIT; SELECT min(total) FROM totals"),
    ] {
        let (fixture, mut client) = after_another_clients_call(trigger).await;
        client.run("BEGIN").await;
        client.run(before).await;
        let set = parse("", "SELECT set_config($1, 'b, public', true)");
        client.request([set, bind("", "", &["search_path"]), execute(""), sync()]).await.ok();
        assert_eq!(client.value(after).await, "19.99");
        client.run("COMMIT").await;
        let mut other = fixture.login().param("search_path", "a, public").wire().await;
        assert_eq!(other.value("SELECT total()").await, "20");
    }
}

#[tokio::test]
async fn a_transaction_stays_if_the_code_does_not_run_under_another_path() {
    let audit = "CREATE FUNCTION audit() RETURNS int SET search_path = public LANGUAGE sql AS 'SELECT 1'";
    let (_fixture, mut client) = after_another_clients_call(audit).await;
    client.run("BEGIN").await;
    let backend = client.value(BACKEND).await;
    let dynamic = "DO $$DECLARE s text := 'SELECT 1'; BEGIN EXECUTE s; END$$";
    for sql in ["SELECT total(), audit()", dynamic, "SELECT total()", "SET LOCAL search_path = b, public"] {
        client.run(sql).await;
    }
    client.run("SELECT pg_stat_clear_snapshot()").await;
    assert_eq!(client.value(BACKEND).await, backend);
}

#[tokio::test]
async fn a_functions_own_path_counts_for_the_code_that_it_runs() {
    let functions = "CREATE FUNCTION in_b(sql text) RETURNS text SET search_path = b, public LANGUAGE plpgsql
            AS 'BEGIN EXECUTE sql; RETURN total(); END';
        CREATE FUNCTION fetch_in_b(c refcursor, OUT x text) SET search_path = b, public LANGUAGE plpgsql
            AS 'BEGIN FETCH c INTO x; END'";
    let (fixture, mut client) = after_another_clients_call(functions).await;
    for steps in
        [["SELECT 1", "SELECT in_b('SELECT 1')"], ["DECLARE c CURSOR FOR SELECT total()", "SELECT fetch_in_b('c')"]]
    {
        client.run("BEGIN").await;
        client.run(steps[0]).await;
        assert_eq!(client.value(steps[1]).await, "19.99");
        client.run("COMMIT").await;
        let mut other = fixture.login().param("search_path", "a, public").wire().await;
        assert_eq!(other.value("SELECT total()").await, "20");
    }
}

#[tokio::test]
async fn such_a_transaction_that_cannot_be_replayed_fails_once() {
    let (fixture, mut client) = after_another_clients_call("").await;
    let steps = ["BEGIN", "SELECT pg_advisory_xact_lock(1)", "SET LOCAL search_path = b, public"];
    for sql in steps {
        client.run(sql).await;
    }
    client.query("SELECT total()").await.assert_error("40001");
    client.run("ROLLBACK").await;

    fixture.login().param("search_path", "a, public").wire().await.run("SELECT total()").await;
    for sql in steps {
        client.run(sql).await;
    }
    assert_eq!(client.value("SELECT total()").await, "19.99");
}

#[tokio::test]
async fn a_pinned_client_does_not_get_another_clients_types() {
    let (_fixture, mut client) = after_another_clients_call("").await;
    for sql in ["SELECT pg_advisory_lock(1)", "SET search_path = b, public"] {
        client.run(sql).await;
    }
    assert_eq!(client.value("SELECT total()").await, "19.99");

    let (_fixture, mut client) = after_another_clients_call("").await;
    for sql in
        ["BEGIN", "SELECT 1", "CREATE TEMP TABLE t ()", "SET search_path = b, public", "COMMIT", "RESET search_path"]
    {
        client.run(sql).await;
    }
    assert_eq!(client.value("SELECT total()").await, "20");
    client.run("SET search_path = b, public").await;
    client.start("SELECT total()").await;
    client.until_closed().await.assert_fatal("08006");
}

#[tokio::test]
async fn a_query_too_large_to_hold_is_refused_rather_than_given_another_clients_types() {
    let (_fixture, mut client) = after_another_clients_call("").await;
    let sql = format!("/*{}*/ SET LOCAL search_path = b, public; SELECT total()", " ".repeat(2 << 20));
    client.query(&sql).await.assert_error("40001");
    assert_eq!(client.run(&sql).await.rows(), [["19.99"]]);
}

#[tokio::test]
async fn a_table_of_one_name_in_public_and_supabases_auth_costs_only_clients_with_another_search_path() {
    let fixture = Fixture::pool_of(1).await;
    let (user, owner) = (&fixture.db.user, format!("supabase_{}", fixture.db.user));
    fixture.db.admin().await.run(format!("CREATE ROLE {owner} ROLE {user}")).await;
    fixture.setup(&format!("{}; ALTER SCHEMA auth OWNER TO {owner}", in_public_and("auth"))).await;
    let mut clients = [fixture.client().await, fixture.client().await];
    let backend = clients[0].value(BACKEND).await;
    for turn in 0..4 {
        for sql in ["BEGIN", "SELECT set_config('search_path', 'public', true)", "SELECT total()", "COMMIT"] {
            clients[turn % 2].run(sql).await;
        }
    }
    assert_eq!(clients[0].value(BACKEND).await, backend);
    clients[1].run("SET search_path = auth, public").await;
    assert_eq!(clients[1].value("SELECT total()").await, "19.99");
    assert_eq!(clients[0].value("SELECT total()").await, "20");
}

#[tokio::test]
async fn a_tenant_may_have_the_name_of_one_of_supabases_schemas() {
    let fixture = Fixture::pool_of(1).await;
    fixture.setup(&in_public_and("storage")).await;
    let (mut tenant, mut other) = (fixture.client().await, fixture.client().await);
    for sql in ["BEGIN", "SET LOCAL search_path = storage, public", "SELECT total()", "COMMIT"] {
        tenant.run(sql).await;
    }
    assert_eq!(other.value("SELECT total()").await, "20");
}

#[tokio::test]
async fn clients_share_a_connection_unless_a_shared_function_has_met_another_search_path() {
    let fixture = Fixture::pool_of(1).await;
    let copy = |schema| {
        format!(
            "CREATE FUNCTION {schema}.own() RETURNS int LANGUAGE plpgsql AS 'DECLARE it orders; BEGIN RETURN 1; END'"
        )
    };
    fixture.setup(&[TENANT_SCHEMAS.into(), copy("a"), copy("b")].join(";")).await;
    let connect = async |path| fixture.login().param("search_path", path).wire().await;
    let (mut a, mut same, mut b) = (connect("a, public").await, connect("a, public").await, connect("b, public").await);
    let backend = a.value(BACKEND).await;
    for (client, function) in [(&mut b, "own"), (&mut a, "total"), (&mut same, "total")] {
        client.run(format!("SELECT own(), {function}()")).await;
        assert_eq!(client.value(BACKEND).await, backend);
    }
    assert_ne!(b.value(BACKEND).await, backend);
}

#[tokio::test]
async fn a_domain_or_an_index_does_not_keep_one_clients_setting_or_role() {
    for body in ["current_setting('app.tenant')", "user::text"] {
        let fixture = Fixture::pool_of(1).await;
        let names = [&fixture.db.user, &fixture.other_role];
        fixture
            .setup(&format!(
                "CREATE FUNCTION me() RETURNS text IMMUTABLE LANGUAGE plpgsql AS $$BEGIN RETURN {body}; END$$;
                 CREATE DOMAIN mine AS text CHECK (VALUE = me());
                 SET app.tenant = nobody;
                 CREATE TABLE t (name text); CREATE UNIQUE INDEX ON t (name) WHERE name = me(); GRANT ALL ON t TO public"
            ))
            .await;
        for name in [names, names].concat() {
            let mut client = fixture.compared_client_with(&[("app.tenant", name), ("role", name)]).await;
            client.run(format!("SELECT '{name}'::mine")).await;
        }
        for name in names {
            let mut client = fixture.compared_client_with(&[("app.tenant", name), ("role", name)]).await;
            client.query(format!("INSERT INTO t VALUES ('{name}'), ('{name}')")).await.assert_error("23505");
        }
    }
}

#[tokio::test]
async fn a_function_is_shared_although_one_tenant_has_its_own_or_only_public_has_the_other_type() {
    let own = "CREATE SCHEMA c; CREATE TABLE c.orders (total int);
        CREATE FUNCTION c.total() RETURNS text LANGUAGE plpgsql AS 'DECLARE it orders; BEGIN RETURN 1; END'";
    for setup in [format!("{TENANT_SCHEMAS}; {own}"), format!("{}; {own}", in_public_and("b")), in_public_and("b")] {
        let fixture = Fixture::pool_of(1).await;
        fixture.setup(&setup).await;
        let mut a = fixture.compared_client_with(&[("search_path", "a, public")]).await;
        let mut b = fixture.compared_client().await;
        for sql in ["BEGIN", "SET LOCAL search_path = b, public", "SELECT total()", "COMMIT"] {
            b.run(sql).await;
        }
        assert_eq!(a.value("SELECT total()").await, "20");
    }
}

#[tokio::test]
async fn a_functions_own_search_path_with_user_in_it_depends_on_the_role() {
    let fixture = Fixture::pool_of(1).await;
    let (a, b) = (&fixture.db.user, &fixture.other_role);
    let setup = TENANT_SCHEMAS.replace(" a;", &format!(" {a};")).replace(" a.", &format!(" {a}."));
    let setup = setup.replace(" b;", &format!(" {b};")).replace(" b.", &format!(" {b}."));
    let rest = format!("GRANT ALL ON SCHEMA {b} TO public; GRANT ALL ON {b}.orders TO public");
    fixture.setup(&format!("{setup} SET search_path = \"$user\", public; {rest}")).await;
    for (role, total) in [(a, "20"), (b, "19.99")] {
        assert_eq!(fixture.compared_client_with(&[("role", role)]).await.value("SELECT public.total()").await, total);
    }
}

#[tokio::test]
async fn a_domain_does_not_keep_a_date_that_was_read_in_one_clients_time_zone() {
    for (function, check) in [
        ("() RETURNS timestamptz IMMUTABLE LANGUAGE plpgsql AS $$BEGIN RETURN 'Jan 1 2026'; END$$", "VALUE >= f()"),
        ("(timestamptz) RETURNS bool LANGUAGE sql AS $$SELECT $1 >= '2026-01-01'$$", "f(VALUE)"),
    ] {
        let fixture = Fixture::pool_of(1).await;
        fixture.setup(&format!("CREATE FUNCTION f{function}; CREATE DOMAIN recent timestamptz CHECK ({check})")).await;
        let sql = "SELECT '2025-12-31 20:00+00'::recent";
        fixture.compared_client_with(&[("TimeZone", "Asia/Tokyo")]).await.run(sql).await;
        fixture.compared_client_with(&[("TimeZone", "UTC")]).await.query(sql).await.assert_error("23514");
    }
}

#[tokio::test]
async fn an_index_on_functions_that_check_no_right_costs_no_connection_when_each_transaction_sets_a_role() {
    let fixture = Fixture::pool_of(1).await;
    let has_standard_bodies = fixture.client().await.value("SHOW server_version_num").await.as_str() >= "140000";
    let body = if has_standard_bodies { "RETURN btrim(s)" } else { "LANGUAGE sql AS 'SELECT btrim(s)'" };
    fixture
        .setup(&format!(
            "CREATE FUNCTION trimmed(s text) RETURNS text IMMUTABLE {body};
             CREATE FUNCTION lowered(s text) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT lower(s) /* of the user */';
             CREATE FUNCTION normal(s text) RETURNS text IMMUTABLE LANGUAGE sql AS
                 'SELECT public.lowered(public.trimmed(s))';
             CREATE TABLE t (name text); CREATE INDEX ON t (public.normal(name)); GRANT ALL ON t TO public"
        ))
        .await;
    let mut clients = [fixture.client().await, fixture.client().await];
    let backend = clients[0].value(BACKEND).await;
    for client in &mut clients {
        for sql in ["BEGIN", &format!("SET LOCAL ROLE {}", fixture.other_role), "INSERT INTO t VALUES ('')", "COMMIT"] {
            client.run(sql).await;
        }
    }
    assert_eq!(clients[0].value(BACKEND).await, backend);
}
