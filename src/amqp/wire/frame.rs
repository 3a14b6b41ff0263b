//! Parses and writes frames.

use bytes::Bytes;

use super::{FrameSink, Malformed};

/// Type, channel and size.
pub(super) const HEAD: usize = 7;
const END: u8 = 0xCE;
/// What a frame adds to its payload.
pub const OVERHEAD: usize = HEAD + 1;
/// RabbitMQ's default `frame_max`, and the limit until one is agreed.
pub const DEFAULT_MAX: usize = 128 * 1024;
/// Stands in for a `frame_max` of 0, which means no limit.
pub const LARGEST: usize = 128 * 1024 * 1024;
/// From this size on, a body frame has an allocation of its own, which is shared instead of copied.
pub const LARGE: usize = 32 * 1024;
/// The least `frame_max` that the protocol allows.
const SMALLEST: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Method = 1,
    Header = 2,
    Body = 3,
    Heartbeat = 8,
}

#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub kind: Kind,
    pub channel: u16,
    pub payload: &'a [u8],
    /// The whole frame, as it came.
    pub bytes: &'a [u8],
    /// The allocation that a [`LARGE`] frame lies in.
    pub shared: Option<&'a Bytes>,
}

impl<'a> Frame<'a> {
    /// The frame at the start of `input`, if all of it is there. As in RabbitMQ, `limit` applies
    /// to the payload, since some clients forget the overhead.
    #[inline]
    pub fn parse(input: &'a [u8], limit: usize) -> Result<Option<Self>, Malformed> {
        let Some((kind, channel, size)) = head(input, limit)? else {
            return Ok(None);
        };
        let Some(bytes) = input.get(..size + OVERHEAD) else {
            return Ok(None);
        };
        match bytes.get(HEAD..) {
            Some([payload @ .., END]) => Ok(Some(Self { kind, channel, payload, bytes, shared: None })),
            _ => Err(Malformed::FrameEnd),
        }
    }
}

#[inline]
pub(super) fn head(input: &[u8], limit: usize) -> Result<Option<(Kind, u16, usize)>, Malformed> {
    let Some(&[kind, high, low, ref size @ ..]) = input.first_chunk::<HEAD>() else {
        return Ok(None);
    };
    let kind = match kind {
        1 => Kind::Method,
        2 => Kind::Header,
        3 => Kind::Body,
        8 => Kind::Heartbeat,
        other => return Err(Malformed::FrameType(other)),
    };
    let size = u32::from_be_bytes(*size) as usize;
    if size > limit {
        return Err(Malformed::FrameSize { size, limit });
    }
    Ok(Some((kind, u16::from_be_bytes([high, low]), size)))
}

/// Iterates over frames that riprap wrote itself.
#[inline]
pub fn each(mut frames: &[u8]) -> impl Iterator<Item = Frame<'_>> {
    std::iter::from_fn(move || {
        let frame = Frame::parse(frames, LARGEST).ok()??;
        frames = frames.get(frame.bytes.len()..)?;
        Some(frame)
    })
}

/// The size of the largest frame under a negotiated `frame_max`.
pub fn limit(frame_max: u32) -> usize {
    match frame_max {
        0 => LARGEST,
        size => (size as usize).clamp(SMALLEST, LARGEST),
    }
}

#[inline]
pub fn write(out: &mut impl FrameSink, kind: Kind, channel: u16, payload: &[u8]) {
    let [high, low] = channel.to_be_bytes();
    let [a, b, c, d] = (payload.len() as u32).to_be_bytes();
    out.push(&[kind as u8, high, low, a, b, c, d]);
    out.push(payload);
    out.push(&[END]);
}

/// Writes a message's header and body frames.
pub fn write_content(out: &mut impl FrameSink, channel: u16, header: &[u8], body: &[u8], limit: usize) {
    write(out, Kind::Header, channel, header);
    for piece in body.chunks(limit - OVERHEAD) {
        write(out, Kind::Body, channel, piece);
    }
}
