//! Notices an endpoint that fails every message, as after a bad deploy, and paces the trials until it recovers.

use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::config::Tier;
use crate::resilience::Backoff;

/// The endpoint is failing once this much [`Evidence`] has come with no success between.
const THRESHOLD: usize = 10;
/// The messages themselves may be at fault, so one is parked this often. Otherwise they could block the queue for ever.
pub const PARK_EVERY: Duration = Duration::from_secs(10 * 60);

pub(super) struct Streak {
    backoff: Backoff,
    state: State,
}

enum State {
    /// The evidence since the endpoint last worked.
    Counting(usize),
    Failing {
        trials: u32,
        next_trial: Instant,
        next_parking: Instant,
    },
}

/// How strongly one message's failure suggests that every message would fail.
#[derive(Clone, Copy)]
pub(super) enum Evidence {
    None = 0,
    /// Its failures were transient, or it reached `max_hold`. It has had a long time to succeed.
    OutOfRetries = 1,
    /// Such as 404 or 500.
    Response = 2,
}

/// What to do with a message that has failed.
#[derive(Debug, PartialEq)]
pub(super) enum Decision {
    /// Retry or park it as usual.
    Count,
    /// Keep it, and use none of its retries.
    Keep,
    Park,
}

impl Streak {
    pub fn new(patient: Tier) -> Self {
        Self { backoff: patient.backoff(), state: State::Counting(0) }
    }

    /// The endpoint has accepted a message, or has read one and found it invalid.
    pub fn reset(&mut self) {
        self.state = State::Counting(0);
    }

    pub fn failed(&mut self, evidence: Evidence, now: Instant, rng: &mut Rng) -> Decision {
        match &mut self.state {
            State::Counting(sum) if *sum + (evidence as usize) < THRESHOLD => {
                *sum += evidence as usize;
                Decision::Count
            }
            State::Counting(_) => {
                let next_trial = now + self.backoff.pause(0, rng);
                self.state = State::Failing { trials: 0, next_trial, next_parking: now + PARK_EVERY };
                Decision::Keep
            }
            State::Failing { trials, next_trial, next_parking } => {
                *next_trial = now + self.backoff.pause(*trials, rng);
                if now < *next_parking {
                    return Decision::Keep;
                }
                *next_parking = now + PARK_EVERY;
                Decision::Park
            }
        }
    }

    /// `None` unless the endpoint is failing.
    pub fn next_trial(&self) -> Option<Instant> {
        if let State::Failing { next_trial, .. } = self.state { Some(next_trial) } else { None }
    }

    pub fn trial_began(&mut self) {
        if let State::Failing { trials, .. } = &mut self.state {
            *trials = trials.saturating_add(1);
        }
    }
}
