//! Decides whether a loss is worth a look-up or a replay, before anything is reported.

use super::Cause;
use crate::postgres::continuity::Hindrance;
use crate::postgres::session::client::Transaction;
use crate::postgres::session::request::{Attempt, Request};
use crate::postgres::session::server::Commit;
use crate::postgres::wire::SqlState;
use crate::postgres::wire::backend::Status;

/// How many times one transaction is replayed.
pub const MAX_LOSSES: u8 = 6;

/// What was on the connection.
pub struct Unanswered<'a> {
    /// Oldest first.
    pub requests: &'a [Request],
    pub is_copying: bool,
    /// What the marks say of the oldest request's commit, if riprap could supply its answer.
    pub commit: Option<Commit>,
}

/// How far the transaction had got with its commit. Otherwise the loss is reported at once: for this reason if a
/// transaction is lost, and for none if [`super::classify`] needs no help.
pub fn assess(cause: &Cause, transaction: &Transaction, lost: &Unanswered<'_>) -> Result<Commit, Option<Hindrance>> {
    let inside = !transaction.is_none();
    let Some((first, later)) = lost.requests.split_first().filter(|_| !transaction.is_failed()) else {
        return if inside && !transaction.is_failed() { Ok(Commit::NotSent) } else { Err(None) };
    };
    let (flow, path) = (first.flow, first.flow.path(inside));
    let is_lone = !inside && !flow.delimits;
    let has_ended = first.has_failed && (is_lone || flow.delimits);
    if is_lone && first.only_sets() && !has_ended && later.is_empty() && first.attempt == Attempt::First {
        return Ok(Commit::Irrelevant);
    } else if (is_lone && !first.may_write)
        || has_ended
        || (flow.ends && !path.commits)
        || first.attempt == Attempt::ReadOnly
    {
        return Err(None);
    } else if cause.is_idle_timeout() {
        return Err(Some(Hindrance::TimedOut));
    }
    let is_wrapped = first.wrap.is_some() && first.commit_at.is_none();
    let commits = path.commits || (path.commits_at_end && first.is_closed && !lost.is_copying && !is_wrapped);
    if commits {
        return match lost.commit.filter(|_| first.commit_at.is_some() && !path.commits_part_way) {
            Some(_) if first.has_committed => Ok(Commit::Confirmed),
            _ if transaction.status() == Status::Failed && first.only_delimits() => {
                Err((!later.is_empty()).then_some(Hindrance::Pipelined))
            }
            commit => commit.ok_or(Some(Hindrance::NoTransactionId)),
        };
    }
    // If a `BEGIN` failed, the requests behind it committed one by one.
    let stays_open = |request: &Request| !request.flow.delimits && (inside || !request.flow.uses_data());
    match later.iter().all(stays_open) {
        true if is_lone && !flow.is_plain => Err(Some(Hindrance::ExternalEffects)),
        true => Ok(Commit::NotSent),
        false => Err(Some(Hindrance::Pipelined)),
    }
}

/// Why a transaction that has been lost so many times before, and now to `cause`, is not run again.
pub fn hindrance(cause: &Cause, losses: u8, has_own_timeout: bool) -> Option<Hindrance> {
    Some(match cause {
        _ if losses >= MAX_LOSSES => Hindrance::Attempts,
        Cause::Disconnected | Cause::StaleCaches => return None,
        Cause::Silent if losses == 0 && !has_own_timeout => return None,
        Cause::Silent | Cause::ClientStalled => Hindrance::TimedOut,
        Cause::Fatal(error) => match error.code() {
            SqlState::ADMIN_SHUTDOWN | SqlState::CRASH_SHUTDOWN => return None,
            code if code.is_class(b"25") => Hindrance::TimedOut,
            _ => Hindrance::Interrupted,
        },
        _ => Hindrance::Interrupted,
    })
}
