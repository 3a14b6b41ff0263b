//! The Postgres gateway.

pub mod auth;
pub mod sql;
