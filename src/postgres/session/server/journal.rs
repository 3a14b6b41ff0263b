//! The client's messages, from the start of its oldest unfinished transaction, so that they can be sent again.

use std::ops::Range;

use crate::net::Buffer;
use crate::postgres::continuity::Hindrance;
use crate::postgres::session::state::SessionState;

/// A position counts every byte that the connection's clients have sent, kept or not.
#[derive(Default)]
pub struct Journal {
    bytes: Buffer,
    end: u64,
    /// The latest request is incomplete here, so the rest of it is not worth keeping.
    is_dropping: bool,
    was_dropped_for_refusal: bool,
}

impl Journal {
    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    fn start(&self) -> u64 {
        self.end - self.bytes.len() as u64
    }

    /// Gives the position of a new request.
    #[inline]
    pub fn begin_request(&mut self) -> u64 {
        self.is_dropping = false;
        self.end
    }

    #[inline]
    pub fn push(&mut self, bytes: &[u8], state: &SessionState) {
        /// A journal of this size is kept even when memory is short.
        const SMALL: usize = 4 * 1024;
        let size = self.bytes.len() + bytes.len();
        self.end += bytes.len() as u64;
        let fits = size <= state.config.max_journal && (size <= SMALL || state.login.memory.has_room_for(bytes.len()));
        match (self.is_dropping, fits) {
            (true, _) => {}
            (_, true) => self.bytes.push(bytes),
            (_, false) => self.drop_all(),
        }
    }

    pub fn drop_all(&mut self) {
        self.bytes.clear();
        (self.is_dropping, self.was_dropped_for_refusal) = (true, false);
    }

    /// riprap has refused the latest message. A replay would run it, and it may commit.
    pub fn drop_for_refusal(&mut self) {
        self.drop_all();
        self.was_dropped_for_refusal = true;
    }

    /// Why a transaction whose messages are missing cannot be replayed.
    pub fn why_dropped(&self) -> Hindrance {
        if self.was_dropped_for_refusal { Hindrance::Interrupted } else { Hindrance::TooLarge }
    }

    #[inline]
    pub fn drop_before(&mut self, position: u64) {
        self.bytes.consume(position.saturating_sub(self.start()) as usize);
    }

    /// The messages in `range`, unless some have been dropped.
    pub fn get(&self, range: Range<u64>) -> Option<&[u8]> {
        let offset = |position: u64| Some(position.checked_sub(self.start())? as usize);
        self.bytes.get(offset(range.start)?..offset(range.end)?)
    }

    pub fn since(&self, position: u64) -> Option<&[u8]> {
        self.get(position..self.end)
    }
}
