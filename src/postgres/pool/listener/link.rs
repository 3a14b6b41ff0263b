//! The listening connection's socket, and its share of the pool.

use std::time::{Duration, Instant};

use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::net::{Stream, within};
use crate::postgres::cluster::{Connection, DialError, Exchange};
use crate::postgres::pool::lease_request::LeaseRequest;
use crate::postgres::pool::scheduler::Pooled;
use crate::postgres::pool::{Lease, Pool, ServerSocket};
use crate::postgres::session::{CloseReason, PinSlot};
use crate::postgres::wire::{frontend, number};

/// Overrides what a role's defaults may set. With `SQL_ASCII` the server converts no text in either direction.
const SETTINGS: &str = "SET statement_timeout = 0; SET lock_timeout = 0; SET idle_in_transaction_session_timeout = 0; \
    SET client_encoding = 'SQL_ASCII'; SET client_min_messages = error; SET application_name = 'riprap listener'; \
    SHOW server_version_num";
/// Timeouts that end a session, each with the first version that has it.
const NEWER_TIMEOUTS: [(&str, u32); 2] = [("idle_session_timeout", 140_000), ("transaction_timeout", 170_000)];

pub(super) struct Link {
    socket: Socket,
    opened: Instant,
    _pin: PinSlot,
}

enum Socket {
    /// The guard is declared first, so that it is dropped first.
    Pooled { idle_guard: TaskTrackerToken, socket: Box<ServerSocket> },
    /// It takes the place of the next connection that the pool has free.
    BeyondCap { connection: Box<Connection>, request: LeaseRequest },
}

impl Link {
    pub fn pooled(lease: Lease, pool: &Pool, pin: PinSlot) -> Self {
        let opened = lease.opened();
        Self { socket: Socket::Pooled { idle_guard: pool.idle_guard(), socket: lease.socket }, opened, _pin: pin }
    }

    pub fn beyond_cap(connection: Box<Connection>, request: LeaseRequest, pin: PinSlot) -> Self {
        Self { opened: connection.opened, socket: Socket::BeyondCap { connection, request }, _pin: pin }
    }

    pub fn opened(&self) -> Instant {
        self.opened
    }

    pub fn stream(&mut self) -> &mut Stream {
        match &mut self.socket {
            Socket::Pooled { socket, .. } => &mut socket.stream,
            Socket::BeyondCap { connection, .. } => &mut connection.stream,
        }
    }

    /// Drops whatever earlier clients left in the session. `None` if the server does not answer in time.
    pub async fn set_up(&mut self, timeout: Duration) -> Option<Result<(), DialError>> {
        let mut exchange = Exchange::new(self.stream());
        let set_up = async {
            // The last client's timeout may be too short for the reset, or even for this, which changes nothing else.
            for sql in ["SET statement_timeout = 0", "DISCARD ALL", SETTINGS] {
                frontend::query(&mut exchange.out, sql.as_bytes());
            }
            let _ = exchange.answer().await?;
            exchange.answer().await?.map_err(DialError::Refused)?;
            let rows = exchange.answer().await?.map_err(DialError::Refused)?;
            let version = rows.into_iter().flatten().flatten().find_map(|value| number::<u32>(&value));
            let known = NEWER_TIMEOUTS.iter().filter(|(_, since)| Some(*since) <= version);
            let sql: String = known.map(|(name, _)| format!("SET {name} = 0;")).collect();
            frontend::query(&mut exchange.out, sql.as_bytes());
            exchange.answer().await?.map_err(DialError::Refused)?;
            exchange.end()
        };
        within(Some(timeout), set_up).await
    }

    /// If the connection is beyond the cap and the pool has granted another, closes that one and takes its place.
    pub fn join_pool(&mut self, pool: &Pool, now: Instant) {
        let Socket::BeyondCap { connection, request } = &mut self.socket else { return };
        let Some(Ok(Lease { mut socket, .. })) = request.poll(now) else { return };
        socket.swap(connection);
        let pooled = Socket::Pooled { idle_guard: pool.idle_guard(), socket };
        if let Socket::BeyondCap { connection: granted, .. } = std::mem::replace(&mut self.socket, pooled) {
            granted.spawn_close();
        }
    }

    pub fn close(self, pool: &Pool, reason: CloseReason) {
        match (self.socket, reason) {
            (Socket::Pooled { idle_guard, socket }, reason) => {
                drop(idle_guard);
                socket.close(reason);
            }
            (Socket::BeyondCap { .. }, CloseReason::Lost(last_error)) => {
                pool.pools.hung_up(last_error.as_ref(), Instant::now())
            }
            (Socket::BeyondCap { .. }, CloseReason::Silent) => pool.pools.went_silent(),
            (Socket::BeyondCap { connection, .. }, _) => connection.spawn_close(),
        }
    }
}
