//! Returns a stopping forward's messages to a queue that counts deliveries.
//!
//! Closing the connection would cost each message a delivery, so each is copied to the tail and acked. If order
//! matters, the messages that were ready in the queue are then moved behind those copies in the same way.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Instant;

use super::in_flight::{Copies, Leftover};
use super::shutdown::Deadlines;
use super::{Shared, copy_headers};
use crate::amqp::broker::{BATCH, Error, Settlement, Subscription};
use crate::amqp::parking::{Outcome, PARKING_GRACE, Parker, Task};
use crate::health::EventKind;
use crate::net::until;

/// A longer queue is not rotated, since that might not finish in time.
const MAX_ROTATED: usize = 10_000;

pub(super) struct HandBack<'a> {
    shared: &'a Shared,
    subscription: &'a mut Subscription,
    parker: Parker<usize>,
    copies: Copies,
    deadlines: Deadlines,
}

impl<'a> HandBack<'a> {
    pub fn new(shared: &'a Shared, subscription: &'a mut Subscription, copies: Copies, deadlines: Deadlines) -> Self {
        Self { shared, subscription, parker: Parker::spawn(shared.services.clone()), copies, deadlines }
    }

    /// The subscription must have no consumer.
    pub async fn run(mut self, mut leftovers: Vec<Leftover>) -> Result<(), Error> {
        let needs_order = leftovers.iter().any(|leftover| leftover.has_key) || self.copies.has_finished();
        let mut ready = if needs_order { self.subscription.count().await? as usize } else { 0 };
        if ready > MAX_ROTATED {
            self.report_disorder(ready);
            ready = 0;
        }
        // A message that has a copy in the queue needs another only to get back its place.
        leftovers.retain(|leftover| leftover.tag.is_some() || ready > 0);
        while self.copy(leftovers).await? && ready > 0 {
            if self.deadlines.rotation().is_some_and(|end| end <= Instant::now()) {
                self.report_disorder(ready);
                break;
            }
            let taken;
            (taken, leftovers) = self.take(ready.min(BATCH)).await?;
            // If none came, other consumers have the rest.
            ready = if taken == 0 { 0 } else { ready.saturating_sub(taken) };
        }
        Ok(())
    }

    /// Copies the messages in order, and acks each once its copy is confirmed. Says whether all were.
    async fn copy(&mut self, leftovers: Vec<Leftover>) -> Result<bool, Error> {
        let (total, mut pending, mut confirmed) = (leftovers.len(), BTreeMap::new(), 0);
        for (index, Leftover { id, tag, message, received, .. }) in leftovers.into_iter().enumerate() {
            let copy = Arc::new(copy_headers::for_return(&message, None));
            self.parker.park(self.shared.job(index, &copy, received, Task::Return { keeps_order: false }));
            pending.insert(index, (id, tag, copy));
        }
        while !pending.is_empty() {
            let outcome = until(Some(Instant::now() + PARKING_GRACE), poll_fn(|cx| self.parker.poll_outcome(cx)));
            let Some((index, outcome)) = outcome.await.flatten() else { break };
            match pending.remove(&index).filter(|_| outcome == Outcome::Republished) {
                Some((_, Some(tag), _)) => self.subscription.settle(tag, Settlement::Ack),
                Some((id, None, _)) => self.copies.finish(id, Settlement::Ack),
                None => continue,
            }
            confirmed += 1;
            self.subscription.flush().await?;
        }
        if confirmed < total {
            let message = format!(
                "stopping with {} messages that could not be copied to the tail of their queue; \
                 the broker requeues them, which counts toward a quorum queue's delivery limit",
                total - confirmed
            );
            self.shared.raise(EventKind::Error, message);
        }
        Ok(confirmed == total)
    }

    /// Takes up to `most` messages from the head. Returns how many came, and those that are still needed.
    async fn take(&mut self, most: usize) -> Result<(usize, Vec<Leftover>), Error> {
        let mut deliveries = Vec::new();
        self.subscription.request(most.try_into().unwrap_or(u16::MAX));
        while self.subscription.consumer().is_some() {
            let give_up = self.subscription.quiet_at().map(|quiet| quiet + PARKING_GRACE / 5);
            match until(give_up, self.subscription.next()).await {
                Some(delivery) => deliveries.extend(delivery?),
                None => self.subscription.cancel(),
            }
            self.subscription.request(0);
        }
        let (taken, received, mut needed) = (deliveries.len(), Instant::now(), Vec::new());
        for (tag, message) in deliveries {
            match copy_headers::copy_id(&message).and_then(|id| self.copies.take_finished(id)) {
                Some(settlement) => self.subscription.settle(tag, settlement),
                None => {
                    needed.push(Leftover { id: 0, tag: Some(tag), message: message.into(), received, has_key: false })
                }
            }
        }
        Ok((taken, needed))
    }

    fn report_disorder(&self, ready: usize) {
        let message =
            format!("stopping with messages out of order: there is no time to move {ready} others behind them");
        self.shared.raise(EventKind::Error, message);
    }
}
