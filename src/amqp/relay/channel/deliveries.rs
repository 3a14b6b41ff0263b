//! One entry for each unsettled delivery: by the client's tag while the client holds it, and by the broker's while it
//! waits in riprap.

use std::collections::BTreeMap;
use std::mem;

use super::delivery::{Delivery, DeliveryState};
use super::{BrokerTag, ClientTag, Context};
use crate::amqp::QueueGuard;
use crate::amqp::metrics::GaugeGuard;
use crate::amqp::stats::CountGuard;
use crate::amqp::wire::Frame;

/// They count a failed message in the metrics and in `/status`.
type WaitingGuards = ((GaugeGuard, QueueGuard), CountGuard);

#[derive(Default)]
pub(super) struct Deliveries {
    latest: ClientTag,
    held: BTreeMap<ClientTag, Delivery>,
    /// How many of those came through a consumer, and so count against a global prefetch.
    consumed: usize,
    late: usize,
    waiting: BTreeMap<BrokerTag, (Delivery, Option<WaitingGuards>)>,
    leaving: usize,
}

impl Deliveries {
    #[inline]
    pub fn next_tag(&self) -> ClientTag {
        ClientTag(self.latest.0 + 1)
    }

    /// No-ack deliveries take a tag too.
    #[inline]
    pub fn take_tag(&mut self) -> ClientTag {
        self.latest = self.next_tag();
        self.latest
    }

    #[inline]
    pub fn hold(&mut self, tag: ClientTag, mut delivery: Delivery) {
        delivery.state = DeliveryState::Held;
        self.consumed += usize::from(delivery.window.is_some());
        self.late += usize::from(delivery.is_late);
        self.held.insert(tag, delivery);
    }

    #[inline]
    pub fn take_held(&mut self, tag: ClientTag) -> Option<Delivery> {
        let delivery = self.held.remove(&tag)?;
        self.consumed -= usize::from(delivery.window.is_some());
        self.late -= usize::from(delivery.is_late);
        Some(delivery)
    }

    /// Adds a part of its body to the copy of a delivery that the client holds, if it has a copy.
    #[inline]
    pub fn extend_held(&mut self, tag: ClientTag, body: Frame<'_>) {
        if let Some(message) = self.held.get_mut(&tag).and_then(|delivery| delivery.message.as_mut()) {
            message.add_frame(body);
        }
    }

    pub fn is_held(&self, tag: ClientTag) -> bool {
        self.held.contains_key(&tag)
    }

    pub fn oldest_held(&self) -> Option<ClientTag> {
        self.held.keys().next().copied()
    }

    pub fn all_held(&self) -> impl Iterator<Item = &Delivery> {
        self.held.values()
    }

    pub fn held_where(&self, test: impl Fn(&Delivery) -> bool) -> Vec<ClientTag> {
        self.held.iter().filter(|(_, delivery)| test(delivery)).map(|(&tag, _)| tag).collect()
    }

    pub fn consumed(&self) -> usize {
        self.consumed
    }

    pub fn wait(&mut self, mut delivery: Delivery, cx: &Context) {
        delivery.is_late = true;
        self.leaving += usize::from(delivery.state.is_leaving());
        let counted = delivery.policy.as_ref().filter(|_| delivery.state.is_failure()).map(|policy| {
            let metrics = cx.shared.metrics.waiting(cx.queue_metrics(&policy.queue));
            (metrics, cx.count(&policy.queue, |counts| &mut counts.waiting))
        });
        self.waiting.insert(delivery.tag, (delivery, counted));
    }

    pub fn waiting(&self, tag: BrokerTag) -> Option<&Delivery> {
        self.waiting.get(&tag).map(|(delivery, _)| delivery)
    }

    pub fn all_waiting(&self) -> impl Iterator<Item = &Delivery> {
        self.waiting.values().map(|(delivery, _)| delivery)
    }

    pub fn take_waiting(&mut self, tag: BrokerTag) -> Option<Delivery> {
        let (delivery, _) = self.waiting.remove(&tag)?;
        self.leaving -= usize::from(delivery.state.is_leaving());
        Some(delivery)
    }

    #[inline]
    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn has_leaving(&self) -> bool {
        self.leaving > 0
    }

    /// Whether an ack with `multiple` would cover the same deliveries at the broker as it does here.
    pub fn is_in_order(&self) -> bool {
        self.late == 0 && self.waiting.is_empty()
    }

    /// Forgets them all, and gives those that the client holds. Their tags are not used again.
    pub fn clear(&mut self) -> BTreeMap<ClientTag, Delivery> {
        mem::replace(self, Self { latest: self.latest, ..Self::default() }).held
    }
}
