//! `$1`, whatever its type and wherever it stands.

use super::Sweep;
use crate::harness::Database;

#[tokio::test]
async fn a_key_of_any_type_reaches_claim_and_fix_unchanged() {
    let db = Database::shared().await;
    db.run("CREATE TYPE mood AS ENUM ('ok'); CREATE TYPE pair AS (a int, b text); CREATE DOMAIN code AS text").await;
    let keys = [
        "gen_random_uuid()",
        r"E'''); DROP TABLE t0; -- $1 \\ \n é'::text",
        "9007199254740993",
        "1.50",
        "0.1::float8 + 0.2",
        "now()",
        r"'\x00ff'::bytea",
        "'ok'::mood",
        "(1, 'a,b')::pair",
        "'x'::code",
        "'ab'::char(5)",
        "ARRAY[1, NULL]",
        r#"'{"a": 1}'::jsonb"#,
        "NULL::int",
    ];
    for (n, key) in keys.into_iter().enumerate() {
        db.run(&format!("CREATE TABLE t{n} AS SELECT {key} AS id, false AS fixed")).await;
        let sweep = Sweep::of(&db)
            .with("find", format!("SELECT * FROM t{n}"))
            .with("claim", format!("SELECT FROM t{n} WHERE id IS NOT DISTINCT FROM $1 FOR UPDATE"))
            .with("fix", format!("UPDATE t{n} SET fixed = true WHERE id IS NOT DISTINCT FROM $1"));
        let (code, output) = sweep.recover().await;
        assert_eq!((code, output.lines().count()), (0, 2), "{key}: {output}");
        assert_eq!(db.value(&format!("SELECT fixed FROM t{n}")).await, "t", "{key}");
    }
}

#[tokio::test]
async fn a_key_fits_wherever_a_person_would_expect_it_to() {
    let db = Database::shared().await;
    db.run("CREATE TABLE t AS SELECT 7 AS small, 7::int8 AS big, '7'::text AS spelt, '' AS note").await;
    db.run("CREATE TYPE pair AS (a int, b text)").await;
    for (column, claimed, fix, note) in [
        ("small", "big = $1", "note = 'a' WHERE big = $1::int8", "a"),
        ("small", "spelt = $1", "note = 'b' WHERE spelt = $1", "b"),
        ("spelt", "big = $1", "note = 'c' WHERE small = $1", "c"),
        ("big", "$1::text = spelt AND big = $1", "note = $1 WHERE big = $1", "7"),
        ("big", "$1 IS NOT NULL", "note = json_build_array($1)", "[7]"),
        ("(small, spelt)", "small = ($1::pair).a", "note = ($1::pair).b || '!'", "7!"),
        ("ctid", "ctid = $1", "note = 'd' WHERE ctid = $1", "d"),
        ("small", "small = $1", "note = 'no parameter'", "no parameter"),
    ] {
        let sweep = Sweep::of(&db)
            .with("find", format!("SELECT {column} FROM t"))
            .with("claim", format!("SELECT FROM t WHERE {claimed} FOR UPDATE"))
            .with("fix", format!("UPDATE t SET {fix}"));
        let (code, output) = sweep.recover().await;
        assert_eq!((code, &*db.value("SELECT note FROM t").await), (0, note), "{output}");
    }
}
