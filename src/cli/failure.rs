//! Why a command stopped, and the exit code that says so.

use std::fmt::Display;
use std::process::ExitCode;

pub struct Failure {
    code: u8,
    message: String,
}

impl Failure {
    /// Running it again will not help until the settings change.
    pub fn settings(cause: impl Display) -> Self {
        Self {
            code: 2,
            message: cause.to_string(),
        }
    }

    pub fn runtime(action: impl Display, cause: impl Display) -> Self {
        Self {
            code: 1,
            message: format!("cannot {action}: {cause}"),
        }
    }

    pub fn report(&self) -> ExitCode {
        for line in self.message.lines() {
            eprintln!("error: {line}");
        }
        ExitCode::from(self.code)
    }
}
