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
use crate::postgres::sql::{CacheInputs, Facts, LoginTriggers, mentions};
use crate::postgres::wire::backend::Status;
use crate::postgres::wire::frontend;

/// How far into a client's messages riprap looks for the name of a setting.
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
        let (hazards, has_effects) = (self.server.survey.hazards(), self.client.reader.effects().is_some());
        self.client.follow_catalog();
        // Inside a transaction, discarding plans would take its snapshot.
        if has_effects
            && let Some(facts) =
                self.client.held_facts().filter(|it| it.flow.uses_data() || !self.client.transaction.is_none())
        {
            self.server.leftovers.plans().expect_change(facts.changes, hazards.folded);
        }
        self.server.leftovers.lasting().begin(&self.client.state.settings, hazards.lasting_inputs);
        let foreign = self.server.leftovers.foreign();
        if foreign.globals
            || (foreign.temporary && self.is_about_to_mention("temp_buffers"))
            || (self.server.leftovers.lasting().are_foreign() && self.has_stale_caches())
        {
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

    fn is_about_to_mention(&self, setting: &str) -> bool {
        let inbox = self.client.reader.inbox();
        mentions(inbox.get(..LOOK_AHEAD).unwrap_or(inbox), setting)
    }

    /// It allows for what the waiting messages may change, since a later move takes a replay, which a pin rules out.
    #[cold]
    fn has_stale_caches(&mut self) -> bool {
        let facts = self.client.held_facts().unwrap_or_default();
        let mut changes = facts.changes;
        if self.is_about_to_mention("search_path") {
            changes.add(CacheInputs::SEARCH_PATH);
        }
        self.client.state.mode == Mode::Session
            || self.client.has_met_stale_caches
            || !self.server.dirty.pins_of(&facts, &[], &self.client.state).is_empty()
            || self.server.leftovers.lasting().are_stale(changes)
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
