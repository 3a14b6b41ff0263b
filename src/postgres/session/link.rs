//! Whether a client has a server connection, and what the session asks its driver to do about that.

use super::checkout::{CheckoutRequest, CloseReason};
use super::client::Event;
use super::loss::{Checkout, Recovery};
use super::server::ServerConnection;
use crate::postgres::continuity::Inquiry;
use crate::postgres::signal::Signal;
use crate::postgres::sql::Pins;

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
    /// the state with a reset, its next request gets this fatal error.
    Broken(Pins, Box<Signal>),
}

impl ServerLink {
    #[inline]
    pub fn connection(&self) -> Option<&ServerConnection> {
        match self {
            Self::Attached(connection) => Some(connection),
            _ => None,
        }
    }

    #[inline]
    pub fn connection_mut(&mut self) -> Option<&mut ServerConnection> {
        match self {
            Self::Attached(connection) => Some(connection),
            _ => None,
        }
    }

    #[inline]
    pub fn take_connection(&mut self) -> Option<Box<ServerConnection>> {
        match self.take_if(matches!(self, Self::Attached(_))) {
            Self::Attached(connection) => Some(connection),
            _ => None,
        }
    }

    #[inline]
    pub fn take_checkout(&mut self) -> Option<Checkout> {
        match self.take_if(matches!(self, Self::Waiting(_))) {
            Self::Waiting(checkout) => Some(checkout),
            _ => None,
        }
    }

    /// Takes the recovery from wherever it is, and ends a wait.
    #[inline]
    pub fn take_recovery(&mut self) -> Option<Box<Recovery>> {
        match self.take_if(matches!(self, Self::Waiting(_) | Self::Recovering(_))) {
            Self::Waiting(checkout) => checkout.recovery,
            Self::Recovering(recovery) => Some(recovery),
            _ => self.connection_mut()?.take_recovery(),
        }
    }

    fn take_if(&mut self, condition: bool) -> Self {
        if condition { std::mem::take(self) } else { Self::Idle }
    }
}

pub enum Action {
    /// Get a server connection, and answer with `Session::granted` or `Session::refused`.
    Acquire(CheckoutRequest),
    /// Stop waiting for a server connection.
    Withdraw,
    /// The server connection is ready for any other client.
    Release(Box<ServerConnection>),
    Close(CloseReason),
    /// Send a cancel for the server connection, and answer with `Session::cancel_ended`.
    Cancel,
    /// Find out what became of a transaction, and answer with `Session::looked_up` if it `is_looking_up` still.
    LookUp(Box<Inquiry>),
    Notify(Event),
}
