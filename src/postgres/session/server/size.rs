//! How much memory a server connection holds, for its client or in its pool.

use super::ServerConnection;
use crate::postgres::memory::{Account, Reservation, Use};

/// What any connection in a pool may hold without counting. The pools' caps bound the sum.
const FREE_WHILE_IDLE: usize = 64 * 1024;

impl ServerConnection {
    /// Its settings are left out, since they are its client's.
    #[inline]
    pub(in crate::postgres::session) fn size(&self) -> usize {
        self.pipeline.size() + self.reader.size() + self.statements.size() + self.dirty.size()
    }

    /// Counts what the client leaves on it, which may outlive that client. Says whether there is room to keep it.
    #[inline]
    pub(in crate::postgres::session) fn reserve_for_pool(&mut self, account: &Account) -> bool {
        let size = self.state.settings.size() + self.state.reported.frames().len() + self.statements.idle_size();
        size <= FREE_WHILE_IDLE
            || self.reservation.insert(Reservation::new(account.budget(), Use::IdleConnection)).grow(size)
    }

    /// Whether the server will finish something for the client without hearing from it again.
    pub(in crate::postgres::session) fn is_answer_due(&self) -> bool {
        let has_request = self.pipeline.requests().front().is_some_and(|request| request.is_closed);
        (has_request && !self.is_copying()) || self.pipeline.withheld().is_some() || self.is_streaming_to_client()
    }
}
