//! What statements are found to do that decides whether a lost transaction is looked up or replayed.

use super::*;

const WRITES: &str = "insert into plain values (1)";

fn schema() -> Schema {
    let builtin = "lo_put\x01lo_get\x01lo_export\x01pg_terminate_backend\x01pg_logical_emit_message\x01random";
    Schema(vec![row(["builtin", "0", "0", builtin, "", ""])]).tables("plain")
}

fn c_function(schema: Schema, name: &str, volatility: &str, library: &str) -> Schema {
    schema.add("names", name, "", "", "").add("function", name, "", &format!("1{volatility} c 25 25"), library)
}

fn words(facts: &Facts) -> String {
    let Facts { may_write, locks, is_external, sets_locally, .. } = *facts;
    let flags = [(may_write, "writes"), (locks, "locks"), (is_external, "external"), (sets_locally, "local")];
    flags.iter().filter(|it| it.0).map(|it| it.1).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn all_do(schema: &Schema, expected: &str, statements: &[&str]) {
    let catalog = schema.catalog();
    let wrong = statements.iter().map(|sql| (sql, words(&facts(&catalog, sql)))).filter(|(_, got)| got != expected);
    let wrong: Vec<_> = wrong.collect();
    assert!(wrong.is_empty(), "expected {expected:?}, got {wrong:#?}");
}

const STATEMENTS: [(&str, &[&str]); 6] = [
    (
        "",
        &[
            "select random(), now(), lo_get(1), lastval(), comment, lock from plain",
            "select 1 from plain for no key update of plain skip locked",
            "with a as (select 1 from plain for update) select * from a",
            "select 'insert into plain', 'lock table plain'",
            "select set_config('a.b', 'c', false), pg_advisory_unlock(1)",
            "set a.b = 1",
            "savepoint a; release a; rollback to a; commit",
            "explain analyze select 1",
            "fetch 1 from c; move c; close c",
            "copy plain to stdout",
        ],
    ),
    (
        "writes",
        &[
            WRITES,
            "update plain set a = 1",
            "select 1; delete from plain",
            "with a as (delete from plain returning *) select * from a",
            "explain analyze update plain set a = 1",
            "copy plain from stdin",
            "truncate plain",
            "create table t as select 1",
            "grant all on plain to app",
            "analyze plain",
            "notify c",
            "select pg_notify('c', '')",
            "select nextval('s')",
            "select lo_put(1, 0, '')",
            "select pg_logical_emit_message(true, 'a', 'b')",
        ],
    ),
    ("locks", &["lock plain", "select pg_advisory_xact_lock(1)", "select pg_try_advisory_lock(1)"]),
    (
        "external",
        &[
            "copy plain to program 'x'",
            "copy plain to '/x'",
            "select lo_export(1, '/x')",
            "select pg_terminate_backend(1)",
        ],
    ),
    (
        "writes external",
        &[
            "copy plain from program 'x'",
            "select setval('s', 1)",
            "select pg_logical_emit_message(false, 'a', 'b')",
            "select pg_logical_emit_message(true and x, 'a', 'b')",
            "alter subscription s disable",
        ],
    ),
    ("local", &["set local a.b = 1", "select set_config('a.b', 'c', true)", "select set_config('a.b', 'c', $1)"]),
];

#[test]
fn a_statement_does_the_same_alone_and_in_a_function() {
    for (expected, statements) in STATEMENTS {
        all_do(&schema(), expected, statements);
        for statement in statements {
            let schema = schema().plpgsql("inner_call", statement).function("f", "sql", "select inner_call()");
            let schema = schema.tables("v").add("rule", "v", "", "1", &call_of("f"));
            let got = words(&facts(&schema.catalog(), "select f()"));
            assert_eq!(got, expected, "{statement}");
            all_do(&schema, expected, &["select * from v", "declare c cursor for table v"]);
            all_do(&schema, "", &["select * from plain"]);
        }
    }
}

#[test]
fn a_request_that_runs_a_routine_may_write() {
    let schema = schema().plpgsql("p", "null");
    all_do(&schema, "writes", &["call p()", "do 'begin null; end'", "execute s"]);
    all_do(&schema, "writes external", &["do language plpython3u 'pass'"]);
}

#[test]
fn an_unseen_name_may_be_only_an_alias_and_does_nothing() {
    all_do(&schema(), "", &["select * from (values (1)) v (a)", "select new(1) from newer"]);
}

#[test]
fn plpgsql_writes_only_where_it_has_a_write() {
    for (body, expected) in [
        ("return query insert into plain values (1) returning a", "writes"),
        ("for r in delete from plain returning a loop null; end loop", "writes"),
        ("execute format('update %I set a = 1', t)", "writes"),
        ("comment := 1; lock = 2; select a into comment from plain for update", ""),
        ("perform 1 from plain for update nowait; raise notice 'drop table plain'", ""),
        ("execute format('select a from %I', t) into x", ""),
    ] {
        assert_eq!(words(&facts(&schema().plpgsql("f", body).catalog(), "select f()")), expected, "{body}");
    }
    let atomic = schema().function("f", "sql", "").add("body", "f", "", "v", "{QUERY :commandType 3 }");
    all_do(&atomic, "writes", &["select f()"]);
}

#[test]
fn a_select_that_calls_a_writing_function_stays_on_the_fast_path() {
    let catalog = schema().plpgsql("f", WRITES).catalog();
    assert!(facts(&catalog, "select f()").may_write && is_skimmed(b"select f()", catalog.index.as_deref()));
}

#[test]
fn a_function_that_returns_a_tables_rows_does_not_run_its_defaults() {
    let schema =
        schema().plpgsql("next_number", WRITES).tables("t").add("default", "t", "", "", &call_of("next_number"));
    let mut schema = schema.add("names", "f", "", "", "").add("function", "f", "", "0s sql 20000", "table t");
    schema.0.push(row(["type", "20000", &oid("t"), "t", "20001 0", ""]));
    all_do(&schema, "", &["select * from f()"]);
}

#[test]
fn a_c_function_is_judged_by_its_volatility_and_its_library() {
    for (volatility, library, expected) in [
        ("v", "$libdir/dblink", "writes external"),
        ("v", "$libdir/lo", "writes"),
        ("v", "$libdir/uuid-ossp", ""),
        ("v", "$libdir/postgis-3", ""),
        ("s", "$libdir/unknown", ""),
        ("i", "$libdir/unknown", ""),
    ] {
        all_do(&c_function(schema(), "f", volatility, library), expected, &["select f(1)"]);
    }
    let support = schema().add("names", "f", "", "", "").add("function", "f", "", "1v c 16 2281", "unknown");
    all_do(&support, "", &["select f(1)"]);
}

#[test]
fn outside_effects_are_found_through_triggers_partitions_and_keys() {
    let schema = schema().function("mail", "untrusted", "pass").tables("t parent owner");
    let schema = schema.add("trigger", "t", "mail", "9 0", "").add("reference", "owner", "t", "ca", "");
    let schema = schema.add("relation", "remote", "", "f", "").add("child", "parent", "remote", "", "");
    all_do(&schema, "writes external", &["delete from owner", "insert into parent values (1)", "truncate remote"]);
    all_do(&schema, "external", &["select * from parent"]);
    all_do(&schema, "writes", &["insert into t values (1)", "update owner set a = 1"]);
}

#[test]
fn unreadable_code_does_what_it_can_reach_or_its_text_hints_at() {
    let runs = schema().plpgsql("run", "execute $1").function("perl", "other", "spi_exec_query('LOCK t')");
    let plain = schema().plpgsql("run", "execute $1");
    all_do(&plain, "writes", &["select run('select 1')", "select run('a lock', 'a copy')"]);
    all_do(&plain, "writes locks", &["select run('select pg_advisory_xact_lock(1)')", "select run('a', 'LOCK t')"]);
    all_do(&plain, "writes external", &["select run('copy t to ''/x''')"]);
    all_do(&runs, "writes locks", &["select perl()", "select run('')"]);
    all_do(&schema().plpgsql("f", "execute 'copy t to program ' || p"), "writes external", &["select f()"]);
    let remote = plain.clone().add("relation", "remote", "", "f", "");
    all_do(&remote, "writes external", &["select run('')"]);
    assert!(!remote.catalog().hazards().outlives_reset);

    let mut bound = facts(&plain.catalog(), "select run($1)");
    bound.add_hints(b"SELECT pg_terminate_backend(1)");
    assert_eq!(words(&bound), "writes external");
    assert_eq!(words(&facts(&Catalog::unreadable(String::new(), false), "select 1")), "writes locks external local");
}

#[test]
fn a_deferred_trigger_changes_settings_after_they_can_be_read() {
    let schema = schema().plpgsql("sets", "set a.b = 1").plpgsql("logs", WRITES).tables("now later logged");
    let schema = schema.add("trigger", "now", "sets", "5 0", "").add("trigger", "later", "sets", "5 1", "");
    let schema = schema.add("trigger", "logged", "logs", "5 1", "");
    all_do(&schema, "writes local", &["insert into later values (1)"]);
    all_do(&schema, "writes", &["insert into now values (1)", "insert into logged values (1)"]);
}

#[test]
fn a_login_trigger_that_only_writes_is_no_hazard() {
    let catalog = schema().plpgsql("logs", WRITES).add("event", "", "logs", "login", "").catalog();
    assert!(!catalog.hazards().outlives_reset && catalog.login_triggers().is_none());
}
