//! Takes care of the messages of a client that has crashed or been cut off, before the close requeues them.
//!
//! A requeue brings a message nearer to a quorum queue's delivery limit, and tells another replica nothing. A copy
//! starts again with no deliveries, and carries its [`CrashCount`](crate::amqp::repeats::CrashCount).

use super::Context;
use super::consumer::Consumer;
use super::delivery::{Delivery, Failure, Mark};
use super::failures::Failures;
use super::unsettled::Unsettled;
use crate::amqp::parking::{Task, format};
use crate::amqp::relay::Shutdown;
use crate::amqp::retry::Cause;

pub(super) struct AfterCrash<'a> {
    unsettled: &'a mut Unsettled,
    cx: &'a mut Context,
}

impl<'a> AfterCrash<'a> {
    pub fn new(unsettled: &'a mut Unsettled, cx: &'a mut Context) -> Self {
        Self { unsettled, cx }
    }

    /// Parks or gives back each message that needs it, in the broker's order.
    pub fn all(&mut self) {
        let deliveries = self.unsettled.deliveries();
        let waiting = deliveries.all_waiting().filter(|it| !it.state.is_leaving() && self.is_needed(it));
        let (waiting, held) =
            (Vec::from_iter(waiting.map(|it| it.tag)), deliveries.held_where(|it| self.is_needed(it)));
        let mut all = Vec::from_iter(held.into_iter().filter_map(|tag| self.unsettled.take_held(tag)));
        all.extend(waiting.into_iter().filter_map(|tag| Some(self.unsettled.take_waiting(tag)?.0)));
        all.sort_by_key(|delivery| delivery.tag);
        all.into_iter().for_each(|delivery| self.park_or_return(delivery));
    }

    /// Takes a delivery that came after the others were given back. If that is its first, the close may requeue it.
    /// Copying that too could go on for as long as the queue has messages.
    pub fn arrived(&mut self, delivery: Delivery) {
        if delivery.is_near_limit() {
            self.park_or_return(delivery);
        }
    }

    fn is_needed(&self, delivery: &Delivery) -> bool {
        if self.cx.shutdown() == Shutdown::Immediate {
            // A direct connection would have kept the message, so this must cost it no delivery at all.
            return delivery.policy.is_some() && delivery.message.as_ref().is_some_and(|it| it.is_complete());
        }
        let Some(Mark::Suspect(digest, _)) = delivery.mark.as_deref() else {
            return delivery.is_near_limit() || delivery.crash_count(self.cx).is_some();
        };
        let crashes = &self.cx.shared.repeats.crashes;
        let may_move = self.consumer(delivery).is_some_and(Consumer::lets_overtake);
        delivery.is_near_limit()
            || delivery.crash_count(self.cx).is_some()
            || crashes.awaits_first_parking(*digest)
            || may_move && crashes.is_blamed_across_replicas(*digest)
    }

    fn consumer(&self, delivery: &Delivery) -> Option<&Consumer> {
        self.unsettled.consumers().of(delivery.window)
    }

    fn park_or_return(&mut self, mut delivery: Delivery) {
        let shared = self.cx.shared.clone();
        let crashes = &shared.repeats.crashes;
        // Its next delivery may go through another replica. But if parking has failed once, a live consumer must hold it.
        if let Some(Mark::Suspect(digest, suspect)) = delivery.mark.as_deref_mut()
            && crashes.awaits_first_parking(*digest)
            && let Some(known) = crashes.look_up(*digest).filter(|it| it.park_for.is_some())
        {
            *suspect = known;
            let failure = Failure { cause: Cause::Crashed, requeue: true };
            return Failures::new(self.unsettled, self.cx).give_up(delivery, failure);
        }
        let may_be_known = delivery.redelivered && !self.cx.is_stopping();
        let crash_count = may_be_known.then(|| crashes.crash_count(delivery.digest(self.cx)?, self.cx.now)).flatten();
        if let (Some(crash_count), Some(message)) = (crash_count, &mut delivery.message)
            && let Ok(header) = format::with_crash_count(message, crash_count)
        {
            message.set_header(&header);
        }
        let keeps_order = self.consumer(&delivery).is_some_and(Consumer::is_sole) || delivery.keeps_order();
        Failures::new(self.unsettled, self.cx).hand_to_parker(delivery, Task::ReturnAfterCrash { keeps_order });
    }
}
