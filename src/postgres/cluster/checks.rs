//! Decides, without I/O, when each server is next checked for a promotion, and whether clients wait for that.

use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_secs(2);
/// After a refusal, such as that of a full server.
const AFTER_REFUSAL: Duration = Duration::from_secs(4);
/// A wrong password is logged, and may count toward a lock-out.
const AFTER_WRONG_PASSWORD: Duration = Duration::from_secs(30);
/// Once a check is this late, as in a pool that nobody has used, what the last one found is not relied on.
const OVERDUE_AFTER: Duration = Duration::from_secs(2);
/// How long clients wait for an overdue check.
const MAX_HOLD: Duration = Duration::from_secs(1);

/// By index in `servers`.
pub(super) struct Checks(Vec<Check>);

#[derive(Clone, Copy)]
enum Check {
    Never,
    Due(Instant),
    Running { since: Instant, was_overdue: bool },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CheckEnd {
    Done,
    /// This login did not get in, and another might.
    Refused,
    WrongPassword,
}

impl CheckEnd {
    /// The time until the next check, where checks that succeed are `interval` apart.
    pub(super) fn pause(self, interval: Duration) -> Duration {
        match self {
            Self::Done => interval,
            Self::Refused => AFTER_REFUSAL,
            Self::WrongPassword => AFTER_WRONG_PASSWORD,
        }
    }
}

impl Checks {
    pub fn new(servers: usize) -> Self {
        Self(vec![Check::Never; servers])
    }

    /// Whether the server's check became due at or before `at`.
    pub fn is_due(&self, index: usize, at: Instant) -> bool {
        match self.0[index] {
            Check::Never => true,
            Check::Due(due) => due <= at,
            Check::Running { .. } => false,
        }
    }

    pub fn begin(&mut self, index: usize, now: Instant) {
        self.0[index] = Check::Running { since: now, was_overdue: self.is_overdue(index, now) };
    }

    pub fn end(&mut self, index: usize, end: CheckEnd, now: Instant) {
        let pause = end.pause(INTERVAL);
        // The pause counts from the start, so that a check that met a silent server does not delay the next.
        let began = if let Check::Running { since, .. } = self.0[index] { since } else { now };
        self.0[index] = Check::Due(now.max(began + pause));
    }

    /// A dial has compared all the servers, which is as good as a check of each.
    pub fn compared_all(&mut self, now: Instant) {
        for check in &mut self.0 {
            *check = match *check {
                Check::Running { since, .. } => Check::Running { since, was_overdue: false },
                Check::Never | Check::Due(_) => Check::Due(now + INTERVAL),
            };
        }
    }

    /// Whether no server can have been promoted unnoticed for long.
    pub fn are_current(&self, now: Instant) -> bool {
        (0..self.0.len()).all(|index| !self.is_overdue(index, now))
    }

    /// Whether connections to this server are kept from clients until it has been checked.
    pub fn holds(&self, index: usize, now: Instant) -> bool {
        self.is_overdue(index, now) && !matches!(self.0[index], Check::Running { since, .. } if since + MAX_HOLD <= now)
    }

    fn is_overdue(&self, index: usize, now: Instant) -> bool {
        match self.0[index] {
            Check::Never => true,
            Check::Due(due) => due + OVERDUE_AFTER <= now,
            Check::Running { was_overdue, .. } => was_overdue,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_overdue_check_holds_clients_and_only_briefly() {
        let (mut checks, start) = (Checks::new(1), Instant::now());
        let at = |millis| start + Duration::from_millis(millis);
        checks.compared_all(at(0));
        assert!(!checks.is_due(0, at(1999)) && checks.is_due(0, at(2000)));
        checks.begin(0, at(2000));
        assert!(!checks.holds(0, at(2500)) && !checks.holds(0, at(9000)), "a check that began in time");

        checks.end(0, CheckEnd::Done, at(9000));
        assert!(checks.is_due(0, at(9000)));
        assert!(!checks.holds(0, at(10_999)) && checks.holds(0, at(11_000)));
        checks.begin(0, at(60_000));
        assert!(checks.holds(0, at(60_999)) && !checks.holds(0, at(61_000)));
        assert!(!checks.are_current(at(61_000)));
    }
}
