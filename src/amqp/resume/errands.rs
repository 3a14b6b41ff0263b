//! Requests that restore something. They go one at a time, so that a refusal has one culprit.

use std::collections::VecDeque;

use crate::amqp::wire::{Method, OwnedMethod, code};
use crate::net::Buffer;

pub(super) const OPEN: Method<'_> = Method::ChannelOpen { reserved: b"" };
pub(super) const CLOSE: Method<'_> = Method::ChannelClose { code: code::SUCCESS, text: b"", class: 0, id: 0 };

#[derive(Default)]
pub(super) struct Errands(VecDeque<OwnedMethod>);

impl Errands {
    pub fn of<'a>(steps: impl IntoIterator<Item = Method<'a>>) -> Self {
        Self(steps.into_iter().map(OwnedMethod::from).collect())
    }

    pub fn push(&mut self, step: Method<'_>) {
        self.0.push_back(step.into());
    }

    pub fn current(&self) -> Option<Method<'_>> {
        self.0.front().map(OwnedMethod::get)
    }

    /// Sends the current step, and says whether there is one.
    pub fn ask(&self, channel: u16, out: &mut Buffer) -> bool {
        self.current().map(|step| step.write(channel, out)).is_some()
    }

    /// Moves on, if `answer` is the current step's.
    pub fn answered(&mut self, answer: Method<'_>) -> bool {
        self.0.pop_front_if(|step| answer.answers(step.get())).is_some()
    }

    /// The current step cost its channel, and is to be tried on a new one.
    pub fn reopen(&mut self) {
        self.0.push_front(OPEN.into());
    }
}
