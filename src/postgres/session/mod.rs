//! One client's session, as a state machine without I/O.
//!
//! Bytes, events and the time go in. Bytes for either side and [`Action`]s come out. The client is
//! either [`alone`], where riprap answers what needs no server, or has a server connection, where
//! a [`relay`] carries its requests. [`pump`] feeds its messages to one or the other, [`tenure`]
//! moves it between the two, and [`state`] holds the parts that both work on. The [`gate`] is how a
//! pause and a shutdown reach it.

mod action;
mod alone;
mod client;
mod gate;
mod pump;
mod relay;
mod state;
mod tenure;
mod terms;
#[cfg(test)]
pub(super) mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use action::{Action, Closing, Want};
use client::{Client, Inflow, Presence};
pub use gate::Gate;
pub use relay::Backend;
use relay::{Cause, Exit, Relay};
pub use state::{Reported, Settings, literal};
pub use terms::{PinSlots, Terms};

use super::signal::Fault;
use super::wire::frontend::TERMINATE;
use super::wire::{Notice, SqlState};
use crate::net::Buffer;

/// How much a client may send ahead while its next message waits.
const READ_AHEAD: usize = 64 * 1024;
/// How long requests may run on for a client that sent them, said goodbye and hung up.
const GRACE: Duration = Duration::from_secs(1);

/// How long a Parse that could be deferred waits for a server.
const PARSE_PATIENCE: Duration = Duration::from_millis(25);

pub struct Session {
    client: Client,
    /// Bytes from the client that are not handled yet.
    inbox: Buffer,
    /// The message at the front of the inbox is whole, and waits.
    held: bool,
    server: Server,
    /// The pool's refusal, while it answers all that has waited. A request that ran behind a
    /// refused one could lack its settings, or write after the client had given up on both.
    refusal: Option<Box<Fault>>,
}

enum Server {
    None,
    Awaited(Want),
    Attached(Box<Backend>),
}

/// Who a client is, and what it was told at login.
pub struct Greeted {
    /// Never used again for another client.
    pub id: u64,
    pub pid: i32,
    pub settings: Settings,
    pub reported: Reported,
}

impl Session {
    pub fn new(terms: Arc<Terms>, greeted: Greeted, now: Instant) -> Self {
        Self {
            client: Client::new(terms, greeted, now),
            inbox: Buffer::default(),
            held: false,
            server: Server::None,
            refusal: None,
        }
    }

    pub fn client_sent(&mut self, bytes: &[u8], now: Instant) {
        self.client.progress = now;
        let taken = if self.inbox.is_empty() { self.pump(bytes, now) } else { 0 };
        self.inbox.push(bytes.get(taken..).unwrap_or_default());
        if !self.held {
            self.advance(now);
        }
    }

    /// The client's connection has ended, in either direction.
    pub fn client_left(&mut self, now: Instant) {
        if self.client.presence != Presence::Here {
            return;
        }
        if self.held && self.inbox.ends_with(TERMINATE) {
            self.client.presence = Presence::Leaving { until: now + GRACE };
        } else {
            let cut_off = Notice::fatal(SqlState::PROTOCOL_VIOLATION, "the client hung up inside a message");
            self.end(self.is_inside_message().then(|| cut_off.into()), now);
        }
    }

    pub fn server_sent(&mut self, bytes: &[u8], now: Instant) {
        if let Some(Err(cause)) = self.relay(now).map(|mut relay| relay.receive(bytes)) {
            // A COPY that began in these bytes has swallowed the Sync that waited for it.
            if matches!(&self.server, Server::Attached(backend) if backend.is_copying()) {
                self.advance(now);
            }
            self.exit(Exit::Lost(cause), now);
        }
        self.advance(now);
    }

    pub fn server_left(&mut self, now: Instant) {
        self.exit(Exit::Lost(Cause::Cut), now);
        self.advance(now);
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.server, Server::Awaited(_))
    }

    /// What it waits for in the pool.
    pub fn wanted(&self) -> Option<Want> {
        match self.server {
            Server::Awaited(want) => Some(want),
            _ => None,
        }
    }

    /// The pool's yes to [`Action::Acquire`], for a session that [`Self::is_waiting`].
    pub fn granted(&mut self, mut backend: Box<Backend>, now: Instant) {
        if let Server::Awaited(want) = self.server {
            Relay::new(&mut self.client, &mut backend, now).attach(want);
            self.server = Server::Attached(backend);
            self.advance(now);
        }
    }

    /// The pool's no to [`Action::Acquire`].
    pub fn refused(&mut self, fault: Fault, now: Instant) {
        if !self.is_waiting() {
            return;
        }
        self.server = Server::None;
        if fault.is_fatal() {
            return self.end(Some(fault), now);
        }
        self.refusal = Some(Box::new(fault));
        self.advance(now);
        self.refusal = None;
    }

    /// A cancel request has come for this client.
    pub fn cancel(&mut self, now: Instant) {
        let waits_at_gate = self.client.gate == Gate::Paused && self.held && self.is_resting();
        if waits_at_gate || self.withdraw() {
            self.client.turn_down(client::cancelled().into());
            self.advance(now);
        } else if let Some(mut relay) = self.relay(now) {
            relay.cancel();
        }
    }

    /// The end of [`Action::Cancel`]. A cancel that was not `delivered` may still arrive.
    pub fn cancel_ended(&mut self, delivered: bool, now: Instant) {
        if let Some(mut relay) = self.relay(now) {
            relay.cancel_ended(delivered);
        }
        self.advance(now);
    }

    /// When [`Self::tick`] is next due. A wait in the pool has the pool's deadline instead.
    pub fn deadline(&self) -> Option<Instant> {
        match (&self.server, self.client.presence) {
            (_, Presence::Leaving { until }) => Some(until),
            _ if self.dismissal().is_some() => self.dismissal(),
            (Server::Attached(backend), _) => backend.deadline(&self.client).map(|due| due.0),
            (Server::Awaited(want), _) => {
                alone::deferrable(&self.client, &self.inbox).map(|_| want.since + PARSE_PATIENCE)
            }
            (Server::None, _) if self.is_inside_message() => Some(self.client.progress + self.client.idle_timeout()?),
            _ => None,
        }
    }

    pub fn tick(&mut self, now: Instant) {
        if self.deadline().is_none_or(|deadline| now < deadline) || self.dismiss(now) {
            return;
        }
        match (&self.server, self.client.presence) {
            (_, Presence::Leaving { .. }) => self.end(None, now),
            (Server::Attached(backend), _) => {
                if let Some((_, cause)) = backend.deadline(&self.client) {
                    self.exit(Exit::Lost(cause), now);
                    self.advance(now);
                }
            }
            (Server::Awaited(_), _) => {
                self.withdraw();
                alone::defer(&mut self.client, &mut self.inbox);
                self.advance(now);
            }
            (Server::None, _) => {
                let message = "the client stopped inside a message for longer than idle_in_transaction_timeout";
                self.end(Some(Notice::fatal(SqlState::PROTOCOL_VIOLATION, message).into()), now);
            }
        }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.client.actions.pop_front()
    }

    pub fn to_client(&mut self) -> &mut Buffer {
        &mut self.client.out
    }

    pub fn to_server(&mut self) -> Option<&mut Buffer> {
        match &mut self.server {
            Server::Attached(backend) => Some(&mut backend.out),
            _ => None,
        }
    }

    /// The client has taken some of [`Self::to_client`].
    pub fn client_read(&mut self, now: Instant) {
        self.client.progress = now;
        if let Some(mut relay) = self.relay(now) {
            relay.resume();
        }
    }

    /// The server has taken some of [`Self::to_server`].
    pub fn server_read(&mut self, now: Instant) {
        if let Some(mut relay) = self.relay(now) {
            relay.sent();
        }
    }

    /// Reading goes on a little past a waiting message, so that a client that vanishes is noticed.
    pub fn wants_client_bytes(&self) -> bool {
        let backlog = match &self.server {
            Server::Attached(backend) => backend.out.len(),
            _ => self.client.out.len(),
        };
        self.client.presence == Presence::Here && backlog < READ_AHEAD && !(self.held && self.inbox.len() >= READ_AHEAD)
    }

    /// A slow reader slows its own server, and so costs no memory.
    pub fn wants_server_bytes(&self) -> bool {
        !matches!(&self.server, Server::Attached(backend) if backend.waits_for_reader(&self.client))
    }

    /// Nothing is left to do but to send [`Self::to_client`] and hang up.
    pub fn is_over(&self) -> bool {
        self.client.presence == Presence::Gone && matches!(self.server, Server::None)
    }

    fn is_inside_message(&self) -> bool {
        !self.held && (!self.inbox.is_empty() || !matches!(self.client.inflow, Inflow::Between))
    }

    fn relay(&mut self, now: Instant) -> Option<Relay<'_>> {
        match &mut self.server {
            Server::Attached(backend) => Some(Relay::new(&mut self.client, backend, now)),
            _ => None,
        }
    }
}
