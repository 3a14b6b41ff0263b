//! Finds out what a client's requests did to the session, and then lets the client go on.

use std::time::Instant;

use super::pipeline::Cancel;
use super::replies::ReplyRouter;
use super::state::ServerState;
use super::task::{Exit, Task};
use crate::postgres::session::client::{Client, RunState};
use crate::postgres::session::query::{InternalQuery, SyncedState};
use crate::postgres::session::request::Attempt;
use crate::postgres::session::surveyor::{Answer, Current};
use crate::postgres::sql::Pin;
use crate::postgres::wire::backend::Status;

pub struct AfterRequest<'a> {
    client: &'a mut Client,
    server: &'a mut ServerState,
}

impl<'a> AfterRequest<'a> {
    #[inline]
    pub fn new(client: &'a mut Client, server: &'a mut ServerState) -> Self {
        Self { client, server }
    }

    #[inline]
    pub fn next_task(mut self, now: Instant) -> Task {
        let is_idle = self.server.pipeline.status() == Status::Idle;
        if !is_idle && self.server.pipeline.withheld().is_some_and(|request| request.attempt == Attempt::ReadOnly) {
            return Task::Run(InternalQuery::CommitReadOnly);
        } else if is_idle && let Some(task) = self.end_transaction(now) {
            return task;
        }
        if let Some(request) = self.server.pipeline.take_withheld() {
            ReplyRouter::new(self.client, self.server).send_ready(&request, request.final_status.unwrap_or_default());
        }
        if !is_idle {
            return Task::Stay;
        }
        self.server.pipeline.set_cancel(Cancel::None);
        self.server.sender = None;
        self.server.leftovers.lasting().between_transactions(&self.client.state.settings);
        let has_large_statement =
            self.client.state.statements.any_verbatim() || self.server.statements.is_large_unbound();
        self.server.dirty.transaction_ended(has_large_statement, self.client);
        match self.server.drawn.kept_until(&mut self.client.state.sequences, &self.client.state.config.sequences, now) {
            _ if self.server.dirty.is_pinned(&self.client.state) => Task::Stay,
            Some(until) if self.client.run_state == RunState::Running => Task::StayUntil(until),
            _ => {
                if self.client.state.config.sequences.is_read() {
                    self.server.leftovers.reserve_if_drawn();
                }
                Task::Exit(Exit::Release)
            }
        }
    }

    /// The next of the steps that come before the client's ReadyForQuery.
    #[inline]
    fn end_transaction(&mut self, now: Instant) -> Option<Task> {
        if self.client.transaction.is_failed() {
            return Some(Task::Run(InternalQuery::FailTransaction(self.client.transaction.modes())));
        } else if let Some(bounds) = self.server.lifted_bounds.take() {
            return Some(Task::Run(InternalQuery::Command(bounds.restore_sql(|name| self.server.dirty.has_set(name)))));
        }
        if let Some(task) = self.survey(now).or_else(|| self.sync().map(Task::Run)) {
            return Some(task);
        }
        // A setting that the client has reset must get its startup value back.
        if let Some(sql) = self.server.settings.change_to(&self.client.state.settings, &self.server.defaults) {
            return Some(Task::Run(InternalQuery::ApplySettings(sql)));
        }
        let is_flushed =
            self.client.listening.as_mut().filter(|_| self.server.pipeline.withheld().is_some())?.poll_flush();
        // The session reports a gap, after the ReadyForQuery.
        let _ = self.client.deliver(is_flushed);
        (!is_flushed).then_some(Task::Stay)
    }

    /// Makes sure that the transaction's SQL was read with a current catalog.
    #[inline]
    fn survey(&mut self, now: Instant) -> Option<Task> {
        if !self.server.survey.is_due(&self.client.state.config.surveyor, now) {
            self.server.survey.passed();
        } else if !self.server.statements.is_large_unbound() {
            match self.server.survey.poll(&self.client.state, false, now) {
                Answer::Run(survey) => return Some(Task::Run(InternalQuery::Survey(survey))),
                Answer::Wait(until) => return Some(Task::StayUntil(until)),
                Answer::Current(current) => self.surveyed(current),
            }
        }
        None
    }

    /// Notes what the transaction may have done that the earlier catalog did not tell.
    fn surveyed(&mut self, current: Current) {
        self.client.follow_catalog();
        let (state, server) = (&self.client.state, &mut *self.server);
        let surveyor = &state.config.surveyor;
        if server.survey.adopt(current) {
            server.leftovers.note_unreadable(current.hazards.outlives_reset);
            // A sync would give this client whatever the new code did for the clients before it.
            if surveyor.unnoticed_since().is_some_and(|since| server.leftovers.was_shared_since(since)) {
                server.leftovers.note_unnoticed(current.hazards.outlives_reset);
            } else {
                server.dirty.note_unreadable(&[]);
            }
        }
        let unseen = server.survey.finish();
        let facts = surveyor.with_catalog(|catalog| catalog.facts_of(&unseen));
        // The names do not tell an insert from a read, so any of the tables may have drawn.
        server.leftovers.note(&facts, !unseen.is_empty());
        if let Some(effects) = &facts.effects {
            if !server.dirty.saw_error() {
                surveyor.note_missing(&effects.unseen);
            }
            server.dirty.note(effects, server.dirty.pins_of(&facts, &[], state), &[], false, state);
            if effects.runs_unreadable {
                server.dirty.note_unreadable(&[]);
            }
        }
    }

    #[inline]
    fn sync(&mut self) -> Option<InternalQuery> {
        if !self.server.statements.has_copies() && !self.server.dirty.needs_sync() {
            return None;
        }
        if self.server.dirty.ran_unreadable() {
            self.server.statements.forget_own();
        }
        let has_copies = self.server.statements.discard_copies();
        let Some(sync) = self.server.dirty.needs_sync().then(|| self.server.dirty.state_sync(&self.client.state))
        else {
            return Some(InternalQuery::Sync);
        };
        if has_copies || !sync.sql().is_empty() {
            return Some(InternalQuery::SyncState(Box::new(sync)));
        }
        self.adopt(sync.parse(&[], &self.client.state))
    }

    /// Makes what a state sync found the client's own. Gives the query that must follow, if any.
    pub fn adopt(&mut self, found: SyncedState) -> Option<InternalQuery> {
        let SyncedState { actual, wanted, mut pins, mut channels, is_incomplete } = found;
        self.client.state.replace_settings(wanted);
        self.server.leftovers.lasting().note_settings(&actual);
        self.server.settings = actual;
        let unlisten = self.client.listening.as_mut().zip(channels.as_mut()).map(|(shared, own)| shared.synced(own));
        if channels.is_some_and(|own| !own.is_empty()) {
            pins.insert(Pin::Listen);
        }
        self.server.dirty.synced(pins, self.client);
        if is_incomplete {
            self.server.pipeline.taint();
        }
        unlisten.filter(|sql| !sql.is_empty()).map(InternalQuery::Command)
    }
}
