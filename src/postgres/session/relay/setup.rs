//! Making a connection the client's, before any of its bytes is sent.

use std::borrow::Cow;
use std::mem;
use std::sync::atomic::Ordering;

use super::errand::Errand;
use super::visit::Visit;
use super::{Exit, Relay, Stage};
use crate::postgres::session::Want;
use crate::postgres::session::client::{Block, Presence, cancelled};
use crate::postgres::session::state::Purpose;
use crate::postgres::sql::{Begin, Isolation};
use crate::postgres::wire::backend::Status;

impl Relay<'_> {
    pub fn attach(&mut self, want: Want) {
        let (client, server) = (&mut *self.client, &mut *self.server);
        let visitor = server.visitor.replace((client.id, client.visits + 1));
        // After a visit elsewhere, even this client's own values here are out of date.
        server.foreign_sequences |= visitor.is_some_and(|last| last != (client.id, client.visits));
        client.visits += 1;
        server.visit = Visit::new(Stage::SettingUp(want), self.now);
        server.progress = self.now;
    }

    /// Takes the next step: an errand, the start of service, or a parting after all.
    pub(super) fn set_up(&mut self) -> Option<Exit> {
        let client = &mut *self.client;
        if matches!(self.server.visit.stage, Stage::CalledOff) {
            client.turn_down(cancelled().into());
        }
        if client.presence == Presence::Gone || client.verdict.is_some() {
            if self.server.status == Status::Idle {
                return Some(Exit::Release);
            }
            self.start(Errand::Rollback, "ROLLBACK");
        } else if let Some((errand, sql)) = self.next_preparation() {
            self.start(errand, sql);
        } else if let Some(signal) = self.replay_ban() {
            self.client.turn_down(signal.into());
            return self.set_up();
        } else {
            self.serve();
        }
        None
    }

    #[inline]
    fn next_preparation(&self) -> Option<(Errand, String)> {
        let (client, server) = (&*self.client, &*self.server);
        if server.foreign_sequences && client.terms.reads_sequences.load(Ordering::Relaxed) {
            Some((Errand::ForgetSequences, "DISCARD SEQUENCES".into()))
        } else if let Some(sql) = server.settings.change_to(&client.settings) {
            Some((Errand::Apply, sql))
        } else if let Some(sql) = client.replay.as_ref().and_then(|replay| replay.question()) {
            Some((Errand::Vet, sql))
        } else if matches!(client.block, Block::Failed { .. }) && server.status == Status::Idle {
            Some((Errand::FailBlock, failed_block(client.begin)))
        } else {
            None
        }
    }

    /// Opens the request of the message that has waited.
    #[inline]
    fn serve(&mut self) {
        self.server.visit.stage = Stage::Serving;
        self.request();
        if matches!(mem::take(&mut self.client.block), Block::Promised) {
            self.server.status = Status::InBlock;
            self.prefix(b"", &begin(self.client.begin), Purpose::Begin);
        }
        if let Some(replay) = self.client.replay.take() {
            self.guard(&replay);
        }
    }
}

fn begin(modes: Begin) -> Cow<'static, str> {
    let isolation = match modes.isolation {
        None => "",
        Some(Isolation::ReadUncommitted) => " ISOLATION LEVEL READ UNCOMMITTED",
        Some(Isolation::ReadCommitted) => " ISOLATION LEVEL READ COMMITTED",
        Some(Isolation::RepeatableRead) => " ISOLATION LEVEL REPEATABLE READ",
        Some(Isolation::Serializable) => " ISOLATION LEVEL SERIALIZABLE",
    };
    let access = match modes.read_only {
        None => "",
        Some(true) => " READ ONLY",
        Some(false) => " READ WRITE",
    };
    let deferrable = match modes.deferrable {
        None => "",
        Some(true) => " DEFERRABLE",
        Some(false) => " NOT DEFERRABLE",
    };
    match [isolation, access, deferrable] {
        ["", "", ""] => "BEGIN".into(),
        _ => format!("BEGIN{isolation}{access}{deferrable}").into(),
    }
}

/// SQL that leaves a server in a failed transaction block.
pub(super) fn failed_block(modes: Begin) -> String {
    format!("{}; SELECT transaction_failed_in_riprap", begin(modes))
}
