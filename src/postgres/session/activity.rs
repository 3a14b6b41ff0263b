//! What a session is doing, for the list of clients. It is worked out only when somebody asks.

use std::time::Instant;

use super::client::Client;
use super::link::{Link, ServerLink};
use super::server::ServerConnection;
use super::state::SessionState;
use crate::health::clients::State;
use crate::postgres::sql::{Dialect, redact};
use crate::postgres::wire::frontend::Message;
use crate::postgres::wire::text;

/// How many bytes of a statement are shown.
pub const MAX_SHOWN: usize = 1024;

pub struct Activity {
    pub state: State,
    pub since: Instant,
    pub application_name: String,
    pub server_pid: Option<i32>,
    pub pinned: Option<String>,
    pub statement: Option<String>,
    pub memory: usize,
}

impl Activity {
    pub(super) fn of(client: &Client, link: &Link) -> Self {
        let connection = link.connection();
        let pinned = connection.and_then(|it| it.pin_reason(client));
        let held = || first_request(client.reader.inbox(), &client.state);
        let sent = || connection?.statement(client);
        let (state, since, statement) = match (link.state(), &client.lost) {
            (_, Some(lost)) => (State::Recovering, lost.lost_at(), lost.connection().statement(client)),
            (ServerLink::Recovering(recovery), _) => (State::Recovering, recovery.lost_at(), held()),
            (ServerLink::Waiting(checkout), _) => match &checkout.recovery {
                Some(recovery) => (State::Recovering, recovery.lost_at(), held()),
                None => (State::Waiting, checkout.request.since, held()),
            },
            (ServerLink::Attached(it), _) if it.is_active(client) => {
                (State::Active, it.busy_since(), sent().or_else(held))
            }
            _ if client.reader.is_held() => (State::Waiting, client.last_activity, held()),
            _ if !client.transaction.is_none() => (State::IdleInTransaction, client.last_activity, sent()),
            _ if pinned.is_some() => (State::Pinned, client.last_activity, sent()),
            _ => (State::Idle, client.last_activity, sent()),
        };
        Self {
            state,
            since,
            application_name: text(client.state.own_application_name()).into(),
            server_pid: connection.map(ServerConnection::pid),
            pinned,
            statement,
            memory: client.size() + connection.map_or(0, |it| it.size() + it.optional_size()),
        }
    }
}

/// The last statement of the first request in `messages`. A driver may put a `BEGIN` before it.
pub(super) fn first_request(mut messages: &[u8], state: &SessionState) -> Option<String> {
    let (mut found, mut parsed) = (None, None);
    while let Ok(Some((message, frame))) = Message::first(messages) {
        match message {
            Message::Query { sql } => found = Some((sql, state.reported.dialect())),
            Message::Parse { name, sql, .. } => (found, parsed) = (Some((sql, state.reported.dialect())), Some(name)),
            Message::Bind { statement, .. } if parsed != Some(statement) => {
                found = state.statements.get(statement).and_then(|it| Some((it.sql.as_deref()?, it.dialect)));
                parsed = None;
            }
            _ => {}
        }
        messages = messages.get(frame.raw.len() + frame.rest..).filter(|_| !message.ends_request()).unwrap_or_default();
    }
    found.and_then(|(sql, dialect)| show(sql, dialect))
}

pub(super) fn show(sql: &[u8], dialect: Dialect) -> Option<String> {
    let shown = redact(sql.get(..MAX_SHOWN).unwrap_or(sql), dialect) + if sql.len() > MAX_SHOWN { " …" } else { "" };
    Some(shown).filter(|shown| !shown.is_empty())
}
