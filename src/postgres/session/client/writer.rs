//! The only writer to the client.

use crate::net::Buffer;
use crate::postgres::wire::backend::{COMMAND_COMPLETE, NOTIFICATION, PARAMETER_STATUS, Status};
use crate::postgres::wire::{Notice, write};

#[derive(Default)]
pub struct ClientWriter {
    out: Buffer,
    mode: Mode,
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
        self.out.capacity()
    }

    /// Passes on a server's bytes as they are.
    #[inline]
    pub fn forward(&mut self, bytes: &[u8]) {
        if self.mode == Mode::Forward {
            self.out.push(bytes);
        }
    }

    /// Sends a reply whose body is `parts`, end to end.
    pub fn reply(&mut self, tag: u8, parts: &[&[u8]]) {
        if self.mode == Mode::Forward {
            write(&mut self.out, tag, parts);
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
        if !self.is_closed() {
            write(&mut self.out, NOTIFICATION, &[&pid.to_be_bytes(), channel, b"\0", payload, b"\0"]);
        }
    }

    pub fn error(&mut self, error: &Notice) {
        if !self.is_closed() {
            error.write(&mut self.out);
        }
    }

    #[inline]
    pub fn ready(&mut self, status: Status) {
        self.stop_repeating();
        if !self.is_closed() {
            status.write(&mut self.out);
        }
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
        self.mode = Mode::Closed;
    }

    pub fn is_closed(&self) -> bool {
        self.mode == Mode::Closed
    }
}
