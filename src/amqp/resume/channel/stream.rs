//! Where a stream's consumer goes on after an outage. The broker does not track that.

use std::time::{Duration, Instant};

use crate::amqp::wire::{STREAM_OFFSET, Table, TableBuf, Value};

/// A stream that sent nothing for this long had nothing to send, so a start that is a little late skips nothing.
const IDLE: Duration = Duration::from_secs(5);

pub struct StreamPosition(Position);

enum Position {
    /// Nothing has been delivered. `was_idle` is decided when the broker's channel is first lost.
    Unread {
        start: Start,
        since: Instant,
        was_idle: Option<bool>,
    },
    Next(i64),
}

/// The `x-stream-offset` of a `basic.consume`.
enum Start {
    /// `first`, an offset or a timestamp, which mean the same at any time.
    Fixed,
    /// `next`, `last` or none.
    End,
    SecondsAgo(u64),
}

pub enum Resume {
    AsBefore,
    From(Box<TableBuf>),
    /// The position is unknown, so messages could be skipped.
    Gap,
}

impl StreamPosition {
    pub fn new(arguments: Table<'_>, now: Instant) -> Self {
        let start = match arguments.get(STREAM_OFFSET).map(Value::as_string) {
            None | Some(Some(b"next" | b"last")) => Start::End,
            Some(text) => text.and_then(seconds).map_or(Start::Fixed, Start::SecondsAgo),
        };
        Self(Position::Unread { start, since: now, was_idle: None })
    }

    /// Returns false if the headers are not a stream's.
    pub fn delivered(&mut self, headers: Table<'_>) -> bool {
        let offset = headers.get(STREAM_OFFSET).and_then(Value::as_integer).and_then(|it| i64::try_from(it + 1).ok());
        offset.map(|next| self.0 = Position::Next(next)).is_some()
    }

    /// The broker's channel is lost. It was last known to work at `heard_at`.
    pub fn interrupted(&mut self, heard_at: Instant) {
        if let Position::Unread { since, was_idle, .. } = &mut self.0 {
            was_idle.get_or_insert(heard_at.saturating_duration_since(*since) >= IDLE);
        }
    }

    /// An interval is read by the broker's clock, which need not agree with riprap's.
    pub fn resume(&self, arguments: Table<'_>, now: Instant) -> Resume {
        let (before, since) = match self.0 {
            Position::Next(offset) => return from(arguments, Value { kind: b'l', bytes: &offset.to_be_bytes() }),
            Position::Unread { start: Start::Fixed, .. } => return Resume::AsBefore,
            // One more second covers the time until the broker reads the request.
            Position::Unread { start: Start::SecondsAgo(seconds), since, .. } => (seconds.saturating_add(1), since),
            Position::Unread { start: Start::End, since, was_idle: Some(true) } => (0, since),
            Position::Unread { start: Start::End, .. } => return Resume::Gap,
        };
        let seconds = before.saturating_add(now.saturating_duration_since(since).as_secs() + 1);
        from(arguments, Value::string(format!("{seconds}s").as_bytes()))
    }
}

fn from(arguments: Table<'_>, offset: Value<'_>) -> Resume {
    let mut arguments: TableBuf =
        arguments.entries().flatten().filter(|(name, _)| *name != STREAM_OFFSET.as_bytes()).collect();
    arguments.push(STREAM_OFFSET, offset);
    Resume::From(arguments.into())
}

/// The length of an interval such as `7D`.
fn seconds(interval: &[u8]) -> Option<u64> {
    const DAY: u64 = 24 * 3600;
    let (unit, count) = interval.split_last()?;
    let unit = match unit {
        b'Y' => 365 * DAY,
        b'M' => 30 * DAY,
        b'D' => DAY,
        b'h' => 3600,
        b'm' => 60,
        b's' => 1,
        _ => return None,
    };
    str::from_utf8(count).ok()?.parse::<u64>().ok()?.checked_mul(unit)
}
