//! The client's `basic.qos`, and the changes that riprap makes to it at the broker.

use std::collections::VecDeque;

use super::{Asker, Context, Uplink};
use crate::amqp::wire::Method;

/// A count of 0 is no limit.
#[derive(Default)]
pub(super) struct Prefetch {
    /// For each consumer that starts from now on.
    each: u16,
    /// For the whole channel.
    global: u16,
    /// How far the broker's global limit is above the client's.
    raised: u16,
    /// The broker's limit has been above the client's, so riprap has to keep that itself.
    is_enforced: bool,
    unanswered: VecDeque<Asker>,
}

impl Prefetch {
    pub fn set(&mut self, count: u16, global: bool) {
        if global {
            self.global = count;
        } else {
            // In RabbitMQ, setting a limit for each consumer lifts the global one.
            (self.each, self.global) = (count, 0);
        }
        self.raised = 0;
        self.unanswered.push_back(Asker::Client);
    }

    pub fn answered(&mut self) -> Asker {
        self.unanswered.pop_front().unwrap_or(Asker::Client)
    }

    pub fn each(&self) -> u16 {
        self.each
    }

    pub fn is_raised(&self) -> bool {
        self.raised > 0
    }

    /// Whether a client that holds `held` deliveries on the channel may have one more.
    #[inline]
    pub fn has_room(&self, held: usize) -> bool {
        !self.is_enforced || self.global == 0 || held < self.global.into()
    }

    /// Whether making up for `waiting` messages would let the broker send more.
    pub fn would_rise(&self, waiting: usize) -> bool {
        self.allowance(waiting) > self.raised
    }

    /// Keeps the broker's global limit above the client's by `waiting`.
    pub fn make_up_for(&mut self, waiting: usize, uplink: &Uplink, cx: &mut Context) {
        let raised = self.allowance(waiting);
        if raised != self.raised {
            self.raised = raised;
            self.send_global(uplink, cx);
        }
    }

    fn allowance(&self, waiting: usize) -> u16 {
        match self.global {
            0 => 0,
            global => u16::try_from(waiting).unwrap_or(u16::MAX).min(u16::MAX - global),
        }
    }

    /// Sends `consume` so that its consumer gets `count`, and leaves the channel's limits as they were.
    pub fn consume(&mut self, consume: Method<'_>, count: u16, uplink: &Uplink, cx: &mut Context) {
        // A quorum queue refuses a new consumer while a global limit is set.
        if count == self.each && self.global == 0 {
            return uplink.send(consume, cx);
        }
        self.send(count, false, uplink, cx);
        uplink.send(consume, cx);
        self.send(self.each, false, uplink, cx);
        if self.global != 0 {
            self.send_global(uplink, cx);
        }
    }

    fn send_global(&mut self, uplink: &Uplink, cx: &mut Context) {
        self.is_enforced = true;
        self.send(self.global + self.raised, true, uplink, cx);
    }

    fn send(&mut self, count: u16, global: bool, uplink: &Uplink, cx: &mut Context) {
        self.unanswered.push_back(Asker::Riprap);
        uplink.send(Method::Qos { size: 0, count, global }, cx);
    }
}
