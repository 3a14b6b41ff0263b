//! Surveys of made-up databases. The end-to-end tests cover what only a real server's rows can show.

mod closure;
mod continuity;
mod properties;
mod surveys;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::{Catalog, Progress, Survey};
use crate::postgres::sql::tests::{is_skimmed, summary};
use crate::postgres::sql::{Dialect, Facts, PinOn};
use crate::postgres::wire::backend::Row;

/// The built-in names that the tests and the simulation use.
const BUILTIN: &str = "set_config current_setting pg_advisory_lock pg_advisory_unlock pg_advisory_unlock_all \
    pg_try_advisory_lock pg_advisory_xact_lock pg_notify pg_listening_channels pg_sleep pg_backend_pid nextval setval \
    lastval currval setseed count lower now format quote_ident unnest pg_settings pg_class query_to_xml values in \
    exists any and or not extract substring conflict key varchar check unique over coalesce by set update if operator copy";

fn row(columns: [&str; 6]) -> Row {
    columns.map(|text| Some(text.as_bytes().to_vec())).into()
}

/// A function's name, language and body.
pub type Function<'a> = (&'a str, &'a str, &'a str);

/// The rows for a survey's Query in a database that has these functions. `None` for any other Query.
pub fn answer(sql: &str, functions: &[Function<'_>]) -> Option<Vec<Row>> {
    answer_with_tables(sql, functions, &[])
}

/// As [`answer`], and the database has these tables. The flag gives one an identity column.
pub fn answer_with_tables(sql: &str, functions: &[Function<'_>], tables: &[(&str, bool)]) -> Option<Vec<Row>> {
    let mut rows = Vec::new();
    for (id, (name, has_identity)) in (20_000..).map(|id: u32| id.to_string()).zip(tables) {
        rows.push(row(["relation", &id, "0", name, "r", ""]));
        rows.extend(has_identity.then(|| row(["column", &id, "23", "", "d", ""])));
    }
    rows.extend(functions.iter().map(|(name, ..)| row(["names", "0", "0", name, "", ""])));
    for (id, (name, language, body)) in (30_000..).map(|id: u32| id.to_string()).zip(functions) {
        rows.push(row(["function", &id, "0", name, &format!("1 {language} 25"), body]));
    }
    answer_with_rows(sql, rows)
}

fn answer_with_rows(sql: &str, objects: Vec<Row>) -> Option<Vec<Row>> {
    if sql.ends_with("AS outlives_reset") {
        return Some(vec![vec![Some(b"f".into())]]);
    } else if !sql.contains("SELECT 'version', ") {
        return None;
    }
    let mut fingerprint = DefaultHasher::new();
    objects.hash(&mut fingerprint);
    let mut rows = vec![row(["version", "", "0", &fingerprint.finish().to_string(), "100", ""])];
    if sql.contains("AS objects") {
        rows.extend(objects);
        rows.push(row(["builtin", "0", "0", &BUILTIN.replace(' ', "\x01"), "", ""]));
    }
    Some(rows)
}

/// Builds the rows that `read.sql` would give. An object's OID comes from its name.
#[derive(Clone, Default)]
struct Schema(Vec<Row>);

fn oid(name: &str) -> String {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    (hasher.finish() as u32 | 1 << 31).to_string()
}

impl Schema {
    fn add(mut self, kind: &str, owner: &str, other: &str, details: &str, code: &str) -> Self {
        self.0.push(row([kind, &oid(owner), &oid(other), owner, details, code]));
        self
    }

    fn tables(self, names: &str) -> Self {
        names.split(' ').fold(self, |schema, name| schema.add("relation", name, "", "r", ""))
    }

    fn function(self, name: &str, language: &str, body: &str) -> Self {
        self.add("names", name, "", "", "").add("function", name, "", &format!("1 {language} 25"), body)
    }

    fn plpgsql(self, name: &str, statements: &str) -> Self {
        self.function(name, "plpgsql", &format!("begin {statements}; end"))
    }

    /// The catalog, and how many queries it took.
    fn survey(&self, previous: Option<Arc<Catalog>>) -> (Arc<Catalog>, usize) {
        let mut objects = self.0.clone();
        objects.sort_by_key(|row| !matches!(row[0].as_deref(), Some(b"names" | b"relation")));
        let (mut survey, mut queries) = (Survey::new(previous), 1);
        loop {
            answer_with_rows(&survey.sql(), objects.clone()).unwrap().into_iter().for_each(|row| survey.row(row));
            match survey.finish() {
                Progress::Next(next) => (survey, queries) = (next, queries + 1),
                Progress::Done { catalog, .. } => return (catalog, queries),
            }
        }
    }

    fn catalog(&self) -> Arc<Catalog> {
        self.survey(None).0
    }
}

/// A stored expression that calls this function.
fn call_of(function: &str) -> String {
    format!("{{FUNCEXPR :funcid {} :args <>}}", oid(function))
}

/// The facts of `sql`, which must be the same when it comes a byte at a time.
fn facts(catalog: &Catalog, sql: impl AsRef<[u8]>) -> Facts {
    let (sql, mut scanner) = (sql.as_ref(), catalog.scanner(Dialect::default(), &PinOn::default()));
    sql.chunks(1).for_each(|piece| scanner.feed(piece));
    let facts = catalog.scan(sql, Dialect::default(), &PinOn::default());
    assert_eq!(facts, scanner.finish(), "{}", sql.escape_ascii());
    facts
}

#[track_caller]
fn all_give(catalog: &Catalog, expected: &str, statements: &[&str]) {
    let wrong = statements.iter().map(|sql| (sql, summary(&facts(catalog, sql)))).filter(|(_, got)| got != expected);
    let wrong: Vec<_> = wrong.collect();
    assert!(wrong.is_empty(), "expected {expected:?}, got {wrong:#?}");
}
