//! A client's connection, from its first byte to its last.

mod access;
mod auth_user;
mod authenticator;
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

use std::sync::Arc;

pub use console::{ConsoleClient, ConsoleGate, ConsolePermit};
pub use shared::{Prepared, SetupError, Shared, ShutdownPhase};

use crate::net::{ClientAddress, PendingLogin, Socket};

/// Serves one connection. `pending` is held until the client has logged in or left.
///
/// Logging in and closing are boxed, so that an idle client's task is no larger than its driver.
pub async fn serve(shared: Arc<Shared>, socket: Socket, address: ClientAddress, pending: PendingLogin) {
    let Some(mut driver) = Box::pin(login::log_in(shared, socket, address, pending)).await else { return };
    std::future::poll_fn(|cx| driver.poll(cx)).await;
    Box::pin(driver.finish()).await;
}
