//! The operator's pauses of a cluster or of one database, whose time counts toward no deadline.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How many pauses are remembered. Earlier ones count as time waited.
const MAX_PAUSES: usize = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pauses {
    state: PauseState,
    /// Oldest first. It is shared, so that a copy costs no allocation.
    ended: Arc<Vec<Range<Instant>>>,
}

/// It stays `Resumed` until a server has been tried, since an outage may have ended during the pause.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum PauseState {
    #[default]
    Serving,
    Paused {
        since: Instant,
    },
    Resumed {
        at: Instant,
    },
}

impl Pauses {
    #[inline]
    pub fn state(&self) -> PauseState {
        self.state
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        matches!(self.state, PauseState::Paused { .. })
    }

    /// Says whether that has ended a pause.
    pub fn set(&mut self, is_paused: bool, now: Instant) -> bool {
        match (self.state, is_paused) {
            (PauseState::Paused { since }, false) => {
                let ended = Arc::make_mut(&mut self.ended);
                ended.drain(..ended.len().saturating_sub(MAX_PAUSES - 1));
                ended.push(since..now);
                self.state = PauseState::Resumed { at: now };
                return true;
            }
            (PauseState::Serving | PauseState::Resumed { .. }, true) => self.state = PauseState::Paused { since: now },
            _ => {}
        }
        false
    }

    /// Notes the end of an attempt that `began` then, and says whether it was the first since a pause.
    pub fn note_attempt(&mut self, began: Instant) -> bool {
        let is_first = matches!(self.state, PauseState::Resumed { at } if at <= began);
        if is_first {
            self.state = PauseState::Serving;
        }
        is_first
    }

    /// `start`, made later by all the time that has been paused since.
    pub fn skip(&self, start: Instant) -> Instant {
        let paused = |pause: &Range<Instant>| pause.end.saturating_duration_since(pause.start.max(start));
        start + self.ended.iter().map(paused).sum::<Duration>()
    }
}
