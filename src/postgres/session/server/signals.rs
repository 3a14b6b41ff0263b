//! Sends a statement that calls `pg_cancel_backend` or `pg_terminate_backend` with the id of a client.

use std::time::Instant;

use super::cache::ServerName;
use super::expected::{Purpose, Sent};
use super::prerequisites::Sql;
use super::splice::{Splice, Spliced};
use super::state::ServerState;
use crate::postgres::session::client::{Client, Obstacle};
use crate::postgres::session::process_ids::{self, Address, Rewritten};
use crate::postgres::sql::{Facts, SignalCall, signal_calls};
use crate::postgres::wire::frontend;

pub struct SignalCalls<'a> {
    client: &'a mut Client,
    server: &'a mut ServerState,
    now: Instant,
}

/// Whether SQL with these facts has any such call, with whatever id.
#[inline]
pub fn exist(facts: &Facts) -> bool {
    facts.effects.as_ref().is_some_and(|effects| effects.signals_backend)
}

impl<'a> SignalCalls<'a> {
    pub fn new(client: &'a mut Client, server: &'a mut ServerState, now: Instant) -> Self {
        Self { client, server, now }
    }

    /// Waits until the clients that `sql` names have been located. It can be repeated.
    pub fn locate(&mut self, sql: Sql<'_>) -> Result<(), Obstacle> {
        let calls = self.calls(sql.text.unwrap_or_default(), sql.parameters);
        if calls.is_empty() || self.client.reader.rejection().is_some() {
            self.client.process_ids.forget_lookup();
            return Ok(());
        }
        // They could be anywhere by the time that the statements ahead of this one have run.
        if self.server.pipeline.drain() {
            return Err(Obstacle::Wait);
        }
        let addresses = calls.into_iter().map(|(_, address)| address).collect();
        self.client.events.extend(self.client.process_ids.locate(addresses));
        if self.client.process_ids.is_located() { Ok(()) } else { Err(Obstacle::Wait) }
    }

    /// The Query to send in place of `sql`, if it is another.
    pub fn query(&mut self, sql: &[u8]) -> Option<Spliced> {
        let Rewritten { sql, insertions, .. } = self.rewrite(sql, None)?;
        Some((sql, Splice::of_insertions(insertions)))
    }

    /// Parses the statement to bind in place of the client's, if it is another.
    pub fn parse(&mut self, sql: &[u8], types: &[u8], parameters: &[u8]) -> Option<ServerName> {
        let (rewritten, name) = (self.rewrite(sql, Some(parameters))?, self.server.statements.temporary_name());
        frontend::parse(self.server.pipeline.send(Sent::Parse, Purpose::Internal), &name, &rewritten.sql, types);
        Some(name)
    }

    fn rewrite(&mut self, sql: &[u8], parameters: Option<&[u8]>) -> Option<Rewritten> {
        let (calls, client) = (self.calls(sql, parameters), &mut *self.client);
        let backend = (self.server.pid, &*self.server.server_start);
        let rewritten = client.process_ids.rewrite(sql, calls, &client.state, backend, self.now)?;
        let request = self.server.pipeline.request();
        // Nobody is interrupted twice.
        (request.is_repeatable, request.is_exclusive) = (false, true);
        let is_lone_query = parameters.is_none() && !request.binds && client.transaction.is_none();
        match &rewritten.confirmation {
            // Postgres 18 would leave the implicit transaction of a prefix open.
            Some(sql) if is_lone_query && self.server.pipeline.expected().is_empty() => {
                frontend::query(self.server.pipeline.send(Sent::Query, Purpose::ConfirmRight), sql.as_bytes());
                self.server.statements.forget_unnamed();
            }
            Some(sql) => {
                self.server.pipeline.prefix(&self.server.statements.temporary_name(), sql, Purpose::ConfirmRight)
            }
            None => {}
        }
        Some(rewritten)
    }

    fn calls(&self, sql: &[u8], parameters: Option<&[u8]>) -> Vec<(SignalCall, Address)> {
        process_ids::addressed(signal_calls(sql, self.client.state.reported.dialect()), parameters)
    }
}
