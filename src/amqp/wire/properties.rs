//! A message's header frame: the size of its body, and its properties.

use super::fields::{Reader, Writer};
use super::{Malformed, Table};

const BASIC_CLASS: u16 = 60;

/// In their order on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    ClusterId,
}

impl Property {
    pub const ALL: [Self; 14] = [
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
        Self::ClusterId,
    ];

    fn flag(self) -> u16 {
        0x8000 >> self as u16
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header<'a> {
    pub body_size: u64,
    /// Each property's bytes, without any length.
    values: [Option<&'a [u8]>; Property::ALL.len()],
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
        for property in Property::ALL {
            if flags & property.flag() != 0 {
                let value = match property {
                    Property::Headers => reader.bytes(),
                    Property::DeliveryMode | Property::Priority => reader.take(1),
                    Property::Timestamp => reader.take(8),
                    _ => reader.name(),
                }?;
                header.replace(property, Some(value));
            }
        }
        reader.end()?;
        Ok(header)
    }

    pub fn get(&self, property: Property) -> Option<&'a [u8]> {
        self.values[property as usize]
    }

    pub fn replace(&mut self, property: Property, value: Option<&'a [u8]>) -> Option<&'a [u8]> {
        std::mem::replace(&mut self.values[property as usize], value)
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
        let present = || (Property::ALL.into_iter()).filter_map(|key| Some((key, self.get(key)?)));
        let mut writer = Writer::default();
        writer.u16(BASIC_CLASS);
        writer.u16(0);
        writer.u64(self.body_size);
        writer.u16(present().map(|(property, _)| property.flag()).sum());
        for (property, value) in present() {
            match property {
                Property::Headers => writer.bytes(value),
                Property::DeliveryMode | Property::Priority | Property::Timestamp => {
                    writer.raw(value);
                }
                _ => writer.name(value),
            }
        }
        writer.0.into_vec()
    }
}
