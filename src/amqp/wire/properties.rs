//! A message's header frame: the size of its body, and its properties.

use std::time::Duration;

use super::fields::{Reader, Writer};
use super::{Malformed, Table, Value};

const BASIC_CLASS: u16 = 60;
/// The first property's flag. Each later one has the next lower bit.
const FIRST_FLAG: u16 = 0x8000;

/// Each property's name and [`Value::kind`], in their order on the wire. Here `S` is a short string.
const PROPERTIES: [(&str, u8); 14] = [
    ("content_type", b'S'),
    ("content_encoding", b'S'),
    ("headers", b'F'),
    ("delivery_mode", b'B'),
    ("priority", b'B'),
    ("correlation_id", b'S'),
    ("reply_to", b'S'),
    ("expiration", b'S'),
    ("message_id", b'S'),
    ("timestamp", b'T'),
    ("type", b'S'),
    ("user_id", b'S'),
    ("app_id", b'S'),
    ("cluster_id", b'S'),
];

/// The properties that riprap reads or changes, by their index in [`PROPERTIES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Property {
    ContentType = 0,
    ContentEncoding = 1,
    Headers = 2,
    DeliveryMode = 3,
    Priority = 4,
    ReplyTo = 6,
    Expiration = 7,
    MessageId = 8,
    UserId = 11,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header<'a> {
    pub body_size: u64,
    /// Each property's bytes, without any length.
    values: [Option<&'a [u8]>; PROPERTIES.len()],
}

impl<'a> Header<'a> {
    /// Reads no further than the size, which is all that relaying needs.
    #[inline]
    pub fn body_size(payload: &[u8]) -> Result<u64, Malformed> {
        let mut reader = Reader(payload);
        let _class_and_weight = reader.u32()?;
        reader.u64()
    }

    pub fn parse(payload: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader(payload);
        let _class_and_weight = reader.u32()?;
        let mut header = Self { body_size: reader.u64()?, ..Self::default() };
        let flags = reader.u16()?;
        for (index, value) in header.values.iter_mut().enumerate() {
            if flags & (FIRST_FLAG >> index) != 0 {
                *value = Some(match PROPERTIES[index].1 {
                    b'F' => reader.bytes()?,
                    b'B' => reader.take(1)?,
                    b'T' => reader.take(8)?,
                    _ => reader.name()?,
                });
            }
        }
        reader.end()?;
        Ok(header)
    }

    /// A header with the value that `find` gives for each property's name.
    pub fn from_properties(body_size: u64, find: impl Fn(&str) -> Option<&'a [u8]>) -> Self {
        Self { body_size, values: PROPERTIES.map(|(name, _)| find(name)) }
    }

    /// The [`Value::kind`] of the property called `name`.
    pub fn kind_of(name: &str) -> Option<u8> {
        PROPERTIES.into_iter().find_map(|(known, kind)| (known == name).then_some(kind))
    }

    pub fn get(&self, property: Property) -> Option<&'a [u8]> {
        self.values[property as usize]
    }

    pub fn replace(&mut self, property: Property, value: Option<&'a [u8]>) -> Option<&'a [u8]> {
        std::mem::replace(&mut self.values[property as usize], value)
    }

    /// The properties that are present, by name.
    pub fn properties(&self) -> impl Iterator<Item = (&'static str, Value<'a>)> {
        let all = PROPERTIES.iter().zip(&self.values);
        all.filter_map(|(&(name, kind), &bytes)| Some((name, Value { kind, bytes: bytes? })))
    }

    pub fn headers(&self) -> Table<'a> {
        Table(self.get(Property::Headers).unwrap_or_default())
    }

    /// The frame's payload, with `headers` for its table.
    pub fn encode_with(&self, headers: Table<'_>) -> Vec<u8> {
        let mut header = *self;
        header.replace(Property::Headers, Some(headers.0));
        header.encode()
    }

    pub fn encode(&self) -> Vec<u8> {
        let present = (0..PROPERTIES.len()).filter(|&index| self.values[index].is_some());
        let mut writer = Writer::default();
        writer.u16(BASIC_CLASS);
        writer.u16(0);
        writer.u64(self.body_size);
        writer.u16(present.map(|index| FIRST_FLAG >> index).sum());
        for (_, Value { kind, bytes }) in self.properties() {
            match kind {
                b'F' => writer.bytes(bytes),
                b'B' | b'T' => writer.raw(bytes),
                _ => writer.name(bytes),
            }
        }
        writer.0
    }

    /// Its time to live, if that is a number of milliseconds.
    pub fn expiration(&self) -> Option<Duration> {
        str::from_utf8(self.get(Property::Expiration)?).ok()?.parse().ok().map(Duration::from_millis)
    }
}
