//! The rows that a transaction's writes have given its client, from which a replay takes generated values.

use crate::postgres::continuity::Mark;
use crate::postgres::wire::measure;

#[derive(Default)]
pub struct SeenRows {
    /// In the order of their positions.
    entries: Vec<Entry>,
    size: usize,
    is_full: bool,
    /// The position whose latest reply is a large row, and how much of that row is yet to come.
    unfinished: Option<(u64, usize)>,
}

/// What one Query or Bind gave.
pub struct Entry {
    /// Where that message is in the journal.
    position: u64,
    /// Its DataRow and CommandComplete messages.
    replies: Vec<u8>,
    /// The first that was read after them.
    mark: Option<Mark>,
}

impl Entry {
    pub fn replies(&self) -> &[u8] {
        &self.replies
    }

    pub fn mark(&self) -> Option<&Mark> {
        self.mark.as_ref()
    }
}

impl SeenRows {
    /// One that keeps nothing, since earlier rows have been dropped.
    pub fn full() -> Self {
        Self { is_full: true, ..Self::default() }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn get(&self, position: u64) -> Option<&Entry> {
        self.entries.get(self.search(position).ok()?)
    }

    /// Keeps whole `replies` to the message at `position`, or the start of a large row. A command tag alone starts no
    /// entry, unless it `precedes_more`.
    pub fn keep(&mut self, position: u64, replies: &[u8], precedes_more: bool, limit: usize) {
        if let Err(index) = self.search(position) {
            if !precedes_more || self.is_full {
                return;
            }
            self.entries.insert(index, Entry { position, replies: Vec::new(), mark: None });
            self.size += size_of::<Entry>();
        }
        let length = measure(replies).ok().flatten().map_or(0, |(_, length)| length);
        self.append(position, replies, length, limit);
    }

    /// Takes a further part of any large reply.
    #[inline]
    pub fn keep_rest(&mut self, part: &[u8], limit: usize) {
        if let Some((position, left)) = self.unfinished {
            self.append(position, part, left, limit);
        }
    }

    pub fn marked(&mut self, mark: Mark) {
        let unmarked = self.entries.iter_mut().rev().take_while(|entry| entry.mark.is_none());
        unmarked.for_each(|entry| entry.mark = Some(mark));
    }

    /// `bytes` begin with a reply, or the rest of one, of this `length`.
    fn append(&mut self, position: u64, bytes: &[u8], length: usize, limit: usize) {
        self.unfinished = (length > bytes.len()).then(|| (position, length - bytes.len()));
        self.is_full |= self.size + bytes.len() > limit;
        let index = self.search(position).ok().filter(|_| !self.is_full);
        if let Some(entry) = index.and_then(|index| self.entries.get_mut(index)) {
            entry.replies.extend(bytes);
            entry.mark = None;
            self.size += bytes.len();
        }
    }

    fn search(&self, position: u64) -> Result<usize, usize> {
        self.entries.binary_search_by_key(&position, |entry| entry.position)
    }
}
