//! A request: all that a client sends for one ReadyForQuery.

use std::time::Duration;

use crate::postgres::sql::{Begin, Facts, Flow, Pins};
use crate::postgres::wire::Frame;
use crate::postgres::wire::backend::Status;
use crate::postgres::wire::frontend::Message;

/// Plain data: what has been sent of a request, and what has been answered.
#[derive(Debug, Default)]
pub struct Request {
    pub number: u64,
    /// What the statements sent so far do to the transaction.
    pub flow: Flow,
    pub statements: u32,
    /// The pins that it ends, if it only drops session state.
    pub ended_pins: Pins,
    /// Its Sync or its Query has been sent.
    pub is_closed: bool,
    /// It has messages of the extended protocol.
    pub is_extended: bool,
    /// It has more than Parse, Describe and Close.
    pub binds: bool,
    /// The next request must wait until this one is answered.
    pub is_exclusive: bool,
    /// Some of its answer has gone to the client.
    pub has_replies: bool,
    /// One of those replies was an error.
    pub has_failed: bool,
    /// The server has confirmed a commit in it.
    pub has_committed: bool,
    /// The latest command tag was `ROLLBACK`.
    pub has_rolled_back: bool,
    /// The server has finished it, and the client is still to get a ReadyForQuery with this status.
    pub final_status: Option<Status>,
    pub attempt: Attempt,
    /// How long each statement may take, if the request changes that where riprap cannot ask the server.
    pub timeout: Option<TimeLimit>,
    /// It replaces the unnamed statement, and the server has not confirmed that.
    pub replaces_unnamed: bool,
    /// Where its messages start in the journal.
    pub start: u64,
    /// It could be sent again by itself: it has not written, been refused, or changed the client's named statements.
    pub is_repeatable: bool,
    /// It starts with a deferred `BEGIN` that has these modes.
    pub begins: Option<Begin>,
    /// It has a statement that outdates the transaction's mark.
    pub may_write: bool,
    /// How many such statements the connection had been sent by its latest message.
    pub writes: u64,
    /// Its replies reach the client together, with the ReadyForQuery.
    pub holds_replies: bool,
    pub wrap: Option<Box<Wrap>>,
    /// Where its commit is in the journal, once riprap has sent one that it could look up.
    pub commit_at: Option<u64>,
    /// It is known not to have committed.
    pub is_uncommitted: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct TimeLimit {
    /// The longest timeout that the request sets for one of its statements.
    pub own: Duration,
    /// Some statement runs under the timeout from before the request.
    pub uses_earlier: bool,
}

impl TimeLimit {
    pub const NONE: Self = Self { own: Duration::MAX, uses_earlier: false };
}

/// A Query outside a block, which riprap has put inside one of its own.
#[derive(Debug)]
pub struct Wrap {
    statements_left: u32,
    /// The server sends the last CommandComplete only once the commit has succeeded, and so does riprap.
    last_tag: Option<Box<[u8]>>,
}

impl Wrap {
    pub fn new(statements: u32) -> Box<Self> {
        Box::new(Self { statements_left: statements, last_tag: None })
    }

    /// Takes a statement's command tag, and says whether the client gets it now.
    pub fn completed(&mut self, tag: &[u8]) -> bool {
        self.statements_left = self.statements_left.saturating_sub(1);
        self.last_tag = (self.statements_left == 0).then(|| tag.into());
        self.last_tag.is_none()
    }

    pub fn take_last_tag(&mut self) -> Option<Box<[u8]>> {
        self.last_tag.take()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Attempt {
    #[default]
    First,
    Second,
    /// The second attempt at a read, inside a read-only transaction of riprap's own.
    ReadOnly,
}

impl Request {
    /// Notes the statements of a Query or an Execute.
    #[inline]
    pub fn add_statements(&mut self, facts: &Facts) {
        let cleanup = facts.cleanup().filter(|_| self.statements == 0);
        self.ended_pins = cleanup.map_or(Pins::default(), |effects| effects.ended_pins());
        self.flow = if self.flow.acts { self.flow.then(facts.flow) } else { facts.flow };
        self.statements = self.statements.saturating_add(facts.statements);
        self.binds = true;
    }

    #[inline]
    pub fn add_message(&mut self, message: Message<'_>, frame: Frame<'_>) {
        self.is_closed = message.ends_request();
        self.is_extended |= !message.stands_alone();
        self.is_repeatable &= !self.flow.writes && frame.rest == 0;
    }

    /// Whether it is known to change nothing but the session, although it has a query, such as `SELECT set_config(…)`.
    pub fn only_sets(&self) -> bool {
        self.holds_replies && !self.may_write && self.flow.is_plain && self.flow.reads
    }

    /// Whether it is just one statement that begins or ends a transaction.
    pub fn only_delimits(&self) -> bool {
        self.statements == 1 && self.flow.delimits
    }
}
