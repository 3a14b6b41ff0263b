//! When the WAL had reached which position, which turns a standby's position into a time.

use std::collections::VecDeque;
use std::time::Instant;

use super::position::Position;

const MAX_SAMPLES: usize = 1024;
const PAGE: u64 = 8192;
/// WAL that ends with a page may end inside a record, which no standby can replay yet. This much is allowed for it.
const PARTIAL_RECORD: u64 = 64 * 1024;

#[derive(Default)]
pub(super) struct WalHistory {
    /// Oldest first, with rising positions.
    samples: VecDeque<Sample>,
}

/// From `first` until `last`, every commit lay before `lsn`.
struct Sample {
    lsn: u64,
    first: Instant,
    last: Instant,
}

impl WalHistory {
    /// Notes that every commit so far lies before `lsn`.
    pub fn add(&mut self, lsn: u64, at: Instant) {
        match self.samples.back_mut() {
            Some(latest) if latest.lsn >= lsn || latest.last > at => latest.last = latest.last.max(at),
            _ => {
                self.samples.drain(..self.samples.len().saturating_sub(MAX_SAMPLES - 1));
                self.samples.push_back(Sample { lsn, first: at, last: at });
            }
        }
    }

    /// Forgets the WAL beyond `lsn`, which a new primary does not have.
    pub fn rewind(&mut self, lsn: u64) {
        self.samples.retain(|sample| sample.lsn <= lsn);
    }

    pub fn end(&self) -> Option<u64> {
        self.samples.back().map(|sample| sample.lsn)
    }

    /// Whether the latest sample is known to end with a whole record.
    pub fn is_exact(&self) -> bool {
        self.end().is_some_and(|lsn| !lsn.is_multiple_of(PAGE))
    }

    /// The latest time of which the standby is known to have every commit.
    pub fn complete_until(&self, standby: &Position) -> Option<Instant> {
        self.samples.iter().take_while(|sample| sample.is_replayed_by(standby)).last().map(|sample| sample.last)
    }

    /// The earliest time of which it is known to lack something.
    pub fn incomplete_since(&self, standby: &Position) -> Option<Instant> {
        self.samples.iter().find(|sample| !sample.is_replayed_by(standby)).map(|sample| sample.first)
    }
}

impl Sample {
    fn is_replayed_by(&self, standby: &Position) -> bool {
        let may_be_partial = self.lsn.is_multiple_of(PAGE) && standby.received >= self.lsn;
        standby.lsn.saturating_add(if may_be_partial { PARTIAL_RECORD } else { 0 }) >= self.lsn
    }
}
