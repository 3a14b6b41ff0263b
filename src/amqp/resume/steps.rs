//! Requests that restore a topology or a channel.
//!
//! They are pipelined. RabbitMQ answers a channel's requests in order, and ignores those that follow an error, so an
//! error belongs to the first request that has no reply. The exception is `consume-ok`, which a classic queue sends
//! itself, so that later replies overtake it.

use std::collections::VecDeque;

use crate::amqp::wire::{Method, Output, OwnedMethod};

/// The most requests in flight. After an error they are sent again.
const WINDOW: usize = 64;

#[derive(Default)]
pub(super) struct Steps {
    requests: VecDeque<OwnedMethod>,
    /// How many of the first requests are in flight.
    sent: usize,
}

impl Steps {
    pub fn push(&mut self, step: Method<'_>) {
        self.requests.push_back(step.into());
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// The request that the next reply or error is for.
    pub fn current(&self) -> Option<Method<'_>> {
        self.requests.front().map(OwnedMethod::get)
    }

    /// An open or a close is in flight alone, so that a close never crosses the broker's. Nothing follows a consume.
    pub fn send(&mut self, channel: u16, out: &mut Output) {
        let may_be_followed =
            |step: &OwnedMethod| !matches!(step.get(), Method::ChannelOpen { .. } | Method::Consume { .. });
        while let Some(step) = self.requests.get(self.sent).map(OwnedMethod::get)
            && self
                .sent
                .checked_sub(1)
                .and_then(|last| self.requests.get(last))
                .is_none_or(|last| self.sent < WINDOW && may_be_followed(last) && step != Method::CHANNEL_CLOSE)
        {
            step.write(channel, out);
            self.sent += 1;
        }
    }

    /// Removes and returns the current step, if `reply` is for it.
    pub fn on_reply(&mut self, reply: Method<'_>) -> Option<OwnedMethod> {
        let sent = self.sent.checked_sub(1)?;
        self.requests.pop_front_if(|step| reply.is_reply_to(step.get())).inspect(|_| self.sent = sent)
    }

    /// The current step closed the channel. It is tried again on a new one.
    pub fn retry(&mut self) {
        self.requests.push_front(Method::CHANNEL_OPEN.into());
        self.sent = 0;
    }

    /// Like [`Self::retry`], with `step` before it.
    pub fn retry_after(&mut self, step: Method<'_>) {
        self.requests.push_front(step.into());
        self.retry();
    }

    /// The current step closed the channel. The next steps go on a new one.
    pub fn skip(&mut self) -> Option<OwnedMethod> {
        let step = self.requests.pop_front();
        self.retry();
        step
    }

    /// Only while none is in flight.
    pub fn retain(&mut self, keep: impl Fn(Method<'_>) -> bool) {
        self.requests.retain(|step| keep(step.get()));
    }
}

impl<'a> Extend<Method<'a>> for Steps {
    fn extend<I: IntoIterator<Item = Method<'a>>>(&mut self, steps: I) {
        self.requests.extend(steps.into_iter().map(OwnedMethod::from));
    }
}

impl<'a> FromIterator<Method<'a>> for Steps {
    fn from_iter<I: IntoIterator<Item = Method<'a>>>(steps: I) -> Self {
        Self { requests: steps.into_iter().map(OwnedMethod::from).collect(), sent: 0 }
    }
}
