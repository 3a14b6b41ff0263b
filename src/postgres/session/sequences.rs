//! Lets a client that has drawn from a sequence keep its connection for a short *hold time*.
//!
//! No statement can restore `lastval()` or `currval()` on another connection. The hold time halves whenever it passes
//! unused, for the client and for that kind of draw in its pool. It is the longest again after a use.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::postgres::sql::{Draws, Facts};

const LONGEST: Duration = Duration::from_millis(512);
/// After this many halvings the hold time for a lone insert shrinks no more, and that for any other draw is zero.
const MAX_HALVINGS: u8 = 6;
/// The most halvings for a client that has read such a value before.
const MAX_HALVINGS_OF_READER: u8 = 2;
/// A client may go on drawing, or stay after it has read its value, for one such part of its hold time.
const TURNS_PER_HOLD: u32 = 8;

/// The kinds of draw, from the least likely to be followed by a `lastval()` to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Draw {
    /// A write that returns the value, or draws it for another row.
    Returned,
    Query,
    InsertInBlock,
    LoneInsert,
}

/// How a pool's clients use sequences.
pub struct SequenceUse {
    is_read: AtomicBool,
    /// For each [`Draw`].
    halvings: [AtomicU8; 4],
}

/// How one client uses them.
#[derive(Default)]
pub struct SequenceHabit {
    latest: Option<Draw>,
    is_reader: bool,
    halvings: u8,
}

impl Draw {
    #[inline]
    pub fn of(facts: &Facts, is_in_block: bool) -> Option<Self> {
        Some(match facts.draws {
            Draws::Nothing => return None,
            Draws::Value if facts.flow.writes => Self::Returned,
            Draws::Value => Self::Query,
            Draws::HiddenValue if is_in_block || facts.flow.delimits => Self::InsertInBlock,
            Draws::HiddenValue => Self::LoneInsert,
        })
    }
}

impl Default for SequenceUse {
    fn default() -> Self {
        Self { is_read: false.into(), halvings: [u8::MAX, 2, 2, 0].map(AtomicU8::new) }
    }
}

impl SequenceUse {
    /// Whether some client has called `lastval()` or `currval()`.
    pub fn is_read(&self) -> bool {
        self.is_read.load(Relaxed)
    }
}

impl SequenceHabit {
    fn hold_time(&self, draw: Draw, pool: &SequenceUse) -> Option<Duration> {
        let halvings = match self.is_reader && draw != Draw::Returned {
            true => self.halvings.min(MAX_HALVINGS_OF_READER),
            false => self.halvings.max(pool.halvings[draw as usize].load(Relaxed)),
        };
        (halvings <= MAX_HALVINGS || draw == Draw::LoneInsert).then(|| LONGEST / (1 << halvings.min(MAX_HALVINGS)))
    }

    /// The client reads a value that an earlier transaction drew.
    fn used(&mut self, pool: &SequenceUse) {
        if let Some(draw) = self.latest {
            (self.is_reader, self.halvings) = (true, 0);
            pool.halvings[draw as usize].store(0, Relaxed);
        }
    }

    fn unused(&mut self, pool: &SequenceUse) {
        self.halvings = self.halvings.saturating_add(1);
        if let Some(draw) = self.latest {
            let _ = pool.halvings[draw as usize].fetch_update(Relaxed, Relaxed, |count| count.checked_add(1));
        }
    }
}

/// The values that the present client has drawn on one connection.
#[derive(Default)]
pub struct DrawnValues {
    /// What the transaction under way has done.
    draw: Option<Draw>,
    reads: bool,
    kept: Option<Kept>,
}

struct Kept {
    since: Instant,
    until: Instant,
    turn: Duration,
    is_read: bool,
}

impl DrawnValues {
    #[inline]
    pub fn note_draw(&mut self, draw: Option<Draw>) {
        self.draw = self.draw.max(draw);
    }

    pub fn note_read(&mut self, habit: &mut SequenceHabit, pool: &SequenceUse) {
        // An insert that reads, as a child row reads its parent's id, is itself a draw.
        if self.draw.take().is_none() || self.kept.is_some() {
            habit.used(pool);
        }
        self.reads = true;
        pool.is_read.store(true, Relaxed);
    }

    /// Until when the client keeps the connection, now that it is between transactions.
    #[inline]
    pub fn kept_until(&mut self, habit: &mut SequenceHabit, pool: &SequenceUse, now: Instant) -> Option<Instant> {
        (self.draw.is_some() || self.reads || self.kept.is_some()).then(|| self.update(habit, pool, now))?
    }

    fn update(&mut self, habit: &mut SequenceHabit, pool: &SequenceUse, now: Instant) -> Option<Instant> {
        let Self { draw, reads, kept } = std::mem::take(self);
        habit.latest = draw.or(habit.latest);
        let since = kept.as_ref().map_or(now, |kept| kept.since);
        self.kept = match (draw.and_then(|draw| habit.hold_time(draw, pool)), kept) {
            (Some(hold_time), _) => {
                Some(Kept { since, until: now + hold_time, turn: hold_time / TURNS_PER_HOLD, is_read: false })
            }
            // A client that reads again and again must not keep the connection for ever.
            (None, Some(kept)) if reads && !kept.is_read => {
                Some(Kept { until: now + kept.turn, is_read: true, ..kept })
            }
            (None, kept) => kept,
        };
        if self.deadline().is_some_and(|until| until <= now) {
            self.let_go(habit, pool);
        }
        self.deadline()
    }

    /// Whether the client should queue again before a statement with these `facts`, so that others get their turn.
    pub fn yields_before(&self, facts: &Facts, now: Instant) -> bool {
        let reads = facts.effects.as_ref().is_some_and(|effects| effects.reads_sequences);
        self.kept.as_ref().is_some_and(|kept| match facts.draws != Draws::Nothing || facts.flow.delimits {
            _ if reads => now >= kept.since + 2 * LONGEST && kept.is_read,
            true => kept.is_read || now >= kept.since + kept.turn,
            false => false,
        })
    }

    pub fn let_go(&mut self, habit: &mut SequenceHabit, pool: &SequenceUse) {
        if std::mem::take(self).kept.is_some_and(|kept| !kept.is_read) {
            habit.unused(pool);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.kept.as_ref().map(|kept| kept.until)
    }
}
