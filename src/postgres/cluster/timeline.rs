//! Asks a primary for its timeline, in whichever way it allows.

use super::choice::Timeline;
use super::connection::{DialError, Exchange};
use super::queries::{Answer, Queries, first_value, values};
use crate::postgres::wire::{frontend, number, text};

/// Each query gives the timeline as the first 8 hexadecimal digits of its value.
pub(super) const QUERY: &str = "SELECT pg_walfile_name(pg_current_wal_lsn()) WHERE NOT pg_is_in_recovery()";
const BY_OFFSET: &str = "SELECT file_name FROM pg_walfile_name_offset('1/1')";
/// A promotion writes its timeline to the minimum recovery point. The next checkpoint clears that and takes the
/// timeline over, so it is read second.
const BY_CONTROL_FILE: &str = "SELECT lpad(to_hex(greatest(\
    (SELECT min_recovery_end_timeline FROM pg_control_recovery()), \
    (SELECT timeline_id FROM pg_control_checkpoint()))), 8, '0')";

/// Takes the `answer` to [`QUERY`], and asks in the other ways if the server has denied that.
/// Servers that deny their `system` identifier count as one system.
pub(super) async fn read(
    queries: &mut Queries<'_, '_>,
    answer: Answer,
    system: Box<[u8]>,
) -> Result<Option<Timeline>, DialError> {
    let answer = match answer {
        Ok(rows) => Ok(rows),
        Err(_) => {
            let [by_offset, by_control_file] = queries.run([BY_OFFSET, BY_CONTROL_FILE]).await?;
            by_offset.or(by_control_file)
        }
    };
    let id = first_value(answer).get(..8).and_then(|digits| u32::from_str_radix(&text(digits), 16).ok());
    Ok(id.map(|id| Timeline { system, id }))
}

/// For a replication connection, which may not run SQL.
pub(super) async fn identify_system(exchange: &mut Exchange<'_>) -> Result<Option<Timeline>, DialError> {
    frontend::query(&mut exchange.out, b"IDENTIFY_SYSTEM");
    let mut row = values(exchange.answer().await?.unwrap_or_default());
    let (system, id) = (row.next(), row.next().and_then(|id| number(&id)));
    Ok(system.zip(id).map(|(system, id)| Timeline { system, id }))
}
