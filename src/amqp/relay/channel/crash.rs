//! What a client held when it died or hung.

use std::collections::HashSet;

use super::Context;
use super::consumer::Consumer;
use super::unsettled::Unsettled;
use crate::amqp::repeats::{Block, HeldMessage};
use crate::amqp::retry::Key;
use crate::amqp::wire::text;
use crate::health::{EventKind, Problem};

#[derive(Default)]
pub(super) struct Crash {
    messages: Vec<HeldMessage>,
    /// Includes the deliveries that riprap leaves alone.
    total: usize,
    /// The queues of which it had acked a message.
    working: HashSet<Key>,
}

impl Crash {
    pub fn add(&mut self, unsettled: &Unsettled, cx: &Context) {
        let (consumers, health) = (unsettled.consumers(), &cx.shared.health);
        let working =
            consumers.iter().filter(|consumer| consumer.suspension().has_acked()).filter_map(Consumer::policy);
        self.working.extend(working.map(|policy| cx.key(&policy.queue)));
        for delivery in unsettled.deliveries().all_held() {
            self.total += 1;
            let Some(policy) = &delivery.policy else { continue };
            // Many clients exit when something that they need is down.
            if policy.retries.max_crashes == 0 || policy.has_outage(health) {
                continue;
            }
            let consumer = consumers.of(delivery.window);
            self.messages.extend(delivery.digest(cx).map(|digest| HeldMessage {
                digest,
                queue: cx.key(&policy.queue),
                policy: policy.clone(),
                is_suspect: delivery.suspect().is_some_and(|suspect| suspect.is_isolated()),
                sent_at: delivery.sent_at,
                redelivered: delivery.redelivered,
                consumer: cx.info.describe(consumer.map(Consumer::tag)),
                codes: health.sql_errors.since(cx.info.address, delivery.sent_at),
            }));
        }
    }

    pub fn record(self, cx: &Context) {
        if self.total > 0 {
            tracing::info!(address = %cx.info.address, messages = self.total, "an AMQP client died or hung with unacked messages");
        }
        let report = cx.shared.repeats.crashes.record(&self.messages, self.total, &self.working, cx.now);
        report.block.into_iter().for_each(|block| report_block(block, cx));
        for (_, queue) in report.suspected {
            let message = format!(
                "a consumer ({}) has died holding messages that had come back before; riprap delivers those one at a \
                 time, to find any that kills its consumer",
                cx.info.describe(None)
            );
            cx.shared.health.raise(EventKind::Error, &text(&queue), message);
        }
    }
}

fn report_block(Block { queue: (vhost, queue), consumer, crashes, is_new }: Block, cx: &Context) {
    let (health, queue) = (&cx.shared.health, text(&queue));
    let cause = format!("a consumer ({consumer}) has died {crashes} times over one message, after another was parked");
    health.problems.note(Problem::queue_blocked(&text(&vhost), &queue), &cause, cx.now);
    if is_new {
        let message = format!(
            "{cause}; it may die on every message, so riprap parks no more: fix the consumer, or run `riprap unblock` \
             to park this message too"
        );
        health.raise(EventKind::Error, &queue, message);
    }
}
