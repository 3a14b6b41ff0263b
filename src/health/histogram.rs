//! A histogram of durations as a plain value, for series that come and go.

use std::time::Duration;

/// The upper bounds of every histogram, in microseconds: from a statement on loopback to a wait that has run into its bound.
const BOUNDS: [u32; 16] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 1_000_000, 2_500_000, 10_000_000,
    30_000_000, 60_000_000,
];

#[derive(Clone, Copy, Default)]
pub struct Histogram {
    /// The last is for what exceeds every bound.
    counts: [u64; BOUNDS.len() + 1],
    sum: Duration,
}

impl Histogram {
    #[inline]
    pub fn record(&mut self, duration: Duration) {
        let micros = u32::try_from(duration.as_micros()).unwrap_or(u32::MAX);
        self.counts[BOUNDS.partition_point(|bound| *bound < micros)] += 1;
        self.sum += duration;
    }

    pub fn merge(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(own, other)| *own += other);
        self.sum += other.sum;
    }

    /// Each bound in seconds, ending with infinity, and how many durations did not exceed it.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        let cumulative = self.counts.into_iter().scan(0, |total, count| {
            *total += count;
            Some(*total)
        });
        BOUNDS.map(|micros| f64::from(micros) / 1e6).into_iter().chain([f64::INFINITY]).zip(cumulative)
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// In seconds.
    pub fn sum(&self) -> f64 {
        self.sum.as_secs_f64()
    }
}
