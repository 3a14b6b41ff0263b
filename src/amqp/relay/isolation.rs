//! Has a connection's client hold one suspect, and nothing else, so that a crash can be blamed on that message.
//!
//! Each wait has a limit, since a client may hold a message for long, or wait for a whole batch before it acks.

use std::time::{Duration, Instant};

use super::tags::ClientTag;

/// How long a suspect waits for the client to finish its other messages.
const CLEARING: Duration = Duration::from_secs(1);
/// How long a suspect is alone with a client that may work in batches.
const BRIEFLY: Duration = Duration::from_secs(1);
/// The longest that a suspect is alone is two to this power, in seconds.
const MAX_DOUBLINGS: u32 = 6;

#[derive(Default)]
pub(super) struct Isolation {
    state: State,
    /// A suspect may be waiting for its turn.
    has_suspects: bool,
    /// The client has finished a suspect only after it was given more, so it may work in batches.
    may_batch: bool,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Idle,
    Clearing {
        until: Instant,
    },
    Alone {
        trial: Trial,
        until: Instant,
    },
    /// The client gets other messages too, but no suspect.
    Shared {
        trial: Trial,
        until: Instant,
    },
    /// The client gets every message.
    Lifted(Trial),
}

/// The suspect that the client was given. Plain data.
#[derive(Clone, Copy)]
pub(super) struct Trial {
    pub channel: u16,
    pub tag: ClientTag,
    pub crashes: u32,
}

/// The state of the connection. Plain data.
pub(super) struct ClientLoad {
    pub holds_any: bool,
    pub holds_trial: bool,
    pub has_suspects: bool,
    /// The client has room for one of them.
    pub can_deliver: bool,
}

impl Trial {
    /// It doubles with each crash, so that in the end a slow job or a hang is alone throughout.
    fn time_limit(self) -> Duration {
        Duration::from_secs(1 << self.crashes.saturating_sub(1).min(MAX_DOUBLINGS))
    }
}

impl Isolation {
    #[inline]
    pub fn is_active(&self) -> bool {
        self.has_suspects || !matches!(self.state, State::Idle)
    }

    /// Whether other messages must wait.
    #[inline]
    pub fn holds_back(&self) -> bool {
        matches!(self.state, State::Clearing { .. } | State::Alone { .. })
    }

    /// Whether the client has held a suspect for so long that it gets other messages too.
    pub fn awaits_batch(&self) -> bool {
        matches!(self.state, State::Shared { .. } | State::Lifted(_))
    }

    pub fn suspect_is_due(&mut self) {
        self.has_suspects = true;
    }

    pub fn trial(&self) -> Option<Trial> {
        match self.state {
            State::Alone { trial, .. } | State::Shared { trial, .. } | State::Lifted(trial) => Some(trial),
            State::Idle | State::Clearing { .. } => None,
        }
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        match self.state {
            State::Clearing { until } | State::Alone { until, .. } | State::Shared { until, .. } => Some(until),
            State::Idle | State::Lifted(_) => None,
        }
    }

    /// Returns whether to deliver a suspect now.
    pub fn advance(&mut self, load: &ClientLoad, now: Instant) -> bool {
        self.has_suspects = load.has_suspects;
        self.may_batch |= self.awaits_batch() && !load.holds_trial;
        self.state = match self.state {
            State::Alone { trial, until } if load.holds_trial && until <= now => {
                State::Shared { trial, until: now + trial.time_limit() }
            }
            State::Shared { trial, until } if load.holds_trial && until <= now => State::Lifted(trial),
            state if load.holds_trial => state,
            _ if !load.can_deliver => State::Idle,
            clearing @ State::Clearing { .. } => clearing,
            _ => State::Clearing { until: now + CLEARING },
        };
        match self.state {
            State::Clearing { until } => !load.holds_any || until <= now,
            State::Lifted(_) => load.can_deliver,
            _ => false,
        }
    }

    pub fn delivered(&mut self, trial: Trial, now: Instant) {
        if let State::Clearing { .. } = self.state {
            self.state = State::Alone { trial, until: now + if self.may_batch { BRIEFLY } else { trial.time_limit() } };
        }
    }
}
