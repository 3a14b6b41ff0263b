//! Types that several parts of `/status` share.

use std::fmt;
use std::time::{Instant, SystemTime};

use serde::{Serialize, Serializer};

/// An instant, shown in RFC 3339.
#[derive(Clone, Copy, Debug)]
pub struct Timestamp(pub Instant);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum BreakerState {
    Closed,
    /// It is down, and callers wait for it.
    Holding,
    /// It is down, and callers fail at once.
    Open,
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (clock, now) = (SystemTime::now(), Instant::now());
        let at = clock + self.0.saturating_duration_since(now) - now.saturating_duration_since(self.0);
        humantime::format_rfc3339_millis(at.max(SystemTime::UNIX_EPOCH)).fmt(f)
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
