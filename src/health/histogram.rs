//! A histogram of durations as a plain value, for series that come and go.

use std::time::Duration;

/// The upper bounds of every histogram: from a statement on loopback to a wait that has run into its bound.
pub const SECONDS: [f64; 16] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 60.0];

#[derive(Clone, Copy, Default)]
pub struct Histogram {
    /// The last is for what exceeds every bound.
    counts: [u64; SECONDS.len() + 1],
    sum: f64,
}

impl Histogram {
    pub fn record(&mut self, duration: Duration) {
        let seconds = duration.as_secs_f64();
        self.counts[SECONDS.partition_point(|bound| *bound < seconds)] += 1;
        self.sum += seconds;
    }

    pub fn merge(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(own, other)| *own += other);
        self.sum += other.sum;
    }

    /// Each bound, ending with infinity, and how many durations did not exceed it.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        let cumulative = self.counts.into_iter().scan(0, |total, count| {
            *total += count;
            Some(*total)
        });
        SECONDS.into_iter().chain([f64::INFINITY]).zip(cumulative)
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub fn sum(&self) -> f64 {
        self.sum
    }
}
