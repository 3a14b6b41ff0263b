//! Pausing, reloading and replacing riprap under Postgres clients.

mod pause;
mod reload;
mod replicas;
mod shutdown;

use std::time::Duration;

/// Long enough for a statement that is not being held to be answered.
const QUIET: Duration = Duration::from_millis(300);
