//! The channels on which riprap's own connection takes messages.
//!
//! The broker finds an acked message by walking its channel's unsettled ones. So a reader that leaves many messages
//! unsettled moves on to a new channel now and then, or its time would grow with their square.

use std::collections::BTreeSet;
use std::mem;

/// The first channel for deliveries.
const CHANNEL: u16 = 1;
/// For publishes and for requests that the broker may refuse. It is opened when needed, in confirm mode.
pub(super) const REQUESTS: u16 = 2;
/// A tag's higher bits say which channel it belongs to.
const TAG_BITS: u32 = 48;

pub(super) struct DeliveryChannels {
    current: u16,
    max: u16,
    /// The earlier channels that have settled a message since the last sync.
    unsynced: BTreeSet<u16>,
}

impl DeliveryChannels {
    /// A `channel_max` of 0 is no limit.
    pub fn new(channel_max: u16) -> Self {
        Self { current: CHANNEL, max: channel_max.wrapping_sub(1).saturating_add(1), unsynced: BTreeSet::new() }
    }

    pub fn current(&self) -> u16 {
        self.current
    }

    /// Moves on to the next channel, and says whether there is one.
    pub fn advance(&mut self) -> bool {
        let next = self.current.max(REQUESTS).checked_add(1).filter(|&next| next <= self.max);
        next.inspect(|&next| self.current = next).is_some()
    }

    /// Starts again at the first channel. Returns the open ones, newest first.
    pub fn reset(&mut self) -> impl Iterator<Item = u16> + use<> {
        self.unsynced.clear();
        (CHANNEL..=mem::replace(&mut self.current, CHANNEL)).rev().filter(|&channel| channel != REQUESTS)
    }

    /// A tag that is unique in the connection, for one that the current channel has delivered.
    pub fn tag(&self, delivered: u64) -> u64 {
        u64::from(self.current - CHANNEL) << TAG_BITS | delivered
    }

    /// The channel to settle a message on, and its tag there.
    pub fn settle(&mut self, tag: u64) -> (u16, u64) {
        let channel = ((tag >> TAG_BITS) as u16).saturating_add(CHANNEL);
        self.unsynced.insert(channel);
        (channel, tag & ((1 << TAG_BITS) - 1))
    }

    pub fn take_unsynced(&mut self) -> BTreeSet<u16> {
        self.unsynced.insert(self.current);
        mem::take(&mut self.unsynced)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_leads_back_to_its_channel_and_the_limit_is_kept() {
        let mut channels = DeliveryChannels::new(3);
        let first = channels.tag(7);
        assert!(channels.advance());
        let second = channels.tag(7);
        assert!(!channels.advance());
        assert_eq!([first, second].map(|tag| channels.settle(tag)), [(1, 7), (3, 7)]);
        assert_eq!(Vec::from_iter(channels.reset()), [3, 1]);
        assert!(DeliveryChannels::new(0).advance());
    }
}
