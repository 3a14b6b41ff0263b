//! What the broker has accepted for one open channel: its mode, its prefetch and its consumers.

use super::arrival;
use super::errands::{Errands, OPEN};
use super::topology::Topology;
use crate::amqp::wire::{Method, OwnedMethod, Value};

const STREAM_OFFSET: &str = "x-stream-offset";

#[derive(Default)]
pub(super) struct Setup {
    pub mode: Mode,
    prefetch: Prefetch,
    consumers: Vec<Consumer>,
    /// Spares other channels the look at each delivery.
    reads_streams: bool,
}

/// The one that the client chose.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Mode {
    #[default]
    Plain,
    Confirms,
    Transactions,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Prefetch {
    each: u16,
    global: u16,
}

struct Consumer {
    tag: Box<[u8]>,
    queue: Box<[u8]>,
    consume: OwnedMethod,
    /// The channel's when it started.
    prefetch: Prefetch,
    is_stream: bool,
    /// A stream delivers nothing again, and keeps no place for its reader.
    next_offset: Option<i64>,
}

impl Setup {
    /// Takes note of a request that the broker has answered.
    pub fn learn(&mut self, request: Method<'_>, topology: &mut Topology) {
        match request {
            Method::ConfirmSelect { .. } => self.mode = Mode::Confirms,
            Method::TxSelect => self.mode = Mode::Transactions,
            Method::Qos { count, global: true, .. } => self.prefetch.global = count,
            // In RabbitMQ, setting a limit for each consumer lifts the global one.
            Method::Qos { count, .. } => self.prefetch = Prefetch { each: count, global: 0 },
            Method::Consume { queue, consumer, arguments, .. } => {
                let is_stream = arguments.get(STREAM_OFFSET).is_some() || topology.is_stream(queue);
                self.reads_streams |= is_stream;
                topology.consumed(queue);
                self.consumers.push(Consumer {
                    tag: consumer.into(),
                    queue: queue.into(),
                    consume: request.into(),
                    prefetch: self.prefetch,
                    is_stream,
                    next_offset: None,
                });
            }
            Method::Cancel { consumer, .. } => {
                self.remove(consumer).inspect(|ended| topology.unconsumed(&ended.queue));
            }
            _ => {}
        }
    }

    /// The broker has cancelled a consumer. Its queue may have been deleted, and must not be brought back.
    pub fn cancelled(&mut self, consumer: &[u8], topology: &mut Topology) {
        self.remove(consumer).inspect(|ended| topology.forget_queue(&ended.queue));
    }

    /// The channel has closed.
    pub fn end(self, topology: &mut Topology) {
        self.consumers.iter().for_each(|consumer| topology.unconsumed(&consumer.queue));
    }

    fn remove(&mut self, tag: &[u8]) -> Option<Consumer> {
        Some(self.consumers.remove(self.consumers.iter().position(|consumer| *consumer.tag == *tag)?))
    }

    #[inline]
    pub fn delivered(&mut self, frames: &[u8]) {
        if self.reads_streams
            && let Some((Method::Deliver { consumer: tag, .. }, header)) = arrival::head(frames)
            && let Some(consumer) = self.consumers.iter_mut().find(|it| it.is_stream && *it.tag == *tag)
            && let Some(offset) = header.headers().get(STREAM_OFFSET).and_then(Value::as_integer)
        {
            consumer.next_offset = i64::try_from(offset + 1).ok();
        }
    }

    /// A refused consumer goes first next time, so that the others are not handed messages only to lose them again.
    pub fn refused(&mut self, step: Method<'_>) {
        if let Method::Consume { consumer, .. } = step
            && let Some(consumer) = self.remove(consumer)
        {
            self.consumers.insert(0, consumer);
        }
    }

    /// What makes a new broker channel like the last one.
    pub fn errands(&self, topology: &Topology, with_consumers: bool) -> Errands {
        let mut errands = Errands::of([OPEN]);
        match self.mode {
            Mode::Plain => {}
            Mode::Confirms => errands.push(Method::ConfirmSelect { no_wait: false }),
            Mode::Transactions => errands.push(Method::TxSelect),
        }
        let mut prefetch = Prefetch::default();
        for consumer in self.consumers.iter().filter(|_| with_consumers) {
            // It went with the last broker channel, if that had its only consumer.
            topology.steps_if_auto_delete(&consumer.queue).for_each(|step| errands.push(step));
            // A quorum queue refuses a new consumer while a global limit is set.
            let global = if consumer.prefetch.global == 0 { 0 } else { self.prefetch.global };
            prefetch.change(Prefetch { global, ..consumer.prefetch }, &mut errands);
            consumer.restore(&mut errands);
        }
        prefetch.change(self.prefetch, &mut errands);
        errands
    }
}

impl Prefetch {
    fn change(&mut self, wanted: Self, errands: &mut Errands) {
        if self.each != wanted.each || self.global != 0 && wanted.global == 0 {
            errands.push(Method::Qos { size: 0, count: wanted.each, global: false });
            self.global = 0;
        }
        if self.global != wanted.global {
            errands.push(Method::Qos { size: 0, count: wanted.global, global: true });
        }
        *self = wanted;
    }
}

impl Consumer {
    fn restore(&self, errands: &mut Errands) {
        if let (Method::Consume { ticket, queue, consumer, flags, arguments }, Some(offset)) =
            (self.consume.get(), self.next_offset)
            && let Ok(mut arguments) = arguments.without(&[STREAM_OFFSET])
        {
            arguments.push(STREAM_OFFSET, Value { kind: b'l', bytes: &offset.to_be_bytes() });
            return errands.push(Method::Consume { ticket, queue, consumer, flags, arguments: arguments.as_table() });
        }
        errands.push(self.consume.get());
    }
}
