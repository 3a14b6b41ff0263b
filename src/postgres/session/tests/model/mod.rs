//! A small Postgres: the protocol's rules, and a record of what really ran and committed.

mod protocol;
mod sql;

pub use protocol::Server;

/// A statement is known by the number in it. Its thousands say which client wrote it.
pub fn number(sql: &str) -> Option<u32> {
    let mut words = sql.split(|letter: char| !letter.is_ascii_digit());
    words.find_map(|word| word.parse().ok())
}

/// What all connections of one server share.
#[derive(Default)]
pub struct Database {
    pub ran: Vec<u32>,
    pub committed: Vec<u32>,
    /// `BEGIN READ WRITE` fails.
    pub is_standby: bool,
    /// The catalog does not admit that `f()` writes.
    pub hides_writes: bool,
}
