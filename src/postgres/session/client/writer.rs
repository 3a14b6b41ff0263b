//! The only writer to the client.

use std::mem;

use super::transcript::{Comparison, Digest, Transcript};
use crate::net::Buffer;
use crate::postgres::wire::backend::{COMMAND_COMPLETE, NOTIFICATION, PARAMETER_STATUS, Status};
use crate::postgres::wire::{Notice, write};

#[derive(Default)]
pub struct ClientWriter {
    out: Buffer,
    mode: Mode,
    /// While a transaction is being recorded or replayed.
    transcript: Option<Box<Transcript>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Mode {
    #[default]
    Forward,
    /// A request is being repeated whose replies the client has had. Only an error and the ReadyForQuery are new.
    Repeat,
    Closed,
}

impl ClientWriter {
    /// The bytes that the driver has yet to send.
    pub fn output(&mut self) -> &mut Buffer {
        &mut self.out
    }

    pub fn backlog(&self) -> usize {
        self.out.len()
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.out.capacity() + self.transcript.as_ref().map_or(0, |transcript| transcript.size())
    }

    /// Passes on one of a server's replies, the start of a large one, or a run of rows.
    #[inline]
    pub fn forward(&mut self, bytes: &[u8]) {
        match &mut self.transcript {
            _ if self.mode != Mode::Forward => {}
            Some(transcript) => transcript.reply(bytes, &mut self.out),
            None => self.out.push(bytes),
        }
    }

    /// Passes on a further part of a large reply.
    pub fn forward_rest(&mut self, bytes: &[u8]) {
        match &mut self.transcript {
            _ if self.mode != Mode::Forward => {}
            Some(transcript) => transcript.rest(bytes, &mut self.out),
            None => self.out.push(bytes),
        }
    }

    /// Sends a reply whose body is `parts`, end to end.
    pub fn reply(&mut self, tag: u8, parts: &[&[u8]]) {
        if self.mode == Mode::Forward {
            self.send(|out| write(out, tag, parts));
        }
    }

    #[inline]
    fn send(&mut self, write_reply: impl FnOnce(&mut Buffer)) {
        match &mut self.transcript {
            _ if self.mode == Mode::Closed => {}
            Some(transcript) => {
                let mut reply = Buffer::default();
                write_reply(&mut reply);
                transcript.reply(&reply, &mut self.out);
            }
            None => write_reply(&mut self.out),
        }
    }

    pub fn command_complete(&mut self, tag: &str) {
        self.reply(COMMAND_COMPLETE, &[tag.as_bytes(), b"\0"]);
    }

    pub fn parameter(&mut self, name: &[u8], value: &[u8]) {
        self.stop_repeating();
        self.reply(PARAMETER_STATUS, &[name, b"\0", value, b"\0"]);
    }

    /// Reports a value that the client knows already, which is no part of any answer.
    pub fn repeat_parameter(&mut self, name: &[u8], value: &[u8]) {
        write(&mut self.out, PARAMETER_STATUS, &[name, b"\0", value, b"\0"]);
    }

    pub fn notification(&mut self, pid: i32, channel: &[u8], payload: &[u8]) {
        self.send(|out| write(out, NOTIFICATION, &[&pid.to_be_bytes(), channel, b"\0", payload, b"\0"]));
    }

    pub fn error(&mut self, error: &Notice) {
        self.send(|out| error.write(out));
    }

    #[inline]
    pub fn ready(&mut self, status: Status) {
        self.stop_repeating();
        match &mut self.transcript {
            _ if self.mode == Mode::Closed => {}
            Some(transcript) => {
                // The lost transaction was still open.
                if status == Status::Idle && transcript.comparison() != Comparison::Matched {
                    transcript.diverge();
                }
                transcript.reply(&status.message(), &mut self.out);
            }
            None => status.write(&mut self.out),
        }
    }

    /// Keeps a digest of the replies from now on, unless it does already.
    #[inline]
    pub fn record(&mut self) {
        self.transcript.get_or_insert_default();
    }

    /// A replay that has not matched keeps its transcript.
    #[inline]
    pub fn stop_recording(&mut self) {
        if let Some(mut transcript) = self.transcript.take_if(|it| it.comparison() == Comparison::Matched) {
            transcript.release(&mut self.out);
        }
    }

    pub fn replace_transcript(&mut self, transcript: Option<Box<Transcript>>) -> Option<Box<Transcript>> {
        mem::replace(&mut self.transcript, transcript)
    }

    /// Holds replies back until the next ReadyForQuery. If they are `droppable`, a replay need not repeat them.
    #[inline]
    pub fn hold(&mut self, droppable: bool) {
        self.transcript.iter_mut().for_each(|transcript| transcript.hold(droppable));
    }

    /// The digest of the replies that a replay must repeat.
    pub fn seen(&mut self) -> Digest {
        self.transcript.as_mut().map(|transcript| transcript.seen(&mut self.out)).unwrap_or_default()
    }

    pub fn comparison(&self) -> Comparison {
        self.transcript.as_ref().map(|transcript| transcript.comparison()).unwrap_or_default()
    }

    /// Says whether a replay has repeated every reply, and makes it fail if not.
    pub fn require_match(&mut self) -> bool {
        let has_matched = self.comparison() == Comparison::Matched;
        self.transcript.iter_mut().filter(|_| !has_matched).for_each(|transcript| transcript.diverge());
        has_matched
    }

    /// Drops the replies to the next request, because the client has had them from its first attempt.
    pub fn start_repeating(&mut self) {
        self.mode = Mode::Repeat;
    }

    /// From here on the replies are new to the client.
    #[inline]
    pub fn stop_repeating(&mut self) {
        if self.mode == Mode::Repeat {
            self.mode = Mode::Forward;
        }
    }

    /// Ends the output. What has been written is still sent.
    pub fn close(&mut self) {
        self.stop_recording();
        (self.mode, self.transcript) = (Mode::Closed, None);
    }

    pub fn is_closed(&self) -> bool {
        self.mode == Mode::Closed
    }
}
