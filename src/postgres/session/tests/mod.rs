//! The session against a model server, on given time, with every byte moved by hand.

mod author;
mod cancels;
pub mod claims;
mod deadlines;
mod losses;
mod model;
mod orderings;
mod properties;
mod resets;
mod rig;
mod script;
mod sharing;

use std::time::Duration;

pub use author::Author;
pub use model::Server;
pub use rig::Rig;
pub use script::Script;
use script::*;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
