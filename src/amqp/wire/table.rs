//! Field tables. A nested one is skipped by its length, so reading one never recurses.

use std::iter;
use std::time::{Duration, SystemTime};

use super::fields::{Reader, Table, Writer};
use super::{MAX_DEPTH, Malformed};

/// Each level of nesting takes at least a type and a length.
const LEVEL_SIZE: usize = 5;
/// The last second that RFC 3339 can write.
const YEAR_9999: u64 = 253_402_300_799;

/// A value's type letter, as RabbitMQ defines it, and its bytes without any length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value<'a> {
    pub kind: u8,
    pub bytes: &'a [u8],
}

/// Reads `bytes` to their end, or to the first error.
fn items<'a, T>(
    bytes: &'a [u8],
    read: impl Fn(&mut Reader<'a>) -> Result<T, Malformed>,
) -> impl Iterator<Item = Result<T, Malformed>> {
    let mut reader = Reader(bytes);
    iter::from_fn(move || (!reader.0.is_empty()).then(|| read(&mut reader).inspect_err(|_| reader.0 = &[])))
}

impl<'a> Table<'a> {
    pub fn entries(self) -> impl Iterator<Item = Result<(&'a [u8], Value<'a>), Malformed>> {
        items(self.0, |reader| Ok((reader.name()?, Value::read(reader)?)))
    }

    pub fn get(self, key: &str) -> Option<Value<'a>> {
        let mut entries = self.entries().flatten();
        entries.find_map(|(name, value)| (name == key.as_bytes()).then_some(value))
    }

    /// Refuses nesting that could overflow the stack of whoever decodes it next.
    #[inline]
    pub fn check_depth(self) -> Result<(), Malformed> {
        Value::from(self).check_depth(MAX_DEPTH)
    }

    /// A copy that lacks the entries called `keys`.
    pub fn without(self, keys: &[&str]) -> Result<TableBuf, Malformed> {
        let is_dropped = |name| keys.iter().any(|key| key.as_bytes() == name);
        self.entries().filter(|entry| !entry.is_ok_and(|(name, _)| is_dropped(name))).collect()
    }
}

impl<'a> Value<'a> {
    pub const TRUE: Self = Self { kind: b't', bytes: &[1] };
    pub const FALSE: Self = Self { kind: b't', bytes: &[0] };
    pub const LONG_ZERO: Self = Self { kind: b'l', bytes: &[0; 8] };

    pub fn string(bytes: &'a [u8]) -> Self {
        Self { kind: b'S', bytes }
    }

    fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        let kind = reader.u8()?;
        let bytes = match kind {
            b'S' | b'x' | b'A' | b'F' => reader.bytes(),
            _ => reader.take(Self::size_of(kind).ok_or(Malformed::ValueType(kind))?),
        }?;
        Ok(Self { kind, bytes })
    }

    /// The size of every value of this kind, if they have one.
    #[inline]
    pub fn size_of(kind: u8) -> Option<usize> {
        match kind {
            b'V' => Some(0),
            b't' | b'b' | b'B' => Some(1),
            b's' | b'u' | b'U' => Some(2),
            b'I' | b'i' | b'f' => Some(4),
            b'D' => Some(5),
            b'l' | b'L' | b'd' | b'T' => Some(8),
            _ => None,
        }
    }

    /// Reads all that is nested in it.
    pub fn check(self) -> Result<(), Malformed> {
        self.check_depth(MAX_DEPTH)?;
        self.check_nested()
    }

    fn check_nested(self) -> Result<(), Malformed> {
        match self.kind {
            b'A' => items(self.bytes, Self::read).try_for_each(|item| item?.check_nested()),
            b'F' => Table(self.bytes).entries().try_for_each(|entry| entry?.1.check_nested()),
            _ => Ok(()),
        }
    }

    pub fn is_true(self) -> bool {
        self.kind == b't' && self.bytes != [0]
    }

    pub fn as_string(self) -> Option<&'a [u8]> {
        matches!(self.kind, b'S' | b'x').then_some(self.bytes)
    }

    pub fn as_table(self) -> Option<Table<'a>> {
        (self.kind == b'F').then_some(Table(self.bytes))
    }

    /// The number in an integer or a timestamp.
    pub fn as_integer(self) -> Option<i128> {
        let sign = match self.kind {
            b'b' | b's' | b'U' | b'I' | b'l' | b'L' => -i128::from(self.bytes.first()? >> 7),
            b'B' | b'u' | b'i' | b'T' => 0,
            _ => return None,
        };
        let append = |number: i128, &byte: &u8| number << 8 | i128::from(byte);
        Some(self.bytes.iter().fold(sign, append))
    }

    /// The time that a number of seconds since 1970 stands for.
    pub fn as_time(self) -> Option<SystemTime> {
        let seconds = u64::try_from(self.as_integer()?).ok().filter(|&seconds| seconds <= YEAR_9999)?;
        Some(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds))
    }

    /// An array's values. Anything else has none.
    pub fn elements(self) -> impl Iterator<Item = Self> {
        let bytes = if self.kind == b'A' { self.bytes } else { &[] };
        items(bytes, Self::read).flatten()
    }

    fn check_depth(self, levels: usize) -> Result<(), Malformed> {
        if !matches!(self.kind, b'A' | b'F') || self.bytes.len() / LEVEL_SIZE < levels {
            return Ok(());
        }
        let levels = levels.checked_sub(1).ok_or(Malformed::TooDeep)?;
        let entries = self.as_table().unwrap_or_default().entries().flatten();
        (self.elements().chain(entries.map(|(_, value)| value))).try_for_each(|value| value.check_depth(levels))
    }
}

impl<'a> From<Table<'a>> for Value<'a> {
    fn from(Table(bytes): Table<'a>) -> Self {
        Self { kind: b'F', bytes }
    }
}

#[derive(Default)]
pub struct TableBuf(Writer);

impl TableBuf {
    pub fn push(&mut self, key: impl AsRef<[u8]>, Value { kind, bytes }: Value<'_>) {
        self.0.name(key.as_ref());
        self.0.u8(kind);
        match kind {
            b'S' | b'x' | b'A' | b'F' => self.0.bytes(bytes),
            _ => self.0.raw(bytes),
        }
    }

    /// As a signed 32-bit integer, the type that every client reads alike.
    pub fn push_count(&mut self, key: &str, count: u32) {
        let bytes = &i32::try_from(count).unwrap_or(i32::MAX).to_be_bytes();
        self.push(key, Value { kind: b'I', bytes });
    }

    pub fn as_table(&self) -> Table<'_> {
        Table(&self.0.0)
    }
}

impl<'a, K: AsRef<[u8]>> FromIterator<(K, Value<'a>)> for TableBuf {
    fn from_iter<I: IntoIterator<Item = (K, Value<'a>)>>(entries: I) -> Self {
        let mut table = Self::default();
        entries.into_iter().for_each(|(key, value)| table.push(key, value));
        table
    }
}
