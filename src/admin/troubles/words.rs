//! Numbers and lists in English.

use std::time::Duration;

/// "1 client", "2 clients".
pub(super) fn count(amount: u64, noun: &str) -> String {
    format!("{amount} {noun}{}", if amount == 1 { "" } else { "s" })
}

/// As [`count`], followed by `rest`. Nothing, for 0.
pub(super) fn if_any(amount: u64, noun: &str, rest: &str) -> Option<String> {
    (amount > 0).then(|| count(amount, noun) + rest)
}

/// In its two largest units.
pub fn duration(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..60 => format!("{seconds} s"),
        seconds @ ..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{} d {} h", seconds / 86_400, seconds / 3600 % 24),
    }
}

pub(super) fn mebibytes(bytes: u64) -> String {
    format!("{} MiB", (bytes as f64 * 10.0 / f64::from(1 << 20)).round() / 10.0)
}

pub(super) fn list(items: &[&str]) -> String {
    match items {
        [first @ .., last] if !first.is_empty() => format!("{} and {last}", first.join(", ")),
        _ => items.concat(),
    }
}
