//! Messages that a client sends once it is logged in.

use super::frame::write_head;
use super::{Frame, Malformed, Reader, clip, measure, write};
use crate::net::Buffer;

pub const PASSWORD: u8 = b'p';
pub const FLUSH: &[u8] = b"H\0\0\0\x04";
pub const COPY_FAIL: &[u8] = b"f\0\0\0\x05\0";
pub const SYNC: &[u8] = b"S\0\0\0\x04";
pub const TERMINATE: &[u8] = b"X\0\0\0\x04";

/// The largest Query or Parse that is collected. A larger one streams.
pub const MAX_KEPT_SQL: usize = 1024 * 1024;
/// How much of any other large message is collected before it streams.
const HEAD: usize = 32 * 1024;
// The server's own limits, on messages that carry data and on those that do not.
const MAX_LARGE: usize = 0x3fff_ffff;
const MAX_SMALL: usize = 10_001;

/// In a message that streams, `sql` and `parameters` hold only their beginnings. `CopyEnd` is a CopyDone or a
/// CopyFail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message<'a> {
    Query { sql: &'a [u8] },
    Parse { name: &'a [u8], sql: &'a [u8], types: &'a [u8] },
    Bind { portal: &'a [u8], statement: &'a [u8], parameters: &'a [u8] },
    Describe(Object<'a>),
    Close(Object<'a>),
    Execute { portal: &'a [u8] },
    FunctionCall,
    Flush,
    Sync,
    CopyData,
    CopyEnd,
    Terminate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Object<'a> {
    Statement(&'a [u8]),
    Portal(&'a [u8]),
}

impl<'a> Message<'a> {
    /// The message at the start of `bytes`, once enough of it is there.
    #[inline]
    pub fn first(bytes: &'a [u8]) -> Result<Option<(Self, Frame<'a>)>, Malformed> {
        let Some(&tag) = bytes.first() else { return Ok(None) };
        let (collect, limit) = match tag {
            b'Q' | b'P' => (MAX_KEPT_SQL, MAX_LARGE),
            b'B' | b'F' | b'd' => (HEAD, MAX_LARGE),
            b'C' | b'D' | b'E' | b'H' | b'S' | b'X' | b'c' | b'f' => (MAX_SMALL, MAX_SMALL),
            _ => return Err(Malformed(format!("invalid frontend message type {tag}"))),
        };
        let Some((_, length)) = measure(bytes)? else { return Ok(None) };
        if length > limit {
            let kind = char::from(tag);
            return Err(Malformed(format!("message \"{kind}\" of {length} bytes is over the limit of {limit}")));
        }
        let Some(raw) = bytes.get(..length.min(collect)) else { return Ok(None) };
        let frame = Frame { tag, raw, rest: length - raw.len() };
        match Self::parse(frame) {
            Some(message) => Ok(Some((message, frame))),
            None => Err(Malformed(format!("invalid format of message \"{}\"", char::from(tag)))),
        }
    }

    #[inline]
    fn parse(frame: Frame<'a>) -> Option<Self> {
        let mut body = Reader(frame.body());
        let whole = frame.rest == 0;
        Some(match frame.tag {
            b'Q' if whole => Self::Query { sql: body.string().filter(|_| body.0.is_empty())? },
            b'Q' => Self::Query { sql: body.0 },
            b'P' if whole => Self::Parse { name: clip(body.string()?), sql: body.string()?, types: body.0 },
            b'P' => Self::Parse { name: clip(body.string()?), sql: body.0, types: &[] },
            b'B' => Self::Bind { portal: clip(body.string()?), statement: clip(body.string()?), parameters: body.0 },
            b'D' => Self::Describe(Object::parse(body)?),
            b'C' => Self::Close(Object::parse(body)?),
            b'E' => Self::Execute { portal: clip(body.string().filter(|_| body.0.len() == 4)?) },
            b'F' => Self::FunctionCall,
            b'H' if body.0.is_empty() => Self::Flush,
            b'S' if body.0.is_empty() => Self::Sync,
            b'd' => Self::CopyData,
            b'c' | b'f' => Self::CopyEnd,
            b'X' => Self::Terminate,
            _ => return None,
        })
    }

    /// Whether it could begin a transaction. Other messages only continue or end what is under way.
    pub fn asks_for_work(self) -> bool {
        !matches!(self, Self::Sync | Self::Flush | Self::CopyData | Self::CopyEnd | Self::Terminate)
    }

    /// Whether it is answered by a ReadyForQuery.
    pub fn ends_request(self) -> bool {
        self.stands_alone() || matches!(self, Self::Sync)
    }

    /// Whether it is a whole request, answered by a ReadyForQuery with no Sync.
    pub fn stands_alone(self) -> bool {
        matches!(self, Self::Query { .. } | Self::FunctionCall)
    }
}

impl<'a> Object<'a> {
    fn parse(mut body: Reader<'a>) -> Option<Self> {
        match (body.u8()?, clip(body.string()?), body.0) {
            (b'S', name, []) => Some(Self::Statement(name)),
            (b'P', name, []) => Some(Self::Portal(name)),
            _ => None,
        }
    }

    fn write(self, out: &mut Buffer, tag: u8) {
        match self {
            Self::Statement(name) => write(out, tag, &[b"S", name, b"\0"]),
            Self::Portal(name) => write(out, tag, &[b"P", name, b"\0"]),
        }
    }
}

/// The types of a Parse that declares none.
pub const NO_TYPES: &[u8] = &[0; 2];
/// The parameters of a Bind that has none, and asks for text.
pub const NO_PARAMETERS: &[u8] = &[0; 6];

/// The same, asking for binary results.
pub const BINARY_RESULTS: &[u8] = &[0, 0, 0, 0, 0, 1, 0, 1];

/// The values among the `parameters` of a Bind.
pub fn values(parameters: &[u8]) -> Option<impl ExactSizeIterator<Item = Option<&[u8]>>> {
    let mut body = Reader(parameters);
    let formats = body.u16()?;
    body.bytes(2 * usize::from(formats))?;
    Some((0..body.u16()?).map(move |_| {
        let value = body.value();
        if value.is_none() {
            body = Reader(&[]);
        }
        value.flatten()
    }))
}

/// The parameters of a Bind that has one, in text.
pub fn one_parameter(value: &[u8]) -> Vec<u8> {
    [&[0, 0, 0, 1], &(value.len() as u32).to_be_bytes(), value, &[0, 0]].concat()
}

pub fn query(out: &mut Buffer, sql: &[u8]) {
    write(out, b'Q', &[sql, b"\0"]);
}

pub fn parse(out: &mut Buffer, name: &[u8], sql: &[u8], types: &[u8]) {
    write(out, b'P', &[name, b"\0", sql, b"\0", types]);
}

/// `rest` more bytes of parameters will follow.
pub fn bind(out: &mut Buffer, portal: &[u8], statement: &[u8], parameters: &[u8], rest: usize) {
    write_head(out, b'B', &[portal, b"\0", statement, b"\0", parameters], rest);
}

pub fn execute(out: &mut Buffer, portal: &[u8]) {
    write(out, b'E', &[portal, &[0; 5]]);
}

pub fn describe(out: &mut Buffer, object: Object<'_>) {
    object.write(out, b'D');
}

pub fn close(out: &mut Buffer, object: Object<'_>) {
    object.write(out, b'C');
}
