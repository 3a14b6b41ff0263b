//! Putting a connection in order after the client's last request, and letting go of it.

use super::errand::Errand;
use super::setup::failed_block;
use super::visit::{Cancel, Mismatch};
use super::{Exit, Relay};
use crate::config::Mode;
use crate::postgres::session::client::Presence;
use crate::postgres::session::state::{Audit, Settings, Suspicion, restoration};
use crate::postgres::session::{Closing, Gate};
use crate::postgres::sql::{Begin, Pin, Pins};
use crate::postgres::wire::backend::{Row, Status};

impl Relay<'_> {
    /// Takes the next step once nothing is owed, which may be to part.
    pub fn conclude(&mut self) -> Option<Exit> {
        if let Some(exit) = self.finish_errand() {
            return Some(exit);
        }
        let (server, visit) = (&*self.server, &self.server.visit);
        if visit.errand.is_some() || !server.requests.is_empty() || server.incoming.is_under_way() {
            return None;
        }
        if !visit.is_serving() {
            return self.set_up();
        }
        if visit.is_cancelling() || self.client.is_streaming() {
            return None;
        }
        if self.client.presence == Presence::Gone {
            return self.clean_up();
        }
        if self.may_have_errands() {
            self.start_next_errand();
        }
        if self.server.visit.errand.is_some() {
            return None;
        }
        self.ready();
        if self.server.status != Status::Idle {
            return None;
        }
        self.server.visit.cancel = Cancel::Unasked;
        self.settle_pins();
        (!self.is_kept()).then_some(Exit::Release)
    }

    #[inline]
    pub(super) fn may_have_errands(&self) -> bool {
        let visit = &self.server.visit;
        match self.server.status {
            Status::Idle => visit.mismatch.is_some() || visit.suspicion.unasked || !visit.stand_ins.is_empty(),
            Status::InBlock => visit.suspicion.needs_restoring,
            Status::Failed => false,
        }
    }

    fn start_next_errand(&mut self) {
        let (client, visit) = (&*self.client, &mut self.server.visit);
        match visit.mismatch {
            Some(Mismatch::BlockMissing) => self.start(Errand::FailBlock, failed_block(Begin::default())),
            Some(Mismatch::GuardOpen) => {
                visit.mismatch = None;
                self.start(Errand::EndGuard, "COMMIT");
            }
            None if self.server.status == Status::InBlock => {
                visit.suspicion.needs_restoring = false;
                if let Some(sql) = restoration(&visit.suspicion, &client.startup, &client.terms.user) {
                    self.start(Errand::Restore, sql);
                }
            }
            None => self.start_audit(),
        }
    }

    fn start_audit(&mut self) {
        let (visit, prepared) = (&mut self.server.visit, &mut self.server.prepared);
        let had_stand_ins = !visit.stand_ins.is_empty();
        for name in visit.stand_ins.drain(..) {
            prepared.discard(&name);
        }
        match visit.suspicion.unasked.then(|| self.audit().sql()) {
            Some(sql) if sql.is_empty() && !had_stand_ins => self.adopt(&[]),
            Some(sql) => self.start(Errand::Audit, sql),
            None => self.start(Errand::Sync, ""),
        }
    }

    fn audit(&self) -> Audit<'_> {
        Audit {
            suspicion: &self.server.visit.suspicion,
            startup: &self.client.startup,
            settings: &self.client.settings,
            user: &self.client.terms.user,
        }
    }

    /// Makes what the audit found the client's own.
    pub(super) fn adopt(&mut self, rows: &[Row]) {
        let findings = self.audit().read(rows);
        self.client.settings = findings.wanted;
        self.server.settings = findings.actual;
        self.server.spoiled |= findings.blind;
        self.server.visit.suspicion.audited(findings.pins);
        self.pin_for(findings.pins);
        if let Some(sql) = self.server.settings.change_to(&self.client.settings) {
            self.start(Errand::Apply, sql);
        }
    }

    /// Ends a request that has only prepared or described, and whose client has its answers, so
    /// that the client need not hold a connection until its Sync.
    pub fn close_idle_request(&mut self) {
        let (server, visit) = (&*self.server, &self.server.visit);
        if server.requests.open().is_some_and(|request| !request.binds)
            && server.owed.is_empty()
            && server.status == Status::Idle
            && !(visit.is_cancelling() || visit.large_unbound)
            && (!self.is_kept() || self.client.gate != Gate::Open)
            && !self.client.is_streaming()
        {
            self.server.requests.take();
            self.start(Errand::Sync, "");
        }
    }

    /// The client is gone. What it left running is not waited for.
    pub fn abandon(&mut self) -> Option<Exit> {
        let is_busy = !self.server.requests.is_empty() || self.client.is_streaming();
        if is_busy || self.server.visit.is_cancelling() {
            Some(Exit::Close(Closing::Abandoned))
        } else {
            self.conclude()
        }
    }

    /// Undoes what the client has left behind.
    fn clean_up(&mut self) -> Option<Exit> {
        let (server, visit) = (&*self.server, &self.server.visit);
        let pins = visit.pins.with(visit.suspicion.pins);
        // No statement unloads a library, and a function can keep state anywhere.
        if server.spoiled || pins.contains(Pin::Load) || pins.contains(Pin::Function) {
            return Some(Exit::Close(Closing::Unfit));
        }
        let may_have_state = (server.visitor.is_some() && self.client.mode == Mode::Session)
            || !pins.is_empty()
            || visit.suspicion.is_any()
            || !visit.stand_ins.is_empty()
            || self.client.statements.any_verbatim();
        if server.status != Status::Idle || visit.mismatch == Some(Mismatch::GuardOpen) {
            self.server.visit.mismatch = None;
            self.start(Errand::Rollback, "ROLLBACK");
        } else if may_have_state {
            self.start(Errand::Reset, "DISCARD ALL");
        } else {
            return Some(Exit::Release);
        }
        None
    }

    /// The connection is as good as new.
    pub(super) fn was_reset(&mut self) {
        let server = &mut *self.server;
        server.settings = Settings::default();
        (server.visitor, server.foreign_sequences) = (None, false);
        server.prepared.clear();
        (server.visit.suspicion, server.visit.pins) = (Suspicion::default(), Pins::default());
        server.visit.stand_ins.clear();
        self.client.statements.deallocate_all();
    }
}
