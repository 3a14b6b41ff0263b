//! What is known about one message's failures, for its parked copy.

use std::time::Instant;

use super::Cause;
use crate::health::{Code, Codes};

#[derive(Clone)]
pub struct History {
    first_failure: Instant,
    /// The kind of the latest failure, and the SQLSTATEs that the consumer's address got during that attempt.
    latest: Option<(Cause, Codes)>,
    sqlstate: Option<Code>,
}

impl History {
    pub fn new(first_failure: Instant) -> Self {
        Self { first_failure, latest: None, sqlstate: None }
    }

    pub fn first_failure(&self) -> Instant {
        self.first_failure
    }

    /// The likeliest cause of the latest failure.
    pub fn sqlstate(&self) -> Option<Code> {
        self.sqlstate
    }

    /// Other work at the consumer's address has errors too. So a code that the previous attempt also met is preferred,
    /// and none is believed if that attempt failed in the same way without any.
    pub fn failed(&mut self, cause: Cause, codes: Codes) {
        self.sqlstate = match self.latest.as_ref().filter(|(before, _)| *before == cause && cause != Cause::Patient) {
            Some((_, before)) if before.is_empty() => None,
            Some((_, before)) => codes.iter().find(|code| before.contains(code)).or(codes.first()).copied(),
            None => codes.first().copied(),
        };
        self.latest = Some((cause, codes));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_of_other_work_at_the_same_address_is_not_taken_for_the_cause() {
        let after = |attempts: &[(Cause, &[&Code])]| {
            let mut history = History::new(Instant::now());
            attempts.iter().for_each(|(cause, codes)| history.failed(*cause, codes.iter().map(|it| **it).collect()));
            history.sqlstate()
        };
        let (own, other) = (b"23505", b"22012");
        assert_eq!(after(&[(Cause::Rejected, &[own, other])]), Some(*own));
        assert_eq!(after(&[(Cause::Quick, &[own]), (Cause::Quick, &[other, own])]), Some(*own));
        assert_eq!(after(&[(Cause::Quick, &[]), (Cause::Quick, &[other])]), None);
        assert_eq!(after(&[(Cause::Quick, &[other]), (Cause::Quick, &[])]), None);
        assert_eq!(after(&[(Cause::Patient, &[]), (Cause::Rejected, &[own])]), Some(*own));
    }
}
