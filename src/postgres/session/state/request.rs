//! A request: what a client sends for one ReadyForQuery.

use crate::net::Buffer;
use crate::postgres::sql::{Facts, Flow};
use crate::postgres::wire::Frame;
use crate::postgres::wire::frontend::MAX_KEPT_SQL;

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
            Some(journal)
                if !self.flow.writes && frame.rest == 0 && journal.len() < MAX_KEPT_SQL =>
            {
                journal.push(frame.raw);
            }
            _ => self.journal = None,
        }
    }
}
