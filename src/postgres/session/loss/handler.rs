//! Carries out what becomes of a session that loses its server connection: a look-up, a replay, errors, or its end.

use std::time::Instant;

use super::{Cause, Checkout, Goal, Next, Recovery, Snapshot, classify};
use crate::net::Buffer;
use crate::postgres::continuity::{Hindrance, Outcome};
use crate::postgres::session::CLOSE_DELAY;
use crate::postgres::session::client::{Client, Event};
use crate::postgres::session::link::{Action, Link, ServerLink};
use crate::postgres::session::process_ids;
use crate::postgres::session::query::ReadCheck;
use crate::postgres::session::replay::{self, LostTransaction};
use crate::postgres::session::server::ServerConnection;
use crate::postgres::session::state::Reported;
use crate::postgres::signal::{Fault, Signal};
use crate::postgres::sql::Kind;
use crate::postgres::wire::frontend::Message;

pub struct LossHandler<'a> {
    client: &'a mut Client,
    link: &'a mut Link,
    now: Instant,
}

impl<'a> LossHandler<'a> {
    pub fn new(client: &'a mut Client, link: &'a mut Link, now: Instant) -> Self {
        Self { client, link, now }
    }

    /// Closes the server connection, if there is one. Its transaction is looked up or replayed, or else the loss is reported.
    pub fn lose(&mut self, cause: Cause) {
        // A replay that has just matched may have given the client new replies, which another replay would repeat.
        if self.client.lost.as_ref().is_some_and(|lost| lost.has_matched(self.client)) {
            self.recover(replay::Next::Replayed);
        }
        let may_recover = !cause.is_deliberate()
            && !self.client.writer.is_closed()
            && !self.client.process_ids.is_terminated_by(&cause, self.now);
        if !may_recover && let Some((connection, _)) = self.abandon_recovery() {
            return self.report_loss(Some(connection), cause, None);
        }
        let Some(mut connection) = self.link.take_connection() else { return self.report_loss(None, cause, None) };
        self.link.close_taken(&connection, cause.close_reason(), self.client);
        let (client, now) = (&mut *self.client, self.now);
        let (lost, next) = if let Some(mut lost) = client.lost.take() {
            let next = lost.lost_again(connection.backend().cloned(), &cause, client, now);
            (lost, next)
        } else {
            match if may_recover { connection.lost_state(&cause, client) } else { Err(None) } {
                Ok(state) => {
                    let mut lost = LostTransaction::new(connection, state, cause, client, now);
                    let next = lost.begin(&client.state);
                    (lost, next)
                }
                Err(hindrance) => return self.report_loss(Some(connection), cause, hindrance.map(Err)),
            }
        };
        client.lost = Some(lost);
        client.reader.forget_facts();
        self.recover(next);
    }

    /// Carries out what [`classify`] decides for a `connection` that has been closed. riprap may have `recovered` its commit, or failed to.
    fn report_loss(
        &mut self,
        connection: Option<Box<ServerConnection>>,
        cause: Cause,
        recovered: Option<Result<(), Hindrance>>,
    ) {
        let (mut lost, journal, server_start, reported) = match connection {
            Some(connection) => connection.into_lost(self.client),
            None => {
                let recovery = self.link.stop_waiting();
                (Snapshot { recovery, ..Snapshot::default() }, Default::default(), Box::default(), Reported::default())
            }
        };
        let (client, now) = (&mut *self.client, self.now);
        if client.writer.is_closed() {
            return;
        }
        if client.process_ids.is_terminated_by(&cause, now) {
            return self.end((!lost.is_inside_reply).then(|| process_ids::termination().into()));
        }
        let has_committed = recovered == Some(Ok(()));
        lost.hindrance = recovered.and_then(Result::err);
        let plan = classify(&cause, &client.transaction, &lost, now);
        let failure = if plan.is_in_doubt { Outcome::Unknown } else { Outcome::Lost };
        let outcome = recovered.map(|recovered| recovered.map_or_else(failure, |()| Outcome::Committed));
        client.events.extend(outcome.map(Event::Recovered));
        let (answered, unanswered) = lost.requests.split_at(plan.answers.len());
        (client.transaction, client.last_activity) = (plan.transaction, now);
        client.reader.stop_streaming();
        for (request, answer) in answered.iter().zip(plan.answers) {
            // Even a Parse that fails destroys the unnamed statement. An open request may have failed at one.
            if answer.error.is_some() && (request.replaces_unnamed || !(request.is_closed || request.is_extended)) {
                client.state.statements.set(b"", None);
            }
            match answer.error {
                Some(error) => client.send_error(error),
                // Lost settings are not reported, so that a reset can put the session right.
                None if request.final_status.is_some() && lost.unsynced.is_empty() => client.report(&reported),
                None => {}
            }
            if request.is_closed { client.writer.ready(answer.status) } else { client.reader.skip_rest_of(request) }
        }
        let start_of = |index: usize| unanswered.get(index).map_or(journal.end(), |request| request.start);
        let messages = |count: usize| journal.get(start_of(0)..start_of(count)).unwrap_or_default();
        let recover = |goal, count, state| {
            let check = (goal != Goal::Repeat).then(|| ReadCheck::new(messages(count), state)).flatten();
            Recovery::new(goal, cause, check, server_start, now)
        };
        match plan.next {
            Next::Continue => {}
            Next::Repeat { goal, drops_replies } => {
                let mut repeated = Buffer::default();
                repeated.push(messages(unanswered.len()));
                client.reader.unread(repeated);
                if drops_replies {
                    client.writer.start_repeating();
                }
                self.link
                    .set(goal.map_or(ServerLink::Idle, |goal| ServerLink::Recovering(recover(goal, 1, &client.state))));
            }
            Next::Checkout(_) if client.reader.rejection().is_some() => {}
            Next::Checkout(request) => self.link.wait(Checkout { request, recovery: lost.recovery }),
            Next::CheckAndClose => {
                let recovery = recover(Goal::Close, unanswered.len(), &client.state);
                // A client that has cancelled does not wait for the catalog.
                match recovery.pending_check().filter(|_| client.reader.rejection().is_none()) {
                    Some(_) => self.link.acquire(&client.state, Some(recovery), None, now),
                    None => self.reject(Some(recovery), Signal::session_lost().into(), None),
                }
            }
            Next::CloseAtNextRequest(state, signal) => self.link.set(ServerLink::Broken(state, Box::new(signal), None)),
            Next::Close(Some(signal)) if has_committed && lost.requests.is_empty() => {
                self.link.set(ServerLink::Broken(lost.state, Box::new(signal), Some(now + CLOSE_DELAY)));
            }
            Next::Close(signal) => self.end(signal.map(Fault::from)),
            Next::Terminate => self.end(Some(process_ids::termination().into())),
        }
    }

    /// Takes the next step for the lost transaction if one is due, and says whether it was.
    pub fn poll(&mut self) -> bool {
        let Some(mut lost) = self.client.lost.take() else { return false };
        let has_sent_all = lost.is_replaying() && self.client.reader.inbox().is_empty();
        let is_stuck = has_sent_all && self.link.connection_mut().is_some_and(|connection| !connection.is_working());
        let next = lost.poll(self.client, is_stuck);
        self.client.lost = Some(lost);
        let is_stranded = matches!(self.link.state(), ServerLink::Idle);
        let next = next.or(is_stranded.then_some(replay::Next::GiveUp(Hindrance::Interrupted)));
        next.map(|next| self.recover(next)).is_some()
    }

    /// Stops waiting for a server if `message` gives the lost transaction up anyway, and says whether it does.
    pub fn yields_to(&mut self, message: Message<'_>) -> bool {
        let rolls_back = self.client.facts_of(message).is_some_and(|it| matches!(it.first, Kind::Rollback { .. }));
        let is_idle = self.client.lost.as_ref().is_some_and(|lost| !lost.has_requests());
        let lost = (is_idle && (rolls_back || message == Message::Terminate)).then(|| self.abandon_recovery());
        lost.flatten().map(|(connection, cause)| self.report_loss(Some(connection), cause, None)).is_some()
    }

    /// Takes the `next` step for the lost transaction.
    pub fn recover(&mut self, next: replay::Next) {
        if matches!(self.link.state(), ServerLink::LookingUp) {
            self.link.set(ServerLink::Idle);
        }
        match next {
            replay::Next::LookUp(inquiry) => {
                self.link.set(ServerLink::LookingUp);
                self.link.push(Action::LookUp(inquiry));
            }
            replay::Next::Acquire(lost_at) => self.link.acquire(&self.client.state, None, Some(lost_at), self.now),
            replay::Next::Replayed => {
                let Some(lost) = self.client.lost.take() else { return };
                lost.finish(self.link.connection_mut(), self.client);
                self.client.events.push(Event::Recovered(Outcome::Replayed));
                if !self.client.reader.inbox().is_empty() {
                    self.client.yield_to_replays(self.now, self.now);
                }
                self.client.last_activity = self.now;
            }
            replay::Next::Committed => {
                let Some((mut connection, cause)) = self.abandon_recovery() else { return };
                connection.supply_commit(self.client, self.now);
                self.report_loss(Some(connection), cause, Some(Ok(())));
            }
            replay::Next::GiveUp(hindrance) => {
                let Some((connection, cause)) = self.abandon_recovery() else { return };
                self.report_loss(Some(connection), cause, Some(Err(hindrance)));
            }
        }
    }

    /// Ends any look-up or replay, and gives the connection that was lost before it.
    fn abandon_recovery(&mut self) -> Option<(Box<ServerConnection>, Cause)> {
        self.client.lost.as_ref()?;
        self.link.stop_waiting();
        if let Some(connection) = self.link.take_connection() {
            self.link.close_taken(&connection, None, self.client);
        }
        self.link.set(ServerLink::Idle);
        Some(self.client.lost.take()?.abandon(self.client))
    }

    /// Has the held request fail with `error`, and those behind it with `later`.
    pub fn reject(&mut self, recovery: Option<Box<Recovery>>, error: Fault, later: Option<Fault>) {
        let error = match recovery {
            Some(recovery) => recovery.give_up(error),
            None => error,
        };
        if error.is_fatal() { self.end(Some(error)) } else { self.client.reader.reject(error, later) }
    }

    /// Ends the session. A server connection that is not busy stays, to be cleaned up.
    pub fn end(&mut self, error: Option<Fault>) {
        self.abandon_recovery();
        let (client, connection) = (&mut *self.client, self.link.connection());
        let busy = connection.filter(|it| it.is_busy(client)).map(|it| it.close_reason(client));
        if let Some(error) = error.filter(|_| !connection.is_some_and(ServerConnection::is_streaming_to_client)) {
            client.send_error(error);
        }
        self.link.stop_waiting();
        if self.link.connection().is_none() {
            self.link.set(ServerLink::Idle);
        }
        // What the client left running is not waited for.
        busy.into_iter().for_each(|reason| self.link.close(reason, client));
        client.close();
    }
}
