//! The queries that read a database's catalog, and that tell whether it has changed.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::Mutex;

use super::folding::role_functions;
use super::graph::TooLarge;
use super::objects::{Object, Objects};
use super::{Catalog, extensions};
use crate::postgres::sql::{WATCHED_FUNCTIONS, compact};
use crate::postgres::wire::backend::Row;
use crate::postgres::wire::number;

/// With a row's other columns, this stays under 1 MiB. Longer code counts as unreadable.
const MAX_CODE: usize = 1_000_000;

/// Overrides the client's settings until the Query ends. A Query of several statements is one transaction.
/// With `SQL_ASCII` the server sends its own bytes, so no conversion can fail.
const PREAMBLE: &str = "SET LOCAL statement_timeout = '4s'; \
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED, READ ONLY, NOT DEFERRABLE; \
    SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL client_encoding = 'SQL_ASCII'; SET LOCAL jit = off; \
    SET LOCAL max_parallel_workers_per_gather = 0; SET LOCAL enable_seqscan = on; SET LOCAL work_mem = '4MB'; \
    SELECT WHERE CASE WHEN current_setting('transaction_timeout', true) <> '0' \
    THEN set_config('transaction_timeout', '0', true) IS NULL END;";

/// Changes with every commit. A standby's snapshot does not list running transactions, so there it is null.
const SNAPSHOT: &str = "CASE WHEN NOT pg_is_in_recovery() THEN hashtextextended(\
    pg_current_snapshot()::text, extract(epoch FROM pg_postmaster_start_time())::int8) END";

const MICROSECONDS: &str = "(extract(epoch FROM clock_timestamp()) * 1000000)::int8::text";

static FINGERPRINT: LazyLock<String> = LazyLock::new(|| compact(include_str!("fingerprint.sql")));
static READ: LazyLock<String> = LazyLock::new(|| {
    compact(include_str!("read.sql")).replace("$WATCHED", WATCHED_FUNCTIONS).replace("$RIGHTS", &role_functions())
});

#[derive(Debug)]
pub struct Version {
    fingerprint: Vec<u8>,
    /// The latest check that found this fingerprint.
    checked: Mutex<Check>,
}

#[derive(Clone, Copy, Debug)]
struct Check {
    snapshot: Option<i64>,
    cost: Duration,
}

/// One look at a database's catalog, as a series of queries.
pub struct Survey {
    step: Step,
    /// The fingerprint is `None` if it was skipped because nothing had committed.
    answer: Option<(Option<Vec<u8>>, Check)>,
}

#[expect(clippy::large_enum_variant, reason = "a survey is always boxed")]
enum Step {
    Check(Arc<Catalog>),
    Read(Objects),
    /// The catalog cannot be read, so this only asks whether any code can leave state that outlives a reset.
    Fallback {
        reason: String,
        version: Option<Version>,
        outlives_reset: bool,
    },
}

pub enum Progress {
    /// Another query is needed.
    Next(Box<Survey>),
    /// If nothing has changed, the catalog is the previous one. The check for that took the server `cost`.
    Done { catalog: Arc<Catalog>, cost: Option<Duration> },
}

impl Survey {
    pub fn new(previous: Option<Arc<Catalog>>) -> Box<Self> {
        let previous = previous.filter(|catalog| catalog.has_fingerprint());
        Box::new(Self { step: previous.map_or_else(|| Step::Read(Objects::default()), Step::Check), answer: None })
    }

    /// One simple Query, which leaves the session as it was.
    pub fn sql(&self) -> String {
        let snapshot = match &self.step {
            Step::Check(previous) => previous.version.as_ref().and_then(|version| version.checked.lock().snapshot),
            Step::Read(_) => None,
            Step::Fallback { .. } => return fallback_sql(),
        };
        let is_unchanged = snapshot.map_or("false".into(), |snapshot| format!("{SNAPSHOT} = '{snapshot}'"));
        let check = format!(
            "{PREAMBLE} SELECT 'version', ({SNAPSHOT})::text, {MICROSECONDS}, \
             CASE WHEN {is_unchanged} THEN NULL ELSE ({}) END, {MICROSECONDS}, NULL",
            *FINGERPRINT,
        );
        if let Step::Check(_) = self.step {
            return check;
        }
        // One statement has one snapshot, so the fingerprint describes exactly what is read.
        format!(
            "{check} UNION ALL SELECT kind, id::text, other::text, name, details, \
             CASE WHEN octet_length(code) > {MAX_CODE} THEN NULL ELSE coalesce(code, '') END \
             FROM ({}) AS objects (kind, id, other, name, details, code)",
            *READ,
        )
    }

    pub fn row(&mut self, row: Row) {
        if let Step::Fallback { outlives_reset, .. } = &mut self.step {
            *outlives_reset = row != [Some(b"f".into())];
            return;
        }
        let [kind, id, other, name, details, code] = &row[..] else {
            return;
        };
        let [kind, id, other, details] = [kind, id, other, details].map(|text| text.as_deref().unwrap_or_default());
        if kind == b"version" {
            let cost = number::<u64>(details).zip(number(other)).map(|(end, start)| end.saturating_sub(start));
            let check = Check { snapshot: number(id), cost: Duration::from_micros(cost.unwrap_or(0)) };
            self.answer = Some((name.clone(), check));
        } else if let Step::Read(objects) = &mut self.step {
            let (id, other) = (number(id).unwrap_or(0), number(other).unwrap_or(0));
            let name = name.as_deref().unwrap_or_default();
            objects.add(Object { kind, id, other, name, details, code: code.as_deref() });
        }
    }

    /// The query has succeeded.
    pub fn finish(self: Box<Self>) -> Progress {
        match (self.step, self.answer) {
            (Step::Check(catalog), Some((None, _))) => Progress::Done { catalog, cost: None },
            (Step::Check(catalog), Some((Some(fingerprint), check))) => {
                let Some(version) = catalog.version.as_ref().filter(|it| it.fingerprint == fingerprint) else {
                    return Progress::Next(Self::new(None));
                };
                let before = std::mem::replace(&mut *version.checked.lock(), check);
                // One slow check says more about the server's load than about the size of the catalog.
                Progress::Done { catalog, cost: Some(check.cost.min(before.cost)) }
            }
            (Step::Read(objects), Some((Some(fingerprint), check))) => {
                let version = Some(Version { fingerprint, checked: Mutex::new(check) });
                match objects.finish() {
                    // This check had cold caches, so its cost says little about the next.
                    Ok(catalog) => Progress::Done { catalog: Arc::new(Catalog { version, ..catalog }), cost: None },
                    Err(TooLarge) => Self::fall_back("the database has too many objects to survey", version),
                }
            }
            (Step::Fallback { reason, version, outlives_reset }, _) => {
                let catalog = Catalog { version, ..Catalog::unreadable(reason, outlives_reset) };
                Progress::Done { catalog: Arc::new(catalog), cost: None }
            }
            _ => Self::fall_back("the survey gave no fingerprint", None),
        }
    }

    /// The query has failed for this `reason`, and is not to be tried again.
    pub fn give_up(self: Box<Self>, reason: &str) -> Progress {
        match self.step {
            Step::Fallback { .. } => self.finish(),
            Step::Check(_) | Step::Read(_) => Self::fall_back(reason, None),
        }
    }

    fn fall_back(reason: &str, version: Option<Version>) -> Progress {
        let step = Step::Fallback { reason: reason.into(), version, outlives_reset: true };
        Progress::Next(Box::new(Self { step, answer: None }))
    }
}

/// It reads only small catalogs, which servers rarely deny.
fn fallback_sql() -> String {
    format!(
        "{PREAMBLE} SELECT EXISTS (SELECT FROM pg_language WHERE lanispl AND lanname <> 'plpgsql') \
         OR EXISTS (SELECT FROM pg_event_trigger WHERE evtevent = 'login') \
         OR EXISTS (SELECT FROM pg_extension WHERE extname = ANY ('{{{}}}')) AS outlives_reset",
        extensions::WITH_LASTING_STATE,
    )
}
