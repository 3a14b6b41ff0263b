//! The Postgres gateway. Each module imports only those below it here.
//!
//! | Module | Job |
//! |---|---|
//! | `gateway` | Accepts clients, and pauses, reloads and drains them |
//! | `client` | Owns a client's socket: logs it in, then drives its session |
//! | `pool` | Hands out server connections within the caps, and checks logins |
//! | `cluster` | Dials the right server, and knows when there is none |
//! | `session` | The state machine that decides everything about a client's messages |
//! | `catalog`, `defaults`, `notifications` | What the server's own code may do, what a login sets, who listens to what |
//! | `memory` | Counts what clients make riprap hold, and picks those that must end |
//! | `usage` | Counts queries, transactions and bytes for each pool |
//! | `continuity` | What proves whether a lost transaction has committed |
//! | `auth`, `signal`, `sql`, `wire` | Passwords, transient errors, the SQL lexer, the protocol |

pub mod auth;
pub mod catalog;
mod client;
mod cluster;
pub mod continuity;
pub mod defaults;
mod gateway;
pub mod memory;
pub mod notifications;
mod pool;
pub mod session;
pub mod signal;
pub mod sql;
pub mod usage;
pub mod wire;

pub use client::{ConsoleClient, ConsoleGate, ConsolePermit};
pub use gateway::{Gateway, Prepared, SetupError, Status};
pub use pool::{ClusterReport, DatabaseUsage, PoolReport, ServerReport};
