//! Why a command stopped, and the exit code that says so.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::process::ExitCode;

pub struct Failure {
    code: u8,
    message: String,
}

impl Failure {
    /// Running it again will not help until the settings change.
    pub fn settings(cause: impl Display) -> Self {
        Self { code: 2, message: cause.to_string() }
    }

    pub fn runtime(action: impl Display, cause: impl Display) -> Self {
        Self { code: 1, message: format!("cannot {action}: {cause}") }
    }

    pub fn and(self, other: Self) -> Self {
        Self { code: self.code.max(other.code), message: format!("{}\n{}", self.message, other.message) }
    }

    /// A reader that has seen enough, such as `head`, is no failure.
    pub fn of_printing(outcome: io::Result<()>) -> Result<(), Self> {
        match outcome {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Self::runtime("print", error)),
            _ => Ok(()),
        }
    }

    pub fn report(&self) -> ExitCode {
        for line in self.message.lines() {
            eprintln!("error: {line}");
        }
        ExitCode::from(self.code)
    }
}
