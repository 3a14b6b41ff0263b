//! Everything that riprap knows about one server connection.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use super::errands::Running;
use crate::net::Buffer;
use crate::postgres::session::state::{
    Owed, Pending, Prepared, Reported, Request, Settings, Statement, Suspicion,
};
use crate::postgres::session::terms::PinSlot;
use crate::postgres::session::{Action, Closing, Want};
use crate::postgres::sql::{Facts, Pins};
use crate::postgres::wire::backend::Status;

/// It travels with its connection, so that the memory for a transaction is reused, and an idle
/// client has none of it.
pub struct Backend {
    // What lasts as long as the connection.
    pub(super) pid: i32,
    /// When its server started, in any form that differs after a restart.
    pub(super) server_start: Box<[u8]>,
    pub(super) settings: Settings,
    pub(super) reported: Reported,
    pub(super) prepared: Prepared,
    /// The unnamed statement, where it is known.
    pub(super) unnamed: Option<Arc<Statement>>,
    /// The latest client, and which of its visits that was.
    pub(super) visitor: Option<(u64, u64)>,
    /// `lastval()` might not be the present client's latest.
    pub(super) foreign_sequences: bool,
    /// It must be closed instead of released.
    pub(super) spoiled: bool,

    // The conversation.
    pub(in crate::postgres::session) out: Buffer,
    /// The start of a reply that has not all come.
    pub(super) inbox: Buffer,
    pub(super) outflow: Outflow,
    pub(super) owed: Owed,
    pub(super) requests: VecDeque<Request>,
    pub(super) request_count: u64,
    /// As the client knows it, at the start of the oldest request.
    pub(super) status: Status,

    /// The server is taking COPY data, and the client has not ended it.
    pub(super) copying: bool,
    /// The latest ParameterDescription.
    pub(super) described_types: Vec<u8>,
    /// When it last gave a sign of life, or was given something to do.
    pub(super) progress: Instant,

    // What lasts as long as one client holds it.
    pub(super) stage: Stage,
    pub(super) attached: Instant,
    pub(super) errand: Option<Box<Running>>,
    /// The client's ReadyForQuery waits for errands.
    pub(super) owes_ready: bool,
    /// The `BEGIN` that riprap promised has failed, so the server is not in the client's block.
    pub(super) block_missing: bool,
    pub(super) cancelling: bool,
    pub(super) cancelled: bool,
    pub(super) pending: Pending,
    pub(super) unnamed_portal: Option<Facts>,
    pub(super) portals: HashMap<Box<[u8]>, Facts>,
    /// Statements that stand on the server under the client's names, because its SQL named them.
    pub(super) stand_ins: Vec<Box<[u8]>>,
    /// The names in the `DEALLOCATE` statements that are running.
    pub(super) deallocating: VecDeque<Box<[u8]>>,
    /// The unnamed statement is too large to keep, and has not been bound yet.
    pub(super) large_unbound: bool,
    pub(super) suspicion: Suspicion,
    /// Why the client is pinned.
    pub(super) pins: Pins,
    pub(super) pin_slot: Option<PinSlot>,
}

#[derive(Clone, Copy)]
pub(super) enum Stage {
    /// None of the client's bytes has been sent.
    SettingUp {
        want: Want,
        cancelled: bool,
    },
    Serving,
}

/// The rest of a reply that is too large to collect.
#[derive(Clone, Copy, Default)]
pub(super) struct Outflow {
    pub left: usize,
    pub to_client: bool,
}

impl Backend {
    pub fn new(pid: i32, server_start: &[u8], reported: Reported, now: Instant) -> Box<Self> {
        Box::new(Self {
            pid,
            server_start: server_start.into(),
            settings: Settings::default(),
            reported,
            prepared: Prepared::default(),
            unnamed: None,
            visitor: None,
            foreign_sequences: false,
            spoiled: false,
            out: Buffer::default(),
            inbox: Buffer::default(),
            outflow: Outflow::default(),
            owed: Owed::default(),
            requests: VecDeque::new(),
            request_count: 0,
            status: Status::Idle,

            copying: false,
            described_types: Vec::new(),
            progress: now,
            stage: Stage::Serving,
            attached: now,
            errand: None,
            owes_ready: false,
            block_missing: false,
            cancelling: false,
            cancelled: false,
            pending: Pending::default(),
            unnamed_portal: None,
            portals: HashMap::new(),
            stand_ins: Vec::new(),
            deallocating: VecDeque::new(),
            large_unbound: false,
            suspicion: Suspicion::default(),
            pins: Pins::default(),
            pin_slot: None,
        })
    }

    /// How little work it takes to serve `want`, from 0 to [`Self::PERFECT_FIT`].
    pub fn fit(&self, want: &Want) -> u8 {
        let is_own = self.visitor.is_some_and(|visitor| visitor.0 == want.client);
        2 * u8::from(self.settings.fingerprint() == want.settings) + u8::from(is_own)
    }

    pub const PERFECT_FIT: u8 = 3;

    /// What the client still waits for, if the connection has not served it yet.
    pub(in crate::postgres::session) fn unserved(&self) -> Option<Want> {
        match self.stage {
            Stage::SettingUp {
                want,
                cancelled: false,
            } => Some(want),
            _ => None,
        }
    }

    pub(in crate::postgres::session) fn is_inside_reply(&self) -> bool {
        self.outflow.left > 0 && self.outflow.to_client
    }

    pub(in crate::postgres::session) fn release(mut self: Box<Self>) -> Action {
        debug_assert!(
            self.owed.is_empty() && self.requests.is_empty() && self.status == Status::Idle
        );
        debug_assert!(self.pins.is_empty() && !self.suspicion.is_any() && !self.cancelling);
        if self.spoiled {
            return Action::Close(Closing::Unfit);
        }
        (self.cancelled, self.large_unbound, self.pin_slot) = (false, false, None);
        self.owed.shrink();
        self.requests.shrink_to(16);
        Action::Release(self)
    }
}
