//! The fields of an ErrorResponse or a NoticeResponse.

use std::fmt;

use super::{Reader, text, write};
use crate::net::Buffer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SqlState(pub [u8; 5]);

impl SqlState {
    pub const UNABLE_TO_CONNECT: Self = Self(*b"08001");
    pub const CONNECTION_FAILURE: Self = Self(*b"08006");
    pub const PROTOCOL_VIOLATION: Self = Self(*b"08P01");
    /// riprap's own subclass, because some drivers retry the standard 08007.
    pub const OUTCOME_UNKNOWN: Self = Self(*b"08R07");
    pub const FEATURE_NOT_SUPPORTED: Self = Self(*b"0A000");
    pub const READ_ONLY_TRANSACTION: Self = Self(*b"25006");
    pub const NO_ACTIVE_TRANSACTION: Self = Self(*b"25P01");
    pub const IN_FAILED_TRANSACTION: Self = Self(*b"25P02");
    pub const IDLE_IN_TRANSACTION_TIMEOUT: Self = Self(*b"25P03");
    pub const INVALID_STATEMENT_NAME: Self = Self(*b"26000");
    pub const INVALID_AUTHORIZATION: Self = Self(*b"28000");
    pub const INVALID_PASSWORD: Self = Self(*b"28P01");
    pub const NOT_IN_PREREQUISITE_STATE: Self = Self(*b"55000");
    pub const UNKNOWN_DATABASE: Self = Self(*b"3D000");
    pub const SERIALIZATION_FAILURE: Self = Self(*b"40001");
    pub const INSUFFICIENT_PRIVILEGE: Self = Self(*b"42501");
    pub const SYNTAX_ERROR: Self = Self(*b"42601");
    pub const UNDEFINED_OBJECT: Self = Self(*b"42704");
    pub const DUPLICATE_STATEMENT: Self = Self(*b"42P05");
    pub const OUT_OF_MEMORY: Self = Self(*b"53200");
    pub const TOO_MANY_CONNECTIONS: Self = Self(*b"53300");
    pub const LIMIT_EXCEEDED: Self = Self(*b"54000");
    pub const QUERY_CANCELED: Self = Self(*b"57014");
    pub const ADMIN_SHUTDOWN: Self = Self(*b"57P01");
    pub const CRASH_SHUTDOWN: Self = Self(*b"57P02");
    pub const CANNOT_CONNECT_NOW: Self = Self(*b"57P03");
    pub const IDLE_SESSION_TIMEOUT: Self = Self(*b"57P05");
    pub const INTERNAL_ERROR: Self = Self(*b"XX000");

    pub fn is_class(self, class: &[u8; 2]) -> bool {
        self.0.starts_with(class)
    }
}

impl fmt::Display for SqlState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text(&self.0))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice(Vec<(u8, Vec<u8>)>);

impl Notice {
    pub const LOCAL_SEVERITY: u8 = b'S';
    pub const SEVERITY: u8 = b'V';
    pub const CODE: u8 = b'C';
    pub const MESSAGE: u8 = b'M';
    pub const DETAIL: u8 = b'D';
    pub const HINT: u8 = b'H';
    pub const POSITION: u8 = b'P';
    pub const ROUTINE: u8 = b'R';

    pub fn error(code: SqlState, message: impl Into<Vec<u8>>) -> Self {
        Self(Vec::new()).severity("ERROR").with(Self::CODE, code.0).with(Self::MESSAGE, message)
    }

    pub fn fatal(code: SqlState, message: impl Into<Vec<u8>>) -> Self {
        Self::error(code, message).severity("FATAL")
    }

    pub fn violation(message: impl Into<Vec<u8>>) -> Self {
        Self::fatal(SqlState::PROTOCOL_VIOLATION, message)
    }

    /// In the server's words, so that an unknown user and a wrong password look alike.
    pub fn wrong_password(user: &[u8]) -> Self {
        Self::fatal(SqlState::INVALID_PASSWORD, [b"password authentication failed for user \"", user, b"\""].concat())
    }

    /// The whole fields of `body`, which may be cut off.
    pub fn parse(body: &[u8]) -> Self {
        let mut body = Reader(body);
        let field = || Some((body.u8().filter(|kind| *kind != 0)?, body.string()?.to_vec()));
        Self(std::iter::from_fn(field).collect())
    }

    pub fn severity(self, severity: &str) -> Self {
        self.with(Self::LOCAL_SEVERITY, severity).with(Self::SEVERITY, severity)
    }

    pub fn with(mut self, kind: u8, value: impl Into<Vec<u8>>) -> Self {
        let mut value = value.into();
        value.retain(|byte| *byte != 0);
        match self.0.iter_mut().find(|field| field.0 == kind) {
            Some(field) => field.1 = value,
            None => self.0.push((kind, value)),
        }
        self
    }

    /// Adds `more` after whatever the field holds.
    pub fn append(self, kind: u8, more: &[u8]) -> Self {
        let value = match self.field(kind) {
            [] => more.to_vec(),
            before => [before, b" ", more].concat(),
        };
        self.with(kind, value)
    }

    /// Empty if it is absent.
    pub fn field(&self, kind: u8) -> &[u8] {
        self.0.iter().find(|field| field.0 == kind).map_or(&[], |field| &field.1)
    }

    pub fn code(&self) -> SqlState {
        self.field(Self::CODE).try_into().map_or(SqlState::INTERNAL_ERROR, SqlState)
    }

    pub fn says(&self, phrase: &str) -> bool {
        memchr::memmem::find(self.field(Self::MESSAGE), phrase.as_bytes()).is_some()
    }

    pub fn replacing(self, phrase: &[u8], by: &[u8]) -> Self {
        let message = self.field(Self::MESSAGE);
        let Some(at) = memchr::memmem::find(message, phrase) else { return self };
        let message = [&message[..at], by, &message[at + phrase.len()..]].concat();
        self.with(Self::MESSAGE, message)
    }

    /// Whether the server hangs up after this. A server process that is told to quit at once
    /// says so in a mere warning.
    pub fn ends_session(&self) -> bool {
        match self.field(Self::SEVERITY) {
            b"FATAL" | b"PANIC" => true,
            b"WARNING" => {
                matches!(self.code(), SqlState::ADMIN_SHUTDOWN | SqlState::CRASH_SHUTDOWN)
                    && self.field(Self::ROUTINE) == b"quickdie"
            }
            _ => false,
        }
    }

    /// Writes it as an ErrorResponse, or as a NoticeResponse if it is a warning.
    pub fn write(&self, out: &mut Buffer) {
        let body: Vec<u8> = self.0.iter().flat_map(|(kind, value)| [&[*kind], &value[..], b"\0"].concat()).collect();
        write(out, if self.field(Self::SEVERITY) == b"WARNING" { b'N' } else { b'E' }, &[&body, b"\0"]);
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.code(), text(self.field(Self::MESSAGE)))
    }
}
