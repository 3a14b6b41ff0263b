//! When a dead-letter queue's oldest message was parked, why its messages were, and whether some must be read to learn that.

use std::time::{Duration, Instant, SystemTime};

use super::causes::Causes;

/// A classic queue's first message is read again after this long, since it can change while the length does not.
const REREAD: Duration = Duration::from_secs(60);
/// How long to wait for another reader. Each refused lock is a line in the broker's log.
const LOCKED_PAUSE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Age {
    oldest: Option<SystemTime>,
    /// Of the messages that were last read, and those that this process has parked since.
    causes: Causes,
    /// When `oldest` was last learnt, or found to be unreadable.
    learnt: Option<Instant>,
    /// How many messages this process has parked since the queue last lost any, and when it parked the first.
    own: Option<(u32, SystemTime)>,
    /// In how many looks in a row the queue has had messages.
    looks: u32,
    not_before: Option<Instant>,
}

impl Age {
    pub fn oldest(&self) -> Option<SystemTime> {
        self.oldest
    }

    pub fn causes(&self) -> &Causes {
        &self.causes
    }

    pub fn parked(&mut self, count: u32, causes: &Causes, at: SystemTime) {
        self.causes.merge(causes);
        let (total, _) = self.own.get_or_insert((0, at));
        *total = total.saturating_add(count);
    }

    /// The queue has this many messages, and has lost none. If this process parked them all, none need be read.
    pub fn found(&mut self, length: u32, now: Instant) {
        self.looks = if length > 0 { self.looks.saturating_add(1) } else { 0 };
        if let Some((_, first)) = self.own.filter(|&(own, _)| (1..=own).contains(&length) && self.learnt.is_none()) {
            self.learn(Some(first), None, now);
        }
    }

    /// Without `causes`, those that are known stay.
    pub fn learn(&mut self, oldest: Option<SystemTime>, causes: Option<Causes>, now: Instant) {
        if let Some(causes) = causes {
            self.causes = causes;
        }
        (self.oldest, self.learnt) = (oldest, Some(now));
    }

    pub fn postpone(&mut self, now: Instant) {
        self.not_before = Some(now + LOCKED_PAUSE);
    }

    /// One look is not enough, since it can come before the notice that this process parked the message.
    pub fn is_unknown(&self) -> bool {
        self.looks > 1 && self.learnt.is_none()
    }

    pub fn is_stale(&self, now: Instant) -> bool {
        let is_old = self.looks > 0 && self.learnt.is_some_and(|at| now >= at + REREAD);
        (self.is_unknown() || is_old) && self.not_before <= Some(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_queue_with_messages_that_others_parked_is_read() {
        let (now, at) = (Instant::now(), SystemTime::now());
        for (length, oldest) in [(2, Some(at)), (3, None)] {
            let mut age = Age::default();
            age.parked(2, &Causes::default(), at);
            (0..2).for_each(|_| age.found(length, now));
            assert_eq!((age.oldest(), age.is_stale(now)), (oldest, oldest.is_none()));
            assert!(age.is_stale(now + REREAD));
        }
    }
}
