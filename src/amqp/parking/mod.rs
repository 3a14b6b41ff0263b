//! Moves messages to a dead-letter queue and back. The original is settled only after the copy's confirm.

mod dead_letter_queue;
pub mod format;
mod heads;
mod import;
mod job;
mod keep_alive;
mod lock;
mod overflow;
mod pace;
mod park;
mod parker;
mod reason;
mod record;
mod replay;
mod replay_when_healthy;
mod reporter;
mod republish;
mod room;
mod rotation;
mod scan;
mod services;
mod spool;

pub use import::{Import, ImportError};
pub use job::{Job, Outcome, Task};
pub use keep_alive::{DeadLetterStatus, Guard, KeepAlive, Replayed};
pub use lock::Lock;
pub use parker::{PARKING_GRACE, Parker};
pub use reason::{ParkReason, Symptom};
pub use record::Record;
pub use replay::{Replay, ReplayError, ReplayOptions};
pub use rotation::RotationError;
pub use scan::Scan;
pub use services::Services;
pub use spool::Spool;
