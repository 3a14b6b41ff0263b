//! Private servers, the `riprap` binary, clients and network faults, for tests to combine.
//!
//! ```ignore
//! let db = Database::shared().await;
//! let riprap = Riprap::start(&db, r#"query_timeout = "1s""#).await;
//! let mut client = db.via(&riprap).wire().await;
//! let reply = client.query("SELECT pg_sleep(60)").await;
//! reply.assert_signal("57014", "transaction", "query_timeout");
//! assert_eq!(client.value("SELECT 1").await, "1");
//! ```

pub mod amqp;
mod balancer;
mod certificate;
mod database;
mod footprints;
pub mod frontend;
mod load;
mod login;
mod namespace;
mod port;
mod postgres;
mod process;
mod procfs;
mod relay;
mod reply;
mod reports;
mod riprap;
mod self_test;
mod service;
mod wait;
mod wire;
pub mod writers;

pub use balancer::Balancer;
pub use certificate::Certificate;
pub use database::Database;
pub use footprints::Footprints;
pub use load::{Load, Progress, soak_length};
pub use login::{Login, Tls};
pub use namespace::Namespace;
pub use port::Port;
pub use postgres::{Postgres, pg_program};
pub use process::{Folder, Process, run};
pub use relay::Relay;
pub use reply::{Message, Reply};
pub use riprap::Riprap;
pub use service::{Post, Service};
pub use wait::{PROGRAM_TIMEOUT, TIMEOUT, eventually, wait_for_backlog, wait_until, within, within_limit};
pub use wire::{BACKEND, Wire};

/// With these settings riprap reports every lost transaction at once, as it does one that it cannot look up or replay.
pub const REPORTING: &str = "resolve_commits = false\nreplay_transactions = false";
