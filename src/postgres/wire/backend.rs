//! Messages that a server sends.

use super::{Reader, write};
use crate::net::Buffer;

pub const AUTHENTICATION: u8 = b'R';
pub const BACKEND_KEY: u8 = b'K';
pub const BIND_COMPLETE: u8 = b'2';
pub const CLOSE_COMPLETE: u8 = b'3';
pub const COMMAND_COMPLETE: u8 = b'C';
pub const COPY_DATA: u8 = b'd';
pub const COPY_IN: u8 = b'G';
pub const DATA_ROW: u8 = b'D';
pub const EMPTY_QUERY: u8 = b'I';
pub const ERROR: u8 = b'E';
pub const NEGOTIATE_VERSION: u8 = b'v';
pub const NO_DATA: u8 = b'n';
pub const NOTICE: u8 = b'N';
pub const NOTIFICATION: u8 = b'A';
pub const PARAMETER_DESCRIPTION: u8 = b't';
pub const PARAMETER_STATUS: u8 = b'S';
pub const PARSE_COMPLETE: u8 = b'1';
pub const PORTAL_SUSPENDED: u8 = b's';
pub const READY: u8 = b'Z';
pub const ROW_DESCRIPTION: u8 = b'T';

/// The steps of an Authentication message.
pub mod auth {
    pub const OK: i32 = 0;
    pub const CLEARTEXT: i32 = 3;
    pub const MD5: i32 = 5;
    pub const SASL: i32 = 10;
    pub const SASL_CONTINUE: i32 = 11;
    pub const SASL_FINAL: i32 = 12;
    pub const SCRAM: &[u8] = b"SCRAM-SHA-256";
    pub const SCRAM_PLUS: &[u8] = b"SCRAM-SHA-256-PLUS";
}

/// The transaction status in a ReadyForQuery.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Status {
    #[default]
    Idle = b'I',
    InBlock = b'T',
    Failed = b'E',
}

impl Status {
    pub fn parse(body: &[u8]) -> Option<Self> {
        [Self::Idle, Self::InBlock, Self::Failed].into_iter().find(|status| body == [*status as u8])
    }

    /// The ReadyForQuery that says it.
    pub fn message(self) -> [u8; 6] {
        [READY, 0, 0, 0, 5, self as u8]
    }

    pub fn write(self, out: &mut Buffer) {
        out.push(&self.message());
    }
}

/// What a cancel request must quote.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CancelKey {
    pub pid: i32,
    pub secret: i32,
}

impl CancelKey {
    pub fn parse(body: &[u8]) -> Option<Self> {
        let mut body = Reader(body);
        Some(Self { pid: body.i32()?, secret: body.i32()? })
    }

    pub fn write(self, out: &mut Buffer) {
        write(out, BACKEND_KEY, &[&self.pid.to_be_bytes(), &self.secret.to_be_bytes()]);
    }
}

/// The columns of a DataRow.
pub type Row = Vec<Option<Vec<u8>>>;

pub fn row(body: &[u8]) -> Option<Row> {
    let mut body = Reader(body);
    (0..body.u16()?).map(|_| Some(body.value()?.map(<[u8]>::to_vec))).collect()
}

pub fn authentication(out: &mut Buffer, step: i32, data: &[u8]) {
    write(out, AUTHENTICATION, &[&step.to_be_bytes(), data]);
}

pub fn command_complete(out: &mut Buffer, tag: &str) {
    write(out, COMMAND_COMPLETE, &[tag.as_bytes(), b"\0"]);
}
