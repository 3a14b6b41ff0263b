//! What a login finds out about its server's run and its own backend, with the rights of an ordinary user.

use super::{Mark, Start, SynchronousCommit};
use crate::postgres::wire::backend::Row;

/// A mark runs under whichever role the client has set, so every role needs these.
const MARK_FUNCTIONS: &str = "pg_current_xact_id_if_assigned(),pg_current_wal_insert_lsn(),\
    pg_current_wal_flush_lsn(),clock_timestamp(),current_setting(text)";
const STANDBY_MARK_FUNCTIONS: &str = "pg_current_xact_id_if_assigned(),pg_is_in_recovery(),clock_timestamp(),\
    current_setting(text)";
const LOOK_UP_FUNCTIONS: &str = "pg_xact_status(xid8),pg_current_snapshot(),pg_snapshot_xmax(pg_snapshot)";
const RECOVERED_BLOCKS: &str =
    "(SELECT prefetch + hit + skip_init + skip_new + skip_fpw + skip_rep FROM pg_stat_get_recovery_prefetch())";

#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub start: Start,
    pub mark: Mark,
    pub pid: i32,
    pub backend_started: i64,
    pub has_synchronous_standbys: bool,
    pub default_isolation_holds_snapshot: bool,
    pub is_standby: bool,
}

impl Reading {
    /// The query for a server of this major `version`, or an empty one if that is too old. It gives an error or no row
    /// where a mark or a look-up would fail.
    pub fn query(version: u32) -> String {
        let (terminate, blocks) = match version {
            ..13 => return String::new(),
            13 => ("int", "0"),
            14 => ("int, int8", "0"),
            15.. => ("int, int8", RECOVERED_BLOCKS),
        };
        let [started, replayed_until, stats_reset, now, backend_started] = [
            "pg_postmaster_start_time()",
            "pg_last_xact_replay_timestamp()",
            "pg_stat_get_bgwriter_stat_reset_time()",
            "clock_timestamp()",
            "backend_start",
        ]
        .map(Self::time);
        format!(
            "SET LOCAL role = none; \
            SELECT (SELECT system_identifier FROM pg_control_system()), left(pg_walfile_name(pg_current_wal_lsn()), 8), \
            {started}, pg_last_wal_replay_lsn() - '0/0', {blocks}, pg_last_wal_receive_lsn() IS NOT NULL, \
            {replayed_until}, {stats_reset}, \
            pg_current_wal_insert_lsn() - '0/0', pg_current_wal_flush_lsn() - '0/0', {now}, \
            current_setting('synchronous_commit'), current_setting('synchronous_standby_names') <> '', \
            current_setting('default_transaction_isolation') IN ('repeatable read', 'serializable'), \
            pid, {backend_started} FROM pg_stat_get_activity(pg_backend_pid()) \
            WHERE NOT pg_is_in_recovery() AND pg_current_xact_id_if_assigned() IS NULL \
            AND has_schema_privilege('public', 'pg_catalog', 'USAGE') \
            AND has_function_privilege('pg_terminate_backend({terminate})', 'EXECUTE') \
            AND true = ALL (SELECT has_function_privilege(unnest('{{{LOOK_UP_FUNCTIONS}}}'::text[]), 'EXECUTE')) \
            AND true = ALL (SELECT has_function_privilege('public', unnest('{{{MARK_FUNCTIONS}}}'::text[]), 'EXECUTE'))"
        )
    }

    /// As [`Self::query`], for a standby. It has nothing to look up, and gives 0 for its timeline.
    pub fn query_on_standby(version: u32) -> String {
        if version < 13 {
            return String::new();
        }
        let [started, now, backend_started] =
            ["pg_postmaster_start_time()", "clock_timestamp()", "backend_start"].map(Self::time);
        format!(
            "SET LOCAL role = none; SELECT 0, 0, {started}, NULL, 0, false, NULL, NULL, 0, 0, {now}, 'off', false, \
            current_setting('default_transaction_isolation') IN ('repeatable read', 'serializable'), \
            pid, {backend_started} FROM pg_stat_get_activity(pg_backend_pid()) \
            WHERE pg_is_in_recovery() AND has_schema_privilege('public', 'pg_catalog', 'USAGE') AND true = ALL \
            (SELECT has_function_privilege('public', unnest('{{{STANDBY_MARK_FUNCTIONS}}}'::text[]), 'EXECUTE'))"
        )
    }

    /// SQL for a timestamp as 16 hexadecimal digits, which no setting changes.
    pub fn time(expression: &str) -> String {
        format!("encode(timestamptz_send({expression}), 'hex')")
    }

    /// `pid` is the one that the login announced. A pooler announces its own, and may change the backend at any time.
    pub fn parse(row: &Row, pid: i32) -> Option<Self> {
        let mut row = Columns(row.iter());
        let (system, timeline) = (row.number()?, u32::from_str_radix(row.text()?, 16).ok()?);
        let (started, recovered_to, recovered_blocks) = (row.time()?, row.number(), row.number()?);
        let (has_streamed, replayed_until, stats_reset) = (row.flag()?, row.time(), row.time());
        let (insert_lsn, flush_lsn, time) = (row.number()?, row.number()?, row.time()?);
        let synchronous_commit = SynchronousCommit::parse(row.text()?.as_bytes());
        let is_promoted = has_streamed || replayed_until.is_some();
        Some(Self {
            start: Start {
                system,
                timeline,
                started,
                recovered_to,
                recovered_blocks,
                is_promoted,
                replayed_until,
                stats_reset,
                flush_lsn,
            },
            mark: Mark { xid: None, insert_lsn, flush_lsn, time, synchronous_commit },
            has_synchronous_standbys: row.flag()?,
            default_isolation_holds_snapshot: row.flag()?,
            pid: row.number().filter(|own| *own == pid)?,
            backend_started: row.time()?,
            is_standby: timeline == 0,
        })
    }
}

/// Each method takes the next column, and gives `None` for a NULL.
struct Columns<'a>(std::slice::Iter<'a, Option<Vec<u8>>>);

impl<'a> Columns<'a> {
    fn text(&mut self) -> Option<&'a str> {
        str::from_utf8(self.0.next()?.as_deref()?).ok()
    }

    fn number<T: std::str::FromStr>(&mut self) -> Option<T> {
        self.text()?.parse().ok()
    }

    fn time(&mut self) -> Option<i64> {
        u64::from_str_radix(self.text()?, 16).ok().map(u64::cast_signed)
    }

    fn flag(&mut self) -> Option<bool> {
        self.text().map(|text| text == "t")
    }
}
