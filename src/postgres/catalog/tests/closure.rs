//! What statements are found to do through the code that they run.

use super::*;
use crate::postgres::sql::Draws;

const SETS: &str = "perform set_config('app.t', $1, false)";

fn with_setter() -> Schema {
    Schema::default().plpgsql("set_tenant", SETS).plpgsql("harmless", "return 1").tables("plain")
}

#[test]
fn a_function_does_what_its_body_does() {
    for (body, expected) in [
        (SETS, "+app.t"),
        ("set role tenant", "+role"),
        ("if x then reset work_mem; end if", "+work_mem -work_mem"),
        ("perform pg_advisory_lock(1)", "!advisory_lock"),
        ("perform pg_advisory_unlock(1)", "unpins"),
        ("create temp table t ()", "!temporary_object"),
        ("listen c", "!listen"),
        ("return lastval()", "sequences"),
        ("perform set_config($1, $2, false)", "!unknown_setting query idle parser"),
        ("execute $1", "unreadable"),
        ("execute format('select %I(1)', $1)", "unreadable"),
        ("reset all", "unpins parser unreadable"),
        ("execute 'create view v as select pg_advisory_lock(1)'", "unreadable defines"),
        (r"perform 'a\'', set_config('app.t', '', false), '\''", "+app.t"),
        ("set local app.t = 1; perform set_config($1, $2, true), pg_advisory_xact_lock(1)", "query idle"),
        ("create temp table t () on commit drop", ""),
        ("insert into log values ('set role admin')", ""),
    ] {
        all_give(&Schema::default().plpgsql("f", body).catalog(), expected, &["select f()"]);
    }
}

#[test]
fn dynamic_ddl_is_recognised_in_any_spelling() {
    let catalog = Schema::default().plpgsql("run", "execute $1").catalog();
    let defines = |sql: &&str| facts(&catalog, format!("select run('{sql}')")).effects.unwrap().defines_code;
    let changing = [
        "create /* v2 */ trigger t",
        "create or replace recursive view v",
        "alter routine f rename to g",
        "drop table t; create unlogged table t (like u)",
    ];
    let harmless =
        ["create table t (type text)", "drop table t; create temp table t ()", "create unique index on view"];
    assert_eq!((changing.each_ref().map(defines), harmless.each_ref().map(defines)), ([true; 4], [false; 3]));
}

#[test]
fn a_call_is_found_in_any_position() {
    let schema = ["set", "update", "binary", "concurrently", "truncate", "recursive", "zone_of", "é"]
        .into_iter()
        .fold(with_setter(), |schema, name| schema.plpgsql(name, SETS));
    all_give(
        &schema.catalog(),
        "+app.t",
        &[
            "SELECT Set_Tenant('a')",
            r#"select app . "set_tenant" /* */ ('a')"#,
            "select * from plain, lateral set_tenant('a')",
            "select p.set_tenant from plain p",
            "select ('a').set_tenant",
            "call set_tenant('a')",
            "values (set_tenant('a'))",
            "with a as (select set_tenant('a')) table a",
            "select harmless(now()::timestamp with time zone, set_tenant('a'))",
            "select substring(delete from set_tenant('a')) from plain",
            "insert into plain values (1) returning set_tenant('a')",
            "copy (select set_tenant('a')) to stdout",
            "explain analyze select set_tenant('a')",
            "create table t as select set_tenant('a')",
            "declare c cursor for select set_tenant('a')",
            "do 'declare a text := set_tenant(1); begin end'",
            "do $$ begin execute 'select set_tenant(1)'; end $$",
            "select set('a')",
            "select update('a')",
            "select binary('a'), 1",
            "select concurrently('a')",
            "values (truncate('a'))",
            "select é('a')",
        ],
    );
}

#[test]
fn a_name_in_another_encoding_may_be_any_name_that_is_not_ascii() {
    let catalog = with_setter().plpgsql("caf\u{e9}", "set a = 1").catalog();
    assert_eq!(summary(&facts(&catalog, b"select caf\xe9()")), r"+a ?caf\xe9");
}

#[test]
fn naming_a_function_without_calling_it_does_nothing() {
    all_give(
        &with_setter().catalog(),
        "",
        &[
            "select 'set_tenant(1)', set_tenant from plain -- set_tenant(1)",
            "grant execute on function set_tenant(text) to app",
            "comment on function set_tenant(text) is ''",
            "select harmless(1)",
        ],
    );
}

#[test]
fn calls_are_followed_through_chains_and_cycles() {
    let schema = with_setter().plpgsql("a", "perform b()").function("b", "sql", "select c(), a()");
    let schema = schema.plpgsql("c", "perform a(), set_tenant(1), pg_advisory_lock(1)");
    all_give(&schema.catalog(), "+app.t !advisory_lock", &["select a()", "select b()", "select c()"]);
}

#[test]
fn a_trigger_counts_only_for_its_own_events() {
    let schema = with_setter().tables("u i d").add("trigger", "u", "set_tenant", "17", "");
    let schema = schema.add("trigger", "i", "set_tenant", "5", "").add("trigger", "d", "set_tenant", "40", "");
    let catalog = schema.catalog();
    all_give(
        &catalog,
        "+app.t",
        &[
            "update only (s.u) set a = 1",
            "insert into u values (1) on conflict (a) do update set a = 2",
            "insert into u table plain on conflict (a) do update set a = 2",
            "with a as (update u set a = 1) select 1",
            "merge into u using plain on true when matched then update set a = 1",
            "do 'begin open c for update u set a = 1 returning a; end'",
            "do $$ begin execute format('update %I set a = 1', t); end $$",
            "insert into i (a) values (1)",
            "copy binary i (a) from stdin",
            "delete from d",
            "truncate table plain, d",
        ],
    );
    all_give(
        &catalog,
        "",
        &["select * from u, i, d for update of u", "insert into u values (1)", "copy i to stdout", "delete from u"],
    );
}

#[test]
fn writes_pass_to_partitions_and_along_cascading_keys() {
    let schema = with_setter().tables("leaf parent cascades restricts").add("trigger", "leaf", "set_tenant", "9", "");
    let schema = schema.add("child", "parent", "leaf", "", "").add("reference", "cascades", "parent", "ca", "");
    let catalog = schema.add("reference", "restricts", "parent", "ra", "").catalog();
    all_give(&catalog, "+app.t", &["delete from parent", "update parent set key = 2", "delete from cascades"]);
    all_give(&catalog, "", &["delete from restricts", "update cascades set a = 1", "insert into parent values (1)"]);
}

#[test]
fn stored_expressions_count_when_the_server_evaluates_them() {
    let (read, insert, delete) = ("select * from t", "insert into t values (1)", "delete from t");
    let cases: [(_, _, &[&str], &[&str]); 6] = [
        ("default", "", &[insert, "update t set a = default"], &[read, delete]),
        ("check", "", &[insert], &[read, delete]),
        ("index", "", &[insert, "analyze", "reindex table t"], &[read, delete]),
        ("policy", "", &[read, insert, delete], &["analyze"]),
        ("rule", "1", &[read, "select 1 from plain join s.t on true", "table t"], &["table plain"]),
        ("rule", "4", &[delete], &[read, insert]),
    ];
    for (kind, details, running, others) in cases {
        let catalog = with_setter().tables("t").add(kind, "t", "", details, &call_of("set_tenant")).catalog();
        all_give(&catalog, "+app.t", running);
        all_give(&catalog, "", others);
    }
}

#[test]
fn a_stored_call_of_set_config_is_read_with_its_constants() {
    let name = "{CONST :consttype 25 :constisnull false :constvalue 7 [ 28 0 0 0 97 46 98 ]}";
    let flag = |value| format!("{{CONST :consttype 16 :constisnull false :constvalue 1 [ {value} 0 0 0 0 0 0 0 ]}}");
    let column = r"{VAR :name a\}b}";
    for (arguments, expected) in [
        (format!("{name} {column} {}", flag(0)), "+a.b"),
        (format!("{name} {column} {}", flag(1)), ""),
        (format!("{name} {column} {column}"), "+a.b"),
        (format!("{column} {name} {}", flag(0)), "!unknown_setting query idle parser"),
    ] {
        let schema = Schema(vec![row(["watched", "2078", "0", "set_config", "set_config_by_name", ""])]).tables("v");
        let tree = format!("{{FUNCEXPR :funcid 2078 :args ({arguments}) :location 7}}");
        all_give(&schema.add("rule", "v", "", "1", &tree).catalog(), expected, &["table v"]);
    }
}

#[test]
fn event_triggers_count_for_ddl_alone() {
    let catalog = with_setter().add("event", "", "set_tenant", "", "").catalog();
    all_give(&catalog, "+app.t", &["create table t ()", "grant all on plain to a", "select 1 into t"]);
    all_give(&catalog, "", &["select 1", "insert into plain values (1)", "commit"]);
}

#[test]
fn no_reset_is_enough_where_a_login_trigger_sets_state() {
    let catalog = with_setter().add("event", "", "set_tenant", "login", "").catalog();
    all_give(&catalog, "+a globals", &["set a = 1"]);
    all_give(&catalog, "", &["select 1", "create table t ()", "set local a = 1"]);
    all_give(&with_setter().add("event", "", "harmless", "login", "").catalog(), "+a", &["set a = 1"]);
}

#[test]
fn an_operator_is_found_in_any_run_of_symbols() {
    let catalog = with_setter().add("operator", "<~>", "set_tenant", "", "").catalog();
    all_give(&catalog, "+app.t", &["select 1<~>-1", "select 1 operator(s.<~>) 2"]);
    all_give(&catalog, "", &["select 1 <> 2, '<~>'"]);
}

#[test]
fn a_set_clause_counts_only_for_what_outlasts_it() {
    let schema = Schema::default().plpgsql("creates", "create table t ()").plpgsql("outer_call", "perform creates()");
    let schema = schema.plpgsql("reads", "return 1").add("clause", "reads", "", "", "search_path=pg_temp");
    let schema = schema.add("clause", "creates", "", "", "search_path=app, pg_temp");
    let catalog = schema.add("clause", "outer_call", "", "", "search_path=pg_temp, app").catalog();
    all_give(&catalog, "", &["select reads()", "select creates()"]);
    all_give(&catalog, "!temporary_object", &["select outer_call()"]);
}

#[test]
fn code_in_other_languages_is_judged_by_what_it_can_keep() {
    let schema = Schema::default().function("perl", "other", "return 1").function("shares", "other", "$_SHARED{a} = 1");
    let schema = ["check_foreign_key", "crosstab", "dblink_connect", "dblink_disconnect", "similarity"]
        .into_iter()
        .fold(schema, |schema, name| schema.function(name, "c", name));
    let catalog = schema.plpgsql("remote", "perform dblink_connect('a'); perform dblink_disconnect('a')").catalog();
    all_give(&catalog, "", &["select similarity(a, b)"]);
    all_give(&catalog, "globals", &["select remote()"]);
    all_give(&catalog, "!server_code", &["select dblink_connect('a')"]);
    all_give(&catalog, "unreadable globals", &["select perl()", "select * from crosstab('')"]);
    all_give(&catalog, "!server_code unreadable globals", &["select shares()", "select check_foreign_key()"]);
}

#[test]
fn ordinary_triggers_add_no_effects() {
    let mut schema = with_setter().tables("t audit");
    schema.0.push(row(["relation", "12000", "0", "pg_settings", "v", ""]));
    for body in [
        "new.updated_at := now(); return new",
        "insert into audit values (current_setting('app.t', true), tg_op, 'set role'); return null",
        "execute format('insert into %I.%I select ($1).*', tg_table_schema, tg_table_name || '_log') using new",
        "execute format('update %I set %I = %L where id = $1', tg_argv[0], tg_argv[1], v) using new.id",
        "execute 'delete from ' || tg_relid::regclass || ' where id = ' || quote_literal(old.id)",
        "q := format('insert into %s_log select ($1).%I', tg_table_name::text, c); execute q using new",
        "perform pg_notify('changes', new.id::text)",
    ] {
        let catalog = schema.clone().plpgsql("g", body).add("trigger", "t", "g", "17", "").catalog();
        all_give(&catalog, "", &["update t set a = 1"]);
        assert!(is_skimmed(b"update t set a = 1", catalog.index.as_deref()), "{body}");
    }
}

#[test]
fn a_field_that_is_named_later_may_be_any_function_of_a_row() {
    let schema = Schema::default().add("names", "f", "", "", "").add("function", "f", "", "1 sql 25 2249", "set a = 1");
    let block = "do $$ begin execute format('select ($1).%I', c); end $$";
    all_give(&schema.catalog(), "+a", &[block]);
    all_give(&with_setter().catalog(), "", &[block]);
}

#[test]
fn only_an_insert_that_does_not_return_its_own_value_hides_it() {
    let schema = Schema::default().tables("t log plain").add("column", "log", "", "d", "");
    let catalog = schema.plpgsql("g", "insert into log default values").add("trigger", "t", "g", "5", "").catalog();
    for (sql, draws) in [
        ("insert into log values (1)", Draws::HiddenValue),
        ("insert into log values (1) returning id", Draws::Value),
        ("insert into t values (1)", Draws::Value),
        ("insert into plain select * from log", Draws::Nothing),
        ("update log set a = 1", Draws::Nothing),
    ] {
        assert_eq!(facts(&catalog, sql).draws, draws, "{sql}");
    }
}

#[test]
fn only_names_that_must_be_objects_count_as_unseen() {
    let catalog = with_setter().catalog();
    all_give(
        &catalog,
        "?new",
        &[
            "select new(1)",
            "select harmless(now()::time with time zone, new(1))",
            "select 1 from plain p join s.new on true",
            "insert into new values (1)",
        ],
    );
    all_give(
        &catalog,
        "",
        &[
            "select a, p.b, extract(year from c), d is distinct from e from plain as p (a) order by f, g",
            "with recursive q (a) as (select 1), r as (table q) select * from q, r join plain using (h)",
            "insert into plain (a) values (1) on conflict (a) do update set (b, c) = (1, 2)",
            "create table new (a varchar(3) references other (id))",
        ],
    );
    let names = ["set_tenant", "new"].map(|name| name.as_bytes().into());
    assert_eq!(summary(&catalog.facts_of(&names)), "+app.t ?new");
}

#[test]
fn ddl_asks_for_a_survey_only_if_it_may_spread_an_effect() {
    let catalog = with_setter().catalog();
    all_give(
        &catalog,
        "unreadable defines",
        &[
            "create trigger g after insert on plain execute function set_tenant()",
            "create trigger g after insert on plain execute function new()",
            "create or replace function harmless() returns text as 'select set_tenant(1)' language sql",
            "alter function set_tenant rename to other",
            "create policy p on plain using (set_tenant(a))",
        ],
    );
    all_give(
        &catalog,
        "",
        &["create trigger g after insert on plain execute function harmless()", "create index on plain (lower(a))"],
    );
}
