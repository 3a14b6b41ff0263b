//! Sockets and what surrounds them, for any protocol.

pub mod tls;
