//! The pure logic that every protocol shares: when to try again, and when to stop waiting.

mod allowance;
mod backoff;
mod breaker;
mod ring;

pub use allowance::Allowance;
pub use backoff::{Backoff, jitter};
pub use breaker::Breaker;
pub use ring::{Ring, Thresholds};
