//! The session against a model server, on given time, with every byte moved by hand.

mod cancels;
mod claims;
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

use rig::Rig;
use script::*;

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
