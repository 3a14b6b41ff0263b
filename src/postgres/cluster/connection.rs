//! A logged-in server connection, the errors in getting one, and riprap's own exchanges on it.

use std::io;
use std::time::Instant;

use super::activity::Process;
use super::choice::Identity;
use super::dial::Peer;
use super::profile::Profile;
use super::sockets::SocketHandle;
use crate::config::Address;
use crate::net::{Buffer, Stream};
use crate::postgres::auth::ServerCheck;
use crate::postgres::session::Reported;
use crate::postgres::wire::backend::{self, CancelKey, DATA_ROW, ERROR, READY, Row};
use crate::postgres::wire::{Frame, Notice, SqlState, frontend};

const MAX_REPLY: usize = 64 * 1024;
const MAX_ROWS: usize = 16;
pub(super) const NOT_POSTGRES: &str = "it does not answer as Postgres does";

pub struct Connection {
    pub stream: Stream,
    pub handle: SocketHandle,
    pub peer: Peer,
    pub key: CancelKey,
    pub reported: Reported,
    pub check: ServerCheck,
    pub identity: Identity,
    /// `None` for a replication connection, and behind another proxy that gives out process ids of its own.
    pub process: Option<Process>,
    pub is_standby: bool,
    /// When the dial began.
    pub opened: Instant,
    pub profile: Box<Profile>,
}

#[derive(Debug)]
pub enum DialError {
    Unreachable { why: String, condition: Condition },
    Refused(Notice),
    NeedsPassword,
}

/// What is known of a server that cannot be used.
#[derive(Debug, PartialEq)]
pub enum Condition {
    Unknown,
    /// Nothing listens at its address, or it is starting or has crashed.
    Stopped,
    ShuttingDown,
    /// It is a standby, and the target is the primary.
    Standby(Box<Identity>),
}

impl Connection {
    /// Logs out, and waits until the server has hung up and so no longer counts the connection.
    pub async fn close(self) {
        let mut out = Buffer::default();
        out.push(frontend::TERMINATE);
        self.stream.close(out).await;
    }

    pub fn spawn_close(self) {
        tokio::spawn(self.close());
    }
}

/// An exchange of small messages.
pub struct Exchange<'a> {
    stream: &'a mut Stream,
    inbox: Buffer,
    pub out: Buffer,
}

impl<'a> Exchange<'a> {
    pub fn new(stream: &'a mut Stream) -> Self {
        Self { stream, inbox: Buffer::default(), out: Buffer::default() }
    }

    /// Sends what has been written, and gives the next reply's tag and body.
    pub async fn next(&mut self) -> Result<(u8, Vec<u8>), DialError> {
        self.stream.send(&mut self.out).await?;
        loop {
            match Frame::first(&self.inbox, |_| MAX_REPLY).map_err(DialError::unreachable)? {
                Some(frame) if frame.rest > 0 => return Err(DialError::unreachable(NOT_POSTGRES)),
                Some(frame) => {
                    let (reply, length) = ((frame.tag, frame.body().to_vec()), frame.raw.len());
                    self.inbox.consume(length);
                    return Ok(reply);
                }
                None => self.stream.receive(&mut self.inbox).await?,
            }
        }
    }

    /// The first rows of the answer to one request, or its error.
    pub async fn answer(&mut self) -> Result<Result<Vec<Row>, Notice>, DialError> {
        self.rows(MAX_ROWS).await
    }

    /// As [`Self::answer`], with up to `max_rows` rows.
    pub(super) async fn rows(&mut self, max_rows: usize) -> Result<Result<Vec<Row>, Notice>, DialError> {
        let mut answer = Ok(Vec::new());
        loop {
            match (self.next().await?, &mut answer) {
                ((READY, _), _) => return Ok(answer),
                ((DATA_ROW, body), Ok(rows)) if rows.len() < max_rows => rows.extend(backend::row(&body)),
                ((ERROR, body), _) => match Notice::parse(&body) {
                    error if error.ends_session() => return Err(error.into()),
                    error => answer = Err(error),
                },
                _ => {}
            }
        }
    }

    /// Fails if the server has sent more than was read, which would be lost.
    pub fn end(self) -> Result<(), DialError> {
        if self.inbox.is_empty() { Ok(()) } else { Err(DialError::unreachable("it ended the new session at once")) }
    }
}

impl DialError {
    pub fn unreachable(why: impl ToString) -> Self {
        Self::Unreachable { why: why.to_string(), condition: Condition::Unknown }
    }

    /// Whether the same login may succeed later, as when the server is down or full.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Unreachable { .. } => true,
            Self::Refused(error) => error.code().is_class(b"53"),
            Self::NeedsPassword => false,
        }
    }

    pub(super) fn at(self, server: &Address) -> Self {
        match self {
            Self::Unreachable { why, condition } => Self::Unreachable { why: format!("{server}: {why}"), condition },
            other => other,
        }
    }
}

impl From<io::Error> for DialError {
    fn from(error: io::Error) -> Self {
        let condition = match error.kind() {
            io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound => Condition::Stopped,
            _ => Condition::Unknown,
        };
        Self::Unreachable { why: error.to_string(), condition }
    }
}

impl From<Notice> for DialError {
    /// Only a server that is starting or stopping is unreachable. A client's startup parameters can cause almost any
    /// other error, and must not be able to declare an outage.
    fn from(error: Notice) -> Self {
        match error.code() {
            SqlState::ADMIN_SHUTDOWN | SqlState::CRASH_SHUTDOWN | SqlState::CANNOT_CONNECT_NOW => Self::Unreachable {
                why: error.to_string(),
                condition: if error.says("is shutting down") { Condition::ShuttingDown } else { Condition::Stopped },
            },
            _ if error.ends_session() => Self::Refused(error),
            _ => Self::Refused(error.severity("FATAL")),
        }
    }
}
