//! Keeps one database's catalog current for all the sessions that use it.
//!
//! It has no connection of its own. A session that finds a survey due runs it between two transactions, and other
//! sessions wait for the result. So a database that no client uses gets no queries.

use std::collections::HashSet;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::RwLock;

use crate::postgres::catalog::{Catalog, Hazards, Progress, Survey};
use crate::postgres::wire::Notice;
use crate::postgres::wire::backend::Row;

/// How long a survey counts as current: this many times what it costs the server, within the two limits.
const PERIOD_PER_COST: u32 = 64;
const MIN_PERIOD: Duration = Duration::from_secs(1);
const MAX_PERIOD: Duration = Duration::from_secs(10);
/// How long sessions wait for a survey on another connection, which may have gone silent, before one runs its own.
const MAX_WAIT: Duration = Duration::from_secs(1);
/// How many names are remembered as naming nothing.
const MAX_MISSING: usize = 4096;

#[derive(Default)]
pub struct Surveyor {
    state: RwLock<State>,
    /// Changes with the catalog, and when DDL makes it outdated. It is written under the lock.
    version: AtomicU64,
}

#[derive(Default)]
struct State {
    catalog: Arc<Catalog>,
    /// Surveys are numbered in the order in which they began.
    begun: u64,
    finished: u64,
    /// The first survey that can have seen all the DDL that passed through riprap.
    required: u64,
    /// When the survey with the number `begun` began, while it runs.
    running_since: Option<Instant>,
    waiters: Vec<Waker>,
    confirmed_at: Option<Instant>,
    period: Duration,
    /// The latest survey's query failed.
    has_failed: bool,
    /// Names that are no function or relation, such as aliases.
    missing: HashSet<Box<[u8]>>,
    unnoticed_since: Option<Instant>,
    is_fixed: bool,
}

/// Which catalog is current, and until when.
#[derive(Clone, Copy)]
pub struct Current {
    pub version: u64,
    pub digest: u64,
    pub hazards: Hazards,
    pub until: Instant,
    /// From then on, a session that asks for [`Need::Renewed`] runs the next survey.
    pub renew_at: Instant,
}

/// What a session asks of the catalog.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Current,
    /// As `Current`, and it renews a survey that is about to expire, so that nobody has to wait.
    Renewed,
    /// The result of a survey that begins after this moment.
    New,
    /// The result of the survey with this number, or of a later one.
    Number(u64),
}

pub enum Answer {
    Current(Current),
    /// The session is woken when the survey that is running ends, and should ask again at this time in any case.
    Wait(Instant),
    Run(SurveyRun),
}

impl Surveyor {
    /// A surveyor that takes `catalog` to be right for ever.
    pub fn fixed(catalog: Catalog) -> Self {
        let state = State { catalog: Arc::new(catalog), is_fixed: true, ..State::default() };
        Self { state: state.into(), version: 0.into() }
    }

    #[inline]
    pub fn with_catalog<T>(&self, read: impl FnOnce(&Catalog) -> T) -> T {
        read(&self.state.read().catalog)
    }

    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    /// Unless the answer is a current catalog, this updates `need` to the survey that will do.
    pub fn poll(self: &Arc<Self>, need: &mut Need, waker: &Waker, now: Instant) -> Answer {
        let mut state = self.state.write();
        let until = state.confirmed_at.map_or(now, |at| at + state.period);
        let is_running = state.running_since.is_some();
        let number = match *need {
            _ if state.is_fixed => 0,
            Need::Number(number) => number,
            Need::New => state.begun + 1,
            Need::Renewed if !is_running && until <= now + state.period / 8 => state.begun + 1,
            _ if until <= now => state.required.max(state.begun + u64::from(!is_running)),
            _ => state.required,
        };
        if state.finished >= number {
            // DDL since the survey that this session waited for leaves it a catalog that is outdated at once.
            let until = if state.is_fixed { now + MAX_PERIOD } else { until };
            let until = if state.finished < state.required { now } else { until };
            let renew_at = until.checked_sub(state.period / 8).unwrap_or(until);
            return Answer::Current(Current {
                version: self.version(),
                digest: state.catalog.digest(),
                hazards: state.catalog.hazards(),
                until,
                renew_at,
            });
        }
        *need = Need::Number(number);
        if let Some(limit) = state.running_since.map(|since| since + MAX_WAIT).filter(|limit| now < *limit) {
            if !state.waiters.iter().any(|waiter| waiter.will_wake(waker)) {
                state.waiters.push(waker.clone());
            }
            return Answer::Wait(limit);
        }
        (state.begun, state.running_since) = (state.begun + 1, Some(now));
        let survey = Survey::new(Some(state.catalog.clone()));
        Answer::Run(SurveyRun { survey, turn: Turn { surveyor: self.clone(), number: state.begun } })
    }

    /// DDL may have committed.
    pub fn invalidate(&self) {
        let mut state = self.state.write();
        if !state.is_fixed {
            state.required = state.begun + 1;
            self.version.fetch_add(1, Ordering::Release);
        }
    }

    pub fn is_missing(&self, name: &[u8]) -> bool {
        self.state.read().missing.contains(name)
    }

    /// A statement with these `names` has succeeded, although the catalog lacks them.
    pub fn note_missing(&self, names: &[Box<[u8]>]) {
        let missing = &mut self.state.write().missing;
        if missing.len() >= MAX_MISSING {
            missing.clear();
        }
        missing.extend(names.iter().cloned());
    }

    /// If the database's code last changed behind riprap's back, the time from which that may have gone unnoticed.
    pub fn unnoticed_since(&self) -> Option<Instant> {
        self.state.read().unnoticed_since
    }
}

/// A survey that a session is running.
pub struct SurveyRun {
    survey: Box<Survey>,
    turn: Turn,
}

pub enum Outcome {
    Next(SurveyRun),
    Done,
    /// The catalog has become unreadable, for this reason.
    Failed(String),
}

/// Dropping it wakes the sessions that wait, however the survey ended.
struct Turn {
    surveyor: Arc<Surveyor>,
    number: u64,
}

impl SurveyRun {
    pub fn sql(&self) -> String {
        self.survey.sql()
    }

    pub fn row(&mut self, row: Row) {
        self.survey.row(row);
    }

    pub fn finish(self, error: Option<Notice>, now: Instant) -> Outcome {
        let Self { survey, turn } = self;
        let progress = match error {
            None => survey.finish(),
            // The first failure may be the doing of one client's timeout, so the survey is tried again.
            Some(_) if !mem::replace(&mut turn.surveyor.state.write().has_failed, true) => return Outcome::Done,
            Some(error) => survey.give_up(&error.to_string()),
        };
        match progress {
            Progress::Next(survey) => Outcome::Next(Self { survey, turn }),
            Progress::Done { catalog, cost } => turn.finish(catalog, cost, now),
        }
    }
}

impl Turn {
    fn finish(&self, catalog: Arc<Catalog>, cost: Option<Duration>, now: Instant) -> Outcome {
        let mut state = self.surveyor.state.write();
        // One slow survey on a busy server must not stretch the period, so it doubles at most.
        let longest = (state.period * 2).clamp(MIN_PERIOD, MAX_PERIOD);
        let period = match cost {
            _ if !catalog.has_fingerprint() => MAX_PERIOD,
            _ if !state.catalog.has_fingerprint() => MIN_PERIOD,
            Some(cost) => cost.saturating_mul(PERIOD_PER_COST).clamp(MIN_PERIOD, longest),
            None => state.period,
        };
        let failure = catalog.failure().filter(|_| state.catalog.failure().is_none()).map(String::from);
        state.has_failed = !catalog.has_fingerprint();
        self.publish(&mut state, catalog, period, now);
        failure.map_or(Outcome::Done, Outcome::Failed)
    }

    fn publish(&self, state: &mut State, catalog: Arc<Catalog>, period: Duration, now: Instant) {
        if self.number < state.finished {
            return;
        }
        if catalog.digest() != state.catalog.digest() {
            state.unnoticed_since = state.confirmed_at.filter(|_| state.required <= state.finished);
        }
        if !Arc::ptr_eq(&catalog, &state.catalog) {
            self.surveyor.version.fetch_add(1, Ordering::Release);
        }
        (state.catalog, state.finished, state.confirmed_at, state.period) = (catalog, self.number, Some(now), period);
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut state = self.surveyor.state.write();
        if state.begun == self.number {
            state.running_since = None;
        }
        state.waiters.drain(..).for_each(Waker::wake);
    }
}
