//! A channel's way to the broker. Nothing may come between the frames of a message that the client
//! is publishing, so what riprap has to say meanwhile waits for the message's end.

use super::Context;
use crate::amqp::wire::{Frame, Header, Kind, Malformed, Method};
use crate::net::Buffer;

pub(super) struct Uplink {
    channel: u16,
    expects: Expects,
    deferred: Buffer,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Expects {
    Method,
    Header,
    Body { remaining: u64 },
}

impl Uplink {
    pub fn new(channel: u16) -> Self {
        Self { channel, expects: Expects::Method, deferred: Buffer::default() }
    }

    pub fn channel(&self) -> u16 {
        self.channel
    }

    #[inline]
    pub fn send(&mut self, method: Method<'_>, cx: &mut Context) {
        let out = match self.expects {
            Expects::Method => &mut cx.to_broker,
            _ => &mut self.deferred,
        };
        method.write(self.channel, out);
    }

    pub fn ensure_between_messages(&self) -> Result<(), Malformed> {
        match self.expects {
            Expects::Method => Ok(()),
            _ => Err(Malformed::Expected("the rest of a message, not a method")),
        }
    }

    pub fn begin_message(&mut self) {
        self.expects = Expects::Header;
    }

    pub fn content(&mut self, frame: Frame<'_>, cx: &mut Context) -> Result<(), Malformed> {
        let remaining = match (self.expects, frame.kind) {
            (Expects::Header, Kind::Header) => {
                let header = Header::parse(frame.payload)?;
                header.headers().check_depth()?;
                header.body_size
            }
            (Expects::Body { remaining }, Kind::Body) => remaining
                .checked_sub(frame.payload.len() as u64)
                .ok_or(Malformed::Expected("a body no longer than its header says"))?,
            (Expects::Method, _) => return Err(Malformed::Expected("a method, not content")),
            (Expects::Header, _) => return Err(Malformed::Expected("a header frame")),
            (Expects::Body { .. }, _) => return Err(Malformed::Expected("a body frame")),
        };
        cx.to_broker.push(frame.bytes);
        self.expects = Expects::Body { remaining };
        if remaining == 0 {
            self.expects = Expects::Method;
            cx.to_broker.push(&self.deferred);
            self.deferred.clear();
        }
        Ok(())
    }
}
