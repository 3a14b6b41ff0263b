//! Durations, and those that `0` turns off.

use std::fmt;
use std::time::Duration;

use crate::config::read::{Node, Setting};

/// Short enough that adding it to an `Instant` cannot overflow.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 60 * 60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Timeout(Duration);

impl Timeout {
    pub const OFF: Self = Self(Duration::ZERO);

    pub const fn from_secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    /// `None` is off.
    pub fn get(self) -> Option<Duration> {
        (self != Self::OFF).then_some(self.0)
    }
}

impl From<Duration> for Timeout {
    fn from(duration: Duration) -> Self {
        Self(duration.min(LONGEST))
    }
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.get() {
            Some(duration) => humantime::format_duration(duration).fmt(f),
            None => f.write_str("off"),
        }
    }
}

impl Setting for Timeout {
    fn parse(node: &Node) -> Result<Self, String> {
        duration(node).map(Self)
    }

    fn show(&self) -> String {
        self.0.show()
    }
}

/// A duration that has no "off", such as the pause between retries.
impl Setting for Duration {
    fn parse(node: &Node) -> Result<Self, String> {
        match duration(node)? {
            Duration::ZERO => Err("it cannot be off; write 1ms or more".into()),
            duration => Ok(duration),
        }
    }

    fn show(&self) -> String {
        humantime::format_duration(*self).to_string().show()
    }
}

fn duration(node: &Node) -> Result<Duration, String> {
    let text = node.string().or(node.bare()).unwrap_or_default().trim();
    match text.parse::<f64>() {
        Ok(0.0) => return Ok(Duration::ZERO),
        Ok(number) if number.is_normal() && number > 0.0 => {
            return Err(format!(r#"a number needs a unit; write "{text}s" or "{text}ms""#));
        }
        _ => {}
    }
    match humantime::parse_duration(text) {
        // To humantime "10M" is ten months, which nobody who writes it means.
        Ok(_) if text.contains('M') => Err(r#"write minutes with a small m, as in "10m""#.into()),
        Ok(duration) if duration > LONGEST => Err(r#"write at most "365d", or 0 for off"#.into()),
        Ok(duration) if duration.subsec_nanos() % 1_000_000 != 0 => Err("write whole milliseconds".into()),
        Ok(duration) => Ok(duration),
        Err(_) => Err(r#"write a duration such as "10s", "1m 30s" or "500ms", or 0 for off"#.into()),
    }
}
