//! How long to wait for a cluster, given its outages and the operator's pauses. It has no I/O.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::resilience::Breaker;

/// A wait that has lasted through more pauses than this is charged for the earliest.
const MAX_PAUSES: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Outlook {
    pub breaker: Breaker,
    phase: Phase,
    /// Oldest first.
    pauses: Vec<Range<Instant>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Serving,
    Paused {
        since: Instant,
    },
    /// No server has been tried since the pause, in which any outage may have been mended.
    Resumed {
        at: Instant,
    },
}

impl From<Breaker> for Outlook {
    fn from(breaker: Breaker) -> Self {
        Self { breaker, phase: Phase::Serving, pauses: Vec::new() }
    }
}

impl Outlook {
    pub fn set_paused(&mut self, is_paused: bool, now: Instant) {
        match (self.phase, is_paused) {
            (Phase::Paused { since }, false) => {
                self.pauses.drain(..self.pauses.len().saturating_sub(MAX_PAUSES - 1));
                self.pauses.push(since..now);
                self.phase = Phase::Resumed { at: now };
            }
            (Phase::Serving | Phase::Resumed { .. }, true) => self.phase = Phase::Paused { since: now },
            _ => {}
        }
    }

    /// Notes the end of an attempt that `began` then, and says whether it was the first since a pause.
    pub fn tried(&mut self, began: Instant) -> bool {
        let is_first = matches!(self.phase, Phase::Resumed { at } if at <= began);
        if is_first {
            self.phase = Phase::Serving;
        }
        is_first
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        matches!(self.phase, Phase::Paused { .. })
    }

    /// Whether no server can be asked anything now.
    pub fn is_away(&self) -> bool {
        self.is_paused() || self.breaker.is_down()
    }

    /// The breaker that waits go by, with paused time left out. During a pause nothing ends them.
    pub fn for_waits(&self) -> Option<Breaker> {
        match (self.phase, self.breaker) {
            (Phase::Paused { .. }, _) => None,
            (Phase::Resumed { at }, Breaker::Down { .. }) => Some(Breaker::Up { since: at }),
            (_, Breaker::Down { since }) => Some(Breaker::Down { since: self.discount(since) }),
            (_, Breaker::Up { since }) => Some(Breaker::Up { since: self.discount(since) }),
        }
    }

    /// `start`, made later by all the time that has been paused since.
    pub fn discount(&self, start: Instant) -> Instant {
        let paused = |pause: &Range<Instant>| pause.end.saturating_duration_since(pause.start.max(start));
        start + self.pauses.iter().map(paused).sum::<Duration>()
    }

    /// As [`Breaker::opens_at`].
    pub fn opens_at(&self, patience: Option<Duration>) -> Option<Instant> {
        self.for_waits()?.opens_at(patience)
    }

    /// As [`Breaker::deadline`].
    pub fn deadline(&self, began: Instant, budget: Option<Duration>, patience: Option<Duration>) -> Option<Instant> {
        self.for_waits()?.deadline(self.discount(began), budget, patience)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: Option<Duration> = Some(Duration::from_secs(15));
    const PATIENCE: Option<Duration> = Some(Duration::from_secs(20));

    fn clock() -> impl Fn(u64) -> Instant {
        let start = Instant::now();
        move |seconds| start + Duration::from_secs(seconds)
    }

    #[test]
    fn paused_time_is_charged_to_no_wait() {
        let at = clock();
        let mut outlook = Outlook::from(Breaker::Up { since: at(0) });
        outlook.set_paused(true, at(10));
        outlook.set_paused(true, at(50));
        assert_eq!(outlook.deadline(at(5), BUDGET, PATIENCE), None);
        outlook.set_paused(false, at(110));
        let deadlines = |outlook: &Outlook| [5, 60, 111].map(|began| outlook.deadline(at(began), BUDGET, PATIENCE));
        assert_eq!(deadlines(&outlook), [120, 125, 126].map(|end| Some(at(end))));

        outlook.set_paused(true, at(112));
        outlook.set_paused(false, at(212));
        assert_eq!(deadlines(&outlook), [220, 225, 226].map(|end| Some(at(end))));
    }

    #[test]
    fn a_pause_does_not_age_an_outage() {
        let at = clock();
        let mut outlook = Outlook::from(Breaker::Down { since: at(0) });
        outlook.set_paused(true, at(5));
        outlook.set_paused(false, at(105));
        assert!(outlook.tried(at(105)));
        assert_eq!(outlook.opens_at(PATIENCE), Some(at(120)));
    }

    #[test]
    fn an_open_breaker_fails_nobody_until_a_server_has_been_tried_after_the_pause() {
        let at = clock();
        let mut outlook = Outlook::from(Breaker::Down { since: at(0) });
        outlook.set_paused(true, at(50));
        outlook.set_paused(false, at(60));
        assert!(!outlook.tried(at(49)), "begun before the pause");
        assert_eq!(outlook.deadline(at(55), BUDGET, PATIENCE), Some(at(75)));
        assert!(outlook.tried(at(60)));
        assert_eq!(outlook.deadline(at(55), BUDGET, PATIENCE), Some(at(30)));
    }
}
