//! Decides about a redelivery that riprap may know: its consumer has acked it already, or has died holding it.

use std::time::Duration;

use super::Context;
use super::delivery::{Delivery, DeliveryState, Failure, Mark};
use super::failures::Failures;
use super::settlement::Settlement;
use super::unsettled::Unsettled;
use crate::amqp::message::Message;
use crate::amqp::parking::format;
use crate::amqp::repeats::{Digest, IdDigest, LateAcks, Redelivery};
use crate::amqp::retry::Cause;
use crate::amqp::wire::Header;

/// How often a redelivery looks whether its earlier delivery has been settled, which any client may hold.
const ACK_RECHECK: Duration = Duration::from_millis(100);
/// For each crash that a suspect was blamed for, it lets other messages go first for this long.
const BLAME_PAUSE: Duration = Duration::from_millis(250);
const MAX_BLAME_PAUSE: Duration = Duration::from_secs(1);
/// How long a suspect that was never blamed waits for its turn. A large prefetch would otherwise take too long.
const MAX_TURN_WAIT: Duration = Duration::from_secs(30);

pub(super) struct Redeliveries<'a> {
    unsettled: &'a mut Unsettled,
    cx: &'a mut Context,
}

/// Whether a delivery must be looked up, which takes its whole body.
#[inline]
pub(super) fn may_be_known(delivery: &Delivery, header: &[u8], cx: &Context) -> bool {
    let repeats = &cx.shared.repeats;
    delivery.redelivered
        && delivery.policy.is_some()
        && !(repeats.crashes.is_empty(cx.now)
            && repeats.late_acks.is_empty(cx.now)
            && format::crash_count(header).is_none())
}

/// If a new message is delivered again, an ack that an earlier one left unused must not settle it.
#[inline]
pub(super) fn void_late_acks(delivery: &Delivery, header: &[u8], cx: &Context) {
    let late_acks = &cx.shared.repeats.late_acks;
    if !delivery.redelivered
        && !late_acks.is_empty(cx.now)
        && let (Some(policy), Ok(header)) = (&delivery.policy, Header::parse(header))
    {
        late_acks.void(IdDigest::of(&cx.info.login.vhost, &policy.queue, &header));
    }
}

impl<'a> Redeliveries<'a> {
    pub fn new(unsettled: &'a mut Unsettled, cx: &'a mut Context) -> Self {
        Self { unsettled, cx }
    }

    fn failures(&mut self) -> Failures<'_> {
        Failures::new(self.unsettled, self.cx)
    }

    /// Takes a whole delivery that the client has not had.
    pub fn arrived(&mut self, delivery: Delivery) {
        let header = delivery.message.as_ref().map_or(&[][..], Message::header);
        match may_be_known(&delivery, header, self.cx).then(|| delivery.digest(self.cx)).flatten() {
            Some(digest) if delivery.message.as_ref().is_some_and(LateAcks::applies_to) => {
                self.check_late_acks(delivery, digest);
            }
            Some(digest) => self.check_crashes(delivery, digest),
            None => self.failures().defer(delivery),
        }
    }

    pub fn check_late_acks(&mut self, delivery: Delivery, digest: Digest) {
        let now = self.cx.now;
        match self.cx.shared.repeats.late_acks.check(digest, delivery.received, now) {
            Redelivery::Ack => {
                self.cx.end_block(self.cx.shared.repeats.crashes.forget(digest));
                self.unsettled.settle(delivery, Settlement::Ack, self.cx);
            }
            Redelivery::Wait { until } if self.unsettled.live_consumer(&delivery).is_some() => {
                self.failures().wait(delivery, DeliveryState::Duplicate(digest), Some(ACK_RECHECK.min(until - now)));
            }
            Redelivery::Wait { .. } | Redelivery::Deliver => self.check_crashes(delivery, digest),
        }
    }

    fn check_crashes(&mut self, mut delivery: Delivery, digest: Digest) {
        let is_on = delivery.policy.as_ref().is_some_and(|policy| policy.retries.max_crashes > 0);
        let Some(consumer) = self.unsettled.live_consumer(&delivery).filter(|_| is_on) else {
            return self.failures().defer(delivery);
        };
        let lets_overtake = consumer.lets_overtake();
        let crashes = &self.cx.shared.repeats.crashes;
        if let (Some(crash_count), Some(policy)) = (delivery.crash_count(self.cx), &delivery.policy) {
            crashes.merge(digest, self.cx.key(&policy.queue), crash_count, self.cx.now);
        }
        let Some(suspect) = crashes.look_up(digest) else {
            return self.failures().defer(delivery);
        };
        let (is_isolated, must_park, blamed) = (suspect.is_isolated(), suspect.park_for.is_some(), suspect.blamed);
        delivery.mark = Some(Box::new(Mark::Suspect(digest, suspect)));
        if !is_isolated {
            return self.failures().defer(delivery);
        }
        self.unsettled.note_failure(&mut delivery);
        if must_park {
            self.failures().give_up(delivery, Failure { cause: Cause::Crashed, requeue: true });
        } else if blamed > 0 && lets_overtake && self.takes_proof(&delivery) {
            let pause = BLAME_PAUSE.saturating_mul(blamed).min(MAX_BLAME_PAUSE);
            self.failures().wait(delivery, DeliveryState::Suspected { is_due: false }, Some(pause));
        } else {
            self.await_turn(delivery);
        }
    }

    fn takes_proof(&self, delivery: &Delivery) -> bool {
        let (crashes, cx) = (&self.cx.shared.repeats.crashes, &self.cx);
        delivery.policy.as_ref().is_some_and(|policy| crashes.takes_proof(&cx.key(&policy.queue), cx.now))
    }

    pub fn await_turn(&mut self, delivery: Delivery) {
        let limit = delivery.suspect().is_some_and(|suspect| suspect.blamed == 0).then_some(MAX_TURN_WAIT);
        self.cx.isolation.suspect_is_due();
        self.failures().wait(delivery, DeliveryState::Suspected { is_due: true }, limit);
    }
}
