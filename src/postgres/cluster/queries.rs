//! Runs riprap's own queries on a new connection, whatever settings the client or an administrator gave it.

use super::connection::{DialError, Exchange};
use crate::postgres::session::Reported;
use crate::postgres::wire::backend::{ERROR, NOTICE, READY, Row};
use crate::postgres::wire::{Notice, SqlState, frontend};

/// A serializable transaction may wait for its snapshot, and a standby refuses one.
const PREFIX: &str = "SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = 0; \
    SET LOCAL transaction_isolation = 'read committed'; SET LOCAL search_path = pg_catalog, pg_temp;";
/// A very short `statement_timeout` can expire before the statement that turns it off has run.
const ATTEMPTS: usize = 20;
const MAX_ROWS: usize = 4096;

pub type Answer = Result<Vec<Row>, Notice>;

pub struct Queries<'a, 'b> {
    exchange: &'a mut Exchange<'b>,
    version: u32,
}

impl<'a, 'b> Queries<'a, 'b> {
    pub fn new(exchange: &'a mut Exchange<'b>, reported: &Reported) -> Self {
        Self { exchange, version: reported.major_version() }
    }

    /// The server's major version.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// Runs each query in a transaction of its own, and all in one round trip. An empty query is not sent.
    pub async fn run<const N: usize>(&mut self, queries: [&str; N]) -> Result<[Answer; N], DialError> {
        let timed_out = || Notice::error(SqlState::QUERY_CANCELED, "canceling statement due to statement timeout");
        let mut answers = queries.map(|sql| if sql.is_empty() { Ok(Vec::new()) } else { Err(timed_out()) });
        let is_due = |answer: &Answer| answer.as_ref().is_err_and(|error| error.code() == SqlState::QUERY_CANCELED);
        for _ in 0..ATTEMPTS {
            for (sql, _) in queries.iter().zip(&answers).filter(|(_, answer)| is_due(answer)) {
                self.send(sql);
            }
            for answer in &mut answers {
                if is_due(answer) {
                    *answer = self.exchange.rows(MAX_ROWS).await?;
                }
            }
        }
        Ok(answers)
    }

    /// Runs `sql` once, and takes a warning for a failure.
    pub async fn run_strictly(&mut self, sql: &str) -> Result<Result<(), Notice>, DialError> {
        self.send(&format!("SET LOCAL client_min_messages = warning; {sql}"));
        let mut outcome = Ok(());
        loop {
            match self.exchange.next().await? {
                (READY, _) => return Ok(outcome),
                (ERROR | NOTICE, body) => outcome = Err(Notice::parse(&body)),
                _ => {}
            }
        }
    }

    fn send(&mut self, sql: &str) {
        let newer = if self.version >= 17 { "SET LOCAL transaction_timeout = 0;" } else { "" };
        frontend::query(&mut self.exchange.out, format!("{newer}{PREFIX}{sql}").as_bytes());
    }
}

/// The rows of a query that a server may deny or lack, as some hosted ones do. Such a server gives no rows.
pub(super) fn if_allowed(answer: Answer) -> Result<Vec<Row>, Notice> {
    answer.or_else(|error| match error.code() {
        code if code.is_class(b"42") || code.is_class(b"0A") => Ok(Vec::new()),
        _ => Err(error),
    })
}

/// The values in `rows`, in order, with an empty one for each NULL.
pub(super) fn values(rows: Vec<Row>) -> impl Iterator<Item = Box<[u8]>> {
    rows.into_iter().flatten().map(|value| value.unwrap_or_default().into())
}

/// Empty if the query failed.
pub(super) fn first_value(answer: Answer) -> Box<[u8]> {
    values(answer.unwrap_or_default()).next().unwrap_or_default()
}
