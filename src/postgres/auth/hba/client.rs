//! What the rules are matched against.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::postgres::wire::{Notice, SqlState, text};

/// The roles that a user is or is a member of, directly or not. It may leave out all but the role with the database's name
/// and [`Hba::roles`](super::Hba::roles). An unknown user has none.
pub type Roles = Arc<HashSet<Box<[u8]>>>;

pub struct Client<'a> {
    pub user: &'a [u8],
    /// As the client sent it. `None` for physical replication, which is to no database.
    pub database: Option<&'a [u8]>,
    /// `None` on a Unix socket.
    pub address: Option<IpAddr>,
    pub is_tls: bool,
    pub facts: Facts,
}

/// What takes I/O to learn, and so is looked up only when a rule needs it.
#[derive(Default)]
pub struct Facts {
    /// The name of the client's address, if it has one that resolves back to that address.
    pub host_name: Option<Option<String>>,
    /// The addresses of riprap's host, each with its subnet.
    pub interfaces: Option<Vec<IpNet>>,
    pub roles: Option<Roles>,
}

/// The fact to look up before asking again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Missing {
    HostName(IpAddr),
    Interfaces,
    Roles,
}

impl Client<'_> {
    pub(super) fn is_member_of(&self, role: &[u8]) -> Result<bool, Missing> {
        Ok(self.facts.roles.as_ref().ok_or(Missing::Roles)?.contains(role))
    }

    /// Postgres's error for a client that no rule matches.
    pub fn unmatched(&self) -> Notice {
        self.refusal(["no pg_hba.conf entry for", "no pg_hba.conf entry for replication connection from"])
    }

    /// Postgres's error for a client that a `reject` rule matches.
    pub fn rejected(&self) -> Notice {
        self.refusal(["pg_hba.conf rejects connection for", "pg_hba.conf rejects replication connection for"])
    }

    fn refusal(&self, [ordinary, replication]: [&str; 2]) -> Notice {
        let host = self.address.map_or("[local]".to_owned(), |address| address.to_string());
        let who = format!("host \"{host}\", user \"{}\"", text(self.user));
        let encryption = if self.is_tls { "SSL encryption" } else { "no encryption" };
        let message = match self.database {
            Some(database) => format!("{ordinary} {who}, database \"{}\", {encryption}", text(database)),
            None => format!("{replication} {who}, {encryption}"),
        };
        Notice::fatal(SqlState::INVALID_AUTHORIZATION, message)
    }
}

/// Whether any of `answers` is true. A fact is missing only if the answer depends on it.
pub(super) fn any(answers: impl IntoIterator<Item = Result<bool, Missing>>) -> Result<bool, Missing> {
    let mut outcome = Ok(false);
    for answer in answers {
        if answer == Ok(true) {
            return answer;
        }
        outcome = outcome.and(answer);
    }
    outcome
}
