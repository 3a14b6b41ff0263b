//! Where one consumer's unsettled deliveries are: with the client, or waiting in riprap.

use std::collections::BTreeSet;

use super::BrokerTag;
use super::delivery::{Delivery, DeliveryState};

#[derive(Default)]
pub(super) struct Load {
    /// Delivering a message out of order is not allowed.
    keeps_order: bool,
    held: usize,
    waiting: BTreeSet<BrokerTag>,
    /// Those of `waiting` that wait only for the client to have room.
    ready: BTreeSet<BrokerTag>,
    /// Those that are to be delivered alone, with the number of crashes that each was blamed for.
    suspects: BTreeSet<(u32, BrokerTag)>,
    /// How many suspects are being parked. A further crash would interrupt that.
    parking_suspects: usize,
    /// Those that are held back, if later ones must not overtake them.
    barriers: BTreeSet<BrokerTag>,
    withheld: usize,
    /// How many have failed, whether they are held or waiting.
    failed: usize,
    /// Those of `failed` that could not be parked.
    unparked: usize,
}

impl Load {
    pub fn new(keeps_order: bool) -> Self {
        Self { keeps_order, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.held == 0 && self.waiting.is_empty()
    }

    #[inline]
    pub fn held(&self) -> usize {
        self.held
    }

    #[inline]
    pub fn failed(&self) -> usize {
        self.failed
    }

    pub fn unparked(&self) -> usize {
        self.unparked
    }

    #[inline]
    pub fn has_withheld(&self) -> bool {
        self.withheld > 0
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn has_suspects(&self) -> bool {
        !self.suspects.is_empty()
    }

    /// Whether a new delivery must queue behind others.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.ready.is_empty() || !self.barriers.is_empty()
    }

    pub fn waiting(&self) -> Vec<BrokerTag> {
        self.waiting.iter().copied().collect()
    }

    #[inline]
    pub fn next_ready(&self) -> Option<BrokerTag> {
        self.ready.first().copied().filter(|&tag| self.is_before_barriers(tag))
    }

    /// The suspect whose turn it is, with the number of crashes that it was blamed for.
    pub fn next_suspect(&self) -> Option<(u32, BrokerTag)> {
        let &(blamed, tag) = self.suspects.first().filter(|_| self.parking_suspects == 0)?;
        let is_oldest = !self.keeps_order || self.ready.first().is_none_or(|&ready| tag < ready);
        (is_oldest && self.is_before_barriers(tag)).then_some((blamed, tag))
    }

    #[inline]
    pub fn add_held(&mut self) {
        self.held += 1;
    }

    #[inline]
    pub fn remove_held(&mut self) {
        self.held = self.held.saturating_sub(1);
    }

    pub fn add_failed(&mut self) {
        self.failed += 1;
    }

    #[inline]
    pub fn settled(&mut self, had_failed: bool) {
        self.failed = self.failed.saturating_sub(had_failed.into());
    }

    pub fn add_waiting(&mut self, delivery: &Delivery) {
        self.waiting.insert(delivery.tag);
        self.ready.extend(delivery.state.is_ready().then_some(delivery.tag));
        self.suspects.extend(self.rank(delivery));
        self.barriers.extend((delivery.state.is_held_back() && self.keeps_order).then_some(delivery.tag));
        self.count(&delivery.state, usize::saturating_add);
    }

    pub fn remove_waiting(&mut self, delivery: &Delivery) {
        self.waiting.remove(&delivery.tag);
        self.ready.remove(&delivery.tag);
        self.rank(delivery).inspect(|rank| _ = self.suspects.remove(rank));
        self.barriers.remove(&delivery.tag);
        self.count(&delivery.state, usize::saturating_sub);
    }

    fn count(&mut self, state: &DeliveryState, change: fn(usize, usize) -> usize) {
        self.parking_suspects = change(self.parking_suspects, state.is_parking_for_crashes().into());
        self.withheld = change(self.withheld, matches!(state, DeliveryState::Withheld(_)).into());
        self.unparked = change(self.unparked, matches!(state, DeliveryState::Unparked(..)).into());
    }

    #[inline]
    fn is_before_barriers(&self, tag: BrokerTag) -> bool {
        self.barriers.first().is_none_or(|&first| tag <= first)
    }

    /// Its place among the suspects, if it is due.
    fn rank(&self, delivery: &Delivery) -> Option<(u32, BrokerTag)> {
        let is_due = matches!(delivery.state, DeliveryState::Suspected { is_due: true });
        let suspect = delivery.suspect().filter(|_| is_due)?;
        Some((if self.keeps_order { 0 } else { suspect.blamed }, delivery.tag))
    }
}
