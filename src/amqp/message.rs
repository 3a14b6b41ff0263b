//! A message that riprap stores, and the memory budget for all such messages.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;

use super::wire::{Frame, frame};

/// The most that is allocated for a body before it arrives.
pub const MAX_PREALLOC: u64 = 16 << 20;

/// `max_memory`, and how much of it is in use.
pub struct Memory {
    limit: AtomicU64,
    used: AtomicU64,
}

/// A part of [`Memory`], returned when dropped.
pub struct Reservation {
    memory: Arc<Memory>,
    size: u64,
}

impl Memory {
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit: limit.into(), used: 0.into() })
    }

    pub fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    pub fn set_limit(&self, limit: u64) {
        self.limit.store(limit, Relaxed);
    }

    #[inline]
    pub fn is_over_limit(&self) -> bool {
        self.used() > self.limit()
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    pub fn free(&self) -> u64 {
        self.limit().saturating_sub(self.used())
    }

    /// Fails if it would exceed the limit.
    pub fn try_reserve(self: &Arc<Self>, size: u64) -> Option<Reservation> {
        (self.used().saturating_add(size) <= self.limit()).then(|| self.reserve(size))
    }

    /// May exceed the limit.
    pub fn reserve(self: &Arc<Self>, size: u64) -> Reservation {
        self.used.fetch_add(size, Relaxed);
        Reservation { memory: self.clone(), size }
    }
}

impl Reservation {
    /// May exceed the limit.
    pub fn grow(&mut self, size: u64) {
        self.memory.used.fetch_add(size, Relaxed);
        self.size += size;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.memory.used.fetch_sub(self.size, Relaxed);
    }
}

/// Where a message was published to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin<'a> {
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
}

pub struct Message {
    /// The exchange, the routing key, the header frame's payload and the body, in one allocation.
    bytes: Vec<u8>,
    /// The offsets of the last three.
    starts: [usize; 3],
    /// The body instead, if it came in one large frame.
    shared_body: Option<Bytes>,
    body_size: u64,
    _reserved: Option<Reservation>,
}

impl Message {
    /// A message whose body is still to come.
    pub fn new(origin: Origin<'_>, header: &[u8], body_size: u64, reserved: Option<Reservation>) -> Self {
        let parts = [origin.exchange, origin.routing_key, header];
        let size = parts.iter().map(|part| part.len()).sum::<usize>();
        let mut bytes = Vec::with_capacity(size + if body_size < frame::LARGE as u64 { body_size as usize } else { 0 });
        let starts = parts.map(|part| {
            bytes.extend_from_slice(part);
            bytes.len()
        });
        Self { bytes, starts, shared_body: None, body_size, _reserved: reserved }
    }

    /// A copy with another header frame. It does not count against `max_memory`.
    pub fn with_header(&self, header: &[u8]) -> Self {
        let mut copy = Self::new(self.origin(), header, self.body().len() as u64, None);
        copy.extend(self.body());
        copy
    }

    pub fn set_header(&mut self, header: &[u8]) {
        self.bytes.splice(self.starts[1]..self.starts[2], header.iter().copied());
        self.starts[2] = self.starts[1] + header.len();
    }

    pub fn extend(&mut self, body: &[u8]) {
        if self.body().is_empty() {
            self.bytes.reserve_exact(self.body_size.min(MAX_PREALLOC) as usize);
        }
        self.bytes.extend_from_slice(body);
    }

    #[inline]
    pub fn add_frame(&mut self, frame: Frame<'_>) {
        match frame.shared.filter(|_| frame.payload.len() as u64 == self.body_size) {
            Some(shared) => self.shared_body = Some(shared.slice_ref(frame.payload)),
            None => self.extend(frame.payload),
        }
    }

    pub fn is_complete(&self) -> bool {
        self.body().len() as u64 >= self.body_size
    }

    pub fn origin(&self) -> Origin<'_> {
        Origin { exchange: &self.bytes[..self.starts[0]], routing_key: &self.bytes[self.starts[0]..self.starts[1]] }
    }

    pub fn header(&self) -> &[u8] {
        &self.bytes[self.starts[1]..self.starts[2]]
    }

    pub fn body(&self) -> &[u8] {
        self.shared_body.as_deref().unwrap_or(&self.bytes[self.starts[2]..])
    }
}
