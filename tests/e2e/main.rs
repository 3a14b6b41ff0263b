//! Tests that drive the real `riprap` against real servers, a module per topic.

// In a test, a panic is the report.
#![allow(clippy::unwrap_used)]

mod admin;
mod amqp;
mod cli;
mod console;
mod continuity;
mod drift;
mod drivers;
mod evidence;
mod gateway;
mod harness;
mod import;
mod limits;
mod listening;
mod logins;
mod notifications;
mod operations;
mod other_hosts;
mod outages;
mod parsers;
mod recovery;
mod released;
mod rights;
mod routes;
mod security;
mod server_code;
mod sharing;
