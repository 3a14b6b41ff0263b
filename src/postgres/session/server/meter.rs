//! Counts what clients do on one server connection, without a lock or a clock of its own.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use crate::postgres::usage::{Usage, UsageLog, micros};
use crate::postgres::wire::backend::Status;
use crate::postgres::wire::frontend::Message;

/// What has not been taken when it is dropped goes to its log.
#[derive(Default)]
pub struct Meter {
    usage: Usage,
    query_since: Option<Instant>,
    transaction_since: Option<Instant>,
    log: Option<Arc<UsageLog>>,
}

impl Meter {
    pub fn set_log(&mut self, log: Arc<UsageLog>) {
        self.log = Some(log);
    }

    /// A client's `message`, or the first `bytes` of it, has gone to the server.
    #[inline]
    pub fn forwarded(&mut self, message: Message<'_>, bytes: usize, now: Instant) {
        self.received(bytes);
        self.usage.client_parses += u64::from(matches!(message, Message::Parse { name: [_, ..], .. }));
        self.usage.binds += u64::from(matches!(message, Message::Bind { statement: [_, ..], .. }));
        if self.query_since.is_none() && message.asks_for_work() {
            self.query_since = Some(now);
            self.transaction_since.get_or_insert(now);
        }
    }

    #[inline]
    pub fn received(&mut self, bytes: usize) {
        self.usage.received_bytes += bytes as u64;
    }

    #[inline]
    pub fn sent(&mut self, bytes: usize) {
        self.usage.sent_bytes += bytes as u64;
    }

    #[inline]
    pub fn parsed(&mut self, statements: u64) {
        self.usage.server_parses += statements;
    }

    /// A request has ended with `status`. It may have begun with a `BEGIN` that riprap had answered itself, and
    /// others may be in flight behind it.
    #[inline]
    pub fn answered(&mut self, status: Status, has_begin: bool, has_next: bool, now: Instant) {
        let elapsed = |since: Instant| micros(now.saturating_duration_since(since));
        let next = has_next.then_some(now);
        self.sent(status.message().len());
        if let Some(since) = mem::replace(&mut self.query_since, next) {
            self.usage.queries += 1 + u64::from(has_begin);
            self.usage.query_time += elapsed(since);
        }
        if status == Status::Idle
            && let Some(since) = mem::replace(&mut self.transaction_since, next)
        {
            self.usage.transactions += 1;
            self.usage.transaction_time += elapsed(since);
        }
    }

    #[inline]
    pub fn has_finished_transaction(&self) -> bool {
        self.usage.transactions > 0
    }

    /// Leaves the current query and transaction running.
    #[inline]
    pub fn take(&mut self) -> Usage {
        mem::take(&mut self.usage)
    }

    /// Another client gets the connection. A transaction that the last one left open is not counted.
    #[inline]
    pub fn stop(&mut self) {
        (self.query_since, self.transaction_since) = (None, None);
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.log.iter().for_each(|log| log.add(self.usage));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_transaction_includes_its_idle_time_and_pipelined_queries_do_not_overlap() {
        let (log, mut meter, start) = (Arc::<UsageLog>::default(), Meter::default(), Instant::now());
        let (at, query) = (|micros| start + Duration::from_micros(micros), Message::Query { sql: b"" });
        meter.set_log(log.clone());
        meter.forwarded(query, 10, at(0));
        meter.answered(Status::InBlock, true, false, at(5));
        meter.forwarded(query, 10, at(100));
        meter.forwarded(query, 10, at(100));
        meter.answered(Status::Idle, false, true, at(110));
        meter.answered(Status::Idle, false, false, at(130));
        // A lone Sync is no query.
        meter.forwarded(Message::Sync, 5, at(200));
        meter.answered(Status::Idle, false, false, at(210));
        drop(meter);
        let Usage { queries, query_time, transactions, transaction_time, received_bytes, .. } =
            log.take().unwrap().usage;
        assert_eq!([queries, query_time, transactions, transaction_time, received_bytes], [4, 35, 2, 130, 35]);
    }
}
