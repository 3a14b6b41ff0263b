//! Changes to a client's prepared statements that the server has not confirmed yet.

use std::collections::VecDeque;
use std::sync::Arc;

use super::cache::ServerName;
use crate::postgres::session::state::Statement;

const MAX_PENDING: usize = 256;
const MAX_PENDING_BYTES: usize = 4 * 1024 * 1024;

/// A Parse or a Close that has been sent.
pub struct Change {
    pub name: Box<[u8]>,
    /// `None` for a Close.
    pub statement: Option<Arc<Statement>>,
    /// The name that the server is given instead of the client's.
    pub alias: Option<ServerName>,
    /// The number of its request. If it fails, the rest of that request is skipped.
    pub request: u64,
}

#[derive(Default)]
pub struct Pending {
    changes: VecDeque<Change>,
    bytes: usize,
}

impl Pending {
    pub fn push(&mut self, change: Change) {
        self.bytes += change.size();
        self.changes.push_back(change);
    }

    pub fn pop(&mut self) -> Option<Change> {
        self.changes.pop_front().inspect(|change| self.bytes -= change.size())
    }

    pub fn latest(&self, name: &[u8]) -> Option<&Change> {
        self.changes.iter().rfind(|change| *change.name == *name)
    }

    pub fn aliases(&self) -> usize {
        self.changes.iter().filter(|change| change.alias.is_some()).count()
    }

    /// The length of their texts.
    pub fn size(&self) -> usize {
        self.bytes
    }

    pub fn is_full(&self) -> bool {
        self.changes.len() >= MAX_PENDING || self.bytes >= MAX_PENDING_BYTES
    }
}

impl Change {
    fn size(&self) -> usize {
        self.statement.as_deref().map_or(0, Statement::text_size)
    }
}
