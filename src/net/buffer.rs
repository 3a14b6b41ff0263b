//! A queue of bytes that holds memory only while it holds bytes.

use std::cell::RefCell;
use std::mem;
use std::ops::Deref;

/// Each thread keeps this many emptied buffers, so that busy connections do not allocate.
const SPARE_COUNT: usize = 128;
const SPARE_CAPACITY: usize = 256 * 1024;
/// The capacity of all a thread's spare buffers together.
const SPARE_BYTES: usize = 8 * 1024 * 1024;
/// Unused capacity that is not worth giving back.
const MAX_SLACK: usize = 2 * 1024;
/// One in this many buffers that were too large for their use is freed. Otherwise rare large uses would in time make
/// every spare large.
const FREE_OVERSIZED_EVERY: u32 = 256;

thread_local! {
    static SPARES: RefCell<Spares> = const { RefCell::new(Spares { buffers: Vec::new(), capacity: 0, oversized: 0 }) };
}

struct Spares {
    buffers: Vec<Vec<u8>>,
    capacity: usize,
    /// How many of the buffers that were offered had been too large for their use.
    oversized: u32,
}

impl Spares {
    #[inline]
    fn take(&mut self) -> Vec<u8> {
        self.buffers.pop().inspect(|bytes| self.capacity -= bytes.capacity()).unwrap_or_default()
    }

    #[inline]
    fn offer(&mut self, mut bytes: Vec<u8>) {
        if is_oversized(bytes.capacity(), bytes.len()) {
            self.oversized = self.oversized.wrapping_add(1);
            if self.oversized.is_multiple_of(FREE_OVERSIZED_EVERY) {
                return;
            }
        }
        bytes.clear();
        let capacity = self.capacity + bytes.capacity();
        if self.buffers.len() < SPARE_COUNT && bytes.capacity() <= SPARE_CAPACITY && capacity <= SPARE_BYTES {
            self.capacity = capacity;
            self.buffers.push(bytes);
        }
    }
}

#[inline]
fn is_oversized(capacity: usize, used: usize) -> bool {
    capacity > MAX_SLACK && capacity - MAX_SLACK > 4 * used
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
            self.bytes = SPARES.with_borrow_mut(Spares::take);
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
        if is_oversized(self.capacity(), self.len()) {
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
        let bytes = mem::take(&mut self.bytes);
        // This fails only while the thread ends.
        let _ = SPARES.try_with(|spares| spares.borrow_mut().offer(bytes));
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

    #[test]
    fn rare_large_uses_do_not_make_the_spares_grow() {
        let mut rng = fastrand::Rng::with_seed(0);
        for round in 0..10_000 {
            let mut buffers: Vec<Buffer> = (0..8).map(|_| Buffer::default()).collect();
            buffers.iter_mut().for_each(|buffer| buffer.push(b"small"));
            if round % 1000 == 0 {
                buffers[0].push(&vec![0; SPARE_CAPACITY / 2]);
            }
            rng.shuffle(&mut buffers);
        }
        assert!(SPARES.with_borrow(|spares| spares.capacity) < 8 * MAX_SLACK);
    }

    #[test]
    fn neither_the_spares_nor_a_trimmed_buffer_keep_the_memory_of_a_burst() {
        let mut buffers: Vec<Buffer> = (0..SPARE_COUNT).map(|_| Buffer::default()).collect();
        buffers.iter_mut().for_each(|buffer| buffer.push(&vec![0; SPARE_CAPACITY]));
        drop(buffers);
        assert_eq!(SPARES.with_borrow(|spares| spares.buffers.len()), SPARE_BYTES / SPARE_CAPACITY);
        let mut buffer = Buffer::default();
        buffer.push(b"x");
        assert_eq!(buffer.capacity(), SPARE_CAPACITY);
        buffer.trim();
        assert_eq!((&*buffer, buffer.capacity()), (&b"x"[..], 1));
    }
}
