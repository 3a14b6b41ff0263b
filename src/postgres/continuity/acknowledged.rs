//! The commits that clients were told of in one run, and whether a later run still has them.

use std::collections::VecDeque;

use super::overlap::Overlap;
use super::{Mark, SynchronousCommit};

/// A mark lies before its commit record, so the latest commits are looked up by their ids. WAL is lost from its end,
/// so if they are there, so are the earlier commits, unless this many were under way at once.
const LATEST: usize = 1024;
/// For this many microseconds after a commit, a mark that arrives may have been read before it.
const IN_FLIGHT: i64 = 100_000;

#[derive(Debug, Default)]
pub(super) struct Acknowledged {
    synchronous: Marked,
    asynchronous: Marked,
    unmarked: Unmarked,
    /// The commits of earlier runs lie before this.
    inherited: u64,
    /// The least that any commit of the run has waited for.
    weakest: SynchronousCommit,
    lacks_synchronous_standbys: bool,
}

#[derive(Debug, Default)]
struct Marked {
    ids: VecDeque<u64>,
    insert_lsn: u64,
    time: i64,
}

/// Commits with no mark lie before the marks that follow them.
#[derive(Clone, Copy, Debug, Default)]
enum Unmarked {
    #[default]
    None,
    Unbounded,
    /// Marks up to the time `until` still replace `mark`.
    Before {
        mark: Mark,
        until: i64,
    },
}

impl Acknowledged {
    pub fn inherit(&mut self, lsn: u64) {
        self.inherited = lsn;
    }

    pub fn uses(&mut self, level: SynchronousCommit) {
        self.weakest = self.weakest.min(level);
    }

    pub fn note_standbys(&mut self, has_synchronous_standbys: bool) {
        self.lacks_synchronous_standbys |= !has_synchronous_standbys;
    }

    pub fn observe(&mut self, next: &Mark) {
        self.uses(next.synchronous_commit);
        match &mut self.unmarked {
            Unmarked::Unbounded => {
                self.unmarked = Unmarked::Before { mark: *next, until: next.time.saturating_add(IN_FLIGHT) }
            }
            Unmarked::Before { mark, until } if (mark.time..=*until).contains(&next.time) => *mark = *next,
            _ => {}
        }
    }

    pub fn add(&mut self, mark: Option<&Mark>) {
        let Some(mark) = mark else { return self.unmarked = Unmarked::Unbounded };
        let Some(id) = mark.xid else { return };
        let marked =
            if mark.synchronous_commit.waits_for_disk() { &mut self.synchronous } else { &mut self.asynchronous };
        if marked.ids.len() == LATEST {
            marked.ids.pop_front();
        }
        marked.ids.push_back(id);
        (marked.insert_lsn, marked.time) = (marked.insert_lsn.max(mark.insert_lsn), marked.time.max(mark.time));
    }

    /// The ids that must be committed in the later run, for it to have every commit. `None` if it may lack one anyway.
    pub fn to_check(&self, overlap: &Overlap) -> Option<Vec<u64>> {
        if *overlap == Overlap::ALL {
            return Some(Vec::new());
        }
        let (synchronous, asynchronous) = (&self.synchronous, &self.asynchronous);
        let mut ids = Vec::new();
        if !overlap.reaches_flushed(u64::MAX) {
            ids.extend(synchronous.ids_if(overlap.reaches_flushed(synchronous.insert_lsn), overlap)?);
        }
        ids.extend(asynchronous.ids_if(overlap.reaches(asynchronous.insert_lsn, asynchronous.time), overlap)?);
        (overlap.reaches_flushed(self.inherited) && self.keeps_unmarked(overlap)).then_some(ids)
    }

    fn keeps_unmarked(&self, overlap: &Overlap) -> bool {
        let is_flushed = self.weakest.waits_for_disk();
        let is_replicated = self.weakest.waits_for_standby() && !self.lacks_synchronous_standbys;
        let is_promised = (is_flushed && overlap.reaches_flushed(u64::MAX)) || (is_replicated && overlap.is_direct());
        match self.unmarked {
            Unmarked::None => true,
            _ if is_promised => true,
            Unmarked::Unbounded => false,
            Unmarked::Before { mark, .. } if is_flushed => overlap.reaches_flushed(mark.flush_lsn),
            Unmarked::Before { mark, .. } => overlap.reaches(mark.insert_lsn, mark.time),
        }
    }
}

impl Marked {
    /// Unless the later run has the WAL that names the ids, it may have given them to other transactions.
    fn ids_if(&self, has_their_wal: bool, overlap: &Overlap) -> Option<&VecDeque<u64>> {
        (self.ids.is_empty() || (has_their_wal && !overlap.ends_by(self.insert_lsn))).then_some(&self.ids)
    }
}
