//! When the next sweep and the next dial are due.

use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::resilience::{Backoff, jitter};

const JITTER: f64 = 0.1;
/// Further sweeps after an outage, since a worker can mark its job as failed only once the database is back.
const FOLLOW_UPS: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(30)];
/// With its jitter, a pause before a lost server is dialled again is at most 1 s.
const REDIAL: Backoff =
    Backoff { first: Duration::from_millis(100), max: Duration::from_millis(800), multiplier: 2.0, jitter: 0.25 };
/// A server logs each login that it refuses.
const AFTER_REFUSAL: Backoff = Backoff { max: Duration::from_secs(5), ..REDIAL };
/// Each new connection sweeps at once, so a sweep that itself ends the connection must slow down.
const MAX_AFTER_INTERRUPTION: Duration = Duration::from_secs(60);

pub struct Schedule {
    every: Duration,
    due: Instant,
    restored_at: Option<Instant>,
    /// The database has been out of reach since the last connection was made.
    was_lost: bool,
    failed_dials: u32,
    /// Sweeps in a row that lost their connection.
    interruptions: u32,
    rng: Rng,
}

impl Schedule {
    pub fn new(every: Duration, now: Instant, rng: Rng) -> Self {
        Self { every, due: now, restored_at: None, was_lost: false, failed_dials: 0, interruptions: 0, rng }
    }

    /// When the next sweep is due.
    pub fn due(&self) -> Instant {
        self.due
    }

    /// A sweep is due, since jobs may have got stuck while there was no connection.
    pub fn connected(&mut self, now: Instant) {
        (self.due, self.failed_dials) = (now, 0);
        if std::mem::take(&mut self.was_lost) {
            self.restored_at = Some(now);
        }
    }

    /// The gateway has seen an outage end, which this connection may not have noticed.
    pub fn outage_ended(&mut self, now: Instant) {
        (self.due, self.restored_at) = (now, Some(now));
    }

    /// A sweep has finished, with or without errors.
    pub fn swept(&mut self, now: Instant) {
        self.interruptions = 0;
        self.missed(now);
    }

    /// A sweep was due, and there was no connection.
    pub fn missed(&mut self, now: Instant) {
        let follow_ups = self.restored_at.into_iter().flat_map(|at| FOLLOW_UPS.map(|delay| at + delay));
        let regular = now + jitter(self.every, JITTER, &mut self.rng);
        self.due = follow_ups.filter(|at| *at > now).fold(regular, Instant::min);
    }

    /// The pause before the next dial, after one that failed or a connection that ended while idle.
    pub fn lost(&mut self, is_refusal: bool) -> Duration {
        let pause = if is_refusal { AFTER_REFUSAL } else { REDIAL }.pause(self.failed_dials, &mut self.rng);
        (self.was_lost, self.failed_dials) = (true, self.failed_dials.saturating_add(1));
        pause
    }

    /// The pause before the next dial, after a sweep that lost its connection.
    pub fn interrupted(&mut self, now: Instant) -> Duration {
        let pause =
            Backoff { max: self.every.min(MAX_AFTER_INTERRUPTION), ..REDIAL }.pause(self.interruptions, &mut self.rng);
        (self.was_lost, self.interruptions) = (true, self.interruptions.saturating_add(1));
        self.missed(now);
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hourly(now: Instant) -> Schedule {
        Schedule::new(Duration::from_secs(3600), now, Rng::with_seed(1))
    }

    /// How many seconds after `since` each of the next `N` sweeps runs.
    fn sweeps<const N: usize>(schedule: &mut Schedule, since: Instant) -> [u64; N] {
        std::array::from_fn(|_| {
            let now = schedule.due;
            schedule.swept(now);
            (now - since).as_secs()
        })
    }

    #[test]
    fn sweeps_run_at_start_and_then_about_every_so_often() {
        let start = Instant::now();
        let mut schedule = hourly(start);
        schedule.connected(start);
        let times: [_; 100] = sweeps(&mut schedule, start);
        let gaps = || times.windows(2).map(|pair| pair[1] - pair[0]);
        assert_eq!(times[0], 0);
        assert!((3240..3300).contains(&gaps().min().unwrap()) && (3900..=3961).contains(&gaps().max().unwrap()));
    }

    #[test]
    fn a_return_brings_a_sweep_at_once_and_two_more_for_jobs_that_are_marked_late() {
        let start = Instant::now();
        let mut schedule = hourly(start);
        schedule.swept(start);
        assert!((0..100).all(|_| schedule.lost(false) <= Duration::from_secs(1)));
        let back = start + Duration::from_secs(100);
        schedule.connected(back);
        assert!(matches!(sweeps(&mut schedule, back), [0, 5, 30, (3000..)]));
    }

    #[test]
    fn a_sweep_that_keeps_ending_its_connection_slows_down_until_one_finishes() {
        let now = Instant::now();
        let mut schedule = hourly(now);
        let interrupted = |schedule: &mut Schedule| {
            schedule.connected(now);
            schedule.interrupted(now).as_secs()
        };
        assert!(matches!([(); 12].map(|()| interrupted(&mut schedule)), [0, .., 45..=75]));
        schedule.swept(now);
        assert_eq!(interrupted(&mut schedule), 0);
    }
}
