//! AMQP 0-9-1 as bytes. Everything is read in place, and what needs no change is never re-encoded.

mod fields;
pub mod frame;
pub mod method;
mod properties;
mod table;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

pub use frame::{Frame, Kind, Scanner};
pub use method::{Method, OwnedMethod};
pub use properties::{Header, Property};
pub use table::{Table, TableBuf, Value};

/// What a client says first, and what a server answers to a greeting that it does not know.
pub const GREETING: &[u8; 8] = b"AMQP\x00\x00\x09\x01";
/// The longest name of a queue, an exchange or a consumer.
pub const MAX_NAME: usize = 255;

/// Reply codes.
pub mod code {
    pub const SUCCESS: u16 = 200;
    pub const CONNECTION_FORCED: u16 = 320;
    pub const ACCESS_REFUSED: u16 = 403;
    pub const NOT_FOUND: u16 = 404;
    pub const RESOURCE_LOCKED: u16 = 405;
    pub const PRECONDITION_FAILED: u16 = 406;
    pub const FRAME_ERROR: u16 = 501;
    pub const SYNTAX_ERROR: u16 = 502;
    pub const UNEXPECTED_FRAME: u16 = 505;
    pub const NOT_ALLOWED: u16 = 530;
    pub const INTERNAL_ERROR: u16 = 541;
}

/// How a peer broke the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("a frame has the unknown type {0}")]
    FrameType(u8),
    #[error("a frame of {size} bytes is over the limit of {limit}")]
    FrameSize { size: usize, limit: usize },
    #[error("a frame does not end where its size says")]
    FrameEnd,
    #[error("a frame's fields do not add up to its size")]
    Fields,
    #[error("a table holds a value of the unknown type {0}")]
    ValueType(u8),
    #[error("tables are nested more than {} deep", table::MAX_DEPTH)]
    TooDeep,
    #[error("the messages that are being published add up to more than 512 MiB")]
    TooLarge,
    #[error("expected {0}")]
    Expected(&'static str),
}

impl Malformed {
    /// The reply code and text that close the connection.
    pub fn reply(self) -> (u16, String) {
        let (code, name) = match self {
            Self::Expected(_) => (code::UNEXPECTED_FRAME, "UNEXPECTED_FRAME"),
            Self::ValueType(_) | Self::TooDeep => (code::SYNTAX_ERROR, "SYNTAX_ERROR"),
            _ => (code::FRAME_ERROR, "FRAME_ERROR"),
        };
        (code, format!("{name} - riprap: {self}"))
    }
}

/// A name as a person can read it. On the wire it need not be UTF-8.
pub fn text(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(bytes)
}
