//! A message that riprap keeps, and the memory that all such messages share.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// No more than this is set aside for a body before its bytes come.
pub const MAX_RESERVE: u64 = 16 << 20;

/// `max_memory`, and how much of it is in use.
pub struct Memory {
    limit: AtomicU64,
    used: AtomicU64,
}

/// A part of [`Memory`], returned when dropped.
pub struct Share {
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
    pub fn is_overdrawn(&self) -> bool {
        self.used() > self.limit()
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    /// Takes `size` bytes if they are free.
    pub fn request(self: &Arc<Self>, size: u64) -> Option<Share> {
        (self.used().saturating_add(size) <= self.limit()).then(|| self.demand(size))
    }

    /// Takes `size` bytes, even past the limit.
    pub fn demand(self: &Arc<Self>, size: u64) -> Share {
        self.used.fetch_add(size, Relaxed);
        let memory = self.clone();
        Share { memory, size }
    }
}

impl Share {
    /// Takes `size` bytes more, even past the limit.
    pub fn grow(&mut self, size: u64) {
        self.memory.used.fetch_add(size, Relaxed);
        self.size += size;
    }
}

impl Drop for Share {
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
    /// Where the last three start.
    starts: [usize; 3],
    body_size: u64,
    _share: Option<Share>,
}

impl Message {
    /// A message whose body is still to come.
    pub fn new(origin: Origin<'_>, header: &[u8], body_size: u64, share: Option<Share>) -> Self {
        let parts = [origin.exchange, origin.routing_key, header];
        let size = parts.iter().map(|part| part.len()).sum::<usize>();
        let mut bytes = Vec::with_capacity(size + body_size.min(MAX_RESERVE) as usize);
        let starts = parts.map(|part| {
            bytes.extend_from_slice(part);
            bytes.len()
        });
        Self { bytes, starts, body_size, _share: share }
    }

    pub fn extend(&mut self, body: &[u8]) {
        self.bytes.extend_from_slice(body);
    }

    pub fn is_whole(&self) -> bool {
        self.body().len() as u64 >= self.body_size
    }

    pub fn origin(&self) -> Origin<'_> {
        Origin { exchange: &self.bytes[..self.starts[0]], routing_key: &self.bytes[self.starts[0]..self.starts[1]] }
    }

    pub fn header(&self) -> &[u8] {
        &self.bytes[self.starts[1]..self.starts[2]]
    }

    pub fn body(&self) -> &[u8] {
        &self.bytes[self.starts[2]..]
    }
}
