//! The Postgres gateway.

pub mod sql;
