//! A transaction's id and place in the WAL, which riprap reads after its last write.

use super::SynchronousCommit;
use crate::postgres::wire::Reader;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    /// `None` if the transaction has written nothing.
    pub xid: Option<u64>,
    pub insert_lsn: u64,
    pub flush_lsn: u64,
    /// The server's clock, in microseconds.
    pub time: i64,
    pub synchronous_commit: SynchronousCommit,
}

impl Mark {
    /// A select list. It runs under the client's search path.
    pub const COLUMNS: &str = "pg_catalog.pg_current_xact_id_if_assigned(), pg_catalog.pg_current_wal_insert_lsn(), \
        pg_catalog.pg_current_wal_flush_lsn(), pg_catalog.clock_timestamp(), \
        pg_catalog.current_setting('synchronous_commit')";

    /// The same for a standby, which has no WAL of its own. It shows an id only once it has been promoted.
    pub const COLUMNS_ON_STANDBY: &str = "pg_catalog.pg_current_xact_id_if_assigned(), 0::pg_catalog.int8, \
        0::pg_catalog.int8, pg_catalog.clock_timestamp(), pg_catalog.current_setting('synchronous_commit')";

    /// Reads the [`Self::COLUMNS`] of a row in the binary format.
    pub fn read(row: &mut Reader<'_>) -> Option<Self> {
        let mut next = || row.value()?.map_or(Some(None), |bytes| bytes.try_into().ok().map(Some));
        Some(Self {
            xid: next()?.map(u64::from_be_bytes),
            insert_lsn: u64::from_be_bytes(next()??),
            flush_lsn: u64::from_be_bytes(next()??),
            time: i64::from_be_bytes(next()??),
            synchronous_commit: SynchronousCommit::parse(row.value()??),
        })
    }
}
