//! Running a lost request again, and making sure first that a read was only a read.

use std::collections::HashSet;
use std::time::Instant;

use super::{Cause, Relay};
use crate::postgres::session::state::{Attempt, Purpose, Request};
use crate::postgres::signal::Signal;
use crate::postgres::sql::{References, references};
use crate::postgres::wire::SqlState;
use crate::postgres::wire::frontend::Message;

/// Built-in functions that are volatile, yet leave nothing behind when their session is gone.
const HARMLESS: [&str; 18] = [
    "bernoulli",
    "clock_timestamp",
    "gen_random_uuid",
    "pg_database_size",
    "pg_is_in_recovery",
    "pg_relation_size",
    "pg_sleep",
    "pg_sleep_for",
    "pg_sleep_until",
    "pg_table_size",
    "pg_total_relation_size",
    "random",
    "random_normal",
    "set_config",
    "system",
    "timeofday",
    "uuidv4",
    "uuidv7",
];

pub(in crate::postgres::session) struct Replay {
    pub lost_at: Instant,
    cause: Cause,
    /// The start time of the server that the first try ran on.
    server_start: Box<[u8]>,
    reads: bool,
    /// What it names, until the catalog has cleared that.
    unvetted: Option<References>,
}

impl Replay {
    pub(super) fn new(relay: &Relay<'_>, request: &Request, cause: &Cause) -> Self {
        let (reads, server_start) = (request.flow.reads, relay.server.server_start.clone());
        let unvetted = reads.then(|| relay.unvetted(request)).flatten();
        Self { lost_at: relay.now, cause: cause.clone(), server_start, reads, unvetted }
    }

    /// The signal that is due in place of any other, if the first try may have written.
    pub fn doubt(&self) -> Option<Signal> {
        self.unvetted.as_ref().map(|_| Signal::outcome_unknown().because(&self.cause))
    }

    /// SQL whose one value says whether the read reaches a foreign table or a volatile function.
    /// It looks in every schema, and through views, row policies and partitions. The parse trees
    /// are searched because pg_depend leaves out built-in functions.
    pub(super) fn question(&self) -> Option<String> {
        let References { relations, functions } = self.unvetted.as_ref()?;
        let array = |names: &[Vec<u8>]| {
            let name = |name| format!("convert_from(decode('{}', 'hex'), pg_client_encoding())", hex::encode(name));
            format!("ARRAY[{}]::name[]", names.iter().map(name).collect::<Vec<_>>().join(", "))
        };
        let (relations, functions, harmless) = (array(relations), array(functions), HARMLESS.join(","));
        Some(format!(
            "SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL jit = off;
             WITH RECURSIVE reached (is_relation, oid) AS (
                 SELECT true, oid FROM pg_class WHERE relname = ANY ({relations})
                 UNION SELECT false, oid FROM pg_proc WHERE proname = ANY ({functions})
                 UNION SELECT further.* FROM reached, LATERAL (
                     SELECT true, inhrelid FROM pg_inherits WHERE inhparent = reached.oid
                     UNION ALL
                     SELECT found[1] = 'relid', found[2]::oid FROM (
                         SELECT ev_action::text FROM pg_rewrite JOIN pg_class ON pg_class.oid = ev_class
                         WHERE ev_class = reached.oid AND ev_type = '1' AND relkind = 'v'
                         UNION ALL SELECT polqual::text FROM pg_policy WHERE polrelid = reached.oid
                     ) AS trees (tree), regexp_matches(tree, ':(relid|funcid|opfuncid) ([0-9]+)', 'g') AS found
                 ) AS further WHERE reached.is_relation
             )
             SELECT EXISTS (SELECT FROM reached JOIN pg_class USING (oid) WHERE is_relation AND relkind = 'f')
                 OR EXISTS (
                     SELECT FROM reached JOIN pg_proc USING (oid) WHERE NOT is_relation AND provolatile = 'v'
                     AND NOT (pronamespace = 'pg_catalog'::regnamespace AND proname = ANY ('{{{harmless}}}'))
                 )"
        ))
    }
}

impl Relay<'_> {
    /// What the SQL of `request` names, if anything.
    pub(super) fn unvetted(&self, request: &Request) -> Option<References> {
        let mut all = References { relations: Vec::new(), functions: Vec::new() };
        let mut parsed = HashSet::new();
        let mut journal = request.journal.as_deref().unwrap_or_default();
        while let Ok(Some((message, frame))) = Message::first(journal) {
            journal = journal.get(frame.raw.len()..).unwrap_or_default();
            let sql = match message {
                Message::Query { sql } => Some(sql),
                Message::Parse { name, sql, .. } => {
                    parsed.insert(name);
                    Some(sql)
                }
                Message::Bind { statement, .. } if !parsed.contains(statement) => {
                    self.client.statements.get(statement).and_then(|statement| statement.sql.as_deref())
                }
                _ => None,
            };
            let found = references(sql.unwrap_or_default(), self.client.told.dialect());
            all.relations.extend(found.relations);
            all.functions.extend(found.functions);
        }

        (!all.relations.is_empty() || !all.functions.is_empty()).then_some(all)
    }

    /// An administrator who ended the session, on a server that did not restart, wants it to stay ended.
    #[inline]
    pub(super) fn replay_ban(&self) -> Option<Signal> {
        let replay = self.client.replay.as_ref()?;
        let was_terminated =
            replay.cause.code() == Some(SqlState::ADMIN_SHUTDOWN) && replay.server_start == self.server.server_start;
        (replay.reads && was_terminated).then(|| Signal::transaction_lost().because(&replay.cause))
    }

    /// The catalog has answered.
    pub(super) fn vetted(&mut self, is_harmless: bool) {
        match &mut self.client.replay {
            Some(replay) if is_harmless => replay.unvetted = None,
            _ => self.client.turn_down(Signal::outcome_unknown().into()),
        }
    }

    /// Marks the request that is about to be sent as a second try, and keeps a read from writing.
    pub(super) fn guard(&mut self, replay: &Replay) {
        self.request().attempt = if replay.reads { Attempt::Guarded } else { Attempt::Second };
        if replay.reads {
            self.prefix(b"", "BEGIN READ ONLY", Purpose::Own);
        }
    }
}
