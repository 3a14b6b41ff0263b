//! Cuts a server's bytes into replies. Large replies stream, and runs of rows pass in one piece.

use std::mem;

use crate::net::Buffer;
use crate::postgres::session::loss::Cause;
use crate::postgres::wire::backend::{COPY_DATA, DATA_ROW};
use crate::postgres::wire::{Frame, HEADER, measure};

/// A row up to this size reaches the client whole or not at all, so that an error can follow.
const WHOLE_ROW: usize = 32 * 1024;
const WHOLE_MESSAGE: usize = 1024 * 1024;

/// What takes the replies.
pub trait ReplyHandler {
    /// Whether rows go to the client as they are.
    fn forwards_rows(&self) -> bool;
    /// Takes in a reply, or the start of a large one, and says whether it goes to the client as it is.
    fn reply(&mut self, frame: Frame<'_>) -> Result<bool, Cause>;
    /// Passes on a reply, the start of a large one, or a run of rows.
    fn forward(&mut self, bytes: &[u8]);
    fn forward_rest(&mut self, bytes: &[u8]);
}

#[derive(Default)]
pub struct ServerReader {
    /// The start of a reply that is being collected.
    partial: Buffer,
    /// How much is yet to come of a reply that is too large to collect.
    left: usize,
    /// Whether that goes to the client.
    is_forwarding: bool,
}

impl ServerReader {
    pub fn size(&self) -> usize {
        self.partial.len()
    }

    pub fn is_inside_reply(&self) -> bool {
        !self.partial.is_empty() || self.left > 0
    }

    /// Whether the client has had a part of a reply, and can be told nothing before the rest.
    pub fn is_streaming_to_client(&self) -> bool {
        self.left > 0 && self.is_forwarding
    }

    #[inline]
    pub fn read(&mut self, mut bytes: &[u8], handler: &mut impl ReplyHandler) -> Result<(), Cause> {
        // A reply that began in an earlier read is topped up, so that the rest need not be copied.
        while !self.partial.is_empty() && !bytes.is_empty() {
            let mut partial = mem::take(&mut self.partial);
            let needed = measure(&partial)?.map_or(HEADER, |(tag, length)| length.min(collected(tag, handler)));
            let (more, rest) = bytes.split_at(needed.saturating_sub(partial.len()).min(bytes.len()));
            partial.push(more);
            partial.consume(self.replies(&partial, handler)?);
            (self.partial, bytes) = (partial, rest);
        }
        let taken = self.replies(bytes, handler)?;
        self.partial.push(bytes.get(taken..).unwrap_or_default());
        Ok(())
    }

    /// Handles the replies at the start of `bytes`, and says how many bytes they took.
    fn replies(&mut self, bytes: &[u8], handler: &mut impl ReplyHandler) -> Result<usize, Cause> {
        let mut rest = bytes;
        while !rest.is_empty() {
            let is_rest = self.left > 0;
            let taken = if is_rest {
                let part = rest.get(..self.left).unwrap_or(rest);
                self.left -= part.len();
                part
            } else if let rows @ [_, ..] = rows(rest)
                && handler.forwards_rows()
            {
                self.is_forwarding = true;
                rows
            } else if let Some(frame) = Frame::first(rest, |tag| collected(tag, handler))? {
                (self.is_forwarding, self.left) = (handler.reply(frame)?, frame.rest);
                frame.raw
            } else {
                break;
            };
            if self.is_forwarding && is_rest {
                handler.forward_rest(taken);
            } else if self.is_forwarding {
                handler.forward(taken);
            }
            rest = rest.get(taken.len()..).unwrap_or_default();
        }
        Ok(bytes.len() - rest.len())
    }
}

/// How much of a reply is collected before it streams.
#[inline]
fn collected(tag: u8, handler: &impl ReplyHandler) -> usize {
    if matches!(tag, DATA_ROW | COPY_DATA) && handler.forwards_rows() { WHOLE_ROW } else { WHOLE_MESSAGE }
}

/// The run of whole rows at the start of `bytes`.
#[inline]
fn rows(bytes: &[u8]) -> &[u8] {
    let mut rest = bytes;
    while let [DATA_ROW | COPY_DATA, a, b, c, d, ..] = *rest
        && let length @ 4.. = u32::from_be_bytes([a, b, c, d])
        && let Some(after) = rest.get(1..).and_then(|rest| rest.get(length as usize..))
    {
        rest = after;
    }
    &bytes[..bytes.len() - rest.len()]
}
