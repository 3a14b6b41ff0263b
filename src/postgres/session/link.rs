//! Whether a client has a server connection, and what the session asks its driver to do about that.

use std::time::Instant;

use smallvec::SmallVec;

use super::checkout::{CheckoutRequest, CloseReason, InFlight};
use super::client::Client;
use super::loss::{Checkout, Recovery};
use super::server::ServerConnection;
use super::state::SessionState;
use crate::postgres::continuity::Inquiry;
use crate::postgres::signal::Signal;
use crate::postgres::sql::Pins;

#[derive(Default)]
pub struct Link {
    state: ServerLink,
    /// Oldest first. There is seldom more than one.
    actions: SmallVec<[Action; 1]>,
}

#[derive(Default)]
pub enum ServerLink {
    #[default]
    Idle,
    /// The client is queued in the pool.
    Waiting(Checkout),
    Attached(Box<ServerConnection>),
    /// The connection was lost. The requests that are to be repeated are back in the client's reader.
    Recovering(Box<Recovery>),
    /// The connection was lost, and riprap is asking a server what became of the transaction.
    LookingUp,
    /// The connection was lost with this state, which the client relies on. Unless the client drops
    /// the state with a reset, its next request gets this fatal error. So does the client unasked, at the time given.
    Broken(Pins, Box<Signal>, Option<Instant>),
}

impl Link {
    #[inline]
    pub fn state(&self) -> &ServerLink {
        &self.state
    }

    #[inline]
    pub fn state_mut(&mut self) -> &mut ServerLink {
        &mut self.state
    }

    #[inline]
    pub fn set(&mut self, state: ServerLink) {
        self.state = state;
    }

    #[inline]
    pub fn push(&mut self, action: Action) {
        self.actions.push(action);
    }

    #[inline]
    pub fn has_actions(&self) -> bool {
        !self.actions.is_empty()
    }

    #[inline]
    pub fn next_action(&mut self) -> Option<Action> {
        if self.actions.len() > 1 { Some(self.actions.remove(0)) } else { self.actions.pop() }
    }

    /// Queues for a connection. After a loss, it must be one that was opened since.
    #[inline]
    pub fn acquire(
        &mut self,
        client: &SessionState,
        recovery: Option<Box<Recovery>>,
        lost_at: Option<Instant>,
        now: Instant,
    ) {
        let opened_after = recovery.as_ref().map(|recovery| recovery.lost_at()).or(lost_at);
        let (client, settings) = (client.login.id, client.settings.fingerprint());
        self.wait(Checkout { request: CheckoutRequest { since: now, opened_after, client, settings }, recovery });
    }

    #[inline]
    pub fn wait(&mut self, checkout: Checkout) {
        self.push(Action::Acquire);
        self.state = ServerLink::Waiting(checkout);
    }

    /// Gives the server connection back to the pool, or closes it if there is no room for what the client left on it.
    #[inline]
    pub fn release(&mut self, client: &mut Client) {
        let Some(mut connection) = self.take_connection() else { return };
        if connection.reserve_for_pool(&client.state.login.memory) {
            self.push(Action::Release(connection));
        } else {
            self.close_taken(&connection, Some(CloseReason::Unusable), client);
        }
    }

    pub fn close(&mut self, reason: CloseReason, client: &mut Client) {
        if let Some(connection) = self.take_connection() {
            self.close_taken(&connection, Some(reason), client);
        }
    }

    /// Closes a `connection` that has been taken. Without a `reason`, that depends on whether its server is busy.
    pub fn close_taken(&mut self, connection: &ServerConnection, reason: Option<CloseReason>, client: &mut Client) {
        self.push(Action::Close(
            reason.unwrap_or_else(|| connection.close_reason(client)),
            connection.in_flight(client),
        ));
        client.roll_back_channels();
    }

    #[inline]
    pub fn connection(&self) -> Option<&ServerConnection> {
        match &self.state {
            ServerLink::Attached(connection) => Some(connection),
            _ => None,
        }
    }

    #[inline]
    pub fn connection_mut(&mut self) -> Option<&mut ServerConnection> {
        match &mut self.state {
            ServerLink::Attached(connection) => Some(connection),
            _ => None,
        }
    }

    #[inline]
    pub fn take_connection(&mut self) -> Option<Box<ServerConnection>> {
        match self.take_if(matches!(self.state, ServerLink::Attached(_))) {
            ServerLink::Attached(connection) => Some(connection),
            _ => None,
        }
    }

    #[inline]
    pub fn take_checkout(&mut self) -> Option<Checkout> {
        match self.take_if(matches!(self.state, ServerLink::Waiting(_))) {
            ServerLink::Waiting(checkout) => Some(checkout),
            _ => None,
        }
    }

    /// Ends any wait for a server connection, and takes the recovery from wherever it is.
    #[inline]
    pub fn stop_waiting(&mut self) -> Option<Box<Recovery>> {
        if matches!(self.state, ServerLink::Waiting(_)) {
            self.push(Action::Withdraw);
        }
        match self.take_if(matches!(self.state, ServerLink::Waiting(_) | ServerLink::Recovering(_))) {
            ServerLink::Waiting(checkout) => checkout.recovery,
            ServerLink::Recovering(recovery) => Some(recovery),
            _ => self.connection_mut()?.take_recovery(),
        }
    }

    fn take_if(&mut self, condition: bool) -> ServerLink {
        if condition { std::mem::take(&mut self.state) } else { ServerLink::Idle }
    }
}

pub enum Action {
    /// Get a server connection for `Session::checkout_request`, and answer with `Session::granted` or `Session::refused`.
    Acquire,
    /// Stop waiting for a server connection.
    Withdraw,
    /// The server connection is ready for any other client.
    Release(Box<ServerConnection>),
    Close(CloseReason, InFlight),
    /// Send a cancel for the server connection, and answer with `Session::cancel_ended`.
    Cancel,
    /// Find out what became of a transaction, and answer with `Session::looked_up` if it `is_looking_up` still.
    LookUp(Box<Inquiry>),
}
