//! A digest of the replies that a client has been given in its transaction, and the replies that it has yet to be given.
//!
//! Notices, notifications, parameter values, table OIDs and the wording of errors are left out, since a replay may
//! differ in those.

use std::mem;

use xxhash_rust::xxh3::Xxh3Default;

use crate::net::Buffer;
use crate::postgres::wire::backend::{COPY_IN, ERROR, NOTICE, NOTIFICATION, PARAMETER_STATUS, READY, ROW_DESCRIPTION};
use crate::postgres::wire::{HEADER, Notice, Reader, measure};

/// Past this size, a request's replies are passed on as they come.
const MAX_HELD: usize = 256 * 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest {
    length: u64,
    hash: u128,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Comparison {
    /// The client has had the replies that come now, up to this digest.
    Pending(Digest),
    #[default]
    Matched,
    Diverged,
}

#[derive(Default)]
pub struct Transcript {
    hasher: Xxh3Default,
    length: u64,
    comparison: Comparison,
    /// Whether the rest of a large reply counts toward the digest.
    is_rest_compared: bool,
    hold: Hold,
    held: Buffer,
    /// The digest of the replies before those that are held.
    before_held: Digest,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Hold {
    #[default]
    Off,
    /// Until the ReadyForQuery. If they are `droppable`, a replay may give other replies in their place.
    On {
        droppable: bool,
    },
    Overflowed,
}

impl Digest {
    pub fn is_empty(self) -> bool {
        self.length == 0
    }
}

impl Transcript {
    /// A transcript that passes nothing on until it has had replies with this digest.
    pub fn expecting(digest: Digest) -> Self {
        let comparison = if digest.is_empty() { Comparison::Matched } else { Comparison::Pending(digest) };
        Self { comparison, ..Self::default() }
    }

    pub fn comparison(&self) -> Comparison {
        self.comparison
    }

    pub fn diverge(&mut self) {
        self.comparison = Comparison::Diverged;
    }

    pub fn size(&self) -> usize {
        self.held.len()
    }

    pub fn hold(&mut self, droppable: bool) {
        if self.hold != Hold::Overflowed && self.held.is_empty() {
            self.hold = Hold::On { droppable };
        }
    }

    pub fn release(&mut self, out: &mut Buffer) {
        if !self.held.is_empty() {
            out.append(mem::take(&mut self.held));
        }
    }

    /// The digest of what the client has been given, once it has been given all that a replay must repeat.
    pub fn seen(&mut self, out: &mut Buffer) -> Digest {
        if self.hold == (Hold::On { droppable: true }) && !self.held.is_empty() {
            return self.before_held;
        }
        self.release(out);
        self.digest()
    }

    /// Takes one reply, the start of a large one, or a run of rows.
    #[inline]
    pub fn reply(&mut self, bytes: &[u8], out: &mut Buffer) {
        let Ok(Some((tag, length))) = measure(bytes) else { return };
        let is_urgent = matches!(tag, NOTICE | NOTIFICATION | PARAMETER_STATUS | ERROR | COPY_IN | READY);
        self.is_rest_compared = !matches!(tag, NOTICE | NOTIFICATION | PARAMETER_STATUS | ERROR);
        if length > bytes.len() || self.held.len() + bytes.len() > MAX_HELD {
            self.hold = Hold::Overflowed;
        }
        let holds = matches!(self.hold, Hold::On { .. }) && !is_urgent;
        let was_matched = self.comparison == Comparison::Matched;
        if holds && self.held.is_empty() && self.hold == (Hold::On { droppable: true }) {
            self.before_held = match self.comparison {
                Comparison::Pending(digest) => digest,
                _ => self.digest(),
            };
        }
        let new = match tag {
            NOTICE | NOTIFICATION | PARAMETER_STATUS | ERROR | ROW_DESCRIPTION => {
                self.digest_parts(tag, bytes.get(HEADER..).unwrap_or_default());
                if was_matched { bytes } else { &[] }
            }
            _ => self.compare(bytes),
        };
        if holds {
            self.held.push(new);
        } else {
            self.release(out);
            out.push(new);
        }
        if tag == READY {
            self.hold = Hold::Off;
        }
    }

    /// Takes a further part of a large reply.
    pub fn rest(&mut self, bytes: &[u8], out: &mut Buffer) {
        if self.is_rest_compared {
            out.push(self.compare(bytes));
        } else if self.comparison == Comparison::Matched {
            out.push(bytes);
        }
    }

    /// Adds the parts of a reply that count. The client has had all of that reply or none.
    fn digest_parts(&mut self, tag: u8, body: &[u8]) {
        let was_pending = matches!(self.comparison, Comparison::Pending(_));
        let mut add = |part: &[u8]| {
            if !self.compare(part).is_empty() && was_pending {
                self.diverge();
            }
        };
        match tag {
            ERROR => {
                add(&[tag]);
                add(&Notice::parse(body).code().0);
            }
            ROW_DESCRIPTION => {
                add(&[tag]);
                let mut rest = Reader(body.get(2..).unwrap_or_default());
                while let (Some(name), Some(_table), Some(data_type)) = (rest.string(), rest.bytes(6), rest.bytes(12)) {
                    add(name);
                    add(data_type);
                }
                add(&[0]);
            }
            _ => {}
        }
    }

    /// Adds `bytes` to the digest, and gives those that are new to the client.
    #[inline]
    fn compare<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        match self.comparison {
            Comparison::Matched => {
                self.add(bytes);
                bytes
            }
            Comparison::Diverged => &[],
            Comparison::Pending(expected) => {
                let (old, new) = bytes.split_at(bytes.len().min((expected.length - self.length) as usize));
                self.add(old);
                if self.length < expected.length {
                    return &[];
                }
                self.comparison = if self.digest() == expected { Comparison::Matched } else { Comparison::Diverged };
                self.compare(new)
            }
        }
    }

    #[inline]
    fn add(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
        self.length += bytes.len() as u64;
    }

    fn digest(&self) -> Digest {
        if self.length == 0 { Digest::default() } else { Digest { length: self.length, hash: self.hasher.digest128() } }
    }
}
