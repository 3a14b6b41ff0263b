//! One run of a server, from a start, a recovery or a promotion until the next.

use parking_lot::Mutex;

use super::acknowledged::Acknowledged;
use super::generated::Redrawn;
use super::overlap::{Overlap, Progress, continues};
use super::{Mark, Reading, Start, SynchronousCommit};

/// All of a cluster's connections to one run share one `Arc<Run>`, so runs are compared by address.
#[derive(Debug, Default)]
pub struct Run {
    start: Start,
    seen: Mutex<Seen>,
    redrawn: Redrawn,
}

#[derive(Debug, Default)]
struct Seen {
    progress: Progress,
    acknowledged: Acknowledged,
    /// The first later run that riprap saw. It may prove what a second crash leaves in doubt.
    next: Option<Start>,
}

impl Run {
    pub fn new(start: Start) -> Self {
        let (flush_lsn, time, stats_reset) = (start.flush_lsn, start.started, start.stats_reset);
        let progress = Progress { insert_lsn: flush_lsn, flush_lsn, time, stats_reset };
        Self { start, seen: Mutex::new(Seen { progress, ..Seen::default() }), redrawn: Redrawn::default() }
    }

    pub fn redrawn(&self) -> &Redrawn {
        &self.redrawn
    }

    /// Some connection has read `mark`.
    pub fn observe(&self, mark: &Mark) {
        let mut seen = self.seen.lock();
        seen.advance(mark);
        seen.acknowledged.observe(mark);
    }

    /// A client has been told of a commit that may have written. It has no mark if riprap could not read one.
    pub fn acknowledged(&self, mark: Option<&Mark>) {
        self.seen.lock().acknowledged.add(mark);
    }

    /// A commit with no mark ran under a client's own `synchronous_commit`.
    pub fn uses(&self, level: SynchronousCommit) {
        self.seen.lock().acknowledged.uses(level);
    }

    pub fn is(&self, other: &Self) -> bool {
        self.start.is_same_run(&other.start)
    }

    /// The ids that must be committed in `later`, for it to have every acknowledged commit that this run has.
    /// `None` if it may lack one anyway.
    ///
    /// Commits that vanished before this run do not count. A transaction of this run has met their absence already, and
    /// its replay meets nothing new.
    pub fn commits_to_check(&self, later: &Self) -> Option<Vec<u64>> {
        let overlap = self.overlap(later)?;
        self.seen.lock().acknowledged.to_check(&overlap)
    }

    pub(super) fn start(&self) -> &Start {
        &self.start
    }

    /// riprap may have acknowledged commits in an earlier run, and a standby may lag behind those too.
    pub(super) fn note_earlier_run(&self) {
        self.seen.lock().acknowledged.inherit(self.start.recovered_to.unwrap_or(self.start.flush_lsn));
    }

    pub(super) fn note_login(&self, reading: &Reading) {
        let mut seen = self.seen.lock();
        seen.advance(&reading.mark);
        seen.progress.stats_reset = seen.progress.stats_reset.max(reading.start.stats_reset);
        seen.acknowledged.uses(reading.mark.synchronous_commit);
        seen.acknowledged.note_standbys(reading.has_synchronous_standbys);
    }

    pub(super) fn note_other_run(&self, other: &Start) {
        let mut seen = self.seen.lock();
        if seen.next.is_none() && Overlap::between(&self.start, &seen.progress, other).is_some() {
            seen.next = Some(*other);
        }
    }

    /// `None` unless `later` is this run, or may descend from it.
    pub(super) fn overlap(&self, later: &Self) -> Option<Overlap> {
        if self.is(later) {
            return Some(Overlap::ALL);
        }
        let seen = self.seen.lock();
        let with = |later: &Start| Overlap::between(&self.start, &seen.progress, later);
        let direct = with(&later.start)?;
        let by_next = seen.next.as_ref().filter(|next| continues(next, &later.start)).and_then(with);
        Some(by_next.map_or(direct, |other| direct.and(other)))
    }
}

impl Seen {
    fn advance(&mut self, mark: &Mark) {
        let progress = &mut self.progress;
        progress.insert_lsn = progress.insert_lsn.max(mark.insert_lsn);
        progress.flush_lsn = progress.flush_lsn.max(mark.flush_lsn);
        progress.time = progress.time.max(mark.time);
    }
}
