//! Everything that riprap knows about one server connection.

use std::sync::Arc;
use std::time::Instant;

use super::visit::{Cancel, Stage, Visit};
use crate::net::Buffer;
use crate::postgres::session::state::{Owed, Pending, Prepared, Reported, Requests, Settings, Statement};
use crate::postgres::session::{Action, Closing, Want};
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

    // The conversation, which is at rest whenever the connection changes hands.
    pub(in crate::postgres::session) out: Buffer,
    pub(super) incoming: Incoming,
    pub(super) owed: Owed,
    pub(super) pending: Pending,
    pub(super) requests: Requests,
    /// As the client knows it, at the start of the oldest request.
    pub(super) status: Status,
    /// When it last gave a sign of life, or was given something to do.
    pub(super) progress: Instant,

    pub(super) visit: Visit,
}

/// The reply that is arriving.
#[derive(Default)]
pub(super) struct Incoming {
    /// Its start, while it is being collected.
    pub partial: Buffer,
    /// How much is yet to come of one that is too large to collect.
    pub left: usize,
    /// Whether that goes to the client.
    pub to_client: bool,
    /// The latest ParameterDescription.
    pub types: Vec<u8>,
}

impl Incoming {
    pub fn is_under_way(&self) -> bool {
        !self.partial.is_empty() || self.left > 0
    }
}

impl Backend {
    pub const PERFECT_FIT: u8 = 3;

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
            incoming: Incoming::default(),
            owed: Owed::default(),
            pending: Pending::default(),
            requests: Requests::default(),
            status: Status::Idle,
            progress: now,
            visit: Visit::new(Stage::Serving, now),
        })
    }

    /// How little work it takes to serve `want`, from 0 to [`Self::PERFECT_FIT`].
    pub fn fit(&self, want: &Want) -> u8 {
        let is_own = self.visitor.is_some_and(|visitor| visitor.0 == want.client);
        2 * u8::from(self.settings.fingerprint() == want.settings) + u8::from(is_own)
    }

    /// What the client still waits for, if the connection has not served it yet.
    pub(in crate::postgres::session) fn unserved(&self) -> Option<Want> {
        match self.visit.stage {
            Stage::SettingUp(want) => Some(want),
            Stage::CalledOff | Stage::Serving => None,
        }
    }

    /// Whether the client has had a part of a message, and can be told nothing before the rest.
    pub(in crate::postgres::session) fn is_inside_reply(&self) -> bool {
        self.incoming.left > 0 && self.incoming.to_client
    }

    pub(in crate::postgres::session) fn has_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    /// Whether it is outside a transaction, and owes and awaits nothing.
    pub(in crate::postgres::session) fn is_resting(&self) -> bool {
        let visit = &self.visit;
        let is_working = self.has_requests() || visit.errand.is_some() || self.incoming.is_under_way();
        visit.is_serving() && self.status == Status::Idle && !is_working && !visit.is_cancelling()
    }

    pub(in crate::postgres::session) fn is_copying(&self) -> bool {
        self.visit.copying
    }

    pub(in crate::postgres::session) fn release(mut self: Box<Self>) -> Action {
        let visit = &mut self.visit;
        debug_assert!(self.owed.is_empty() && self.requests.is_empty());
        debug_assert!(self.status == Status::Idle && visit.cancel != Cancel::OnItsWay);
        debug_assert!(visit.pins.is_empty() && !visit.suspicion.is_any());
        if self.spoiled {
            return Action::Close(Closing::Unfit);
        }
        visit.pin_slot = None;
        self.owed.shrink();
        self.requests.shrink();
        Action::Release(self)
    }
}
