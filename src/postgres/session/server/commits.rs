//! Reads a transaction's mark before its commit is sent, so that the commit can be looked up if its answer is lost.
//!
//! In a block the question travels behind a write. A write outside a block stays uncommitted until the answer is in:
//! riprap keeps back its Sync, or wraps its Query in `BEGIN` and `COMMIT`.

use super::expected::{Purpose, Sent};
use super::state::ServerState;
use crate::postgres::session::client::{Client, Obstacle};
use crate::postgres::session::request::{Attempt, Wrap};
use crate::postgres::sql::Facts;
use crate::postgres::wire::backend::Status;
use crate::postgres::wire::frontend::{self, SYNC};

/// Behind more requests than this, a loss leaves too many outcomes open for a mark to help.
const MAX_AHEAD: usize = 8;

pub struct Committer<'a> {
    client: &'a mut Client,
    server: &'a mut ServerState,
}

/// What riprap adds to a Query.
#[derive(Clone, Copy, PartialEq)]
pub enum Guard {
    None,
    /// The mark is read behind it.
    Mark,
    Wrap,
    /// Nothing more: it is the commit of a block.
    Commit,
}

impl<'a> Committer<'a> {
    #[inline]
    pub fn new(client: &'a mut Client, server: &'a mut ServerState) -> Self {
        Self { client, server }
    }

    /// Whether the messages so far end inside a block, if that is worth working out.
    fn is_inside(&self) -> Option<bool> {
        let requests = self.server.pipeline.requests();
        // A replay must not commit before it has matched, even if a reload has changed the setting.
        let is_on = self.client.state.config.resolve_commits || self.client.lost.is_some();
        let is_on = is_on && self.server.backend.is_some() && !self.server.pipeline.is_block_uncertain();
        let is_read_only = requests.front().is_some_and(|request| request.attempt == Attempt::ReadOnly);
        let inside = !self.client.transaction.is_none();
        (is_on && !is_read_only && requests.len() <= MAX_AHEAD && !self.client.transaction.is_failed())
            .then(|| requests.iter().fold(inside, |inside, request| request.flow.path(inside).inside))
    }

    fn is_alone(&self) -> bool {
        self.server.pipeline.requests().front().is_none_or(|request| !request.is_closed)
    }

    /// Whether a block with this many writes may be about to commit, going by the client's earlier ones.
    /// A wrong no costs a round trip, once.
    fn may_be_last(&self, writes: u64) -> bool {
        writes >= self.client.fewest_writes.into()
    }

    /// Decides for a Query that may write or commit. The client `has_more` requests queued behind it.
    pub fn plan_query(&mut self, facts: &Facts, has_more: bool) -> Result<Guard, Obstacle> {
        let Some(inside) = self.is_inside() else { return Ok(Guard::None) };
        if facts.is_lone_commit() {
            return self
                .before_commit(has_more, true)
                .map(|is_tracked| if is_tracked { Guard::Commit } else { Guard::None });
        } else if !facts.may_write {
            return Ok(Guard::None);
        } else if facts.flow.path(inside).inside {
            let has_snapshot = facts.flow.takes_snapshot || self.server.marks.has_snapshot();
            let marks = has_snapshot && !facts.copies_in && self.may_be_last(self.server.marks.unfinished() + 1);
            return Ok(if marks { Guard::Mark } else { Guard::None });
        }
        let requests = self.server.pipeline.requests();
        let is_shared = requests.iter().any(|request| request.may_write || (request.is_extended && !request.is_closed));
        if inside || has_more || is_shared || !facts.flow.is_plain || facts.is_external {
            return Ok(Guard::None);
        }
        // Only their answers tell for certain that the Query is outside a block.
        if !self.is_alone() && self.server.pipeline.drain() { Err(Obstacle::Wait) } else { Ok(Guard::Wrap) }
    }

    pub fn begin_wrap(&mut self, facts: &Facts) {
        self.server.pipeline.prefix(b"", "BEGIN", Purpose::Internal);
        let request = self.server.pipeline.request();
        (request.wrap, request.holds_replies) = (Some(Wrap::new(facts.statements)), true);
    }

    /// Follows a Query, whose own ReadyForQuery the client does not get. It ends at `position` in the journal.
    pub fn mark_query(&mut self, position: u64) {
        self.ask(position);
        self.server.pipeline.send(Sent::Sync, Purpose::Forward).push(SYNC);
    }

    /// The server has answered a wrapped Query, and is in this `status`. Says whether it is sent more.
    pub fn continue_wrap(&mut self, status: Status) -> bool {
        let position = self.server.pipeline.journal().end();
        if status == Status::Idle || !self.client.writer.require_match() {
            return false;
        } else if status == Status::InBlock && self.server.marks.is_due() {
            self.mark_query(position);
        } else if let Some(request) = self.server.pipeline.oldest_request() {
            request.commit_at = (status == Status::InBlock).then_some(position);
            let sql = if status == Status::InBlock { "COMMIT" } else { "ROLLBACK" };
            frontend::query(self.server.pipeline.send(Sent::Query, Purpose::EndWrap), sql.as_bytes());
        }
        self.server.pipeline.drain();
        true
    }

    /// Comes before the Sync of a request that may have written.
    pub fn before_sync(&mut self, has_more: bool) -> Result<(), Obstacle> {
        let Some(inside) = self.is_inside().filter(|_| !self.server.pipeline.request().has_failed) else {
            return Ok(());
        };
        let (position, flow, marks) =
            (self.server.pipeline.journal().end(), self.server.pipeline.request().flow, &self.server.marks);
        if inside && marks.is_due() && marks.has_snapshot() && self.may_be_last(marks.unfinished()) {
            self.ask(position);
        } else if !inside && flow.is_plain && !marks.is_external() {
            if marks.is_due() {
                self.ask(position);
                self.server.pipeline.flush();
            }
            if !has_more && self.server.marks.is_outdated() && self.server.pipeline.drain() {
                return Err(Obstacle::Wait);
            }
            self.server.pipeline.request().commit_at = Some(position);
        }
        Ok(())
    }

    /// Comes before the Query or the Execute that commits a block, and says whether riprap tracks that commit.
    pub fn before_commit(&mut self, has_more: bool, is_query: bool) -> Result<bool, Obstacle> {
        let is_mixed = |is_extended: bool, ends: bool| ends || (is_query && is_extended);
        if self.is_inside() != Some(true)
            || self.server.pipeline.open_request().is_some_and(|open| is_mixed(open.is_extended, open.flow.ends))
        {
            return Ok(false);
        }
        if self.is_alone() && !self.server.dirty.readable_settings(&self.client.state).is_empty() {
            self.server.marks.require();
        }
        // A question that fails would have the server skip the commit, which must end an aborted transaction.
        if self.is_alone() && self.server.pipeline.status() != Status::Failed && self.server.marks.is_due() {
            self.ask(self.server.pipeline.journal().end());
            self.server.pipeline.flush();
        }
        let is_ready =
            !self.server.marks.is_outdated() && self.is_alone() && self.server.pipeline.awaited_results() == 0;
        let waits = !has_more || (is_query && self.is_alone());
        if !is_ready && waits && self.server.pipeline.drain() {
            return Err(Obstacle::Wait);
        }
        if let writes @ 1.. = u8::try_from(self.server.marks.unfinished()).unwrap_or(u8::MAX) {
            let fewest = &mut self.client.fewest_writes;
            *fewest = if *fewest == 0 { writes } else { writes.min(*fewest) };
        }
        Ok(true)
    }

    fn ask(&mut self, position: u64) {
        let question = self.server.marks.ask(position, self.server.dirty.readable_settings(&self.client.state));
        self.server.pipeline.last_request().holds_replies = true;
        let sql = question.sql(self.server.backend.as_ref().is_some_and(|backend| backend.is_standby));
        self.server.statements.run_own(
            &mut self.server.pipeline,
            &sql,
            Purpose::Mark(Box::new(question)),
            self.server.dirty.ran_unreadable(),
        );
    }
}
