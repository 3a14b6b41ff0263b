//! Works out how long a client may wait for a cluster, given its outages and the operator's pauses.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::pauses::{PauseState, Pauses};
use crate::health::Paused;
use crate::resilience::Breaker;

/// Past this many, the databases that are not paused any more are forgotten.
const MAX_DATABASES: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct Availability {
    pub breaker: Breaker,
    pauses: Pauses,
    /// Each database that has been paused by name. Its pauses include the cluster's.
    databases: Arc<BTreeMap<Box<[u8]>, Pauses>>,
}

impl From<Breaker> for Availability {
    fn from(breaker: Breaker) -> Self {
        Self { breaker, pauses: Pauses::default(), databases: Arc::default() }
    }
}

impl Availability {
    /// As the clients of `database` find it.
    pub fn of(&self, database: &[u8]) -> Self {
        Self { breaker: self.breaker, pauses: self.pauses_of(database).clone(), databases: self.databases.clone() }
    }

    /// Whether `database` is paused, by name or with all others.
    pub fn is_paused_for(&self, database: &[u8]) -> bool {
        self.pauses_of(database).is_paused()
    }

    fn pauses_of(&self, database: &[u8]) -> &Pauses {
        self.databases.get(database).unwrap_or(&self.pauses)
    }

    /// Says whether that has ended a pause.
    pub fn set_paused(&mut self, paused: &Paused, now: Instant) -> bool {
        let databases = Arc::make_mut(&mut self.databases);
        if databases.len() > MAX_DATABASES {
            databases.retain(|_, pauses| pauses.is_paused() && !self.pauses.is_paused());
        }
        for database in &paused.databases {
            databases.entry(database.clone()).or_insert_with(|| self.pauses.clone());
        }
        let has_ended = self.pauses.set(paused.all, now);
        databases.iter_mut().fold(has_ended, |any, (database, pauses)| any | pauses.set(paused.covers(database), now))
    }

    /// Notes the end of an attempt that `began` then, and says whether it was the first since a pause.
    pub fn note_attempt(&mut self, began: Instant) -> bool {
        let is_first = self.pauses.note_attempt(began);
        Arc::make_mut(&mut self.databases).values_mut().fold(is_first, |any, pauses| any | pauses.note_attempt(began))
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        self.pauses.is_paused()
    }

    /// Whether no server can be asked anything now.
    pub fn is_unavailable(&self) -> bool {
        self.is_paused() || self.breaker.is_down()
    }

    /// The breaker with paused time left out. `None` during a pause, when no wait times out.
    pub fn effective_breaker(&self) -> Option<Breaker> {
        match (self.pauses.state(), self.breaker) {
            (PauseState::Paused { .. }, _) => None,
            (PauseState::Resumed { at }, Breaker::Down { .. }) => Some(Breaker::Up { since: at }),
            (_, Breaker::Down { since }) => Some(Breaker::Down { since: self.skip_pauses(since) }),
            (_, Breaker::Up { since }) => Some(Breaker::Up { since: self.skip_pauses(since) }),
        }
    }

    /// `start`, made later by all the time that has been paused since.
    pub fn skip_pauses(&self, start: Instant) -> Instant {
        self.pauses.skip(start)
    }

    /// As [`Breaker::opens_at`].
    pub fn opens_at(&self, outage: Option<Duration>) -> Option<Instant> {
        self.effective_breaker()?.opens_at(outage)
    }

    /// As [`Breaker::deadline`].
    pub fn deadline(&self, began: Instant, connect: Option<Duration>, outage: Option<Duration>) -> Option<Instant> {
        self.effective_breaker()?.deadline(self.skip_pauses(began), connect, outage)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONNECT: Option<Duration> = Some(Duration::from_secs(15));
    const OUTAGE: Option<Duration> = Some(Duration::from_secs(20));

    fn clock() -> impl Fn(u64) -> Instant {
        let start = Instant::now();
        move |seconds| start + Duration::from_secs(seconds)
    }

    #[test]
    fn paused_time_is_charged_to_no_wait() {
        let at = clock();
        let mut availability = Availability::from(Breaker::Up { since: at(0) });
        availability.set_paused(&Paused::ALL, at(10));
        availability.set_paused(&Paused::ALL, at(50));
        assert_eq!(availability.deadline(at(5), CONNECT, OUTAGE), None);
        availability.set_paused(&Paused::default(), at(110));
        let deadlines =
            |availability: &Availability| [5, 60, 111].map(|began| availability.deadline(at(began), CONNECT, OUTAGE));
        assert_eq!(deadlines(&availability), [120, 125, 126].map(|end| Some(at(end))));

        availability.set_paused(&Paused::ALL, at(112));
        availability.set_paused(&Paused::default(), at(212));
        assert_eq!(deadlines(&availability), [220, 225, 226].map(|end| Some(at(end))));
    }

    #[test]
    fn a_database_is_charged_for_neither_its_own_pauses_nor_the_clusters() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut availability = Availability::from(Breaker::Up { since: start });
        let paused = |all| Paused { all, databases: [b"a"[..].into()].into() };
        availability.set_paused(&paused(false), at(10));
        assert!(availability.is_paused_for(b"a") && !availability.is_paused_for(b"b"));
        availability.set_paused(&paused(true), at(20));
        availability.set_paused(&Paused::ALL, at(25));
        assert!(availability.is_paused_for(b"a"));
        availability.set_paused(&Paused::default(), at(30));
        assert_eq!([b"a", b"b"].map(|name| availability.of(name).skip_pauses(at(5))), [at(25), at(15)]);
    }

    #[test]
    fn a_pause_does_not_age_an_outage() {
        let at = clock();
        let mut availability = Availability::from(Breaker::Down { since: at(0) });
        availability.set_paused(&Paused::ALL, at(5));
        availability.set_paused(&Paused::default(), at(105));
        assert!(availability.note_attempt(at(105)));
        assert_eq!(availability.opens_at(OUTAGE), Some(at(120)));
    }

    #[test]
    fn an_open_breaker_fails_nobody_until_a_server_has_been_tried_after_the_pause() {
        let at = clock();
        let mut availability = Availability::from(Breaker::Down { since: at(0) });
        availability.set_paused(&Paused::ALL, at(50));
        availability.set_paused(&Paused::default(), at(60));
        assert!(!availability.note_attempt(at(49)), "begun before the pause");
        assert_eq!(availability.deadline(at(55), CONNECT, OUTAGE), Some(at(75)));
        assert!(availability.note_attempt(at(60)));
        assert_eq!(availability.deadline(at(55), CONNECT, OUTAGE), Some(at(30)));
    }
}
