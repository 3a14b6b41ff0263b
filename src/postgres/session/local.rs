//! Replies that riprap gives itself to a client that has no server connection: to pings, to cleanups,
//! to the start and end of an empty transaction, and to everything in a transaction that has failed.

use std::collections::HashSet;
use std::sync::Arc;

use super::client::{Client, Step};
use super::state::{ParseContext, SessionState, Statement};
use crate::config::Mode;
use crate::postgres::signal::Fault;
use crate::postgres::sql::{Begin, Cleanup, Effects, Facts, Kind, SettingChange};
use crate::postgres::wire::backend::*;
use crate::postgres::wire::frontend::{self, Message, NO_TYPES, Object};
use crate::postgres::wire::{Frame, Malformed, Notice, SqlState};

/// One column of no table, of type `void` (2278), 4 bytes wide, with no modifier, in text.
const UNLOCK_COLUMN: &[u8] = b"\0\x01pg_advisory_unlock_all\0\0\0\0\0\0\0\0\0\x08\xe6\0\x04\xff\xff\xff\xff\0\0";
const UNLOCK_ROW: &[u8] = b"\0\x01\0\0\0\0";

/// `None` if it takes a server.
type Outcome = Option<Result<(), Fault>>;

/// Answers the message at the front of `inbox`, or gives `None` if that takes a server.
pub fn answer(
    client: &mut Client,
    message: Message<'_>,
    frame: Frame<'_>,
    inbox: &[u8],
) -> Result<Option<Step>, Malformed> {
    let (mut ends_rejection, was_failed) = (true, client.transaction.is_failed());
    let outcome = match message {
        Message::Terminate => return Ok(Some(Step::Terminate)),
        // The server too ignores COPY messages outside a COPY.
        Message::Flush | Message::CopyData | Message::CopyEnd => Some(Ok(())),
        Message::Sync => {
            client.reader.stop_skipping();
            Some(Ok(()))
        }
        _ if frame.rest > 0 => Plan::Refuse.perform(client),
        Message::Query { sql } => {
            let (facts, _) = client.scan(sql);
            // A cancel is also meant for the statement behind a `SET`, which must not run without it.
            ends_rejection = facts.flow.uses_data();
            Plan::of(client, &facts).perform(client)
        }
        Message::Parse { name, sql, types } => parse(client, name, sql, types),
        Message::Bind { portal, statement, parameters } => {
            let has_none = frontend::values(parameters).is_some_and(|values| values.len() == 0);
            let statement = client.state.statements.get(statement);
            if let Some(statement) = statement.filter(|statement| statement.facts.effects.is_some()) {
                client.reader.facts(|| statement.facts.clone());
            }
            let facts = statement.filter(|found| has_none && found.is_local()).map(|found| found.facts.clone());
            match facts.as_ref().map_or(Plan::Refuse, |facts| Plan::of(client, facts)) {
                // A named portal would outlive its BEGIN, so a server has it if one can be had.
                Plan::Begin(_) if !portal.is_empty() && client.reader.rejection().is_none() => None,
                plan @ (Plan::Server | Plan::Refuse | Plan::FailCommit) => plan.perform(client),
                plan => match Execution::of(portal, &plan, inbox.get(frame.raw.len()..).unwrap_or_default())? {
                    Execution::Unknown => return Ok(Some(Step::NeedsMore)),
                    Execution::Later => None,
                    Execution::Next { is_described, length } => {
                        client.writer.reply(BIND_COMPLETE, &[]);
                        if is_described {
                            client.writer.reply(NO_DATA, &[]);
                        }
                        plan.perform(client);
                        client.reader.forget_facts();
                        return Ok(Some(Step::Took(frame.raw.len() + length)));
                    }
                },
            }
        }
        Message::Describe(Object::Statement(name))
            if client.state.statements.get(name).is_some_and(|s| s.is_local()) =>
        {
            client.writer.reply(PARAMETER_DESCRIPTION, &[NO_TYPES]);
            client.writer.reply(NO_DATA, &[]);
            Some(Ok(()))
        }
        Message::Close(object) => {
            if let Object::Statement(name) = object {
                client.state.statements.set(name, None);
            }
            client.writer.reply(CLOSE_COMPLETE, &[]);
            Some(Ok(()))
        }
        Message::Describe(_) | Message::Execute { .. } | Message::FunctionCall => Plan::Refuse.perform(client),
    };
    let outcome = match (outcome, client.reader.rejection()) {
        (Some(outcome), _) => outcome,
        (None, None) => return Ok(None),
        (None, Some(error)) if !ends_rejection => Err(error.clone()),
        (None, Some(_)) => client.reader.take_rejection().map_or(Ok(()), Err),
    };

    if matches!((message, &outcome), (Message::Query { .. }, _) | (Message::Parse { name: [], .. }, Err(_))) {
        client.state.statements.set(b"", None);
    }
    if let Err(error) = outcome {
        // Any error fails the transaction that it happens in. Else the client's next statements would commit one by one.
        let opens = matches!(message, Message::Query { sql } if client.scan(sql).0.opens_transaction());
        if client.transaction.is_deferred() || (opens && client.transaction.is_none() && !was_failed) {
            client.transaction.fail(error.clone(), true);
        }
        client.send_error(error);
        if !message.stands_alone() {
            client.reader.skip_until_sync();
        }
    }
    if message.ends_request() {
        client.writer.ready(client.transaction.status());
    }
    Ok(Some(client.reader.discard(frame)))
}

/// What running some SQL comes to.
enum Plan<'a> {
    Server,
    /// An error if the transaction has failed, and otherwise work for a server.
    Refuse,
    Empty,
    Begin(Begin),
    End {
        tag: &'static str,
        chain: bool,
    },
    FailCommit,
    Cleanup {
        rolls_back: bool,
        effects: &'a Effects,
    },
}

impl<'a> Plan<'a> {
    #[inline]
    fn of(client: &Client, facts: &'a Facts) -> Self {
        let (transaction, is_lone) = (&client.transaction, facts.statements <= 1);
        // Only a server warns of a needless `ROLLBACK` in its own words, but it must not fail for want of one.
        let may_end = !transaction.is_none() || client.reader.rejection().is_some();
        let rolls_back = matches!(facts.first, Kind::Rollback { .. });
        if let Some(effects) =
            facts.cleanup().filter(|effects| (may_end || !rolls_back) && is_exact(client, facts, effects))
        {
            return Self::Cleanup { rolls_back, effects };
        }
        match facts.first {
            Kind::Empty => Self::Empty,
            Kind::Commit { .. } | Kind::PrepareTransaction if transaction.is_failed() => Self::FailCommit,
            Kind::Rollback { chain } if is_lone && transaction.is_failed() => Self::End { tag: "ROLLBACK", chain },
            Kind::Rollback { chain: false } if is_lone && may_end => Self::End { tag: "ROLLBACK", chain: false },
            Kind::Commit { chain: false } if is_lone && may_end => Self::End { tag: "COMMIT", chain: false },
            // The statements after it need a server, which is first put into a failed transaction.
            Kind::Rollback { .. } => Self::Server,
            Kind::Begin(modes) if is_lone && transaction.is_none() => Self::Begin(modes),
            _ => Self::Refuse,
        }
    }

    #[inline]
    fn perform(self, client: &mut Client) -> Outcome {
        match self {
            Self::Server => return None,
            Self::Refuse => return client.transaction.statement_error().map(Err),
            Self::FailCommit => return client.transaction.end().map(Err),
            Self::Empty => client.writer.reply(EMPTY_QUERY, &[]),
            Self::Begin(modes) => {
                client.transaction.set_modes(modes);
                client.transaction.defer();
                client.writer.command_complete(if modes.start_transaction { "START TRANSACTION" } else { "BEGIN" });
            }
            Self::End { tag, chain } => end_transaction(client, tag, chain),
            Self::Cleanup { rolls_back, effects } => {
                if rolls_back {
                    end_transaction(client, "ROLLBACK", false);
                }
                clean_up(client, effects);
            }
        }
        Some(Ok(()))
    }
}

fn end_transaction(client: &mut Client, tag: &str, chain: bool) {
    if client.transaction.is_none() && client.state.gets_warnings() {
        let warning = Notice::error(SqlState::NO_ACTIVE_TRANSACTION, "there is no transaction in progress");
        client.writer.error(&warning.severity("WARNING"));
    }
    client.transaction.end();
    if chain {
        client.transaction.defer();
    }
    client.writer.command_complete(tag);
}

/// Whether a server would run these cleanups without an error, and no rollback could undo them.
fn is_exact(client: &Client, facts: &Facts, effects: &Effects) -> bool {
    let Client { state, transaction, .. } = client;
    let only_deallocates = effects.cleanups.iter().all(|it| matches!(it, Cleanup::Deallocate | Cleanup::DeallocateAll));
    let is_known = |change: &SettingChange| match change {
        SettingChange::Reset(name) if !matches!(&**name, "role" | "session_authorization") => {
            state.settings.get(name.as_bytes()).is_some() || client.reader.rejection().is_some()
        }
        _ => true,
    };
    let mut deallocated = HashSet::new();
    (transaction.is_none() || facts.flow.delimits || (transaction.is_deferred() && only_deallocates))
        && (facts.statements == 1 || !effects.cleanups.contains(&Cleanup::DiscardAll))
        && effects.settings.iter().all(is_known)
        && effects.prepared.iter().all(|(_, name)| {
            !effects.deallocates_all && state.statements.get(name).is_some() && deallocated.insert(name)
        })
}

/// A client without a server connection has no locks, cursors or temporary tables. All its state is here.
fn clean_up(client: &mut Client, effects: &Effects) {
    let state = &mut client.state;
    for cleanup in &effects.cleanups {
        match cleanup {
            Cleanup::UnlockAll => {
                client.writer.reply(ROW_DESCRIPTION, &[UNLOCK_COLUMN]);
                client.writer.reply(DATA_ROW, &[UNLOCK_ROW]);
            }
            Cleanup::DiscardAll | Cleanup::UnlistenAll => client.listening = None,
            _ => {}
        }
        client.writer.command_complete(cleanup.command_tag());
    }
    // No connection now counts as having this client's values of `lastval()`, or its unknown settings.
    if effects.cleanups.contains(&Cleanup::DiscardSequences) || effects.settings.contains(&SettingChange::ResetAll) {
        state.checkouts += 1;
    }
    effects.prepared.iter().for_each(|(_, name)| state.statements.set(name, None));
    if effects.deallocates_all {
        state.statements.deallocate_all();
    }
    if state.settings != state.login.settings {
        let after = state.settings.reset(&state.login.settings, |name| effects.resets(name));
        let reported =
            state.reported.with_values_of(&state.login.reported, |name| state.settings.differs_in(&after, name));
        state.settings = after;
        client.report(&reported);
    }
}

fn parse(client: &mut Client, name: &[u8], sql: &[u8], types: &[u8]) -> Outcome {
    let (is_failed, dialect) = (client.transaction.is_failed(), client.state.reported.dialect());
    // Most drivers often parse the same unnamed statement again, which then need not be scanned.
    let same = client.state.statements.get(b"").filter(|it| it.has_text(sql, types) && it.dialect == dialect);
    let facts =
        client.reader.facts(|| same.map_or_else(|| client.state.scan(sql), |statement| statement.facts.clone()));
    let is_local = match facts.lone() {
        Some(Kind::Empty | Kind::Commit { .. } | Kind::Rollback { .. }) => true,
        Some(Kind::Begin(_)) => !is_failed,
        Some(Kind::PrepareTransaction) => is_failed,
        Some(Kind::Session) => !is_failed && facts.is_cleanup_without_rows(),
        _ => false,
    };
    if !is_local || types != NO_TYPES {
        return Plan::Refuse.perform(client);
    }
    let statements = &mut client.state.statements;
    if let Err(error) = statements.admit(name, statements.get(name).is_some()) {
        return Some(Err(error.into()));
    }
    statements.set(name, Some(Arc::new(Statement::local(name, sql, (facts, dialect)))));
    client.writer.reply(PARSE_COMPLETE, &[]);
    Some(Ok(()))
}

/// When a portal that is being bound is executed.
enum Execution {
    /// At once, by messages of this `length`, so that the portal need not exist.
    Next {
        is_described: bool,
        length: usize,
    },
    Later,
    Unknown,
}

impl Execution {
    fn of(bound: &[u8], plan: &Plan<'_>, following: &[u8]) -> Result<Self, Malformed> {
        let (mut is_described, mut is_executed, mut length) = (false, false, 0);
        while let Some((message, frame)) = Message::first(following.get(length..).unwrap_or_default())? {
            match message {
                Message::Sync if is_executed => return Ok(Self::Next { is_described, length }),
                _ if is_executed => return Ok(Self::Later),
                Message::Describe(Object::Portal(portal)) if portal == bound && !is_described => is_described = true,
                Message::Execute { portal } if portal == bound => is_executed = true,
                _ => return Ok(Self::Later),
            }
            length += frame.raw.len();
            // An error later in the request would undo a `RESET` or an `UNLISTEN`, so those must come last.
            let is_undoable = |effects: &Effects| !effects.settings.is_empty() || effects.changes_channels;
            if is_executed && !matches!(plan, Plan::Cleanup { effects, .. } if is_undoable(effects)) {
                return Ok(Self::Next { is_described, length });
            }
        }
        Ok(Self::Unknown)
    }
}

/// The Parse at the front of `inbox`, if it may be answered now and reach a server when its
/// statement is first used: it asks only whether the text is valid, and the server has recently
/// said so. A program that prepares synchronously for many connections on one thread, as pgbench
/// does, would otherwise wait for connections that only it can release.
#[inline]
pub fn deferrable_parse<'a>(state: &SessionState, inbox: &'a [u8]) -> Option<(Message<'a>, Frame<'a>)> {
    let inbox = Some(inbox).filter(|inbox| inbox.starts_with(b"P"))?;
    let (message @ Message::Parse { name: name @ [_, ..], sql, types }, frame) = Message::first(inbox).ok()?? else {
        return None;
    };
    let is_lone = inbox.get(frame.raw.len()..) == Some(frontend::SYNC) && state.mode == Mode::Auto;
    let is_free = state.statements.admit(name, state.statements.get(name).is_some()).is_ok();
    (is_lone && is_free && state.config.parsed.contains((sql, types, state.settings.fingerprint())))
        .then_some((message, frame))
}

/// Answers the [`deferrable_parse`].
pub fn defer_parse(client: &mut Client) {
    let mut inbox = client.reader.take_inbox();
    if let Some((Message::Parse { name, sql, types }, frame)) = deferrable_parse(&client.state, &inbox) {
        let context = Some(ParseContext::new(sql, &client.state.settings, &client.state.reported, false));
        let statement = Statement { context, ..Statement::new(name, Some(sql), types, client.scan(sql), false) };
        client.state.statements.set(name, Some(Arc::new(statement)));
        client.writer.reply(PARSE_COMPLETE, &[]);
        client.reader.discard(frame);
        inbox.consume(frame.raw.len());
    }
    client.reader.unread(inbox);
}
