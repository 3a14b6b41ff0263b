//! A connection's channels, and which of them have work to do. A crash ends them all, so suspects are also chosen here.

use std::collections::BTreeMap;
use std::time::Instant;

use super::Context;
use super::channel::Channel;
use super::isolation::{ClientLoad, Trial};

#[derive(Default)]
pub(super) struct Channels {
    all: BTreeMap<u16, Channel>,
    opened: u64,
    /// The channels to advance after the current frames.
    dirty: Vec<u16>,
    /// The earliest deadline of any channel.
    wake: Option<Instant>,
}

impl Channels {
    pub fn iter(&self) -> impl Iterator<Item = &Channel> {
        self.all.values()
    }

    pub fn open(&mut self, number: u16, cx: &mut Context) {
        self.opened += 1;
        let previous = self.all.remove(&number);
        self.all.insert(number, Channel::new(number, self.opened, previous, cx));
    }

    pub fn clear(&mut self) {
        self.all.clear();
    }

    /// `None` if the channel is not open.
    #[inline]
    pub fn update<T>(&mut self, number: u16, change: impl FnOnce(&mut Channel) -> T) -> Option<T> {
        let channel = self.all.get_mut(&number)?;
        let outcome = change(channel);
        if !channel.is_idle() && self.dirty.last() != Some(&number) {
            self.dirty.push(number);
        }
        Some(outcome)
    }

    pub fn update_all(&mut self, change: impl FnMut(&mut Channel)) {
        self.all.values_mut().for_each(change);
        self.wake_all();
    }

    pub fn wake_all(&mut self) {
        self.dirty.extend(self.all.keys());
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.wake
    }

    pub fn wake_if_due(&mut self, now: Instant) {
        if self.wake.take_if(|wake| *wake <= now).is_some() {
            self.wake_all();
        }
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.dirty.is_empty()
    }

    /// The client has gone without a close.
    pub fn client_crashed(&mut self, cx: &Context) {
        Channel::record_crash(self.iter(), cx);
        self.update_all(Channel::interrupt);
    }

    #[inline]
    pub fn advance(&mut self, cx: &mut Context) {
        // Before the channels, which would give the client's room to another message.
        self.advance_isolation(cx);
        while let Some(number) = self.dirty.pop() {
            self.advance_one(number, cx);
        }
        self.advance_isolation(cx);
    }

    fn advance_one(&mut self, number: u16, cx: &mut Context) {
        if let Some(channel) = self.all.get_mut(&number) {
            self.wake = self.wake.into_iter().chain(channel.advance(cx)).min();
            if channel.is_over() {
                self.all.remove(&number);
            }
        }
    }

    #[inline]
    fn advance_isolation(&mut self, cx: &mut Context) {
        if cx.isolation.is_active() {
            let held_back = cx.isolation.holds_back();
            while self.deliver_suspect(cx).is_some() {}
            if held_back && !cx.isolation.holds_back() {
                self.update_all(Channel::review_consumers);
            }
        }
    }

    /// Delivers the suspect that has been blamed least, if it is time to.
    fn deliver_suspect(&mut self, cx: &mut Context) -> Option<()> {
        let next = self.iter().filter_map(|channel| Some((channel.next_suspect(cx)?, channel.number()))).min();
        let is_held = |trial: Trial| self.all.get(&trial.channel).is_some_and(|channel| channel.holds(trial.tag));
        let load = ClientLoad {
            holds_any: self.iter().any(Channel::holds_any),
            holds_trial: cx.isolation.trial().is_some_and(is_held),
            has_suspects: self.iter().any(Channel::has_suspects),
            can_deliver: next.is_some(),
        };
        let is_due = cx.isolation.advance(&load, cx.now);
        let ((_, tag), number) = next.filter(|_| is_due)?;
        let trial = self.all.get_mut(&number)?.deliver_suspect(tag, cx)?;
        cx.isolation.delivered(trial, cx.now);
        self.dirty.push(number);
        Some(())
    }
}
