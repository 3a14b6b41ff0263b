//! Decides, without I/O, what became of a lost transaction.

use std::sync::Arc;

use super::overlap::Overlap;
use super::{Finding, Hindrance, Inquiry, NotCommitted, Run, SynchronousCommit};

/// What a writable server says about an [`Inquiry`].
#[derive(Clone, Debug)]
pub struct Evidence {
    pub run: Arc<Run>,
    /// The inquiry's backend. It must be read before `status`.
    pub process: Process,
    /// Of the id of the inquiry's commit, if it has one.
    pub status: Status,
    /// [`Run::commits_to_check`] gave ids, and the server has them all.
    pub keeps_commits: bool,
    pub has_synchronous_standbys: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Process {
    Gone,
    Running,
    /// It has committed, and waits for a synchronous standby.
    Replicating,
}

/// What the server says of a transaction id, which in another run may be another transaction's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Committed,
    Aborted,
    /// In progress, or not given out yet.
    Unfinished,
    /// Too old for the server to know.
    Forgotten,
}

#[derive(Clone, Debug)]
pub enum Verdict {
    Found(Finding),
    /// Ask again. If time runs out, this is the reason.
    Wait(Hindrance),
    /// It has committed once a later commit with this setting has returned, which shows that the standbys have both.
    Replicate(SynchronousCommit),
}

pub fn judge(inquiry: &Inquiry, evidence: &Evidence) -> Verdict {
    let unknown = |why| Verdict::Found(Finding::Unknown(why));
    let (is_same_run, overlap) = (inquiry.backend.run.is(&evidence.run), inquiry.backend.run.overlap(&evidence.run));
    let process = if is_same_run { evidence.process } else { Process::Gone };
    let not_committed = || match process {
        Process::Gone => Verdict::Found(Finding::NotCommitted(describe(inquiry, evidence, overlap))),
        Process::Running => Verdict::Wait(Hindrance::StillRunning),
        // It has committed something that the inquiry does not know of.
        Process::Replicating => unknown(Hindrance::NotReplicated),
    };
    let Some(mark) = inquiry.commit else { return not_committed() };
    let Some(overlap) = overlap else { return unknown(Hindrance::NoEvidence) };
    match evidence.status {
        Status::Unfinished if is_same_run => match process {
            // Only a prepared transaction outlives its backend.
            Process::Gone => unknown(Hindrance::NoEvidence),
            Process::Running => Verdict::Wait(Hindrance::StillRunning),
            Process::Replicating => Verdict::Wait(Hindrance::NotReplicated),
        },
        Status::Aborted | Status::Unfinished => not_committed(),
        _ if overlap.ends_by(mark.insert_lsn) => not_committed(),
        Status::Committed if overlap.reaches(mark.insert_lsn, mark.time) => {
            let own = inquiry.synchronous_commit.as_deref().map(SynchronousCommit::parse);
            match own.map_or(mark.synchronous_commit, |own| own.max(mark.synchronous_commit)) {
                level if level.waits_for_standby() && evidence.has_synchronous_standbys => Verdict::Replicate(level),
                _ => Verdict::Found(Finding::Committed),
            }
        }
        Status::Committed | Status::Forgotten => unknown(Hindrance::NoEvidence),
    }
}

fn describe(inquiry: &Inquiry, evidence: &Evidence, overlap: Option<Overlap>) -> NotCommitted {
    let (before, after) = (inquiry.backend.run.start(), evidence.run.start());
    NotCommitted {
        run: evidence.run.clone(),
        may_have_lost_wal: overlap != Some(Overlap::ALL),
        is_after_backend_crash: before.started == after.started && !before.is_same_run(after),
        keeps_commits: evidence.keeps_commits,
        overlap,
    }
}
