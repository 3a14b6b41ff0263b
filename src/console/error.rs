//! The errors and notices that the console sends.

use pgwire::error::{ErrorInfo, PgWireError};

use crate::postgres::wire::{SqlState, text};

const SUCCESS: SqlState = SqlState(*b"00000");
const WARNING: SqlState = SqlState(*b"01000");

pub fn error(code: SqlState, message: impl Into<String>) -> PgWireError {
    PgWireError::UserError(info("ERROR", code, message).into())
}

pub fn error_with_hint(code: SqlState, message: impl Into<String>, hint: &str) -> PgWireError {
    let mut info = info("ERROR", code, message);
    info.hint = Some(hint.into());
    PgWireError::UserError(info.into())
}

pub fn fatal(code: SqlState, message: impl Into<String>) -> PgWireError {
    PgWireError::UserError(info("FATAL", code, message).into())
}

pub fn notice(message: impl Into<String>) -> ErrorInfo {
    info("NOTICE", SUCCESS, message)
}

pub fn warning(message: impl Into<String>) -> ErrorInfo {
    info("WARNING", WARNING, message)
}

fn info(severity: &str, code: SqlState, message: impl Into<String>) -> ErrorInfo {
    let mut info = ErrorInfo::new(severity.into(), text(&code.0).into(), message.into());
    info.severity_nonlocalized = Some(severity.into());
    info
}
