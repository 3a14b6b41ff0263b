//! The start of the statement that a client last sent on a server connection, for the list of clients.

use std::time::Instant;

use crate::postgres::session::activity::{MAX_SHOWN, show};
use crate::postgres::sql::Dialect;

/// Its buffer stays with the connection, so a statement costs one short copy.
#[derive(Default)]
pub struct LatestSql {
    text: Vec<u8>,
    dialect: Dialect,
    sent_at: Option<Instant>,
}

impl LatestSql {
    #[inline]
    pub fn set(&mut self, sql: &[u8], dialect: Dialect, now: Instant) {
        self.text.clear();
        // One byte more tells that it was cut off.
        self.text.extend_from_slice(sql.get(..=MAX_SHOWN).unwrap_or(sql));
        (self.dialect, self.sent_at) = (dialect, Some(now));
    }

    #[inline]
    pub fn clear(&mut self) {
        self.sent_at = None;
    }

    pub fn sent_at(&self) -> Option<Instant> {
        self.sent_at
    }

    pub fn show(&self) -> Option<String> {
        self.sent_at.and_then(|_| show(&self.text, self.dialect))
    }
}
