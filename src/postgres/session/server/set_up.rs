//! Makes a connection the client's, and then opens the request that has waited for it.

use std::time::Instant;

use super::expected::{Purpose, Sent};
use super::leftovers::Kinds;
use super::prerequisites::needs_channels;
use super::state::ServerState;
use super::task::{Exit, Task};
use crate::config::Mode;
use crate::postgres::session::checkout::CloseReason;
use crate::postgres::session::client::Client;
use crate::postgres::session::loss::{Goal, Recovery};
use crate::postgres::session::query::{self, InternalQuery};
use crate::postgres::session::request::Attempt;
use crate::postgres::session::sequences::Draw;
use crate::postgres::session::surveyor::Answer;
use crate::postgres::sql::{CacheInputs, Facts, Kind, LoginTriggers, mentions};
use crate::postgres::wire::backend::Status;
use crate::postgres::wire::frontend;

/// How far into a client's messages riprap looks for a `SET temp_buffers`.
const LOOK_AHEAD: usize = 1024;

pub struct SetUp<'a> {
    client: &'a mut Client,
    server: &'a mut ServerState,
}

impl<'a> SetUp<'a> {
    #[inline]
    pub fn new(client: &'a mut Client, server: &'a mut ServerState) -> Self {
        Self { client, server }
    }

    #[inline]
    pub fn next_task(mut self, now: Instant) -> Task {
        let is_idle = self.server.pipeline.status() == Status::Idle;
        if self.client.writer.is_closed() || self.client.reader.rejection().is_some() {
            return if is_idle { self.leave() } else { Task::Run(InternalQuery::Rollback) };
        }
        if is_idle && let Some(task) = self.remove_foreign_state(now).or_else(|| self.apply_state()) {
            return task;
        }
        let recovery = self.server.checkout.as_ref().and_then(|checkout| checkout.recovery.as_deref());
        if let Some(check) = recovery.and_then(Recovery::pending_check) {
            return Task::Run(InternalQuery::CheckRead(Box::new(check.clone())));
        } else if let Some(signal) = recovery.and_then(|recovery| recovery.objection(&self.server.server_start)) {
            return Task::Exit(Exit::Reject(signal));
        } else if self.client.transaction.is_failed() && is_idle {
            return Task::Run(InternalQuery::FailTransaction(self.client.transaction.modes()));
        }
        let attempt = match recovery.map(Recovery::goal) {
            None => Attempt::First,
            Some(Goal::RepeatRead) => Attempt::ReadOnly,
            Some(_) => Attempt::Second,
        };
        if let Some(mut lost) = self.client.lost.take() {
            let replays = lost.start(self.server.backend.as_ref(), self.client);
            self.client.lost = Some(lost);
            if !replays {
                return self.leave();
            }
            // If its `BEGIN` failed, the requests behind it would commit one by one.
            self.server.pipeline.request().is_exclusive = true;
        }
        (self.server.checkout, self.server.last_activity, self.server.pipeline.request().attempt) =
            (None, now, attempt);
        self.server.leftovers.plans().note(&self.client.state.settings);
        self.begin(attempt, is_idle);
        Task::Stay
    }

    fn leave(&self) -> Task {
        Task::Exit(if self.server.dirty.is_clean() { Exit::Release } else { Exit::Close(CloseReason::Unusable) })
    }

    #[inline]
    fn remove_foreign_state(&mut self, now: Instant) -> Option<Task> {
        if self.server.owner.excludes(self.client.state.login.id) {
            return self.server.checkout.take().map(|checkout| Task::Exit(Exit::Replace(Box::new(checkout))));
        }
        if self.server.survey.needs_renewal(&self.client.state.config.surveyor, now) {
            match self.server.survey.poll(&self.client.state, true, now) {
                Answer::Run(survey) => return Some(Task::Run(InternalQuery::Survey(survey))),
                Answer::Wait(until) => return Some(Task::StayUntil(until)),
                Answer::Current(current) => {
                    if self.server.survey.adopt(current) {
                        self.server.leftovers.note_unnoticed(current.hazards.outlives_reset);
                    }
                }
            }
        }
        self.client.follow_catalog();
        let hazards = self.server.survey.hazards();
        self.server.leftovers.lasting().begin(&self.client.state.settings, hazards.lasting_inputs);
        let has_stale_caches = (self.server.leftovers.lasting().are_foreign()
            || self.client.reader.effects().is_some())
            && self.expect_changes();
        let (foreign, inbox) = (self.server.leftovers.foreign(), self.client.reader.inbox());
        let sets_buffers = || mentions(inbox.get(..LOOK_AHEAD).unwrap_or(inbox), "temp_buffers");
        if foreign.globals || has_stale_caches || (foreign.temporary && sets_buffers()) {
            return self.server.checkout.take().map(|checkout| Task::Exit(Exit::Replace(Box::new(checkout))));
        }
        let (plans, wanted) = (self.server.leftovers.plans(), &self.client.state.settings);
        let has_stale_plans = plans.is_discard_due() || plans.are_stale(hazards.folded, &self.server.settings, wanted);
        Some(Task::Run(match foreign {
            Kinds { unnoticed: true, .. } => InternalQuery::DiscardAll,
            _ if has_stale_plans => InternalQuery::DiscardPlans,
            Kinds { settings: true, .. } => InternalQuery::ResetAll,
            _ => return None,
        }))
    }

    /// Looks at what the waiting message may change, since that is harder to allow for once its transaction has begun.
    /// Says whether the client needs another connection.
    fn expect_changes(&mut self) -> bool {
        let is_outside = self.client.transaction.is_none();
        let facts = self.client.held_facts().filter(|facts| !is_outside || facts.lone() != Some(Kind::Session));
        let changes = facts.map_or(CacheInputs::NONE, |facts| facts.changes);
        self.server.leftovers.plans().expect_change(changes, self.server.survey.hazards().folded);
        // A client in session mode could not move later.
        let changes = if self.client.state.mode == Mode::Session { CacheInputs::ALL } else { changes };
        self.server.leftovers.lasting().are_stale(changes)
    }

    #[inline]
    fn apply_state(&mut self) -> Option<Task> {
        if let Some(sql) = self.server.settings.change_to(&self.client.state.settings, &self.server.defaults) {
            if self.server.survey.hazards().outlives_reset && self.overrides_login_trigger() {
                self.server.leftovers.note_unreadable(true);
            }
            return Some(Task::Run(InternalQuery::ApplySettings(sql)));
        }
        self.client.listening.as_ref().filter(|listening| !listening.is_mirrored())?;
        self.client.held_facts().filter(|facts| needs_channels(facts, self.server.survey.hazards()))?;
        self.server.dirty.may_listen();
        Some(Task::Run(InternalQuery::Command(self.client.listening.as_mut()?.mirror())))
    }

    fn overrides_login_trigger(&self) -> bool {
        let state = &self.client.state;
        let overrides = |triggers: LoginTriggers<'_>| state.settings.iter().any(|(name, _)| triggers.may_set(name));
        state.config.surveyor.with_catalog(|catalog| catalog.login_triggers().is_some_and(overrides))
    }

    /// Sends what goes ahead of the client's first message, in the same write.
    #[inline]
    fn begin(&mut self, attempt: Attempt, is_idle: bool) {
        // In the client's own transaction it would take the snapshot, which must wait for the client's first query.
        if self.server.leftovers.foreign().sequences && is_idle && self.may_read_sequences() {
            frontend::query(self.server.pipeline.send(Sent::Query, Purpose::DiscardSequences), b"DISCARD SEQUENCES");
            self.server.statements.forget_unnamed();
        }
        if self.client.transaction.is_deferred() {
            self.server.pipeline.request().begins = Some(self.client.transaction.modes());
            self.client.transaction.update(Status::InBlock);
            self.prefix(&query::begin(self.client.transaction.modes()), Purpose::Begin);
        } else if attempt == Attempt::ReadOnly {
            self.prefix("BEGIN READ ONLY", Purpose::Internal);
        }
    }

    /// Whether `lastval()` may be called before the connection is released. Once the client has drawn a value, it is too
    /// late to discard the others.
    fn may_read_sequences(&mut self) -> bool {
        let keeps = |facts: Facts| {
            Draw::of(&facts, false) > Some(Draw::Returned) || facts.flow.delimits || facts.effects.is_some()
        };
        self.client.state.config.sequences.is_read()
            || !self.client.transaction.is_none()
            || self.client.held_facts().is_some_and(keeps)
    }

    #[inline]
    fn prefix(&mut self, sql: &str, purpose: Purpose) {
        self.server.pipeline.prefix(b"", sql, purpose);
        self.server.statements.forget_unnamed();
    }
}
