//! What kind of statement something is.

use super::*;

#[track_caller]
fn all_are(kind: Kind, statements: &[&str]) {
    for sql in statements {
        assert_eq!(facts(sql).lone(), Some(kind), "{sql}");
    }
}

#[test]
fn every_spelling_of_begin_is_known() {
    all_are(Kind::Begin(Begin::default()), &["BEGIN", "begin work;", "; begin /**/ transaction --"]);
    let modes = |start_transaction, isolation, read_only, deferrable| {
        Kind::Begin(Begin { start_transaction, isolation, read_only, deferrable })
    };
    all_are(modes(true, None, None, None), &["start transaction"]);
    all_are(
        modes(false, None, Some(false), Some(false)),
        &["begin read write not deferrable", "begin work read only, deferrable, read write, not deferrable"],
    );
    for (words, level) in [
        ("serializable", Isolation::Serializable),
        ("repeatable read", Isolation::RepeatableRead),
        ("read committed", Isolation::ReadCommitted),
        ("read uncommitted", Isolation::ReadUncommitted),
    ] {
        let sql = format!("start transaction isolation level {words} read only, deferrable");
        all_are(modes(true, Some(level), Some(true), Some(true)), &[&sql]);
    }
}

#[test]
fn every_spelling_of_an_ending_is_known() {
    for noise in ["", "work", "transaction"] {
        for (tail, chain) in [("", false), ("and no chain", false), ("and chain", true)] {
            let spelled = |word| format!("{word} {noise} {tail}");
            all_are(Kind::Commit { chain }, &[&spelled("COMMIT"), &spelled("end")]);
            all_are(Kind::Rollback { chain }, &[&spelled("rollback"), &spelled("abort")]);
        }
    }
    all_are(Kind::PrepareTransaction, &["prepare transaction 'a'", "prepare transaction $$a$$"]);
}

#[test]
fn near_misses_are_left_to_the_server() {
    all_are(
        Kind::Other,
        &[
            "start",
            "start work",
            "begin work transaction",
            "begin, read only",
            "begin read only,",
            "begin read only,, deferrable",
            "begin isolation level read",
            "begin isolation level repeatable read only",
            r#"begin "work""#,
            r#""begin""#,
            "commit and",
            "commit and chain work",
            "end prepared 'a'",
            "rollback to a",
            "rollback work to savepoint a",
            "savepoint a",
            "release a",
            "begin /* open",
            "commit '",
            "select $a$",
            "select \"",
            "/*",
        ],
    );
}

#[test]
fn reads_are_told_from_writes() {
    all_are(
        Kind::Read,
        &[
            "select 1",
            "((select 1) union (select 2))",
            "values (1)",
            "table t",
            "select update, delete, insert from t for update",
            "with a as (select t.update, 1 as delete from t for no key update) table a for update",
            "copy t (a) to stdout",
            "copy (select 1 from t) to stdout (format csv)",
        ],
    );
    all_are(
        Kind::Write,
        &[
            "insert into t values (1)",
            "update t set a = 1",
            "delete from t",
            "merge into t using u on true when matched then delete",
            "select 1 into t",
            "with a as (delete from t returning 1) select 1",
            "(with a as materialized (update t set a = 1) select 1)",
            "with a as (select 1) insert into t table a",
            "copy t from '/file'",
            "copy (delete from t returning 1) to stdout",
        ],
    );
}

#[test]
fn the_other_kinds_are_known() {
    all_are(Kind::Empty, &["", " ;; -- note"]);
    all_are(
        Kind::Session,
        &[
            "set a = 1",
            "set local a = 1",
            "reset all",
            "show a",
            "discard all",
            "deallocate a",
            "unlisten *",
            "close c",
        ],
    );
    all_are(
        Kind::Stepwise,
        &[
            "call p()",
            "do ''",
            "vacuum",
            "cluster",
            "reindex table t",
            "create unique index concurrently on t (a)",
            "drop index concurrently i",
            "alter table t detach partition p concurrently",
            "refresh materialized view concurrently v",
            "commit prepared 'a'",
            "rollback prepared 'a'",
            "create database d",
            "drop database d",
            "alter database d set tablespace t",
            "alter system set a = 1",
            "create tablespace t location ''",
            "drop subscription s",
        ],
    );
    all_are(
        Kind::Other,
        &[
            "create index on t (a)",
            "create table t as select 1",
            "explain analyze select 1",
            "explain (select 1)",
            "declare c cursor for select 1",
            "prepare s as select 1",
            "execute s",
            "listen c",
            "copy t to program 'true'",
        ],
    );
}

#[test]
fn copying_from_the_client_is_noticed() {
    for (sql, copies_in) in [
        ("copy t from stdin", true),
        ("select 1; COPY BINARY s.t (a, b) FROM STDIN; select 1", true),
        ("copy t from stdout", true),
        ("copy t from 'stdin'", false),
        ("copy (select 1 from stdin) to stdout", false),
        ("select copy from stdin", false),
    ] {
        assert_eq!(facts(sql).copies_in, copies_in, "{sql}");
    }
}
