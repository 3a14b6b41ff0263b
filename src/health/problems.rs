//! What clients are suffering now, or have just suffered, that no other state records.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use hashlink::LruCache;
use parking_lot::Mutex;

use super::events::cut;

/// Beyond this many, the least recent is forgotten.
const CAPACITY: usize = 256;
/// After this long without an occurrence, a problem's count starts again.
const FORGET_AFTER: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Problem {
    /// Postgres clients got a signal for this reason. A client that was logging in has no user and database.
    Signal {
        reason: &'static str,
        pool: Option<[String; 2]>,
    },
    /// This cluster refuses logins although their clients have given the right password.
    LoginRefused {
        cluster: String,
    },
    AmqpClientRefused,
    /// The broker has an alarm.
    PublisherBlocked,
    ParkingFails {
        queue: String,
    },
    /// A message keeps killing this queue's consumer, and riprap will not park it.
    QueueBlocked {
        vhost: String,
        queue: String,
    },
    /// An `error` event.
    Error {
        subject: String,
    },
}

impl Problem {
    pub fn queue_blocked(vhost: &str, queue: &str) -> Self {
        Self::QueueBlocked { vhost: vhost.into(), queue: queue.into() }
    }
}

#[derive(Clone, Debug)]
pub struct Occurrences {
    /// How often it has happened, or how many guards it has.
    pub count: u64,
    pub first: Instant,
    /// `None` while it has a guard.
    pub last: Option<Instant>,
    /// The latest.
    pub cause: String,
}

pub struct Problems(Mutex<LruCache<Problem, (Occurrences, Weak<()>)>>);

/// A problem lasts until its last guard is dropped.
#[must_use]
pub struct ProblemGuard {
    _shared: Arc<()>,
}

impl Default for Problems {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(CAPACITY)))
    }
}

impl Problems {
    /// Counts something that happens in an instant.
    pub fn note(&self, problem: Problem, cause: &str, now: Instant) {
        let mut all = self.0.lock();
        let earlier = all.remove(&problem).map(|(it, _)| it).filter(|it| it.is_remembered(now));
        let (count, first) = earlier.map_or((0, now), |it| (it.count, it.first));
        all.insert(problem, (Occurrences { count: count + 1, first, last: Some(now), cause: cut(cause) }, Weak::new()));
    }

    pub fn forget(&self, problem: &Problem) {
        self.0.lock().remove(problem);
    }

    /// Begins something that lasts, or joins others in it.
    pub fn begin(&self, problem: Problem, cause: &str, now: Instant) -> ProblemGuard {
        let mut all = self.0.lock();
        let earlier = all.remove(&problem).and_then(|(it, guards)| Some((it.first, guards.upgrade()?)));
        let (first, shared) = earlier.unwrap_or((now, Arc::default()));
        all.insert(problem, (Occurrences { count: 0, first, last: None, cause: cut(cause) }, Arc::downgrade(&shared)));
        ProblemGuard { _shared: shared }
    }

    /// The latest first.
    pub fn list(&self, now: Instant) -> Vec<(Problem, Occurrences)> {
        let current = |(problem, (it, guards)): (&Problem, &(Occurrences, Weak<()>))| {
            let guards = guards.strong_count() as u64;
            (guards > 0 || it.is_remembered(now))
                .then(|| (problem.clone(), Occurrences { count: it.count + guards, ..it.clone() }))
        };
        self.0.lock().iter().rev().filter_map(current).collect()
    }
}

impl Occurrences {
    fn is_remembered(&self, now: Instant) -> bool {
        self.last.is_some_and(|last| now < last + FORGET_AFTER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_problem_lasts_until_its_last_guard_goes_or_it_has_long_stopped_happening() {
        let (problems, start) = (Problems::default(), Instant::now());
        let counts = |now| Vec::from_iter(problems.list(now).into_iter().map(|(_, it)| it.count));
        let mut guards = Vec::from_iter((0..2).map(|_| problems.begin(Problem::PublisherBlocked, "memory", start)));
        (0..300).for_each(|_| problems.note(Problem::AmqpClientRefused, "full", start));
        assert_eq!(counts(start), [300, 2]);
        guards.pop();
        assert_eq!(counts(start + FORGET_AFTER), [1]);
        guards.pop();
        problems.note(Problem::AmqpClientRefused, "full", start + FORGET_AFTER);
        assert_eq!(counts(start + FORGET_AFTER), [1]);
    }
}
