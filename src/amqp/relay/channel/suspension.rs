//! Whether a consumer seems to fail every message, and the suspension of one that does.

use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::resilience::Backoff;

/// A consumer that has worked before seems broken once it has failed this many messages in a row.
const FAILURES: u32 = 2;
/// How long a count that found no other consumer stands.
pub(super) const ALONE_FOR: Duration = Duration::from_secs(1);
/// How often a consumer with no window checks that the queue still has others. Else the queue would stall, or expire.
const RECOUNT: Duration = Duration::from_millis(500);
/// The pauses between trials.
const BACKOFF: Backoff =
    Backoff { first: Duration::from_secs(1), max: Duration::from_secs(30), multiplier: 2.0, jitter: 0.2 };

#[derive(Default)]
pub(super) struct Suspension {
    state: State,
    last_ack: Option<Instant>,
    /// How many different messages it has failed since.
    failures: u32,
    /// How many times it has been suspended since.
    suspensions: u32,
    /// While the broker is being asked for the queue's consumers, its windows must not change.
    count: Option<Count>,
    /// The time of the latest answer, and whether it found others.
    last_count: Option<(Instant, bool)>,
    must_hand_back: bool,
    /// A suspension has ended for lack of other consumers since its last ack.
    was_left_alone: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum State {
    #[default]
    Active,
    /// It is to have no window.
    Suspended { until: Instant },
    /// It has a small window, until that is full.
    Trial,
    /// It is to have its own window again.
    Resuming,
}

#[derive(Clone, Copy, PartialEq)]
enum Count {
    Routine,
    AfterFailure,
}

impl Suspension {
    pub fn state(&self) -> State {
        self.state
    }

    #[inline]
    pub fn is_active(&self) -> bool {
        matches!(self.state, State::Active)
    }

    pub fn is_suspended(&self) -> bool {
        matches!(self.state, State::Suspended { .. } | State::Trial)
    }

    pub fn has_acked(&self) -> bool {
        self.last_ack.is_some()
    }

    #[inline]
    pub fn acked(&mut self, now: Instant) {
        (self.last_ack, self.failures, self.suspensions, self.was_left_alone) = (Some(now), 0, 0, false);
        self.resume();
    }

    pub fn failed_another(&mut self) {
        self.failures = self.failures.saturating_add(1);
    }

    /// Whether the fault may lie with the consumer, and not with a message that has failed from `since` on.
    pub fn seems_broken(&self, since: Instant) -> bool {
        self.last_ack.is_none_or(|last_ack| last_ack <= since && self.failures >= FAILURES)
    }

    /// Whether it seems broken, and the queue may have other consumers.
    pub fn needs_count(&self, since: Instant, now: Instant) -> bool {
        self.seems_broken(since) && self.last_count.is_none_or(|(at, has_others)| has_others || at + ALONE_FOR <= now)
    }

    /// Whether the messages that it handed back may have returned without meeting another consumer.
    pub fn may_get_own_back(&self) -> bool {
        self.is_suspended() || self.was_left_alone
    }

    pub fn is_counting(&self) -> bool {
        self.count.is_some()
    }

    /// Whether the latest count found other consumers.
    pub fn has_seen_others(&self) -> bool {
        self.last_count.is_some_and(|(_, has_others)| has_others)
    }

    pub fn begin_count(&mut self, has_failed: bool) {
        self.count = Some(if has_failed { Count::AfterFailure } else { Count::Routine });
    }

    /// `None` unless it is suspended and has handed its messages back, and no count is running.
    pub fn next_count(&self) -> Option<Instant> {
        let is_due = matches!(self.state, State::Suspended { .. }) && !self.is_counting() && !self.must_hand_back;
        self.last_count.filter(|_| is_due).map(|(at, _)| at + RECOUNT)
    }

    /// Returns whether it is suspended. With no other consumer, nothing would be gained.
    pub fn counted(&mut self, has_others: bool, now: Instant, rng: &mut Rng) -> bool {
        self.last_count = Some((now, has_others));
        let has_failed = self.count.take() == Some(Count::AfterFailure) && self.failures > 0;
        if !has_others {
            self.was_left_alone |= self.is_suspended();
            self.resume();
        } else if has_failed {
            self.pause(now, rng);
            (self.suspensions, self.must_hand_back) = (self.suspensions.saturating_add(1), true);
        }
        has_others && has_failed
    }

    pub fn pause(&mut self, now: Instant, rng: &mut Rng) {
        self.state = State::Suspended { until: now + BACKOFF.pause(self.suspensions, rng) };
    }

    pub fn begin_trial(&mut self) {
        self.state = State::Trial;
    }

    pub fn restored(&mut self) {
        self.state = State::Active;
    }

    pub fn must_hand_back(&self) -> bool {
        self.must_hand_back
    }

    pub fn handed_back(&mut self) {
        self.must_hand_back = false;
    }

    #[inline]
    fn resume(&mut self) {
        if !self.is_active() {
            (self.state, self.must_hand_back) = (State::Resuming, false);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_consumer_that_was_left_alone_may_get_its_own_messages_back_until_it_acks() {
        let (mut suspension, now, rng) = (Suspension::default(), Instant::now(), &mut Rng::with_seed(0));
        suspension.failed_another();
        suspension.begin_count(true);
        assert!(suspension.counted(true, now, rng));
        suspension.begin_count(false);
        suspension.counted(false, now, rng);
        assert!(!suspension.is_suspended() && suspension.may_get_own_back());
        suspension.acked(now);
        assert!(!suspension.may_get_own_back());
    }
}
