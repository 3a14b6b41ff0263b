//! Runs the internal queries around a client's requests. [`SetUp`] asks for those before the first, and
//! [`AfterRequest`] for those after a transaction. The rest clean up when the client is gone.

use std::time::Instant;

use super::after_request::AfterRequest;
use super::dirty::DirtyState;
use super::pipeline::Cancel;
use super::set_up::SetUp;
use super::state::ServerState;
use super::task::{Exit, Task};
use crate::config::Mode;
use crate::postgres::session::checkout::CloseReason;
use crate::postgres::session::client::{Client, Event, RunState};
use crate::postgres::session::loss::Cause;
use crate::postgres::session::query::{InternalQuery, ReadCheck, RunningQuery};
use crate::postgres::session::state::ROLE;
use crate::postgres::session::surveyor::Outcome;
use crate::postgres::signal::{Fault, Signal};
use crate::postgres::sql::Pin;
use crate::postgres::wire::Malformed;
use crate::postgres::wire::backend::Status;

/// State that no statement removes.
const PERMANENT: [Pin; 4] = [Pin::Load, Pin::Function, Pin::ServerCode, Pin::Replication];

pub struct Lifecycle<'a> {
    client: &'a mut Client,
    server: &'a mut ServerState,
    now: Instant,
}

impl<'a> Lifecycle<'a> {
    #[inline]
    pub fn new(client: &'a mut Client, server: &'a mut ServerState, now: Instant) -> Self {
        Self { client, server, now }
    }

    /// Takes the next step once nothing is in flight: an internal query, a ReadyForQuery or an exit.
    #[inline]
    pub fn advance(&mut self, is_inside_reply: bool) -> Option<Exit> {
        if let Some(query) = self.server.pipeline.take_finished_query()
            && let Err(cause) = self.finish_query(query)
        {
            return Some(Exit::Lost(cause));
        }
        if !self.server.pipeline.is_idle() || is_inside_reply {
            return None;
        }
        self.server.wake_at = None;
        let next = if self.server.checkout.is_some() {
            SetUp::new(self.client, self.server).next_task(self.now)
        } else if self.server.pipeline.cancel() == Cancel::InFlight || self.client.reader.is_streaming() {
            return None;
        } else if self.client.writer.is_closed() {
            self.clean_up()
        } else {
            let now = self.now;
            self.after_request().next_task(now)
        };
        match next {
            Task::Stay => {}
            Task::StayUntil(time) => self.server.wake_at = Some(time),
            Task::Run(query) => self.run(RunningQuery::new(query)),
            Task::Exit(Exit::Release) => return Some(self.release()),
            Task::Exit(exit) => return Some(exit),
        }
        None
    }

    #[inline]
    fn after_request(&mut self) -> AfterRequest<'_> {
        AfterRequest::new(self.client, self.server)
    }

    /// Undoes what a client that is gone has left behind.
    fn clean_up(&mut self) -> Task {
        self.server.pipeline.take_withheld();
        self.server.statements.portals().clear();
        if self.server.pipeline.is_tainted()
            || self.server.dirty.may_have(&PERMANENT)
            || self.server.leftovers.has_globals()
        {
            return Task::Exit(Exit::Close(CloseReason::Unusable));
        }
        let may_have_state = (self.server.leftovers.last_client().is_some() && self.client.state.mode == Mode::Session)
            || !self.server.dirty.is_clean()
            || self.server.lifted_bounds.is_some()
            || self.server.statements.has_copies()
            || self.client.state.statements.any_verbatim();
        if self.server.pipeline.status() != Status::Idle {
            Task::Run(InternalQuery::Rollback)
        } else if may_have_state {
            Task::Run(InternalQuery::DiscardAll)
        } else {
            self.server.dirty = DirtyState::default();
            Task::Exit(Exit::Release)
        }
    }

    #[inline]
    fn release(&mut self) -> Exit {
        debug_assert!(self.server.dirty.is_clean());
        if self.server.pipeline.is_tainted() || !self.server.survey.release() {
            return Exit::Close(CloseReason::Unusable);
        }
        (self.server.checkout, self.server.sender, self.server.drawn) = Default::default();
        self.server.pipeline.reset();
        if self.client.writer.is_closed() || self.server.recording.losses() > 0 {
            self.end_recording();
            self.server.marks = Default::default();
        }
        self.server.statements.released();
        Exit::Release
    }

    fn end_recording(&mut self) {
        self.server.pipeline.journal_mut().drop_all();
        self.server.recording.end(self.client);
    }

    fn run(&mut self, query: Box<RunningQuery>) {
        // After an error the server would discard these too.
        if !self.client.reader.is_skipping() {
            self.server.statements.close_stale(&mut self.server.pipeline);
        }
        if self.server.pipeline.run(query) {
            self.server.statements.forget_unnamed();
            self.server.statements.portals().close(b"");
        }
        self.server.last_activity = self.now;
    }

    fn finish_query(&mut self, mut query: Box<RunningQuery>) -> Result<(), Cause> {
        if query.retry() {
            self.run(query);
            return Ok(());
        }
        let status = self.server.pipeline.status();
        let mut next = None;
        match query.into_result() {
            (InternalQuery::FailTransaction(_), _) if status == Status::Failed => {}
            (InternalQuery::FailTransaction(_), Ok(_)) => return Err(Malformed("an invalid query ran".into()).into()),
            // On a direct connection this would be the failure of the read's own commit.
            (InternalQuery::CommitReadOnly, Err(error)) if status == Status::Idle => {
                self.client.send_error(Signal::classify(&error, false).map_or(error.into(), Fault::from));
            }
            (InternalQuery::CheckRead(_), rows) => {
                if let Some(recovery) = self.server.checkout.as_mut().and_then(|checkout| checkout.recovery.as_mut()) {
                    recovery.checked(rows.is_ok_and(|rows| ReadCheck::is_harmless(&rows)));
                }
            }
            (InternalQuery::KeepValues(_), rows) => {
                if let Some(lost) = &mut self.client.lost {
                    lost.keeper_answered(rows);
                }
            }
            (InternalQuery::Survey(survey), rows) => {
                match survey.finish(rows.err(), self.now) {
                    Outcome::Next(survey) => next = Some(InternalQuery::Survey(survey)),
                    Outcome::Done => {}
                    Outcome::Failed(why) => self.client.events.push(Event::Warning(format!(
                        "riprap cannot read the database's code, and so checks the session after every transaction: {why}"
                    ))),
                }
                next = next.or((status != Status::Idle).then_some(InternalQuery::Rollback));
            }
            // The role may not read the views that tell the state, or a standby refuses its isolation level.
            (InternalQuery::SyncState(_), Err(error)) if [b"42501", b"0A000"].contains(&&error.code().0) => {
                self.client.roll_back_channels();
                self.server.dirty.pin_unsynced(self.client);
                self.server.pipeline.taint();
            }
            (_, Err(error)) => return Err(Cause::QueryFailed(error)),
            (InternalQuery::ApplySettings(_), Ok(_)) => self.server.settings = self.client.state.settings.clone(),
            (InternalQuery::SyncState(sync), Ok(rows)) => {
                self.server.committed_settings.clear();
                let found = sync.parse(&rows, &self.client.state);
                next = self.after_request().adopt(found);
            }
            (InternalQuery::DiscardSequences, Ok(_)) => self.server.leftovers.discarded_sequences(),
            (InternalQuery::DiscardPlans, Ok(_)) => self.server.discarded_plans(),
            (InternalQuery::ResetAll, Ok(_)) => {
                self.server.settings = self.server.settings.identity();
                self.server.leftovers.reset_settings();
            }
            (InternalQuery::DiscardAll, Ok(_)) => {
                (self.server.settings, self.server.lifted_bounds, self.server.dirty) = Default::default();
                self.server.statements.discarded_all();
                if self.server.checkout.is_none() {
                    self.server.leftovers.leave(self.now);
                    self.client.state.statements.deallocate_all();
                }
                self.server.leftovers.discarded_all();
                // It leaves the session with no role, rather than with the default one.
                next = self.server.defaults.get(ROLE).map(|_| InternalQuery::Command("RESET ROLE".into()));
            }
            (_, Ok(_)) => {}
        }
        next.into_iter().for_each(|query| self.run(RunningQuery::new(query)));
        Ok(())
    }

    /// Ends a request that has only prepared or described, and whose client has its answers, so
    /// that the client need not hold a connection until its Sync.
    #[inline]
    pub fn close_idle_request(&mut self) {
        if self.server.pipeline.open_request().is_some_and(|request| !request.binds)
            && self.server.pipeline.expected().is_empty()
            && self.client.transaction.is_none()
            && self.client.lost.is_none()
            && !(self.server.pipeline.is_blocked()
                || self.server.statements.is_large_unbound()
                || self.client.reader.is_streaming())
            && (!self.server.dirty.is_pinned(&self.client.state) || self.client.run_state != RunState::Running)
        {
            self.server.pipeline.take_requests();
            self.end_recording();
            self.run(RunningQuery::new(InternalQuery::Sync));
        }
    }
}
