//! Moves messages to a dead-letter queue and back. The original is settled only after the copy's confirm.

mod dead_letter_queue;
pub mod format;
mod heads;
mod job;
mod keep_alive;
mod overflow;
mod park;
mod parker;
mod reason;
mod replay;
mod republish;
mod room;
mod rotation;
mod services;

pub use job::{Job, Outcome, Task};
pub use keep_alive::{Guard, KeepAlive};
pub use parker::{PARKING_GRACE, Parker};
pub use reason::{ParkReason, Symptom};
pub use replay::{Replay, ReplayError, ReplayOptions};
pub use rotation::{Reader, RotationError};
pub use services::Services;
