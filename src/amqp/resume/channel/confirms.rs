//! Publisher confirms. The broker's sequence numbers restart on a new channel, and the client's do not.

use std::collections::VecDeque;
use std::mem;

use crate::amqp::resume::Publish;
use crate::amqp::wire::{Method, Output};

/// The unconfirmed publishes of one broker channel.
#[derive(Default)]
pub(super) struct Confirms {
    /// The broker's channel is in confirm mode.
    is_selected: bool,
    /// Every publish up to this broker sequence number is confirmed.
    settled: u64,
    /// The later publishes, `None` once confirmed. The first is never `None`.
    later: VecDeque<Option<Publish>>,
}

impl Confirms {
    pub fn is_empty(&self) -> bool {
        self.later.is_empty()
    }

    pub fn unconfirmed(&self) -> impl Iterator<Item = &Publish> {
        self.later.iter().flatten()
    }

    pub fn is_selected(&self) -> bool {
        self.is_selected
    }

    pub fn selected(&mut self) {
        self.is_selected = true;
    }

    /// Sends a publish, turning confirms on if the client has not.
    #[inline]
    pub fn send(&mut self, publish: Publish, channel: u16, out: &mut Output) {
        if !mem::replace(&mut self.is_selected, true) {
            Method::ConfirmSelect { no_wait: true }.write(channel, out);
        }
        publish.write(out);
        self.later.push_back(Some(publish));
    }

    /// Translates an ack's or nack's number for the client, or returns `None` if it confirms nothing new. Both
    /// sequences have the same order, so `multiple` covers the same messages in each.
    pub fn confirmed(&mut self, number: u64, multiple: bool) -> Option<u64> {
        let index = usize::try_from(number.checked_sub(self.settled + 1)?).ok().filter(|&it| it < self.later.len())?;
        let covered = self.later.range_mut(if multiple { 0 } else { index }..=index);
        let for_client = covered.filter_map(|publish| publish.take()?.number()).max();
        while self.later.pop_front_if(|publish| publish.is_none()).is_some() {
            self.settled += 1;
        }
        for_client
    }

    /// Resets for a new broker channel, and returns the unconfirmed publishes.
    pub fn restart(&mut self) -> impl DoubleEndedIterator<Item = Publish> + use<> {
        mem::take(self).later.into_iter().flatten()
    }
}
