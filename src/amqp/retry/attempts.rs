//! How often one message has been tried, in each tier.

use std::time::Duration;

use fastrand::Rng;

use crate::amqp::wire::{Header, Malformed};
use crate::config::Retries;

pub const ATTEMPT_HEADER: &str = "x-riprap-attempt";

/// The kind of a failure, which selects its retry tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Patient,
    Quick,
    Rejected,
    /// Its consumers keep dying while they hold it.
    Crashed,
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Self::Patient => "patient",
            Self::Quick => "quick",
            Self::Rejected => "rejected",
            Self::Crashed => "crashed",
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Attempts {
    deliveries: u32,
    patient: u32,
    quick: u32,
}

impl Attempts {
    pub fn deliveries(self) -> u32 {
        self.deliveries
    }

    pub fn delivered(&mut self) {
        self.deliveries += 1;
    }

    /// Uses one of the tier's retries, and returns the pause before it. `None` means give up.
    pub fn retry(&mut self, cause: Cause, retries: &Retries, rng: &mut Rng) -> Option<Duration> {
        let (spent, tier) = match cause {
            Cause::Patient => (&mut self.patient, &retries.patient),
            Cause::Quick => (&mut self.quick, &retries.quick),
            Cause::Rejected | Cause::Crashed => return None,
        };
        if *spent as usize >= tier.retries {
            return None;
        }
        *spent += 1;
        Some(tier.backoff().pause(*spent - 1, rng))
    }

    /// Adds [`ATTEMPT_HEADER`] to a header frame's payload.
    pub fn add_header(self, header: &[u8]) -> Result<Vec<u8>, Malformed> {
        let header = Header::parse(header)?;
        let mut headers = header.headers().without(&[ATTEMPT_HEADER])?;
        headers.push_count(ATTEMPT_HEADER, self.deliveries);
        Ok(header.encode_with(headers.as_table()))
    }
}
