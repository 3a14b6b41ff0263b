//! Where a pool's connections lead on the server, which its route may make differ from what its clients ask for.

use super::PoolKey;
use crate::config::Route;
use crate::postgres::wire::{Notice, SqlState, text};

/// A reload that changes it gives the clients another pool, which has none of the old connections.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    user: Box<[u8]>,
    database: Box<[u8]>,
    is_refused: bool,
}

impl Destination {
    pub fn new(key: &PoolKey, route: &Route) -> Self {
        let (user, database) = (route.user_on_server(&key.user), route.database_on_server(&key.database));
        Self { user: user.into(), database: database.into(), is_refused: route.is_refused }
    }

    pub fn user(&self) -> &[u8] {
        &self.user
    }

    pub fn database(&self) -> &[u8] {
        &self.database
    }

    /// The error for every client of `key`, if it needs a route and has none.
    pub fn refusal(&self, key: &PoolKey) -> Option<Notice> {
        self.is_refused.then(|| {
            let message = format!("no such database: riprap has no route to \"{}\" for this user", text(&key.database));
            Notice::fatal(SqlState::UNKNOWN_DATABASE, message)
        })
    }

    /// Whether a login that was checked for `other` says anything about this.
    pub fn has_logins_of(&self, other: &Self) -> bool {
        self.user == other.user && !self.is_refused
    }
}
