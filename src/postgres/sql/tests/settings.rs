//! `SET`, `RESET` and `set_config`.

use super::*;

#[test]
fn every_form_of_set_names_its_setting() {
    check(&[
        ("SET Work_Mem TO '1MB'", "+work_mem"),
        ("set session app.tenant = 7", "+app.tenant"),
        ("set a.b.c from current", "+a.b.c"),
        ("set a to default", "-a"),
        ("set a = 'default'", "+a"),
        ("set sort_mem = 64", "+work_mem"),
        ("set time zone interval '1' hour", "+timezone parser"),
        ("set time zone local", "-timezone parser"),
        ("set session time zone default", "-timezone parser"),
        ("set names 'SJIS'", "+client_encoding parser"),
        ("set names", "-client_encoding parser"),
        ("set schema 'a'", "+search_path"),
        ("set role none", "+role"),
        ("set role to default", "-role"),
        ("set session role 'a'", "+role"),
        ("set session authorization a", "+session_authorization +role"),
        ("set session session authorization default", "-session_authorization -role"),
        ("set session_authorization = a", "+session_authorization +role"),
        ("set xml option document", "+xmloption parser"),
        ("set session characteristics as transaction isolation level read committed", "+default_transaction_isolation"),
        (
            "set session characteristics as transaction read only, not deferrable",
            "+default_transaction_read_only +default_transaction_deferrable",
        ),
        ("set statement_timeout = 0", "+statement_timeout query"),
        ("set é.x = 1", UNKNOWN),
        ("set seed = 0.5", "!unknown_setting"),
    ]);
}

#[test]
fn keywords_can_start_a_custom_name() {
    for word in ["local", "session", "role", "time", "transaction", "names", "characteristics"] {
        check(&[
            (&format!("set {word}.user = 1"), &format!("+{word}.user")),
            (&format!("set session {word}.user = 1"), &format!("+{word}.user")),
            (&format!("reset {word}.all"), &format!("-{word}.all")),
            (&format!("set local {word}.user = 1"), ""),
        ]);
    }
}

#[test]
fn every_form_of_reset_names_its_setting() {
    check(&[
        ("reset role", "-role"),
        ("reset time zone", "-timezone parser"),
        ("reset session authorization", "-session_authorization -role"),
        ("reset statement_timeout", "-statement_timeout"),
        ("reset all", "-* unpins parser"),
        ("discard all", "-* unpins deallocates parser"),
        ("set a = 1; set b = 1; reset all; reset a", "+b -* -a unpins parser"),
    ]);
}

#[test]
fn what_ends_with_the_transaction_costs_nothing() {
    all_give(
        "",
        &[
            "set local app.tenant = 1",
            "set local role a",
            "set local session authorization a",
            "set local search_path = pg_catalog, pg_temp",
            "set transaction isolation level serializable",
            "set session transaction read only",
            "set transaction snapshot '1'",
            "set constraints a.b deferred",
            "set transaction_read_only = on",
            "reset transaction isolation level",
            "select set_config('transaction_isolation', 'serializable', false)",
            "select set_config('app.tenant', $1, true)",
            "select set_config(is_local => true, setting_name := 'a', new_value => 'b')",
        ],
    );
    check(&[
        ("set local statement_timeout = 0", "query"),
        ("set local time zone 'UTC'", "parser"),
        ("set local é.x = 1", "query idle"),
        ("select set_config($1, $2, TRUE), set_config($3, $4, true)", "~$0 ~$2"),
        ("select set_config(k, f(v, 1), 't'::boolean) from s", "query idle"),
        ("select set_config('a' || b, (array[1, 2])[1]::text, (true))", "query idle"),
        ("select set_config('idle_in_transaction_session_timeout', '0', true)", "idle"),
    ]);
}

#[test]
fn local_settings_whose_effects_outlast_them_pin() {
    check(&[
        ("set local seed = 0", "!unknown_setting"),
        ("set local search_path = pg_temp, public", "!temporary_object"),
        ("select set_config('search_path', 'pg_temp', true)", "!temporary_object"),
    ]);
}

#[test]
fn set_config_is_found_wherever_it_runs() {
    all_give(
        "+a.b",
        &[
            "SELECT pg_catalog.set_config('A.b', '', false)",
            r#"select "pg_catalog"."set_config" /* */ ('a.b', f(1, true), false)"#,
            "select set_config('a.b'::pg_catalog.text, null || 'x', 'f')",
            "select set_config(cast(('a.b') as character varying), $1, $2)",
            "select set_config(text 'a.b', 'true', true and false)",
            "select set_config('a.b', '', not true)",
            "select set_config('a.b', '', is_local = true) from t",
            "select set_config(new_value => 'c', is_local => false, setting_name => 'a.b')",
            "select set_config('c', set_config('a.b', '', false), true)",
            "select set_config('a.b', set_config('c', '', true), false)",
            "with s as (select set_config('a.b', '', false)) update t set n = 1",
            "copy (select set_config('a.b', '', false)) to stdout",
            "create table t as select set_config('a.b', '', false)",
            "explain analyze select set_config('a.b', '', false)",
            "call p(set_config('a.b', '', false))",
        ],
    );
    check(&[("select set_config('a', NULL::text, false)", "-a"), ("select set_config($2::text, $1, false)", "$1")]);
}

#[test]
fn a_name_that_cannot_be_known_pins() {
    all_give(
        UNKNOWN,
        &[
            "select set_config(name, '', false) from t",
            "select set_config(text, '', false) from t",
            "select set_config('a.' || 'b', '', false)",
            "select set_config(lower('A'), '', false)",
            "select set_config('a.bcd'::varchar(3), '', false)",
            "select set_config('a.b'::character, '', false)",
            "select set_config('é.b', '', false)",
            r"select set_config(E'\u00e9.b', '', false)",
            "select set_config($0, '', false), set_config($99999999999, '', false)",
            "update pg_settings set setting = '1' where name = 'a'",
            r#"UPDATE ONLY pg_catalog."pg_settings" s SET setting = '1'"#,
            "with a as (select 1) update pg_settings set setting = '1'",
            "explain analyze update pg_settings set setting = '1'",
        ],
    );
    check(&[("select setseed(0)", "!unknown_setting")]);
}

#[test]
fn other_uses_of_set_are_ordinary() {
    all_give(
        "",
        &[
            "update t set role = 1",
            "update t set a = setting from pg_settings",
            "select * from pg_settings for update of pg_settings",
            "insert into t values (1) on conflict (a) do update set a = 2",
            "alter role a set search_path = pg_temp",
            "alter database d set work_mem = 64",
            "alter table t alter c set default 1, reset (fillfactor)",
            "create function f() returns int set search_path = a, pg_temp as $$ set local a = 1 $$",
            "grant execute on function set_config(text, text, boolean) to a",
            "select set_config, reset, set from t",
        ],
    );
}

#[test]
fn a_name_looked_up_as_pg_dump_does_it_is_known() {
    let call = "set_config(name, 'view, foreign-table', false)";
    let dump = format!("SELECT {call} FROM pg_settings WHERE name = 'a'");
    all_give("+a", &[&dump, &dump.replace("FROM ", "FROM pg_catalog.")]);
    all_give(
        UNKNOWN,
        &[
            &format!("{dump} OR true"),
            &format!("{dump} || 'b'"),
            &dump.replace('=', ">="),
            &format!("SELECT (SELECT {call} FROM t) FROM pg_settings WHERE name = 'a'"),
        ],
    );
    check(&[
        (&format!("SELECT {call} FROM t UNION {dump}"), &format!("+a {UNKNOWN}")),
        (&dump.replace("false", "true"), ""),
    ]);
}

#[test]
fn a_local_reset_is_named_unless_a_later_statement_replaces_it() {
    check(&[
        ("set local Work_Mem to default", "~work_mem"),
        ("set local time zone local", "~timezone parser"),
        ("select set_config('a.b', null, true)", "~a.b"),
        ("set a = 1; set local a to default; set local a = default", "+a ~a"),
        ("set local a to default; set local b to default; set local a = 1", "~b"),
        ("set local a to default; set a = 1", "+a"),
        ("do 'begin set local a to default; end'", ""),
    ]);
}
