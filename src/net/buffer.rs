//! A queue of bytes that holds memory only while it holds bytes.

use std::cell::RefCell;
use std::mem;
use std::ops::Deref;

/// Each thread keeps this many emptied buffers, so that busy connections do not allocate.
const SPARE_COUNT: usize = 128;
const SPARE_CAPACITY: usize = 256 * 1024;
const MAX_SLACK: usize = 2 * 1024;

thread_local! {
    static SPARES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Debug, Default)]
pub struct Buffer {
    bytes: Vec<u8>,
    start: usize,
}

impl Buffer {
    #[inline]
    pub fn push(&mut self, bytes: &[u8]) {
        if bytes.len() > self.bytes.capacity() - self.bytes.len() {
            self.make_room();
        }
        self.bytes.extend_from_slice(bytes);
    }

    /// Copies nothing if this one is empty.
    #[inline]
    pub fn append(&mut self, other: Self) {
        if self.is_empty() { *self = other } else { self.push(&other) }
    }

    fn make_room(&mut self) {
        if self.bytes.capacity() == 0 {
            self.bytes = SPARES.with_borrow_mut(Vec::pop).unwrap_or_default();
        } else if self.start >= self.len() {
            self.bytes.drain(..mem::take(&mut self.start));
        }
    }

    /// The memory that it holds.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    /// Gives back memory that it holds for bytes that have gone, or that came with a large spare buffer.
    #[inline]
    pub fn trim(&mut self) {
        if self.capacity() > MAX_SLACK && self.capacity() - MAX_SLACK > 4 * self.len() {
            *self = Self { bytes: self.to_vec(), start: 0 };
        }
    }

    /// Drops the first `count` bytes.
    #[inline]
    pub fn consume(&mut self, count: usize) {
        if count < self.len() {
            self.start += count;
        } else {
            self.clear();
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        if self.bytes.capacity() == 0 {
            return;
        }
        self.start = 0;
        let mut bytes = mem::take(&mut self.bytes);
        bytes.clear();
        // This fails only while the thread ends.
        let _ = SPARES.try_with(|spares| {
            let mut spares = spares.borrow_mut();
            if spares.len() < SPARE_COUNT && bytes.capacity() <= SPARE_CAPACITY {
                spares.push(bytes);
            }
        });
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.clear();
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.bytes.get(self.start..).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_that_is_never_empty_does_not_grow() {
        let mut buffer = Buffer::default();
        buffer.push(&[0]);
        for byte in (1..=255).cycle().take(100_000) {
            buffer.push(&[byte]);
            buffer.consume(1);
            assert_eq!(*buffer, [byte]);
        }
        assert!(buffer.bytes.capacity() < 64);
        buffer.consume(1);
        assert_eq!(buffer.bytes.capacity(), 0);
    }
}
