//! riprap's insides, exposed only for its tests, benchmarks and fuzz targets.
#![doc(hidden)]

pub mod admin;
pub mod amqp;
pub mod cli;
pub mod config;
pub mod console;
mod escape;
pub mod forward;
pub mod health;
pub mod import;
pub mod net;
pub mod postgres;
pub mod recovery;
pub mod replica;
pub mod resilience;
#[cfg(test)]
mod seeds;
