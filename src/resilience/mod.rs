//! The pure logic that every protocol shares: when to try again, and when to stop waiting.

mod backoff;
mod breaker;

pub use backoff::{Backoff, jitter};
pub use breaker::Breaker;
