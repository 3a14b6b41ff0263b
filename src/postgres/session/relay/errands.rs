//! riprap's own requests, before a client's first message and after its last.
//!
//! Each has a ReadyForQuery to itself, and is seen to succeed before anything else is sent: in a
//! transaction shared with the client, a rollback would bring back another client's settings.

use std::mem;
use std::sync::atomic::Ordering;

use super::{Cause, Exit, Relay, Stage};
use crate::config::Mode;
use crate::postgres::session::client::{Block, Presence, cancelled};
use crate::postgres::session::state::{Audit, Purpose, Settings, Suspicion, restoration};
use crate::postgres::session::{Action, Closing, Want};
use crate::postgres::signal::Signal;
use crate::postgres::sql::{Begin, Isolation, Pin, Pins};
use crate::postgres::wire::backend::{self, DATA_ROW, READY, Row, Status};
use crate::postgres::wire::frontend::{self, Object};
use crate::postgres::wire::{Frame, Malformed, Notice, SqlState};

/// A client's own short `statement_timeout` can hit an errand, which is then run again.
const MAX_TRIES: u8 = 4;
const MAX_ROW_BYTES: usize = 16 * 1024 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Errand {
    /// Gives the connection the client's settings.
    Apply {
        forget_sequences: bool,
    },
    /// Asks the catalog whether a read may run again.
    Vet,
    /// Puts the server into a failed transaction, as the client is.
    FailBlock,
    Restore,
    Audit,
    /// Ends a request that only prepared, or closes statements.
    Sync,
    Rollback,
    Reset,
}

pub(super) struct Running {
    errand: Errand,
    sql: String,
    tries: u8,
    rows: Vec<Row>,
    row_bytes: usize,
    pub error: Option<Notice>,
    /// Set by its ReadyForQuery.
    status: Option<Status>,
}

impl Relay<'_> {
    /// Takes the next step once nothing is owed, which may be to part.
    pub fn conclude(&mut self) -> Option<Exit> {
        if let Some(running) = self
            .server
            .errand
            .take_if(|running| running.status.is_some())
            && let Some(exit) = self.finish(*running)
        {
            return Some(exit);
        }
        let server = &*self.server;
        if server.errand.is_some() || !server.requests.is_empty() {
            return None;
        }
        if let Stage::SettingUp { cancelled, .. } = server.stage {
            return self.set_up(cancelled);
        }
        let is_inside_frame =
            self.client.is_streaming() || !server.inbox.is_empty() || server.outflow.left > 0;
        if server.cancelling || is_inside_frame {
            return None;
        }
        if self.client.presence == Presence::Gone {
            return self.clean_up();
        }
        if self.may_have_errands() {
            self.start_next_errand();
        }
        if self.server.errand.is_some() {
            return None;
        }
        self.ready();
        if self.server.status != Status::Idle {
            return None;
        }
        self.settle_pins();
        (!self.is_kept()).then_some(Exit::Release)
    }

    /// Whether the client keeps its connection between transactions.
    pub(super) fn is_kept(&self) -> bool {
        self.client.terms.mode == Mode::Session || !self.server.pins.is_empty()
    }

    #[inline]
    pub(super) fn may_have_errands(&self) -> bool {
        let server = &*self.server;
        match server.status {
            Status::Idle => {
                server.block_missing || server.suspicion.unasked || !server.stand_ins.is_empty()
            }
            Status::InBlock => server.suspicion.needs_restoring,
            Status::Failed => false,
        }
    }

    fn start_next_errand(&mut self) {
        let (client, server) = (&*self.client, &mut *self.server);
        if server.block_missing {
            self.start(Errand::FailBlock, failed_block(Begin::default()));
        } else if server.status == Status::InBlock {
            server.suspicion.needs_restoring = false;
            if let Some(sql) = restoration(&server.suspicion, &client.startup, &client.terms.user) {
                self.start(Errand::Restore, sql);
            }
        } else {
            let had_stand_ins = !server.stand_ins.is_empty();
            mem::take(&mut server.stand_ins)
                .iter()
                .for_each(|name| server.prepared.discard(name));
            match self.server.suspicion.unasked.then(|| self.audit().sql()) {
                Some(sql) if sql.is_empty() && !had_stand_ins => self.adopt(&[]),
                Some(sql) => self.start(Errand::Audit, sql),
                None => self.start(Errand::Sync, String::new()),
            }
        }
    }

    fn set_up(&mut self, is_cancelled: bool) -> Option<Exit> {
        if is_cancelled {
            self.client.turn_down(cancelled().into());
        }
        if self.client.presence == Presence::Gone || self.client.verdict.is_some() {
            if self.server.status == Status::Idle {
                return Some(Exit::Release);
            }
            self.start(Errand::Rollback, "ROLLBACK".into());
            return None;
        }
        self.start_apply();
        if self.server.errand.is_some() {
            return None;
        }
        if let Some(sql) = self
            .client
            .replay
            .as_ref()
            .and_then(|replay| replay.question())
        {
            self.start(Errand::Vet, sql);
            return None;
        }
        if let Some(signal) = self
            .client
            .replay
            .as_ref()
            .and_then(|replay| replay.forbidden(&self.server.server_start))
        {
            self.client.turn_down(signal.into());
            return self.set_up(false);
        }
        if matches!(self.client.block, Block::Failed { .. }) && self.server.status == Status::Idle {
            self.start(Errand::FailBlock, failed_block(self.client.begin));
            return None;
        }
        self.server.stage = Stage::Serving;
        self.request();
        if matches!(mem::take(&mut self.client.block), Block::Promised) {
            self.server.status = Status::InBlock;
            self.prefix(b"", &begin(self.client.begin), Purpose::Begin);
        }
        if let Some(replay) = self.client.replay.take() {
            self.guard(&replay);
        }
        None
    }

    /// Starts the errand that makes the connection the client's, unless it is so already.
    #[inline]
    fn start_apply(&mut self) {
        let server = &*self.server;
        let forget_sequences = server.foreign_sequences
            && matches!(server.stage, Stage::SettingUp { .. })
            && self.client.terms.reads_sequences.load(Ordering::Relaxed);
        let change = server.settings.change_to(&self.client.settings);
        if forget_sequences || change.is_some() {
            let forget = if forget_sequences {
                "DISCARD SEQUENCES;"
            } else {
                ""
            };
            self.start(
                Errand::Apply { forget_sequences },
                format!("{forget}{}", change.unwrap_or_default()),
            );
        }
    }

    /// The client is gone. What it left running is not waited for.
    pub fn abandon(&mut self) -> Option<Exit> {
        let server = &*self.server;
        let is_busy = !server.requests.is_empty() || self.client.is_streaming();
        if is_busy || server.cancelling {
            Some(Exit::Close(Closing::Abandoned))
        } else {
            self.conclude()
        }
    }

    /// Undoes what the client has left behind.
    fn clean_up(&mut self) -> Option<Exit> {
        let server = &*self.server;
        let pins = server.pins.with(server.suspicion.pins);
        // No statement unloads a library, and a function can keep state anywhere.
        if server.spoiled || pins.contains(Pin::Load) || pins.contains(Pin::Function) {
            return Some(Exit::Close(Closing::Unfit));
        }
        let was_served = server.visitor.is_some() && self.client.terms.mode == Mode::Session;
        if server.status != Status::Idle {
            self.start(Errand::Rollback, "ROLLBACK".into());
        } else if was_served
            || !pins.is_empty()
            || server.suspicion.is_any()
            || !server.stand_ins.is_empty()
        {
            self.start(Errand::Reset, "DISCARD ALL".into());
        } else {
            self.server.suspicion = Suspicion::default();
            (self.server.owes_ready, self.server.block_missing) = (false, false);
            return Some(Exit::Release);
        }
        None
    }

    /// Ends a request that has only prepared or described, and whose client has its answers, so
    /// that the client need not hold a connection until its Sync.
    pub fn close_idle_request(&mut self) {
        let server = &*self.server;
        let only_prepared = server
            .requests
            .front()
            .is_some_and(|request| !request.closed && !request.binds);
        if only_prepared
            && server.owed.is_empty()
            && server.status == Status::Idle
            && !(server.cancelling || server.large_unbound || self.is_kept())
            && !self.client.is_streaming()
        {
            self.server.requests.clear();
            self.start(Errand::Sync, String::new());
        }
    }

    fn start(&mut self, errand: Errand, sql: String) {
        self.run(Running {
            errand,
            sql,
            tries: 0,
            rows: Vec::new(),
            row_bytes: 0,
            error: None,
            status: None,
        });
    }

    fn run(&mut self, running: Running) {
        let server = &mut *self.server;
        // After an error the server would discard these too.
        if !self.client.skipping {
            server
                .prepared
                .take_stale()
                .iter()
                .for_each(|name| frontend::close(&mut server.out, Object::Statement(name)));
        }
        if running.sql.is_empty() {
            server.out.push(frontend::SYNC);
        } else {
            frontend::query(&mut server.out, running.sql.as_bytes());
            (server.unnamed, server.unnamed_portal) = (None, None);
        }
        server.progress = self.now;
        server.errand = Some(Box::new(running));
    }

    pub(super) fn errand_reply(&mut self, frame: Frame<'_>) -> Result<(), Cause> {
        let Some(running) = &mut self.server.errand else {
            return Ok(());
        };
        let malformed = || Malformed("a malformed answer to a statement of riprap's own".into());
        match frame.tag {
            _ if running.status.is_some() => return Err(malformed().into()),
            READY => running.status = Some(Status::parse(frame.body()).ok_or_else(malformed)?),
            DATA_ROW if frame.rest > 0 || running.row_bytes > MAX_ROW_BYTES => {
                let message = "the session's settings are too large for riprap to carry";
                running.error = Some(Notice::error(SqlState::LIMIT_EXCEEDED, message));
            }
            DATA_ROW => {
                running.row_bytes += frame.raw.len();
                running
                    .rows
                    .push(backend::row(frame.body()).ok_or_else(malformed)?);
            }
            _ => {}
        }
        Ok(())
    }

    fn finish(&mut self, running: Running) -> Option<Exit> {
        let Running {
            errand,
            sql,
            tries,
            rows,
            error,
            status,
            ..
        } = running;
        self.server.status = status?;
        match (errand, error) {
            (Errand::FailBlock, _) if status == Some(Status::Failed) => {
                self.server.block_missing = false
            }
            (Errand::FailBlock, None) => return Some(Exit::Fatal(Signal::session_lost().into())),
            (_, Some(error))
                if error.code() == SqlState::QUERY_CANCELED
                    && status == Some(Status::Idle)
                    && tries < MAX_TRIES =>
            {
                self.run(Running {
                    errand,
                    sql,
                    tries: tries + 1,
                    rows: Vec::new(),
                    row_bytes: 0,
                    error: None,
                    status: None,
                });
            }
            (Errand::Vet, error) => self.vetted(error.is_none() && rows == [[Some(b"f".to_vec())]]),
            (_, Some(error)) => return Some(self.give_up(&error)),
            (Errand::Apply { forget_sequences }, None) => {
                self.server.settings = self.client.settings.clone();
                self.server.foreign_sequences &= !forget_sequences;
            }
            (Errand::Audit, None) => self.adopt(&rows),
            (Errand::Reset, None) => {
                let server = &mut *self.server;
                (server.settings, server.suspicion, server.pins) =
                    (Settings::default(), Suspicion::default(), Pins::default());
                (server.visitor, server.foreign_sequences) = (None, false);
                server.prepared.clear();
                server.stand_ins.clear();
            }
            (Errand::Restore | Errand::Sync | Errand::Rollback, None) => {}
        }
        None
    }

    /// An errand has failed, so the connection's state is not known.
    fn give_up(&mut self, error: &Notice) -> Exit {
        match self.server.unserved() {
            _ if self.client.presence == Presence::Gone => Exit::Close(Closing::Unfit),
            // What an earlier client did may be to blame, so a new connection gets a try.
            Some(want) if want.opened_after.is_none() => Exit::Unfit(Want {
                opened_after: Some(self.now),
                ..want
            }),
            _ => {
                self.ready();
                Exit::Fatal(Signal::session_lost().because(error).into())
            }
        }
    }

    fn audit(&self) -> Audit<'_> {
        let client = &*self.client;
        Audit {
            suspicion: &self.server.suspicion,
            startup: &client.startup,
            settings: &client.settings,
            user: &client.terms.user,
        }
    }

    /// Makes what the audit found the client's own.
    fn adopt(&mut self, rows: &[Row]) {
        let findings = self.audit().read(rows);
        self.client.settings = findings.wanted;
        self.server.settings = findings.actual;
        self.server.spoiled |= findings.blind;
        self.server.suspicion.audited(findings.pins);
        let mut pins = findings.pins;
        if self.server.pins.contains(Pin::LargeStatement) {
            pins.insert(Pin::LargeStatement);
        }
        self.set_pins(pins);
        self.start_apply();
    }

    /// Brings the pins up to date at the end of a transaction.
    #[inline]
    fn settle_pins(&mut self) {
        let mut pins = self.server.pins;
        pins.remove(Pin::LargeStatement);
        if (self.client.statements.any_too_large_to_keep() || self.server.large_unbound)
            && self.reserve_pin().is_ok()
        {
            pins.insert(Pin::LargeStatement);
        }
        self.set_pins(pins);
        if pins.is_empty() {
            self.server.pin_slot = None;
        }
        self.server.suspicion.transaction_ended();
    }

    #[inline]
    fn set_pins(&mut self, pins: Pins) {
        if mem::replace(&mut self.server.pins, pins) != pins && self.client.terms.mode == Mode::Auto
        {
            self.client.act(Action::Pinned(pins));
        }
    }
}

fn begin(modes: Begin) -> std::borrow::Cow<'static, str> {
    let isolation = match modes.isolation {
        None => "",
        Some(Isolation::ReadUncommitted) => " ISOLATION LEVEL READ UNCOMMITTED",
        Some(Isolation::ReadCommitted) => " ISOLATION LEVEL READ COMMITTED",
        Some(Isolation::RepeatableRead) => " ISOLATION LEVEL REPEATABLE READ",
        Some(Isolation::Serializable) => " ISOLATION LEVEL SERIALIZABLE",
    };
    let access = modes
        .read_only
        .map_or("", |yes| if yes { " READ ONLY" } else { " READ WRITE" });
    let deferrable = modes.deferrable.map_or("", |yes| {
        if yes {
            " DEFERRABLE"
        } else {
            " NOT DEFERRABLE"
        }
    });
    match [isolation, access, deferrable] {
        ["", "", ""] => "BEGIN".into(),
        _ => format!("BEGIN{isolation}{access}{deferrable}").into(),
    }
}

fn failed_block(modes: Begin) -> String {
    format!("{}; SELECT transaction_failed_in_riprap", begin(modes))
}
