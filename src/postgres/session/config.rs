//! What all sessions of one pool share.

use std::collections::HashSet;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::pin_slots::PinSlots;
use super::replay::ReplayOrder;
use super::sequences::SequenceUse;
use super::surveyor::Surveyor;
use crate::config::Mode;
use crate::postgres::notifications::Hub;
use crate::postgres::signal::Codes;
use crate::postgres::sql::PinOn;

pub struct SessionConfig {
    pub user: Box<[u8]>,
    /// A session keeps the mode that it began with.
    pub mode: Mode,
    pub query_timeout: Option<Duration>,
    pub idle_timeout: Option<Duration>,
    pub connect_timeout: Option<Duration>,
    pub replay_reads: bool,
    pub resolve_commits: bool,
    pub replay_transactions: bool,
    pub max_journal: usize,
    pub replays: Arc<ReplayOrder>,
    /// How many prepared statements one server connection may hold.
    pub max_prepared: usize,
    pub pin_on: PinOn,
    pub codes: Codes,
    pub lock_timeout: Option<Duration>,
    pub pins: PinSlots,
    pub surveyor: Arc<Surveyor>,
    pub notifications: Arc<Hub>,
    pub sequences: Arc<SequenceUse>,
    pub parsed: ParsedStatements,
}

/// The statements that the server has recently parsed without error.
#[derive(Default)]
pub struct ParsedStatements {
    hashes: Mutex<HashSet<u64>>,
    hasher: RandomState,
}

impl ParsedStatements {
    const MAX: usize = 4096;

    pub(super) fn insert(&self, statement: impl Hash) {
        let (hash, mut hashes) = (self.hasher.hash_one(statement), self.hashes.lock());
        if hashes.len() >= Self::MAX {
            hashes.clear();
        }
        hashes.insert(hash);
    }

    pub(super) fn contains(&self, statement: impl Hash) -> bool {
        let hash = self.hasher.hash_one(statement);
        self.hashes.lock().contains(&hash)
    }
}
