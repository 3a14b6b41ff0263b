//! A client's connection, from its first byte to its last.

mod access;
mod auth_user;
mod authenticator;
mod background;
mod console;
mod driver;
mod login;
pub mod own_logins;
mod password;
mod registry;
mod replication;
mod roles;
mod shared;
mod signaller;
mod startup;
mod verifier;
mod waiting;

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Poll, ready};

pub use console::{ConsoleClient, ConsoleGate, ConsolePermit};
use driver::Driver;
pub use shared::{Prepared, SetupError, Shared, ShutdownPhase};

use crate::net::{ClientAddress, PendingLogin, Socket};

/// Each part is boxed and nothing else is kept, so that a client's task has the smallest size that tokio allocates.
enum ClientState<Login, Close> {
    LoggingIn(Pin<Box<Login>>),
    Serving(Box<Driver>),
    Closing(Pin<Box<Close>>),
    Closed,
}

/// Serves one connection. `pending` is held until the client has logged in or left.
pub fn serve(
    shared: Arc<Shared>,
    socket: Socket,
    address: ClientAddress,
    pending: PendingLogin,
) -> impl Future<Output = ()> {
    let mut state = ClientState::LoggingIn(Box::pin(login::log_in(shared, socket, address, pending)));
    std::future::poll_fn(move |cx| {
        loop {
            state = match &mut state {
                ClientState::LoggingIn(login) => {
                    ready!(login.as_mut().poll(cx)).map_or(ClientState::Closed, ClientState::Serving)
                }
                ClientState::Serving(driver) => {
                    ready!(driver.poll(cx));
                    let ClientState::Serving(driver) = mem::replace(&mut state, ClientState::Closed) else { continue };
                    ClientState::Closing(Box::pin(driver.finish()))
                }
                ClientState::Closing(close) => return Pin::as_mut(close).poll(cx),
                ClientState::Closed => return Poll::Ready(()),
            }
        }
    })
}
