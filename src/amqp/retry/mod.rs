//! Retry rules and schedules, shared by the gateway and the forwarders.

mod attempts;
mod catalog;
mod expiry;
mod history;
mod policy;
mod schedule;

pub use attempts::{ATTEMPT_HEADER, Attempts, Cause};
pub use catalog::{Catalog, Key, Lifetime, QueueKind};
pub use expiry::expiry;
pub use history::History;
pub use policy::{Policy, Rules, is_server_named, is_temporary, max_hold_within};
pub use schedule::Schedule;
