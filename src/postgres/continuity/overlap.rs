//! How much of one run's WAL a later run has. A transaction id means the same in both only if they share its WAL.

use super::Start;

/// The least WAL that one block reference takes.
const BLOCK_REFERENCE: u64 = 8;
/// No server crashes, recovers and commits within this many microseconds.
const QUICKEST_RECOVERY: i64 = 50_000;

/// The highest values that any connection saw in a run.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Progress {
    pub insert_lsn: u64,
    pub flush_lsn: u64,
    pub time: i64,
    pub stats_reset: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Overlap {
    /// The later run has all of the earlier run's WAL up to here,
    at_least: u64,
    /// and none from here on.
    at_most: u64,
    /// It has whatever the earlier run flushed up to here, whether or not riprap saw that.
    flushed: u64,
    /// It has the WAL that was written up to this time.
    until: Option<i64>,
}

impl Overlap {
    pub const ALL: Self = Self { at_least: u64::MAX, at_most: u64::MAX, flushed: u64::MAX, until: None };

    /// `None` unless `later` may be a later run of the same server, or of one of its standbys.
    pub fn between(earlier: &Start, seen: &Progress, later: &Start) -> Option<Self> {
        let at_most = later.recovered_to.unwrap_or(u64::MAX);
        let unproven = Self { at_least: 0, at_most, flushed: 0, until: None };
        match later.timeline.checked_sub(earlier.timeline).filter(|_| earlier.system == later.system)? {
            0 if !is_restart(earlier, seen, later) => None,
            // A flush is no promise with `fsync = off`, or on a server that was restored from a backup.
            0 if later.recovered_to.unwrap_or(later.flush_lsn) < seen.flush_lsn => Some(unproven),
            0 => Some(Self::after_restart(seen, later)),
            1 if later.is_promoted => {
                // A commit that soon was the earlier run's, and not that of a run that riprap never saw.
                let until = later.replayed_until.filter(|time| *time <= seen.time.saturating_add(QUICKEST_RECOVERY));
                Some(Self { at_least: seen.flush_lsn.min(at_most), at_most, flushed: at_most, until })
            }
            _ => Some(unproven),
        }
    }

    fn after_restart(seen: &Progress, later: &Start) -> Self {
        let flushed = Self { at_least: seen.flush_lsn, ..Self::ALL };
        let Some(end) = later.recovered_to else {
            let has_not_crashed = later.stats_reset.is_some() && later.stats_reset == seen.stats_reset;
            return if has_not_crashed && later.flush_lsn >= seen.insert_lsn { Self::ALL } else { flushed };
        };
        // Nothing counts recoveries. But each ends with a checkpoint, so a second one reads only WAL past the flush.
        let is_first = later.recovered_blocks.saturating_mul(BLOCK_REFERENCE) > end.saturating_sub(seen.flush_lsn);
        Self { at_least: if is_first { end } else { flushed.at_least }, at_most: end, ..flushed }
    }

    /// What two sets of bounds on one overlap prove together.
    pub fn and(self, other: Self) -> Self {
        Self {
            at_least: self.at_least.max(other.at_least),
            at_most: self.at_most.min(other.at_most),
            flushed: self.flushed.max(other.flushed),
            until: self.until.max(other.until),
        }
    }

    /// Whether the later run surely has the WAL up to `lsn`, which was the end of the WAL at `time`.
    pub fn reaches(&self, lsn: u64, time: i64) -> bool {
        lsn <= self.at_least || self.until.is_some_and(|until| time <= until)
    }

    /// Whether it surely has the WAL up to `lsn`, given that the earlier run flushed it.
    pub fn reaches_flushed(&self, lsn: u64) -> bool {
        lsn <= self.flushed
    }

    /// Whether it surely has no record that the earlier run wrote from `lsn` on.
    pub fn ends_by(&self, lsn: u64) -> bool {
        self.at_most <= lsn
    }

    /// Whether only crashes and at most one promotion lie between the runs.
    pub fn is_direct(&self) -> bool {
        self.flushed > 0
    }
}

/// Copies of one data directory have the same system identifier and timeline, and may run side by side.
fn is_restart(earlier: &Start, seen: &Progress, later: &Start) -> bool {
    let is_after_backend_crash = later.started == earlier.started && later.recovered_to > earlier.recovered_to;
    !later.is_promoted && (is_after_backend_crash || later.started > seen.time)
}

/// Whether `later` has all the WAL that `earlier` began with.
pub(super) fn continues(earlier: &Start, later: &Start) -> bool {
    let seen = Progress { flush_lsn: earlier.flush_lsn, time: earlier.started, ..Progress::default() };
    earlier.is_same_run(later) || Overlap::between(earlier, &seen, later).is_some_and(|it| it.flushed == u64::MAX)
}
