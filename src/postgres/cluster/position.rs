//! How far a server has got in the WAL, read with the rights of an ordinary user.

use std::time::Duration;

use crate::postgres::wire::{self, backend::Row};

#[derive(Clone, Debug, Default)]
pub struct Position {
    /// Positions compare only among copies of one database system. Empty if the server denies it.
    pub system: Box<[u8]>,
    /// How far a primary has flushed, or a standby has replayed.
    pub lsn: u64,
    /// Changes whenever a transaction that has written ends.
    pub snapshot: i64,
    /// How far a standby has streamed.
    pub received: u64,
    /// A standby's WAL receiver, which the server shows only once it has connected.
    pub receiver: Option<i32>,
    pub is_paused: bool,
    /// The age of the last commit that a standby has replayed.
    pub last_commit: Option<Duration>,
}

impl Position {
    /// The snapshot is taken before the LSN is read, so the LSN covers its synchronous commits.
    pub(super) const QUERY: &str = "SET LOCAL role = none; \
        SELECT CASE WHEN standby THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END - '0/0', \
        hashtextextended(txid_current_snapshot()::text, 0), pg_last_wal_receive_lsn() - '0/0', \
        (SELECT pid FROM pg_stat_get_wal_receiver()), CASE WHEN standby THEN pg_is_wal_replay_paused() END, \
        (extract(epoch FROM clock_timestamp() - pg_last_xact_replay_timestamp()) * 1000)::int8 \
        FROM pg_is_in_recovery() standby";

    pub(super) fn parse(row: &Row, system: Box<[u8]>) -> Option<Self> {
        let [lsn, snapshot, received, receiver, is_paused, last_commit] = row.as_slice() else { return None };
        Some(Self {
            system,
            lsn: number(lsn)?,
            snapshot: number(snapshot)?,
            received: number(received).unwrap_or(0),
            receiver: number(receiver),
            is_paused: is_paused.as_deref() == Some(b"t"),
            last_commit: number::<i64>(last_commit).map(|millis| Duration::from_millis(millis.max(0).unsigned_abs())),
        })
    }

    pub(super) fn is_of_system(&self, system: &[u8]) -> bool {
        self.system.is_empty() || system.is_empty() || *self.system == *system
    }
}

fn number<T: std::str::FromStr>(value: &Option<Vec<u8>>) -> Option<T> {
    wire::number(value.as_deref()?)
}
