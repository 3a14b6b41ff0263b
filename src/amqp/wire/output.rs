//! The frames that wait to be written to a socket.

use std::collections::VecDeque;
use std::iter;

use bytes::{Buf, Bytes};

use super::Frame;
use crate::net::Buffer;

/// Something that frames are written to.
pub trait FrameSink {
    fn push(&mut self, bytes: &[u8]);
}

impl FrameSink for Buffer {
    #[inline]
    fn push(&mut self, bytes: &[u8]) {
        Buffer::push(self, bytes);
    }
}

/// Small frames are copied into it. A large frame is shared with the message that riprap keeps.
#[derive(Default)]
pub struct Output {
    copied: Buffer,
    /// Each follows this many more of the copied bytes.
    shared: VecDeque<(usize, Bytes)>,
    /// How many copied bytes come before the last shared frame.
    copied_before: usize,
    shared_len: usize,
}

impl FrameSink for Output {
    #[inline]
    fn push(&mut self, bytes: &[u8]) {
        self.copied.push(bytes);
    }
}

impl Output {
    #[inline]
    pub fn len(&self) -> usize {
        self.copied.len() + self.shared_len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }

    #[inline]
    pub fn push_frame(&mut self, frame: Frame<'_>) {
        match frame.shared {
            Some(shared) => self.push_shared(shared.slice_ref(frame.bytes)),
            None => self.copied.push(frame.bytes),
        }
    }

    pub fn push_shared(&mut self, bytes: Bytes) {
        self.shared_len += bytes.len();
        self.shared.push_back((self.copied.len() - self.copied_before, bytes));
        self.copied_before = self.copied.len();
    }

    #[inline]
    pub fn has_shared(&self) -> bool {
        !self.shared.is_empty()
    }

    /// All of it, in order.
    pub fn slices(&self) -> impl Iterator<Item = &[u8]> {
        let (mut before, after) = self.copied.split_at(self.copied_before);
        let shared = self.shared.iter();
        shared
            .flat_map(move |(gap, bytes)| [before.split_off(..*gap).unwrap_or_default(), bytes])
            .chain(iter::once(after))
    }

    /// Drops the first `count` bytes.
    pub fn consume(&mut self, mut count: usize) {
        while let Some((gap, bytes)) = self.shared.front_mut() {
            let (copied, shared) = (count.min(*gap), count.saturating_sub(*gap).min(bytes.len()));
            self.copied.consume(copied);
            bytes.advance(shared);
            *gap -= copied;
            self.copied_before -= copied;
            self.shared_len -= shared;
            count -= copied + shared;
            if !bytes.is_empty() {
                return;
            }
            self.shared.pop_front();
        }
        self.copied.consume(count);
    }

    /// All of it in one buffer, which takes a copy of any shared frames.
    #[inline]
    pub fn contiguous(&mut self) -> &mut Buffer {
        if self.has_shared() {
            let mut copied = Buffer::default();
            self.slices().for_each(|slice| copied.push(slice));
            *self = Self { copied, ..Self::default() };
        }
        &mut self.copied
    }
}
