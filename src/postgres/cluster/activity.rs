//! Asks a server which of some backends still run, and signals them, with the rights of their own user.

use super::connection::{Connection, DialError, Exchange};
use super::queries::{Queries, values};
use crate::postgres::wire::number;

/// Only the user who logged in is sure to see, and to be allowed to signal, that user's backends.
const AS_USER: &str = "SET LOCAL role = none;";
const WAITS_FOR_CLIENT: &str = "wait_event IN ('ClientRead', 'ClientWrite')";
/// A transaction has an id from its first write until its commit has been replicated.
const HAS_NOT_WRITTEN: &str = "backend_xid IS NULL AND wait_event IS DISTINCT FROM 'SyncRep'";

/// A backend. One that later gets the same process id has started after `alive_at`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Process {
    pub pid: i32,
    /// In microseconds since 1970, by the server's clock.
    pub alive_at: i64,
}

/// The server checks the condition and sends the signal in one step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BackendSignal {
    CancelIfItHasNotWritten,
    TerminateIfItWaitsForClient,
    Terminate,
}

#[derive(Debug, Default)]
pub struct Activity {
    /// No commit waits for a standby, so a cancel cannot cut such a wait short.
    pub is_asynchronous: bool,
    /// The backends that still run, each with whether it waits for its client. `None` if the server does not tell.
    pub running: Option<Vec<(i32, bool)>>,
}

impl Connection {
    pub async fn activity(&mut self, backends: &[(Process, Option<BackendSignal>)]) -> Result<Activity, DialError> {
        let signals = |signal, function: &str, condition: &str| {
            let chosen = backends.iter().filter(|(_, wanted)| *wanted == Some(signal)).map(|(process, _)| process);
            from(chosen).map(|from| format!("{AS_USER} SELECT {function}(pid) {from} AND {condition}"))
        };
        let queries = [
            signals(BackendSignal::CancelIfItHasNotWritten, "pg_cancel_backend", HAS_NOT_WRITTEN),
            signals(BackendSignal::TerminateIfItWaitsForClient, "pg_terminate_backend", WAITS_FOR_CLIENT),
            signals(BackendSignal::Terminate, "pg_terminate_backend", "true"),
            from(backends.iter().map(|(process, _)| process))
                .map(|from| format!("{AS_USER} SELECT pid, {WAITS_FOR_CLIENT} {from}")),
            Some("SELECT current_setting('synchronous_standby_names') = ''".into()),
        ];
        let mut exchange = Exchange::new(&mut self.stream);
        let sql = queries.each_ref().map(|query| query.as_deref().unwrap_or_default());
        let [_, _, _, listed, is_asynchronous] = Queries::new(&mut exchange, &self.reported).run(sql).await?;
        let backend = |row| {
            let mut row = values(vec![row]);
            Some((number(&row.next()?)?, *row.next()? == *b"t"))
        };
        Ok(Activity {
            is_asynchronous: values(is_asynchronous.unwrap_or_default()).any(|value| *value == *b"t"),
            running: listed.ok().map(|rows| rows.into_iter().filter_map(backend).collect()),
        })
    }
}

/// The FROM and WHERE clauses that find `processes`, if there are any.
fn from<'a>(processes: impl Iterator<Item = &'a Process>) -> Option<String> {
    let rows: Vec<_> = processes.map(|Process { pid, alive_at }| format!("({pid}, {alive_at})")).collect();
    (!rows.is_empty()).then(|| {
        format!(
            "FROM pg_stat_get_activity(NULL) JOIN (VALUES {}) wanted (pid, alive_at) USING (pid) \
            WHERE extract(epoch FROM backend_start) * 1e6 <= alive_at",
            rows.join(", ")
        )
    })
}
