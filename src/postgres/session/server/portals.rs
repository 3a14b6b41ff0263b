//! What a client's portals will do when they are executed.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::postgres::session::state::{NAME, facts_size};
use crate::postgres::sql::Facts;
use crate::postgres::wire::{Notice, SqlState};

const MAX_NAMED: usize = 10_000;

#[derive(Clone)]
pub struct Portal {
    pub facts: Facts,
    /// Where its Bind is in the journal.
    pub bound_at: u64,
    /// Statements of riprap's own, which follow each Execute.
    pub additions: Option<Arc<[String]>>,
}

#[derive(Default)]
pub struct Portals {
    unnamed: Option<Portal>,
    named: BTreeMap<Box<[u8]>, Portal>,
    /// The memory of the named ones.
    size: usize,
}

impl Portal {
    fn size(&self) -> usize {
        let additions: usize = self.additions.iter().flat_map(|all| all.iter()).map(String::len).sum();
        NAME + size_of::<Self>() + facts_size(&self.facts) + additions
    }
}

impl Portals {
    pub fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub fn get(&self, name: &[u8]) -> Option<&Portal> {
        if name.is_empty() { self.unnamed.as_ref() } else { self.named.get(name) }
    }

    /// Whether the client may bind a portal called `name`.
    #[inline]
    pub fn admit(&self, name: &[u8]) -> Result<(), Notice> {
        if name.is_empty() || self.named.len() < MAX_NAMED {
            return Ok(());
        }
        let message = format!("riprap allows a transaction at most {MAX_NAMED} open portals");
        Err(Notice::error(SqlState::LIMIT_EXCEEDED, message))
    }

    #[inline]
    pub fn bind(&mut self, name: &[u8], portal: Portal) {
        if name.is_empty() {
            self.unnamed = Some(portal);
        } else {
            self.size += portal.size();
            self.size -= self.named.insert(name.into(), portal).map_or(0, |old| old.size());
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.unnamed = None;
        if !self.named.is_empty() {
            (self.named, self.size) = Default::default();
        }
    }

    #[inline]
    pub fn close(&mut self, name: &[u8]) {
        if name.is_empty() {
            self.unnamed = None;
        } else {
            self.size -= self.named.remove(name).map_or(0, |old| old.size());
        }
    }
}
