//! A client's publish, which is sent once it is complete and kept until it is confirmed.

use std::sync::Arc;

use crate::amqp::message::{MAX_PREALLOC, Memory, Reservation};
use crate::amqp::wire::{Frame, Header, Kind, Malformed, Value, frame};
use crate::net::Buffer;

/// The limit on one connection's incomplete publishes. RabbitMQ accepts no larger message.
pub const MAX_UNFINISHED: u64 = 512 << 20;
/// On a publish that the broker may have had already.
pub const RESENT_HEADER: &str = "x-riprap-resent";
/// The estimated memory of a command, apart from its bytes.
pub(super) const OVERHEAD: u64 = 96;

pub struct Publish {
    frames: Vec<u8>,
    /// The client's sequence number, in confirm mode.
    number: Option<u64>,
    is_repeat: bool,
    reserved: Reservation,
}

impl Publish {
    #[inline]
    pub(super) fn frames(&self) -> &[u8] {
        &self.frames
    }

    #[inline]
    pub(super) fn number(&self) -> Option<u64> {
        self.number
    }

    #[inline]
    pub(super) fn numbered(self, number: Option<u64>) -> Self {
        Self { number, ..self }
    }

    pub(super) fn is_repeat(&self) -> bool {
        self.is_repeat
    }

    /// Also adds [`RESENT_HEADER`], unless the header frame would then exceed `frame_limit`.
    pub(super) fn mark_repeat(&mut self, frame_limit: usize) {
        self.is_repeat = true;
        self.add_resent_header(frame_limit);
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
        let (mut publish, remaining, _unfinished) = match (std::mem::take(self), frame.kind) {
            (Self::AwaitingHeader(publish), Kind::Header) => {
                let header = Header::parse(frame.payload)?;
                header.headers().check_depth()?;
                let size = header.body_size;
                let is_large = size > frame::DEFAULT_MAX as u64;
                let unfinished =
                    is_large.then(|| unfinished.try_reserve(size).ok_or(Malformed::TooLarge)).transpose()?;
                let head = publish.len() + frame.bytes.len();
                let mut frames = Vec::with_capacity(head + size.min(MAX_PREALLOC) as usize + frame::OVERHEAD);
                frames.extend_from_slice(&publish);
                // A large body is counted as it arrives, so that a claimed size reserves nothing.
                let reserved = memory.reserve(head as u64 + OVERHEAD + if is_large { 0 } else { size });
                (Publish { frames, number: None, is_repeat: false, reserved }, size, unfinished)
            }
            (Self::Body { mut publish, remaining, _unfinished }, Kind::Body) if !frame.payload.is_empty() => {
                let size = frame.payload.len() as u64;
                let remaining =
                    remaining.checked_sub(size).ok_or(Malformed::Expected("a body no longer than its header says"))?;
                if _unfinished.is_some() {
                    publish.reserved.grow(frame.bytes.len() as u64);
                }
                (publish, remaining, _unfinished)
            }
            (empty @ Self::Body { .. }, Kind::Body) => {
                *self = empty;
                return Ok(None);
            }
            (Self::None, _) => return Err(Malformed::Expected("a method, not content")),
            (Self::AwaitingHeader(_), _) => return Err(Malformed::Expected("a header frame")),
            (Self::Body { .. }, _) => return Err(Malformed::Expected("a body frame")),
        };
        publish.frames.extend_from_slice(frame.bytes);
        if remaining == 0 {
            return Ok(Some(publish));
        }
        *self = Self::Body { publish, remaining, _unfinished };
        Ok(None)
    }
}
