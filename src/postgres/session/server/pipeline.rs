//! What is in flight on a server connection: requests, the replies that they expect, an internal query, a cancel.

use std::collections::VecDeque;
use std::mem;

use super::expected::{Expected, Purpose, Sent};
use super::journal::Journal;
use super::splice::Splice;
use crate::net::Buffer;
use crate::postgres::session::query::{InternalQuery, RunningQuery};
use crate::postgres::session::request::Request;
use crate::postgres::signal::Fault;
use crate::postgres::wire::backend::{READY, Status};
use crate::postgres::wire::frontend::{self, NO_PARAMETERS, NO_TYPES};

/// How far a client may pipeline before it has to wait for replies.
const MAX_EXPECTED: usize = 16_384;
/// Fails in every state but an aborted transaction, where it gets the 25P02 that is due.
const REFUSAL: &[u8] = b"SELECT refused_by_riprap";

#[derive(Default)]
pub struct Pipeline {
    out: Buffer,
    expected: VecDeque<Expected>,
    /// How many of the latest expected replies the server need not send until it is asked to flush.
    unflushed: usize,
    /// The client's further messages wait until no reply is expected.
    has_barrier: bool,
    /// The requests that the server has not finished, oldest first. Only the last can be open.
    requests: VecDeque<Request>,
    request_count: u64,
    journal: Journal,
    /// A finished request, whose ReadyForQuery the client gets after the internal queries.
    withheld: Option<Box<Request>>,
    query: Option<Box<RunningQuery>>,
    /// The additions to the only Query that is in flight.
    splice: Option<Box<Splice>>,
    /// The status of the server's latest ReadyForQuery.
    status: Status,
    /// The server is taking COPY data, and the client has not ended it.
    is_copying: bool,
    cancel: Cancel,
    is_tainted: bool,
    /// The server may report a block that is only an implicit transaction, which the next Sync commits.
    is_block_uncertain: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Cancel {
    /// There has been none in this transaction.
    #[default]
    None,
    /// It could hit whatever is sent now.
    InFlight,
    Ended,
}

impl Pipeline {
    /// The bytes that the driver has yet to send.
    pub fn output(&mut self) -> &mut Buffer {
        &mut self.out
    }

    pub fn backlog(&self) -> usize {
        self.out.len()
    }

    /// The memory that it holds, apart from the journal.
    #[inline]
    pub fn size(&self) -> usize {
        let queues = self.expected.len() * size_of::<Expected>() + self.requests.len() * size_of::<Request>();
        self.out.len() + queues + self.query.as_ref().map_or(0, |query| query.size())
    }

    /// Expects a reply to a message, which the caller writes to the buffer.
    #[inline]
    pub fn send(&mut self, sent: Sent, purpose: Purpose) -> &mut Buffer {
        self.expected.push_back(Expected { sent, purpose });
        self.unflushed = if sent.ends_with(READY) { 0 } else { self.unflushed + 1 };
        &mut self.out
    }

    /// Runs a statement of riprap's own ahead of the client's next message, with no Sync between them:
    /// they share a transaction, and the client's does not run if riprap's fails. Ahead of a Query
    /// that must be a block, because Postgres 18 would leave an implicit transaction open after it.
    pub fn prefix(&mut self, name: &[u8], sql: &str, purpose: Purpose) {
        self.request().is_exclusive = true;
        let out = self.send(Sent::Execute, purpose);
        frontend::parse(out, name, sql.as_bytes(), NO_TYPES);
        frontend::bind(out, name, name, NO_PARAMETERS, 0);
        frontend::execute(out, name);
    }

    /// Sends a message that fails in place of the client's, so that the server aborts the
    /// transaction and skips what follows, just as if it had raised `error` itself.
    pub fn refuse(&mut self, error: Fault, stands_alone: bool) {
        let request = self.request();
        (request.is_repeatable, request.is_exclusive) = (false, true);
        self.journal.drop_for_refusal();
        let purpose = Purpose::Refuse(Box::new(error.of_request()));
        if stands_alone {
            frontend::query(self.send(Sent::Query, purpose), REFUSAL);
        } else {
            frontend::parse(self.send(Sent::Parse, purpose), b"riprap_refusal", REFUSAL, NO_TYPES);
        }
    }

    /// Has the error of the latest message, which is made to fail, reach the client as `error`.
    pub fn replace_error(&mut self, error: Fault) {
        self.journal.drop_for_refusal();
        if let Some(expected) = self.expected.back_mut() {
            expected.purpose = Purpose::Refuse(Box::new(error));
        }
    }

    /// Has the server send its replies without waiting for a Sync.
    pub fn flush(&mut self) {
        if mem::take(&mut self.unflushed) > 0 {
            self.out.push(frontend::FLUSH);
        }
    }

    /// Holds the client's further messages until no reply is expected, and says whether any is.
    pub fn drain(&mut self) -> bool {
        self.has_barrier = !self.expected.is_empty();
        self.flush();
        self.has_barrier
    }

    /// Whether the client's next message must wait.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.has_barrier || self.cancel == Cancel::InFlight || self.withheld.is_some() || self.query.is_some()
    }

    pub fn is_full(&self) -> bool {
        self.expected.len() >= MAX_EXPECTED
    }

    /// Oldest first.
    pub fn expected(&self) -> &VecDeque<Expected> {
        &self.expected
    }

    /// Whether the replies that come now are to a message or a statement of the client's.
    #[inline]
    pub fn is_clients_turn(&self) -> bool {
        self.expected.front().is_some_and(|expected| expected.purpose.is_clients())
            && !self.splice.as_ref().is_some_and(|splice| splice.is_hidden())
    }

    pub fn set_splice(&mut self, splice: Box<Splice>) {
        self.splice = Some(splice);
    }

    /// The additions to the Query that is being answered.
    #[inline]
    pub fn splice(&mut self) -> Option<&mut Splice> {
        let is_clients = |expected: &Expected| expected.purpose.is_clients();
        self.splice.as_deref_mut().filter(|_| self.expected.front().is_some_and(is_clients))
    }

    /// Whether the server has every reason to send something.
    pub fn is_reply_due(&self) -> bool {
        self.expected.len() > self.unflushed
    }

    #[inline]
    pub fn pop_expected(&mut self) -> Option<Expected> {
        let expected = self.expected.pop_front();
        self.unflushed = self.unflushed.min(self.expected.len());
        self.has_barrier &= !self.expected.is_empty();
        expected
    }

    pub fn requests(&self) -> &VecDeque<Request> {
        &self.requests
    }

    /// The request that the client has not ended yet.
    pub fn open_request(&self) -> Option<&Request> {
        self.requests.back().filter(|request| !request.is_closed)
    }

    /// The request that the client's next message belongs to.
    #[inline]
    pub fn request(&mut self) -> &mut Request {
        if self.open_request().is_none() {
            self.open_new_request();
        }
        let last = self.requests.len() - 1;
        &mut self.requests[last]
    }

    #[inline(never)]
    fn open_new_request(&mut self) {
        self.request_count += 1;
        let (number, start) = (self.request_count, self.journal.begin_request());
        let writes = self.requests.back().map_or(0, |before| before.writes);
        self.requests.push_back(Request { number, start, writes, is_repeatable: true, ..Request::default() });
    }

    /// The latest request even if it is closed, or else a new one.
    pub fn last_request(&mut self) -> &mut Request {
        match self.requests.len() {
            0 => self.request(),
            count => &mut self.requests[count - 1],
        }
    }

    /// The requests, oldest first.
    pub fn request_list(&mut self) -> &[Request] {
        self.requests.make_contiguous()
    }

    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    pub fn journal_mut(&mut self) -> &mut Journal {
        &mut self.journal
    }

    /// Where the first unanswered request starts in the journal.
    #[inline]
    pub fn unanswered_from(&self) -> u64 {
        self.requests.front().map_or(self.journal.end(), |request| request.start)
    }

    /// How many of the oldest request's messages await replies that only a server can give.
    pub fn awaited_results(&self) -> usize {
        self.expected.iter().take_while(|it| !it.ends_request()).filter(|it| !it.is_foregone()).take(2).count()
    }

    pub fn reopen_request(&mut self) {
        self.requests.back_mut().into_iter().for_each(|request| request.is_closed = false);
    }

    /// The request that the server is answering.
    pub fn oldest_request(&mut self) -> Option<&mut Request> {
        self.requests.front_mut()
    }

    /// Takes in the ReadyForQuery of the oldest request.
    #[inline]
    pub fn finish_request(&mut self, status: Status) -> Option<Request> {
        (self.status, self.splice) = (status, None);
        self.requests.pop_front()
    }

    pub fn withhold(&mut self, request: Request) {
        self.withheld = Some(Box::new(request));
    }

    pub fn withheld(&self) -> Option<&Request> {
        self.withheld.as_deref()
    }

    pub fn take_withheld(&mut self) -> Option<Box<Request>> {
        self.withheld.take()
    }

    /// Counts the withheld request as unanswered, on a connection that is lost.
    pub fn reopen_withheld(&mut self) {
        self.query = None;
        self.withheld.take().into_iter().for_each(|request| self.requests.push_front(*request));
    }

    /// Every request that has not had its ReadyForQuery.
    pub fn take_requests(&mut self) -> Vec<Request> {
        self.withheld.take().map(|request| *request).into_iter().chain(self.requests.drain(..)).collect()
    }

    /// Sends an internal query, and says whether it has SQL, which destroys the unnamed statement and portal.
    pub fn run(&mut self, query: Box<RunningQuery>) -> bool {
        let query = self.query.insert(query).query();
        match (query, query.sql()) {
            (InternalQuery::KeepValues(messages), _) => self.out.push(messages),
            (_, sql) if sql.is_empty() => self.out.push(frontend::SYNC),
            (_, sql) => {
                frontend::query(&mut self.out, sql.as_bytes());
                return true;
            }
        }
        false
    }

    pub fn is_running_query(&self) -> bool {
        self.query.is_some()
    }

    pub fn running_query(&mut self) -> Option<&mut RunningQuery> {
        self.query.as_deref_mut()
    }

    #[inline]
    pub fn take_finished_query(&mut self) -> Option<Box<RunningQuery>> {
        self.status = self.query.as_ref()?.status()?;
        self.query.take()
    }

    /// Whether neither a request nor an internal query is running.
    pub fn is_idle(&self) -> bool {
        self.requests.is_empty() && self.query.is_none()
    }

    pub fn status(&self) -> Status {
        self.status
    }

    pub fn is_copying(&self) -> bool {
        self.is_copying
    }

    pub fn set_copying(&mut self, is_copying: bool) {
        self.is_copying = is_copying;
        self.has_barrier |= is_copying;
    }

    pub fn cancel(&self) -> Cancel {
        self.cancel
    }

    pub fn set_cancel(&mut self, cancel: Cancel) {
        self.cancel = cancel;
    }

    /// Has the connection closed when its client is done with it, because riprap is unsure of its state.
    pub fn taint(&mut self) {
        self.is_tainted = true;
    }

    /// A Query follows an Execute outside a block, with no Sync between them. Postgres 18 then leaves the transaction open.
    pub fn doubt_block(&mut self) {
        (self.is_tainted, self.is_block_uncertain) = (true, true);
    }

    pub fn is_block_uncertain(&self) -> bool {
        self.is_block_uncertain
    }

    pub fn is_tainted(&self) -> bool {
        self.is_tainted
    }

    /// Readies it for another client, and gives back the memory of a long pipeline.
    #[inline]
    pub fn reset(&mut self) {
        debug_assert!(self.is_idle() && self.expected.is_empty() && self.withheld.is_none());
        debug_assert!(self.status == Status::Idle && self.cancel != Cancel::InFlight);
        self.cancel = Cancel::None;
        self.expected.shrink_to(64);
        self.requests.shrink_to(16);
    }
}
