//! The values that replays have drawn from sequences in one run of a server, and not used.
//!
//! Nobody else can have been given such a value in this run, so one replay whose client saw it earlier may keep it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use hashlink::LinkedHashSet;
use parking_lot::Mutex;

/// Past this, the oldest value is forgotten.
const MAX_VALUES: usize = 32 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SequenceId {
    database: u32,
    oid: u32,
}

impl SequenceId {
    pub fn new(database: u32, oid: u32) -> Self {
        Self { database, oid }
    }

    pub fn oid(self) -> u32 {
        self.oid
    }
}

#[derive(Clone, Debug, Default)]
pub struct Redrawn(Arc<Mutex<Shared>>);

#[derive(Debug, Default)]
struct Shared {
    values: LinkedHashSet<(SequenceId, i64)>,
    /// How many [`Drawing`]s each sequence has.
    drawings: HashMap<SequenceId, usize>,
}

/// A request that draws from a sequence, until its answer is in.
pub struct Drawing {
    redrawn: Redrawn,
    sequence: SequenceId,
}

#[derive(Debug, PartialEq)]
pub enum Claim {
    Granted,
    /// A missing value may be in an answer that is on its way to another replay.
    Undecided,
    Refused,
}

impl Redrawn {
    pub(super) fn draw(&self, sequence: SequenceId) -> Drawing {
        *self.0.lock().drawings.entry(sequence).or_default() += 1;
        Drawing { redrawn: self.clone(), sequence }
    }

    /// Takes those of the `wanted` values that are here, out of both sets.
    pub(super) fn claim(&self, sequence: SequenceId, wanted: &mut HashSet<i64>) -> Claim {
        let mut shared = self.0.lock();
        wanted.retain(|value| !shared.values.remove(&(sequence, *value)));
        match (wanted.is_empty(), shared.drawings.contains_key(&sequence)) {
            (true, _) => Claim::Granted,
            (false, true) => Claim::Undecided,
            (false, false) => Claim::Refused,
        }
    }
}

impl Drawing {
    pub fn finish(self, unused: impl Iterator<Item = i64>) {
        let mut shared = self.redrawn.0.lock();
        for value in unused {
            shared.values.insert((self.sequence, value));
            if shared.values.len() > MAX_VALUES {
                shared.values.pop_front();
            }
        }
    }
}

impl Drop for Drawing {
    fn drop(&mut self) {
        self.redrawn.0.lock().drawings.retain(|sequence, count| {
            *count -= usize::from(*sequence == self.sequence);
            *count > 0
        });
    }
}
