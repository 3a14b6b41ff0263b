//! A client's publish, which is sent once it is complete and kept until it is confirmed.

use std::sync::Arc;

use bytes::Bytes;

use super::DIRECT_REPLY_TO;
use crate::amqp::message::{MAX_PREALLOC, Memory, Reservation};
use crate::amqp::wire::{Frame, FrameSink, Header, Kind, Malformed, Output, Property, Value, frame};
use crate::net::Buffer;

/// The limit on one connection's incomplete publishes. RabbitMQ accepts no larger message.
pub const MAX_UNFINISHED: u64 = 512 << 20;
/// On a publish that the broker may have had already.
pub const RESENT_HEADER: &str = "x-riprap-resent";
/// The estimated memory of a command, apart from its bytes.
pub(super) const OVERHEAD: u64 = 96;

pub struct Publish {
    frames: Vec<u8>,
    /// A large frame that has the whole body. It is not among `frames`.
    shared_body: Option<Bytes>,
    /// The client's sequence number, in confirm mode.
    number: Option<u64>,
    is_repeat: bool,
    reserved: Reservation,
}

impl Publish {
    #[inline]
    pub(super) fn frames(&self) -> impl Iterator<Item = Frame<'_>> {
        frame::each(&self.frames).chain(self.shared_body.iter().flat_map(|body| frame::each(body)))
    }

    pub(super) fn size(&self) -> usize {
        self.frames.len() + self.shared_body.as_ref().map_or(0, Bytes::len)
    }

    #[inline]
    pub(super) fn write(&self, out: &mut Output) {
        out.push(&self.frames);
        if let Some(body) = &self.shared_body {
            out.push_shared(body.clone());
        }
    }

    #[inline]
    pub(super) fn number(&self) -> Option<u64> {
        self.number
    }

    #[inline]
    pub(super) fn numbered(self, number: Option<u64>) -> Self {
        Self { number, ..self }
    }

    pub(super) fn uses_direct_reply_to(&self) -> bool {
        let header = self.frames().nth(1).and_then(|header| Header::parse(header.payload).ok());
        header.is_some_and(|header| header.get(Property::ReplyTo) == Some(DIRECT_REPLY_TO))
    }

    pub(super) fn is_repeat(&self) -> bool {
        self.is_repeat
    }

    /// Also adds [`RESENT_HEADER`], unless the header frame would then exceed `frame_limit`.
    pub(super) fn mark_repeat(&mut self, frame_limit: usize) {
        self.is_repeat = true;
        self.add_resent_header(frame_limit);
    }

    /// Adds the first frame of a body, after which `remaining` bytes are to come.
    #[inline]
    fn begin_body(&mut self, frame: Frame<'_>, remaining: u64) {
        if let (Some(shared), 0) = (frame.shared, remaining) {
            self.shared_body = Some(shared.slice_ref(frame.bytes));
            return;
        }
        let overhead = remaining.div_ceil(frame.payload.len().max(1) as u64) * frame::OVERHEAD as u64;
        self.frames.reserve_exact(frame.bytes.len() + (remaining + overhead).min(MAX_PREALLOC) as usize);
        self.frames.extend_from_slice(frame.bytes);
    }

    fn add_resent_header(&mut self, frame_limit: usize) -> Option<()> {
        let mut frames = frame::each(&self.frames);
        let (start, old) = (frames.next()?.bytes.len(), frames.next()?);
        drop(frames);
        let header = Header::parse(old.payload).ok()?;
        let mut headers = header.headers().without(&[RESENT_HEADER]).ok()?;
        headers.push(RESENT_HEADER, Value::TRUE);
        let (mut new, end) = (Buffer::default(), start + old.bytes.len());
        frame::write(&mut new, Kind::Header, old.channel, &header.encode_with(headers.as_table()));
        (new.len() <= frame_limit).then(|| drop(self.frames.splice(start..end, new.iter().copied())))
    }
}

/// The frames of a publish that have arrived so far.
#[derive(Default)]
pub enum PartialPublish {
    #[default]
    None,
    /// The `basic.publish` frame.
    AwaitingHeader(Buffer),
    Body {
        publish: Publish,
        size: u64,
        remaining: u64,
        _unfinished: Option<Reservation>,
    },
}

impl PartialPublish {
    pub fn is_none(&self) -> bool {
        matches!(self, Self::None)
    }

    #[inline]
    pub fn begin(&mut self, publish: Frame<'_>) {
        let mut frames = Buffer::default();
        frames.push(publish.bytes);
        *self = Self::AwaitingHeader(frames);
    }

    /// Returns the publish at its last frame. `unfinished` is the connection's [`MAX_UNFINISHED`] budget.
    #[inline]
    pub fn extend(
        &mut self,
        frame: Frame<'_>,
        memory: &Arc<Memory>,
        unfinished: &Arc<Memory>,
    ) -> Result<Option<Publish>, Malformed> {
        let (publish, size, remaining, _unfinished) = match (std::mem::take(self), frame.kind) {
            (Self::AwaitingHeader(publish), Kind::Header) => {
                let header = Header::parse(frame.payload)?;
                header.headers().check_depth()?;
                let size = header.body_size;
                let is_large = size > frame::DEFAULT_MAX as u64;
                let unfinished =
                    is_large.then(|| unfinished.try_reserve(size).ok_or(Malformed::TooLarge)).transpose()?;
                let head = publish.len() + frame.bytes.len();
                let small_body = if size < frame::LARGE as u64 { size as usize + frame::OVERHEAD } else { 0 };
                let mut frames = Vec::with_capacity(head + small_body);
                frames.extend_from_slice(&publish);
                frames.extend_from_slice(frame.bytes);
                // A large body is counted as it arrives, so that a claimed size reserves nothing.
                let reserved = memory.reserve(head as u64 + OVERHEAD + if is_large { 0 } else { size });
                (
                    Publish { frames, shared_body: None, number: None, is_repeat: false, reserved },
                    size,
                    size,
                    unfinished,
                )
            }
            (Self::Body { mut publish, size, remaining, _unfinished }, Kind::Body) if !frame.payload.is_empty() => {
                let is_first = remaining == size;
                let remaining = remaining
                    .checked_sub(frame.payload.len() as u64)
                    .ok_or(Malformed::Expected("a body no longer than its header says"))?;
                if _unfinished.is_some() {
                    publish.reserved.grow(frame.bytes.len() as u64);
                }
                if is_first {
                    publish.begin_body(frame, remaining);
                } else {
                    publish.frames.extend_from_slice(frame.bytes);
                }
                (publish, size, remaining, _unfinished)
            }
            (empty @ Self::Body { .. }, Kind::Body) => {
                *self = empty;
                return Ok(None);
            }
            (Self::None, _) => return Err(Malformed::Expected("a method, not content")),
            (Self::AwaitingHeader(_), _) => return Err(Malformed::Expected("a header frame")),
            (Self::Body { .. }, _) => return Err(Malformed::Expected("a body frame")),
        };
        if remaining == 0 {
            return Ok(Some(publish));
        }
        *self = Self::Body { publish, size, remaining, _unfinished };
        Ok(None)
    }
}
