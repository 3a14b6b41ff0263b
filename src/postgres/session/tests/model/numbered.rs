//! The table `numbered`, whose ids come from a sequence that goes back when its WAL is lost.

use crate::postgres::continuity::SynchronousCommit;
use crate::postgres::continuity::tests::model::Server as Wal;

/// How many values past the present one a WAL record covers.
const AHEAD: usize = 2;

#[derive(Default)]
pub struct Sequence {
    latest: usize,
    /// The end of each of its WAL records, and the value that a recovery takes from that record.
    logged: Vec<(u64, usize)>,
}

impl Sequence {
    pub fn draw(&mut self, wal: &mut Wal) -> usize {
        self.latest += 1;
        if self.logged.last().is_none_or(|(_, covered)| *covered < self.latest) {
            wal.vacuum(1);
            self.logged.push((wal.mark(None, SynchronousCommit::On).insert_lsn, self.latest + AHEAD));
        }
        self.latest
    }

    pub fn recover(&mut self, end: u64) {
        self.logged.retain(|(lsn, _)| *lsn <= end);
        self.latest = self.logged.last().map_or(0, |(_, covered)| *covered);
    }
}

/// The answer to riprap's question about the table's columns.
pub fn columns(has_unique_index: bool) -> [Vec<Option<&'static str>>; 2] {
    let id = if has_unique_index {
        "id,9,20,int8,nextval('s'),t,1,2,1,1,t,t"
    } else {
        "id,9,20,int8,nextval('s'),f,1,2,1,1,t,t"
    };
    ["n,9,23,int4,,f,1,,,,,", id].map(|row| row.split(',').map(|field| (!field.is_empty()).then_some(field)).collect())
}
