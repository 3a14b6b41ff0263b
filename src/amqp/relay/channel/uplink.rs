//! A channel's way to the broker. A message that the client publishes goes on only when it is whole.

use super::Context;
use crate::amqp::resume::Draft;
use crate::amqp::wire::{Frame, Malformed, Method};

pub(super) struct Uplink {
    channel: u16,
    draft: Draft,
}

impl Uplink {
    pub fn new(channel: u16) -> Self {
        Self { channel, draft: Draft::None }
    }

    pub fn channel(&self) -> u16 {
        self.channel
    }

    #[inline]
    pub fn send(&self, method: Method<'_>, cx: &mut Context) {
        cx.link.send(self.channel, method);
    }

    pub fn is_between_messages(&self) -> bool {
        self.draft.is_none()
    }

    #[inline]
    pub fn begin_message(&mut self, publish: Frame<'_>) {
        self.draft.begin(publish);
    }

    #[inline]
    pub fn content(&mut self, frame: Frame<'_>, cx: &mut Context) -> Result<(), Malformed> {
        if let Some(publication) = self.draft.extend(frame, &cx.commons.memory, &cx.unfinished)? {
            cx.link.publish(self.channel, publication);
        }
        Ok(())
    }
}
