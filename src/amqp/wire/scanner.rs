//! Finds frames in a stream of bytes.
//!
//! A small frame is read in place, and copied only if it straddles two reads. A [large](frame::LARGE) body frame gets an
//! allocation of its own, into which the socket can be read directly.

use bytes::Bytes;

use super::frame::{self, HEAD, OVERHEAD};
use super::{Frame, Kind, Malformed};
use crate::net::Buffer;

/// How far to read past a large frame. That usually reaches the start of the next message's body.
pub const LOOKAHEAD: usize = 1024;

#[derive(Default)]
pub struct Scanner {
    /// The start of a small frame.
    partial: Buffer,
    /// The start of a large frame, and its whole size.
    large: Option<(Vec<u8>, usize)>,
    /// The latest scan has ended a large frame.
    expects_large: bool,
}

/// The read that costs the fewest copies. Any other is correct too.
pub enum NextRead<'a> {
    Any,
    /// At most [`LOOKAHEAD`] bytes, since a large frame is likely to follow.
    Short,
    /// Into the spare capacity of this buffer. Then scan no further input.
    Into(&'a mut Vec<u8>),
}

impl NextRead<'_> {
    #[inline]
    pub fn is_for_large_frame(&self) -> bool {
        !matches!(self, Self::Any)
    }
}

impl Scanner {
    #[inline]
    pub fn next_read(&mut self) -> NextRead<'_> {
        match &mut self.large {
            Some((bytes, _)) => NextRead::Into(bytes),
            None if self.expects_large => NextRead::Short,
            None => NextRead::Any,
        }
    }

    #[inline]
    pub fn scan(
        &mut self,
        input: &[u8],
        limit: usize,
        mut take: impl FnMut(Frame<'_>) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        self.expects_large = false;
        self.feed(input, limit, &mut take)
    }

    fn feed(
        &mut self,
        mut input: &[u8],
        limit: usize,
        take: &mut impl FnMut(Frame<'_>) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        loop {
            if let Some((bytes, size)) = &mut self.large {
                bytes.extend_from_slice(take_up_to(size.saturating_sub(bytes.len()), &mut input));
                let Some((bytes, size)) = self.large.take_if(|(bytes, size)| bytes.len() >= *size) else {
                    return Ok(());
                };
                let bytes = Bytes::from(bytes);
                take(Frame { shared: Some(&bytes), ..Frame::parse(&bytes, limit)?.ok_or(Malformed::FrameEnd)? })?;
                self.expects_large = true;
                // The lookahead is too short to hold a large frame, so this goes no deeper.
                self.feed(bytes.get(size..).unwrap_or_default(), limit, take)?;
            } else if self.partial.is_empty() {
                while let Some(frame) = Frame::parse(input, limit)?.filter(|it| !is_large(it.kind, it.payload.len())) {
                    take_up_to(frame.bytes.len(), &mut input);
                    take(frame)?;
                }
                if input.is_empty() {
                    return Ok(());
                }
                self.partial.push(take_up_to(HEAD, &mut input));
            } else {
                match frame::head(&self.partial, limit)? {
                    Some((kind, _, size)) if is_large(kind, size) => self.begin_large(size + OVERHEAD),
                    _ if input.is_empty() => return Ok(()),
                    head => {
                        let whole = head.map_or(HEAD, |(.., size)| size + OVERHEAD);
                        self.partial.push(take_up_to(whole.saturating_sub(self.partial.len()), &mut input));
                        if let Some(frame) = Frame::parse(&self.partial, limit)? {
                            take(frame)?;
                            self.partial.clear();
                        }
                    }
                }
            }
        }
    }

    fn begin_large(&mut self, size: usize) {
        let mut bytes = Vec::with_capacity(size + LOOKAHEAD);
        bytes.extend_from_slice(&self.partial);
        self.partial.clear();
        self.large = Some((bytes, size));
    }
}

/// A peer could claim a size beyond the usual `frame_max` only to have it allocated.
#[inline]
fn is_large(kind: Kind, payload: usize) -> bool {
    (frame::LARGE..=frame::DEFAULT_MAX).contains(&payload) && kind == Kind::Body
}

#[inline]
fn take_up_to<'a>(count: usize, input: &mut &'a [u8]) -> &'a [u8] {
    input.split_off(..count.min(input.len())).unwrap_or_default()
}
