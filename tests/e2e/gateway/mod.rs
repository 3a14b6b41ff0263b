//! What riprap promises while its servers are up.

mod admin;
mod bad_input;
mod cancels;
mod deadlines;
mod keepalive;
mod metrics;
mod overrides;
mod passthrough;
mod pipelines;
mod pool;
mod process_ids;
mod protocol;
mod routes;
mod scram;
mod session_mode;
mod signals;
mod stalls;
mod streaming;
pub mod tls;

/// For [`crate::harness::Riprap::with_setting`], once a test has used up the pool.
const SHORT_WAIT: &str = "connect_timeout = '200ms'";
