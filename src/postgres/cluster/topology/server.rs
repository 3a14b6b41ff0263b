//! What the rounds have shown of one server, from its start until its next.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::{Cause, Round, Sighting};
use crate::config::Timeout;
use crate::health::Timestamp;
use crate::health::clients::seconds;
use crate::net::ServerAddress;
use crate::postgres::cluster::choice::Identity;
use crate::postgres::cluster::position::Position;

/// A server that has missed every round for this long is silent, and not merely slow.
const SILENT_AFTER: Duration = Duration::from_secs(5);
/// How far beyond `max_lag` the last reading of a standby is relied on, while no round can log in to it.
const GRACE: Duration = Duration::from_secs(5);

pub(super) struct Server {
    identity: Identity,
    is_standby: bool,
    position: Option<Position>,
    /// When the latest round that logged in to it began.
    seen_at: Instant,
    /// When that round ended.
    read_by: Instant,
    reach: Reach,
    /// Another server has since answered at its address: after a restart, or behind a balancer.
    is_displaced: bool,
    was_standby: bool,
    /// It has WAL that the primary lacks. Only `pg_rewind` repairs that, which takes a restart.
    has_diverged: bool,
    /// It is a copy of the same database system as the primary.
    is_copy: bool,
    /// It has every commit up to this time.
    complete_until: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Reach {
    Answers,
    Awaited { since: Instant },
    Unreachable,
    Stopped,
}

/// What the history of the WAL says of a standby's position.
#[derive(Clone, Copy)]
pub(super) struct Evidence {
    pub complete_until: Option<Instant>,
    pub incomplete_since: Option<Instant>,
}

/// A standby as `/status` shows it.
#[derive(Clone, Debug, Serialize)]
pub struct StandbyStatus {
    pub address: ServerAddress,
    pub lag_seconds: Option<f64>,
    /// Why it gets no reads.
    pub left_out: Option<String>,
    promoted: bool,
    /// When riprap last logged in to it.
    seen_at: Timestamp,
}

impl Server {
    pub fn new(identity: Identity, now: Instant) -> Self {
        Self {
            identity,
            is_standby: false,
            position: None,
            seen_at: now,
            read_by: now,
            reach: Reach::Answers,
            is_displaced: false,
            was_standby: false,
            has_diverged: false,
            is_copy: true,
            complete_until: None,
        }
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn place(&self) -> (usize, ServerAddress) {
        self.identity.place()
    }

    pub fn position(&self) -> Option<&Position> {
        self.position.as_ref()
    }

    pub fn seen_at(&self) -> Instant {
        self.seen_at
    }

    pub fn is_standby(&self) -> bool {
        self.is_standby
    }

    pub fn was_standby(&self) -> bool {
        self.was_standby
    }

    pub fn has_diverged(&self) -> bool {
        self.has_diverged
    }

    pub fn has_stopped(&self) -> bool {
        self.reach == Reach::Stopped
    }

    fn is_reachable(&self) -> bool {
        matches!(self.reach, Reach::Answers | Reach::Awaited { .. })
    }

    pub fn is_present(&self) -> bool {
        self.is_reachable() && !self.is_displaced
    }

    /// A round has begun, in which it may or may not have answered.
    pub fn asked(&mut self, at: Instant) {
        self.reach = match self.reach {
            Reach::Answers if self.seen_at < at => Reach::Awaited { since: at },
            Reach::Awaited { since } if since + SILENT_AFTER <= at => Reach::Unreachable,
            unchanged => unchanged,
        };
    }

    pub fn missed(&mut self, cause: Cause, at: Instant) {
        self.reach = match cause {
            _ if at < self.seen_at => self.reach,
            Cause::Refused if self.is_reachable() => Reach::Answers,
            Cause::Stopped => Reach::Stopped,
            Cause::Refused | Cause::Unreachable => Reach::Unreachable,
        };
    }

    /// Notes that `other` has answered, perhaps at the address of this server.
    pub fn note_answer_of(&mut self, other: &Identity) {
        if self.place() == other.place() && !self.identity.is_same_server(other) {
            self.is_displaced = true;
            self.reach = if self.is_reachable() { Reach::Answers } else { Reach::Unreachable };
        }
    }

    /// The primary had flushed no further than `lsn`, in a round that began `at`.
    pub fn compare_with_primary(&mut self, lsn: u64, at: Instant) {
        let is_earlier = self.read_by <= at && self.is_standby;
        self.has_diverged |= is_earlier && self.position.as_ref().is_some_and(|own| own.lsn > lsn);
    }

    pub fn forget_divergence(&mut self) {
        self.has_diverged = false;
    }

    /// There is no `evidence` for a copy of another system.
    pub fn sighted(&mut self, sighting: &Sighting, evidence: Option<Evidence>, round: &Round) {
        let at = round.began;
        (self.identity, self.position) = (sighting.identity.clone(), sighting.position.clone());
        (self.is_standby, self.seen_at, self.read_by) = (sighting.is_standby, at, round.ended);
        (self.reach, self.is_displaced) = (Reach::Answers, false);
        self.was_standby |= sighting.is_standby;
        self.is_copy = evidence.is_some() || self.position.is_none();
        let Some((position, evidence)) = self.position.as_ref().zip(evidence).filter(|_| !self.has_diverged) else {
            return;
        };
        // This rests on two clocks, so the history overrules it.
        let by_commit = position.last_commit.and_then(|age| at.checked_sub(age));
        let by_commit = by_commit.map(|commit| evidence.incomplete_since.map_or(commit, |since| since.min(commit)));
        let by_history = evidence.complete_until.filter(|_| !position.is_paused);
        self.complete_until = self.complete_until.max(by_commit).max(by_history);
    }

    fn lag(&self) -> Option<Duration> {
        Some(self.seen_at.saturating_duration_since(self.complete_until?))
    }

    /// Why a standby gets no reads.
    pub fn objection(&self, max_lag: Option<Duration>, now: Instant) -> Option<String> {
        if !self.is_reachable() {
            return Some("it cannot be reached".into());
        } else if !self.is_copy {
            return Some("it is no copy of the primary".into());
        }
        let max_lag = max_lag?;
        let Some(position) = &self.position else {
            return Some("it does not let riprap read its lag; set max_lag = 0 to use it anyway".into());
        };
        let cause = match position {
            _ if self.lag().is_some_and(|lag| lag <= max_lag) => {
                return (self.seen_at + max_lag + GRACE < now).then(|| "riprap could not check its lag in time".into());
            }
            _ if self.has_diverged => ", as it does not follow the primary",
            Position { is_paused: true, .. } => ", as its replay is paused",
            Position { receiver: None, .. } => ", as it is not streaming",
            _ => "",
        };
        Some(format!("it lags by more than max_lag ({}){cause}", Timeout::from(max_lag)))
    }

    pub fn status(&self, max_lag: Option<Duration>) -> Option<StandbyStatus> {
        let lag_seconds = self.complete_until.filter(|_| self.is_standby).map(|until| seconds(until, self.seen_at));
        let left_out =
            if self.is_standby { self.objection(max_lag, self.seen_at) } else { Some("it has been promoted".into()) };
        let (address, promoted, seen_at) = (self.identity.address, !self.is_standby, Timestamp(self.seen_at));
        (self.was_standby && !self.is_displaced).then_some(StandbyStatus {
            address,
            lag_seconds,
            left_out,
            promoted,
            seen_at,
        })
    }
}
