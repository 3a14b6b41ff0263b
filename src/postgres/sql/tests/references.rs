//! The names that the catalog is asked about.

use super::*;

fn names(sql: &str) -> (String, String) {
    let found = crate::postgres::sql::references(sql.as_bytes(), Dialect::default());
    let line = |names: Vec<Vec<u8>>| String::from_utf8(names.join(&b' ')).unwrap();
    (line(found.relations), line(found.functions))
}

#[test]
fn every_possible_relation_and_function_is_named_once() {
    for (sql, relations, functions) in [
        ("select F(a), f (1), 'g()' -- from h()", "", "f"),
        (r#"select a from S.T left join "U" on a in (1)"#, "U a s t", ""),
        (r#"select left(a, 1) from s.user, "select""#, "a s select user", "left"),
        (r#"table U&"\00e9\D83D\DE00""#, "é😀", ""),
        ("copy t (a) to stdout", "a copy stdout t", "t"),
    ] {
        assert_eq!(names(sql), (relations.into(), functions.into()), "{sql}");
    }
}

#[test]
fn long_names_are_cut_between_characters() {
    assert_eq!(names(&format!("table {}", "A".repeat(200))).0, "a".repeat(63));
    assert_eq!(names(&format!(r#"table "{}""#, "é".repeat(40))).0, "é".repeat(31));

    let dialect = Dialect { encoding: Encoding::named(b"SJIS"), ..Dialect::default() };
    let sql = [b"table ".to_vec(), b"\x95\\".repeat(40)].concat();
    let found = crate::postgres::sql::references(&sql, dialect);
    assert_eq!(found.relations, [b"\x95\\".repeat(31)]);
}
