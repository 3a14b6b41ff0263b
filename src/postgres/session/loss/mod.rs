//! The one place that decides what a client is told when it loses its server connection, whether
//! to a failure, to an internal query that riprap gives up on, or to a shutdown.
//!
//! A request is called rolled back only if nothing that was sent could have committed its work.

use std::fmt;
use std::time::Instant;

use super::checkout::{CheckoutRequest, CloseReason};
use super::client::Transaction;
use super::query::ReadCheck;
use super::request::{Attempt, Request};
use crate::postgres::continuity::Hindrance;
use crate::postgres::signal::{Fault, Signal};
use crate::postgres::sql::{Pin, Pins};
use crate::postgres::wire::backend::Status;
use crate::postgres::wire::{Malformed, Notice, SqlState};

mod assessment;
mod handler;
#[cfg(test)]
mod tests;

pub use assessment::{Unanswered, assess, hindrance};
pub use handler::LossHandler;

/// State that a client relies on while it sends nothing, so that it must hear of a loss at once.
const PASSIVE: Pins = Pins::of(&[Pin::Listen, Pin::AdvisoryLock]);

#[derive(Clone, Debug)]
pub enum Cause {
    /// The server ended the session with this error.
    Fatal(Notice),
    Disconnected,
    Silent,
    Malformed(Malformed),
    ClientStalled,
    /// An internal query failed, so the connection's state is not known.
    QueryFailed(Notice),
    /// The next statement would use what the backend has cached for another client, under other settings.
    StaleCaches,
    /// `shutdown_timeout` has passed.
    Shutdown,
    /// An operator has ended the session.
    Killed,
    /// The client held the most when `max_memory` was reached.
    OutOfMemory,
}

/// What was on the connection when it was lost.
#[derive(Default)]
pub struct Snapshot {
    /// The requests that have not had their ReadyForQuery, oldest first.
    pub requests: Vec<Request>,
    /// The connection was being set up for this, and none of the client's bytes had been sent.
    pub checkout: Option<CheckoutRequest>,
    /// The recovery from an earlier loss, if that was still under way.
    pub recovery: Option<Box<Recovery>>,
    /// A recovery was given up, and the client has yet to hear that its read may have written.
    pub has_unreported_doubt: bool,
    /// The state that only this connection had, and that the client knows of.
    /// Settings that no state sync has read back count as [`Pin::UnknownSetting`].
    pub state: Pins,
    /// What the statements since the last state sync may have added to that.
    pub unsynced: Pins,
    pub is_pinned: bool,
    /// A `COPY` was taking data, and the client had not ended it.
    pub is_copying: bool,
    /// What the server reported as a block may be an implicit transaction.
    pub is_block_uncertain: bool,
    /// The client has had a part of a reply, so nothing else can follow.
    pub is_inside_reply: bool,
    /// `replay_reads` is on, and the client has not cancelled.
    pub may_repeat_reads: bool,
    /// Why the transaction was not looked up or replayed.
    pub hindrance: Option<Hindrance>,
}

#[derive(Debug)]
pub struct Plan {
    /// For the oldest requests, in order.
    pub answers: Vec<Answer>,
    /// What the client's transaction is after those.
    pub transaction: Transaction,
    pub next: Next,
    /// Something unanswered may have committed.
    pub is_in_doubt: bool,
}

#[derive(Debug)]
pub struct Answer {
    pub error: Option<Fault>,
    pub status: Status,
}

#[derive(Debug)]
pub enum Next {
    Continue,
    /// The requests that have no answer are handled again. In a failed transaction that takes no server,
    /// and so has no `goal`. If the client has had the first one's replies, riprap `drops_replies` this time.
    Repeat {
        goal: Option<Goal>,
        drops_replies: bool,
    },
    /// The client waits for another connection.
    Checkout(CheckoutRequest),
    /// The session ends, with this error if one can be sent.
    Close(Option<Signal>),
    /// The session ends as if its backend had been terminated, with no invitation to retry.
    Terminate,
    /// This state is lost, and the error answers the client's next request. libpq would drop an unasked error.
    CloseAtNextRequest(Pins, Signal),
    /// The session ends once the catalog has said whether its lost reads may have written.
    CheckAndClose,
}

pub fn classify(cause: &Cause, transaction: &Transaction, lost: &Snapshot, now: Instant) -> Plan {
    let mut plan =
        Plan { answers: Vec::new(), transaction: transaction.clone(), next: Next::Continue, is_in_doubt: false };
    let (outcomes, is_shutdown) = (outcomes(cause, transaction.status(), lost), matches!(cause, Cause::Shutdown));
    let (is_out_of_memory, is_killed) = (matches!(cause, Cause::OutOfMemory), matches!(cause, Cause::Killed));

    // If the server had finished the request, only the internal queries after it were lost. Its effects stand
    // unless they are all in the session, where they went with the connection and the request can be repeated.
    let finished = lost.requests.first().and_then(|request| request.final_status);
    let stands = finished.is_some() && (lost.unsynced.is_empty() || outcomes.iter().any(|it| it.may_have_committed));
    let mut state = if stands { lost.state.with(lost.unsynced) } else { lost.state };
    let succeeds = finished.filter(|_| cause.is_deliberate() || (stands && !state.intersects(PASSIVE)));
    if let Some(status) = succeeds {
        plan.transaction.update(status);
        plan.answers.push(Answer { error: None, status: plan.transaction.status() });
    }
    let (requests, outcomes) =
        if succeeds.is_some() { (&[][..], &[][..]) } else { (&lost.requests[..], &outcomes[..]) };

    let reported = requests.len() - repeatable(cause, requests, outcomes, lost.may_repeat_reads);
    // A reset that is repeated drops the lost state anyway.
    if let Some(first) = requests.first().filter(|first| reported == 0 && first.is_closed && transaction.is_none()) {
        state = state.without(first.ended_pins);
    }
    let is_in_doubt = outcomes.iter().any(|it| it.may_have_committed)
        || lost.has_unreported_doubt
        || lost.recovery.as_deref().is_some_and(Recovery::is_in_doubt);
    plan.is_in_doubt = is_in_doubt;
    let close = |signal: Signal| Next::Close(Some(signal));
    let detail = detail(cause, lost.hindrance, is_in_doubt);
    let session_lost = || Signal::session_lost().because(&detail);
    let goal = |first: &Request| if first.flow.reads { Goal::RepeatRead } else { Goal::Repeat };
    let is_checkable = |request: &Request| request.is_repeatable && request.attempt == Attempt::First;

    plan.next = match lost.checkout {
        _ if lost.is_inside_reply => Next::Close(None),
        _ if is_shutdown => close(if is_in_doubt { Signal::shutdown_in_doubt() } else { Signal::shutdown() }),
        _ if cause.is_deliberate() && is_in_doubt => {
            close(Signal::outcome_unknown().because(cause).expected_if(is_killed).fatal())
        }
        _ if is_killed => Next::Terminate,
        _ if is_out_of_memory && requests.is_empty() && !lost.is_pinned && !state.intersects(PASSIVE) => {
            Next::CloseAtNextRequest(Pins::of(&Pin::ALL), Signal::out_of_memory())
        }
        _ if is_out_of_memory => close(Signal::out_of_memory()),
        Some(request) if !matches!(cause, Cause::QueryFailed(_)) => Next::Checkout(request),
        // What an earlier client did may be why the set-up failed, so a new connection gets a try.
        Some(request) if request.opened_after.is_none() => {
            Next::Checkout(CheckoutRequest { opened_after: Some(now), ..request })
        }
        None if state.is_empty() => {
            report(&detail, requests.get(..reported).unwrap_or_default(), outcomes, &mut plan);
            requests.get(reported).map_or(Next::Continue, |first| Next::Repeat {
                goal: plan.transaction.is_none().then(|| goal(first)),
                drops_replies: first.final_status.is_some(),
            })
        }
        None if is_in_doubt && lost.may_repeat_reads && requests.iter().all(is_checkable) => Next::CheckAndClose,
        _ if is_in_doubt => close(Signal::outcome_unknown().because(&detail).fatal()),
        None if succeeds.is_some() || (requests.is_empty() && !lost.is_pinned && !state.intersects(PASSIVE)) => {
            Next::CloseAtNextRequest(state, session_lost())
        }
        _ => close(session_lost()),
    };
    plan
}

fn detail(cause: &Cause, hindrance: Option<Hindrance>, is_in_doubt: bool) -> String {
    let omitted = if is_in_doubt { "could not resolve the commit" } else { "did not replay the transaction" };
    match hindrance {
        Some(why) => format!("{cause}; riprap {omitted} because {} ({})", why.explanation(), why.name()),
        None => cause.to_string(),
    }
}

/// What became of one unanswered request.
struct Outcome {
    starts_inside: bool,
    /// The client must take itself to be in a transaction block afterwards.
    ends_inside: bool,
    may_have_committed: bool,
}

fn outcomes(cause: &Cause, status: Status, lost: &Snapshot) -> Vec<Outcome> {
    let mut inside = status != Status::Idle;
    // Once a request that begins or ends a block may have failed, the server may be in either state.
    let mut is_certain = !lost.is_block_uncertain;
    let mut outcomes = Vec::with_capacity(lost.requests.len());
    for (index, request) in lost.requests.iter().enumerate() {
        let is_complete = request.is_closed && !lost.is_copying;
        let commits = |inside| {
            let path = request.flow.path(inside);
            path.commits || (path.commits_at_end && is_complete)
        };
        let never_arrived = cause.is_idle_timeout() && request.final_status.is_none();
        let cannot_commit = never_arrived
            || request.is_uncommitted
            || (index == 0 && status == Status::Failed && request.only_delimits());
        let may_have_committed = !cannot_commit && (commits(inside) || (!is_certain && commits(!inside)));
        let planned = request.flow.path(inside).inside;
        let ends_inside = match request.has_failed {
            _ if request.only_delimits() => planned,
            true => planned || inside || request.flow.delimits,
            false => planned || (inside && !may_have_committed),
        };
        outcomes.push(Outcome { starts_inside: inside, ends_inside, may_have_committed });
        is_certain &= !request.flow.delimits;
        inside = ends_inside;
    }
    // A later request's commit takes along the work of those before it in its block.
    let mut is_committed_later = false;
    for outcome in outcomes.iter_mut().rev() {
        outcome.may_have_committed |= outcome.ends_inside && is_committed_later;
        is_committed_later = outcome.may_have_committed;
    }
    outcomes
}

/// How many of the last requests can be handled again as if they had never been sent: any
/// that use no data, and ahead of those one read outside a transaction.
fn repeatable(cause: &Cause, requests: &[Request], outcomes: &[Outcome], may_repeat_reads: bool) -> usize {
    let mut count = 0;
    for (request, outcome) in requests.iter().zip(outcomes).rev() {
        // If the client has had all the replies, those of a second attempt can be dropped.
        let is_answered = request.final_status.is_some() && !request.has_failed && !request.flow.reads;
        let is_whole = request.is_repeatable && (!request.has_replies || is_answered);
        if !is_whole || request.attempt != Attempt::First || matches!(cause, Cause::ClientStalled) {
            break;
        }
        if request.flow.reads {
            let is_lone = request.is_closed && !outcome.starts_inside && !request.flow.delimits;
            return count + usize::from(is_lone && may_repeat_reads);
        }
        count += 1;
    }
    count
}

/// Gives each of `requests` its error, and fails the transaction that they leave open.
fn report(detail: &str, requests: &[Request], outcomes: &[Outcome], plan: &mut Plan) {
    let signal =
        |is_in_doubt| if is_in_doubt { Signal::outcome_unknown() } else { Signal::transaction_lost() }.because(detail);
    let (mut inside, mut is_reported, mut is_in_doubt) = (!plan.transaction.is_none(), false, false);
    for (request, outcome) in requests.iter().zip(outcomes) {
        let is_repeat = is_reported && outcome.starts_inside && !outcome.may_have_committed;
        let error = || match is_repeat && !request.flow.delimits {
            true => Transaction::aborted(),
            false => signal(outcome.may_have_committed).expected_if(is_repeat).into(),
        };
        (inside, is_in_doubt) = (outcome.ends_inside, outcome.may_have_committed);
        is_reported = inside && (is_reported || !request.has_failed);
        plan.answers.push(Answer {
            error: (!request.has_failed).then(error),
            status: if inside { Status::Failed } else { Status::Idle },
        });
    }
    if !inside {
        plan.transaction.end();
    } else if !(requests.is_empty() && plan.transaction.is_failed()) {
        plan.transaction.fail(signal(is_in_doubt).into(), is_reported);
    }
}

/// A client's wait for a server connection, which lasts until that connection is set up.
pub struct Checkout {
    pub request: CheckoutRequest,
    pub recovery: Option<Box<Recovery>>,
}

/// The part of a [`Plan`] that takes another server connection.
pub struct Recovery {
    goal: Goal,
    cause: Cause,
    lost_at: Instant,
    /// The start time of the server that was lost.
    server_start: Box<[u8]>,
    /// For as long as a lost read is not known to be harmless.
    check: Option<ReadCheck>,
    is_checked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    Repeat,
    RepeatRead,
    Close,
}

impl Recovery {
    pub fn new(goal: Goal, cause: Cause, check: Option<ReadCheck>, server_start: Box<[u8]>, now: Instant) -> Box<Self> {
        Box::new(Self { goal, cause, lost_at: now, server_start, check, is_checked: false })
    }

    pub fn goal(&self) -> Goal {
        self.goal
    }

    pub fn lost_at(&self) -> Instant {
        self.lost_at
    }

    pub fn pending_check(&self) -> Option<&ReadCheck> {
        self.check.as_ref().filter(|_| !self.is_checked)
    }

    pub fn checked(&mut self, is_harmless: bool) {
        self.is_checked = true;
        self.check.take_if(|_| is_harmless);
    }

    fn is_in_doubt(&self) -> bool {
        self.check.is_some()
    }

    /// After the check: why the request is not to be repeated on the server that started at `server_start`.
    pub fn objection(&self, server_start: &[u8]) -> Option<Signal> {
        // An administrator who ended a read, on a server that did not restart, wants it to stay ended.
        let was_terminated = self.cause.code() == Some(SqlState::ADMIN_SHUTDOWN) && *self.server_start == *server_start;
        let objects =
            self.is_in_doubt() || self.goal == Goal::Close || (self.goal == Goal::RepeatRead && was_terminated);
        objects.then(|| Signal::transaction_lost().because(&self.cause))
    }

    /// What the client is told when the recovery ends with `error`.
    pub fn give_up(&self, error: Fault) -> Fault {
        let unknown = Signal::outcome_unknown().because(&self.cause);
        match (self.is_in_doubt(), self.goal == Goal::Close) {
            (true, closes) if closes || error.is_fatal() => unknown.fatal().into(),
            (true, _) => unknown.into(),
            (false, true) => Signal::session_lost().because(&self.cause).into(),
            (false, false) => error,
        }
    }
}

impl Cause {
    /// The server ended the session while it waited for a request, so it ran none that was on its way.
    fn is_idle_timeout(&self) -> bool {
        matches!(self.code(), Some(SqlState::IDLE_IN_TRANSACTION_TIMEOUT | SqlState::IDLE_SESSION_TIMEOUT))
    }

    /// riprap itself is ending the session, and nothing is wrong with the server.
    pub fn is_deliberate(&self) -> bool {
        matches!(self, Self::Shutdown | Self::Killed | Self::OutOfMemory)
    }

    pub fn code(&self) -> Option<SqlState> {
        match self {
            Self::Fatal(error) => Some(error.code()),
            _ => None,
        }
    }

    /// Why the connection is closed, unless that depends on whether its server is busy.
    pub fn close_reason(&self) -> Option<CloseReason> {
        Some(match self {
            Self::Fatal(error) => CloseReason::Lost(Some(error.clone())),
            Self::Disconnected => CloseReason::Lost(None),
            Self::Silent => CloseReason::Silent,
            Self::Malformed(_) | Self::ClientStalled => CloseReason::Stalled,
            Self::QueryFailed(_) | Self::StaleCaches => CloseReason::Unusable,
            Self::Killed => CloseReason::Killed,
            Self::Shutdown | Self::OutOfMemory => return None,
        })
    }
}

impl From<Malformed> for Cause {
    fn from(malformed: Malformed) -> Self {
        Self::Malformed(malformed)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fatal(error) | Self::QueryFailed(error) => error.fmt(f),
            Self::Disconnected => f.write_str("08006: the link to the server broke"),
            Self::Silent => f.write_str("08006: the server stayed silent for longer than query_timeout allows"),
            Self::Malformed(how) => write!(f, "08P01: the server broke the protocol: {how}"),
            Self::ClientStalled => {
                f.write_str("25P03: the client stalled inside a request for longer than the idle timeout")
            }
            Self::StaleCaches => f.write_str(
                "riprap replaced the connection, which had run the same code under another search path, role or \
                 format; make such a setting before a transaction or a pin, or in its first statement",
            ),
            Self::Shutdown => f.write_str("57P01: riprap is shutting down"),
            Self::Killed => f.write_str("57P01: terminating connection due to administrator command"),
            Self::OutOfMemory => {
                f.write_str("53200: riprap reached postgres.max_memory, and this client held the most")
            }
        }
    }
}
