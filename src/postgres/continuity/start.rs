//! How a run began, as its server reports it.

/// Times are the server's, in microseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Start {
    pub system: i64,
    pub timeline: u32,
    /// When the postmaster started. It outlives the crash of a backend, and a promotion.
    pub started: i64,
    /// Where the recovery or the promotion ended. `None` after a clean start.
    pub recovered_to: Option<u64>,
    /// How many block references the recovery read. Zero if the server does not count them.
    pub recovered_blocks: u64,
    /// The recovery ended in a promotion, and was not the recovery from a crash.
    pub is_promoted: bool,
    /// The time of the last commit or abort that it replayed before its promotion.
    pub replayed_until: Option<i64>,
    /// When the server's statistics were reset, which every crash does.
    pub stats_reset: Option<i64>,
    /// How far its WAL had been flushed when riprap asked.
    pub flush_lsn: u64,
}

impl Start {
    pub fn is_same_run(&self, other: &Self) -> bool {
        (self.system, self.started, self.recovered_to) == (other.system, other.started, other.recovered_to)
    }
}
