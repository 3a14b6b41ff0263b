//! What outlives a connection: the WAL, and what each transaction in it wrote and read.

use super::numbered::Sequence;
use crate::postgres::continuity::tests::model::{Outage, Server as Wal, Transaction};
use crate::postgres::continuity::{Backend, Evidence, Inquiry, Process, Runs, Status, SynchronousCommit};

const LEVEL: SynchronousCommit = SynchronousCommit::On;

#[derive(Default)]
pub struct Storage {
    pub wal: Wal,
    runs: Runs,
    sequence: Sequence,
    /// How many outages there have been. A connection from before the latest is dead.
    pub outages: u32,
    commits: Vec<Committed>,
    /// Writes that committed, and were lost when a lagging standby was promoted.
    pub vanished: Vec<u32>,
}

struct Committed {
    transaction: Transaction,
    work: Work,
}

/// What a transaction has done so far.
#[derive(Default)]
pub struct Work {
    transaction: Option<Transaction>,
    written: Vec<u32>,
    /// The values that its statements gave, by their numbers.
    pub values: Vec<(u32, usize)>,
    /// The ids of its rows in `numbered`.
    pub ids: Vec<usize>,
}

impl Storage {
    pub fn log_in(&mut self) -> Backend {
        self.runs.backend(&self.wal.log_in(LEVEL))
    }

    pub fn write(&mut self, work: &mut Work, number: u32) {
        match work.transaction {
            Some(_) => self.wal.vacuum(1),
            None => work.transaction = Some(self.wal.begin(1)),
        }
        work.written.push(number);
    }

    pub fn commit(&mut self, work: Work) {
        if let Some(transaction) = work.transaction {
            self.wal.commit(transaction, LEVEL);
            self.commits.push(Committed { transaction, work });
        }
    }

    /// The columns of a mark, in the binary format.
    pub fn mark(&mut self, work: &Work) -> Vec<Option<Vec<u8>>> {
        let mark = self.wal.mark(work.transaction, LEVEL);
        let numbers = [mark.xid, Some(mark.insert_lsn), Some(mark.flush_lsn), Some(mark.time as u64)];
        numbers.map(|number| Some(number?.to_be_bytes().to_vec())).into_iter().chain([Some(b"on".to_vec())]).collect()
    }

    /// Gives the transaction an id if it has none, and returns the id in the binary format.
    pub fn assign_id(&mut self, work: &mut Work) -> Vec<u8> {
        work.transaction.get_or_insert_with(|| self.wal.begin(0)).id().to_be_bytes().to_vec()
    }

    pub fn committed(&self) -> Vec<u32> {
        self.commits.iter().flat_map(|commit| commit.work.written.clone()).collect()
    }

    /// The value that statement `number` gave in a transaction that wrote and committed.
    pub fn committed_value(&self, number: u32) -> Option<usize> {
        self.commits.iter().flat_map(|commit| &commit.work.values).find(|it| it.0 == number).map(|it| it.1)
    }

    /// How many of the committed writes are those of clients that riprap does not serve.
    pub fn total(&self) -> usize {
        self.committed().iter().filter(|number| **number == 0).count()
    }

    /// A client that riprap does not serve takes the next id, and perhaps commits.
    pub fn stranger(&mut self, changes_total: bool) {
        let mut work = Work { transaction: Some(self.wal.begin(1)), ..Work::default() };
        work.written.extend(changes_total.then_some(0));
        self.commit(work);
    }

    pub fn draw(&mut self) -> usize {
        self.sequence.draw(&mut self.wal)
    }

    /// Such a client adds a row to `numbered`.
    pub fn stranger_takes_id(&mut self) {
        let work = Work { ids: vec![self.draw()], transaction: Some(self.wal.begin(1)), ..Work::default() };
        self.commit(work);
    }

    pub fn committed_ids(&self) -> Vec<usize> {
        self.commits.iter().flat_map(|commit| commit.work.ids.clone()).collect()
    }

    pub fn suffer(&mut self, outage: Outage) {
        self.wal.suffer(outage);
        self.wal.recovered_to().into_iter().for_each(|end| self.sequence.recover(end));
        self.outages += 1;
        let (kept, lost) = self.commits.drain(..).partition(|commit| self.wal.has_committed(commit.transaction));
        self.commits = kept;
        self.vanished.extend(lost.into_iter().flat_map(|commit: Committed| commit.work.written));
    }

    /// The old backend has always ended by now.
    pub fn evidence(&mut self, inquiry: &Inquiry) -> Evidence {
        let run = self.log_in().run;
        let status = inquiry.commit.and_then(|mark| mark.xid).map_or(Status::Aborted, |id| self.wal.status(id));
        let is_there = |id: &u64| self.wal.status(*id) == Status::Committed;
        let keeps_commits = inquiry.backend.run.commits_to_check(&run).is_some_and(|ids| ids.iter().all(is_there));
        Evidence { run, process: Process::Gone, status, keeps_commits, has_synchronous_standbys: false }
    }
}
