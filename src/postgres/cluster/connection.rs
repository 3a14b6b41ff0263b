//! A server connection that is logged in, and conversations that riprap holds on one itself.

use std::time::{Duration, Instant};

use super::choice::Identity;
use super::{DialError, Peer};
use crate::net::{Buffer, Stream};
use crate::postgres::session::Reported;
use crate::postgres::wire::backend::{self, CancelKey, DATA_ROW, ERROR, READY, Row};
use crate::postgres::wire::{Frame, Notice, frontend};

const MAX_REPLY: usize = 64 * 1024;
const MAX_ROWS: usize = 16;
const GOODBYE: Duration = Duration::from_secs(5);

pub struct Connection {
    pub stream: Stream,
    pub peer: Peer,
    pub key: CancelKey,
    pub reported: Reported,
    /// The server asked for no password.
    pub trusted: bool,
    pub identity: Identity,
    pub opened: Instant,
}

impl Connection {
    /// Logs out, and waits until the server has hung up and so no longer counts the connection.
    pub async fn close(mut self) {
        say_goodbye(&mut self.stream).await;
    }

    /// Logs out in the background.
    pub fn dismiss(self) {
        tokio::spawn(self.close());
    }
}

pub async fn say_goodbye(stream: &mut Stream) {
    let mut out = Buffer::default();
    out.push(frontend::TERMINATE);
    let goodbye = async {
        if stream.send(&mut out).await.is_ok() {
            stream.linger(MAX_REPLY).await;
        }
    };
    let _ = tokio::time::timeout(GOODBYE, goodbye).await;
}

/// An exchange of small messages.
pub struct Conversation<'a> {
    stream: &'a mut Stream,
    inbox: Buffer,
    pub out: Buffer,
}

impl<'a> Conversation<'a> {
    pub fn new(stream: &'a mut Stream) -> Self {
        Self { stream, inbox: Buffer::default(), out: Buffer::default() }
    }

    /// Sends what has been written, and gives the next reply's tag and body.
    pub async fn next(&mut self) -> Result<(u8, Vec<u8>), DialError> {
        self.stream.send(&mut self.out).await?;
        loop {
            match Frame::first(&self.inbox, |_| MAX_REPLY).map_err(DialError::unreachable)? {
                Some(frame) if frame.rest > 0 => {
                    return Err(DialError::unreachable("it does not answer as Postgres does"));
                }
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
        let mut answer = Ok(Vec::new());
        loop {
            match (self.next().await?, &mut answer) {
                ((READY, _), _) => return Ok(answer),
                ((DATA_ROW, body), Ok(rows)) if rows.len() < MAX_ROWS => rows.extend(backend::row(&body)),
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
