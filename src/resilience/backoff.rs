//! Pauses that grow, and jitter that keeps replicas from acting in step.

use std::time::Duration;

use fastrand::Rng;

#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    pub first: Duration,
    /// The longest pause, before jitter.
    pub max: Duration,
    pub multiplier: f64,
    /// How far a pause may stray either way, as a share of it.
    pub jitter: f64,
}

impl Backoff {
    /// The pause after `failures` earlier pauses.
    pub fn pause(&self, failures: u32, rng: &mut Rng) -> Duration {
        let grown = self.first.as_secs_f64() * self.multiplier.powf(f64::from(failures));
        jitter(Duration::from_secs_f64(grown.min(self.max.as_secs_f64())), self.jitter, rng)
    }
}

/// `duration`, moved by up to `share` of itself either way.
pub fn jitter(duration: Duration, share: f64, rng: &mut Rng) -> Duration {
    duration.mul_f64(1.0 + share.clamp(0.0, 1.0) * (2.0 * rng.f64() - 1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOUBLING: Backoff =
        Backoff { first: Duration::from_secs(1), max: Duration::from_secs(10), multiplier: 2.0, jitter: 0.0 };

    #[test]
    fn pauses_grow_to_the_longest_and_stay_there() {
        let mut rng = Rng::with_seed(1);
        let pauses = [0, 1, 2, 3, 4, u32::MAX].map(|n| DOUBLING.pause(n, &mut rng).as_secs());
        assert_eq!(pauses, [1, 2, 4, 8, 10, 10]);
    }

    #[test]
    fn jitter_fills_its_range_and_never_leaves_it() {
        let mut rng = Rng::with_seed(1);
        let backoff = Backoff { jitter: 0.2, ..DOUBLING };
        let pauses: Vec<_> = (0..1000).map(|_| backoff.pause(0, &mut rng).as_millis()).collect();
        assert!((800..810).contains(pauses.iter().min().unwrap()));
        assert!((1190..=1200).contains(pauses.iter().max().unwrap()));
    }
}
