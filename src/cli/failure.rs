//! Why a command stopped, and the exit code that says so.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::process::ExitCode;

use super::terminal::note;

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

    /// Reports all of the failures as one, if there are any.
    pub fn check_none(failures: impl Iterator<Item = Self>) -> Result<(), Self> {
        let join = |a: Self, b: Self| Self { code: a.code.max(b.code), message: a.message + "\n" + &b.message };
        failures.reduce(join).map_or(Ok(()), Err)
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
            note(&format!("error: {line}\n"));
        }
        ExitCode::from(self.code)
    }
}
