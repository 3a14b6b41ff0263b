//! Requests: each is what a client sends for one ReadyForQuery.

use std::collections::VecDeque;
use std::ops::Deref;

use crate::net::Buffer;
use crate::postgres::sql::{Facts, Flow};
use crate::postgres::wire::Frame;
use crate::postgres::wire::frontend::MAX_KEPT_SQL;

/// How many requests of a pipeline keep their messages, to be sent again after a loss.
const MAX_JOURNALS: usize = 4;

/// Those that the server has not finished, oldest first. Only the last can be open.
#[derive(Default)]
pub struct Requests {
    queue: VecDeque<Request>,
    count: u64,
}

#[derive(Debug, Default)]
pub struct Request {
    pub number: u64,
    /// What the statements sent so far do.
    pub flow: Flow,
    pub statements: u32,
    /// Its Sync or its Query has been sent.
    pub closed: bool,
    /// It has messages of the extended protocol in it.
    pub is_extended: bool,
    /// It has more than Parse, Describe and Close in it.
    pub binds: bool,
    /// Some of its answer has gone to the client.
    pub answered: bool,
    /// That included an error.
    pub failed: bool,
    /// The server has confirmed a commit in it.
    pub has_committed: bool,
    /// The next request must wait until this one is answered.
    pub exclusive: bool,
    pub attempt: Attempt,
    /// Its messages, for as long as they might be sent again.
    pub journal: Option<Buffer>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Attempt {
    #[default]
    First,
    Second,
    /// A second one of a read, in a read-only transaction.
    Guarded,
}

impl Requests {
    /// The one that the client has not ended yet.
    #[inline]
    pub fn open(&self) -> Option<&Request> {
        self.queue.back().filter(|request| !request.closed)
    }

    #[inline]
    pub fn open_or_new(&mut self) -> &mut Request {
        if self.open().is_none() {
            self.count += 1;
            self.queue.push_back(Request {
                number: self.count,
                journal: (self.queue.len() < MAX_JOURNALS).then(Buffer::default),
                ..Request::default()
            });
        }
        let last = self.queue.len() - 1;
        &mut self.queue[last]
    }

    /// Takes the last as open again.
    pub fn reopen(&mut self) {
        if let Some(request) = self.queue.back_mut() {
            request.closed = false;
        }
    }

    /// The one that the server is answering.
    #[inline]
    pub fn oldest(&mut self) -> Option<&mut Request> {
        self.queue.front_mut()
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Request> {
        self.queue.pop_front()
    }

    pub fn take(&mut self) -> Vec<Request> {
        self.queue.drain(..).collect()
    }

    /// Gives back the memory of a long pipeline.
    pub fn shrink(&mut self) {
        self.queue.shrink_to(16);
    }
}

impl Deref for Requests {
    type Target = VecDeque<Request>;

    fn deref(&self) -> &Self::Target {
        &self.queue
    }
}

impl Request {
    pub fn runs(&mut self, facts: &Facts) {
        self.flow = self.flow.then(facts.flow);
        self.statements = self.statements.saturating_add(facts.statements);
        self.binds = true;
    }

    /// Whether it is just one statement that begins or ends a transaction.
    pub fn only_delimits(&self) -> bool {
        self.statements == 1 && self.flow.delimits
    }

    #[inline]
    pub fn record(&mut self, frame: Frame<'_>) {
        match &mut self.journal {
            Some(journal) if !self.flow.writes && frame.rest == 0 && journal.len() < MAX_KEPT_SQL => {
                journal.push(frame.raw);
            }
            _ => self.journal = None,
        }
    }
}
