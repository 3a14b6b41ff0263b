//! Both sides of SCRAM-SHA-256 (RFC 5802, RFC 7677) as Postgres speaks it, without I/O.
//!
//! A client's proof reveals its [`Keys`] to whoever holds the [`Verifier`]. That is how riprap
//! logs in to the server without ever learning the password.

mod binding;
mod client;
mod keys;
mod message;
mod saslprep;
mod server;
#[cfg(test)]
mod tests;

pub use binding::Binding;
pub use client::{Attempt, ClientSecret, MAX_ITERATIONS, Proof};
pub use keys::{Keys, Verifier, salt_for};
pub use message::ScramError;
pub use server::{Challenge, Choice};
