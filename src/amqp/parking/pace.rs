//! Spaces a replay's batches so that no second has more messages than its rate.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

/// A higher rate sends several messages at a time.
const MAX_BATCHES_A_SECOND: u32 = 50;

pub(super) struct Pace {
    batch_size: u32,
    /// The pause that each message earns.
    cost: Duration,
    next: Instant,
}

impl Pace {
    pub fn new(rate: Option<NonZeroU32>, now: Instant) -> Self {
        let Some(rate) = rate else { return Self { batch_size: u32::MAX, cost: Duration::ZERO, next: now } };
        let batch_size = rate.get().div_ceil(MAX_BATCHES_A_SECOND);
        // A second can end with a whole batch, before the pause that the batch earns.
        let cost = Duration::from_nanos(1_000_000_000_u64.div_ceil((rate.get() - batch_size + 1).into()));
        Self { batch_size, cost, next: now }
    }

    pub fn batch_size(&self) -> u32 {
        self.batch_size
    }

    /// When the next batch may begin.
    pub fn next(&self) -> Instant {
        self.next
    }

    /// Time that went unused is not made up for.
    pub fn sent(&mut self, count: u32, began: Instant) {
        self.next = began + self.cost * count;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_second_has_more_than_the_rate_whatever_the_batches_and_most_of_the_rate_is_used() {
        let (start, mut rng) = (Instant::now(), fastrand::Rng::with_seed(1));
        for rate in [1, 7, 50, 51, 333, 5000] {
            let (mut pace, mut sent) = (Pace::new(NonZeroU32::new(rate), start), Vec::new());
            while pace.next() < start + Duration::from_secs(10) {
                let count = rng.u32(1..=pace.batch_size());
                sent.extend((0..count).map(|_| pace.next()));
                pace.sent(count, pace.next());
            }
            let rate = rate as usize;
            assert!(sent.windows(rate + 1).all(|it| it[rate] - it[0] >= Duration::from_secs(1)), "{rate}");
            assert!(sent.len() * 100 >= rate * 970, "{rate}");
        }
    }
}
