//! The session against a model server, on given time, with every byte moved by hand.

mod cancels;
pub mod claims;
mod continuity;
mod deadlines;
mod generator;
mod hang_ups;
mod harness;
mod listening;
mod losses;
mod memory;
mod model;
mod orderings;
mod properties;
mod resets;
mod script;
mod server_code;
mod sharing;

use std::time::Duration;

pub use generator::Generator;
use harness::CONNECT_TIMEOUT;
pub use harness::Harness;
pub use model::Server;
use script::*;
pub use script::{LONG_RESET, Script, summary};

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
