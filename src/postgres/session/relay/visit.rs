//! What lasts as long as one client holds a server connection. The next client starts afresh.

use std::collections::VecDeque;
use std::time::Instant;

use super::errand::Running;
use crate::postgres::session::Want;
use crate::postgres::session::state::{Portals, Suspicion};
use crate::postgres::session::terms::PinSlot;
use crate::postgres::sql::Pins;

pub(super) struct Visit {
    pub stage: Stage,
    pub began: Instant,
    pub errand: Option<Box<Running>>,
    /// The client's ReadyForQuery waits for errands.
    pub owes_ready: bool,
    pub mismatch: Option<Mismatch>,
    pub cancel: Cancel,
    /// The server is taking COPY data, and the client has not ended it.
    pub copying: bool,
    pub portals: Portals,
    /// Statements that stand on the server under the client's names, because its SQL named them.
    pub stand_ins: Vec<Box<[u8]>>,
    /// The names in the `DEALLOCATE` statements that are running.
    pub deallocating: VecDeque<Box<[u8]>>,
    /// The unnamed statement is too large to keep, and has not been bound yet.
    pub large_unbound: bool,
    pub suspicion: Suspicion,
    /// Why the client is pinned.
    pub pins: Pins,
    pub pin_slot: Option<PinSlot>,
}

#[derive(Clone, Copy)]
pub(super) enum Stage {
    /// None of the client's bytes has been sent.
    SettingUp(Want),
    /// Nor will any be, because the client has cancelled its statement.
    CalledOff,
    Serving,
}

/// How the server's transaction differs from the one that the client is told of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mismatch {
    /// The `BEGIN` that riprap promised has failed, so the server is not in the client's block.
    BlockMissing,
    /// The server is still in the read-only block that guarded a read's second try.
    GuardOpen,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cancel {
    Unasked,
    /// It could hit whatever is sent now.
    OnItsWay,
    Ended,
}

impl Visit {
    #[inline]
    pub fn new(stage: Stage, now: Instant) -> Self {
        Self {
            stage,
            began: now,
            errand: None,
            owes_ready: false,
            mismatch: None,
            cancel: Cancel::Unasked,
            copying: false,
            portals: Portals::default(),
            stand_ins: Vec::new(),
            deallocating: VecDeque::new(),
            large_unbound: false,
            suspicion: Suspicion::default(),
            pins: Pins::default(),
            pin_slot: None,
        }
    }

    pub fn is_serving(&self) -> bool {
        matches!(self.stage, Stage::Serving)
    }

    pub fn is_cancelling(&self) -> bool {
        self.cancel == Cancel::OnItsWay
    }

    pub fn is_block_missing(&self) -> bool {
        self.mismatch == Some(Mismatch::BlockMissing)
    }
}
