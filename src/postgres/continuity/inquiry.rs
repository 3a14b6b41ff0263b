//! What a session asks when it has lost a transaction, and the answer.

use std::sync::Arc;
use std::time::Instant;

use super::overlap::Overlap;
use super::{Hindrance, Mark, Run};

/// A server process, in a way that no later process with its id matches.
#[derive(Clone, Debug, Default)]
pub struct Backend {
    pub pid: i32,
    /// By the server's clock, in microseconds.
    pub started: i64,
    pub run: Arc<Run>,
    /// Before any client's settings, its transactions are `REPEATABLE READ` or `SERIALIZABLE`.
    pub default_isolation_holds_snapshot: bool,
    /// Its server was a standby when it started. It commits nothing, unless that has been promoted since.
    pub is_standby: bool,
}

#[derive(Clone, Debug)]
pub struct Inquiry {
    pub backend: Backend,
    /// The mark of a transaction that has an id, and whose commit was sent.
    pub commit: Option<Mark>,
    /// The client's own `synchronous_commit`, if it has one.
    pub synchronous_commit: Option<Box<[u8]>>,
    /// When the transaction was first lost. `outage_timeout` counts from then.
    pub since: Instant,
}

#[derive(Clone, Debug)]
pub enum Finding {
    Committed,
    NotCommitted(NotCommitted),
    Unknown(Hindrance),
}

/// The transaction has not committed and never can, and its backend holds no lock any more.
#[derive(Clone, Debug)]
pub struct NotCommitted {
    /// The run that was asked.
    pub run: Arc<Run>,
    /// A crash or a promotion lies between the two runs, so sequences may have gone back.
    pub may_have_lost_wal: bool,
    /// The server recovered from the crash of one of its processes, and was not itself restarted.
    pub is_after_backend_crash: bool,
    /// Every acknowledged commit that the lost run had is still there.
    pub keeps_commits: bool,
    pub(super) overlap: Option<Overlap>,
}

impl NotCommitted {
    /// Whether the run that was asked surely has the WAL up to a `mark` of the lost transaction.
    pub fn has_wal_up_to(&self, mark: &Mark) -> bool {
        self.overlap.is_some_and(|overlap| overlap.reaches(mark.insert_lsn, mark.time))
    }

    /// Counts what the `earlier` loss of the same transaction may have lost too.
    pub fn add(&mut self, earlier: &Self) {
        self.overlap = earlier.overlap.filter(|_| !self.may_have_lost_wal);
        self.may_have_lost_wal |= earlier.may_have_lost_wal;
    }
}
