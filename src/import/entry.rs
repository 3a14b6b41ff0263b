//! One `key = value` with its place, read as PgBouncer reads its types.

use std::fmt::{self, Display};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

/// The longest timeout that Postgres takes, in whole days.
const LONGEST: Duration = Duration::from_secs(24 * 24 * 60 * 60);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    file: Rc<Path>,
    line: usize,
}

/// It has no `Debug`, so that no password can be printed.
#[derive(Clone)]
pub(super) struct Entry {
    place: Place,
    key: String,
    value: String,
}

impl Error {
    pub(super) fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }
}

impl Place {
    pub fn new(file: Rc<Path>, line: usize) -> Self {
        Self { file, line }
    }

    pub fn file(&self) -> &Path {
        &self.file
    }

    pub fn error(&self, cause: impl Display) -> Error {
        Error(format!("{self}: {cause}"))
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, line {}", self.file.display(), self.line)
    }
}

impl Entry {
    pub fn new(place: Place, key: impl Into<String>, value: impl Into<String>) -> Self {
        Self { place, key: key.into(), value: value.into() }
    }

    pub fn place(&self) -> &Place {
        &self.place
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn text(&self) -> &str {
        &self.value
    }

    pub fn error(&self, fix: impl Display) -> Error {
        self.place.error(format!("{}: {fix}", self.key))
    }

    /// As C's `strtol` reads it, where a leading 0 means octal.
    pub fn number(&self) -> Result<u32, Error> {
        let text = self.text().strip_prefix('+').unwrap_or(self.text());
        let number = match text.as_bytes() {
            [b'0', b'x' | b'X', ..] => u32::from_str_radix(&text[2..], 16),
            [b'0', ..] => u32::from_str_radix(text, 8),
            _ => text.parse(),
        };
        number.map_err(|_| self.error("write a whole number, 0 or more"))
    }

    /// A number in a connection string, which is always decimal. A negative one leaves the default.
    pub fn count(&self) -> Result<Option<u32>, Error> {
        let number = self.text().parse::<i32>().map_err(|_| self.error("write a whole number"))?;
        Ok(number.try_into().ok())
    }

    pub fn port(&self, number: Option<u32>) -> Result<u16, Error> {
        let port = number.and_then(|number| number.try_into().ok()).filter(|port| *port > 0);
        port.ok_or_else(|| self.error("write a port from 1 to 65535"))
    }

    pub fn flag(&self) -> Result<bool, Error> {
        self.number().map(|number| number != 0).map_err(|_| self.error("write 0 or 1"))
    }

    /// In whole milliseconds, rounded up.
    pub fn seconds(&self) -> Result<Duration, Error> {
        let seconds = self.text().parse::<f64>().ok().filter(|seconds| *seconds >= 0.0);
        let seconds = seconds.ok_or_else(|| self.error("write a number of seconds, without a unit"))?;
        Ok(Duration::from_millis(((seconds * 1e6).round() / 1e3).ceil() as u64).min(LONGEST))
    }

    pub fn choice(&self, words: &[&'static str]) -> Result<&'static str, Error> {
        let word = words.iter().find(|word| word.eq_ignore_ascii_case(self.text()));
        word.copied().ok_or_else(|| self.error(format!("write one of {}", words.join(", "))))
    }
}
