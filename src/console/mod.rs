//! The SQL console: PgBouncer's admin database, for psql, drivers and exporters.
//!
//! The Postgres gateway logs a client in and hands it over. [`session`] speaks the protocol through pgwire, [`command`]
//! parses what the client sends, and [`execute`] answers from [`show`] or runs an operator's command.

mod command;
mod error;
mod execute;
mod lexer;
mod parameters;
mod prepared;
mod session;
mod show;
mod table;

use std::convert::Infallible;
use std::sync::Arc;

use crate::replica::Replica;

pub async fn serve(replica: Arc<Replica>) -> Infallible {
    while let Some(gateway) = replica.postgres()
        && let Some(client) = gateway.console().accept().await
    {
        tokio::spawn(session::run(client, execute::Executor::new(replica.clone(), gateway.clone())));
    }
    std::future::pending().await
}
