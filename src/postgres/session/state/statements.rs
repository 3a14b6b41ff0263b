//! A client's prepared statements by name.

use std::collections::HashMap;
use std::sync::Arc;

use super::size::NAME;
use super::statement::{Statement, unreadable};
use crate::postgres::sql::{Dialect, Facts};
use crate::postgres::wire::{Notice, SqlState};

const MAX_NAMED: usize = 10_000;
const MAX_NAMED_BYTES: usize = 64 * 1024 * 1024;
/// A table of this capacity is not worth shrinking.
const SMALL_TABLE: usize = 32;

/// A statement, and the size that is counted for it.
type Counted = (Arc<Statement>, usize);

/// A name, and the statement that had it.
type Replaced = (Box<[u8]>, Option<Arc<Statement>>);

#[derive(Clone, Default)]
pub struct Statements {
    unnamed: Option<Arc<Statement>>,
    named: Option<Box<Named>>,
    is_recording: bool,
}

#[derive(Clone, Default)]
struct Named {
    by_name: HashMap<Box<[u8]>, Counted>,
    bytes: usize,
    size: usize,
    verbatim: usize,
    /// While recording: what each changed name meant before, oldest change first, and the memory of that.
    replaced: Vec<Replaced>,
    replaced_size: usize,
}

impl Statements {
    pub fn get(&self, name: &[u8]) -> Option<&Arc<Statement>> {
        if name.is_empty() { self.unnamed.as_ref() } else { self.named.as_ref()?.by_name.get(name).map(|it| &it.0) }
    }

    pub fn set(&mut self, name: &[u8], statement: Option<Arc<Statement>>) {
        if name.is_empty() {
            self.unnamed = statement;
            return;
        }
        if self.is_recording {
            let (old, named) = (self.get(name).cloned(), self.named.get_or_insert_default());
            named.replaced_size += NAME + old.as_deref().map_or(0, Statement::size);
            named.replaced.push((name.into(), old));
        }
        self.set_named(name, statement);
    }

    fn set_named(&mut self, name: &[u8], statement: Option<Arc<Statement>>) {
        let named = self.named.get_or_insert_default();
        if let Some((old, size)) = named.by_name.remove(name) {
            named.bytes -= old.text_size();
            named.size -= size;
            named.verbatim -= usize::from(old.verbatim);
        }
        if let Some(new) = statement {
            let size = new.size();
            named.bytes += new.text_size();
            named.size += size;
            named.verbatim += usize::from(new.verbatim);
            named.by_name.insert(name.into(), (new, size));
        } else if named.by_name.capacity() > 4 * named.by_name.len() + SMALL_TABLE {
            named.by_name.shrink_to(2 * named.by_name.len());
        }
    }

    /// The memory that they hold.
    #[inline]
    pub fn size(&self) -> usize {
        self.unnamed.as_deref().map_or(0, Statement::size)
            + self.named.as_ref().map_or(0, |named| named.size + named.replaced_size)
    }

    /// Counts a statement again, because it has got its shape.
    #[inline]
    pub fn recount(&mut self, name: &[u8]) {
        if !name.is_empty() {
            self.set_named(name, self.get(name).cloned());
        }
    }

    /// Scans every statement again. One whose text was not kept may now do anything.
    pub fn rescan(&mut self, scan: impl Fn(&[u8], Dialect) -> Facts) {
        let named = self.named.iter_mut().flat_map(|named| named.by_name.values_mut().map(|it| &mut it.0));
        for statement in named.chain(&mut self.unnamed) {
            let facts = match &statement.sql {
                Some(sql) => scan(sql, statement.dialect),
                None => unreadable(statement.facts.clone()),
            };
            if facts != statement.facts {
                Arc::make_mut(statement).facts = facts;
            }
        }
        if let Some(named) = &mut self.named {
            named.by_name.values_mut().for_each(|(statement, size)| *size = statement.size());
            named.size = named.by_name.values().map(|(_, size)| size).sum();
        }
    }

    pub fn deallocate_all(&mut self) {
        let names: Vec<_> = self.named.iter().flat_map(|named| named.by_name.keys().cloned()).collect();
        if self.is_recording { names.iter().for_each(|name| self.set(name, None)) } else { self.named = None }
    }

    /// Keeps track of changes from now on, so that they can be undone for a replay.
    #[inline]
    pub fn record(&mut self) {
        self.is_recording = true;
    }

    #[inline]
    pub fn stop_recording(&mut self) {
        self.is_recording = false;
        if let Some(named) = self.named.as_mut().filter(|named| !named.replaced.is_empty()) {
            (named.replaced, named.replaced_size) = Default::default();
        }
    }

    /// The statements as they were when the recording began, with this `unnamed` one.
    pub fn rewound(&self, unnamed: Option<Arc<Statement>>) -> Self {
        let mut earlier = Self { unnamed, ..self.clone() };
        earlier.stop_recording();
        for (name, statement) in self.named.iter().flat_map(|named| named.replaced.iter().rev()) {
            earlier.set_named(name, statement.clone());
        }
        earlier
    }

    /// Whether a named statement is on a server under its own name, which no other client may find.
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
