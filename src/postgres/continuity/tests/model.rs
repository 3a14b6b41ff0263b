//! A server's WAL, through crashes, restarts and promotions that lose its end and give its ids out again.

use crate::postgres::continuity::{Mark, Reading, Start, Status, SynchronousCommit};

/// In microseconds. The evidence rests on no recovery being quicker.
const RECOVERY: i64 = 50_001;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outage {
    Crash,
    BackendCrash,
    Restart,
    Promotion,
}

/// Unlike its id, its `serial` is never given out again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transaction {
    serial: u32,
    id: u64,
}

impl Transaction {
    pub fn id(self) -> u64 {
        self.id
    }
}

#[derive(Clone, Copy, Default)]
struct Record {
    end: u64,
    blocks: u64,
    transaction: Option<Transaction>,
    /// The time in a commit record.
    commits_at: Option<i64>,
    is_checkpoint: bool,
}

pub struct Server {
    wal: Vec<Record>,
    /// How many records are on disk, and how many of those the standby has.
    flushed: usize,
    shipped: usize,
    start: Start,
    now: i64,
    next: Transaction,
}

impl Default for Server {
    fn default() -> Self {
        Self::new()
    }
}

impl Server {
    pub fn new() -> Self {
        let start = Start { timeline: 1, stats_reset: Some(0), ..Start::default() };
        let next = Transaction { serial: 0, id: 100 };
        let mut server = Self { wal: Vec::new(), flushed: 0, shipped: 1, start, now: 1, next };
        server.checkpoint();
        server
    }

    pub fn pass(&mut self, time: i64) {
        self.now += time;
    }

    pub fn begin(&mut self, blocks: u64) -> Transaction {
        let transaction = self.next;
        self.next = Transaction { serial: transaction.serial + 1, id: transaction.id + 1 };
        self.append(24 + 8 * blocks, Record { blocks, transaction: Some(transaction), ..Record::default() });
        transaction
    }

    pub fn commit(&mut self, transaction: Transaction, level: SynchronousCommit) {
        self.append(34, Record { transaction: Some(transaction), commits_at: Some(self.now), ..Record::default() });
        if level.waits_for_disk() {
            self.flush(usize::MAX);
        }
    }

    /// Writes WAL that belongs to no transaction.
    pub fn vacuum(&mut self, blocks: u64) {
        self.append(24 + 8 * blocks, Record { blocks, ..Record::default() });
    }

    pub fn checkpoint(&mut self) {
        self.append(114, Record { is_checkpoint: true, ..Record::default() });
        self.flush(usize::MAX);
    }

    pub fn flush(&mut self, records: usize) {
        self.flushed = self.flushed.saturating_add(records).min(self.wal.len());
    }

    pub fn ship(&mut self, records: usize) {
        self.shipped = self.shipped.saturating_add(records).min(self.flushed);
    }

    pub fn suffer(&mut self, outage: Outage) {
        let Start { timeline, started, stats_reset, .. } = self.start;
        self.now += RECOVERY;
        self.start = Start { timeline, started: self.now, stats_reset: Some(self.now), ..Start::default() };
        match outage {
            Outage::Restart => self.start.stats_reset = stats_reset,
            Outage::Crash | Outage::BackendCrash => {
                self.recover(self.flushed);
                let replayed = self.wal.iter().rev().take_while(|record| !record.is_checkpoint);
                self.start.recovered_blocks = replayed.map(|record| record.blocks).sum();
                if outage == Outage::BackendCrash {
                    self.start.started = started;
                }
            }
            Outage::Promotion => {
                self.recover(self.shipped);
                let replayed_until = self.wal.iter().rev().find_map(|record| record.commits_at);
                self.start = Start {
                    timeline: timeline + 1,
                    started: -self.now,
                    is_promoted: true,
                    replayed_until,
                    ..self.start
                };
            }
        }
        self.checkpoint();
    }

    pub fn mark(&mut self, transaction: Option<Transaction>, synchronous_commit: SynchronousCommit) -> Mark {
        self.now += 1;
        let (insert_lsn, flush_lsn) = (self.end(), self.wal[self.flushed - 1].end);
        Mark { xid: transaction.map(|it| it.id), insert_lsn, flush_lsn, time: self.now, synchronous_commit }
    }

    pub fn log_in(&mut self, level: SynchronousCommit) -> Reading {
        let mark = self.mark(None, level);
        Reading { start: Start { flush_lsn: mark.flush_lsn, ..self.start }, mark, ..Reading::default() }
    }

    pub fn recovered_to(&self) -> Option<u64> {
        self.start.recovered_to
    }

    pub fn status(&self, id: u64) -> Status {
        match self.commits().any(|it| it.id == id) {
            true => Status::Committed,
            false if id < self.next.id => Status::Aborted,
            false => Status::Unfinished,
        }
    }

    pub fn has_committed(&self, transaction: Transaction) -> bool {
        self.commits().any(|it| it == transaction)
    }

    fn commits(&self) -> impl Iterator<Item = Transaction> {
        self.wal.iter().filter_map(|record| record.commits_at.and(record.transaction))
    }

    fn recover(&mut self, records: usize) {
        self.wal.truncate(records);
        self.start.recovered_to = Some(self.end());
        self.next.id = self.wal.iter().filter_map(|record| Some(record.transaction?.id + 1)).max().unwrap_or(100);
    }

    fn append(&mut self, length: u64, record: Record) {
        self.now += 1;
        self.wal.push(Record { end: self.end() + length, ..record });
    }

    fn end(&self) -> u64 {
        self.wal.last().map_or(0, |record| record.end)
    }
}
