//! Moving a message into its dead-letter queue and back. The source is settled only after a confirm.

pub mod format;
mod parker;
mod replay;

pub use parker::{Job, Outcome, Parker, Site};
pub use replay::{Replay, ReplayError};

/// The most messages, and about the most bytes, that await their confirms together.
const BATCH: usize = 128;
const BATCH_BYTES: usize = 4 << 20;
