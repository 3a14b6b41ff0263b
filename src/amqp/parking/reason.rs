//! Why a message is parked.

use std::fmt;
use std::time::Duration;

use crate::amqp::retry::Cause;
use crate::health::{Code, Excerpt};

/// Plain data. None of it comes from SQL text, an error's message or a login.
#[derive(Clone, Debug)]
pub struct ParkReason {
    /// The kind of the last failure.
    pub cause: Cause,
    pub deliveries: u32,
    /// It may have had retries left.
    pub is_past_hold: bool,
    pub symptom: Option<Symptom>,
    pub consumer: String,
    /// The time since its first failure.
    pub failing_for: Duration,
}

/// What went wrong in the last attempt.
#[derive(Clone, Debug, PartialEq)]
pub enum Symptom {
    SqlState(Code),
    Response(Excerpt),
    /// The error that an HTTP request ended with.
    NoResponse(String),
}

/// Messages that failed alike have the same text, so that they can be counted by it.
impl fmt::Display for ParkReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.cause {
            Cause::Rejected => "rejected",
            Cause::Crashed => "killed its consumer",
            Cause::Patient | Cause::Quick if self.is_past_hold => "held for max_hold",
            Cause::Patient | Cause::Quick => "out of attempts",
        })?;
        match &self.symptom {
            None => Ok(()),
            Some(Symptom::SqlState(code)) => write!(f, " (SQLSTATE {})", code.escape_ascii()),
            Some(Symptom::Response(response)) => write!(f, " (HTTP {})", response.status),
            Some(Symptom::NoResponse(why)) => write!(f, " (no response: {why})"),
        }
    }
}
