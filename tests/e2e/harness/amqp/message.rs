//! A message whose properties stay bytes: a decoded table loses its order and its odd keys.

use std::collections::BTreeMap;
use std::fmt;

use amq_protocol::frame::WriteContext;
use amq_protocol::types::AMQPValue;
use amq_protocol::types::generation::gen_value;
use amq_protocol::types::parsing::parse_value;
use bytes::Buf;

use super::method::{BODY, FRAME_OVERHEAD, HEADER, frame};

const BASIC_CLASS: u16 = 60;

/// In the order of the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Property {
    ContentType,
    ContentEncoding,
    Headers,
    DeliveryMode,
    Priority,
    CorrelationId,
    ReplyTo,
    Expiration,
    MessageId,
    Timestamp,
    Type,
    UserId,
    AppId,
}

impl Property {
    const ALL: [Self; 13] = [
        Self::ContentType,
        Self::ContentEncoding,
        Self::Headers,
        Self::DeliveryMode,
        Self::Priority,
        Self::CorrelationId,
        Self::ReplyTo,
        Self::Expiration,
        Self::MessageId,
        Self::Timestamp,
        Self::Type,
        Self::UserId,
        Self::AppId,
    ];

    fn flag(self) -> u16 {
        0x8000 >> self as u16
    }

    fn width(self) -> Width {
        match self {
            Self::DeliveryMode | Self::Priority => Width::Fixed(1),
            Self::Timestamp => Width::Fixed(8),
            Self::Headers => Width::Prefixed(4),
            _ => Width::Prefixed(1),
        }
    }
}

enum Width {
    Fixed(usize),
    /// A length of this many bytes comes first.
    Prefixed(usize),
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Message {
    /// Each without its length.
    pub properties: BTreeMap<Property, Vec<u8>>,
    pub body: Vec<u8>,
}

impl Message {
    /// With no properties at all.
    pub fn bare(body: impl Into<Vec<u8>>) -> Self {
        Self { properties: BTreeMap::new(), body: body.into() }
    }

    pub fn persistent(body: impl Into<Vec<u8>>) -> Self {
        Self::bare(body).with(Property::DeliveryMode, [2])
    }

    pub fn with(mut self, property: Property, value: impl Into<Vec<u8>>) -> Self {
        self.properties.insert(property, value.into());
        self
    }

    pub fn with_header(self, key: impl AsRef<[u8]>, value: AMQPValue) -> Self {
        let written = gen_value(&value)(WriteContext::from(Vec::new())).unwrap();
        self.with_encoded_header(key.as_ref(), &written.write)
    }

    /// `value` starts with the letter of its type.
    pub fn with_encoded_header(mut self, key: &[u8], value: &[u8]) -> Self {
        let entry = [&[key.len().try_into().unwrap()], key, value].concat();
        self.properties.entry(Property::Headers).or_default().extend(entry);
        self
    }

    /// Without riprap's headers, nor a table that held no others.
    pub fn without_riprap_headers(&self) -> Self {
        let mut rest = self.clone();
        rest.properties.remove(&Property::Headers);
        let own = self.headers().into_iter().filter(|(key, _)| !key.starts_with(b"x-riprap-"));
        own.fold(rest, |rest, (key, value)| rest.with_encoded_header(key, value))
    }

    pub fn property(&self, property: Property) -> Option<&[u8]> {
        self.properties.get(&property).map(Vec::as_slice)
    }

    pub fn header(&self, name: &str) -> Option<AMQPValue> {
        let mut found = self.headers().into_iter().filter(|(key, _)| *key == name.as_bytes());
        let (_, value) = found.next()?;
        assert_eq!(found.next(), None, "{name} is there twice");
        Some(parse_value(value).unwrap().1)
    }

    /// A header that holds text.
    pub fn text(&self, name: &str) -> Option<String> {
        self.header(name).map(|value| match value {
            AMQPValue::LongString(text) => text.to_string(),
            other => panic!("{name} is {other:?}"),
        })
    }

    /// A header that holds an integer, of any width.
    pub fn number(&self, name: &str) -> Option<i64> {
        self.header(name).map(|value| match value {
            AMQPValue::ShortShortInt(number) => number.into(),
            AMQPValue::ShortShortUInt(number) => number.into(),
            AMQPValue::ShortInt(number) => number.into(),
            AMQPValue::ShortUInt(number) => number.into(),
            AMQPValue::LongInt(number) => number.into(),
            AMQPValue::LongUInt(number) => number.into(),
            AMQPValue::LongLongInt(number) => number,
            other => panic!("{name} is {other:?}"),
        })
    }

    pub fn body(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    /// The header frame, and then the body's.
    pub fn frames(&self, channel: u16, frame_max: usize) -> Vec<Vec<u8>> {
        let mut frames = vec![frame(HEADER, channel, &self.content_header())];
        let parts = self.body.chunks(frame_max - FRAME_OVERHEAD);
        frames.extend(parts.map(|part| frame(BODY, channel, part)));
        frames
    }

    /// The payload of its header frame.
    pub fn content_header(&self) -> Vec<u8> {
        let flags: u16 = self.properties.keys().map(|property| property.flag()).sum();
        let size = (self.body.len() as u64).to_be_bytes();
        let mut bytes = [&BASIC_CLASS.to_be_bytes()[..], &[0, 0], &size, &flags.to_be_bytes()].concat();
        for (property, value) in &self.properties {
            if let Width::Prefixed(width) = property.width() {
                bytes.extend(&(value.len() as u64).to_be_bytes()[8 - width..]);
            }
            bytes.extend(value);
        }
        bytes
    }

    /// The message that a content header begins, and the size of the body to come. Advances `bytes`.
    pub fn begun_by(bytes: &mut &[u8]) -> (Self, usize) {
        assert_eq!((bytes.get_u16(), bytes.get_u16()), (BASIC_CLASS, 0));
        let (size, flags) = (bytes.get_u64(), bytes.get_u16());
        let mut message = Self::default();
        for property in Property::ALL.into_iter().filter(|each| flags & each.flag() != 0) {
            let length = match property.width() {
                Width::Fixed(length) => length,
                Width::Prefixed(width) => bytes.get_uint(width) as usize,
            };
            message = message.with(property, bytes.split_off(..length).unwrap());
        }
        (message, size as usize)
    }

    /// Each key with its encoded value, in order.
    fn headers(&self) -> Vec<(&[u8], &[u8])> {
        let mut table = self.property(Property::Headers).unwrap_or_default();
        let mut headers = Vec::new();
        while let Ok(length) = table.try_get_u8() {
            let key = table.split_off(..length.into()).unwrap();
            let length = table.len() - parse_value(table).unwrap().0.len();
            headers.push((key, table.split_off(..length).unwrap()));
        }
        headers
    }
}

impl From<&str> for Message {
    fn from(body: &str) -> Self {
        Self::persistent(body)
    }
}

impl From<String> for Message {
    fn from(body: String) -> Self {
        Self::persistent(body)
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let start = |bytes: &[u8], most| bytes[..bytes.len().min(most)].escape_ascii().to_string();
        write!(out, "{} ({} bytes)", start(&self.body, 40), self.body.len())?;
        (self.properties.iter()).try_for_each(|(key, value)| write!(out, " {key:?}={}", start(value, 600)))
    }
}
