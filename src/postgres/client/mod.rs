//! A client's connection, from its first byte to its last.

mod driver;
mod exchange;
mod login;
mod lookup;
mod opening;
mod replication;
mod roster;
mod shared;
mod waiting;

use std::net::IpAddr;
use std::sync::Arc;

use driver::Driver;
pub use shared::{Rules, Shared, Stage};
use tokio::net::TcpStream;

use crate::net::Stranger;

/// Serves one connection. `stranger` is held until it is logged in or gone.
///
/// The brief steps are boxed, so that an idle client's task is no larger than its driver.
pub async fn serve(shared: Arc<Shared>, socket: TcpStream, address: IpAddr, stranger: Stranger) {
    let Some(mut driver) = Box::pin(login::log_in(shared, socket, address, stranger)).await else {
        return;
    };
    std::future::poll_fn(|cx| driver.poll(cx)).await;
    let (stream, last_words) = driver.finish();
    Box::pin(stream.farewell(last_words)).await;
}
