//! Cuts the client's bytes into messages, and keeps those that must wait.

use std::mem;
use std::sync::Arc;

use crate::net::Buffer;
use crate::postgres::session::request::Request;
use crate::postgres::session::state::facts_size;
use crate::postgres::signal::Fault;
use crate::postgres::sql::{Effects, Facts, Scanner};
use crate::postgres::wire::frontend::{Message, TERMINATE};
use crate::postgres::wire::{Frame, Malformed, frames};

/// An estimate for the scanner of a large message, which keeps a bounded part of its SQL.
const SCANNER_SIZE: usize = 256 * 1024;

#[derive(Default)]
pub struct ClientReader {
    /// Bytes that have not been handled yet.
    inbox: Buffer,
    /// The message at the front of the inbox is whole, and waits for something other than the client.
    is_held: bool,
    /// The client has been probed since a message was last handled.
    is_probed: bool,
    /// The latest bytes came a while after that message.
    is_late: bool,
    /// The facts of the held message, so that it is scanned only once.
    facts: Option<Facts>,
    /// The rest of a message that is too large to collect.
    large: Option<Box<LargeMessage>>,
    skip: Skip,
    rejection: Option<Box<Rejection>>,
}

struct LargeMessage {
    left: usize,
    /// It is being sent to the server, and not discarded.
    is_streaming: bool,
    sql: Option<Box<LargeSql>>,
}

/// The SQL of a Query or a Parse, scanned as it streams past.
pub struct LargeSql {
    scanner: Scanner,
    has_ended: bool,
    /// `None` for a Query.
    statement: Option<Box<[u8]>>,
}

/// Which messages are discarded after an error.
#[derive(Clone, Copy, Default, PartialEq)]
enum Skip {
    #[default]
    None,
    /// The rule of the extended protocol.
    UntilSync,
    /// The error came while the request's first message was held, and counts as that message's.
    Request,
}

/// Errors for requests that are already in the inbox, because their wait was cancelled or refused.
struct Rejection {
    next: Fault,
    later: Option<Fault>,
}

/// What the bytes at the front of the inbox are.
pub enum Input<'a> {
    Message(Message<'a>, Frame<'a>),
    /// A Query or a function call that has had its error, and is still due its ReadyForQuery.
    Failed(Frame<'a>),
    /// A part of a large message. The last part comes with the message's SQL, if it has any.
    Part(&'a [u8], Option<Box<LargeSql>>),
    /// Nothing for the session to do.
    Handled(Step),
}

/// What became of the bytes at the front of the inbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Took(usize),
    NeedsMore,
    /// They wait for something other than the client.
    Hold,
    Terminate,
}

impl ClientReader {
    pub fn inbox(&self) -> &[u8] {
        &self.inbox
    }

    #[inline]
    pub fn size(&self) -> usize {
        let sql = self.large.as_ref().and_then(|large| large.sql.as_ref());
        self.inbox.capacity() + self.facts.as_ref().map_or(0, facts_size) + sql.map_or(0, |_| SCANNER_SIZE)
    }

    #[inline]
    pub fn trim(&mut self) {
        self.inbox.trim();
    }

    /// Takes the inbox out, so that its messages can be read while the session changes.
    pub fn take_inbox(&mut self) -> Buffer {
        mem::take(&mut self.inbox)
    }

    /// Puts `bytes` in front of the inbox.
    #[inline]
    pub fn unread(&mut self, bytes: Buffer) {
        let behind = mem::replace(&mut self.inbox, bytes);
        self.inbox.push(&behind);
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.inbox.push(bytes);
    }

    /// Notes why reading has stopped. A rejection is only for messages that were held.
    #[inline]
    pub fn stopped(&mut self, is_held: bool) {
        self.is_held = is_held;
        if !is_held {
            self.rejection = None;
        }
    }

    pub fn bytes_past_first(&self) -> usize {
        let first = Message::first(self.inbox()).ok().flatten().filter(|(_, frame)| frame.rest == 0);
        self.inbox().len() - first.map_or(0, |(_, frame)| frame.raw.len())
    }

    pub fn holds_terminate(&self) -> bool {
        self.is_held && frames(&self.inbox).any(|frame| frame.raw == TERMINATE)
    }

    pub fn is_late(&self) -> bool {
        self.is_late
    }

    pub fn set_late(&mut self, is_late: bool) {
        self.is_late = is_late;
    }

    pub fn is_probed(&self) -> bool {
        self.is_probed
    }

    pub fn set_probed(&mut self) {
        self.is_probed = true;
    }

    pub fn is_held(&self) -> bool {
        self.is_held
    }

    /// Whether the client has sent only a part of a message.
    pub fn is_inside_message(&self) -> bool {
        !self.is_held && (!self.inbox.is_empty() || self.large.is_some())
    }

    /// Whether the start of a large message has been handled, and the rest is to come.
    pub fn is_inside_large(&self) -> bool {
        self.large.is_some()
    }

    /// Whether the server has had a part of a message, and waits for the rest.
    pub fn is_streaming(&self) -> bool {
        self.large.as_ref().is_some_and(|large| large.is_streaming)
    }

    #[inline]
    pub fn next<'a>(&mut self, bytes: &'a [u8]) -> Result<Input<'a>, Malformed> {
        if self.large.is_some() {
            return Ok(self.next_part(bytes));
        }
        let Some((message, frame)) = Message::first(bytes)? else {
            return Ok(Input::Handled(Step::NeedsMore));
        };
        Ok(match (self.skip, message) {
            (Skip::None, _) | (_, Message::Sync | Message::Terminate) => Input::Message(message, frame),
            (Skip::Request, _) if message.stands_alone() => Input::Failed(frame),
            _ => {
                self.skip = Skip::UntilSync;
                Input::Handled(self.discard(frame))
            }
        })
    }

    fn next_part<'a>(&mut self, bytes: &'a [u8]) -> Input<'a> {
        let Some(large) = &mut self.large else {
            return Input::Handled(Step::NeedsMore);
        };
        let part = bytes.get(..large.left).unwrap_or(bytes);
        large.left -= part.len();
        large.sql.iter_mut().for_each(|sql| sql.feed(part));
        let is_streaming = large.is_streaming;
        let sql = self.large.take_if(|large| large.left == 0).and_then(|large| large.sql);
        if is_streaming { Input::Part(part, sql) } else { Input::Handled(Step::Took(part.len())) }
    }

    pub fn facts(&mut self, scan: impl FnOnce() -> Facts) -> Facts {
        self.facts.get_or_insert_with(scan).clone()
    }

    /// The effects among the facts that have been asked for.
    #[inline]
    pub fn effects(&self) -> Option<&Arc<Effects>> {
        self.facts.as_ref()?.effects.as_ref()
    }

    pub fn forget_facts(&mut self) {
        self.facts = None;
    }

    /// Moves past a message that has been sent. The rest of a large one will follow it.
    pub fn sent(&mut self, frame: Frame<'_>) -> Step {
        self.advance(frame, true)
    }

    /// Moves past a message that no server gets.
    pub fn discard(&mut self, frame: Frame<'_>) -> Step {
        self.advance(frame, false)
    }

    #[inline]
    fn advance(&mut self, frame: Frame<'_>, is_streaming: bool) -> Step {
        (self.facts, self.is_probed) = (None, false);
        if frame.rest > 0 {
            self.large = Some(Box::new(LargeMessage { left: frame.rest, is_streaming, sql: None }));
        }
        Step::Took(frame.raw.len())
    }

    /// Scans the SQL of the large message that has just been [sent](Self::sent), which starts with `head`.
    pub fn scan_large(&mut self, scanner: Scanner, statement: Option<&[u8]>, head: &[u8]) {
        let mut sql = LargeSql { scanner, has_ended: false, statement: statement.map(Box::from) };
        sql.feed(head);
        if let Some(large) = &mut self.large {
            large.sql = Some(Box::new(sql));
        }
    }

    /// The server connection is lost, so the rest of a large message has nowhere to go.
    pub fn stop_streaming(&mut self) {
        self.facts = None;
        if let Some(large) = &mut self.large {
            (large.is_streaming, large.sql) = (false, None);
        }
    }

    pub fn skip_until_sync(&mut self) {
        self.skip = Skip::UntilSync;
    }

    /// Discards the rest of an open `request`, which has failed.
    pub fn skip_rest_of(&mut self, request: &Request) {
        if request.is_extended {
            self.skip = Skip::UntilSync;
        } else if self.skip == Skip::None {
            self.skip = Skip::Request;
        }
    }

    pub fn stop_skipping(&mut self) {
        self.skip = Skip::None;
    }

    pub fn is_skipping(&self) -> bool {
        self.skip != Skip::None
    }

    /// Has the next statement that needs a server fail with `next`, and those behind it with `later`.
    pub fn reject(&mut self, next: Fault, later: Option<Fault>) {
        self.rejection.get_or_insert_with(|| Box::new(Rejection { next, later }));
    }

    pub fn rejection(&self) -> Option<&Fault> {
        self.rejection.as_ref().map(|rejection| &rejection.next)
    }

    pub fn take_rejection(&mut self) -> Option<Fault> {
        let Rejection { next, later } = *self.rejection.take()?;
        if let Some(later) = later {
            self.reject(later.clone(), Some(later));
        }
        Some(next)
    }
}

impl LargeSql {
    fn feed(&mut self, bytes: &[u8]) {
        if !self.has_ended {
            let end = memchr::memchr(0, bytes);
            self.scanner.feed(end.and_then(|end| bytes.get(..end)).unwrap_or(bytes));
            self.has_ended = end.is_some();
        }
    }

    /// The statement's name if this is a Parse, and the facts.
    pub fn finish(self) -> (Option<Box<[u8]>>, Facts) {
        (self.statement, self.scanner.finish())
    }
}
