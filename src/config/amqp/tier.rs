//! `[amqp.patient]` and `[amqp.quick]`: a retry schedule.

use std::iter;
use std::time::Duration;

use crate::config::read::Section;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tier {
    pub retries: usize,
    pub first_pause: Duration,
    pub max_pause: Duration,
    pub multiplier: f64,
    pub jitter: f64,
}

impl Tier {
    pub const PATIENT: Self = Self {
        retries: 12,
        first_pause: Duration::from_secs(1),
        max_pause: Duration::from_secs(60),
        multiplier: 2.0,
        jitter: 0.2,
    };

    pub const QUICK: Self = Self {
        retries: 3,
        max_pause: Duration::from_secs(10),
        ..Self::PATIENT
    };

    pub(super) fn read(section: &mut Section, base: Self) -> Self {
        let tier = Self {
            retries: section.within("retries", base.retries, 0..=10_000),
            first_pause: section.or("first_pause", base.first_pause),
            max_pause: section.or("max_pause", base.max_pause),
            multiplier: section.within("multiplier", base.multiplier, 1.0..=100.0),
            jitter: section.within("jitter", base.jitter, 0.0..=1.0),
        };
        section.ensure(
            tier.first_pause <= tier.max_pause,
            "max_pause",
            "it is under first_pause; raise it",
        );
        tier
    }

    /// The sum of the pauses, before jitter.
    pub fn total(&self) -> Duration {
        let next = |pause: &Duration| Some(pause.mul_f64(self.multiplier).min(self.max_pause));
        iter::successors(Some(self.first_pause), next)
            .take(self.retries)
            .sum()
    }
}
