//! One pass over the stuck jobs: finds up to `limit`, then claims and fixes each in a transaction of its own.

use std::collections::VecDeque;
use std::error::Error;
use std::fmt;
use std::pin::pin;

use bytes::BytesMut;
use serde::Serialize;
use tokio_postgres::types::{self, Format, IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{SimpleQueryMessage, Statement};
use tokio_stream::StreamExt;

use super::{Fault, Session};
use crate::config::Recovery;

/// At this level a claim that waited for a lock sees what the lock's holder did, whatever the database's default.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED";
/// How many characters of a job's key are shown.
const SHOWN: usize = 200;

/// The first column of a row of `find`, as the server spells it. Every type can be read back from that.
#[derive(Debug)]
pub struct Job(Option<String>);

pub enum Outcome {
    /// In a dry run, it would have been.
    Recovered,
    /// `claim` gave no row.
    Skipped,
    Failed(Fault),
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Counts {
    pub found: usize,
    pub recovered: usize,
    pub failed: usize,
}

pub struct Sweep<'a> {
    session: &'a Session,
    claim: Statement,
    fix: Statement,
    is_dry: bool,
    /// Each with whether it is the first row of `find`.
    jobs: VecDeque<(Job, bool)>,
    /// How many leading rows of `find` were tried and not recovered, and so are probably still there.
    offset: &'a mut usize,
    has_every_job: bool,
    counts: Counts,
}

impl<'a> Sweep<'a> {
    /// Finds the jobs. If there are more than `limit`, it skips `offset` rows and wraps around, so that rows that are
    /// never recovered cannot starve the others.
    pub async fn begin(session: &'a Session, recovery: &Recovery, offset: &'a mut usize) -> Result<Self, Fault> {
        let key = key_type(session, &recovery.find).await.map_err(|fault| fault.during("find"))?;
        let claim = prepare(session, &recovery.claim, &key).await.map_err(|fault| fault.during("claim"))?;
        let fix = prepare(session, &recovery.fix, &key).await.map_err(|fault| fault.during("fix"))?;

        let mut jobs = VecDeque::new();
        let mut extend = async |skip: usize, most: usize| {
            let count = most.min(recovery.limit - jobs.len());
            let found = find(session, &recovery.find, skip, count).await.map_err(|fault| fault.during("find"))?;
            jobs.extend(found.into_iter().enumerate().map(|(index, job)| (job, skip == 0 && index == 0)));
            Ok::<_, Fault>(())
        };
        extend(*offset, recovery.limit).await?;
        extend(0, *offset).await?;

        let counts = Counts { found: jobs.len(), ..Counts::default() };
        let has_every_job = jobs.len() < recovery.limit;
        Ok(Self { session, claim, fix, is_dry: false, has_every_job, jobs, offset, counts })
    }

    /// Claims each job and releases it, without running `fix`.
    pub fn dry(self, is_dry: bool) -> Self {
        Self { is_dry, ..self }
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// Whether `limit` left nothing out.
    pub fn has_every_job(&self) -> bool {
        self.has_every_job
    }

    /// Deals with the next job. After an error the session must be dropped.
    pub async fn next(&mut self) -> Result<Option<(Job, Outcome)>, Fault> {
        let Some((job, is_first)) = self.jobs.pop_front() else {
            *self.offset = if self.has_every_job { 0 } else { *self.offset };
            return Ok(None);
        };
        // Counted first, so that a job that ends the connection is skipped next time too.
        *self.offset = if is_first { 1 } else { *self.offset + 1 };
        let outcome = match self.recover(&job).await {
            Ok(true) => Outcome::Recovered,
            Ok(false) => Outcome::Skipped,
            Err(fault) if fault.is_of_statement() => {
                self.session.run("ROLLBACK").await?;
                Outcome::Failed(fault)
            }
            Err(fault) => return Err(fault.during(format_args!("job {job}"))),
        };
        match outcome {
            Outcome::Recovered => (self.counts.recovered, *self.offset) = (self.counts.recovered + 1, *self.offset - 1),
            Outcome::Failed(_) => self.counts.failed += 1,
            Outcome::Skipped => {}
        }
        Ok(Some((job, outcome)))
    }

    /// Says whether the job was claimed.
    async fn recover(&self, job: &Job) -> Result<bool, Fault> {
        let session = self.session;
        let execute = async |name: &str, statement: &Statement| {
            let parameters = statement.params().iter().map(|_| job).collect::<Vec<_>>();
            let rows = session.bounded(session.client().execute_raw(statement, parameters)).await;
            rows.map_err(|fault| fault.during(name))
        };
        session.run(BEGIN).await?;
        let is_claimed = execute("claim", &self.claim).await? > 0;
        if !is_claimed || self.is_dry {
            return session.run("ROLLBACK").await.map(|()| is_claimed);
        }
        execute("fix", &self.fix).await?;
        session.run("COMMIT").await.map(|()| true).map_err(|fault| {
            let step = if fault.is_of_statement() { "commit" } else { "its commit may or may not have happened" };
            fault.during(step)
        })
    }
}

async fn key_type(session: &Session, find: &str) -> Result<Type, Fault> {
    let statement = session.bounded(session.client().prepare(find)).await?;
    let first = statement.columns().first().ok_or_else(|| Fault::statement("it gives no column; select a key"))?;
    // No value of an anonymous record can be read back, so the statements must name its type.
    Ok(if *first.type_().kind() == types::Kind::Pseudo { Type::UNKNOWN } else { first.type_().clone() })
}

/// `$1` has the type of the column. Where the statement makes no sense that way, as when a number is
/// compared with text, it has the type that its place implies.
async fn prepare(session: &Session, sql: &str, key: &Type) -> Result<Statement, Fault> {
    match session.bounded(session.client().prepare_typed(sql, std::slice::from_ref(key))).await {
        Err(fault) if fault.is_invalid_statement() => session.bounded(session.client().prepare(sql)).await,
        prepared => prepared,
    }
}

/// Through a cursor, so that the server sends only the rows that are wanted, and stops there.
async fn find(session: &Session, find: &str, skip: usize, count: usize) -> Result<Vec<Job>, Fault> {
    if count == 0 {
        return Ok(Vec::new());
    }
    let [skip, count] = [skip, count].map(|rows| i32::try_from(rows).unwrap_or(i32::MAX));
    let fetch = async {
        let mut rows = pin!(session.client().simple_query_raw(&format!("FETCH {count} FROM riprap_found")).await?);
        let mut jobs = Vec::new();
        while let Some(message) = rows.try_next().await? {
            if let SimpleQueryMessage::Row(row) = message {
                jobs.push(Job(row.try_get(0)?.map(String::from)));
            }
        }
        Ok(jobs)
    };
    session.run(BEGIN).await?;
    let jobs = async {
        let declare = format!("DECLARE riprap_found NO SCROLL CURSOR FOR {find}");
        session.bounded(session.client().execute_typed(&declare, &[])).await?;
        if skip > 0 {
            session.run(&format!("MOVE {skip} IN riprap_found")).await?;
        }
        session.bounded(fetch).await
    };
    match jobs.await {
        Err(fault) if !fault.is_of_statement() => Err(fault),
        jobs => session.run("ROLLBACK").await.and(jobs),
    }
}

impl ToSql for Job {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        let Some(text) = &self.0 else { return Ok(IsNull::Yes) };
        out.extend_from_slice(text.as_bytes());
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

/// One short line, whatever the key holds.
impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self.0.as_deref().unwrap_or("NULL");
        let shown: String = text.chars().take(SHOWN).collect();
        write!(f, "{}{}", shown.escape_debug(), if shown.len() < text.len() { "…" } else { "" })
    }
}
