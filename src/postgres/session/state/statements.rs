//! A client's prepared statements by name, and the changes to them that the server has yet to confirm.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::{ServerName, Statement};
use crate::postgres::sql::{self, PinOn};
use crate::postgres::wire::{Notice, SqlState};

const MAX_NAMED: usize = 10_000;
const MAX_NAMED_BYTES: usize = 64 * 1024 * 1024;
const MAX_PENDING: usize = 256;
const MAX_PENDING_BYTES: usize = 4 * 1024 * 1024;

#[derive(Default)]
pub struct Statements {
    unnamed: Option<Arc<Statement>>,
    named: Option<Box<Named>>,
}

#[derive(Default)]
struct Named {
    by_name: HashMap<Box<[u8]>, Arc<Statement>>,
    bytes: usize,
    verbatim: usize,
}

impl Statements {
    pub fn get(&self, name: &[u8]) -> Option<&Arc<Statement>> {
        if name.is_empty() { self.unnamed.as_ref() } else { self.named.as_ref()?.by_name.get(name) }
    }

    pub fn set(&mut self, name: &[u8], statement: Option<Arc<Statement>>) {
        if name.is_empty() {
            self.unnamed = statement;
            return;
        }
        let named = self.named.get_or_insert_default();
        if let Some(old) = named.by_name.remove(name) {
            named.bytes -= old.size();
            named.verbatim -= usize::from(old.verbatim);
        }
        if let Some(new) = statement {
            named.bytes += new.size();
            named.verbatim += usize::from(new.verbatim);
            named.by_name.insert(name.into(), new);
        }
    }

    /// Finds their facts again, now that other functions pin.
    pub fn reread(&mut self, pin_on: &PinOn) {
        let named = self.named.iter_mut().flat_map(|named| named.by_name.values_mut());
        for statement in named.chain(&mut self.unnamed) {
            if let Some(facts) = statement.sql.as_deref().map(|text| sql::scan(text, statement.dialect, pin_on)) {
                Arc::make_mut(statement).facts = facts;
            }
        }
    }

    pub fn deallocate_all(&mut self) {
        self.named = None;
    }

    /// Whether a named one is on a server under its own name, which no other client may find.
    pub fn any_verbatim(&self) -> bool {
        self.named.as_ref().is_some_and(|named| named.verbatim > 0)
    }

    /// Whether the client may prepare a statement called `name`, which may be `taken`.
    pub fn admit(&self, name: &[u8], taken: bool) -> Result<(), Notice> {
        let is_full = |named: &Named| named.by_name.len() >= MAX_NAMED || named.bytes >= MAX_NAMED_BYTES;
        if name.is_empty() {
            Ok(())
        } else if taken {
            let message = [b"prepared statement \"", name, b"\" already exists"].concat();
            Err(Notice::error(SqlState::DUPLICATE_STATEMENT, message))
        } else if self.named.as_deref().is_some_and(is_full) {
            let megabytes = MAX_NAMED_BYTES >> 20;
            let message =
                format!("riprap keeps at most {MAX_NAMED} prepared statements, or {megabytes} MiB, for one client");
            Err(Notice::error(SqlState::LIMIT_EXCEEDED, message).with(Notice::HINT, "Close some of them."))
        } else {
            Ok(())
        }
    }
}

/// A Parse or a Close that is on its way.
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

    pub fn is_full(&self) -> bool {
        self.changes.len() >= MAX_PENDING || self.bytes >= MAX_PENDING_BYTES
    }
}

impl Change {
    fn size(&self) -> usize {
        self.statement.as_deref().map_or(0, Statement::size)
    }
}
