//! `[amqp.patient]` and `[amqp.quick]`: a retry schedule.

use std::time::Duration;
use std::{fmt, iter};

use humantime::format_duration;

use crate::config::read::Section;
use crate::resilience::Backoff;

/// A printed schedule lists no more pauses than this.
const MAX_SHOWN: usize = 20;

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

    pub const QUICK: Self = Self { retries: 3, max_pause: Duration::from_secs(10), ..Self::PATIENT };

    pub fn backoff(self) -> Backoff {
        Backoff { first: self.first_pause, max: self.max_pause, multiplier: self.multiplier, jitter: self.jitter }
    }

    pub(super) fn read(section: &mut Section, base: Self) -> Self {
        let tier = Self {
            retries: section.within("retries", base.retries, 0..=10_000),
            first_pause: section.or("first_pause", base.first_pause),
            max_pause: section.or("max_pause", base.max_pause),
            multiplier: section.within("multiplier", base.multiplier, 1.0..=100.0),
            jitter: section.within("jitter", base.jitter, 0.0..=1.0),
        };
        section.ensure(tier.first_pause <= tier.max_pause, "max_pause", "it is under first_pause; raise it");
        tier
    }

    /// The sum of the pauses, before jitter.
    pub fn total(&self) -> Duration {
        self.pauses().sum()
    }

    fn pauses(&self) -> impl Iterator<Item = Duration> {
        let next = |pause: &Duration| Some(pause.mul_f64(self.multiplier).min(self.max_pause));
        iter::successors(Some(self.first_pause), next).take(self.retries)
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.retries == 0 {
            return f.write_str("no retries");
        }
        let show = |pause: Duration| format_duration(Duration::from_millis(pause.as_millis() as u64));
        let mut pauses: Vec<_> = (self.pauses().take(MAX_SHOWN).map(|it| show(it).to_string())).collect();
        pauses.extend((self.retries > MAX_SHOWN).then(|| "…".to_owned()));
        write!(
            f,
            "{} {}, after {} (each ±{:.0}%); {} in total",
            self.retries,
            if self.retries == 1 { "retry" } else { "retries" },
            pauses.join(", "),
            self.jitter * 100.0,
            show(self.total()),
        )
    }
}
