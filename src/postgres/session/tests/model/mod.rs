//! A small Postgres: the protocol's rules, and a record of what really ran and committed.

mod numbered;
mod protocol;
mod sql;
mod storage;

pub use protocol::Server;
use storage::Storage;

use crate::postgres::catalog::tests::{Function, answer_with_tables};
use crate::postgres::wire::backend::Row;

/// `hide` sets a setting whose name riprap cannot find. `late` comes last, since it may be created at any time.
const FUNCTIONS: [Function<'_>; 5] = [
    ("f", "plpgsql", "begin insert into t values ($1); end"),
    ("set_tenant", "sql", "select set_config('app.tenant', $1, false)"),
    ("lock_job", "sql", "select pg_advisory_lock(1)"),
    ("hide", "plpgsql", "begin execute (select command from t); end"),
    ("late", "plpgsql", "begin perform set_tenant($1); end"),
];

/// A statement is known by the number in it. Its thousands say which client wrote it.
pub fn number(sql: &str) -> Option<u32> {
    let mut words = sql.split(|letter: char| !letter.is_ascii_digit());
    words.find_map(|word| word.parse().ok())
}

/// What all connections of one server share.
#[derive(Default)]
pub struct Database {
    pub ran: Vec<u32>,
    pub storage: Storage,
    /// `BEGIN READ WRITE` fails.
    pub is_standby: bool,
    /// The catalog does not admit that `f()` writes.
    pub hides_writes: bool,
    /// No unique index covers `numbered.id`.
    pub allows_duplicate_ids: bool,
    pub has_late_function: bool,
    /// The queries of surveys fail.
    pub hides_catalog: bool,
    pub survey_queries: usize,
}

impl Database {
    /// `None` unless `sql` is a query of a survey.
    fn survey(&self, sql: &str) -> Option<Vec<Row>> {
        let functions = &FUNCTIONS[..FUNCTIONS.len() - usize::from(!self.has_late_function)];
        answer_with_tables(sql, functions, &[("t", false), ("numbered", true)])
    }
}
