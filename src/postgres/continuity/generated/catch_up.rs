//! Draws from a sequence until it is past the values that are kept, and decides whether they are still the client's.
//!
//! It draws even if no WAL was lost, since the transaction may itself have created or restarted the sequence.

use std::collections::HashSet;

use super::column::Sequence;
use super::kept::Kept;
use super::redrawn::{Claim, Drawing, Redrawn};
use super::request::{Binding, Request};
use crate::postgres::wire::backend::Row;
use crate::postgres::wire::number;

/// How many values a sequence may be behind.
const MAX_GAP: u64 = 10_000;
const MAX_REPETITIONS: u64 = 1000;
const MAX_REPETITIONS_AT_ONCE: u64 = 32;
const MAX_REQUEST_BYTES: usize = 1024 * 1024;
const WAIT: &str = "SELECT pg_catalog.pg_sleep(0.02)";
const MAX_WAITS: u8 = 100;

/// The client's insert, changed to return the drawn value first.
pub struct Repetition {
    sql: Vec<u8>,
    /// For each of its rows, whether that row draws.
    draws: Vec<bool>,
    count: u64,
    /// How many values it has drawn in all.
    drawn: u64,
}

pub enum Progress {
    Run(Vec<u8>),
    Done,
    Failed,
}

pub struct CatchUp {
    sequence: Sequence,
    /// `None` if the client may call `nextval`.
    repetition: Option<Repetition>,
    is_unique: bool,
    may_have_gone_back: bool,
    /// The kept values that riprap has not drawn again.
    missing: HashSet<i64>,
    furthest: i64,
    /// How many more draws would reach `furthest`. `None` before the first draw.
    gap: Option<u64>,
    redrawn: Redrawn,
    drawing: Option<Drawing>,
    waits: u8,
}

impl CatchUp {
    /// `None` if there is no way to draw, or the values are not the sequence's own.
    pub fn new(
        kept: &Kept,
        repetition: Option<Repetition>,
        may_have_gone_back: bool,
        redrawn: Redrawn,
    ) -> Option<Self> {
        let (sequence, missing): (_, HashSet<_>) = (kept.sequence()?, kept.numbers()?);
        Some(Self {
            sequence,
            repetition: if sequence.may_draw { None } else { Some(repetition?) },
            is_unique: kept.column().is_unique,
            may_have_gone_back,
            furthest: *if sequence.increment > 0 { missing.iter().max() } else { missing.iter().min() }?,
            missing,
            gap: None,
            redrawn,
            drawing: None,
            waits: 0,
        })
    }

    pub fn progress(&mut self, binding: &Binding) -> Progress {
        match self.gap.unwrap_or(1) {
            0 => self.decide(),
            gap @ ..=MAX_GAP => self.draw(gap, binding).map_or(Progress::Failed, Progress::Run),
            _ => Progress::Failed,
        }
    }

    /// `None` if the rows show no progress.
    pub fn answered(&mut self, rows: &[Row]) -> Option<()> {
        let Some(drawing) = self.drawing.take() else { return Some(()) };
        let rows = match &mut self.repetition {
            Some(repetition) => repetition.drawing_rows(rows)?,
            None => rows.iter().collect(),
        };
        let values: Vec<i64> = rows.iter().map(|row| number(row.first()?.as_ref()?)).collect::<Option<_>>()?;
        let gap = values.iter().map(|value| self.gap_after(*value)).min()?;
        // With a cache, this backend may simply hold older values than the lost one did.
        let is_behind = gap > 0 || values.contains(&self.furthest);
        self.may_have_gone_back |= is_behind && !self.sequence.is_cached;
        drawing.finish(values.into_iter().filter(|value| !self.missing.remove(value)));
        self.gap.replace(gap).is_none_or(|before| gap < before).then_some(())
    }

    fn gap_after(&self, value: i64) -> u64 {
        match (value < self.furthest) == (self.sequence.increment > 0) {
            true => value.abs_diff(self.furthest).div_ceil(self.sequence.increment.unsigned_abs().max(1)),
            false => 0,
        }
    }

    fn draw(&mut self, gap: u64, binding: &Binding) -> Option<Vec<u8>> {
        let request = match &mut self.repetition {
            Some(repetition) => repetition.request(gap, binding)?,
            None => {
                let nextval = format!("pg_catalog.nextval('{}')", self.sequence.id.oid());
                let is_before = if self.sequence.increment > 0 { "int8lt" } else { "int8gt" };
                // Other replays draw at the same time, so the server stops as soon as it is there.
                Request::default().run(format!(
                    "WITH RECURSIVE drawn (value) AS (SELECT {nextval} UNION ALL SELECT {nextval} FROM drawn \
                     WHERE pg_catalog.{is_before}(value, '{}'::pg_catalog.int8)) SELECT value FROM drawn LIMIT {gap}",
                    self.furthest
                ))
            }
        };
        self.drawing = Some(self.redrawn.draw(self.sequence.id));
        Some(request.finish())
    }

    fn decide(&mut self) -> Progress {
        // An index cannot see a value that waits in another backend's cache, whose insert would then fail.
        let is_protected = self.is_unique && !self.sequence.is_cached;
        match self.redrawn.claim(self.sequence.id, &mut self.missing) {
            Claim::Granted => Progress::Done,
            _ if is_protected || !self.may_have_gone_back => Progress::Done,
            Claim::Undecided if self.waits < MAX_WAITS => {
                self.waits += 1;
                Progress::Run(Request::default().run(WAIT).finish())
            }
            _ => Progress::Failed,
        }
    }
}

impl Repetition {
    pub fn new(sql: Vec<u8>, draws: Vec<bool>) -> Self {
        Self { sql, draws, count: 0, drawn: 0 }
    }

    /// `None` if closing the `gap` would take too many repetitions.
    fn request(&mut self, gap: u64, binding: &Binding) -> Option<Request> {
        let needed = gap.div_ceil(self.drawn.checked_div(self.count).unwrap_or(1).max(1));
        if self.count + needed > MAX_REPETITIONS {
            return None;
        }
        let fit = (MAX_REQUEST_BYTES / (self.sql.len() + binding.size())) as u64;
        let count = needed.min(fit.clamp(1, MAX_REPETITIONS_AT_ONCE));
        self.count += count;
        let repeat = |request: Request, _| request.run_with(&self.sql, binding).run("ROLLBACK TO riprap_generated");
        let request = (0..count).fold(Request::default().run("SAVEPOINT riprap_generated"), repeat);
        Some(request.run("RELEASE riprap_generated"))
    }

    fn drawing_rows<'a>(&mut self, rows: &'a [Row]) -> Option<Vec<&'a Row>> {
        let drawing = rows.iter().zip(self.draws.iter().cycle()).filter_map(|(row, draws)| draws.then_some(row));
        let drawing: Vec<_> = drawing.collect();
        self.drawn += drawing.len() as u64;
        rows.len().is_multiple_of(self.draws.len()).then_some(drawing)
    }
}
