//! The consumers at the broker that serve one consumer of the client. Each is a prefetch window.
//!
//! A quorum queue takes back a message that is on its way to a consumer when that is cancelled, and counts the delivery.
//! So a window is closed only when it is full, or when it has been quiet and its queue is found empty. Quiet alone may
//! only mean that the broker is slow.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

/// The prefix of the consumer tags that riprap makes. A consumer's first window has the client's tag.
const PREFIX: &str = "riprap.ctag-";
/// After this long with no delivery and no settlement, it is worth asking whether the queue is empty.
const QUIET: Duration = Duration::from_millis(50);
/// After this long, windows are closed whatever the answer. A consumer on standby gets nothing from a long queue.
const SILENT: Duration = Duration::from_secs(5);
/// How long a busy quorum queue may take to apply a settlement. It answers a passive declare sooner.
const SETTLEMENT_LAG: Duration = Duration::from_secs(5);

/// Random, so that tags made from it do not collide with the client's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::amqp::relay) struct ConsumerId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct WindowId {
    pub consumer: ConsumerId,
    pub number: u64,
}

pub(super) struct Windows {
    /// The first is the main window. The others make up for failed messages, and have a lower priority.
    open: SmallVec<[Window; 1]>,
    latest: u64,
    last_activity: Instant,
    /// When a delivery of a closed window was last settled.
    last_closed_settlement: Option<Instant>,
    /// When the broker was last asked whether the queue is empty, and its answer.
    question: Option<(Instant, Answer)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Answer {
    Pending,
    Empty,
    MayHaveMessages,
}

#[derive(Default)]
struct Window {
    number: u64,
    /// Its prefetch. 0 is no limit.
    size: usize,
    unsettled: usize,
    /// How many of those have failed.
    failed: usize,
}

impl WindowId {
    pub fn from_tag(tag: &[u8]) -> Option<Self> {
        let (consumer, number) = str::from_utf8(tag).ok()?.strip_prefix(PREFIX)?.split_once('-')?;
        Some(Self { consumer: ConsumerId(u64::from_str_radix(consumer, 16).ok()?), number: number.parse().ok()? })
    }

    pub fn tag(self, client_tag: &[u8]) -> Vec<u8> {
        match self.number {
            0 => client_tag.into(),
            number => format!("{PREFIX}{:x}-{number}", self.consumer.0).into(),
        }
    }
}

impl Window {
    fn is_full(&self) -> bool {
        self.size > 0 && self.unsettled >= self.size
    }

    /// How many messages can flow through it at a time.
    fn capacity(&self) -> usize {
        self.size.saturating_sub(self.failed)
    }
}

impl Windows {
    pub fn new(size: u16, now: Instant) -> Self {
        Self {
            open: [Window { size: size.into(), ..Window::default() }].into(),
            latest: 0,
            last_activity: now,
            last_closed_settlement: None,
            question: None,
        }
    }

    /// Gives the new window's number.
    pub fn open(&mut self, size: u16, now: Instant) -> u64 {
        (self.latest, self.last_activity) = (self.latest + 1, now);
        self.open.push(Window { number: self.latest, size: size.into(), ..Window::default() });
        self.latest
    }

    pub fn close(&mut self, number: u64) {
        self.open.retain(|window| window.number != number);
    }

    /// Gives their numbers, the main window's last.
    pub fn close_all(&mut self) -> Vec<u64> {
        self.open.drain(..).rev().map(|window| window.number).collect()
    }

    pub fn numbers(&self) -> impl Iterator<Item = u64> {
        self.open.iter().map(|window| window.number)
    }

    pub fn are_full(&self) -> bool {
        self.open.iter().all(Window::is_full)
    }

    pub fn unsettled(&self) -> usize {
        self.open.iter().map(|window| window.unsettled).sum()
    }

    pub fn main(&self) -> Option<u64> {
        self.open.first().map(|window| window.number)
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.open.len()
    }

    /// Whether the client's own `basic.consume` is the only one that there has been.
    #[inline]
    pub fn is_original(&self) -> bool {
        self.latest == 0
    }

    #[inline]
    pub fn delivered(&mut self, number: u64, now: Instant) {
        self.last_activity = now;
        self.get(number).into_iter().for_each(|window| window.unsettled += 1);
    }

    pub fn failed(&mut self, number: u64) {
        self.get(number).into_iter().for_each(|window| window.failed += 1);
    }

    #[inline]
    pub fn settled(&mut self, number: u64, had_failed: bool, now: Instant) {
        self.last_activity = now;
        if let Some(window) = self.get(number) {
            window.unsettled = window.unsettled.saturating_sub(1);
            window.failed = window.failed.saturating_sub(had_failed.into());
        } else {
            self.last_closed_settlement = Some(now);
        }
    }

    /// Whether a quorum queue may still count a closed window whose deliveries are all settled.
    pub fn may_be_overcounted(&self, now: Instant) -> bool {
        self.last_closed_settlement.is_some_and(|at| now < at + SETTLEMENT_LAG)
    }

    /// The broker has requeued all their deliveries.
    pub fn emptied(&mut self, now: Instant) {
        self.last_activity = now;
        self.open.iter_mut().for_each(|window| (window.unsettled, window.failed) = (0, 0));
    }

    #[inline]
    fn get(&mut self, number: u64) -> Option<&mut Window> {
        self.open.iter_mut().find(|window| window.number == number)
    }

    /// Whether they can all be closed at once. Waiting does nothing for a window with no limit.
    pub fn are_closable(&self) -> bool {
        self.open.iter().all(|window| window.is_full() || window.size == 0)
    }

    pub fn quiet_at(&self) -> Instant {
        self.last_activity + QUIET
    }

    /// When one that has room can be closed.
    pub fn closable_at(&self) -> Instant {
        match self.question {
            Some((asked, Answer::Empty)) if self.last_activity < asked => asked,
            _ => self.last_activity + SILENT,
        }
    }

    /// When to ask whether the queue is empty. The pauses double.
    pub fn next_question(&self) -> Option<Instant> {
        match self.question {
            Some((_, Answer::Pending)) => None,
            Some((asked, _)) if self.last_activity < asked => Some(asked + (asked - self.last_activity)),
            _ => Some(self.quiet_at()),
        }
    }

    pub fn asked(&mut self, now: Instant) {
        self.question = Some((now, Answer::Pending));
    }

    pub fn answered(&mut self, is_empty: bool) {
        if let Some((_, answer)) = &mut self.question {
            *answer = if is_empty { Answer::Empty } else { Answer::MayHaveMessages };
        }
    }

    /// The size of the window that is missing, once failed messages leave `low` of `prefetch` or less.
    pub fn shortfall(&self, prefetch: u16, low: u16) -> Option<u16> {
        let capacity = u16::try_from(self.capacity()).ok()?;
        (capacity <= low && capacity < prefetch).then(|| prefetch - capacity)
    }

    /// A further window that is not needed, and whether it is full. While the main window has room, the broker
    /// sends the others nothing.
    pub fn surplus(&self, low: u16) -> Option<(u64, bool)> {
        let (capacity, (main, others)) = (self.capacity(), self.open.split_first()?);
        let is_surplus = |window: &&Window| window.capacity() == 0 || capacity - window.capacity() > usize::from(low);
        let surplus = others.iter().filter(is_surplus).map(|window| (window.number, window.is_full()));
        surplus.filter(|&(_, is_full)| is_full || !main.is_full()).min_by_key(|&(_, is_full)| !is_full)
    }

    pub fn capacity(&self) -> usize {
        self.open.iter().map(Window::capacity).sum()
    }
}
