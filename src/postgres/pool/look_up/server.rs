//! The connection on which lost transactions are looked up, and its queries.

use std::collections::HashMap;
use std::sync::Arc;

use crate::postgres::cluster::{Connection, Exchange, Queries};
use crate::postgres::continuity::{Evidence, Hindrance, Inquiry, Process, Reading, Run, Status, SynchronousCommit};
use crate::postgres::pool::Pool;
use crate::postgres::wire::backend::Row;
use crate::postgres::wire::{Notice, number};

/// The user who logged in may see and end its own backends, and the role that is its default may not.
const AS_LOGIN: &str = "SET LOCAL role = none;";

pub(super) struct Server {
    connection: Connection,
    run: Arc<Run>,
}

#[derive(Clone, Copy)]
pub(super) enum Failure {
    /// Another connection may do better.
    Transient,
    Final(Hindrance),
}

impl Server {
    pub async fn dial(pool: Arc<Pool>) -> Result<Self, Failure> {
        let connection = match pool.pools.cluster.connect_to_primary(&pool.login()).await {
            Ok(connection) => connection,
            Err(error) if error.is_transient() => return Err(Failure::Transient),
            Err(_) => return Err(Failure::Final(Hindrance::LoginRefused)),
        };
        match connection.profile.run {
            Some(reading) => Ok(Self { run: pool.pools.runs.backend(&reading).run, connection }),
            None => {
                connection.spawn_close();
                Err(Failure::Final(Hindrance::Unsupported))
            }
        }
    }

    pub async fn close(self) {
        self.connection.close().await;
    }

    /// The evidence for each of `inquiries`, in one round trip, which also ends those of their backends that may be ended.
    pub async fn ask(&mut self, inquiries: &[&Inquiry]) -> Result<Vec<Evidence>, Failure> {
        let mut to_check = HashMap::new();
        for run in inquiries.iter().map(|inquiry| &inquiry.backend.run) {
            to_check.entry(address(run)).or_insert_with(|| run.commits_to_check(&self.run));
        }
        let own_id = |inquiry: &Inquiry| inquiry.commit?.xid;
        let acknowledged = to_check.values().flatten().flatten().copied();
        let ids: Vec<u64> = inquiries.iter().filter_map(|it| own_id(it)).chain(acknowledged).collect();

        let (processes, statuses) = (self.processes_query(inquiries), statuses_query(&ids));
        let mut exchange = Exchange::new(&mut self.connection.stream);
        let answers = Queries::new(&mut exchange, &self.connection.reported).run([&processes, &statuses]).await;
        let [processes, statuses] = answers.map_err(|_| Failure::Transient)?;
        let unreadable = Failure::Final(Hindrance::Unsupported);
        let processes: Option<HashMap<_, _>> = processes.map_err(failure)?.iter().map(read_process).collect();
        let processes = processes.ok_or(unreadable)?;
        let (has_synchronous_standbys, statuses) = read_statuses(&statuses.map_err(failure)?, ids).ok_or(unreadable)?;

        // The server forgets only transactions that ended long before its last checkpoint.
        let is_kept = |id: &u64| matches!(statuses.get(id), Some(Status::Committed | Status::Forgotten));
        let keeps: HashMap<_, _> =
            to_check.into_iter().map(|(run, ids)| (run, ids.is_some_and(|ids| ids.iter().all(is_kept)))).collect();
        let evidence = |(index, inquiry): (usize, &&Inquiry)| Evidence {
            run: self.run.clone(),
            process: processes.get(&index).copied().unwrap_or(Process::Gone),
            status: own_id(inquiry).and_then(|id| statuses.get(&id).copied()).unwrap_or(Status::Forgotten),
            keeps_commits: keeps.get(&address(&inquiry.backend.run)) == Some(&true),
            has_synchronous_standbys,
        };
        Ok(inquiries.iter().enumerate().map(evidence).collect())
    }

    /// Commits some WAL, which the standbys confirm only together with all that lies before it.
    pub async fn replicate(&mut self, level: SynchronousCommit) -> Result<(), Failure> {
        let sql = format!(
            "{AS_LOGIN} SET LOCAL synchronous_commit = {}; SELECT pg_logical_emit_message(true, 'riprap', '')",
            level.name()
        );
        let mut exchange = Exchange::new(&mut self.connection.stream);
        match Queries::new(&mut exchange, &self.connection.reported).run_strictly(&sql).await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(error)) if error.code().is_class(b"42") => Err(Failure::Final(Hindrance::NotReplicated)),
            // An administrator who cancels the wait causes only a warning.
            Ok(Err(_)) | Err(_) => Err(Failure::Transient),
        }
    }

    /// A backend that was sent a commit is ended only while it waits for its client, since it is not committing then.
    /// Ending one that waits for a standby would show a commit that no standby has.
    fn processes_query(&self, inquiries: &[&Inquiry]) -> String {
        let row = |(index, Inquiry { backend, commit, .. }): (usize, &Inquiry)| {
            format!("({index}, {}, '{:016x}', {})", backend.pid, backend.started, commit.is_some())
        };
        let in_this_run = inquiries.iter().copied().enumerate().filter(|(_, it)| it.backend.run.is(&self.run));
        let rows: Vec<_> = in_this_run.map(row).collect();
        if rows.is_empty() {
            return String::new();
        }
        format!(
            "{AS_LOGIN} SELECT lost.index, wait_event = 'SyncRep', \
            CASE WHEN wait_event_type = 'Client' OR NOT (lost.commits OR wait_event IS NOT DISTINCT FROM 'SyncRep') \
            THEN pg_terminate_backend(lost.pid) END \
            FROM pg_stat_get_activity(NULL) activity JOIN (VALUES {}) lost (index, pid, started, commits) \
            ON activity.pid = lost.pid AND {} = lost.started",
            rows.join(", "),
            Reading::time("backend_start"),
        )
    }
}

fn address(run: &Arc<Run>) -> usize {
    Arc::as_ptr(run).addr()
}

/// Gives the first letter of each id's status. `pg_xact_status` would fail for an id that has not been given out.
fn statuses_query(ids: &[u64]) -> String {
    let ids = ids.iter().map(u64::to_string).collect::<Vec<_>>().join(",");
    format!(
        "{AS_LOGIN} SELECT current_setting('synchronous_standby_names') <> '', string_agg(\
        CASE WHEN id >= pg_snapshot_xmax(pg_current_snapshot()) THEN 'i' \
        ELSE coalesce(left(pg_xact_status(id), 1), '?') END, '' ORDER BY place) \
        FROM unnest('{{{ids}}}'::xid8[]) WITH ORDINALITY asked (id, place)"
    )
}

fn read_statuses(rows: &[Row], ids: Vec<u64>) -> Option<(bool, HashMap<u64, Status>)> {
    let [has_synchronous_standbys, letters] = rows.first()?.as_slice() else { return None };
    let letters = Some(letters.as_deref().unwrap_or_default()).filter(|letters| letters.len() == ids.len())?;
    let statuses = letters.iter().map(|letter| match letter {
        b'c' => Status::Committed,
        b'a' => Status::Aborted,
        b'i' => Status::Unfinished,
        _ => Status::Forgotten,
    });
    Some((has_synchronous_standbys.as_deref()? == b"t", ids.into_iter().zip(statuses).collect()))
}

fn read_process(row: &Row) -> Option<(usize, Process)> {
    let [index, is_replicating, _] = row.as_slice() else { return None };
    let process = if is_replicating.as_deref() == Some(b"t") { Process::Replicating } else { Process::Running };
    Some((number(index.as_deref()?)?, process))
}

fn failure(error: Notice) -> Failure {
    tracing::warn!(%error, "could not look up a lost transaction");
    Failure::Final(Hindrance::Unsupported)
}
