//! The bodies of `DO`, and the strings in them.

use super::*;

#[track_caller]
fn bodies_give(expected: &str, bodies: &[&str]) {
    for body in bodies {
        let plain = body.replace('\'', "''");
        all_give(
            expected,
            &[&format!("do $body$ begin {body}; end $body$"), &format!("do language plpgsql 'begin {plain}; end'")],
        );
    }
}

#[test]
fn statements_are_found_in_every_construct() {
    bodies_give(
        "+a",
        &[
            "set a = 1",
            "if (case when x then 1 end) = 1 then set a = 1; end if",
            "if x then null; elsif y then null; else set a = 1; end if",
            "case x when 1, 2 then set a = 1; end case",
            "<<outer>> for r in select 1 loop set a = 1; end loop",
            "while x loop exit when y; set a = 1; end loop",
            "null; exception when others then set a = 1",
            "declare v text := set_config('a', '', false); begin null; end",
            "declare v int; begin set a = 1; end",
            "perform set_config('a', '', false)",
            "comment := set_config('a', '', false)",
            "raise notice '%', set_config('a', '', false)",
            "do $$ begin set a = 1; end $$",
        ],
    );
    all_give(
        "+a",
        &[
            "do $$ #variable_conflict use_column\n begin set a = 1; end $$",
            r"do E'begin -- note\n\x73et a = 1; end'",
            r"do U&'begin !0073et a = 1; end' uescape '!'",
            "do 'begin se'\n't a = 1; end' language plpgsql",
        ],
    );
    bodies_give("!temporary_object", &["create temp table t ()"]);
    bodies_give("!listen", &["listen c"]);
}

#[test]
fn strings_that_execute_may_run_are_scanned() {
    bodies_give(
        "+a",
        &[
            "execute 'set a = 1'",
            "q := 'set a = 1'; execute q",
            "q = format('set a = %L', v); execute q using w",
            "execute 'set a = ' || quote_literal('v')",
            "execute 'select set_config(''a'', $1, false)' using v",
            "execute $q$ do $i$ begin execute 'set a = 1'; end $i$ $q$",
        ],
    );
    bodies_give("+role", &["execute format('set role %I', r)"]);
    bodies_give("+a.b", &["execute format('set %I.%s = %L', 'a', 'b', v)"]);
}

#[test]
fn sql_with_unknown_parts_is_unreadable_and_its_known_parts_still_count() {
    bodies_give(
        "unreadable",
        &[
            "execute q",
            "execute 'update ' || quote_ident('t') || ' set ' || c || ' = 1'",
            "execute 'alter role ' || r || ' set search_path = a'",
            "execute format('select %s', v)",
            "for r in execute q loop null; end loop",
            "return query execute q",
            "open c for execute q",
            "q := 'select 1'; execute r",
            "q := 'select 1'; execute q || r",
            "q := 'select 1'; select r into q; execute q",
            "q := 'select 1'; q := r; execute q",
            "q := 'select 1'; loop execute q into q; end loop",
            "q := 'select 1'; execute q into q; execute q",
            "if x then q := 'select 1'; else execute q; end if",
            "if x then null; else q := 'select 1'; end if; execute q",
            "q[1] := 'select 1'; execute q",
        ],
    );
    bodies_give(
        "+a unreadable",
        &[
            "execute format('select 1; SET a = %L', v)",
            "execute 'select ''' || v || '''; se' || 't a = 1'",
            "execute 'select 1; -- note' || chr(10) || 'set a = 1'",
            "execute case when x then 'select 1' else y || 'set a = 1' end",
            "if x then q := 'set a = 1'; end if; execute q",
        ],
    );
    bodies_give("+role unreadable", &["execute 'set role ' || r"]);
    bodies_give("!listen unreadable", &["execute 'listen ' || c", "execute format('listen c_%s', n)"]);
    bodies_give("!sql_prepare unreadable", &["execute format('prepare %I as select 1', n)"]);
    bodies_give("!temporary_object unreadable", &["execute format('create temp table %I ()', n)"]);
}

#[test]
fn a_part_of_an_update_or_a_mere_word_does_not_pin() {
    for body in [
        "s := 'set ' || c || ' = 1'; execute 'update t ' || s",
        "execute concat('update t ', 'set ', c, ' = 1')",
        "q := 'update t '; q := q || format('set %I = 1', c); execute q",
        "if c in ('set', 'reset') then note := 'load ' || c; end if; execute q",
    ] {
        let effects = facts(&format!("do $$ begin {body}; end $$")).effects.unwrap();
        assert!(effects.runs_unreadable && effects.pins.is_empty(), "{body}");
    }
}

#[test]
fn a_block_in_another_language_is_unreadable() {
    all_give("unreadable globals", &["do language plperl $$ listen c $$", "do $$ pass $$ language 'plpython3u'"]);
    all_give("!server_code unreadable globals", &["do $$ GD['a'] = 1 $$ language plpython3u"]);
}

#[test]
fn a_name_that_is_filled_in_later_pins() {
    bodies_give(
        &format!("{UNKNOWN} unreadable"),
        &[
            "execute 'set ' || n || ' = 1'",
            "execute 'set app.te' || n || ' = 1'",
            "execute 'reset app.' || n",
            "q := 'set ' || n || ' = 1'; execute q",
            "execute 'update t set a = 1'; execute 'set ' || n || ' = 1'",
            "execute format('set session app.%1$s = 1', n)",
            "execute concat('set app.', n, ' = 1')",
            "execute format('select set_config(''app.%s'', '''', false)', n)",
            "execute format('do %L', body)",
        ],
    );
    bodies_give(
        UNKNOWN,
        &[
            "execute format('set %I = 1', n)",
            "execute format('select set_config(%L, '''', false)', n)",
            "execute format('update %I set setting = 1', 'pg_settings')",
            "execute 'select set_config($1, $2, false)' using n, v",
            "perform set_config(n, v, false)",
        ],
    );
    bodies_give("!unknown_setting unpins", &["deallocate s", "execute 'deallocate all'"]);
}

#[test]
fn prose_and_ordinary_code_do_nothing() {
    bodies_give(
        "",
        &[
            "raise notice 'set the flag'",
            "raise exception 'set % to %', a, b using hint = 'reset it'",
            "insert into log values ('set the flag'), ('listen to me'), ('load the data')",
            "note := 'prepare for the worst'",
            "declare listen boolean; load text; begin listen := true; load = 'x'; end",
            "select case when a then load else listen end into temp from t",
            "update t set a = 1",
            "execute 'update ' || quote_ident(t) || ' set ' || quote_ident(c) || ' = 1'",
            "execute format('insert into %I.%I_log values ($1, %L)', tg_table_schema, tg_table_name, v) using new",
            "create function f() returns void as $$ select 1 $$ language sql",
        ],
    );
}

#[test]
fn a_local_setting_with_a_computed_name_may_be_either_timeout() {
    bodies_give("query idle", &["execute format('set local %I = 1', n)", "perform set_config(n, v, true)"]);
}

#[test]
fn a_block_is_one_statement_whatever_it_holds() {
    let facts = facts("do $$ begin commit; copy t from stdin; end $$");
    assert_eq!(facts.lone(), Some(Kind::Stepwise));
    assert!(!facts.copies_in && !facts.flow.delimits);
}
