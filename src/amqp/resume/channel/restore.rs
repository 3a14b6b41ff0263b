//! One attempt to restore a channel.
//!
//! A refusal closes the channel, which would requeue the deliveries of the consumers that have started, and delete
//! their auto-delete queues. So whatever can be found out is found out before the first consumer starts.

use std::collections::BTreeSet;
use std::mem;
use std::time::Instant;

use super::setup::Setup;
use crate::amqp::resume::refusal::{Cause, Refusal};
use crate::amqp::resume::state::ConnectionState;
use crate::amqp::resume::steps::Steps;
use crate::amqp::resume::topology::{Name, Object};
use crate::amqp::wire::{Method, STREAM_OFFSET, TableBuf, Value, text};

const PROBE_TAG: &[u8] = b"riprap.probe";
/// How often a temporary queue is looked for, over about four seconds. Its owner may not have reconnected yet.
const TEMPORARY_QUEUE_TRIES: u32 = 8;

pub struct Restore {
    channel: u16,
    phase: Phase,
    steps: Steps,
    /// The attempts before this one that failed.
    failures: u32,
    /// Queues that no longer exist, and whose consumers are not cancelled yet.
    deleted: BTreeSet<Name>,
}

enum Phase {
    /// Finds out which of the queues that others declared are streams. `queue` is being asked.
    Probing {
        queue: Name,
        others: BTreeSet<Name>,
    },
    /// Finds out whether the queues exist.
    Checking,
    Consuming,
}

pub enum Progress {
    Waiting,
    Restored,
    /// The broker's channel is closed. Start again, after a pause if there is a refusal.
    Failed(Option<Refusal>),
    /// The client cannot be told that this consumer is cancelled, other than by closing its channel.
    CannotCancel(String),
}

impl Restore {
    pub fn start(channel: u16, failures: u32, setup: &Setup, conn: &mut ConnectionState) -> Self {
        let mut restore =
            Self { channel, phase: Phase::Checking, steps: Steps::default(), failures, deleted: BTreeSet::new() };
        let queues = if conn.is_closing { BTreeSet::new() } else { setup.consumers().queues_to_probe(&conn.topology) };
        restore.probe_or_check(queues, setup, conn);
        restore
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// If so, any delivery is the probe's, and not the client's.
    #[inline]
    pub fn is_probing(&self) -> bool {
        matches!(self.phase, Phase::Probing { .. })
    }

    pub fn succeeded(
        &mut self,
        reply: Method<'_>,
        setup: &mut Setup,
        conn: &mut ConnectionState,
        now: Instant,
    ) -> Progress {
        self.steps.on_reply(reply);
        if self.steps.is_empty() {
            match &mut self.phase {
                // Only a broker that has no streams accepts the probe.
                Phase::Probing { queue, others } => {
                    conn.topology.set_stream(queue, false);
                    let others = mem::take(others);
                    self.probe_or_check(others, setup, conn);
                }
                Phase::Checking => {
                    if let Err(why) = self.cancel_unrestorable(setup, conn, now) {
                        return Progress::CannotCancel(why);
                    }
                    setup.restore(!conn.is_closing, &mut self.steps, now);
                    self.phase = Phase::Consuming;
                }
                Phase::Consuming => {}
            }
        }
        self.steps.send(self.channel, &mut conn.to_broker);
        if self.steps.is_empty() { Progress::Restored } else { Progress::Waiting }
    }

    /// The broker has closed the channel, and has been sent `close-ok`.
    pub fn refused(&mut self, refusal: Refusal, setup: &mut Setup, conn: &mut ConnectionState) -> Progress {
        let step = self.steps.skip();
        let step = step.as_ref().map(|step| step.get());
        let deleted = match step {
            Some(Method::Consume { queue, .. } | Method::Declare { queue, .. }) if refusal.cause == Cause::NoQueue => {
                let is_temporary =
                    conn.topology.is_auto_delete(queue) || conn.handshake.temporaries.contains(&Object::queue(queue));
                (!is_temporary || self.failures >= TEMPORARY_QUEUE_TRIES).then_some(queue)
            }
            _ => None,
        };
        let is_deleted = deleted.is_some();
        self.deleted.extend(deleted.map(Name::from));
        match (&mut self.phase, step) {
            (Phase::Probing { queue, others }, _) if is_deleted || refusal.cause == Cause::Final => {
                if !is_deleted {
                    conn.topology.set_stream(queue, refusal.why.contains("prefetch count is not set"));
                }
                let others = mem::take(others);
                self.probe_or_check(others, setup, conn);
            }
            (Phase::Checking, _) if is_deleted => {}
            (Phase::Checking, Some(bind @ Method::Bind { .. })) if refusal.cause == Cause::NoExchange => {
                conn.topology.bind_failed(bind);
            }
            (Phase::Consuming, _) if is_deleted => {
                let tags = setup.consumers().tags_of(&self.deleted);
                return match self.cancel(&tags, "no longer exists", setup, conn) {
                    Ok(()) => Progress::Failed(None),
                    Err(why) => Progress::CannotCancel(why),
                };
            }
            (_, step) => {
                if let Some(Method::Consume { consumer, .. }) = step {
                    setup.consumers_mut().refused(consumer);
                }
                return Progress::Failed(Some(refusal));
            }
        }
        self.steps.send(self.channel, &mut conn.to_broker);
        Progress::Waiting
    }

    /// Opens the channel for the next probe, or for the checks if no queue is left.
    fn probe_or_check(&mut self, mut others: BTreeSet<Name>, setup: &Setup, conn: &mut ConnectionState) {
        self.steps = Steps::from_iter([Method::CHANNEL_OPEN]);
        if let Some(queue) = others.pop_first() {
            // AMQP cannot ask for a queue's type. A stream refuses this consumer for having no prefetch, and any other
            // queue for its argument, so it takes no message.
            let arguments = TableBuf::from_iter([(STREAM_OFFSET, Value::string(b"next"))]);
            let probe = Method::Consume {
                ticket: 0,
                queue: &queue,
                consumer: PROBE_TAG,
                flags: 0,
                arguments: arguments.as_table(),
            };
            self.steps.extend([probe, Method::CHANNEL_CLOSE]);
            self.phase = Phase::Probing { queue, others };
        } else {
            let queues = if conn.is_closing { Vec::new() } else { setup.consumers().queues() };
            for (index, name) in queues.into_iter().enumerate() {
                let queue = Object::queue(name);
                if conn.topology.is_auto_delete(name) {
                    // It may have gone with the old channel's consumer.
                    self.steps.extend(conn.topology.steps_if_auto_delete(name));
                } else if index > 0 && !queue.is_built_in() && !self.deleted.contains(name) {
                    // Refusing the first consumer harms no other.
                    self.steps.push(queue.check());
                }
            }
            self.phase = Phase::Checking;
        }
        self.steps.send(self.channel, &mut conn.to_broker);
    }

    fn cancel_unrestorable(
        &mut self,
        setup: &mut Setup,
        conn: &mut ConnectionState,
        now: Instant,
    ) -> Result<(), String> {
        if conn.is_closing {
            return Ok(());
        }
        let tags = setup.consumers().tags_of(&mem::take(&mut self.deleted));
        self.cancel(&tags, "no longer exists", setup, conn)?;
        let tags = setup.consumers_mut().tags_with_gaps(&conn.topology, now);
        self.cancel(&tags, "is a stream that had delivered nothing, so messages could be skipped", setup, conn)
    }

    /// Cancels consumers as the broker would. `problem` is said of their queues.
    fn cancel(
        &self,
        tags: &[Name],
        problem: &str,
        setup: &mut Setup,
        conn: &mut ConnectionState,
    ) -> Result<(), String> {
        let mut why = None;
        for tag in tags {
            let Some(queue) = setup.consumers_mut().remove(tag) else { continue };
            conn.topology.cancelled(&queue);
            Method::Cancel { consumer: tag, no_wait: true }.write(self.channel, &mut conn.to_relay);
            why.get_or_insert_with(|| format!("queue {:?} {problem}", text(&queue)));
        }
        let Some(why) = why else { return Ok(()) };
        conn.not_restored(&format!("{} of a client's consumers: {why}", tags.len()));
        if conn.handshake.lacks_cancel_notify { Err(why) } else { Ok(()) }
    }
}
