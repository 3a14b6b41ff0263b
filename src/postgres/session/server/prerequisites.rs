//! Gets what a statement needs before it is sent, and notes what it may do to the session.
//!
//! A statement that has to wait comes here again, so every step can be repeated.

use std::time::Instant;

use super::bounds::LiftedBounds;
use super::dirty;
use super::expected::{Purpose, Sent};
use super::own_timeout;
use super::owner::Owner;
use super::state::ServerState;
use crate::postgres::catalog::Hazards;
use crate::postgres::continuity::generated::Step as KeepStep;
use crate::postgres::session::client::{Client, Event, Obstacle, needs_slot};
use crate::postgres::session::loss::Cause;
use crate::postgres::session::query::{InternalQuery, RunningQuery};
use crate::postgres::session::request::TimeLimit;
use crate::postgres::session::sequences::Draw;
use crate::postgres::signal::Signal;
use crate::postgres::sql::{CacheInputs, Dialect, Draws, Effects, Facts, Pin, Pins, mentions, reveals_backend_pid};
use crate::postgres::wire::backend::Status;
use crate::postgres::wire::{Notice, SqlState, frontend};

/// Discards the values that other clients drew from sequences, unless this transaction has drawn
/// one itself, which leaves a lock.
const DISCARD_FOREIGN_SEQUENCES: &str = "DO $$BEGIN IF NOT EXISTS (\
    SELECT FROM pg_catalog.pg_locks JOIN pg_catalog.pg_sequence ON seqrelid OPERATOR(pg_catalog.=) relation \
    WHERE pid OPERATOR(pg_catalog.=) pg_catalog.pg_backend_pid()) THEN DISCARD SEQUENCES; END IF; END$$";

pub struct Prerequisites<'a> {
    client: &'a mut Client,
    server: &'a mut ServerState,
}

/// The SQL of a Query or a Bind.
#[derive(Clone, Copy)]
pub struct Sql<'a> {
    pub facts: &'a Facts,
    /// `None` if it is too large to keep.
    pub text: Option<&'a [u8]>,
    /// `None` for a Query.
    pub parameters: Option<&'a [u8]>,
}

/// Whether SQL with these facts has any prerequisite, or anything to note.
#[inline]
pub fn exist(facts: &Facts) -> bool {
    facts.effects.is_some()
        || facts.creates
        || facts.draws != Draws::Nothing
        || facts.notifies
        || facts.uses_temporary
        || facts.names_backend
        || facts.fills_lasting_cache
        || !facts.changes.is_empty()
}

/// Whether the SQL, or a later statement of its transaction, may list or leave the client's channels in a way that only
/// its own connection can follow.
pub fn needs_channels(facts: &Facts, hazards: Hazards) -> bool {
    facts.effects.as_ref().is_some_and(|effects| effects.pins.contains(Pin::Listen) || effects.runs_unreadable)
        || (hazards.uses_channels && facts.flow.acts && facts.cleanup().is_none())
}

impl<'a> Prerequisites<'a> {
    #[inline]
    pub fn new(client: &'a mut Client, server: &'a mut ServerState) -> Self {
        Self { client, server }
    }

    /// Waits for everything that `sql` needs, and gives the pins that it may take.
    pub fn meet(&mut self, sql: Sql<'_>, now: Instant) -> Result<Pins, Obstacle> {
        let Sql { facts, text, parameters } = sql;
        if self.would_use_stale_caches(facts, parameters.unwrap_or_default()) {
            // Once the requests ahead have been answered, the connection may be released anyway.
            self.drain()?;
            self.client.has_met_stale_caches = true;
            self.server.leftovers.lasting().ask_to_move();
            return Err(Obstacle::Wait);
        }
        let mut pins = self.server.dirty.pins_of(facts, parameters.unwrap_or_default(), &self.client.state);
        if let Some(effects) = &facts.effects {
            if effects.reads_sequences {
                self.require_own_draws()?;
            }
            if effects.changes_channels && !self.share_channels(text, pins)? {
                pins.insert(Pin::Listen);
            }
            if effects.is_concurrent && facts.statements == 1 && self.server.lifted_bounds.is_none() {
                self.lift_bounds(now)?;
            }
        }
        if self.client.listening.is_some() && needs_channels(facts, self.server.survey.hazards()) {
            self.mirror_channels(facts, text.unwrap_or_default())?;
        }
        if needs_slot(pins, text.unwrap_or_default()) {
            self.server.dirty.reserve_pin(self.client, now)?;
        }
        if facts.notifies && !self.server.dirty.has(Pin::Listen) {
            let (state, pid) = (&self.client.state, self.server.pid);
            let new_sender = || state.config.notifications.sender(pid, state.login.pid, &state.login.waker);
            self.server.sender.get_or_insert_with(new_sender).is_ready().then_some(()).ok_or(Obstacle::Wait)?;
        }
        if let Some(listening) = &mut self.client.listening {
            listening.poll_before(facts.flow.path(true).commits)?;
        }
        if facts.effects.as_ref().is_some_and(|effects| effects.reads_sequences) {
            self.discard_foreign_sequences(parameters.is_none())?;
        }
        self.server.leftovers.plans().expect_change(facts.changes, self.server.survey.hazards().folded);
        // Discarding takes a snapshot, which must wait for a statement that would take one anyway.
        if self.server.leftovers.plans().is_discard_due() && facts.flow.uses_data() {
            self.discard_plans(parameters.is_none())?;
        }
        Ok(pins)
    }

    fn would_use_stale_caches(&mut self, facts: &Facts, parameters: &[u8]) -> bool {
        let (caches, is_failed) = (self.server.leftovers.lasting(), self.client.transaction.is_failed());
        let named = || facts.effects.as_ref().map_or(CacheInputs::NONE, |it| dirty::named_changes(it, parameters));
        caches.are_foreign() && !(is_failed && facts.statements == 1) && caches.would_be_stale(facts, named())
    }

    /// After a replay has supplied an id, `currval` and `lastval` would give another, or an error that code may catch.
    fn require_own_draws(&mut self) -> Result<(), Obstacle> {
        if self.client.lost.as_mut().is_some_and(|lost| lost.is_replaying() && !lost.allows_reading_sequences()) {
            return Err(Obstacle::Wait);
        }
        let cause = "riprap replayed it, and currval and lastval do not know the ids that it kept (generated_value)";
        if self.server.recording.has_kept_id() { Err(Signal::transaction_lost().because(cause).into()) } else { Ok(()) }
    }

    /// [`Self::meet`] and [`Self::note`] for a Query that cannot wait, because a server has most of it already.
    pub fn meet_at_once(&mut self, facts: &Facts) -> Result<(), Signal> {
        if self.would_use_stale_caches(facts, &[]) {
            self.client.has_met_stale_caches = true;
            return Err(Signal::transaction_lost().because(&Cause::StaleCaches));
        }
        let mut pins = self.server.dirty.pins_of(facts, &[], &self.client.state);
        if facts.effects.as_ref().is_some_and(|effects| effects.changes_channels) {
            pins.insert(Pin::Listen);
        }
        if !pins.is_empty() {
            self.server.dirty.reserve_pin_at_once(&self.client.state)?;
        }
        self.note(Sql { facts, text: None, parameters: None }, pins, false);
        Ok(())
    }

    /// Notes that `sql` is being sent. `is_restored` says that riprap follows its resets with the startup values.
    pub fn note(&mut self, sql: Sql<'_>, pins: Pins, is_restored: bool) {
        let dialect = || self.client.state.reported.dialect();
        if sql.facts.names_backend && sql.text.is_none_or(|text| reveals_backend_pid(text, dialect())) {
            self.server.owner = Owner::of(self.client);
        }
        let (facts, parameters, state) = (sql.facts, sql.parameters.unwrap_or_default(), &mut self.client.state);
        self.server.leftovers.note(facts, pins.contains(Pin::TemporaryObject));
        self.server.drawn.note_draw(Draw::of(facts, !self.client.transaction.is_none()));
        if facts.effects.is_none() && pins.is_empty() {
            return;
        }
        let none = Effects::default();
        let effects = facts.effects.as_deref().unwrap_or(&none);
        if effects.reads_sequences {
            self.server.drawn.note_read(&mut state.sequences, &state.config.sequences);
        }
        self.server.pipeline.request().is_exclusive |=
            self.server.dirty.note(effects, pins, parameters, is_restored, state);
        let overrides = self.server.dirty.overrides();
        self.server.leftovers.plans().expect_change(overrides.changes, self.server.survey.hazards().folded);
        self.server.leftovers.note_change(overrides.changes);
        if overrides.parser {
            self.server.leftovers.plans().note_change(CacheInputs::FORMATS);
        }
        // No survey sees the code that a transaction defines, until it commits.
        if !self.server.survey.note(effects, &state.config.surveyor) || effects.runs_unreadable || effects.defines_code
        {
            let texts = [sql.text.unwrap_or_default(), parameters];
            self.server.dirty.note_unreadable(&texts);
            // No reset undoes a random seed.
            self.server.leftovers.note_unreadable(texts.iter().any(|text| mentions(text, "setseed")));
            // Even a read-only transaction would not keep such code from having its effects twice.
            self.server.pipeline.request().is_repeatable = false;
        }
        self.client.events.extend(effects.exclusive_databases.iter().cloned().map(Event::CloseIdle));
    }

    /// In a replay: the SQL that supplies the generated values which the client saw, if the statement needs any.
    #[cold]
    pub fn keep_values(
        &mut self,
        remaining: usize,
        sql: (&[u8], Dialect),
        binding: (&[u8], Option<&[u8]>),
    ) -> Result<Option<Vec<u8>>, Obstacle> {
        if !self.client.lost.as_ref().is_some_and(|lost| lost.has_rows(remaining)) {
            return Ok(None);
        }
        self.drain()?;
        // Outside a block, the Sync of an internal query would commit the statements before it.
        let (inside, open) = (!self.client.transaction.is_none(), self.server.pipeline.open_request());
        let is_safe = open.is_none_or(|open| !open.flow.acts || open.flow.path(inside).inside);
        match self.client.lost.as_mut().filter(|_| is_safe).map(|lost| lost.keep_values(remaining, sql, binding)) {
            None => return Ok(None),
            Some(KeepStep::Send(sql)) => return Ok(sql),
            Some(KeepStep::GiveUp(_)) => {}
            Some(KeepStep::Run(messages)) => {
                self.server.pipeline.run(RunningQuery::new(InternalQuery::KeepValues(messages)));
                self.server.statements.forget_unnamed();
            }
        }
        Err(Obstacle::Wait)
    }

    /// Asks for a `statement_timeout` that may have changed, so that the answer arrives before the statement begins.
    #[inline]
    pub fn ask_timeout(&mut self, facts: &Facts, is_query: bool) -> Result<(), Obstacle> {
        // A commit is not under that timeout.
        let is_needed =
            self.server.dirty.overrides().query_timeout && facts.flow.uses_data() && !facts.is_lone_commit();
        if is_needed { self.show_timeout(facts, is_query) } else { Ok(()) }
    }

    #[cold]
    fn show_timeout(&mut self, facts: &Facts, is_query: bool) -> Result<(), Obstacle> {
        let is_alone = self.server.pipeline.requests().iter().all(|request| !request.is_closed);
        let is_first = is_alone && self.client.transaction.is_none() && !self.server.pipeline.request().is_extended;
        if is_query || (is_first && !self.server.statements.is_large_unbound()) {
            self.server.pipeline.request();
            frontend::query(self.server.pipeline.send(Sent::Query, Purpose::ShowTimeout), own_timeout::SHOW.as_bytes());
            self.server.statements.forget_unnamed();
        } else if facts.flow.is_plain || (is_alone && self.server.pipeline.status() != Status::Failed && !is_first) {
            // It begins a transaction, so no internal Query may follow before the Sync.
            self.server.pipeline.request().binds = true;
            self.server.statements.run_own(
                &mut self.server.pipeline,
                own_timeout::SHOW,
                Purpose::ShowTimeout,
                self.server.dirty.ran_unreadable(),
            );
            self.server.pipeline.flush();
        } else {
            // It may be the rollback of an aborted transaction, which a failed `SHOW` would have the server skip.
            if !is_alone {
                self.drain()?;
            }
            self.server.pipeline.request().timeout = is_first.then_some(TimeLimit::NONE);
            return Ok(());
        }
        self.server.dirty.asking_timeout();
        Ok(())
    }

    fn drain(&mut self) -> Result<(), Obstacle> {
        if self.server.pipeline.drain() { Err(Obstacle::Wait) } else { Ok(()) }
    }

    /// Says whether the shared connection has taken all the channels.
    fn share_channels(&mut self, text: Option<&[u8]>, pins: Pins) -> Result<bool, Obstacle> {
        // The shared connection takes a pin slot, and must not compete with this client for the last one.
        let state = &self.client.state;
        let has_last_slot = !self.server.dirty.lacks_slot(state) && !state.config.pins.has_room();
        let competes = self.client.listening.is_none() && (has_last_slot || !pins.is_empty());
        text.map_or(Ok(false), |text| self.client.share_channels(text, competes || self.server.dirty.has(Pin::Listen)))
    }

    fn mirror_channels(&mut self, facts: &Facts, text: &[u8]) -> Result<(), Obstacle> {
        if self.client.listening.as_ref().is_none_or(|listening| listening.is_mirrored()) {
            return Ok(());
        } else if !self.is_between_transactions()? {
            let message = "riprap can list a client's channels, or leave them from a DO block, only in the first \
                statement of a transaction";
            let leaves = facts.effects.as_ref().is_some_and(|it| it.pins.contains(Pin::Listen) && it.unpins);
            let is_refused = mentions(text, "pg_listening_channels") || (leaves && mentions(text, "unlisten"));
            let error = Notice::error(SqlState::FEATURE_NOT_SUPPORTED, message);
            return if is_refused { Err(error.into()) } else { Ok(()) };
        }
        self.server.dirty.may_listen();
        let sql = self.client.listening.as_mut().map(|listening| listening.mirror());
        self.run(InternalQuery::Command(sql.unwrap_or_default()))
    }

    fn lift_bounds(&mut self, now: Instant) -> Result<(), Obstacle> {
        let bounds = LiftedBounds::new(&self.client.state, now);
        if !self.is_between_transactions()? {
            return Ok(());
        }
        let sql = self.server.lifted_bounds.insert(bounds).lift_sql();
        self.server.pipeline.request().is_exclusive = true;
        self.run(InternalQuery::Command(sql))
    }

    pub fn discard_foreign_sequences(&mut self, is_before_query: bool) -> Result<(), Obstacle> {
        if !self.server.leftovers.foreign().sequences {
            return Ok(());
        } else if self.is_between_transactions()? {
            return self.run(InternalQuery::DiscardSequences);
        }
        self.prefix(DISCARD_FOREIGN_SEQUENCES, Purpose::DiscardSequences, is_before_query);
        Ok(())
    }

    fn discard_plans(&mut self, is_before_query: bool) -> Result<(), Obstacle> {
        if self.is_between_transactions()? {
            return self.run(InternalQuery::DiscardPlans);
        } else if self.server.pipeline.status() != Status::Failed {
            self.prefix(&InternalQuery::DiscardPlans.sql(), Purpose::DiscardPlans, is_before_query);
        }
        Ok(())
    }

    /// Runs `sql` in the client's transaction, ahead of its message.
    fn prefix(&mut self, sql: &str, purpose: Purpose, is_before_query: bool) {
        if is_before_query && self.client.transaction.is_none() {
            self.server.pipeline.doubt_block();
        }
        self.server.pipeline.prefix(&self.server.statements.temporary_name(), sql, purpose);
    }

    /// Waits for the replies so far, and says whether an internal query can run ahead of the client's message.
    fn is_between_transactions(&mut self) -> Result<bool, Obstacle> {
        self.drain()?;
        Ok(self.client.transaction.is_none() && !self.server.pipeline.request().binds)
    }

    fn run(&mut self, query: InternalQuery) -> Result<(), Obstacle> {
        self.server.statements.forget_unnamed();
        self.server.pipeline.run(RunningQuery::new(query));
        Err(Obstacle::Wait)
    }
}
